#if defined(__x86_64__)
#define VARIANT avx2
#define TARGET "avx2,fma"
#define USE_AVX2
#define LANES 8
#define REGISTERS 16
#include "kernels.h"
#endif
