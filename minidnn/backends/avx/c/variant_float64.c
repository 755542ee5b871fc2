// Pooling alone, in double precision, for nn.functional.
#define USE_DOUBLE
#define LANES 2
#define COMPACT true
#include "pooling.h"

static const NamedKernel kernels[] = {POOLING_KERNELS, {NULL, NULL}};
const Variant float64_variant = {"float64", LANES, kernels};
