// AVX-512's geometry lowered to AVX2, so that it can be tested without AVX-512. Slow.
#if defined(__x86_64__) && defined(MINIDNN_WIDE)
#pragma GCC diagnostic ignored "-Wpsabi"
#define VARIANT wide_variant
#define VARIANT_NAME "wide"
#define TARGET "avx2,fma"
#define LANES 16
#define REGISTERS 32
#include "kernels.h"
#endif
