// Kernels that move elements of any type.

#include "common.cuh"
#include "types.cuh"

template <class T> __global__ void fill(int count, T *y) {
    if (thread_index() < count)
        y[thread_index()] = narrow<T>(0);
}

template <class T> __global__ void copy(int count, Walk source, Walk target, const T *x, T *y) {
    if (thread_index() < count)
        y[target(thread_index())] = x[source(thread_index())];
}

enum Element {
    BOOL,
    UINT8,
    INT8,
    UINT16,
    INT16,
    UINT32,
    INT32,
    UINT64,
    INT64,
    FLOAT16,
    FLOAT32,
    FLOAT64
};

template <class Stored, class T> __device__ T converted(const void *array, long long offset) {
    return narrow<T>(Wide<T>(widen(static_cast<const Stored *>(array)[offset])));
}

template <class T> __device__ T element(int type, const void *array, long long offset) {
    switch (type) {
    case BOOL:
    case UINT8: return converted<unsigned char, T>(array, offset);
    case INT8: return converted<signed char, T>(array, offset);
    case UINT16: return converted<unsigned short, T>(array, offset);
    case INT16: return converted<short, T>(array, offset);
    case UINT32: return converted<unsigned, T>(array, offset);
    case INT32: return converted<int, T>(array, offset);
    case UINT64: return converted<unsigned long long, T>(array, offset);
    case INT64: return converted<long long, T>(array, offset);
    case FLOAT16: return converted<Half, T>(array, offset);
    case FLOAT32: return converted<float, T>(array, offset);
    default: return converted<double, T>(array, offset);
    }
}

// Makes a batch from some rows of an array of any type and strides, which may be very large.
template <class T>
__global__ void take(int count, Divisor sample_size, Walk within, int type, long long row_stride,
                     const void *samples, const long long *rows, T *batch) {
    int sample = thread_index();
    if (sample >= count)
        return;
    const int offset = within(sample_size.peel(sample));
    batch[thread_index()] = element<T>(type, samples, rows[sample] * row_stride + offset);
}
