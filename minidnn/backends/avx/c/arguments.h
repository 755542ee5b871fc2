// The arguments of each kernel. cffi parses this file, so it has no preprocessor lines. Sizes,
// strides and offsets count elements. Python checks or derives every one of them.

// ---- conv.h, conv_grad.h ----

// Output pixels ("rows" of the implicit matrix product), listed for `samples` samples at once.
typedef struct {
    const int *in, *out; // Where each row's window starts in x, and where its result lies.
    const int *extra;    // Pooling: the row's flat position. Winograd: the tile's valid size.
    int per_sample, samples;
    ptrdiff_t in_stride, out_stride; // From one sample to the next.
} Rows;

// Applied to results while they are in registers, in this order. Both arrays are laid out like y.
typedef struct {
    const float *addend;
    const float *gate; // The gradient of a clamp: zeroes the result where `gate` is at a limit.
    int clamps;
    float low, high;
} Epilogue;

// Element (tap, k, column) of group g is source[taps[tap] + k * depth_stride + ...].
typedef struct {
    const float *source, *scale; // `scale`, if set, multiplies each column.
    float *packed;
    const int *taps;
    int tap_count, depth, columns, groups;
    int depth_stride, column_stride, group_stride;
} PackArguments;

typedef struct {
    const float *x, *packed, *bias;
    float *y;
    int *indices;
    const int *steps; // Offsets within a window, one for each of `depth` multiplications.
    Rows rows;
    Epilogue epilogue;
    int depth, columns, groups, group_inputs; // `columns` are the outputs of one group.
} ConvArguments;

typedef struct {
    const float *x, *dy;
    float *dweights;
    const int *steps;
    Rows rows;
    int depth, columns, groups, group_inputs;
} ConvGradArguments;

// ---- depthwise.h ----

// With `dy`, y is the weight gradient.
typedef struct {
    const float *x, *packed, *bias, *dy;
    const float *zeros; // One row of x.
    float *y;
    Epilogue epilogue;
    int height, width, channels;
} DepthwiseArguments;

// ---- winograd.h ----

typedef struct {
    const float *packed;
    float *transformed;
    int kernel, inputs, columns;
} WinogradPackArguments;

typedef struct {
    const float *x, *packed, *transformed, *bias;
    float *y, *scratch;
    Rows rows; // One row for each tile.
    Epilogue epilogue;
    int kernel, inputs, columns, in_width, out_width;
    int block; // Tiles transformed at once.
} WinogradArguments;

typedef struct {
    const float *x, *dy;
    float *dweights, *scratch;
    Rows rows;
    int kernel, inputs, columns, in_width, out_width, block;
} WinogradGradArguments;

// ---- sparse.h ----

// A filter is `rows` rows of `row_length` weights, each row padded to whole runs.
typedef struct {
    const float *source;
    float *target;
    int rows, row_length, filters, copies;
} SparseLayoutArguments;

typedef struct {
    const float *dy, *source; // x for the weight gradient; the filters for the data gradient.
    float *target;
    const int *indices;
    const int *origins; // Where each convolution output's window starts in the padded input.
    const int *runs;    // Where each run of a filter lies within a window.
    void *scratch;
    int run_count, filters, windows, pixels;
    ptrdiff_t in_stride;
} SparseArguments;

// ---- quads.h ----

typedef struct {
    const float *x, *dy;
    float *dweights;
    const int *indices, *steps;
    const int *corners, *origins; // Each window's first cell, and where that reads x. Ascending.
    void *scratch;
    int cells[4], shifts[4]; // The same for its four cells, relative to the first.
    int depth, filters, windows, block;
    ptrdiff_t in_stride;
} QuadArguments;

// ---- pooling.h: float or double, by variant ----

typedef enum { REDUCE_MAX, REDUCE_SUM, REDUCE_SQUARES, REDUCE_POWER } Reducer;

typedef struct {
    const void *source;
    void *target;
    const void *x, *y; // For the gradient of a norm.
    int *indices;
    const int *tables;
    Reducer reducer;
    int channels, is_signed;
    double p;
} PoolArguments;

typedef struct {
    const void *x;
    void *y;
    const int *indices;
    int indexed, positions, channels; // `indexed` positions point into `positions` others.
} IndexArguments;

// ---- maps.h ----

typedef enum {
    MAP_RELU,
    MAP_SIGMOID,
    MAP_TANH,
    MAP_AFFINE,
    MAP_CLIP,
    MAP_LEAKY_RELU,
    MAP_ELU,
    MAP_GELU,
    MAP_SILU,
    MAP_HARD_SIGMOID,
    MAP_HARD_SWISH,
    MAP_SOFTPLUS,
    MAP_SOFTSIGN,
    MAP_ASINH,
    MAP_POWER
} MapFunction;

typedef struct {
    const float *x, *dy; // With `dy`, the result is the gradient.
    float *y;
    MapFunction function;
    ptrdiff_t size;
    float a, b;
} MapArguments;

// ---- norm.h ----

typedef struct {
    const float *x;
    double *partial; // The count, then each channel's mean and sum of squared deviations.
    int positions, channels;
} MomentsArguments;

typedef struct {
    const double *partials;
    float *mean, *variance;
    int copies, channels;
} MergeMomentsArguments;

// gain = scale / sqrt(variance + eps), and from it what `bias` or the gradient needs.
typedef struct {
    const float *mean, *variance, *scale, *shift, *bias, *dscale, *dshift;
    float *gain, *offset, *slope;
    int channels;
    float eps, inverse_count;
} NormFactorsArguments;

// y = (x - mean) * slope + offset + dy * gain, where `dy` is set only for the gradient.
typedef struct {
    const float *x, *mean, *slope, *offset, *dy, *gain;
    float *y;
    Epilogue epilogue;
    int positions, channels;
} NormArguments;

// sums += dy, and if `x` is set, products += dy * (x - mean) * gain.
typedef struct {
    const float *dy, *x, *mean, *gain;
    float *sums, *products;
    int positions, channels;
} ChannelSumsArguments;

// ---- arrays.h ----

typedef enum { STRIDED_COPY, STRIDED_ADD, STRIDED_MULTIPLY, STRIDED_SUM } StridedFunction;

// Axis 0 is the sample, and its length comes from the job. The rank is at least 3.
typedef struct {
    const float *a, *b;
    float *y;
    StridedFunction function;
    int rank;
    ptrdiff_t shape[8], a_strides[8], b_strides[8], y_strides[8];
    ptrdiff_t y_size; // For STRIDED_SUM: of one sample, or of all if y_strides[0] is 0.
} StridedArguments;

typedef struct {
    float *y;
    ptrdiff_t size;
} FillArguments;

typedef struct {
    const float *x;
    float *y;
    int shape[3], padded[3], before[3]; // Along the last axis, in floats rather than pixels.
    ptrdiff_t y_stride;
} PadArguments;

typedef struct {
    const float *partials;
    float *y;
    ptrdiff_t size;
    int copies;
} SumCopiesArguments;

// ---- losses.h ----

typedef enum {
    LOSS_SOFTMAX_CROSS_ENTROPY,
    LOSS_CROSS_ENTROPY,
    LOSS_SIGMOID_CROSS_ENTROPY,
    LOSS_MSE,
    LOSS_MAE
} LossFunction;

typedef struct {
    const float *y, *target, *weights, *scale;
    const int *labels;
    float *scores, *dy;
    LossFunction function;
    int rows, channels;
    float setting, floor;
} LossArguments;

typedef struct {
    const float *x, *dy; // With `dy`, x is the softmax's output and the result is the gradient.
    float *y;
    int rows, channels;
} SoftmaxArguments;

// ---- random.h ----

typedef struct {
    const float *x;
    float *y;
    const uint32_t *random;
    uint32_t stream, threshold;
    int size;
    float scale;
} DropoutArguments;

typedef struct {
    const float *x;
    float *y;
    const uint32_t *random;
    uint32_t stream;
    int height, width, channels, flip, reach[2], inverse;
} JitterArguments;

typedef struct {
    int *tables;
    const uint32_t *random;
    uint32_t stream;
    int lengths[3], outputs[3], kernel[3];
} FractionalArguments;

// ---- updates.h ----

// Writes to findings[slot] the sum of squares (or 0 unless `measures`), or NaN if any is not
// finite.
typedef struct {
    const float *values;
    double *findings;
    ptrdiff_t size, stride;
    int slots, measures;
} InspectArguments;

typedef struct {
    const double *findings;
    int *health;
    float *factor;
    int slots;
    float clip_norm;
} GuardArguments;

typedef enum {
    RULE_SGD,
    RULE_NESTEROV,
    RULE_ADAM,
    RULE_ADAMW,
    RULE_ADAMAX,
    RULE_ADAGRAD,
    RULE_RMSPROP
} Rule;

typedef struct {
    const float *gradients, *factor, *rates;
    float *weights, *first, *second;
    int *health;
    Rule rule;
    ptrdiff_t size;
    double first_decay, second_decay;
    float eps, weight_decay, clip_value;
} UpdateArguments;

typedef struct {
    const float *value;
    float *running;
    const int *health;
    int size;
    float keep, take;
} BlendArguments;

typedef struct {
    const float *scores;
    double *totals;
    const int *health;
    int rows;
} TallyArguments;
