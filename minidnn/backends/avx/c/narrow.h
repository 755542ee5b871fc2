// conv_pool4 for a grey image and filters that fill at most half a vector.
//
// Neighbouring outputs read neighbouring floats, so one vector holds both: even lanes the left
// output and odd lanes the right. Each lane does the same sums as in conv.h.
#pragma once

#include "conv.h"

enum { NARROW_WINDOWS = FULL_ROWS / 2 };

INLINE vec doubled(vec v) { return permute(v, lane_numbers() >> 1); }
INLINE vec side(int right, vec v) { return permute(v, (2 * lane_numbers() + right) & (LANES - 1)); }

INLINE void narrow_tile(int windows, const ConvArguments *a, const Panel *panel, ptrdiff_t row) {
    vec sums[MAX_ROWS];
    const float *from[MAX_ROWS], *packed = panel->packed;
    UNROLL for (int r = 0; r < 2 * windows; r++) {
        sums[r] = doubled(panel->bias[0]);
        from[r] = panel->x + a->rows.in[row + 2 * r];
    }
    for (const int *step = a->steps; step < a->steps + a->depth; step++, packed += LANES) {
        vec weights = doubled(load(packed));
        UNROLL for (int r = 0; r < 2 * windows; r++) sums[r] +=
            splat_two(from[r] + *step) * weights;
    }
    UNROLL for (int window = 0; window < windows; window++) {
        Tile tile;
        UNROLL for (int r = 0; r < QUADS; r++) tile[r][0] = side(r % 2, sums[2 * window + r / 2]);
        store_pooled(QUADS, 1, QUADS, tile, a, row + QUADS * window, panel);
    }
}

KERNEL(conv_pool4_narrow, ConvArguments) {
    enum { TILE = NARROW_WINDOWS * QUADS };
    EACH_TABLE(a->rows, job, sample, count) {
        Panel panel = {
            .x = a->x + sample * a->rows.in_stride,
            .packed = a->packed,
            .at = sample * a->rows.out_stride,
            .width = a->columns % LANES,
            .bias = {a->bias ? load_few(a->bias, a->columns) : splat(0)},
        };
        Range own = share(job, count, TILE);
        for (; own.start + TILE <= own.stop; own.start += TILE)
            narrow_tile(NARROW_WINDOWS, a, &panel, own.start);
        for (; own.start < own.stop; own.start += QUADS)
            narrow_tile(1, a, &panel, own.start);
    }
}
