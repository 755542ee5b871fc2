// The weight gradient of a convolution with few input channels under a max pool of four cells.
//
// Its filters are too short for sparse.h. Instead the four inputs that a tap could have read are
// stored side by side, and one shuffle gives each of a vector of filters its own winner's.
#pragma once

#include "conv_grad.h"

enum { QUAD_ROWS = REGISTERS == 32 ? 8 : 5 };

// For each window of a block, a panel of gradients and then which cell each belongs to.
typedef struct {
    loose_vec gradients[2], cells[2];
} Choices;

typedef struct {
    const float *quads;
    const Choices *choices;
    const int *origins;
    float *dweights;
    int windows, width;
    bool fresh;
} QuadBlock;

INLINE void quad_tile(int rows, int vectors, const QuadArguments *a, const QuadBlock *block,
                      ptrdiff_t k) {
    Tile tile;
    const float *from[MAX_ROWS];
    EACH_CELL(r, v)
        tile[r][v] = splat(0);
    UNROLL for (int r = 0; r < rows; r++) from[r] = block->quads + 4 * (ptrdiff_t)a->steps[k + r];
    for (int window = 0; window < block->windows; window++) {
        const Choices *choices = &block->choices[window];
        ptrdiff_t origin = 4 * (ptrdiff_t)(block->origins[window] - block->origins[0]);
        EACH_CELL(r, v)
            tile[r][v] += pick(from[r] + origin, (ivec)choices->cells[v]) * choices->gradients[v];
    }
    EACH_CELL(r, v) {
        float *to = block->dweights + (k + r) * a->filters + v * LANES;
        accumulate(to, tile[r][v], lanes_of(v, vectors, block->width), block->fresh);
    }
}

INLINE void make_choices(const QuadArguments *a, ptrdiff_t at, const int *corners, int windows,
                         int width, Choices *choices) {
    for (int window = 0; window < windows; window++, at += a->filters)
        for (int v = 0; v * LANES < width; v++) {
            int lanes = width - v * LANES;
            ivec cell = load_indices(a->indices + at + v * LANES, lanes) - corners[window];
            choices[window].gradients[v] = load_part(a->dy + at + v * LANES, lanes);
            choices[window].cells[v] =
                (vec) - ((cell > 0) + (cell > a->cells[1]) + (cell > a->cells[2]));
        }
}

KERNEL(quad_grad_weights, QuadArguments) {
    Choices *choices = a->scratch;
    float *quads = (float *)(choices + a->block);
    for (ptrdiff_t sample = 0; sample < job->samples; sample++)
        for (int first = 0, windows; first < a->windows; first += windows) {
            windows = (int)least(a->windows - first, a->block);
            const int *origins = a->origins + first;
            const float *x = a->x + sample * a->in_stride + origins[0];
            ptrdiff_t count = origins[windows - 1] - origins[0] + a->steps[a->depth - 1] + 1;
            for (ptrdiff_t at = 0; at < count; at++)
                UNROLL for (int cell = 0; cell < 4; cell++) quads[4 * at + cell] =
                    x[at + a->shifts[cell]];

            for (int column = 0; column < a->filters; column += PANEL) {
                int width = (int)least(a->filters - column, PANEL), vectors = panel_vectors(width);
                ptrdiff_t at = (sample * a->windows + first) * a->filters + column;
                make_choices(a, at, a->corners + first, windows, width, choices);
                bool fresh = job->fresh && sample == 0 && first == 0;
                QuadBlock block = {quads,   choices, origins, a->dweights + column,
                                   windows, width,   fresh};
                for (ptrdiff_t k = 0, rows; k < a->depth; k += rows) {
                    rows = even_block(a->depth - k, vectors == 2 ? QUAD_ROWS : MAX_ROWS);
                    WITH_TILE(quad_tile, rows, vectors, a, &block, k)
                }
            }
        }
}

#define QUAD_KERNELS NAMED(quad_grad_weights)
