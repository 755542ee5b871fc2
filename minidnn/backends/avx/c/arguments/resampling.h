typedef struct {
    const float *x, *weights;
    float *y;
    const int *starts, *cells;
    int outer, length, outputs, inner;
} ResampleArguments;

typedef enum { WARP_BILINEAR, WARP_TRANSPOSED, WARP_NEAREST } WarpMode;

typedef struct {
    const void *x; // The nearest cell may be a label.
    void *y;
    const float *matrix;
    float *framed; // Scratch for one sample, its frame and a vector; see resampling.h.
    WarpMode mode;
    int height, width, channels;
    int outside;  // For the nearest cell: the bits that lie outside x,
    float offset; // and what is added to a position before rounding down.
} WarpArguments;
