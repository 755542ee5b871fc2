// Lets g++ build CUDA source, and describes each kernel's parameters to the Python side.
#pragma once

#include <cstring>
#include <math.h>
#include <type_traits>
#include <utility>
#include <vector>

#include "fibers.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() host::barrier(__LINE__)

struct dim3 {
    unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Half {
    _Float16 value;
};
inline float to_float(Half half) { return half.value; }
inline Half to_half(float value) { return {_Float16(value)}; }
inline float sinpif(float x) { return float(std::sin(M_PI * x)); }
inline float cospif(float x) { return float(std::cos(M_PI * x)); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

// Like NVRTC, this build fuses a multiplication with an addition unless the source forbids it.
inline float rounded(volatile float x) { return x; }
inline float __fadd_rn(float a, float b) { return rounded(a + b); }
inline float __fsub_rn(float a, float b) { return rounded(a - b); }
inline float __fmul_rn(float a, float b) { return rounded(a * b); }
inline float __fdiv_rn(float a, float b) { return rounded(a / b); }

// All 32 lanes must take part, whatever the mask says.
template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    host::Fiber &fiber = host::fibers[host::current];
    std::memcpy(&fiber.offered, &value, sizeof value);
    fiber.partner = (host::current ^ distance) % host::LANES;
    host::wait(host::AT_SHUFFLE);
    std::memcpy(&value, &fiber.received, sizeof value);
    return value;
}

namespace host {

inline void barrier(int line) {
    fibers[current].line = line;
    wait(AT_BARRIER);
}

struct Parameter {
    char kind; // NumPy's letter, with 'V' for a struct and 'v' for void.
    bool pointer, constant;
    int size;
};

template <class T> constexpr Parameter describe() {
    using Target = std::remove_pointer_t<T>;
    using Bare = std::remove_const_t<Target>;
    constexpr bool real = std::is_floating_point_v<Bare> || std::is_same_v<Bare, Half>;
    constexpr char kind = std::is_void_v<Bare>       ? 'v'
                          : real                     ? 'f'
                          : std::is_signed_v<Bare>   ? 'i'
                          : std::is_unsigned_v<Bare> ? 'u'
                                                     : 'V';
    return {kind, std::is_pointer_v<T>, std::is_const_v<Target>,
            sizeof(std::conditional_t<std::is_void_v<Bare>, char, Bare>)};
}

struct Kernel {
    void (*body)();
    const Parameter *parameters;
    int count;
};

// As in cuLaunchKernel, a pointer to the bytes of each argument.
inline void **arguments;

template <class... Types, size_t... I>
void call(void (*kernel)(Types...), std::index_sequence<I...>) {
    kernel(*static_cast<Types *>(arguments[I])...);
}

template <auto KERNEL, class... Types> Kernel entry(void (*)(Types...)) {
    static constexpr Parameter parameters[] = {describe<Types>()...};
    return {[] { call(KERNEL, std::index_sequence_for<Types...>()); }, parameters,
            sizeof...(Types)};
}

struct Region {
    char *start;
    size_t size;
};

// RawModule compiles with -ftz=true. The CPU's switch covers float64 too, so such kernels go
// without.
struct FlushDenormals {
#ifdef __x86_64__
    static constexpr unsigned INPUTS_AND_RESULTS = 0x8040;
    const unsigned before = __builtin_ia32_stmxcsr();
    FlushDenormals(bool on) { __builtin_ia32_ldmxcsr(on ? before | INPUTS_AND_RESULTS : before); }
    ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#else
    FlushDenormals(bool) {}
#endif
};

inline dim3 unravel(unsigned index, dim3 size) {
    return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

} // namespace host

// `shared` lists the __shared__ arrays, which every block finds full of NaN. An empty one ends it.
extern "C" __attribute__((visibility("default"))) int
launch(const host::Kernel *kernel, const dim3 *sizes, void **arguments, const host::Region *shared,
       host::Order order, bool flush_denormals) {
    const host::FlushDenormals mode(flush_denormals);
    host::body = kernel->body;
    host::arguments = arguments;
    gridDim = sizes[0];
    blockDim = sizes[1];
    std::vector<dim3> threads(blockDim.x * blockDim.y * blockDim.z);
    for (size_t thread = 0; thread < threads.size(); thread++)
        threads[thread] = host::unravel(thread, blockDim);
    std::vector<int> blocks(gridDim.x * gridDim.y * gridDim.z);
    host::arrange(blocks.data(), blocks.size(), order);
    for (int block : blocks) {
        blockIdx = host::unravel(block, gridDim);
        for (const host::Region *region = shared; region->size; region++)
            std::memset(region->start, 0xff, region->size);
        const auto enter = [&](int thread) { threadIdx = threads[thread]; };
        if (host::Fault fault = host::run_block(threads.size(), order, enter))
            return fault;
    }
    return host::NONE;
}
