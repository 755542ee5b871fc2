// The gradients of a convolution that feeds a max pool. Only the pool's winners have a gradient,
// and its indices say which they are, so at least three quarters of the work is skipped.
//
// Each winner touches one whole filter and one window of the input. Both are cut into runs of 16
// floats, and a few runs at a time live in registers. A run may reach past its row of the window.
#pragma once

#include "conv.h"
#include "arguments/sparse.h"

enum { RUN = 16, RUN_VECTORS = RUN / LANES, MAX_RUNS = REGISTERS * LANES >= 512 ? 10 : 6 };
enum { WINDOW_BLOCK = 64, FILTER_BLOCK = 64 }; // A block of filters is the bits of one word.

// Calls an inlined function with the number of runs as a constant, so that its sums are registers.
#define WITH_RUNS(function, count, ...)                                                            \
    switch (count) {                                                                               \
    case 1: function(1, __VA_ARGS__); break;                                                       \
    case 2: function(2, __VA_ARGS__); break;                                                       \
    case 3: function(3, __VA_ARGS__); break;                                                       \
    case 4: function(4, __VA_ARGS__); break;                                                       \
    case 5: function(5, __VA_ARGS__); break;                                                       \
    case 6: function(6, __VA_ARGS__); break;                                                       \
    case 7:                                                                                        \
        if (MAX_RUNS > 6)                                                                          \
            function(7, __VA_ARGS__);                                                              \
        break;                                                                                     \
    case 8:                                                                                        \
        if (MAX_RUNS > 6)                                                                          \
            function(8, __VA_ARGS__);                                                              \
        break;                                                                                     \
    case 9:                                                                                        \
        if (MAX_RUNS > 6)                                                                          \
            function(9, __VA_ARGS__);                                                              \
        break;                                                                                     \
    default:                                                                                       \
        if (MAX_RUNS > 6)                                                                          \
            function(10, __VA_ARGS__);                                                             \
    }

// Vector v of run r, for each of the caller's `runs`.
#define EACH_VECTOR(r, v)                                                                          \
    UNROLL for (int r = 0; r < runs; r++) UNROLL for (int v = 0; v < RUN_VECTORS; v++)

// From (tap, filter) order to (filter, padded tap).
KERNEL(sparse_pack, SparseLayoutArguments) {
    ptrdiff_t padded = divide_up(a->row_length, RUN) * RUN;
    Range own = share(job, a->filters, RUN);
    for (ptrdiff_t filter = own.start; filter < own.stop; filter += LANES)
        for (ptrdiff_t row = 0; row < a->rows; row++)
            for (ptrdiff_t at = 0; at < padded; at += LANES) {
                ptrdiff_t tap = least(at, a->row_length);
                pack_transposed(
                    a->source + (row * a->row_length + tap) * a->filters + filter, a->filters,
                    (int)least(own.stop - filter, LANES), (int)least(a->row_length - tap, LANES),
                    a->target + (filter * a->rows + row) * padded + at, a->rows * padded);
            }
}

// And back again, summing the copies that groups of samples made.
KERNEL(sparse_unpack, SparseLayoutArguments) {
    ptrdiff_t padded = divide_up(a->row_length, RUN) * RUN;
    ptrdiff_t size = (ptrdiff_t)a->filters * a->rows * padded;
    Range own = share(job, a->filters, RUN);
    for (ptrdiff_t filter = own.start; filter < own.stop; filter++)
        for (ptrdiff_t row = 0; row < a->rows; row++)
            for (ptrdiff_t at = 0; at < a->row_length; at += LANES) {
                const float *from = a->source + (filter * a->rows + row) * padded + at;
                float *to = a->target + (row * a->row_length + at) * a->filters + filter;
                vec total = load(from);
                for (ptrdiff_t copy = 1; copy < a->copies; copy++) {
                    __builtin_prefetch(from + copy * size + 8 * RUN);
                    total += load(from + copy * size);
                }
                for (ptrdiff_t lane = 0; lane < least(a->row_length - at, LANES); lane++)
                    to[lane * a->filters] = total[lane];
            }
}

// A window that won for some filter: where it starts in x, and its dy.
typedef struct {
    int origin;
    float gradient;
} Winner;

typedef struct {
    int count;
    Winner winners[WINDOW_BLOCK];
} Winners;

// By its bits, sign aside: comparing floats takes longer, because of NaN.
INLINE bool is_zero(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits << 1 == 0;
}

// Lists one filter's winners. Those with no gradient are overwritten by the next, since a branch
// around them would guess wrong half the time.
INLINE void list_winners(const SparseArguments *a, ptrdiff_t at, int windows, Winners *list) {
    Winner *next = list->winners;
    for (int window = 0; window < windows; window++, at += a->filters) {
        float gradient = a->dy[at];
        *next = (Winner){a->origins[a->indices[at]], gradient};
        next += is_zero(gradient) ? 0 : 1;
    }
    list->count = (int)(next - list->winners);
}

// dweights[filter] += dy * window for each of its winners, in `runs` runs from `first_run` on.
INLINE void add_windows(int runs, const SparseArguments *a, const float *x, int first_run,
                        Range filters, bool fresh, const char *ahead) {
    const float *from[MAX_RUNS];
    UNROLL for (int r = 0; r < runs; r++) from[r] = x + a->runs[first_run + r];
    for (ptrdiff_t filter = filters.start; filter < filters.stop; filter++) {
        const Winners *list = (const Winners *)a->scratch + filter;
        float *to = a->target + (filter * a->run_count + first_run) * RUN;
        EACH_OF(line, WINDOW_BLOCK * 4 / CACHE_LINE)
            fetch(&ahead, CACHE_LINE);
        vec sums[MAX_RUNS][RUN_VECTORS];
        if (fresh)
            EACH_VECTOR(r, v)
                sums[r][v] = splat(0);
        else
            EACH_VECTOR(r, v)
                sums[r][v] = load(to + r * RUN + v * LANES);
        for (const Winner *w = list->winners, *end = w + list->count; w < end; w++)
            EACH_VECTOR(r, v)
                sums[r][v] += w->gradient * load(from[r] + w->origin + v * LANES);
        EACH_VECTOR(r, v)
            store(to + r * RUN + v * LANES, sums[r][v]);
    }
}

KERNEL(sparse_grad_weights, SparseArguments) {
    Range own = share(job, a->filters, 1);
    for (ptrdiff_t sample = 0; sample < job->samples; sample++)
        for (int first = 0, windows; first < a->windows; first += windows) {
            windows = (int)even_block(a->windows - first, WINDOW_BLOCK);
            for (ptrdiff_t filter = own.start; filter < own.stop; filter++)
                list_winners(a, (sample * a->windows + first) * a->filters + filter, windows,
                             (Winners *)a->scratch + filter);
            const float *x = a->source + sample * a->in_stride;
            bool fresh = job->fresh && sample == 0 && first == 0;
            // The next block's indices were written long ago, by the forward pass.
            const int *next = a->indices + (sample * a->windows + first + windows) * a->filters;
            for (int run = 0, runs; run < a->run_count; run += runs) {
                runs = (int)even_block(a->run_count - run, MAX_RUNS);
                WITH_RUNS(add_windows, runs, a, x, run, own, fresh, (const char *)next)
            }
        }
}

// A convolution output that won: for which filters of a block, where its window starts in dx, and
// where its pool window's dy lies.
typedef struct {
    uint64_t filters;
    int origin, dy;
} Wins;

// One bit for each of the first `count` values that equals `value` in the bits of `mask`.
INLINE uint64_t matches(const int *values, int count, int mask, int value) {
    uint64_t bits = 0;
    UNROLL for (int at = 0; at < FILTER_BLOCK; at += LANES) if (at < count) bits |=
        (uint64_t)mask_bits((load_indices(values + at, count - at) & mask) == value) << at;
    return bits;
}

// Windows must not overlap, so that each output is listed at most once. Returns the list's end.
INLINE Wins *find_wins(const SparseArguments *a, const int *indices, const float *dy, int filters,
                       Wins *wins) {
    for (int at = 0; at < a->windows * a->filters; at += a->filters) {
        uint64_t left = ~matches((const int *)dy + at, filters, INT32_MAX, 0);
        for (left &= UINT64_MAX >> (FILTER_BLOCK - filters); left; left &= ~wins++->filters) {
            int pixel = indices[at + __builtin_ctzll(left)];
            *wins = (Wins){left & matches(indices + at, filters, -1, pixel), a->origins[pixel], at};
        }
    }
    return wins;
}

// dx[window] += dy * filter for each filter that it won for, likewise.
INLINE void add_filters(int runs, const SparseArguments *a, const Wins *stop, const float *dy,
                        const float *filters, int first_run, float *dx, Forecast *forecast) {
    size_t stride = (size_t)a->run_count * RUN;
    const int *offsets = a->runs + first_run;
    const Wins *first = a->scratch;
    const char *ahead = claim_fetches(forecast, (stop - first) * CACHE_LINE, first);
    filters += first_run * RUN;
    for (const Wins *wins = first; wins < stop; wins++) {
        const float *gradients = dy + wins->dy;
        float *window = dx + wins->origin;
        OPAQUE(gradients);
        OPAQUE(window);
        vec sums[MAX_RUNS][RUN_VECTORS];
        EACH_VECTOR(r, v)
            sums[r][v] = splat(0);
        fetch(&ahead, CACHE_LINE);
        uint64_t left = wins->filters;
        do { // Each set bit.
            size_t filter = (size_t)__builtin_ctzll(left);
            const float *weights = filters + filter * stride;
            OPAQUE(weights);
            EACH_VECTOR(r, v)
                sums[r][v] += gradients[filter] * load(weights + r * RUN + v * LANES);
        } while (left &= left - 1);
        EACH_VECTOR(r, v) {
            float *to = window + offsets[r] + v * LANES;
            store(to, load(to) + sums[r][v]);
        }
    }
}

KERNEL(sparse_grad_data, SparseArguments) {
    for (ptrdiff_t sample = 0; sample < job->samples; sample++) {
        float *dx = a->target + sample * a->in_stride;
        zero(dx, a->in_stride);
        for (ptrdiff_t first = 0; first < a->filters; first += FILTER_BLOCK) {
            ptrdiff_t at = sample * a->windows * a->filters + first;
            int count = (int)least(a->filters - first, FILTER_BLOCK);
            const Wins *stop = find_wins(a, a->indices + at, a->dy + at, count, a->scratch);
            const float *filters = a->source + first * a->run_count * RUN;
            for (int run = 0, runs; run < a->run_count; run += runs) {
                runs = (int)even_block(a->run_count - run, MAX_RUNS);
                WITH_RUNS(add_filters, runs, a, stop, a->dy + at, filters, run, dx, job->forecast)
            }
        }
    }
}
