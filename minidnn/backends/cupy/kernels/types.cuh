// float16 is stored as such, computed in float32 and rounded once.

// These spare us cuda_fp16.h, and so a search for the toolkit. A host build brings its own.
#ifdef __CUDACC__
struct Half {
    unsigned short bits;
};
__device__ inline float to_float(Half half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
    return value;
}
__device__ inline Half to_half(float value) {
    Half half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
}
#endif

template <class T> __device__ T widen(T value) { return value; }
__device__ inline float widen(Half value) { return to_float(value); }
template <class T> using Wide = decltype(widen(T()));

template <class T> __device__ T narrow(Wide<T> value) { return value; }
template <> __device__ inline Half narrow<Half>(float value) { return to_half(value); }
