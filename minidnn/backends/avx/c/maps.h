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

INLINE vec hard_sigmoid(vec x) { return within(x + 3, 0, 6) * (1 / 6.f); }

INLINE vec hard_swish_slope(vec x) {
    return where(~(x <= -3), choose(x >= 3, splat(1), x * (1 / 3.f) + 0.5f));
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
    case MAP_NONE: return back ? dy : x;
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
    case MAP_SILU: return back ? silu_gradient(x, dy) : x / (1 + quick_exp(-x));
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

INLINE void map_loop(MapFunction function, bool back, Activation f, const float *x, const float *dy,
                     float *y, ptrdiff_t count, const char *ahead) {
    ptrdiff_t at = 0;
    if (!COMPACT && __builtin_constant_p(function))
        for (; at + 2 * LANES <= count; at += 2 * LANES) {
            vec v[2];
            EACH_OF(i, 2) {
                vec gradient = back ? load(dy + at + i * LANES) : splat(0);
                v[i] = apply(function, back, load(x + at + i * LANES), gradient, f.a, f.b);
            }
            EACH_OF(i, 2)
                store(y + at + i * LANES, v[i]);
            fetch(&ahead, sizeof(vec));
        }
    for (; at < count; at += LANES) {
        ptrdiff_t left = count - at;
        vec v = load_part(x + at, left), gradient = back ? load_part(dy + at, left) : splat(0);
        store_part(y + at, apply(function, back, v, gradient, f.a, f.b), left);
    }
}

// y = f(x), or given dy the gradient. `y` may be `x`.
OUTLINED void map_values(Activation f, const float *x, const float *dy, float *y, ptrdiff_t count,
                         Forecast *forecast) {
    const char *ahead = claim_fetches(forecast, count * (ptrdiff_t)sizeof(float) / 2, x);
#define LOOP(function)                                                                             \
    dy ? map_loop(function, true, f, x, dy, y, count, ahead)                                       \
       : map_loop(function, false, f, x, dy, y, count, ahead)
    // The common functions get loops of their own, free of apply()'s switch.
    switch (f.function) {
    case MAP_RELU: LOOP(MAP_RELU); break;
    case MAP_AFFINE: LOOP(MAP_AFFINE); break;
    case MAP_CLIP: LOOP(MAP_CLIP); break;
    case MAP_LEAKY_RELU: LOOP(MAP_LEAKY_RELU); break;
    case MAP_SILU: LOOP(MAP_SILU); break;
    case MAP_HARD_SWISH: LOOP(MAP_HARD_SWISH); break;
    case MAP_GELU: LOOP(MAP_GELU); break;
    case MAP_SIGMOID: LOOP(MAP_SIGMOID); break;
    case MAP_TANH: LOOP(MAP_TANH); break;
    default: LOOP((MapFunction)f.function);
    }
#undef LOOP
}

// The rest of an epilogue, for values that are still in the first-level cache.
INLINE void activate(const Epilogue *epilogue, const Job *job, float *y, ptrdiff_t count) {
    if (epilogue->activation.function != MAP_NONE)
        map_values(epilogue->activation, y, NULL, y, count, job->forecast);
}

KERNEL(map, MapArguments) {
    Range own = share(job, a->size * job->samples, 4 * LANES);
    if (a->activation.function == MAP_POWER && a->activation.a == 2) { // As in every variance.
        for (ptrdiff_t at = own.start; at < own.stop; at += LANES) {
            ptrdiff_t left = own.stop - at;
            vec x = load_part(a->x + at, left);
            store_part(a->y + at, a->dy ? load_part(a->dy + at, left) * (2 * x) : x * x, left);
        }
        return;
    }
    map_values(a->activation, a->x + own.start, a->dy ? a->dy + own.start : NULL, a->y + own.start,
               own.stop - own.start, job->forecast);
}
