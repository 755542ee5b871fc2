// Recurrent cells. A few samples go through the steps side by side, sharing each load of weights.
// A sample's sums have one order however many go with it, so its bits do not depend on the others.
#pragma once

#include "arguments/recurrent.h"
#include "kernel.h"
#include "vector_math.h"

enum { ABREAST = REGISTERS / 8, CELL_PANEL = 4 * LANES };

KERNEL(recurrent_pack, RecurrentPackArguments) {
    Range own = share(job, a->columns, CELL_PANEL);
    for (ptrdiff_t column = own.start; column < own.stop; column += CELL_PANEL) {
        float *panel = a->packed + column * a->depth;
        ptrdiff_t width = least(own.stop - column, CELL_PANEL);
        if (width < CELL_PANEL)
            zero(panel, a->depth * CELL_PANEL);
        for (ptrdiff_t k = 0; k < a->depth; k++)
            if (a->transposed)
                for (ptrdiff_t at = 0; at < width; at++)
                    panel[k * CELL_PANEL + at] = a->weights[(column + at) * a->depth + k];
            else
                copy(panel + k * CELL_PANEL, a->weights + k * a->columns + column, width);
    }
}

// One sample's rows of the scratch space.
typedef struct {
    float *sums;  // The product with the hidden weights.
    float *state; // h.
    float *carry; // An LSTM's c. In the gradient, what reaches the step before around the weights.
} Sample;

INLINE Sample sample_in_flight(const RecurrentArguments *a, ptrdiff_t row) {
    float *rows = a->scratch + 3 * row * a->pitch;
    return (Sample){rows, rows + a->pitch, rows + 2 * a->pitch};
}

typedef struct {
    const float *x, *packed;
    float *sums;
    ptrdiff_t x_stride, sums_stride, depth;
} CellProduct;

INLINE void cell_tile(int rows, int vectors, CellProduct p) {
    vec sums[ABREAST][4] = {0};
    for (ptrdiff_t k = 0; k < p.depth; k++)
        UNROLL for (int v = 0; v < vectors; v++) {
            vec weights = load(p.packed + k * CELL_PANEL + v * LANES);
            UNROLL for (int r = 0; r < rows; r++) sums[r][v] += p.x[r * p.x_stride + k] * weights;
        }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            store(p.sums + r * p.sums_stride + v * LANES, sums[r][v]);
        }
    }
}

// Steps go through the panels from either end in turns, so that weights which do not quite fit in
// a cache are still mostly found there.
OUTLINED void cell_product(const CellProduct *whole, ptrdiff_t rows, ptrdiff_t columns,
                           ptrdiff_t step) {
    ptrdiff_t panels = divide_up(columns, CELL_PANEL);
    for (ptrdiff_t panel = 0; panel < panels; panel++) {
        ptrdiff_t column = (step % 2 ? panels - 1 - panel : panel) * CELL_PANEL;
        bool is_wide = columns - column > CELL_PANEL / 2;
        CellProduct p = *whole;
        p.packed += column * p.depth;
        p.sums += column;
        if (rows == ABREAST)
            is_wide ? cell_tile(ABREAST, 4, p) : cell_tile(ABREAST, 2, p);
        else if (rows == 2)
            is_wide ? cell_tile(2, 4, p) : cell_tile(2, 2, p);
        else
            is_wide ? cell_tile(1, 4, p) : cell_tile(1, 2, p);
    }
}

INLINE ptrdiff_t abreast_of(ptrdiff_t left) { return left >= ABREAST ? ABREAST : least(left, 2); }

// Where a sample's `step`th step lies, in rows of the batched arrays.
INLINE ptrdiff_t row_of_step(const RecurrentArguments *a, ptrdiff_t sample, ptrdiff_t step) {
    return sample * a->steps + (a->reverse ? a->steps - 1 - step : step);
}

// One vector of units in rows that hold several gates, `units` apart.
typedef struct {
    ptrdiff_t unit, units;
} Units;

INLINE vec gate_of(const float *row, int gate, Units u) {
    return load_part(row + gate * u.units + u.unit, u.units - u.unit);
}
INLINE void set_gates(float *row, int count, const vec *gates, Units u) {
    UNROLL for (int gate = 0; gate < count; gate++) {
        store_part(row + gate * u.units + u.unit, gates[gate], u.units - u.unit);
    }
}

INLINE void cell_step(const RecurrentArguments *a, Sample s, ptrdiff_t row, Units u) {
    const float *x = a->x + row * a->width;
#define HIDDEN(gate) (load(s.sums + gate * u.units + u.unit) + gate_of(a->bias, gate, u))
#define TOTAL(gate) (gate_of(x, gate, u) + HIDDEN(gate))
    vec h;
    if (a->cell == CELL_GRU) {
        vec r = vector_sigmoid(TOTAL(0)), z = vector_sigmoid(TOTAL(1)), hn = HIDDEN(2);
        vec n = vector_tanh(gate_of(x, 2, u) + r * hn);
        h = n + z * (load(s.state + u.unit) - n);
        if (a->saved)
            set_gates(a->saved + row * a->kept, 4, (vec[]){r, z, n, hn}, u);
    } else if (a->cell == CELL_LSTM) {
        vec i = vector_sigmoid(TOTAL(0)), f = vector_sigmoid(TOTAL(1));
        vec g = vector_tanh(TOTAL(2)), o = vector_sigmoid(TOTAL(3));
        vec c = f * load(s.carry + u.unit) + i * g;
        store(s.carry + u.unit, c);
        h = o * vector_tanh(c);
        if (a->saved)
            set_gates(a->saved + row * a->kept, 5, (vec[]){i, f, g, o, c}, u);
    } else
        h = a->cell == CELL_TANH ? vector_tanh(TOTAL(0)) : at_least(TOTAL(0), splat(0));
#undef TOTAL
#undef HIDDEN
    store(s.state + u.unit, h);
    set_gates(a->y + row * a->units, 1, &h, u);
}

KERNEL(recurrent, RecurrentArguments) {
    Range mine = share(job, job->samples, 1);
    Sample first = sample_in_flight(a, 0);
    CellProduct product = {first.state,  a->packed,    first.sums,
                           3 * a->pitch, 3 * a->pitch, a->units};
    for (ptrdiff_t sample = mine.start, rows; sample < mine.stop; sample += rows) {
        rows = abreast_of(mine.stop - sample);
        zero(a->scratch, 3 * rows * a->pitch);
        for (ptrdiff_t step = 0; step < a->steps; step++) {
            cell_product(&product, rows, a->width, step);
            for (ptrdiff_t r = 0; r < rows; r++)
                for (Units u = {0, a->units}; u.unit < u.units; u.unit += LANES)
                    cell_step(a, sample_in_flight(a, r), row_of_step(a, sample + r, step), u);
        }
    }
}

// `before` is the row of the step before, or negative at the first.
INLINE void cell_step_grad(const RecurrentArguments *a, Sample s, ptrdiff_t row, ptrdiff_t before,
                           Units u) {
    float *dx = a->dx + row * a->width;
    vec dh = load(s.sums + u.unit) + gate_of(a->dy + row * a->units, 0, u);
    if (a->cell == CELL_GRU) {
        const float *saved = a->saved + row * a->kept;
        vec r = gate_of(saved, 0, u), z = gate_of(saved, 1, u), n = gate_of(saved, 2, u);
        vec h = before < 0 ? splat(0) : gate_of(a->y + before * a->units, 0, u);
        dh += load(s.carry + u.unit);
        store(s.carry + u.unit, dh * z);
        vec dn = dh * (1 - z) * (1 - n * n), dz = dh * (h - n) * z * (1 - z);
        vec dr = dn * gate_of(saved, 3, u) * r * (1 - r);
        set_gates(dx, 3, (vec[]){dr, dz, dn}, u);
        set_gates(a->dhidden + row * a->width, 3, (vec[]){dr, dz, dn * r}, u);
    } else if (a->cell == CELL_LSTM) {
        const float *saved = a->saved + row * a->kept;
        vec i = gate_of(saved, 0, u), f = gate_of(saved, 1, u), g = gate_of(saved, 2, u);
        vec o = gate_of(saved, 3, u), squashed = vector_tanh(gate_of(saved, 4, u));
        vec c = before < 0 ? splat(0) : gate_of(a->saved + before * a->kept, 4, u);
        vec dc = load(s.carry + u.unit) + dh * o * (1 - squashed * squashed);
        store(s.carry + u.unit, dc * f);
        vec di = dc * g * i * (1 - i), df = dc * c * f * (1 - f), dg = dc * i * (1 - g * g);
        set_gates(dx, 4, (vec[]){di, df, dg, dh * squashed * o * (1 - o)}, u);
    } else {
        vec h = gate_of(a->y + row * a->units, 0, u);
        set_gates(dx, 1, (vec[]){a->cell == CELL_TANH ? dh * (1 - h * h) : where(~(h <= 0), dh)},
                  u);
    }
}

KERNEL(recurrent_grad, RecurrentArguments) {
    Range mine = share(job, job->samples, 1);
    CellProduct product = {NULL,         a->packed, a->scratch, a->steps * a->width,
                           3 * a->pitch, a->width};
    for (ptrdiff_t sample = mine.start, rows; sample < mine.stop; sample += rows) {
        rows = abreast_of(mine.stop - sample);
        zero(a->scratch, 3 * rows * a->pitch);
        for (ptrdiff_t step = a->steps - 1; step >= 0; step--) {
            for (ptrdiff_t r = 0; r < rows; r++) {
                ptrdiff_t row = row_of_step(a, sample + r, step);
                ptrdiff_t before = step ? row_of_step(a, sample + r, step - 1) : -1;
                for (Units u = {0, a->units}; u.unit < u.units; u.unit += LANES)
                    cell_step_grad(a, sample_in_flight(a, r), row, before, u);
            }
            product.x = (a->dhidden ? a->dhidden : a->dx) + row_of_step(a, sample, step) * a->width;
            if (step)
                cell_product(&product, rows, a->units, step);
        }
    }
}
