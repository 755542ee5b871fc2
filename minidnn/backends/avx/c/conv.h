// Direct convolution and matmul, forward. A data gradient is the same with other tables.
#pragma once

#include "tile.h"
#include "arguments/conv.h"

enum { ROW_BLOCK = 96 }; // Rows that stay in cache while every panel visits them.

KERNEL(pack, PackArguments) {
    ptrdiff_t panels = divide_up(a->columns, PANEL), depth = (ptrdiff_t)a->tap_count * a->depth;
    Range own = share(job, a->groups * panels, 1);
    for (ptrdiff_t panel = own.start; panel < own.stop; panel++) {
        ptrdiff_t group = panel / panels, column = panel % panels * PANEL;
        int width = (int)least(a->columns - column, PANEL), vectors = panel_vectors(width);
        const float *source = a->source + a->group_starts[group] + column * a->column_stride;
        float *to = a->packed + panel * depth * PANEL;
        for (int tap = 0; tap < a->tap_count; tap++)
            for (ptrdiff_t k = 0; k < a->depth; k++, to += vectors * LANES) {
                const float *from = source + a->taps[tap] + k * a->depth_stride;
                if (a->column_stride == 1) {
                    for (int at = 0; at < width; at += LANES)
                        store(to + at, load_part(from + at, width - at));
                } else if (width == PANEL) {
                    UNROLL for (ptrdiff_t at = 0; at < PANEL; at++) to[at] =
                        from[at * a->column_stride];
                } else {
                    store(to + (vectors - 1) * LANES, splat(0));
                    for (ptrdiff_t at = 0; at < width; at++)
                        to[at] = from[at * a->column_stride];
                }
                for (int at = 0; a->scale && at < width; at++)
                    to[at] *= a->scale[group * a->columns + column + at];
            }
    }
}

// One panel of one table's samples.
typedef struct {
    const float *x, *packed;
    ptrdiff_t at; // Of the panel's first column in y.
    int width;
    Forecast *forecast;
    vec bias[2];
} Panel;

// A pooled kind is the number of cells in the pool's windows.
typedef enum { DENSE, DEPTHWISE, PAIRS = 2, QUADS = 4 } ConvKind;

INLINE void store_tile(int rows, int vectors, Tile tile, const ConvArguments *a, const int *out,
                       ptrdiff_t at, int width) {
    const Epilogue *epilogue = &a->epilogue;
    if (epilogue->addend || epilogue->clamped) {
        if (width == vectors * LANES)
            UNROLL for (int r = 0; r < rows; r++)
                finish(epilogue, vectors, tile[r], at + out[r], LANES, LANES);
        else
            EACH_CELL(r, v)
                finish(epilogue, 1, &tile[r][v], at + out[r] + v * LANES, 0,
                       lanes_of(v, vectors, width));
    } else if (epilogue->clamps) {
        EACH_CELL(r, v)
            tile[r][v] = within(tile[r][v], epilogue->low, epilogue->high);
    }
    float *y = a->y + at;
    if (width == vectors * LANES)
        EACH_CELL(r, v)
            store(y + out[r] + v * LANES, tile[r][v]);
    else
        EACH_CELL(r, v)
            store_part(y + out[r] + v * LANES, tile[r][v], lanes_of(v, vectors, width));
}

// Reduces each window's rows to one, and stores it with the winner's position.
INLINE void store_pooled(int rows, int vectors, int cells, Tile tile, const ConvArguments *a,
                         ptrdiff_t row, const Panel *panel) {
    UNROLL for (int r = 0; r < rows; r += cells) UNROLL for (int v = 0; v < vectors; v++) {
        vec window[QUADS];
        UNROLL for (int cell = 0; cell < cells; cell++) window[cell] = tile[r + cell][v];
        store_maximum(cells, window, a->rows.extra + row + r, &a->epilogue, a->y, a->indices,
                      panel->at + a->rows.out[row + r] + v * LANES,
                      lanes_of(v, vectors, panel->width));
    }
}

// Each channel has its own filter, so x is loaded as vectors where a dense tile broadcasts it.
INLINE void multiply_depthwise(int rows, int vectors, Tile tile, const ConvArguments *a,
                               const int *origins, const Panel *panel) {
    const float *from[MAX_ROWS], *weights = panel->packed;
    UNROLL for (int r = 0; r < rows; r++) from[r] = panel->x + origins[r];
    for (int tap = 0; tap < a->depth; tap++, weights += vectors * LANES) {
        ptrdiff_t step = a->steps[tap];
        vec column[2] = {load(weights), vectors == 2 ? load(weights + LANES) : splat(0)};
        EACH_CELL(r, v)
            tile[r][v] += load(from[r] + step + v * LANES) * column[v];
    }
}

INLINE void sum_tile(int rows, int vectors, ConvKind kind, Tile tile, const ConvArguments *a,
                     const Panel *panel, ptrdiff_t row) {
    EACH_CELL(r, v)
        tile[r][v] = panel->bias[v];
    if (kind == DEPTHWISE) {
        UNROLL for (int r = 0; r < rows; r++)
            prefetch_ahead(a->y + panel->at + a->rows.out[row + r]);
        multiply_depthwise(rows, vectors, tile, a, a->rows.in + row, panel);
    } else {
        multiply(rows, vectors, tile, panel->x, a->rows.in + row, a->steps, a->depth, panel->packed,
                 vectors * LANES,
                 claim_fetches(panel->forecast, a->depth * FETCH_BYTES, panel->packed));
    }
}

INLINE void plain_tiles(int vectors, ConvKind kind, const ConvArguments *a, const Panel *panel,
                        ptrdiff_t row, ptrdiff_t stop) {
    int rows = full_height(vectors), uneven = kind == DEPTHWISE ? rows : 2 * rows;
    for (; stop - row >= uneven || stop - row == rows; row += rows) {
        Tile tile;
        sum_tile(rows, vectors, kind, tile, a, panel, row);
        store_tile(rows, vectors, tile, a, a->rows.out + row, panel->at, panel->width);
    }
    // The rest is stored row by row, so that every height shares that code.
    for (; row < stop; row += rows) {
        Tile tile;
        if (kind == DEPTHWISE) { // Its sums are so short that the CPU overlaps single rows.
            rows = 1;
            sum_tile(1, vectors, kind, tile, a, panel, row);
        } else {
            rows = tile_rows(stop - row, vectors);
            multiply_low(rows, vectors, tile, (vec[2]){panel->bias[0], panel->bias[1]}, panel->x,
                         a->rows.in + row, a->steps, a->depth, panel->packed, vectors * LANES);
        }
        for (int r = 0; r < rows; r++) {
            Tile line;
            copy_tile(1, vectors, tile + r, line);
            store_tile(1, vectors, line, a, a->rows.out + row + r, panel->at, panel->width);
        }
    }
}

// A tile holds whole windows: as many as fit, and at the end one.
INLINE void pooled_tiles(int vectors, ConvKind kind, const ConvArguments *a, const Panel *panel,
                         ptrdiff_t row, ptrdiff_t stop) {
    int cells = kind, most = full_height(vectors) / cells * cells;
    Tile tile;
    for (; most > cells && row + most <= stop; row += most) {
        sum_tile(most, vectors, kind, tile, a, panel, row);
        store_pooled(most, vectors, cells, tile, a, row, panel);
    }
    for (; row < stop; row += cells) {
        sum_tile(cells, vectors, kind, tile, a, panel, row);
        store_pooled(cells, vectors, cells, tile, a, row, panel);
    }
}

INLINE void conv_panel(int vectors, ConvKind kind, const ConvArguments *a, const Panel *panel,
                       ptrdiff_t row, ptrdiff_t stop) {
    if (kind == PAIRS || kind == QUADS)
        pooled_tiles(vectors, kind, a, panel, row, stop);
    else
        plain_tiles(vectors, kind, a, panel, row, stop);
}

INLINE void convolve(ConvKind kind, const ConvArguments *a, const Job *job) {
    ptrdiff_t panels = divide_up(a->columns, PANEL), block = kind == DEPTHWISE ? 24 : ROW_BLOCK;
    EACH_TABLE(a->rows, job, sample, count) {
        Range rows, own;
        share_product(job, count, 24, a->groups * panels, &rows, &own);
        for (ptrdiff_t row = rows.start; row < rows.stop; row += block)
            for (ptrdiff_t index = own.start; index < own.stop; index++) {
                ptrdiff_t group = a->groups == 1 ? 0 : index / panels;
                ptrdiff_t column = (index - group * panels) * PANEL,
                          channel = group * a->columns + column;
                const int *starts = a->group_starts + 2 * group;
                Panel panel = {
                    .x = a->x + sample * a->rows.in_stride +
                         (kind == DEPTHWISE ? starts[0] + column : starts[0]),
                    .packed = a->packed + index * a->depth * PANEL,
                    .at = sample * a->rows.out_stride + starts[1] + column,
                    .width = (int)least(a->columns - column, PANEL),
                    .forecast = job->forecast,
                };
                for (int at = 0; a->bias && at < panel.width; at += LANES)
                    panel.bias[at / LANES] = load_part(a->bias + channel + at, panel.width - at);
                if (panel_vectors(panel.width) == 2)
                    conv_panel(2, kind, a, &panel, row, least(row + block, rows.stop));
                else
                    conv_panel(1, kind, a, &panel, row, least(row + block, rows.stop));
            }
    }
}

KERNEL(conv, ConvArguments) { convolve(DENSE, a, job); }
KERNEL(conv_pool2, ConvArguments) { convolve(PAIRS, a, job); }
KERNEL(conv_pool4, ConvArguments) { convolve(QUADS, a, job); }
// May read up to a vector past the last channel of x.
KERNEL(depthwise, ConvArguments) { convolve(DEPTHWISE, a, job); }
