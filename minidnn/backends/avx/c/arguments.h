// What the arguments of several kernels share. Each family's own are in arguments/, in a file that
// the family includes. cffi parses them all, so they have no preprocessor lines. Sizes, strides and
// offsets count elements. Python checks or derives every one of them.

// Output pixels ("rows" of the implicit matrix product), listed for `samples` samples at once.
typedef struct {
    const int *in, *out; // Where each row's window starts in x, and where its result lies.
    const int *extra;    // Pooling: the row's flat position. Winograd: the tile's valid size.
    int per_sample, samples;
    ptrdiff_t in_stride, out_stride; // From one sample to the next.
} Rows;

// An elementwise function and its settings.
typedef struct {
    int function; // A MapFunction.
    float a, b;
} Activation;

// Applied to results while they are in registers, in this order. Both arrays are laid out like y.
typedef struct {
    const float *addend;
    const float *clamped; // A clamp's output, for its gradient: 0 where that is at a limit.
    int clamps;
    float low, high;
    Activation activation; // Any other, applied by activate() once a block has been stored.
} Epilogue;
