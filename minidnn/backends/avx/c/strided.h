// Copies, broadcasting, reductions and products of matrices: what formulas are made of.
#pragma once

#include "kernel.h"
#include "arguments/strided.h"

// Rows can be as short as a pixel. So a plane is taken in runs of whole rows, up to this many
// values, which fill vectors and stay in the first-level cache.
enum { PIECE = 512 };

OUTLINED vec raised(vec base, vec exponent) {
    for (int lane = 0; lane < LANES; lane++)
        base[lane] = powf(base[lane], exponent[lane]);
    return base;
}

INLINE vec combined(StridedFunction function, vec a, vec b) {
    switch (function) {
    case STRIDED_COPY: return a;
    case STRIDED_ADD: return a + b;
    case STRIDED_SUBTRACT: return a - b;
    case STRIDED_MULTIPLY: return a * b;
    case STRIDED_DIVIDE: return a / b;
    case STRIDED_POWER: return raised(a, b);
    case STRIDED_MAXIMUM: return larger(a, b);
    case STRIDED_MINIMUM: return -larger(-a, -b);
    case STRIDED_NOT_LESS: return where(~(a < b), splat(1));
    }
    __builtin_unreachable();
}

INLINE void combine_run(StridedFunction function, const float *a, const float *b, float *y,
                        ptrdiff_t count) {
    ptrdiff_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        prefetch_ahead(y + at);
        store(y + at, combined(function, load(a + at), load(b + at)));
    }
    int left = (int)(count - at);
    if (left)
        store_few(y + at, combined(function, load_few(a + at, left), load_few(b + at, left)), left);
}

// The cheapest functions get loops of their own, where combined()'s switch would cost the most.
OUTLINED void combine_runs(StridedFunction function, const float *a, const float *b, float *y,
                           ptrdiff_t count) {
    switch (function) {
    case STRIDED_COPY: combine_run(STRIDED_COPY, a, b, y, count); break;
    case STRIDED_ADD: combine_run(STRIDED_ADD, a, b, y, count); break;
    case STRIDED_SUBTRACT: combine_run(STRIDED_SUBTRACT, a, b, y, count); break;
    case STRIDED_MULTIPLY: combine_run(STRIDED_MULTIPLY, a, b, y, count); break;
    case STRIDED_MAXIMUM: combine_run(STRIDED_MAXIMUM, a, b, y, count); break;
    default: combine_run(function, a, b, y, count);
    }
}

// The last two axes of an array.
typedef struct {
    ptrdiff_t rows, length;
} Plane;

typedef struct {
    const float *first;
    ptrdiff_t row_stride, stride;
} Operand;

// Holds an operand's values where it repeats them, for as long as they stay the same.
typedef struct {
    const float *source;
    float values[PIECE + LANES];
} Spread;

// The values of a piece of the plane, one after another. The stride is 0 or 1.
INLINE const float *run_of(Operand x, ptrdiff_t row, ptrdiff_t column, Plane piece,
                           Spread *spread) {
    const float *from = x.first + row * x.row_stride + column * x.stride;
    if (x.stride && (piece.rows == 1 || x.row_stride == piece.length))
        return from;
    if (from != spread->source) {
        spread->source = from;
        float *to = spread->values;
        // Whole vectors are stored, and the next row overwrites what they have in excess.
        for (ptrdiff_t r = 0; r < piece.rows; r++, from += x.row_stride, to += piece.length)
            for (ptrdiff_t at = 0; at < piece.length; at += LANES)
                store(to + at, x.stride ? load_part(from + at, piece.length - at) : splat(*from));
    }
    return spread->values;
}

// `y` is dense.
OUTLINED void combine_plane(StridedFunction function, Plane plane, Operand a, Operand b, float *y) {
    Spread spread_a, spread_b;
    spread_a.source = spread_b.source = NULL;
    ptrdiff_t rows = plane.length < PIECE ? PIECE / plane.length : 1;
    for (ptrdiff_t row = 0; row < plane.rows; row += rows)
        for (ptrdiff_t column = 0; column < plane.length; column += PIECE) {
            Plane piece = {least(plane.rows - row, rows), least(plane.length - column, PIECE)};
            const float *left = run_of(a, row, column, piece, &spread_a);
            const float *right = b.first ? run_of(b, row, column, piece, &spread_b) : left;
            combine_runs(function, left, right, y + row * plane.length + column,
                         piece.rows * piece.length);
        }
}

INLINE void copy_plane(Plane plane, Operand x, float *y, ptrdiff_t row_stride, ptrdiff_t stride) {
    bool repeats = x.stride == 0 || (x.stride == 1 && x.row_stride == 0 && plane.rows > 1);
    if (repeats && stride == 1 && (plane.rows == 1 || row_stride == plane.length)) {
        combine_plane(STRIDED_COPY, plane, x, (Operand){0}, y);
        return;
    }
    for (ptrdiff_t row = 0; row < plane.rows; row++, x.first += x.row_stride, y += row_stride)
        if (x.stride != 1 || stride != 1)
            for (ptrdiff_t at = 0; at < plane.length; at++)
                y[at * stride] = x.first[at * x.stride];
        else
            for (ptrdiff_t at = 0; at < plane.length; at += LANES) {
                prefetch_ahead(y + at);
                store_part(y + at, load_part(x.first + at, plane.length - at), plane.length - at);
            }
}

// Combines the rows of x into the one row y: runs with runs, and then the rows of one run.
OUTLINED void reduce_rows(StridedFunction function, Plane plane, const float *x, float *y) {
    enum { RUNS = 64 }; // Few enough that a float sum of them loses little.
    ptrdiff_t length = plane.length, rows = PIECE / length, size = plane.rows * length;
    if (rows < 2 || plane.rows < 4) {
        for (ptrdiff_t at = 0; at < size; at += length)
            combine_runs(function, y, x + at, y, length);
        return;
    }
    float totals[PIECE];
    for (ptrdiff_t start = 0, run = rows * length; start < size; start += RUNS * run) {
        ptrdiff_t stop = least(start + RUNS * run, size), held = least(stop - start, run);
        copy(totals, x + start, held);
        for (ptrdiff_t at = start + run; at < stop; at += run)
            combine_runs(function, totals, x + at, totals, least(stop - at, run));
        for (ptrdiff_t left = held / length; left > 1; left -= left / 2)
            combine_runs(function, totals, totals + (left - left / 2) * length, totals,
                         left / 2 * length);
        combine_runs(function, y, totals, y, length);
    }
}

INLINE double reduced(StridedFunction function, double total, float value) {
    return function == STRIDED_ADD ? total + value : value > total || isnan(value) ? value : total;
}

// Combines each row of x into its own element of y.
INLINE void reduce_each_row(StridedFunction function, Plane plane, const float *x, float *y) {
    vec nothing = splat(function == STRIDED_ADD ? 0 : -INFINITY);
    for (ptrdiff_t row = 0; row < plane.rows; row++, x += plane.length) {
        double total = y[row];
        for (ptrdiff_t start = 0; start < plane.length; start += PIECE) {
            ptrdiff_t at = start, stop = least(start + PIECE, plane.length);
            vec part = nothing;
            for (; at + LANES <= stop; at += LANES)
                part = combined(function, part, load(x + at));
            int left = (int)(stop - at);
            if (left)
                part = combined(function, part,
                                choose(lane_numbers() < left, load_few(x + at, left), nothing));
            UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
                if (half < plane.length)
                    part = combined(function, part, permute(part, lane_numbers() ^ half));
            }
            total = reduced(function, total, part[0]);
        }
        y[row] = (float)total;
    }
}

// Walks the planes of a block like an odometer.
KERNEL(strided, StridedArguments) {
    bool reduces = !a->b && a->function != STRIDED_COPY;
    if (reduces && (a->y_strides[0] || job->fresh))
        for (ptrdiff_t at = 0; at < a->y_size * (a->y_strides[0] ? job->samples : 1); at++)
            a->y[at] = a->function == STRIDED_ADD ? 0 : -INFINITY;
    int row = a->rank - 2, last = a->rank - 1;
    Plane plane = {a->shape[row], a->shape[last]};
    ptrdiff_t index[8] = {0}, a_at = 0, b_at = 0, y_at = 0;
    while (index[0] < job->samples) {
        Operand x = {a->a + a_at, a->a_strides[row], a->a_strides[last]};
        float *y = a->y + y_at;
        if (a->b)
            combine_plane(a->function, plane, x,
                          (Operand){a->b + b_at, a->b_strides[row], a->b_strides[last]}, y);
        else if (!reduces)
            copy_plane(plane, x, y, a->y_strides[row], a->y_strides[last]);
        else if (a->y_strides[last])
            reduce_rows(a->function, plane, x.first, y);
        else if (a->function == STRIDED_ADD)
            reduce_each_row(STRIDED_ADD, plane, x.first, y);
        else
            reduce_each_row(STRIDED_MAXIMUM, plane, x.first, y);
        for (int axis = row - 1;; axis--) {
            bool wraps = ++index[axis] == a->shape[axis] && axis > 0;
            ptrdiff_t steps = wraps ? 1 - a->shape[axis] : 1;
            a_at += steps * a->a_strides[axis];
            b_at += steps * a->b_strides[axis];
            y_at += steps * a->y_strides[axis];
            if (!wraps)
                break;
            index[axis] = 0;
        }
    }
}

enum { MATMUL_ROWS = 8 };

// One vector of columns of up to MATMUL_ROWS rows. Spare rows repeat the last, and are not stored.
INLINE void matmul_tile(const MatMulArguments *s, const float *a, const float *b, float *y,
                        ptrdiff_t rows, ptrdiff_t columns) {
    vec sums[MATMUL_ROWS] = {0};
    for (ptrdiff_t at = 0; at < s->k; at++) {
        vec right = load_part(b + at * s->n, columns);
        UNROLL for (int r = 0; r < MATMUL_ROWS; r++) sums[r] +=
            a[least(r, rows - 1) * s->k + at] * right;
    }
    UNROLL for (int r = 0; r < MATMUL_ROWS; r++) if (r < rows)
        store_part(y + r * s->n, sums[r], columns);
}

// Rows of three, such as colours, times a square matrix. A vector holds several whole rows, and
// the next store overwrites its excess.
OUTLINED void matmul_threes(const float *a, const float *b, float *y, ptrdiff_t size) {
    ivec columns = lane_numbers() % 3, firsts = lane_numbers() - columns;
    vec factors[3];
    UNROLL for (int k = 0; k < 3; k++) factors[k] = permute(load_few(b + 3 * k, 3), columns);
    for (ptrdiff_t at = 0; at < size; at += LANES / 3 * 3) {
        vec rows = load_part(a + at, size - at), sum = splat(0);
        UNROLL for (int k = 0; k < 3; k++) sum += permute(rows, (firsts + k) % LANES) * factors[k];
        store_part(y + at, sum, size - at);
    }
}

KERNEL(matmul, MatMulArguments) {
    Range own = share(job, a->m, MATMUL_ROWS);
    if (a->k == 3 && a->n == 3) {
        for (ptrdiff_t matrix = 0; matrix < job->samples * a->count; matrix++) {
            ptrdiff_t at = 3 * (matrix * a->m + own.start);
            matmul_threes(a->a + at, a->b + 9 * matrix, a->y + at, 3 * (own.stop - own.start));
        }
        return;
    }
    for (ptrdiff_t matrix = 0; matrix < job->samples * a->count; matrix++)
        for (ptrdiff_t row = own.start; row < own.stop; row += MATMUL_ROWS)
            for (ptrdiff_t column = 0, first = matrix * a->m + row; column < a->n; column += LANES)
                matmul_tile(a, a->a + first * a->k, a->b + matrix * a->k * a->n + column,
                            a->y + first * a->n + column, own.stop - row, a->n - column);
}
