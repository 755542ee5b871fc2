// The weight gradient of a convolution with few input channels under a max pool of four cells.
//
// Its filters are too short for sparse.h. Instead the four inputs that a tap could have read are
// stored side by side, and one shuffle gives each of a vector of filters its own winner's.
#pragma once

#include "conv_grad.h"
#include "arguments/quads.h"

enum { CELLS = 4 };
#define QUAD_HEIGHT(vectors) (vectors == 2 && REGISTERS < 32 ? 5 : 9)

// For one window and a panel of filters: the gradients, and the cell that each belongs to.
typedef struct {
    loose_vec gradients[2], cells[2];
    int origin, padding[LANES - 1]; // In the block's quads.
} Choices;

// A block of windows and a panel of filters.
typedef struct {
    const float *quads;
    const Choices *choices;
    float *dweights;
    int windows, width;
    bool fresh;
} QuadBlock;

// quads[i] holds what the four cells read where the first reads x[i].
INLINE void make_quads(const QuadArguments *a, const float *x, ptrdiff_t count, float *quads) {
    for (ptrdiff_t at = 0; at < count; at += LANES) {
        vec cells[CELLS];
        EACH_OF(cell, CELLS)
            cells[cell] = load_part(x + at + a->shifts[cell], count - at);
        transpose(CELLS, cells);
        EACH_OF(cell, CELLS)
            store(quads + CELLS * at + cell * LANES, cells[cell]);
    }
}

// Which of a window's cells lies `offset` past its first. A comparison gives -1 where it holds.
INLINE ivec cell_number(const QuadArguments *a, ivec offset) {
    return -((offset > a->cells[0]) + (offset > a->cells[1]) + (offset > a->cells[2]));
}

INLINE void make_choices(const QuadArguments *a, ptrdiff_t at, ptrdiff_t first, int windows,
                         int width, Choices *choices) {
    for (int window = 0; window < windows; window++, at += a->filters) {
        choices[window].origin = CELLS * (a->origins[first + window] - a->origins[first]);
        for (int v = 0; v * LANES < width; v++) {
            int lanes = width - v * LANES;
            // The next block's, which the forward pass wrote long ago.
            __builtin_prefetch(a->indices + at + windows * a->filters + v * LANES, 0, 2);
            ivec winners = load_indices(a->indices + at + v * LANES, lanes);
            choices[window].gradients[v] = load_part(a->dy + at + v * LANES, lanes);
            choices[window].cells[v] = (vec)cell_number(a, winners - a->corners[first + window]);
        }
    }
}

// Sums the taps from `tap` on over the block's windows.
INLINE void quad_tile(int rows, int vectors, const QuadArguments *a, const QuadBlock *block,
                      ptrdiff_t tap) {
    Tile tile;
    const float *from[MAX_ROWS];
    EACH_CELL(r, v)
        tile[r][v] = splat(0);
    EACH_OF(r, rows) {
        from[r] = block->quads + CELLS * (ptrdiff_t)a->steps[tap + r];
        OPAQUE(from[r]);
    }
    for (const Choices *choices = block->choices, *stop = choices + block->windows; choices < stop;
         choices++) {
        ptrdiff_t origin = choices->origin;
        EACH_CELL(r, v)
            tile[r][v] += pick(from[r] + origin, (ivec)choices->cells[v]) * choices->gradients[v];
    }
    accumulate_tile(rows, vectors, tile, block->dweights + tap * a->filters, a->filters,
                    block->width, block->fresh);
}

OUTLINED void quad_panel(const QuadArguments *a, const QuadBlock *block) {
    int vectors = panel_vectors(block->width);
    for (ptrdiff_t tap = 0, rows; tap < a->depth; tap += rows) {
        rows = even_block(a->depth - tap, QUAD_HEIGHT(vectors));
        WITH_TILE_UP_TO(QUAD_HEIGHT, quad_tile, rows, vectors, a, block, tap)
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
                    .dweights = a->dweights + column,
                    .windows = windows,
                    .width = (int)least(a->filters - column, PANEL),
                    .fresh = job->fresh && sample == 0 && first == 0,
                };
                ptrdiff_t at = (sample * a->windows + first) * a->filters + column;
                make_choices(a, at, first, windows, block.width, choices);
                quad_panel(a, &block);
            }
        }
}
