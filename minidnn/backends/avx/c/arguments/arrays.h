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
