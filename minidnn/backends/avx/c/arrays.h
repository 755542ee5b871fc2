// Copying, padding, combining and summing whole arrays.
#pragma once

#include "kernel.h"
#include "arguments/arrays.h"

// A stride of 0 repeats one value along the row.
INLINE vec load_row(const float *from, ptrdiff_t stride, ptrdiff_t at, ptrdiff_t left) {
    return stride ? load_part(from + at, left) : splat(*from);
}

INLINE void strided_row(StridedFunction function, const StridedArguments *s, const float *a,
                        const float *b, float *y) {
    int last = s->rank - 1;
    ptrdiff_t length = s->shape[last], a_stride = s->a_strides[last], y_stride = s->y_strides[last];
    if (function == STRIDED_COPY && (a_stride < 0 || a_stride > 1 || y_stride != 1)) {
        for (ptrdiff_t at = 0; at < length; at++)
            y[at * y_stride] = a[at * a_stride];
    } else if (function == STRIDED_SUM && y_stride == 0) {
        double sum = *y;
        for (ptrdiff_t at = 0; at < length; at++)
            sum += a[at];
        *y = (float)sum;
    } else {
        for (ptrdiff_t at = 0, b_stride = s->b_strides[last]; at < length; at += LANES) {
            ptrdiff_t left = length - at;
            vec v = load_row(a, a_stride, at, left);
            prefetch_ahead(y + at);
            if (function == STRIDED_ADD)
                v += load_row(b, b_stride, at, left);
            else if (function == STRIDED_MULTIPLY)
                v *= load_row(b, b_stride, at, left);
            else if (function == STRIDED_SUM)
                v += load_part(y + at, left);
            store_part(y + at, v, left);
        }
    }
}

// The last two axes, in a tight loop since rows can be as short as a pixel.
INLINE void strided_plane(StridedFunction function, const StridedArguments *s, const float *a,
                          const float *b, float *y) {
    int axis = s->rank - 2;
    for (ptrdiff_t row = 0; row < s->shape[axis]; row++)
        strided_row(function, s, a + row * s->a_strides[axis], b + row * s->b_strides[axis],
                    y + row * s->y_strides[axis]);
}

// Walks the planes of a block like an odometer.
KERNEL(strided, StridedArguments) {
    if (a->function == STRIDED_SUM && (a->y_strides[0] || job->fresh))
        zero(a->y, a->y_size * (a->y_strides[0] ? job->samples : 1));
    ptrdiff_t index[8] = {0}, a_at = 0, b_at = 0, y_at = 0;
    while (index[0] < job->samples) {
        const float *first = a->a + a_at, *second = a->b ? a->b + b_at : first;
        if (a->function == STRIDED_COPY)
            strided_plane(STRIDED_COPY, a, first, second, a->y + y_at);
        else if (a->function == STRIDED_SUM)
            strided_plane(STRIDED_SUM, a, first, second, a->y + y_at);
        else
            strided_plane(a->function == STRIDED_ADD ? STRIDED_ADD : STRIDED_MULTIPLY, a, first,
                          second, a->y + y_at);
        for (int axis = a->rank - 3;; axis--) {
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

KERNEL(fill, FillArguments) {
    Range own = share(job, a->size * job->samples, 1024);
    zero(a->y + own.start, own.stop - own.start);
}

// Rows are short, so these loops beat calls to memcpy and memset.
INLINE void zero_row(float *to, const float *stop) {
    for (; to < stop; to += LANES)
        store_part(to, splat(0), stop - to);
}

// Each row of x brings the zeros before it, and the last also those after it.
INLINE void pad_rows(const PadArguments *a, const float *x, float *y, Range rows) {
    ptrdiff_t length = a->shape[2], height = a->shape[1];
    ptrdiff_t line = a->padded[2], between_planes = (a->padded[1] - height) * line;
    ptrdiff_t d = rows.start / height, h = rows.start % height;
    float *row = y + ((a->before[0] + d) * a->padded[1] + a->before[1] + h) * line + a->before[2];
    float *done = rows.start ? row - (h ? line : line + between_planes) + length : y;
    x += rows.start * length;
    for (ptrdiff_t index = rows.start; index < rows.stop; index++, x += length, row += line) {
        zero_row(done, row);
        for (ptrdiff_t at = 0; at < length; at += LANES)
            store_part(row + at, load_part(x + at, length - at), length - at);
        done = row + length;
        if (++h == height)
            h = 0, row += between_planes;
    }
    if (rows.stop == a->shape[0] * height)
        zero_row(done, y + a->y_stride);
}

KERNEL(pad, PadArguments) {
    ptrdiff_t rows = (ptrdiff_t)a->shape[0] * a->shape[1];
    Range own = share(job, rows, 1);
    for (ptrdiff_t sample = 0; sample < job->samples && own.start < own.stop; sample++)
        pad_rows(a, a->x + sample * rows * a->shape[2], a->y + sample * a->y_stride, own);
}

// In the order of the groups of samples, which the thread count does not change.
KERNEL(sum_copies, SumCopiesArguments) {
    enum { BLOCK = 1024 };
    Range own = share(job, a->size, 4 * LANES);
    for (ptrdiff_t start = own.start; start < own.stop; start += BLOCK) {
        ptrdiff_t count = least(own.stop - start, BLOCK);
        float *restrict y = a->y + start;
        copy(y, a->partials + start, count);
        for (ptrdiff_t group = 1; group < a->copies; group++)
            for (ptrdiff_t at = 0; at < count; at++)
                y[at] += a->partials[group * a->size + start + at];
    }
}
