// The elementwise functions. Each is a `Function`, named after that of ops.Map.
#pragma once

#include "exponential.h"

#define FUNCTION(name, result)                                                                     \
    HELPER Vector name(Vector x, float a, float b) {                                               \
        (void)a, (void)b;                                                                          \
        return result;                                                                             \
    }

// For those that libm computes: `result` is of one float, `v`.
#define BY_LANE(name, result)                                                                      \
    HELPER Vector name(Vector x, float a, float b) {                                               \
        (void)a, (void)b;                                                                          \
        EACH_OF(lane, LANES) {                                                                     \
            const float v = LANE(x, lane);                                                         \
            LANE(x, lane) = result;                                                                \
        }                                                                                          \
        return x;                                                                                  \
    }

FUNCTION(map_identity, x)
FUNCTION(map_relu, at_least(x, splat(0)))
FUNCTION(map_clip, within(x, a, b))
FUNCTION(map_affine, (x * a + b))
FUNCTION(map_square, (x * x))
FUNCTION(map_abs, magnitude(x) + 0.f)
FUNCTION(map_leaky_relu, choose(x > 0.f, x, (x * a)))
FUNCTION(map_hard_sigmoid, within(x + 3.f, 0, 6) / 6.f)
FUNCTION(map_hard_swish, (x * (within(x + 3.f, 0, 6) / 6.f)))
FUNCTION(map_softsign, x / (1.f + magnitude(x)))
FUNCTION(map_exp, exponential(x))
FUNCTION(map_sigmoid, logistic(x))
FUNCTION(map_silu, x / (1.f + exponential(-x)))
FUNCTION(map_tanh, hyperbolic_tangent(x))
FUNCTION(map_gelu, (x * normal_cdf(x)))
FUNCTION(map_elu, (b * choose(x > 0.f, x, (a * exponential_less_one(x)))))
BY_LANE(map_softplus, v > 20 ? v : LIBC(log1pf)(LIBC(expf)(v)))
BY_LANE(map_asinh, LIBC(asinhf)(v))
BY_LANE(map_erf, LIBC(erff)(v))
BY_LANE(map_log, LIBC(logf)(v))
BY_LANE(map_sqrt, LIBC(sqrtf)(v))
BY_LANE(map_power, LIBC(powf)(v, a))
