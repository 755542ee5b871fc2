// The register tile under every convolution and matmul: a few rows by one or two vectors.
#pragma once

#include "kernel.h"

// Weights are packed in panels of two vectors. A last panel that fits in one is stored as one.
enum { PANEL = 2 * LANES, FULL_ROWS = COMPACT ? 4 : 8 };
enum { WIDE_ROWS = REGISTERS == 32 || COMPACT ? FULL_ROWS : 6 }; // Of a tile with two vectors.
// One vector needs more rows to keep as many multiply-adds under way. Such a tile's rows come in
// pairs, each the same distance apart, as there are too few registers for a pointer each.
enum { MAX_ROWS = 16, TWIN_ROWS = COMPACT ? 4 : REGISTERS == 32 ? 16 : 12 };
enum { SHORT_DEPTH = 12 }; // Shorter products do not repay the setting up of a faster loop.
enum { FETCH_BYTES = 32 }; // Of the forecast, in each step of a product.

typedef vec Tile[MAX_ROWS][2];

INLINE int panel_vectors(ptrdiff_t columns_left) { return columns_left > LANES ? 2 : 1; }

#define FULL_HEIGHT(vectors) (vectors == 2 ? (int)WIDE_ROWS : FULL_ROWS)
INLINE int full_height(int vectors) { return FULL_HEIGHT(vectors); }

// The height of the next tile. The last two share what is left, since a flat tile cannot hide
// the latency of its multiply-adds.
INLINE int tile_rows(ptrdiff_t left, int vectors) {
    int most = full_height(vectors);
    return (int)(left >= 2 * most ? most : left > most ? (left + 1) / 2 : left);
}

#define TILE_CASE(function, height, most, vectors, ...)                                            \
    case height:                                                                                   \
        if (height <= most(1) && vectors == 1)                                                     \
            function(height, 1, __VA_ARGS__);                                                      \
        else if (height <= most(2))                                                                \
            function(height, 2, __VA_ARGS__);                                                      \
        break;
#define FOUR_TILE_CASES(function, below, ...)                                                      \
    TILE_CASE(function, below + 1, __VA_ARGS__)                                                    \
    TILE_CASE(function, below + 2, __VA_ARGS__)                                                    \
    TILE_CASE(function, below + 3, __VA_ARGS__)                                                    \
    TILE_CASE(function, below + 4, __VA_ARGS__)

// Calls an inlined function with its tile's size as constants. most(vectors) limits the height.
#define WITH_TILE_UP_TO(most, function, rows, vectors, ...)                                        \
    switch (rows) {                                                                                \
        FOUR_TILE_CASES(function, 0, most, vectors, __VA_ARGS__)                                   \
        FOUR_TILE_CASES(function, 4, most, vectors, __VA_ARGS__)                                   \
        FOUR_TILE_CASES(function, 8, most, vectors, __VA_ARGS__)                                   \
        FOUR_TILE_CASES(function, 12, most, vectors, __VA_ARGS__)                                  \
    }
#define WITH_TILE(...) WITH_TILE_UP_TO(FULL_HEIGHT, __VA_ARGS__)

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

// What a product reads: x[origins[r] + steps[k]] for row r, and b + k * b_stride. A convolution
// passes pixels as origins and taps as steps; its weight gradient passes them the other way round.
typedef struct {
    const float *x;
    const int *origins, *steps;
    ptrdiff_t depth;
    const float *b;
    ptrdiff_t b_stride;
} Operands;

// tile[r] += from[r][step] * b. With twins, odd rows read `twin` past the row before.
INLINE void multiply_step(int rows, int vectors, bool twins, Tile tile, const float *const from[],
                          ptrdiff_t step, ptrdiff_t twin, const float *b) {
    vec column[2] = {load(b), vectors == 2 ? load(b + LANES) : splat(0)};
    ptrdiff_t twin_step = step + twin;
    if (twins)
        OPAQUE(twin_step);
    EACH_CELL(r, v)
        tile[r][v] +=
            splat(twins ? from[r / 2][r % 2 ? twin_step : step] : from[r][step]) * column[v];
}

// Adds the whole product to a tile. A full tile takes two steps a turn, and walks the forecast.
INLINE void multiply(int rows, int vectors, Tile tile, Operands o, Forecast *forecast) {
    bool twins = rows > FULL_ROWS;
    ptrdiff_t twin = twins ? o.origins[1] - o.origins[0] : 0;
    const float *from[FULL_ROWS], *b = o.b;
    EACH_OF(r, twins ? rows / 2 : rows) {
        from[r] = o.x + o.origins[twins ? 2 * r : r];
        OPAQUE(from[r]);
    }
    const int *step = o.steps, *stop = o.steps + o.depth;
    if (rows >= full_height(vectors) && !COMPACT && forecast && o.depth >= SHORT_DEPTH) {
        const char *ahead = claim_fetches(forecast, o.depth * FETCH_BYTES, b);
        for (const int *last = stop - 1; step < last; step += 2, b += 2 * o.b_stride) {
            fetch(&ahead, 2 * FETCH_BYTES);
            multiply_step(rows, vectors, twins, tile, from, step[0], twin, b);
            multiply_step(rows, vectors, twins, tile, from, step[1], twin, b + o.b_stride);
        }
    }
    for (; step < stop; step++, b += o.b_stride)
        multiply_step(rows, vectors, twins, tile, from, *step, twin, b);
}

INLINE void multiply_into_copy(int rows, int vectors, Tile copied, const vec start[2],
                               const Operands *operands) {
    Tile tile;
    EACH_CELL(r, v)
        tile[r][v] = start[v];
    multiply(rows, vectors, tile, *operands, NULL);
    copy_tile(rows, vectors, tile, copied);
}

// multiply() for the low tiles at the end of a block, whose every row begins as `start`.
OUTLINED void multiply_low(int rows, int vectors, Tile tile, const vec start[2],
                           const Operands *operands) {
    WITH_TILE(multiply_into_copy, rows, vectors, tile, start, operands);
}

INLINE void accumulate(float *to, vec v, int lanes, bool fresh) {
    store_part(to, fresh ? v : v + load_part(to, lanes), lanes);
}

// Stores at offset `at` the largest of a pool's cells, and its position if there are `indices`.
INLINE void store_maximum(int count, const vec *cells, const int *positions,
                          const Epilogue *epilogue, float *y, int *indices, ptrdiff_t at,
                          int lanes) {
    vec best = cells[0];
    if (indices) {
        ivec winner = splat_int(positions[0]);
        UNROLL for (int i = 1; i < count; i++) challenge(&best, &winner, cells[i], positions[i]);
        store_indices(indices + at, winner, lanes);
    } else {
        UNROLL for (int i = 1; i < count; i++) best = larger(best, cells[i]);
    }
    store_part(y + at, epilogue->clamps ? within(best, epilogue->low, epilogue->high) : best,
               lanes);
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
