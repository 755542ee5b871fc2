// Multiply-adds that wait for nothing, in the widest vectors: what one core can do at most.

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// Enough independent sums to hide the latency, and few enough to stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
#define CHAINS 24
#else
#define CHAINS 12
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));

// Returns how many floating-point operations it did.
double multiply_add(long rounds) {
    volatile vector opaque = (vector){0} + 0.5f;
    vector factor = opaque, term = opaque, sums[CHAINS];
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; chain++) {
        sums[chain] = opaque;
    }
    for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (int chain = 0; chain < CHAINS; chain++) {
            sums[chain] = sums[chain] * factor + term;
        }
    }
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; chain++) {
        opaque = sums[chain];
    }
    return 2.0 * LANES * CHAINS * (double)rounds;
}
