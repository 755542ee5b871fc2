// Recurrent cells, from a zero state.
#pragma once

#include "exponential.h"
#include "matmul.h"

typedef struct {
    Index steps, units, gates;
    int reverse;
} Recurrent;

// Gives the new h from each gate's two shares. Only an LSTM has a state c.
typedef Vector Cell(const Vector *input, const Vector *hidden, Vector h, Vector *c);

HELPER Vector cell_tanh(const Vector *input, const Vector *hidden, Vector h, Vector *c) {
    (void)h, (void)c;
    return hyperbolic_tangent(input[0] + hidden[0]);
}

HELPER Vector cell_relu(const Vector *input, const Vector *hidden, Vector h, Vector *c) {
    (void)h, (void)c;
    return at_least(input[0] + hidden[0], splat(0));
}

HELPER Vector cell_gru(const Vector *input, const Vector *hidden, Vector h, Vector *c) {
    const Vector reset = logistic(input[0] + hidden[0]), keep = logistic(input[1] + hidden[1]);
    const Vector candidate = hyperbolic_tangent(input[2] + reset * hidden[2]);
    (void)c;
    return candidate + keep * (h - candidate);
}

HELPER Vector cell_lstm(const Vector *input, const Vector *hidden, Vector h, Vector *c) {
    const Vector take = logistic(input[0] + hidden[0]), keep = logistic(input[1] + hidden[1]);
    (void)h;
    *c = keep * *c + take * hyperbolic_tangent(input[2] + hidden[2]);
    return logistic(input[3] + hidden[3]) * hyperbolic_tangent(*c);
}

// x is the input's share of the gates. `scratch` holds h, c and the state's share.
INLINE void recurrent(const Recurrent *s, const float *x, const float *weights, const float *bias,
                      Cell *cell, float *y, float *scratch) {
    const Index width = s->gates * s->units;
    float *h = scratch, *c = h + s->units, *shares = c + s->units;
    EACH_OF(i, 2 * s->units)
        scratch[i] = 0;
    EACH_OF(step, s->steps) {
        const Index time = s->reverse ? s->steps - 1 - step : step;
        row_times_matrix(h, weights, s->units, width, shares);
        EACH_PART(s->units, {
            Vector input[4], hidden[4], state = load(c + at, lanes);
            UNROLL EACH_OF(gate, s->gates) {
                const Index unit = gate * s->units + at;
                input[gate] = load(x + time * width + unit, lanes);
                hidden[gate] = load(shares + unit, lanes) + load(bias + unit, lanes);
            }
            const Vector result = cell(input, hidden, load(h + at, lanes), &state);
            store(c + at, state, lanes);
            store(h + at, result, lanes);
            store(y + time * s->units + at, result, lanes);
        });
    }
}
