// With `dy`, y is the weight gradient.
typedef struct {
    const float *x, *packed, *bias, *dy;
    const float *zeros; // One row of x.
    float *y;
    Epilogue epilogue;
    int height, width, channels;
} DepthwiseArguments;
