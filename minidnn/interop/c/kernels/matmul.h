// Products of row-major matrices.
#pragma once

#include "vector.h"

// So many sums at once keep the multipliers busy.
#define CHAINS 8

INLINE void product_part(const float *row, const float *matrix, Index depth, Index width,
                         Index columns, float *y) {
    const Index vectors = (columns + LANES - 1) / LANES;
    Vector sums[CHAINS];
    UNROLL EACH_OF(v, vectors) sums[v] = splat(0);
    EACH_OF(k, depth) {
        UNROLL EACH_OF(v, vectors) {
            const Index lanes = lesser(LANES, columns - v * LANES);
            const Vector factors = load(matrix + k * width + v * LANES, lanes);
            sums[v] = multiply_add(splat(row[k]), factors, sums[v]);
        }
    }
    UNROLL EACH_OF(v, vectors) store(y + v * LANES, sums[v], lesser(LANES, columns - v * LANES));
}

INLINE void row_times_matrix(const float *row, const float *matrix, Index depth, Index width,
                             float *y) {
    const Index most = CHAINS * LANES, whole = width - width % most;
    for (Index at = 0; at < whole; at += most)
        product_part(row, matrix + at, depth, width, most, y + at);
    if (whole < width)
        product_part(row, matrix + whole, depth, width, width - whole, y + whole);
}

typedef struct {
    Index count, rows, depth, width;
} MatMul;

INLINE void matmul(const MatMul *s, const float *a, const float *b, float *y) {
    EACH_OF(row, s->count * s->rows) {
        const float *matrix = b + row / s->rows * s->depth * s->width;
        row_times_matrix(a + row * s->depth, matrix, s->depth, s->width, y + row * s->width);
    }
}
