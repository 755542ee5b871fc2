// Reading between the cells. A thread writes one element, and gradients gather, so no atomics.

#include "common.cuh"

__global__ void resample(int count, Divisor inner, Divisor outputs, int length, const float *x,
                         const int *starts, const int *cells, const float *weights, float *y) {
    int outer = thread_index();
    if (outer >= count)
        return;
    const int within = inner.peel(outer), output = outputs.peel(outer);
    float sum = 0;
    for (int k = starts[output]; k < starts[output + 1]; k++)
        sum += weights[k] * x[(outer * length + cells[k]) * inner.value + within];
    y[thread_index()] = sum;
}

struct Image {
    Divisor height, width, channels;
};

// This thread's element of a warp, and the matrix of its sample.
struct Warped {
    int height, width, channels, row, column;
    int origin; // Of this sample and channel.
    const float *matrix;

    __device__ Warped(Image image, const float *matrices)
        : height(image.height.value), width(image.width.value), channels(image.channels.value) {
        int sample = thread_index();
        origin = image.channels.peel(sample);
        column = image.width.peel(sample);
        row = image.height.peel(sample);
        origin += sample * height * width * channels;
        matrix = matrices + 6 * sample;
    }
    __device__ int length(int axis) const { return axis ? width : height; }
    __device__ float centre(int axis) const { return (length(axis) - 1) * 0.5f; }
    __device__ bool holds(int i, int j) const {
        return i >= 0 && i < height && j >= 0 && j < width;
    }
    __device__ int element(int i, int j) const { return origin + (i * width + j) * channels; }

    // Where cell (i, j) reads, along one axis. It is kept near enough to fit an int.
    __device__ float source(int axis, int i, int j) const {
        const float *m = matrix + 3 * axis;
        const float at = m[0] * (i - centre(0)) + m[1] * (j - centre(1)) + m[2] + centre(axis);
        return fminf(fmaxf(at, -1), length(axis));
    }
};

__device__ inline float tent(float distance) { return fmaxf(1 - fabsf(distance), 0); }

__global__ void warp_bilinear(int count, Image image, const float *matrices, const float *x,
                              float *y) {
    if (thread_index() >= count)
        return;
    const Warped own(image, matrices);
    const float row = own.source(0, own.row, own.column),
                column = own.source(1, own.row, own.column);
    const int top = floorf(row), left = floorf(column);
    float sum = 0;
    for (int i = top; i <= top + 1; i++)
        for (int j = left; j <= left + 1; j++)
            if (own.holds(i, j))
                sum += tent(row - i) * tent(column - j) * x[own.element(i, j)];
    y[thread_index()] = sum;
}

// The readers of a cell lie in a box around its image under the inverse matrix.
__global__ void warp_transposed(int count, Image image, const float *matrices, const float *x,
                                float *y) {
    if (thread_index() >= count)
        return;
    const Warped own(image, matrices);
    const float *m = own.matrix, determinant = m[0] * m[4] - m[1] * m[3];
    const float down = own.row - own.centre(0) - m[2], right = own.column - own.centre(1) - m[5];
    int first[2], last[2];
#pragma unroll
    for (int axis = 0; axis < 2; axis++) {
        const float a = (axis ? -m[3] : m[4]) / determinant,
                    b = (axis ? m[0] : -m[1]) / determinant;
        const float middle = a * down + b * right + own.centre(axis), reach = fabsf(a) + fabsf(b);
        // A matrix with no inverse gives NaN or infinities, and so the whole axis.
        first[axis] = fminf(fmaxf(floorf(middle - reach), 0), own.length(axis));
        last[axis] = fmaxf(fminf(middle + reach + 1, own.length(axis) - 1), -1);
    }
    float sum = 0;
    for (int i = first[0]; i <= last[0]; i++)
        for (int j = first[1]; j <= last[1]; j++) {
            const float weight =
                tent(own.source(0, i, j) - own.row) * tent(own.source(1, i, j) - own.column);
            if (weight > 0)
                sum += weight * x[own.element(i, j)];
        }
    y[thread_index()] = sum;
}

template <class T>
__global__ void warp_nearest(int count, Image image, const float *matrices, const T *x, T *y,
                             float offset, int outside) {
    if (thread_index() >= count)
        return;
    const Warped own(image, matrices);
    const int i = floorf(own.source(0, own.row, own.column) + offset);
    const int j = floorf(own.source(1, own.row, own.column) + offset);
    y[thread_index()] = own.holds(i, j) ? x[own.element(i, j)] : T(outside);
}
