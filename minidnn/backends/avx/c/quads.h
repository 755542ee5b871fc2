// The weight gradient of a convolution with few input channels under a max pool of four cells.
//
// Its filters are too short for sparse.h. Instead the four inputs that a tap could have read are
// stored side by side, and one shuffle gives each of a vector of filters its own winner's.
#pragma once

#include "conv_grad.h"
#include "arguments/quads.h"

enum { CELLS = 4, QUAD_ROWS = REGISTERS == 32 ? 8 : 5 };

// For one window and a panel of filters: the gradients, and the cell that each belongs to.
typedef struct {
    loose_vec gradients[2], cells[2];
} Choices;

// A block of windows and a panel of filters.
typedef struct {
    const float *quads;
    const Choices *choices;
    const int *origins;
    float *dweights;
    int windows, width;
    bool fresh;
} QuadBlock;

// quads[i] holds what the four cells read where the first reads x[i]. Writes whole vectors.
INLINE void make_quads(const QuadArguments *a, const float *x, ptrdiff_t count, float *quads) {
    for (ptrdiff_t at = 0; at < count; at += LANES, quads += CELLS * LANES) {
        vec cells[CELLS];
        EACH_OF(cell, CELLS)
            cells[cell] = load_part(x + at + a->shifts[cell], count - at);
        EACH_OF(i, CELLS) {
            vec even = interleave(cells[0], cells[2], i / 2);
            vec odd = interleave(cells[1], cells[3], i / 2);
            store(quads + i * LANES, interleave(even, odd, i % 2));
        }
    }
}

// Which of a window's cells lies `offset` past its first. A comparison gives -1 where it holds.
INLINE ivec cell_number(const QuadArguments *a, ivec offset) {
    return -((offset > a->cells[0]) + (offset > a->cells[1]) + (offset > a->cells[2]));
}

INLINE void make_choices(const QuadArguments *a, ptrdiff_t at, const int *corners, int windows,
                         int width, Choices *choices) {
    for (int window = 0; window < windows; window++, at += a->filters)
        for (int v = 0; v * LANES < width; v++) {
            int lanes = width - v * LANES;
            ivec winners = load_indices(a->indices + at + v * LANES, lanes);
            choices[window].gradients[v] = load_part(a->dy + at + v * LANES, lanes);
            choices[window].cells[v] = (vec)cell_number(a, winners - corners[window]);
        }
}

// Sums the taps from `tap` on over the block's windows.
INLINE void quad_tile(int rows, int vectors, const QuadArguments *a, const QuadBlock *block,
                      ptrdiff_t tap) {
    Tile tile;
    const float *from[MAX_ROWS];
    EACH_CELL(r, v)
        tile[r][v] = splat(0);
    UNROLL for (int r = 0; r < rows; r++) from[r] =
        block->quads + CELLS * (ptrdiff_t)a->steps[tap + r];
    for (int window = 0; window < block->windows; window++) {
        const Choices *choices = &block->choices[window];
        ptrdiff_t origin = CELLS * (ptrdiff_t)(block->origins[window] - block->origins[0]);
        EACH_CELL(r, v)
            tile[r][v] += pick(from[r] + origin, (ivec)choices->cells[v]) * choices->gradients[v];
    }
    accumulate_tile(rows, vectors, tile, block->dweights + tap * a->filters, a->filters,
                    block->width, block->fresh);
}

INLINE void quad_panel(const QuadArguments *a, const QuadBlock *block) {
    int vectors = panel_vectors(block->width);
    for (ptrdiff_t tap = 0, rows; tap < a->depth; tap += rows) {
        rows = even_block(a->depth - tap, vectors == 2 ? QUAD_ROWS : FULL_ROWS);
        WITH_TILE(quad_tile, rows, vectors, a, block, tap)
    }
}

KERNEL(quad_grad_weights, QuadArguments) {
    Choices *choices = a->scratch;
    float *quads = (float *)(choices + a->block);
    for (ptrdiff_t sample = 0; sample < job->samples; sample++)
        for (int first = 0; first < a->windows; first += a->block) {
            int windows = (int)least(a->windows - first, a->block);
            const int *origins = a->origins + first;
            ptrdiff_t reach = origins[windows - 1] - origins[0] + a->steps[a->depth - 1] + 1;
            make_quads(a, a->x + sample * a->in_stride + origins[0], reach, quads);
            for (int column = 0; column < a->filters; column += PANEL) {
                QuadBlock block = {
                    .quads = quads,
                    .choices = choices,
                    .origins = origins,
                    .dweights = a->dweights + column,
                    .windows = windows,
                    .width = (int)least(a->filters - column, PANEL),
                    .fresh = job->fresh && sample == 0 && first == 0,
                };
                ptrdiff_t at = (sample * a->windows + first) * a->filters + column;
                make_choices(a, at, a->corners + first, windows, block.width, choices);
                quad_panel(a, &block);
            }
        }
}
