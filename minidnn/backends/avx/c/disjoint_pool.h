// Max and average pools whose windows are alike and disjoint, such as 2x2. Both directions walk one
// list of cells, so the gradient reads each dy once and scatters it.
#pragma once

#include "kernel.h"
#include "arguments/disjoint_pool.h"

// One vector of channels of one window. `large` is where they start on the side of the input.
INLINE void pool_window(bool backward, int size, int lanes, const DisjointPoolArguments *a,
                        const int *cells, ptrdiff_t large, ptrdiff_t small) {
    ptrdiff_t pixel = a->channels;
    // The next page may be the window's next row.
    const float *input = (backward ? a->target : a->source) + large;
    EACH_OF(i, size)
        prefetch_pages_ahead(input + cells[i] * pixel, 2);
    prefetch_ahead((backward ? a->source : a->target) + small);
    if (backward) {
        vec dy = load_part(a->source + small, lanes);
        ivec winner = a->divisor ? splat_int(0) : load_indices(a->indices + small, lanes);
        vec share = a->divisor ? dy * (1 / a->divisor) : dy;
        EACH_OF(i, size) {
            vec dx = a->divisor ? share : where(winner == cells[i], dy);
            store_part(a->target + large + cells[i] * pixel, dx, lanes);
        }
        return;
    }
    vec result = load_part(a->source + large + cells[0] * pixel, lanes);
    ivec winner = splat_int(cells[0]);
    EACH_OF(i, size - 1) {
        vec x = load_part(a->source + large + cells[i + 1] * pixel, lanes);
        if (a->divisor)
            result += x;
        else if (a->indices)
            challenge(&result, &winner, x, cells[i + 1]);
        else
            result = larger(result, x);
    }
    if (a->indices)
        store_indices(a->indices + small, winner, lanes);
    store_part(a->target + small, a->divisor ? result / a->divisor : result, lanes);
}

INLINE void pool_windows(bool backward, int size, const DisjointPoolArguments *a, const Job *job) {
    Range own = share(job, a->windows, 1);
    for (ptrdiff_t sample = 0; sample < job->samples; sample++)
        for (ptrdiff_t window = own.start; window < own.stop; window++) {
            int cells[4];
            EACH_OF(i, size)
                cells[i] = a->cells[window * size + i];
            ptrdiff_t large = sample * a->positions * a->channels, at = 0;
            ptrdiff_t small = (sample * a->windows + window) * a->channels;
            for (; at + LANES <= a->channels; at += LANES)
                pool_window(backward, size, LANES, a, cells, large + at, small + at);
            if (at < a->channels)
                pool_window(backward, size, (int)(a->channels - at) % LANES, a, cells, large + at,
                            small + at);
        }
}

KERNEL(disjoint_pool, DisjointPoolArguments) {
    a->size == 2 ? pool_windows(false, 2, a, job) : pool_windows(false, 4, a, job);
}

KERNEL(disjoint_pool_grad, DisjointPoolArguments) {
    if (a->windows * a->size < a->positions) // Then it has one part.
        zero(a->target, (ptrdiff_t)job->samples * a->positions * a->channels);
    a->size == 2 ? pool_windows(true, 2, a, job) : pool_windows(true, 4, a, job);
}
