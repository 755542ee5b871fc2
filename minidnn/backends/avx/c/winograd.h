// 3x3 and 5x5 convolution as 36 small matrix products. Inputs may be read a vector past their end.
#pragma once

#include "conv_grad.h"
#include "winograd_transforms.h"
#include "arguments/winograd.h"

// Keeps the planes of an array out of each other's cache sets.
enum { PLANE_GAP = 16 };
// Products are stored as (row, plane, panel), so that a transform finds them at fixed offsets.
enum { PRODUCT_ROW = PLANES * PANEL + PLANE_GAP };

INLINE int valid_height(int extra) { return extra >> 8; }
INLINE int valid_width(int extra) { return extra & 255; }
INLINE ptrdiff_t filter_plane(ptrdiff_t inputs) { return inputs * PANEL + PLANE_GAP; }

INLINE void transform_filters(int kernel, const WinogradPackArguments *a, const Job *job) {
    Range own = share(job, divide_up(a->columns, PANEL), 1);
    for (ptrdiff_t panel = own.start; panel < own.stop; panel++) {
        ptrdiff_t tap = (ptrdiff_t)a->inputs * panel_vectors(a->columns - panel * PANEL) * LANES;
        const float *from = a->packed + panel * kernel * kernel * a->inputs * PANEL;
        float *to = a->transformed + panel * PLANES * filter_plane(a->inputs);
        for (ptrdiff_t at = 0; at < tap; at += LANES) {
            Square taps;
            EACH_SQUARE(kernel, i, j)
                taps[i][j] = load(from + (i * kernel + j) * tap + at);
            evaluate_square(kernel, true, taps, to + at, filter_plane(a->inputs));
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
    ptrdiff_t a_row, a_step, a_plane, b_plane;
    int depth;
    Forecast *forecast;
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
    float *c = p->c + row * PRODUCT_ROW + plane * PANEL;
    EACH_CELL(r, v)
        store(c + r * PRODUCT_ROW + v * LANES, tile[r][v]);
}

INLINE void multiply_planes(Products products, ptrdiff_t count, int vectors) {
    for (ptrdiff_t plane = 0; plane < PLANES; plane++)
        for (ptrdiff_t row = 0, rows; row < count; row += rows) {
            rows = tile_rows(count - row, vectors);
            fetch_ahead(products.forecast, products.depth * rows * vectors);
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
                                   Square out) {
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

INLINE bool is_blank(const WinogradArguments *a, const float *x, ptrdiff_t i, ptrdiff_t j) {
    const float *pixel = x + (i * a->in_width + j) * a->inputs;
    for (int at = 0; at < a->inputs; at += LANES)
        if (any(load_part(pixel + at, a->inputs - at) != 0))
            return false;
    return true;
}

// Bit i * SPAN + j is set if output (i, j) reads only zeros, as on a black background. The
// transforms would leave rounding noise there, which a ReLU would take for a signal.
static uint64_t blank_outputs(const WinogradArguments *a, const float *x) {
    // Every window holds one of the four middle pixels.
    if (!(is_blank(a, x, 2, 2) || is_blank(a, x, 2, 3) || is_blank(a, x, 3, 2) ||
          is_blank(a, x, 3, 3)))
        return 0;
    uint64_t pixels = 0, outputs = UINT64_MAX;
    for (int cell = 0; cell < PLANES; cell++)
        pixels |= (uint64_t)is_blank(a, x, cell / SPAN, cell % SPAN) << cell;
    for (int i = 0; i < a->kernel; i++)
        for (int j = 0; j < a->kernel; j++)
            outputs &= pixels >> (i * SPAN + j);
    return outputs;
}

// Stores the first `width` of one row of a tile's outputs, for one vector of channels.
INLINE void store_line(int width, int lanes, const WinogradArguments *a, const vec *outputs,
                       vec bias, ptrdiff_t at) {
    vec line[SPAN];
    UNROLL for (int j = 0; j < width; j++) line[j] = outputs[j] + bias;
    finish(&a->epilogue, width, line, at, a->columns, lanes);
    UNROLL for (ptrdiff_t j = 0; j < width; j++)
        store_part(a->y + at + j * a->columns, line[j], lanes);
}

// Turns one tile's products into one vector of channels of its outputs.
INLINE void finish_tile(int size, const WinogradArguments *a, ptrdiff_t sample, ptrdiff_t tile,
                        ptrdiff_t column, const float *products, uint64_t blank) {
    Square out;
    combine_square(size, false, products, out);
    // Every input reaches at least one corner.
    vec corners = (out[0][0] + out[0][size - 1]) + (out[size - 1][0] + out[size - 1][size - 1]);
    if (any(~is_finite(corners)))
        convolve_tile_directly(a, a->x + sample * a->rows.in_stride + a->rows.in[tile], column,
                               out);
    else if (blank)
        EACH_SQUARE(size, i, j)
            out[i][j] = where(splat_int((int)(blank >> (i * SPAN + j) & 1) - 1), out[i][j]);

    int lanes = (int)least(a->columns - column, LANES);
    int height = valid_height(a->rows.extra[tile]), width = valid_width(a->rows.extra[tile]);
    vec bias = a->bias ? load_part(a->bias + column, lanes) : splat(0);
    ptrdiff_t at = sample * a->rows.out_stride + a->rows.out[tile] + column;
    for (int i = 0; i < height; i++, at += (ptrdiff_t)a->out_width * a->columns)
        if (width == size && lanes == LANES)
            store_line(size, LANES, a, out[i], bias, at);
        else
            for (ptrdiff_t j = 0; j < width; j++)
                store_line(1, lanes, a, out[i] + j, bias, at + j * a->columns);
}

INLINE void winograd_block(const WinogradArguments *a, ptrdiff_t sample, ptrdiff_t first,
                           ptrdiff_t tiles, Range panels, Forecast *f) {
    ptrdiff_t padded = divide_up(a->inputs, LANES) * LANES, plane = tiles * padded + PLANE_GAP;
    float *inputs = a->scratch, *products = inputs + PLANES * plane;
    const float *x = a->x + sample * a->rows.in_stride;
    transform_tiles(x, a->rows.in + first, tiles, a->inputs, a->in_width, inputs, plane);
    uint64_t blank[tiles];
    for (ptrdiff_t tile = 0; tile < tiles; tile++)
        blank[tile] = blank_outputs(a, x + a->rows.in[first + tile]);
    for (ptrdiff_t panel = panels.start; panel < panels.stop; panel++) {
        int vectors = panel_vectors(a->columns - panel * PANEL);
        const float *filters = a->transformed + panel * PLANES * filter_plane(a->inputs);
        multiply_planes((Products){inputs, filters, products, padded, 1, plane,
                                   filter_plane(a->inputs), a->inputs, f},
                        tiles, vectors);
        for (ptrdiff_t tile = 0; tile < tiles; tile++)
            for (int at = 0; at < vectors * LANES; at += LANES) {
                const float *from = products + tile * PRODUCT_ROW + at;
                if (a->kernel == 3)
                    finish_tile(4, a, sample, first + tile, panel * PANEL + at, from, blank[tile]);
                else
                    finish_tile(2, a, sample, first + tile, panel * PANEL + at, from, blank[tile]);
            }
    }
}

KERNEL(winograd, WinogradArguments) {
    EACH_TABLE(a->rows, job, sample, count) {
        Range tiles, panels;
        share_product(job, count, 4, divide_up(a->columns, PANEL), &tiles, &panels);
        for (ptrdiff_t first = tiles.start, size; first < tiles.stop; first += size) {
            size = even_block(tiles.stop - first, a->block);
            if (panels.start < panels.stop)
                winograd_block(a, sample, first, size, panels, job->forecast);
        }
    }
}

// Planes of (tile, panel) for one panel of dy, which counts as zero outside the image.
INLINE void transform_gradients(int size, const WinogradGradArguments *a, const float *dy,
                                Range tiles, int width, float *to, ptrdiff_t plane) {
    ptrdiff_t pixel = a->columns, row = a->out_width * pixel;
    for (ptrdiff_t tile = tiles.start; tile < tiles.stop; tile++)
        for (int at = 0; at < width; at += LANES, to += LANES) {
            Square cells;
            int high = valid_height(a->rows.extra[tile]), wide = valid_width(a->rows.extra[tile]);
            const float *corner = dy + a->rows.out[tile] + at;
            if (high == size && wide == size && width - at >= LANES) {
                EACH_SQUARE(size, i, j)
                    cells[i][j] = load(corner + i * row + j * pixel);
            } else {
                EACH_SQUARE(size, i, j)
                    cells[i][j] = splat(0);
                for (int i = 0; i < high; i++)
                    for (int j = 0; j < wide; j++)
                        cells[i][j] = load_part(corner + i * row + j * pixel, width - at);
            }
            evaluate_square(size, false, cells, to, plane);
        }
}

// Turns the products of `rows` input channels and one panel of outputs back into taps.
INLINE void add_taps(int kernel, const WinogradGradArguments *a, const float *products,
                     ptrdiff_t rows, int width, float *dweights, bool fresh) {
    for (ptrdiff_t row = 0; row < rows; row++)
        for (int at = 0; at < width; at += LANES) {
            Square taps;
            combine_square(kernel, true, products + row * PRODUCT_ROW + at, taps);
            float *to = dweights + row * a->columns + at;
            for (int i = 0; i < kernel; i++)
                for (int j = 0; j < kernel; j++, to += (ptrdiff_t)a->inputs * a->columns)
                    accumulate(to, taps[i][j], width - at, fresh);
        }
}

enum { CHANNEL_BLOCK = 16 }; // Input channels whose products are kept at once: one cache line.

INLINE void winograd_grad_block(const WinogradGradArguments *a, ptrdiff_t sample, Range tiles,
                                Range panels, bool fresh, Forecast *f) {
    ptrdiff_t count = tiles.stop - tiles.start, padded = divide_up(a->inputs, LANES) * LANES;
    ptrdiff_t in_plane = count * padded + PLANE_GAP, dy_plane = count * PANEL + PLANE_GAP;
    float *inputs = a->scratch, *gradients = inputs + PLANES * in_plane;
    float *products = gradients + PLANES * dy_plane;
    transform_tiles(a->x + sample * a->rows.in_stride, a->rows.in + tiles.start, count, a->inputs,
                    a->in_width, inputs, in_plane);
    for (ptrdiff_t column = panels.start * PANEL; column < panels.stop * PANEL; column += PANEL) {
        int width = (int)least(a->columns - column, PANEL);
        const float *dy = a->dy + sample * a->rows.out_stride + column;
        if (a->kernel == 3)
            transform_gradients(4, a, dy, tiles, width, gradients, dy_plane);
        else
            transform_gradients(2, a, dy, tiles, width, gradients, dy_plane);
        for (ptrdiff_t channel = 0; channel < a->inputs; channel += CHANNEL_BLOCK) {
            ptrdiff_t rows = least(a->inputs - channel, CHANNEL_BLOCK);
            multiply_planes((Products){inputs + channel, gradients, products, 1, padded, in_plane,
                                       dy_plane, (int)count, f},
                            rows, panel_vectors(width));
            float *dweights = a->dweights + channel * a->columns + column;
            if (a->kernel == 3)
                add_taps(3, a, products, rows, width, dweights, fresh);
            else
                add_taps(5, a, products, rows, width, dweights, fresh);
        }
    }
}

KERNEL(winograd_grad, WinogradGradArguments) {
    Range panels = share(job, divide_up(a->columns, PANEL), 1);
    EACH_TABLE(a->rows, job, sample, count) {
        for (Range tiles = {0, 0}; tiles.stop < count; tiles.start = tiles.stop) {
            tiles.stop += even_block(count - tiles.start, a->block);
            bool fresh = job->fresh && sample == 0 && tiles.start == 0;
            winograd_grad_block(a, sample, tiles, panels, fresh, job->forecast);
        }
    }
}
