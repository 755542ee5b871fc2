// Elementwise arithmetic.

#include "common.cuh"
#include "activations.cuh"

__global__ void map(int count, int function, float a, float b, const float *x, float *y) {
    if (const int i = thread_index(); i < count)
        y[i] = activate(function, x[i], a, b);
}

__global__ void map_grad(int count, int function, float a, float b, const float *saved,
                         const float *dy, float *dx) {
    if (const int i = thread_index(); i < count)
        dx[i] = pass_back(function, saved[i], dy[i], a, b);
}

enum Combiner { ADD, SUBTRACT, MULTIPLY, DIVIDE, RAISE, MAXIMUM, MINIMUM, NOT_LESS };

__device__ inline float combine(int function, float a, float b) {
    switch (function) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case RAISE: return powf(a, b);
    case MAXIMUM: return maximum(a, b);
    case MINIMUM: return minimum(a, b);
    default: return a < b ? 0 : 1;
    }
}

__global__ void binary(int count, int function, Walk in_a, Walk in_b, const float *a,
                       const float *b, float *y) {
    if (const int i = thread_index(); i < count)
        y[i] = combine(function, a[in_a(i)], b[in_b(i)]);
}
