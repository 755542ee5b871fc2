// The weight gradient of a direct convolution or matmul.
#pragma once

#include "tile.h"
#include "arguments/conv_grad.h"

enum { PIXEL_BLOCK = 128 }; // Pixels summed in registers before dweights is visited.

typedef struct {
    const float *x, *dy;
    const int *origins, *steps; // Of the block's pixels, and of the taps.
    float *dweights;
    ptrdiff_t dy_stride, channels;
    int pixels, width;
    bool fresh;
    Forecast *forecast;
} GradBlock;

OUTLINED void accumulate_low_tile(int rows, Tile tile, float *to, ptrdiff_t stride, int width,
                                  bool fresh) {
    for (int r = 0; r < rows && !fresh; r++)
        for (int v = 0; v * LANES < width; v++)
            tile[r][v] += load_part(to + r * stride + v * LANES, width - v * LANES);
    for (int r = 0; r < rows; r++)
        for (int v = 0; v * LANES < width; v++)
            store_part(to + r * stride + v * LANES, tile[r][v], width - v * LANES);
}

// Adds a tile to rows of weights that lie `stride` apart. All loads come first: a ragged row's
// last vector overlaps the next row, whose load would wait for that store to reach the cache.
INLINE void accumulate_tile(int rows, int vectors, Tile tile, float *to, ptrdiff_t stride,
                            int width, bool fresh) {
    if (rows == full_height(vectors)) {
        if (!fresh)
            EACH_CELL(r, v)
                tile[r][v] += load_part(to + r * stride + v * LANES, lanes_of(v, vectors, width));
        EACH_CELL(r, v)
            store_part(to + r * stride + v * LANES, tile[r][v], lanes_of(v, vectors, width));
    } else {
        Tile copied;
        copy_tile(rows, vectors, tile, copied);
        accumulate_low_tile(rows, copied, to, stride, width, fresh);
    }
}

INLINE Operands grad_operands(const GradBlock *block, ptrdiff_t k) {
    return (Operands){block->x,      block->steps + k, block->origins,
                      block->pixels, block->dy,        block->dy_stride};
}

INLINE void grad_tile(int rows, int vectors, const GradBlock *block, ptrdiff_t k) {
    Tile tile;
    EACH_CELL(r, v)
        tile[r][v] = splat(0);
    multiply(rows, vectors, tile, grad_operands(block, k), block->forecast);
    accumulate_tile(rows, vectors, tile, block->dweights + k * block->channels, block->channels,
                    block->width, block->fresh);
}

// Sums a block of taps over a block of pixels. May read up to a vector past the last channel.
INLINE void depthwise_grad_tile(int rows, int vectors, const GradBlock *block, ptrdiff_t k) {
    Tile tile;
    const float *from[MAX_ROWS], *dy = block->dy;
    EACH_CELL(r, v)
        tile[r][v] = splat(0);
    UNROLL for (int r = 0; r < rows; r++) from[r] = block->x + block->steps[k + r];
    for (int pixel = 0; pixel < block->pixels; pixel++, dy += block->dy_stride) {
        ptrdiff_t origin = block->origins[pixel];
        vec column[2] = {load(dy), vectors == 2 ? load(dy + LANES) : splat(0)};
        EACH_CELL(r, v)
            tile[r][v] += load(from[r] + origin + v * LANES) * column[v];
    }
    accumulate_tile(rows, vectors, tile, block->dweights + k * block->channels, block->channels,
                    block->width, block->fresh);
}

// Apart from the loops around it, whose variables would crowd the tiles out of their registers.
OUTLINED void depthwise_grad_taps(int rows, GradBlock block, ptrdiff_t k) {
    WITH_TILE(depthwise_grad_tile, rows, panel_vectors(block.width), &block, k);
}

INLINE void grad_panel(bool depthwise, GradBlock block, Range taps) {
    int vectors = panel_vectors(block.width);
    // A copy of dy's panel makes ragged widths safe to load, and long strides cheap to reread.
    _Alignas(64) float packed[PIXEL_BLOCK * PANEL];
    bool reread = block.dy_stride > PANEL && taps.stop - taps.start > 4 * WIDE_ROWS;
    if (block.width % LANES || reread) {
        for (ptrdiff_t pixel = 0; pixel < block.pixels; pixel++)
            for (int at = 0; at < block.width; at += LANES) {
                vec v = load_part(block.dy + pixel * block.dy_stride + at, block.width - at);
                store(packed + pixel * vectors * LANES + at, v);
            }
        block.dy = packed;
        block.dy_stride = vectors * LANES;
    }
    for (ptrdiff_t k = taps.start, rows; k < taps.stop; k += rows) {
        rows = tile_rows(taps.stop - k, vectors);
        if (depthwise) {
            depthwise_grad_taps(rows, block, k);
        } else if (rows < full_height(vectors)) {
            Tile tile;
            Operands operands = grad_operands(&block, k);
            multiply_low(rows, vectors, tile, (vec[2]){0}, &operands);
            accumulate_low_tile(rows, tile, block.dweights + k * block.channels, block.channels,
                                block.width, block.fresh);
        } else if (vectors == 2) {
            grad_tile(WIDE_ROWS, 2, &block, k);
        } else {
            grad_tile(FULL_ROWS, 1, &block, k);
        }
    }
}

INLINE void weight_gradient(bool depthwise, const ConvGradArguments *a, const Job *job) {
    ptrdiff_t panels = divide_up(a->columns, PANEL), channels = (ptrdiff_t)a->groups * a->columns;
    Range taps, own;
    share_product(job, a->depth, 2 * WIDE_ROWS, a->groups * panels, &taps, &own);
    EACH_TABLE(a->rows, job, sample, count) {
        for (ptrdiff_t pixel = 0; pixel < count; pixel += PIXEL_BLOCK)
            for (ptrdiff_t index = own.start; index < own.stop; index++) {
                ptrdiff_t group = index / panels, column = index % panels * PANEL;
                ptrdiff_t channel = group * a->columns + column;
                GradBlock block = {
                    .x = a->x + sample * a->rows.in_stride +
                         (depthwise ? column : group * a->group_inputs),
                    .dy = a->dy + sample * a->rows.out_stride + pixel * channels + channel,
                    .origins = a->rows.in + pixel,
                    .steps = a->steps,
                    .dweights = a->dweights + channel,
                    .dy_stride = channels,
                    .channels = channels,
                    .pixels = (int)least(count - pixel, PIXEL_BLOCK),
                    .width = (int)least(a->columns - column, PANEL),
                    .fresh = job->fresh && sample == 0 && pixel == 0,
                    .forecast = job->forecast,
                };
                grad_panel(depthwise, block, taps);
            }
    }
}

KERNEL(conv_grad, ConvGradArguments) { weight_gradient(false, a, job); }
KERNEL(depthwise_grad, ConvGradArguments) { weight_gradient(true, a, job); }
