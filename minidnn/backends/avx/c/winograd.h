// 3x3 and 5x5 convolution as 36 small matrix products. Inputs may be read a vector past their end.
#pragma once

#include "conv_grad.h"
#include "winograd_transforms.h"

// Keeps the planes of a scratch array out of each other's cache sets.
enum { PLANE_GAP = 16 };

INLINE int valid_height(int extra) { return extra >> 8; }
INLINE int valid_width(int extra) { return extra & 255; }

INLINE void transform_filters(int kernel, const WinogradPackArguments *a, const Job *job) {
    Range own = share(job, divide_up(a->columns, PANEL), 1);
    for (ptrdiff_t panel = own.start; panel < own.stop; panel++) {
        ptrdiff_t plane = (ptrdiff_t)a->inputs * panel_vectors(a->columns - panel * PANEL) * LANES;
        const float *from = a->packed + panel * kernel * kernel * a->inputs * PANEL;
        float *to = a->transformed + panel * PLANES * a->inputs * PANEL;
        for (ptrdiff_t at = 0; at < plane; at += LANES) {
            vec taps[SPAN][SPAN];
            UNROLL for (int i = 0; i < kernel; i++) UNROLL for (int j = 0; j < kernel; j++) {
                taps[i][j] = load(from + (i * kernel + j) * plane + at);
            }
            evaluate_square(kernel, true, taps, to + at, plane);
        }
    }
}

KERNEL(winograd_pack, WinogradPackArguments) {
    if (a->kernel == 3)
        transform_filters(3, a, job);
    else
        transform_filters(5, a, job);
}

// For each of the 36 planes, c = a b. Row r of a starts at r * a_row and steps by a_step.
typedef struct {
    const float *a, *b;
    float *c;
    ptrdiff_t a_row, a_step, a_plane, b_plane, c_plane;
    int depth;
} Products;

INLINE void product_tile(int rows, int vectors, const Products *p, ptrdiff_t row, ptrdiff_t plane) {
    Tile tile;
    const float *from[MAX_ROWS], *b = p->b + plane * p->b_plane;
    UNROLL for (int r = 0; r < rows; r++) from[r] =
        p->a + plane * p->a_plane + (row + r) * p->a_row;
    EACH_CELL(r, v)
        tile[r][v] = splat(0);
    for (ptrdiff_t k = 0; k < p->depth; k++, b += vectors * LANES)
        multiply_step(rows, vectors, tile, from, k * p->a_step, b);
    float *c = p->c + plane * p->c_plane + row * PANEL;
    EACH_CELL(r, v)
        store(c + r * PANEL + v * LANES, tile[r][v]);
}

INLINE void multiply_planes(Products products, ptrdiff_t count, int vectors) {
    for (ptrdiff_t plane = 0; plane < PLANES; plane++)
        for (ptrdiff_t row = 0, rows; row < count; row += rows) {
            rows = tile_rows(count - row, vectors);
            WITH_TILE(product_tile, rows, vectors, &products, row, plane)
        }
}

// Planes of (tile, channel), with channels rounded up to whole vectors.
static void transform_tiles(const float *x, const int *origins, ptrdiff_t tiles, ptrdiff_t inputs,
                            ptrdiff_t width, float *to, ptrdiff_t plane) {
    for (ptrdiff_t tile = 0; tile < tiles; tile++)
        for (ptrdiff_t at = 0; at < inputs; at += LANES, to += LANES)
            transform_input(x + origins[tile] + at, inputs, width * inputs, to, plane);
}

// The transforms would spread a NaN or an infinity over its whole tile, so such a tile is done
// again directly.
static void convolve_tile_directly(const WinogradArguments *a, const float *x, ptrdiff_t column,
                                   vec out[SPAN][SPAN]) {
    ptrdiff_t panel = column / PANEL, row = (ptrdiff_t)a->kernel * a->inputs;
    ptrdiff_t stride = panel_vectors(a->columns - panel * PANEL) * LANES;
    const float *weights = a->packed + panel * a->kernel * row * PANEL + column % PANEL;
    for (ptrdiff_t i = 0; i <= SPAN - a->kernel; i++)
        for (ptrdiff_t j = 0; j <= SPAN - a->kernel; j++) {
            out[i][j] = splat(0);
            for (ptrdiff_t tap = 0; tap < a->kernel; tap++)
                for (ptrdiff_t k = 0; k < row; k++)
                    out[i][j] += x[((i + tap) * a->in_width + j) * a->inputs + k] *
                                 load(weights + (tap * row + k) * stride);
        }
}

// Turns one tile's products into one vector of channels of its outputs.
INLINE void finish_tile(int size, const WinogradArguments *a, ptrdiff_t sample, ptrdiff_t tile,
                        ptrdiff_t column, const float *products, ptrdiff_t plane) {
    vec out[SPAN][SPAN], total = splat(0);
    int lanes = (int)least(a->columns - column, LANES);
    combine_square(size, false, products, plane, out);
    UNROLL for (int i = 0; i < size; i++) UNROLL for (int j = 0; j < size; j++) total += out[i][j];
    if (any(~is_finite(total)))
        convolve_tile_directly(a, a->x + sample * a->rows.in_stride + a->rows.in[tile], column,
                               out);

    vec bias = a->bias ? load_part(a->bias + column, lanes) : splat(0);
    ptrdiff_t corner = sample * a->rows.out_stride + a->rows.out[tile] + column;
    int height = valid_height(a->rows.extra[tile]), width = valid_width(a->rows.extra[tile]);
    for (ptrdiff_t i = 0; i < height; i++)
        UNROLL for (int j = 0; j < size; j++) {
            ptrdiff_t at = corner + (i * a->out_width + j) * a->columns;
            if (j < width)
                store_part(a->y + at, finished(&a->epilogue, out[i][j] + bias, at, lanes), lanes);
        }
}

INLINE void winograd_block(const WinogradArguments *a, ptrdiff_t sample, ptrdiff_t first,
                           ptrdiff_t tiles, Range panels) {
    ptrdiff_t padded = divide_up(a->inputs, LANES) * LANES;
    ptrdiff_t in_plane = tiles * padded + PLANE_GAP, out_plane = tiles * PANEL + PLANE_GAP;
    float *inputs = a->scratch, *products = inputs + PLANES * in_plane;
    transform_tiles(a->x + sample * a->rows.in_stride, a->rows.in + first, tiles, a->inputs,
                    a->in_width, inputs, in_plane);
    for (ptrdiff_t panel = panels.start; panel < panels.stop; panel++) {
        int vectors = panel_vectors(a->columns - panel * PANEL);
        const float *filters = a->transformed + panel * PLANES * a->inputs * PANEL;
        multiply_planes((Products){inputs, filters, products, padded, 1, in_plane,
                                   (ptrdiff_t)a->inputs * vectors * LANES, out_plane, a->inputs},
                        tiles, vectors);
        for (ptrdiff_t tile = 0; tile < tiles; tile++)
            for (int at = 0; at < vectors * LANES; at += LANES) {
                const float *from = products + tile * PANEL + at;
                if (a->kernel == 3)
                    finish_tile(4, a, sample, first + tile, panel * PANEL + at, from, out_plane);
                else
                    finish_tile(2, a, sample, first + tile, panel * PANEL + at, from, out_plane);
            }
    }
}

// The size of the next of several blocks of at most `most`, all about equal.
INLINE ptrdiff_t even_block(ptrdiff_t left, ptrdiff_t most) {
    return divide_up(left, divide_up(left, most));
}

KERNEL(winograd, WinogradArguments) {
    EACH_TABLE(a->rows, job, sample, count) {
        Range tiles, panels;
        share_product(job, count, 4, divide_up(a->columns, PANEL), &tiles, &panels);
        for (ptrdiff_t first = tiles.start, size; first < tiles.stop; first += size) {
            size = even_block(tiles.stop - first, a->block);
            if (panels.start < panels.stop)
                winograd_block(a, sample, first, size, panels);
        }
    }
}

// Planes of (tile, panel) for one panel of dy, which counts as zero outside the image.
INLINE void transform_gradients(int size, const WinogradGradArguments *a, const float *dy,
                                ptrdiff_t first, ptrdiff_t tiles, int width, float *to,
                                ptrdiff_t plane) {
    for (ptrdiff_t tile = first; tile < first + tiles; tile++)
        for (int at = 0; at < width; at += LANES, to += LANES) {
            vec cells[SPAN][SPAN];
            int extra = a->rows.extra[tile];
            const float *corner = dy + a->rows.out[tile] + at;
            UNROLL for (int i = 0; i < size; i++) UNROLL for (int j = 0; j < size; j++) {
                ptrdiff_t cell = ((ptrdiff_t)i * a->out_width + j) * a->columns;
                bool inside = i < valid_height(extra) && j < valid_width(extra);
                cells[i][j] = inside ? load_part(corner + cell, width - at) : splat(0);
            }
            evaluate_square(size, false, cells, to, plane);
        }
}

// Turns the products of a few input channels and one panel back into taps.
INLINE void add_taps(int kernel, const WinogradGradArguments *a, const float *products,
                     ptrdiff_t plane, ptrdiff_t rows, int width, float *dweights, bool fresh) {
    for (ptrdiff_t row = 0; row < rows; row++)
        for (int at = 0; at < width; at += LANES) {
            vec taps[SPAN][SPAN];
            combine_square(kernel, true, products + row * PANEL + at, plane, taps);
            UNROLL for (int i = 0; i < kernel; i++) UNROLL for (int j = 0; j < kernel; j++) {
                ptrdiff_t k = (ptrdiff_t)(i * kernel + j) * a->inputs + row;
                accumulate(dweights + k * a->columns + at, taps[i][j], width - at, fresh);
            }
        }
}

enum { CHANNEL_BLOCK = 16 }; // Input channels whose products are kept at once: one cache line.

INLINE void winograd_grad_block(const WinogradGradArguments *a, ptrdiff_t sample, ptrdiff_t first,
                                ptrdiff_t tiles, Range panels, bool fresh) {
    ptrdiff_t padded = divide_up(a->inputs, LANES) * LANES;
    ptrdiff_t in_plane = tiles * padded + PLANE_GAP, dy_plane = tiles * PANEL + PLANE_GAP;
    ptrdiff_t out_plane = CHANNEL_BLOCK * PANEL + PLANE_GAP;
    float *inputs = a->scratch, *gradients = inputs + PLANES * in_plane;
    float *products = gradients + PLANES * dy_plane;
    transform_tiles(a->x + sample * a->rows.in_stride, a->rows.in + first, tiles, a->inputs,
                    a->in_width, inputs, in_plane);
    for (ptrdiff_t column = panels.start * PANEL; column < panels.stop * PANEL; column += PANEL) {
        int width = (int)least(a->columns - column, PANEL);
        const float *dy = a->dy + sample * a->rows.out_stride + column;
        if (a->kernel == 3)
            transform_gradients(4, a, dy, first, tiles, width, gradients, dy_plane);
        else
            transform_gradients(2, a, dy, first, tiles, width, gradients, dy_plane);
        for (ptrdiff_t channel = 0; channel < a->inputs; channel += CHANNEL_BLOCK) {
            ptrdiff_t rows = least(a->inputs - channel, CHANNEL_BLOCK);
            multiply_planes((Products){inputs + channel, gradients, products, 1, padded, in_plane,
                                       dy_plane, out_plane, (int)tiles},
                            rows, panel_vectors(width));
            float *dweights = a->dweights + channel * a->columns + column;
            if (a->kernel == 3)
                add_taps(3, a, products, out_plane, rows, width, dweights, fresh);
            else
                add_taps(5, a, products, out_plane, rows, width, dweights, fresh);
        }
    }
}

KERNEL(winograd_grad, WinogradGradArguments) {
    Range panels = share(job, divide_up(a->columns, PANEL), 1);
    EACH_TABLE(a->rows, job, sample, count) {
        for (ptrdiff_t first = 0, size; first < count; first += size) {
            size = even_block(count - first, a->block);
            bool fresh = job->fresh && sample == 0 && first == 0;
            winograd_grad_block(a, sample, first, size, panels, fresh);
        }
    }
}

#define WINOGRAD_KERNELS NAMED(winograd_pack), NAMED(winograd), NAMED(winograd_grad)
