// Direct convolution and matmul, forward. A data gradient is the same with other tables.
#pragma once

#include "tile.h"
#include "arguments/conv.h"

enum { ROW_BLOCK = 96 }; // Rows that stay in cache while every panel visits them.

// A vector of steps by a vector of columns, from weights whose steps lie side by side.
OUTLINED void pack_transposed(const float *from, ptrdiff_t column_stride, int steps, int columns,
                              float *to, ptrdiff_t width) {
    vec block[LANES];
    LaneMask mask = first_lanes(steps);
    EACH_OF(column, LANES) {
        const float *line = from + least(column, columns - 1) * column_stride;
        __builtin_prefetch(line + 4 * LANES);
        block[column] = load_masked(line, mask);
    }
    transpose(block);
    EACH_OF(step, LANES)
        if (step < steps)
            store(to + step * width, where(lane_numbers() < columns, block[step]));
}

// One tap of one panel.
INLINE void pack_tap(const PackArguments *a, const float *from, const float *scale, int columns,
                     float *to) {
    ptrdiff_t width = panel_vectors(columns) * LANES;
    for (int at = 0; a->column_stride != 1 && at < columns; at += LANES)
        for (ptrdiff_t k = 0; k < a->depth; k += LANES)
            pack_transposed(from + at * a->column_stride + k, a->column_stride,
                            (int)least(a->depth - k, LANES), (int)least(columns - at, LANES),
                            to + k * width + at, width);
    for (ptrdiff_t k = 0; a->column_stride == 1 && k < a->depth; k++)
        for (int at = 0; at < columns; at += LANES) {
            const float *line = from + k * a->depth_stride + at;
            __builtin_prefetch(line + 8 * a->depth_stride);
            vec weights = load_part(line, columns - at);
            store(to + k * width + at,
                  scale ? weights * load_part(scale + at, columns - at) : weights);
        }
}

KERNEL(pack, PackArguments) {
    ptrdiff_t panels = divide_up(a->columns, PANEL), depth = (ptrdiff_t)a->tap_count * a->depth;
    Range own = share(job, a->groups * panels, 1);
    // Tap by tap, so that the panels find the rest of each row of weights in the cache.
    for (ptrdiff_t tap = 0; tap < a->tap_count; tap++)
        for (ptrdiff_t panel = own.start; panel < own.stop; panel++) {
            ptrdiff_t group = panel / panels, column = panel % panels * PANEL;
            int columns = (int)least(a->columns - column, PANEL);
            const float *from = a->source + a->group_starts[group] + column * a->column_stride;
            float *to = a->packed + panel * depth * PANEL;
            pack_tap(a, from + a->taps[tap],
                     a->scale ? a->scale + group * a->columns + column : NULL, columns,
                     to + tap * a->depth * panel_vectors(columns) * LANES);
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

INLINE Operands operands_of(int vectors, const ConvArguments *a, const Panel *panel,
                            ptrdiff_t row) {
    return (Operands){panel->x, a->rows.in + row, a->steps,
                      a->depth, panel->packed,    vectors * LANES};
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
        multiply(rows, vectors, tile, operands_of(vectors, a, panel, row), panel->forecast);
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
    // A Dense layer often has no more, and so few steps that the stores count.
    if (kind == DENSE && !COMPACT && stop - row == FULL_ROWS / 2) {
        Tile tile;
        sum_tile(FULL_ROWS / 2, vectors, kind, tile, a, panel, row);
        store_tile(FULL_ROWS / 2, vectors, tile, a, a->rows.out + row, panel->at, panel->width);
        return;
    }
    // The rest is stored row by row, so that every height shares that code.
    for (; row < stop; row += rows) {
        Tile tile;
        if (kind == DEPTHWISE) { // Its sums are so short that the CPU overlaps single rows.
            rows = 1;
            sum_tile(1, vectors, kind, tile, a, panel, row);
        } else {
            rows = tile_rows(stop - row, vectors);
            Operands operands = operands_of(vectors, a, panel, row);
            multiply_low(rows, vectors, tile, (vec[2]){panel->bias[0], panel->bias[1]}, &operands);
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
    // Twins leave no very low tile.
    for (; vectors == 1 && kind != DEPTHWISE && kind != PAIRS && !COMPACT && a->has_twins &&
           (stop - row == TWIN_ROWS || stop - row >= TWIN_ROWS + FULL_ROWS / 2);
         row += TWIN_ROWS) {
        Tile tile;
        sum_tile(TWIN_ROWS, 1, kind, tile, a, panel, row);
        if (kind == QUADS)
            store_pooled(TWIN_ROWS, 1, kind, tile, a, row, panel);
        else
            store_tile(TWIN_ROWS, 1, tile, a, a->rows.out + row, panel->at, panel->width);
    }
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
