// Filling, padding and adding up whole arrays.
#pragma once

#include "kernel.h"
#include "arguments/arrays.h"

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
    enum { AHEAD = 128 };
    Range own = share(job, a->size, 4 * LANES);
    for (ptrdiff_t at = own.start; at < own.stop; at += LANES) {
        const float *from = a->partials + at;
        vec total = load_part(from, own.stop - at);
        for (int group = 1; group < a->copies; group++) {
            __builtin_prefetch(from + AHEAD);
            total += load_part(from += a->size, own.stop - at);
        }
        __builtin_prefetch(from + AHEAD);
        store_part(a->y + at, total, own.stop - at);
    }
}
