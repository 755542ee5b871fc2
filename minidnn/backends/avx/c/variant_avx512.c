#if defined(__x86_64__)
#define VARIANT avx512
#define TARGET "avx512f,avx512dq,avx2,fma"
#define USE_AVX512
#define LANES 16
#define REGISTERS 32
#include "kernels.h"
#endif
