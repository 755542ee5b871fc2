// Maps, arithmetic and batch norm. Each may write over an operand of its own size.
#pragma once

#include "vector.h"
#include "walk.h"

typedef struct {
    Index size;
    float a, b;
} Map;

INLINE void map(const Map *s, const float *x, Function *function, float *y) {
    EACH_PART(s->size, store(y + at, function(load(x + at, lanes), s->a, s->b), lanes));
}

typedef Vector Combiner(Vector a, Vector b);

HELPER Vector binary_add(Vector a, Vector b) { return a + b; }

HELPER Vector binary_subtract(Vector a, Vector b) { return a - b; }

HELPER Vector binary_multiply(Vector a, Vector b) { return a * b; }

HELPER Vector binary_divide(Vector a, Vector b) { return a / b; }

HELPER Vector binary_maximum(Vector a, Vector b) { return larger(a, b); }

HELPER Vector binary_minimum(Vector a, Vector b) { return -larger(-a, -b); }

HELPER Vector binary_not_less(Vector a, Vector b) { return choose(a < b, splat(0), splat(1)); }

HELPER Vector binary_power(Vector a, Vector b) {
    EACH_OF(lane, LANES)
        LANE(a, lane) = LIBC(powf)(LANE(a, lane), LANE(b, lane));
    return a;
}

typedef struct {
    Walk left, right;                    // Where the rows begin.
    Index length, left_step, right_step; // A step is 1, or 0 to repeat a value.
    float a, b;
} Binary;

INLINE void binary(const Binary *s, const float *left, const float *right, Combiner *combiner,
                   Function *function, float *y) {
    EACH_OF(row, walk_size(&s->left)) {
        const float *p = left + walk_offset(&s->left, row),
                    *q = right + walk_offset(&s->right, row);
        EACH_PART(s->length, {
            const Vector value = combiner(s->left_step ? load(p + at, lanes) : splat(*p),
                                          s->right_step ? load(q + at, lanes) : splat(*q));
            store(y + row * s->length + at, function(value, s->a, s->b), lanes);
        });
    }
}

typedef struct {
    Index rows, channels;
    float a, b;
} Norm;

INLINE void norm(const Norm *s, const float *x, const float *mean, const float *gain,
                 const float *shift, Function *function, float *y) {
    for (Index row = 0; row < s->rows; row++, x += s->channels, y += s->channels) {
        EACH_PART(s->channels, {
            Vector value = load(x + at, lanes) - load(mean + at, lanes);
            value = multiply_add(value, load(gain + at, lanes), load(shift + at, lanes));
            store(y + at, function(value, s->a, s->b), lanes);
        });
    }
}
