// Elementwise functions and their gradients.
#pragma once

#include "kernel.h"
#include "vector_math.h"
#include "arguments/maps.h"

// For rare functions, libm's scalars are fast enough.
OUTLINED vec by_lane(float function(float), vec x) {
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = function(x[lane]);
    return x;
}

INLINE vec hard_sigmoid(vec x) { return within(x + 3, 0, 6) / 6; }

INLINE vec hard_swish_slope(vec x) {
    return where(~(x <= -3), choose(x >= 3, splat(1), x / 3 + 0.5f));
}

INLINE vec softplus(vec x) {
    return at_least(x, splat(0)) + by_lane(log1pf, vector_exp(-magnitude(x)));
}

INLINE vec silu_gradient(vec x, vec dy) {
    vec sigmoid = vector_sigmoid(x);
    return dy * sigmoid * (1 + x * (1 - sigmoid));
}

static float hypot_with_one(float x) { return hypotf(x, 1); }

INLINE vec logarithm(vec x) {
    return any(~((x >= FLT_MIN) & (x <= FLT_MAX))) ? by_lane(logf, x) : vector_log(x);
}

// Zero and NaN stay as they are.
INLINE vec sign_of(vec x) { return choose(magnitude(x) > 0, with_sign_of(splat(1), x), x); }

// f(x), or going `back` dy f'(x). There those in ops.GRADIENT_FROM_OUTPUT get their output as x.
// A new function is one case here, and its name in arguments/maps.h.
INLINE vec apply(MapFunction function, bool back, vec x, vec dy, float a, float b) {
    switch (function) {
    case MAP_RELU: return back ? where(~(x <= 0), dy) : at_least(x, splat(0));
    case MAP_SIGMOID: return back ? dy * (x * (1 - x)) : vector_sigmoid(x);
    case MAP_TANH: return back ? dy * (1 - x * x) : vector_tanh(x);
    case MAP_AFFINE: return back ? dy * a : x * a + b;
    case MAP_CLIP: return back ? where(~((x <= a) | (x >= b)), dy) : within(x, a, b);
    case MAP_LEAKY_RELU: return back ? choose(x > 0, dy, dy * a) : choose(x > 0, x, x * a);
    case MAP_ELU:
        return back ? dy * b * choose(x > 0, splat(1), a * vector_exp(x))
                    : b * choose(x > 0, x, a * vector_expm1(x));
    case MAP_GELU: return back ? dy * (normal_cdf(x) + x * normal_density(x)) : x * normal_cdf(x);
    case MAP_SILU: return back ? silu_gradient(x, dy) : x * vector_sigmoid(x);
    case MAP_HARD_SIGMOID:
        return back ? dy * where(magnitude(x) < 3, splat(1 / 6.f)) : hard_sigmoid(x);
    case MAP_HARD_SWISH: return back ? dy * hard_swish_slope(x) : x * hard_sigmoid(x);
    case MAP_SOFTPLUS: return back ? dy * vector_sigmoid(x) : softplus(x);
    case MAP_SOFTSIGN:
        return back ? dy / ((1 + magnitude(x)) * (1 + magnitude(x))) : x / (1 + magnitude(x));
    case MAP_ASINH: return back ? dy / by_lane(hypot_with_one, x) : by_lane(asinhf, x);
    case MAP_POWER:
        return back ? dy * (a == 0 ? splat(0) : a * vector_power(x, a - 1)) : vector_power(x, a);
    case MAP_EXP: return back ? dy * x : vector_exp(x);
    case MAP_LOG: return back ? dy / x : logarithm(x);
    case MAP_SQRT: return back ? dy * (0.5f / x) : square_root(x);
    case MAP_ABS: return back ? dy * sign_of(x) : magnitude(x);
    case MAP_ERF: return back ? dy * (vector_exp(-x * x) * 1.12837917f) : by_lane(erff, x);
    }
    __builtin_unreachable();
}

INLINE void map_range(MapFunction function, const MapArguments *map, Range own) {
    for (ptrdiff_t at = own.start; at < own.stop; at += LANES) {
        ptrdiff_t left = own.stop - at;
        vec x = load_part(map->x + at, left);
        vec y = map->dy ? apply(function, true, x, load_part(map->dy + at, left), map->a, map->b)
                        : apply(function, false, x, splat(0), map->a, map->b);
        store_part(map->y + at, y, left);
    }
}

KERNEL(map, MapArguments) {
    Range own = share(job, a->size * job->samples, 4 * LANES);
    if (a->function == MAP_POWER && a->a == 2) { // As in every variance and distance.
        for (ptrdiff_t at = own.start; at < own.stop; at += LANES) {
            ptrdiff_t left = own.stop - at;
            vec x = load_part(a->x + at, left);
            store_part(a->y + at, a->dy ? load_part(a->dy + at, left) * (2 * x) : x * x, left);
        }
        return;
    }
    // The cheapest functions get loops of their own, where apply()'s switch would cost the most.
    switch (a->function) {
    case MAP_RELU: map_range(MAP_RELU, a, own); break;
    case MAP_AFFINE: map_range(MAP_AFFINE, a, own); break;
    case MAP_CLIP: map_range(MAP_CLIP, a, own); break;
    case MAP_LEAKY_RELU: map_range(MAP_LEAKY_RELU, a, own); break;
    default: map_range(a->function, a, own);
    }
}
