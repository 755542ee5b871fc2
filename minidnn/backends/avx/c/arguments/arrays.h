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
