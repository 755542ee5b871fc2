// Pooling alone, in double precision, for nn.functional.
#define VARIANT float64
#define USE_DOUBLE
#define LANES 2
#define COMPACT true
#include "pooling.h"
