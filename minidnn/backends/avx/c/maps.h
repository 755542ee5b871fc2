// Elementwise functions and their gradients.
#pragma once

#include "kernel.h"
#include "vector_math.h"

INLINE vec hard_sigmoid(vec x) { return within(x + 3, 0, 6) / 6; }

INLINE vec apply(MapFunction function, vec x, float a, float b) {
    switch (function) {
    case MAP_RELU: return at_least(x, splat(0));
    case MAP_SIGMOID: return vector_sigmoid(x);
    case MAP_TANH: return vector_tanh(x);
    case MAP_AFFINE: return x * a + b;
    case MAP_CLIP: return within(x, a, b);
    case MAP_LEAKY_RELU: return choose(x > 0, x, x * a);
    case MAP_ELU: return b * choose(x > 0, x, a * vector_expm1(x));
    case MAP_GELU: return x * normal_cdf(x);
    case MAP_SILU: return x * vector_sigmoid(x);
    case MAP_HARD_SIGMOID: return hard_sigmoid(x);
    case MAP_HARD_SWISH: return x * hard_sigmoid(x);
    case MAP_SOFTSIGN: return x / (1 + magnitude(x));
    case MAP_POWER: return vector_power(x, a);
    case MAP_SOFTPLUS: {
        vec small = vector_exp(-magnitude(x));
        BY_LANE(small, log1pf(small[lane]));
        return at_least(x, splat(0)) + small;
    }
    case MAP_ASINH: BY_LANE(x, asinhf(x[lane]));
    }
    return x;
}

// `x` is the function's output for ReLU, clip, sigmoid and tanh.
INLINE vec gradient(MapFunction function, vec x, vec dy, float a, float b) {
    switch (function) {
    case MAP_RELU: return where(~(x <= 0), dy);
    case MAP_SIGMOID: return dy * (x * (1 - x));
    case MAP_TANH: return dy * (1 - x * x);
    case MAP_AFFINE: return dy * a;
    case MAP_CLIP: return where(~((x <= a) | (x >= b)), dy);
    case MAP_LEAKY_RELU: return choose(x > 0, dy, dy * a);
    case MAP_ELU: return dy * b * choose(x > 0, splat(1), a * vector_exp(x));
    case MAP_GELU: return dy * (normal_cdf(x) + x * normal_density(x));
    case MAP_HARD_SIGMOID: return dy * where(magnitude(x) < 3, splat(1 / 6.f));
    case MAP_HARD_SWISH: return dy * where(~(x <= -3), choose(x >= 3, splat(1), x / 3 + 0.5f));
    case MAP_SOFTPLUS: return dy * vector_sigmoid(x);
    case MAP_SOFTSIGN: return dy / ((1 + magnitude(x)) * (1 + magnitude(x)));
    case MAP_POWER: return dy * (a == 0 ? splat(0) : a * vector_power(x, a - 1));
    case MAP_SILU: {
        vec sigmoid = vector_sigmoid(x);
        return dy * sigmoid * (1 + x * (1 - sigmoid));
    }
    case MAP_ASINH: BY_LANE(x, hypotf(x[lane], 1));
    }
    return dy / x;
}

INLINE void map_range(MapFunction function, const MapArguments *a, Range own) {
    for (ptrdiff_t at = own.start; at < own.stop; at += LANES) {
        ptrdiff_t left = own.stop - at;
        vec x = load_part(a->x + at, left);
        x = a->dy ? gradient(function, x, load_part(a->dy + at, left), a->a, a->b)
                  : apply(function, x, a->a, a->b);
        store_part(a->y + at, x, left);
    }
}

KERNEL(map, MapArguments) {
    Range own = share(job, a->size * job->samples, 4 * LANES);
    // The cheapest functions get loops of their own, where the switch would cost the most.
    if (a->function == MAP_RELU)
        map_range(MAP_RELU, a, own);
    else if (a->function == MAP_AFFINE)
        map_range(MAP_AFFINE, a, own);
    else if (a->function == MAP_CLIP)
        map_range(MAP_CLIP, a, own);
    else if (a->function == MAP_LEAKY_RELU)
        map_range(MAP_LEAKY_RELU, a, own);
    else
        map_range(a->function, a, own);
}

#define MAP_KERNELS NAMED(map)
