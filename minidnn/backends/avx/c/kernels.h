// Every kernel, for the instruction set that the including variant_*.c file describes.
#include <math.h>
#include <stdbool.h>
#include <string.h>
#if defined(USE_AVX2) || defined(USE_AVX512)
#include <immintrin.h>
#endif

#define PRAGMA(text) _Pragma(#text)
#define EXPANDED_PRAGMA(text) PRAGMA(text)
#if defined(TARGET) && defined(__clang__)
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
EXPANDED_PRAGMA(GCC target(TARGET))
#endif

#include "arrays.h"
#include "conv.h"
#include "conv_grad.h"
#include "depthwise.h"
#include "disjoint_pool.h"
#include "losses.h"
#include "maps.h"
#include "narrow.h"
#include "norm.h"
#include "pooling.h"
#include "random.h"
#include "recurrent.h"
#include "resampling.h"
#include "rows.h"
#include "sparse.h"
#include "strided.h"
#include "updates.h"
#include "winograd.h"
#include "winograd_grad.h"
#if LANES >= 8 // Narrower sets have no shuffle within vectors.
#include "quads.h"
#endif

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

EXPORTED const int SYMBOL(VARIANT, lanes) = LANES;
