// Padding, slicing, joining and transposing.
#pragma once

#include "walk.h"

typedef struct {
    Walk source, target; // Where the rows begin.
    Index length, source_step, target_step;
} Copy;

INLINE void copy(const Copy *s, const float *x, float *y) {
    EACH_OF(row, walk_size(&s->source)) {
        const float *from = x + walk_offset(&s->source, row);
        float *to = y + walk_offset(&s->target, row);
        EACH_OF(i, s->length)
            to[i * s->target_step] = from[i * s->source_step];
    }
}

typedef struct {
    Index size;
} Fill;

INLINE void fill(const Fill *s, float *y) {
    EACH_OF(i, s->size)
        y[i] = 0;
}
