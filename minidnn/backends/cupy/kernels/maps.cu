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

__global__ void binary(int count, int multiply, Walk in_a, Walk in_b, const float *a,
                       const float *b, float *y) {
    if (const int i = thread_index(); i < count) {
        const float left = a[in_a(i)], right = b[in_b(i)];
        y[i] = multiply ? left * right : left + right;
    }
}
