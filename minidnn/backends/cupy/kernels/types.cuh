// float16 is stored as such, computed in float32 and rounded once.

#include <cuda_fp16.h>

template <class T> struct Widened {
    using type = T;
};
template <> struct Widened<__half> {
    using type = float;
};
template <class T> using Wide = typename Widened<T>::type;

template <class T> __device__ T widen(T value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }

template <class T> __device__ T narrow(Wide<T> value) { return value; }
template <> __device__ inline __half narrow<__half>(float value) { return __float2half_rn(value); }
