// The exponential and its relatives, to a few units in the last place.
#pragma once

#include "vector.h"

#if LANES == 1

INLINE Vector exponential(Vector x) { return LIBC(expf)(x); }

INLINE Vector exponential_less_one(Vector x) { return LIBC(expm1f)(x); }

#else

// Splits x into n ln 2 + r with |r| <= ln 2 / 2, and returns exp(r) - 1 by its Taylor series.
INLINE Vector series_of_remainder(Vector x, Mask *n) {
    // The sum's last bits hold the nearest integer. -ffast-math cannot undo reading them.
    *n = ((Mask)(x * 1.44269504f + 12582912.f) & 0x7FFFFF) - 0x400000;
    const Vector whole = __builtin_convertvector(*n, Vector);
    // ln 2 in two parts, the first short enough to multiply exactly.
    const Vector r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
    Vector series = multiply_add(r, splat(1 / 5040.f), splat(1 / 720.f));
    series = multiply_add(r, multiply_add(r, series, splat(1 / 120.f)), splat(1 / 24.f));
    series = multiply_add(r, multiply_add(r, series, splat(1 / 6.f)), splat(1 / 2.f));
    return multiply_add(r * r, series, r);
}

INLINE Vector power_of_two(Mask n) { return (Vector)(((n + 127) & 255) << 23); }

INLINE Vector exponential(Vector x) {
    Mask n;
    const Vector fraction = 1.f + series_of_remainder(within(x, -105, 89), &n);
    // Two factors, so that the result overflows and underflows as it should.
    return fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// Right for x up to 80.
INLINE Vector exponential_less_one(Vector x) {
    Mask n;
    const Vector fraction = series_of_remainder(within(x, -30, 80), &n), scale = power_of_two(n);
    return multiply_add(fraction, scale, scale - 1.f);
}

#endif

INLINE Vector logistic(Vector x) { return 1.f / (1.f + exponential(-x)); }

INLINE Vector hyperbolic_tangent(Vector x) {
    const Vector grown = exponential_less_one(2.f * within(x, -20, 20));
    return grown / (grown + 2.f);
}

// Abramowitz and Stegun's formula 26.2.17, with an absolute error under 7.5e-8.
INLINE Vector normal_cdf(Vector x) {
    const Vector t = 1.f / (1.f + 0.2316419f * magnitude(x));
    const Vector last = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    const Vector series = t * (0.319381530f + t * (-0.356563782f + t * last));
    const Vector tail = 0.398942280f * exponential(-0.5f * x * x) * series;
    return choose(x < 0.f, tail, 1.f - tail);
}
