// Four lanes in the architecture's baseline instructions: SSE2 on x86-64, NEON on ARM.
#define LANES 4
#if defined(__aarch64__)
#define VARIANT neon
#define REGISTERS 32
#else
#define VARIANT portable
#define REGISTERS 16
#define COMPACT true
#endif
#include "kernels.h"
