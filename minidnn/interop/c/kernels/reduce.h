// Sums and maxima over axes, and softmax.
#pragma once

#include "exponential.h"
#include "walk.h"

// Long sums are taken in blocks, which keeps their rounding error small.
#define SUM_BLOCK 256

typedef struct {
    Walk kept, reduced;
    Index length; // Of the last axis if it is kept, and otherwise 1.
    int takes_max;
} Reduce;

INLINE Vector reduced_part(const Reduce *s, const float *x, Index lanes) {
    const Index count = walk_size(&s->reduced);
    const Vector nothing = splat(s->takes_max ? -FLOAT_INFINITY : 0);
    Vector total = nothing;
    for (Index first = 0; first < count; first += SUM_BLOCK) {
        Vector block = nothing;
        for (Index i = first; i < lesser(first + SUM_BLOCK, count); i++) {
            const Vector value = load(x + walk_offset(&s->reduced, i), lanes);
            block = s->takes_max ? larger(block, value) : block + value;
        }
        total = s->takes_max ? larger(total, block) : total + block;
    }
    return total;
}

INLINE void reduce(const Reduce *s, const float *x, float *y) {
    EACH_OF(row, walk_size(&s->kept)) {
        const float *from = x + walk_offset(&s->kept, row);
        float *to = y + row * s->length;
        EACH_PART(s->length, store(to + at, reduced_part(s, from + at, lanes), lanes));
    }
}

typedef struct {
    Index rows, length;
} Softmax;

INLINE void softmax(const Softmax *s, const float *x, float *y) {
    for (Index row = 0; row < s->rows; row++, x += s->length, y += s->length) {
        float top = x[0], total = 0;
        EACH_OF(i, s->length)
            top = x[i] > top ? x[i] : top;
        EACH_PART(s->length, store(y + at, exponential(load(x + at, lanes) - top), lanes));
        EACH_OF(i, s->length)
            total += y[i];
        EACH_PART(s->length, store(y + at, load(y + at, lanes) / total, lanes));
    }
}
