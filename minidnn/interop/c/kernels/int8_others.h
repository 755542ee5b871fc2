// int8 activations, sums, products, pools and copies, and the ways to and from float.
#pragma once

#include "copy.h"
#include "int8_base.h"
#include "pool.h"

// The byte q stands for scale * (q - zero).
typedef struct {
    Index size;
    float scale;
    int32_t zero;
} Bytes;

// NaN counts as 0.
INLINE void quantize(const Bytes *s, const float *x, int8_t *y) {
    EACH_OF(i, s->size) {
        const float steps = LIBC(rintf)(x[i] / s->scale);
        const int32_t whole = steps > 255      ? 255
                              : steps < -255   ? -255
                              : steps == steps ? (int32_t)steps
                                               : 0;
        y[i] = clamped_byte(whole + s->zero, -128, 127);
    }
}

INLINE void dequantize(const Bytes *s, const int8_t *x, float *y) {
    EACH_OF(i, s->size)
        y[i] = (float)(x[i] - s->zero) * s->scale;
}

INLINE void fill_int8(const Bytes *s, int8_t *y) { LIBC(memset)(y, s->zero, (size_t)s->size); }

INLINE void lookup(const Bytes *s, const int8_t *x, const int8_t *table, int8_t *y) {
    EACH_OF(i, s->size)
        y[i] = (table + 128)[x[i]];
}

INLINE void copy_int8(const Copy *s, const int8_t *x, int8_t *y) {
    EACH_OF(row, walk_size(&s->source)) {
        const int8_t *from = x + walk_offset(&s->source, row);
        int8_t *to = y + walk_offset(&s->target, row);
        EACH_OF(i, s->length)
            to[i * s->target_step] = from[i * s->source_step];
    }
}

typedef struct {
    Walk left, right; // Where the rows begin.
    Index length, left_step, right_step;
    int32_t zeros[3];   // Of left, right and y.
    int32_t factors[3]; // Of left, right and their product, which sum to less than 2^30.
    int shift;
} Combine;

INLINE void combine(const Combine *s, const int8_t *left, const int8_t *right, int8_t *y) {
    EACH_OF(row, walk_size(&s->left)) {
        const int8_t *lefts = left + walk_offset(&s->left, row);
        const int8_t *rights = right + walk_offset(&s->right, row);
        EACH_OF(i, s->length) {
            const int32_t a = lefts[i * s->left_step] - s->zeros[0];
            const int32_t b = rights[i * s->right_step] - s->zeros[1];
            const int32_t total = s->factors[0] * a + s->factors[1] * b + s->factors[2] * a * b;
            *y++ = clamped_byte(rounded_shift(total, s->shift) + s->zeros[2], -128, 127);
        }
    }
}

typedef struct {
    Pool pool;
    int32_t x_zero, y_zero;
    Index multiplier_step; // 0 if all windows have one multiplier.
    int shift;
} PoolInt8;

INLINE void pool_channels(const PoolInt8 *whole, const int8_t *x, const int32_t *tables,
                          Window window, int32_t multiplier, Index count, int8_t *y) {
    const Pool *s = &whole->pool;
    int32_t totals[4];
    UNROLL EACH_OF(i, count) totals[i] = s->takes_max ? -128 : 0;
    EACH_TAP(window) {
        const int8_t *cell = x + position_of(s, tables, d, h, w) * s->channels;
        UNROLL EACH_OF(i, count) {
            const int32_t larger_byte = cell[i] > totals[i] ? cell[i] : totals[i];
            totals[i] = s->takes_max ? larger_byte : totals[i] + (cell[i] - whole->x_zero);
        }
    }
    UNROLL EACH_OF(i, count) {
        const int32_t mean = rounded_shift((int64_t)totals[i] * multiplier, whole->shift);
        y[i] = s->takes_max ? (int8_t)totals[i] : clamped_byte(mean + whole->y_zero, -128, 127);
    }
}

INLINE void pool_int8(const PoolInt8 *s, const int8_t *x, const int32_t *tables,
                      const int32_t *multipliers, int8_t *y) {
    const Index channels = s->pool.channels, whole = channels / 4 * 4;
    ROLLED for (Index output = 0; output < count_windows(&s->pool); output++, y += channels) {
        const Window window = window_at(&s->pool, output);
        const int32_t multiplier = multipliers[output * s->multiplier_step];
        ROLLED for (Index c = 0; c < whole; c += 4)
            pool_channels(s, x + c, tables, window, multiplier, 4, y + c);
        if (whole < channels)
            pool_channels(s, x + whole, tables, window, multiplier, channels % 4, y + whole);
    }
}
