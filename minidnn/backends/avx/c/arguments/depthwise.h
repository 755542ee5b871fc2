// One axis of an image. Tap t of output o reads input o * stride + t - before.
typedef struct {
    int inputs, outputs, before;
    ptrdiff_t input_step, output_step, tap_step;
} SlideAxis;

// The gradient of the weights reads x and dy, and that of the data dy and the weights, into `y`.
typedef struct {
    const float *x, *weights, *bias, *dy;
    const float *zeros; // Stands for any line outside the image.
    float *y;
    Epilogue epilogue;
    SlideAxis rows, columns;
    int kernel, stride, channels;
    int mirrored;  // Whether the taps count from the last.
    int downwards; // Whether the filter slides down the columns instead of along the rows.
    int block;     // Rows that stay in cache while every vector of channels visits them.
} DepthwiseArguments;
