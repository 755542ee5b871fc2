// Convolution, dense and depthwise layers, with an addition, a function and a pool fused in.
#pragma once

#include "vector.h"

// Tap j of output o reads o * stride - before + j * dilation.
typedef struct {
    Index length, outputs, taps, stride, dilation, before;
} Axis;

typedef struct {
    Axis depth, height, width;
    Index channels;                // Of a pixel of x.
    Index groups, filters;         // Filters of each group.
    Index run;                     // The values that a filter reads in a row, at each tap.
    int depthwise;                 // One group, whose every filter reads its own channel.
    Index left, right;             // So many outputs at each end of a row read padding.
    Index panel;                   // Weights are (groups, filters / panel, taps, run, panel).
    Index pixels, vectors;         // The tile of outputs that stays in registers.
    int by_pixel;                  // Whether a pixel gets all its filters before the next.
    Index pool_height, pool_width; // Windows that divide the outputs; also `pixels`.
    int averages;                  // Or else the pool takes maxima.
    float a, b;                    // For the function.
} Conv;

typedef struct {
    const float *x, *weights, *bias, *zeros, *addend;
    float *y;
} ConvArrays;

// A tile's first output. Its first `done` pixels belong to the tile before it.
typedef struct {
    Index plane, row, column, filter, done;
} Corner;

#define MOST_SUMS BY_TARGET(32, 16, 32, 16, 16)

INLINE Index cell_of(const Axis *axis, Index output, Index tap) {
    return output * axis->stride - axis->before + tap * axis->dilation;
}

INLINE int is_inside(const Axis *axis, Index cell) { return (size_t)cell < (size_t)axis->length; }

INLINE Index weights_of_filter(const Conv *s, Index filter) {
    const Index rows = s->depth.taps * s->height.taps * s->width.taps * s->run;
    return s->panel == s->filters ? filter
                                  : filter / s->panel * s->panel * rows + filter % s->panel;
}

// Adds one tap to a tile. Its first pixel reads x[start], which is in column `cell`. Weights are
// loaded as whole vectors: the array is padded, and the spare lanes are never stored.
INLINE void add_tap(const Conv *s, const ConvArrays *arrays, Index start, Index cell,
                    const float *weights, Index filters, Vector *sums) {
    const Index vectors = (filters + LANES - 1) / LANES, step = s->width.stride * s->channels;
    // Only pixels near a tile's ends can read padding. The others share one pointer.
    const float *ends[MOST_SUMS];
    UNROLL EACH_OF(i, s->pixels) {
        const int is_real = is_inside(&s->width, cell + i * s->width.stride);
        ends[i] = is_real ? arrays->x + (start + i * step) : arrays->zeros;
    }
    const float *middle = arrays->x;
    if (s->left + s->right < s->pixels)
        middle += start + s->left * step;
#if GCC_LANES
    // Otherwise gcc keeps a pointer for each pixel, and runs out of registers.
    __asm__("" : "+r"(middle));
#endif
    EACH_OF(k, s->run) {
        Vector factors[MOST_SUMS];
        UNROLL EACH_OF(v, vectors) {
            factors[v] = load(weights + k * s->panel + weights_of_filter(s, v * LANES), LANES);
        }
        UNROLL EACH_OF(i, s->pixels) {
            const int is_end = i < s->left || i >= s->pixels - s->right;
            const float *x = is_end ? ends[i] + k : middle + k + (i - s->left) * step;
            UNROLL EACH_OF(v, vectors) {
                const Index lanes = lesser(LANES, filters - v * LANES);
                const Vector value = s->depthwise ? load(x + v * LANES, lanes) : splat(*x);
                sums[i * vectors + v] = multiply_add(value, factors[v], sums[i * vectors + v]);
            }
        }
    }
}

INLINE Vector pooled(const Conv *s, Vector a, Vector b) {
    return s->averages ? a + b : larger(a, b);
}

// A pool's window is joined along a row in registers, and across rows in y.
INLINE void store_tile(const Conv *s, const ConvArrays *arrays, Function *function, Corner corner,
                       Index filters, const Vector *sums) {
    const Index vectors = (filters + LANES - 1) / LANES, step = s->groups * s->filters;
    const Index row = (corner.plane * s->height.outputs + corner.row) / s->pool_height;
    const Index first = (row * s->width.outputs + corner.column) / s->pool_width * step;
    const Index row_of_window = corner.row % s->pool_height;
    UNROLL EACH_OF(i, s->pixels / s->pool_width) {
        if (i * s->pool_width < corner.done)
            continue;
        UNROLL EACH_OF(v, vectors) {
            const Index lanes = lesser(LANES, filters - v * LANES);
            const Index at = first + i * step + corner.filter + v * LANES;
            const Vector *window = sums + i * s->pool_width * vectors + v;
            Vector value = arrays->addend ? *window + load(arrays->addend + at, lanes) : *window;
            value = function(value, s->a, s->b);
            UNROLL EACH_OF(j, s->pool_width - 1) {
                value = pooled(s, value, function(window[(j + 1) * vectors], s->a, s->b));
            }
            if (row_of_window > 0)
                value = pooled(s, value, load(arrays->y + at, lanes));
            if (s->averages && row_of_window == s->pool_height - 1)
                value *= 1.f / (float)(s->pool_height * s->pool_width);
            store(arrays->y + at, value, lanes);
        }
    }
}

INLINE void conv_tile(const Conv *s, const ConvArrays *arrays, Function *function, Index group,
                      Corner corner, Index filters) {
    const Index vectors = (filters + LANES - 1) / LANES;
    const Index rows = s->depth.taps * s->height.taps * s->width.taps * s->run;
    const Index channel = s->depthwise ? corner.filter : group * s->run;
    const float *weights = arrays->weights + group * rows * s->filters;
    weights += weights_of_filter(s, corner.filter);
    corner.filter += group * s->filters;
    Vector sums[MOST_SUMS];
    UNROLL EACH_OF(i, s->pixels * vectors) {
        sums[i] = load(arrays->bias + corner.filter + i % vectors * LANES, LANES);
    }
    EACH_OF(d, s->depth.taps)
        EACH_OF(h, s->height.taps) {
            const Index plane = cell_of(&s->depth, corner.plane, d);
            const Index row = cell_of(&s->height, corner.row, h);
            if (!is_inside(&s->depth, plane) || !is_inside(&s->height, row))
                continue;
            EACH_OF(w, s->width.taps) {
                const Index cell = cell_of(&s->width, corner.column, w);
                const Index pixel = (plane * s->height.length + row) * s->width.length + cell;
                const Index tap = (d * s->height.taps + h) * s->width.taps + w;
                add_tap(s, arrays, pixel * s->channels + channel, cell,
                        weights + tap * s->run * s->panel, filters, sums);
            }
        }
    store_tile(s, arrays, function, corner, filters, sums);
}

// y = pool(function(x * weights + bias + addend)). `zeros` stands for a pixel of padding.
INLINE void conv(const Conv *s, const float *x, const float *weights, const float *bias,
                 const float *zeros, const float *addend, Function *function, float *y) {
    const ConvArrays arrays = {x, weights, bias, zeros, addend, y};
    const Index tile = s->vectors * LANES, span = s->by_pixel ? s->filters : tile;
    const Index columns = s->width.outputs, rest = s->filters % tile;
    EACH_OF(group, s->groups)
        for (Index first = 0; first < s->filters; first += span) {
            EACH_OF(plane, s->depth.outputs)
                EACH_OF(row, s->height.outputs) {
                    for (Index column = 0; column < columns; column += s->pixels) {
                        // The last tile of a row moves back until it fits.
                        const Index back =
                            columns % s->pixels ? lesser(column, columns - s->pixels) : column;
                        for (Index filter = first; filter < first + span; filter += tile) {
                            const Corner corner = {plane, row, back, filter, column - back};
                            if (rest == 0 || filter + tile <= s->filters)
                                conv_tile(s, &arrays, function, group, corner, tile);
                            else
                                conv_tile(s, &arrays, function, group, corner, rest);
                        }
                    }
                }
        }
}
