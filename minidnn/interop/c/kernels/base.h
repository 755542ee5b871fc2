// What differs between compilers. With gcc and clang no hosted header is needed.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define LIBC(function) __builtin_##function
#define FLOAT_INFINITY __builtin_inff()
#define FLOAT_NAN __builtin_nanf("")
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define OUTLINED static __attribute__((noinline))
#define HELPER static inline __attribute__((unused))
#else
#include <math.h>
#include <string.h>
#define LIBC(function) function
#define FLOAT_INFINITY INFINITY
#define FLOAT_NAN NAN
#define ALIGNED(bytes)
#define OUTLINED static
#define HELPER static inline
#endif

// A kernel is inlined into a function for each shape, where its sizes become constants.
#if defined __GNUC__ && defined __OPTIMIZE__
#define INLINE HELPER __attribute__((always_inline))
#else
#define INLINE HELPER
#endif

// For loops over values that should stay in registers.
#if defined __clang__ && defined __OPTIMIZE__
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")
#elif defined __GNUC__ && __GNUC__ >= 8 && defined __OPTIMIZE__
#define UNROLL _Pragma("GCC unroll 32")
#else
#define UNROLL
#endif

typedef ptrdiff_t Index;

#define EACH_OF(i, count) for (Index i = 0; i < (count); i++)

INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }

INLINE unsigned char *aligned_up(void *memory, size_t bytes) {
    return (unsigned char *)memory + (bytes - (uintptr_t)memory % bytes) % bytes;
}
