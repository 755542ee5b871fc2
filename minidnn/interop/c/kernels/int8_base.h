// The arithmetic that the int8 kernels share, with Arm's DSP instructions where the CPU has them.
#pragma once

#include "base.h"

#if defined __GNUC__ && defined __thumb2__ && defined __ARM_FEATURE_SIMD32 &&                      \
    !defined __ARM_BIG_ENDIAN && !defined __ARM_NEON
#define ARM_DSP 1
#else
#define ARM_DSP 0
#endif

// For loops whose copies would only fill a microcontroller's flash.
#if defined __GNUC__ && __GNUC__ >= 8 && defined __OPTIMIZE__
#define ROLLED _Pragma("GCC unroll 1")
#else
#define ROLLED
#endif

// Four bytes, widened to 16 bits: the first and third, and the second and fourth.
typedef struct {
    int32_t even, odd;
} Pairs;

INLINE int32_t word_at(const int8_t *bytes) {
    int32_t word;
    LIBC(memcpy)(&word, bytes, 4);
    return word;
}

#if ARM_DSP
INLINE Pairs pairs_at(const int8_t *bytes) {
    Pairs pairs;
    const int32_t word = word_at(bytes);
    __asm__("sxtb16 %0, %2\n sxtb16 %1, %2, ror #8"
            : "=&r"(pairs.even), "=r"(pairs.odd)
            : "r"(word));
    return pairs;
}
#endif

INLINE int8_t clamped_byte(int32_t value, int32_t low, int32_t high) {
#if ARM_DSP
    __asm__("ssat %0, #8, %1" : "=r"(value) : "r"(value));
    if (low == -128 && high == 127)
        return (int8_t)value;
#endif
    return (int8_t)(value < low ? low : value > high ? high : value);
}

// value / 2^shift, with a half rounded upwards. C leaves the shift of a negative number open.
INLINE int32_t rounded_shift(int64_t value, int shift) {
    value += (int64_t)1 << (shift - 1);
    return (int32_t)(value < 0 ? ~(~value >> shift) : value >> shift);
}

// The zero of a result, and the bytes that its activation allows.
typedef struct {
    int32_t zero, low, high;
} Limits;

// The multiplier has 32 bits after the point.
INLINE int8_t rescaled(const Limits *y, int32_t sum, int32_t multiplier) {
#if ARM_DSP
    __asm__("smmlar %0, %1, %2, %3" : "=r"(sum) : "r"(sum), "r"(multiplier), "r"(y->zero));
#else
    sum = rounded_shift((int64_t)sum * multiplier, 32) + y->zero;
#endif
    return clamped_byte(sum, y->low, y->high);
}
