// What the runtime needs from each architecture. Vector instructions are in simd.h.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

enum { FLUSH_DENORMALS = 1 << 15, FLOAT_STATUS = 0x3F };
static inline uint64_t float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline uint64_t default_float_mode(void) { return 0x1F80; }
static inline void pause_briefly(void) { _mm_pause(); }

#elif defined(__aarch64__)

enum { FLUSH_DENORMALS = 1 << 24, FLOAT_STATUS = 0 };
static inline uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline uint64_t default_float_mode(void) { return 0; }
static inline void pause_briefly(void) { __asm__ volatile("yield"); }

#else

enum { FLUSH_DENORMALS = 0, FLOAT_STATUS = 0 };
static inline uint64_t float_mode(void) { return 0; }
static inline void set_float_mode(uint64_t mode) { (void)mode; }
static inline uint64_t default_float_mode(void) { return 0; }
static inline void pause_briefly(void) {}

#endif
