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
    float *y;
    const uint32_t *random;
    uint32_t stream;
    int size, normal;
} DrawArguments;

typedef struct {
    float *y;
    const uint32_t *random;
    uint32_t stream;
    int mirror[2], reach[2];
    double half_turns[2], zoom[2];
} MotionArguments;

typedef struct {
    int *tables;
    const uint32_t *random;
    uint32_t stream;
    int lengths[3], outputs[3], kernel[3];
} FractionalArguments;
