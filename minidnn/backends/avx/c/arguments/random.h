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
