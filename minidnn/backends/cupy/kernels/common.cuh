// Indexing and reductions that all kernels share. No kernel needs a system header.
// Structs passed to kernels hold only 32-bit integers, in the order that launches.py packs them.

constexpr int BLOCK = 256;
constexpr int WARP = 32;

__device__ inline int thread_index() { return blockIdx.x * BLOCK + threadIdx.x; }
__device__ inline int warp_index() { return blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP; }
__device__ inline int lane() { return threadIdx.x % WARP; }
__device__ inline float infinity() { return __int_as_float(0x7f800000); }

// Unlike fminf and fmaxf, these keep a NaN in x.
__device__ inline float at_least(float x, float low) { return x < low ? low : x; }
__device__ inline float at_most(float x, float high) { return x > high ? high : x; }
// These keep a NaN in either.
__device__ inline float maximum(float a, float b) { return b != b ? b : at_least(a, b); }
__device__ inline float minimum(float a, float b) { return b != b ? b : at_most(a, b); }
__device__ inline float clamp(float x, float low, float high) {
    return at_most(at_least(x, low), high);
}
template <class T> __device__ T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// A GPU has no integer divider. This multiplies instead, which is exact for 0 <= n < 2^31.
struct Divisor {
    int value;
    unsigned magic;
    int shift;

    // Divides n in place, and returns the remainder.
    __device__ int peel(int &n) const {
        const int quotient = (__umulhi(n, magic) + n) >> shift;
        const int remainder = n - quotient * value;
        n = quotient;
        return remainder;
    }
    __device__ int remainder(int n) const { return peel(n); }
};

// Where each element of a block, counted row-major, lies in a strided array.
constexpr int WALK_AXES = 8;
struct Walk {
    int start, rank;
    struct {
        Divisor length;
        int stride;
    } axes[WALK_AXES]; // Innermost first.

    __device__ int operator()(int index) const {
        int offset = start;
#pragma unroll
        for (int axis = 0; axis < WALK_AXES; axis++)
            if (axis < rank)
                offset += axes[axis].length.peel(index) * axes[axis].stride;
        return offset;
    }
};

// Swaps values between the lanes that differ by `distance`. The whole warp must call it.
template <class T> __device__ T exchange(T value, int distance) {
    return __shfl_xor_sync(0xffffffffu, value, distance);
}

// Reductions combine in a fixed order, so runs repeat exactly. Every lane gets the result.
template <class T> __device__ T warp_sum(T value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value += exchange(value, distance);
    return value;
}

// A kernel may call this once, with all of its threads.
template <class T> __device__ T block_sum(T value) {
    __shared__ T by_warp[BLOCK / WARP];
    value = warp_sum(value);
    if (lane() == 0)
        by_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane() < BLOCK / WARP ? by_warp[lane()] : T(0));
}
