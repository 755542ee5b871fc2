// The register tile under every convolution and matmul: a few rows by one or two vectors.
#pragma once

#include "kernel.h"

// Weights are packed in panels of two vectors. A last panel that fits in one is stored as one.
enum { PANEL = 2 * LANES, MAX_ROWS = COMPACT ? 4 : 8 };
enum { WIDE_ROWS = REGISTERS == 32 || COMPACT ? MAX_ROWS : 6 }; // Of a tile with two vectors.

typedef vec Tile[MAX_ROWS][2];

INLINE int panel_vectors(ptrdiff_t columns_left) { return columns_left > LANES ? 2 : 1; }

INLINE int full_height(int vectors) { return vectors == 2 ? WIDE_ROWS : MAX_ROWS; }

// The height of the next tile. The last two share what is left, since a flat tile cannot hide
// the latency of its multiply-adds.
INLINE int tile_rows(ptrdiff_t left, int vectors) {
    int most = full_height(vectors);
    return (int)(left >= 2 * most ? most : left > most ? (left + 1) / 2 : left);
}

#define TILE_CASE(function, height, vectors, ...)                                                  \
    case height:                                                                                   \
        if (height <= MAX_ROWS && vectors == 1)                                                    \
            function(height, 1, __VA_ARGS__);                                                      \
        else if (height <= WIDE_ROWS)                                                              \
            function(height, 2, __VA_ARGS__);                                                      \
        break

// Calls an inlined function with its tile's size as constants.
#define WITH_TILE(function, rows, vectors, ...)                                                    \
    switch (rows) {                                                                                \
        TILE_CASE(function, 1, vectors, __VA_ARGS__);                                              \
        TILE_CASE(function, 2, vectors, __VA_ARGS__);                                              \
        TILE_CASE(function, 3, vectors, __VA_ARGS__);                                              \
        TILE_CASE(function, 4, vectors, __VA_ARGS__);                                              \
        TILE_CASE(function, 5, vectors, __VA_ARGS__);                                              \
        TILE_CASE(function, 6, vectors, __VA_ARGS__);                                              \
        TILE_CASE(function, 7, vectors, __VA_ARGS__);                                              \
        TILE_CASE(function, 8, vectors, __VA_ARGS__);                                              \
    }

#define EACH_CELL(r, v)                                                                            \
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)

// A tile stays in registers only if every index is a constant, so other code works on a copy.
INLINE void copy_tile(int rows, int vectors, Tile from, Tile to) {
    EACH_CELL(r, v)
        to[r][v] = from[r][v];
}

// The real lanes in vector v of a panel that has `width` real columns.
INLINE int lanes_of(int v, int vectors, int width) {
    return v < vectors - 1 ? LANES : width - v * LANES;
}

// tile[r] += from[r][step] * b, for one step of the reduction.
INLINE void multiply_step(int rows, int vectors, Tile tile, const float *const from[],
                          ptrdiff_t step, const float *b) {
    vec column[2] = {load(b), vectors == 2 ? load(b + LANES) : splat(0)};
    EACH_CELL(r, v)
        tile[r][v] += splat(from[r][step]) * column[v];
}

// tile[r] += the sum over k of x[origins[r] + steps[k]] * b[k]. A convolution passes pixels as
// origins and taps as steps; its weight gradient passes them the other way round.
INLINE void multiply(int rows, int vectors, Tile tile, const float *x, const int *origins,
                     const int *steps, int depth, const float *b, ptrdiff_t b_stride) {
    const float *from[MAX_ROWS];
    UNROLL for (int r = 0; r < rows; r++) from[r] = x + origins[r];
    for (const int *step = steps; step < steps + depth; step++, b += b_stride)
        multiply_step(rows, vectors, tile, from, *step, b);
}

INLINE void multiply_into_copy(int rows, int vectors, Tile copied, const vec start[2],
                               const float *x, const int *origins, const int *steps, int depth,
                               const float *b, ptrdiff_t b_stride) {
    Tile tile;
    EACH_CELL(r, v)
        tile[r][v] = start[v];
    multiply(rows, vectors, tile, x, origins, steps, depth, b, b_stride);
    copy_tile(rows, vectors, tile, copied);
}

// multiply() for the low tiles at the end of a block, whose every row begins as `start`.
OUTLINED void multiply_low(int rows, int vectors, Tile tile, const vec start[2], const float *x,
                           const int *origins, const int *steps, int depth, const float *b,
                           ptrdiff_t b_stride) {
    WITH_TILE(multiply_into_copy, rows, vectors, tile, start, x, origins, steps, depth, b,
              b_stride);
}

// Which samples' rows a table lists at once, and how many rows that is.
#define EACH_TABLE(rows, job, sample, count)                                                       \
    for (ptrdiff_t sample = 0, count;                                                              \
         (count = least((rows).samples, (job)->samples - sample) * (rows).per_sample) > 0;         \
         sample += (rows).samples)

// A job's share of the rows if there are plenty, and otherwise of the panels.
INLINE void share_product(const Job *job, ptrdiff_t rows, int unit, ptrdiff_t panels,
                          Range *own_rows, Range *own_panels) {
    bool by_rows = rows >= unit * panels;
    *own_rows = by_rows ? share(job, rows, unit) : (Range){0, rows};
    *own_panels = by_rows ? (Range){0, panels} : share(job, panels, 1);
}
