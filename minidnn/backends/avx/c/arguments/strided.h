typedef enum {
    STRIDED_COPY,
    STRIDED_ADD,
    STRIDED_SUBTRACT,
    STRIDED_MULTIPLY,
    STRIDED_DIVIDE,
    STRIDED_POWER,
    STRIDED_MAXIMUM,
    STRIDED_MINIMUM,
    STRIDED_NOT_LESS
} StridedFunction;

// Axis 0 is the sample, and its length comes from the job. The rank is at least 3.
// Without `b`, the function is a copy, or else adds or maximises a dense `a` into `y`.
typedef struct {
    const float *a, *b;
    float *y;
    StridedFunction function;
    int rank;
    ptrdiff_t shape[8], a_strides[8], b_strides[8], y_strides[8];
    ptrdiff_t y_size; // For a reduction: of one sample, or of all if y_strides[0] is 0.
} StridedArguments;

// `count` products a sample, each (m, k) by (k, n).
typedef struct {
    const float *a, *b;
    float *y;
    ptrdiff_t count, m, k, n;
} MatMulArguments;
