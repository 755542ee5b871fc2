// The target's widest vector of floats. It is one float where there are no vectors, and if
// MINIDNN_PLAIN_C is defined. BY_TARGET picks one of five values, one for each kind of target.
#pragma once

#include "base.h"

#if !defined __GNUC__ || defined MINIDNN_PLAIN_C
#define LANES 1
#elif defined __AVX512F__
#define LANES 16
#define BY_TARGET(avx512, avx, neon, sse_or_wasm, plain) avx512
#elif defined __AVX__
#define LANES 8
#define BY_TARGET(avx512, avx, neon, sse_or_wasm, plain) avx
#elif defined __aarch64__ && defined __ARM_NEON
#define LANES 4
#define BY_TARGET(avx512, avx, neon, sse_or_wasm, plain) neon
#elif defined __SSE2__ || defined __wasm_simd128__
#define LANES 4
#define BY_TARGET(avx512, avx, neon, sse_or_wasm, plain) sse_or_wasm
#else
#define LANES 1
#endif

#if LANES == 1
#define BY_TARGET(avx512, avx, neon, sse_or_wasm, plain) plain
#define LANE(vector, lane) (vector)
typedef float Vector;
typedef int Mask;
#else
#define LANE(vector, lane) (vector)[lane]
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#endif

// gcc's own builtins serve where it makes poor code of the plain form.
#if LANES > 1 && !defined __clang__ && !defined __INTEL_COMPILER
#define GCC_LANES LANES
#else
#define GCC_LANES 0
#endif

// Runs the statement for each vector of a row, with `at` its start and `lanes` its length. The
// last, short one has its own copy, so that `lanes` is a constant in both.
#define EACH_PART(length, ...)                                                                     \
    do {                                                                                           \
        Index at = 0;                                                                              \
        for (const Index lanes = LANES; at + LANES <= (length); at += LANES) {                     \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if ((length) % LANES) {                                                                    \
            const Index lanes = (length) % LANES;                                                  \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

INLINE Vector splat(float value) {
    const Vector zeros = {0};
    return value - zeros;
}

// The lanes past `lanes` are zero, and their memory is not touched.
INLINE Vector load(const float *from, Index lanes) {
#if LANES == 1
    (void)lanes;
    return *from;
#else
    Vector values = {0};
    if (lanes == LANES)
        return *(const Unaligned *)from;
#if GCC_LANES == 16
    values = __builtin_ia32_loadups512_mask(from, values, (uint16_t)((1 << lanes) - 1));
#else
    UNROLL EACH_OF(lane, lanes) values[lane] = from[lane];
#endif
    return values;
#endif
}

INLINE void store(float *to, Vector values, Index lanes) {
#if LANES == 1
    (void)lanes;
    *to = values;
#else
    if (lanes == LANES) {
        *(Unaligned *)to = values;
        return;
    }
#if GCC_LANES == 16
    __builtin_ia32_storeups512_mask(to, values, (uint16_t)((1 << lanes) - 1));
#else
    UNROLL EACH_OF(lane, lanes) to[lane] = values[lane];
#endif
#endif
}

// With -std=c99, gcc fuses no multiplication and addition unless it is told to.
INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if GCC_LANES == 16
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif GCC_LANES == 8 && defined __FMA__
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Vector choose(Mask mask, Vector yes, Vector no) {
#if LANES == 1
    return mask ? yes : no;
#else
    return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no));
#endif
}

// This and the next three keep a NaN in `x`.
INLINE Vector at_least(Vector x, Vector low) {
#if GCC_LANES == 16
    return __builtin_ia32_maxps512_mask(low, x, x, -1, 4);
#elif GCC_LANES == 8
    return __builtin_ia32_maxps256(low, x);
#else
    return choose(x < low, low, x);
#endif
}

INLINE Vector at_most(Vector x, Vector high) { return choose(high < x, high, x); }

INLINE Vector within(Vector x, float low, float high) {
    return at_most(at_least(x, splat(low)), splat(high));
}

INLINE Vector magnitude(Vector x) { return at_least(x, -x); }

// A NaN in either wins.
INLINE Vector larger(Vector a, Vector b) { return choose(b == b, at_least(a, b), b); }

// An elementwise function, with its two settings.
typedef Vector Function(Vector x, float a, float b);
