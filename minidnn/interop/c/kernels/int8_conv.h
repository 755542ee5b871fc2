// int8 convolution, dense and depthwise layers. `terms` has each filter's bias and multiplier.
// The scales were chosen so that no sum can pass 31 bits.
#pragma once

#include "conv.h"
#include "int8_base.h"

typedef struct {
    Axis depth, height, width;
    Index channels;                // Of a pixel of x.
    Index groups, filters;         // Filters of each group.
    Index quads;                   // A filter's weights, in fours. Zeros fill the last.
    Index pool_height, pool_width; // Of a max pool's windows, which have 1, 2 or 4 cells.
    int32_t x_zero, addend_zero;
    int32_t addend_multiplier; // With 16 bits after the point; 0 for no addend.
    Limits y;
} ConvInt8;

// A tile is four pixels. `columns` holds the inputs that they read, widened to 16 bits.
#define TILE_PIXELS 4
#define UNROLLED_QUADS 8

INLINE void widen(const ConvInt8 *s, const int8_t *bytes, Index quads, Index pixel, Index first,
                  int16_t *columns) {
#if ARM_DSP // By quad and then pixel, as the multiplying loop meets them.
    int16_t *to = columns + 4 * (first * TILE_PIXELS + pixel);
    (void)s;
    EACH_OF(quad, quads) {
        const Pairs pairs = pairs_at(bytes + 4 * quad);
        __asm__ volatile("strd %1, %2, [%0], #32"
                         : "+r"(to)
                         : "r"(pairs.even), "r"(pairs.odd)
                         : "memory");
    }
#else // By pixel, so that compilers find a plain dot product.
    EACH_OF(i, 4 * quads)
        columns[4 * (pixel * s->quads + first) + i] = bytes[i];
#endif
}

// Fills one pixel's column. Taps that are no whole quads are first put side by side in `patch`.
INLINE void gather(const ConvInt8 *s, const int8_t *x, Index plane, Index row, Index column,
                   Index pixel, int16_t *columns) {
    const Index run = s->channels / s->groups, taps = s->width.taps;
    int8_t *patch = (int8_t *)(columns + 4 * TILE_PIXELS * s->quads);
    const Index left = cell_of(&s->width, column, 0);
    const int is_one_run =
        s->groups == 1 && s->width.dilation == 1 && left >= 0 && left + taps <= s->width.length;
    const int8_t zeros[4] = {(int8_t)s->x_zero, (int8_t)s->x_zero, (int8_t)s->x_zero,
                             (int8_t)s->x_zero};
    Index done = 0;
    EACH_OF(d, s->depth.taps)
        ROLLED EACH_OF(h, s->height.taps) {
            const Index layer = cell_of(&s->depth, plane, d), line = cell_of(&s->height, row, h);
            const int is_real = is_inside(&s->depth, layer) && is_inside(&s->height, line);
            const Index start = (layer * s->height.length + line) * s->width.length;
            if (run % 4 && is_real && is_one_run) {
                LIBC(memcpy)(patch + done, x + (start + left) * run, (size_t)(taps * run));
                done += taps * run;
                continue;
            }
            ROLLED EACH_OF(w, taps) {
                const Index cell = cell_of(&s->width, column, w);
                const int is_padding = !is_real || !is_inside(&s->width, cell);
                if (run % 4 && is_padding)
                    LIBC(memset)(patch + done, s->x_zero, (size_t)run);
                else if (run % 4)
                    LIBC(memcpy)(patch + done, x + (start + cell) * s->channels, (size_t)run);
                else if (is_padding)
                    ROLLED EACH_OF(i, run / 4) widen(s, zeros, 1, pixel, done / 4 + i, columns);
                else
                    widen(s, x + (start + cell) * s->channels, run / 4, pixel, done / 4, columns);
                done += run;
            }
        }
    if (run % 4) {
        while (done < 4 * s->quads)
            patch[done++] = 0;
        widen(s, patch, s->quads, pixel, 0, columns);
    }
}

#if ARM_DSP
#define PIXEL_STEP(sum)                                                                            \
    "ldrd %[a], %[b], [%[x]], #8\n smlad %[" sum "], %[a], %[even], %[" sum "]\n"                  \
    "smlad %[" sum "], %[b], %[odd], %[" sum "]\n"

// Sixteen multiply-adds in fifteen instructions. As one block, no compiler spills within it.
INLINE void add_quad(const int8_t **weights, const int16_t **x, int32_t *sums) {
    int32_t a, b, even, odd;
    __asm__ volatile("ldr %[odd], [%[w]], #4\n sxtb16 %[even], %[odd]\n"
                     "sxtb16 %[odd], %[odd], ror #8\n" //
                     PIXEL_STEP("s0") PIXEL_STEP("s1") PIXEL_STEP("s2") PIXEL_STEP("s3")
                     : [s0] "+r"(sums[0]), [s1] "+r"(sums[1]), [s2] "+r"(sums[2]),
                       [s3] "+r"(sums[3]), [w] "+r"(*weights), [x] "+r"(*x), [a] "=&r"(a),
                       [b] "=&r"(b), [even] "=&r"(even), [odd] "=&r"(odd));
}
#endif

INLINE void add_filter(const ConvInt8 *s, const int8_t *weights, const int16_t *columns,
                       int32_t *sums) {
#if ARM_DSP
    const int8_t *end = weights + 4 * (s->quads - s->quads % UNROLLED_QUADS);
    if (s->quads >= UNROLLED_QUADS)
        do {
            UNROLL EACH_OF(i, UNROLLED_QUADS) add_quad(&weights, &columns, sums);
        } while (weights != end);
    UNROLL EACH_OF(i, s->quads % UNROLLED_QUADS) add_quad(&weights, &columns, sums);
#else
    Index done = 0;
#if defined __clang__ && defined __wasm_simd128__ && !defined MINIDNN_PLAIN_C
    // Clang does not find this instruction by itself.
    typedef int8_t Narrow __attribute__((vector_size(8), aligned(1), may_alias));
    typedef int16_t Wide __attribute__((vector_size(16), aligned(2), may_alias));
    typedef int32_t Totals __attribute__((vector_size(16)));
    Totals totals[TILE_PIXELS] = {{0}};
    for (; done + 8 <= 4 * s->quads; done += 8) {
        const Wide factors = __builtin_convertvector(*(const Narrow *)(weights + done), Wide);
        UNROLL EACH_OF(pixel, TILE_PIXELS) {
            const Wide values = *(const Wide *)(columns + 4 * pixel * s->quads + done);
            totals[pixel] += __builtin_wasm_dot_s_i32x4_i16x8(factors, values);
        }
    }
    UNROLL EACH_OF(i, 4 * TILE_PIXELS) sums[i / 4] += totals[i / 4][i % 4];
#endif
    for (Index i = done; i < 4 * s->quads; i++) {
        UNROLL EACH_OF(pixel, TILE_PIXELS) {
            sums[pixel] += weights[i] * (int32_t)columns[4 * pixel * s->quads + i];
        }
    }
#endif
}

INLINE int8_t rescaled_with(const ConvInt8 *s, int32_t sum, int32_t multiplier, int8_t addend) {
    const int64_t other = (int64_t)((addend - s->addend_zero) * 65536) * s->addend_multiplier;
    const int32_t total = rounded_shift((int64_t)sum * multiplier + other, 32);
    return clamped_byte(total + s->y.zero, s->y.low, s->y.high);
}

// y = limits(max pool(x * weights + bias) + addend). The biases allow for the zero of x. A tile
// reads all its inputs before it writes.
INLINE void conv_int8(const ConvInt8 *s, const int8_t *x, const int8_t *weights,
                      const int32_t *terms, const int8_t *addend, int8_t *y, int16_t *columns) {
    const Index cells = s->pool_height * s->pool_width, windows = TILE_PIXELS / cells;
    const size_t rows = (size_t)(s->height.outputs / s->pool_height);
    const size_t across = (size_t)(s->width.outputs / s->pool_width);
    const Index total = s->depth.outputs * (Index)(rows * across), step = s->groups * s->filters;
    ROLLED for (Index first = 0; first < total; first += windows) {
        ROLLED EACH_OF(group, s->groups) {
            ROLLED EACH_OF(pixel, TILE_PIXELS) {
                const size_t at = (size_t)lesser(first + pixel / cells, total - 1);
                const Index row = (Index)(at / across % rows) * s->pool_height;
                const Index column = (Index)(at % across) * s->pool_width;
                gather(s, x + group * (s->channels / s->groups),
                       s->depth.outputs > 1 ? (Index)(at / across / rows) : 0,
                       row + pixel % cells / s->pool_width, column + pixel % s->pool_width, pixel,
                       columns);
            }
            ROLLED for (Index filter = group * s->filters; filter < (group + 1) * s->filters;
                        filter++) {
                const int32_t bias = terms[2 * filter];
                int32_t sums[TILE_PIXELS] = {bias, bias, bias, bias};
                add_filter(s, weights + 4 * s->quads * filter, columns, sums);
                const int32_t multiplier = terms[2 * filter + 1];
                UNROLL EACH_OF(window, windows) {
                    const Index at = (first + window) * step + filter;
                    int32_t sum = sums[window * cells];
                    UNROLL EACH_OF(i, cells) {
                        sum = sums[window * cells + i] > sum ? sums[window * cells + i] : sum;
                    }
                    if (total % windows == 0 || window < total % windows || first + window < total)
                        y[at] = s->addend_multiplier ? rescaled_with(s, sum, multiplier, addend[at])
                                                     : rescaled(&s->y, sum, multiplier);
                }
            }
        }
    }
}

typedef struct {
    Index inputs, filters;
    Limits y;
} DenseInt8;

// Up to four filters, whose weights take turns by quad.
INLINE void dense_filters(const DenseInt8 *s, const int8_t *x, const int8_t *weights,
                          const int32_t *terms, Index count, int8_t *y) {
    int32_t sums[4];
    UNROLL EACH_OF(f, count) sums[f] = terms[2 * f];
    ROLLED for (const int8_t *end = x + s->inputs / 4 * 4; x != end; x += 4, weights += 16) {
#if ARM_DSP
        const Pairs values = pairs_at(x);
        UNROLL EACH_OF(f, count) {
            const Pairs factors = pairs_at(weights + 4 * f);
            __asm__ volatile("smlad %0, %1, %2, %0\n smlad %0, %3, %4, %0"
                             : "+r"(sums[f])
                             : "r"(values.even), "r"(factors.even), "r"(values.odd),
                               "r"(factors.odd)
                             : "memory");
        }
#else
        UNROLL EACH_OF(i, 4 * count) sums[i / 4] += x[i % 4] * weights[i];
#endif
    }
    UNROLL EACH_OF(f, count) {
        UNROLL EACH_OF(i, s->inputs % 4) sums[f] += x[i] * weights[4 * f + i];
        y[f] = rescaled(&s->y, sums[f], terms[2 * f + 1]);
    }
}

// For one pixel, where widening the inputs first would only cost memory.
INLINE void dense_int8(const DenseInt8 *s, const int8_t *x, const int8_t *weights,
                       const int32_t *terms, int8_t *y) {
    const Index length = (s->inputs + 3) / 4 * 4, whole = s->filters / 4 * 4;
    ROLLED for (Index f = 0; f < whole; f += 4)
        dense_filters(s, x, weights + f * length, terms + 2 * f, 4, y + f);
    if (whole < s->filters)
        dense_filters(s, x, weights + whole * length, terms + 2 * whole, s->filters % 4, y + whole);
}

typedef struct {
    Axis depth, height, width;
    Index channels;
    int32_t x_zero;
    Limits y;
} DepthwiseInt8;

INLINE void add_channels(const DepthwiseInt8 *s, const int8_t *x, const int8_t *weights,
                         Index count, int32_t *sums) {
#if ARM_DSP
    if (count == 4) {
        const uint32_t offsets = (uint32_t)(uint16_t)-s->x_zero * 0x10001u;
        int32_t a = word_at(x), b = word_at(weights), c, d;
        __asm__ volatile("sxtab16 %[c], %[offsets], %[a]\n sxtb16 %[d], %[b]\n"
                         "smlabb %0, %[c], %[d], %0\n smlatt %2, %[c], %[d], %2\n"
                         "sxtab16 %[c], %[offsets], %[a], ror #8\n sxtb16 %[d], %[b], ror #8\n"
                         "smlabb %1, %[c], %[d], %1\n smlatt %3, %[c], %[d], %3"
                         : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]),
                           "+r"(sums[3]), [c] "=&r"(c), [d] "=&r"(d)
                         : [a] "r"(a), [b] "r"(b), [offsets] "r"(offsets)
                         : "memory");
        return;
    }
#endif
    UNROLL EACH_OF(i, count) sums[i] += (x[i] - s->x_zero) * weights[i];
}

// Up to four channels of one output, whose first tap is at (plane, row, column).
INLINE void depthwise_channels(const DepthwiseInt8 *s, const int8_t *x, const int8_t *weights,
                               const int32_t *terms, Index plane, Index row, Index column,
                               int is_inner, Index count, int8_t *y) {
    int32_t sums[4];
    UNROLL EACH_OF(i, count) sums[i] = terms[2 * i];
    EACH_OF(d, s->depth.taps)
        EACH_OF(h, s->height.taps) {
            const Index layer = plane + d * s->depth.dilation, line = row + h * s->height.dilation;
            if (!is_inner && !(is_inside(&s->depth, layer) && is_inside(&s->height, line)))
                continue;
            EACH_OF(w, s->width.taps) {
                const Index cell = column + w * s->width.dilation;
                const Index pixel = (layer * s->height.length + line) * s->width.length + cell;
                const Index tap = (d * s->height.taps + h) * s->width.taps + w;
                if (is_inner || is_inside(&s->width, cell))
                    add_channels(s, x + pixel * s->channels, weights + tap * s->channels, count,
                                 sums);
            }
        }
    UNROLL EACH_OF(i, count) y[i] = rescaled(&s->y, sums[i], terms[2 * i + 1]);
}

INLINE int reads_no_padding(const Axis *axis, Index first) {
    return first >= 0 && first + (axis->taps - 1) * axis->dilation < axis->length;
}

// Each filter reads its own channel. With one tap it is a batch norm.
INLINE void depthwise_int8(const DepthwiseInt8 *s, const int8_t *x, const int8_t *weights,
                           const int32_t *terms, int8_t *y) {
    const Index whole = s->channels / 4 * 4;
    ROLLED EACH_OF(i, s->depth.outputs) ROLLED EACH_OF(j, s->height.outputs) {
        ROLLED for (Index k = 0; k < s->width.outputs; k++, y += s->channels) {
            const Index plane = cell_of(&s->depth, i, 0), row = cell_of(&s->height, j, 0);
            const Index column = cell_of(&s->width, k, 0);
            if (reads_no_padding(&s->depth, plane) && reads_no_padding(&s->height, row) &&
                reads_no_padding(&s->width, column))
                ROLLED for (Index c = 0; c < whole; c += 4) depthwise_channels(
                    s, x + c, weights + c, terms + 2 * c, plane, row, column, 1, 4, y + c);
            else
                ROLLED for (Index c = 0; c < whole; c += 4) depthwise_channels(
                    s, x + c, weights + c, terms + 2 * c, plane, row, column, 0, 4, y + c);
            if (whole < s->channels)
                depthwise_channels(s, x + whole, weights + whole, terms + 2 * whole, plane, row,
                                   column, 0, s->channels % 4, y + whole);
        }
    }
}
