// A maximum if `divisor` is 0, and otherwise a sum over it.
typedef struct {
    const float *source;
    float *target;
    int *indices;
    const int *cells; // The flat positions of each window in turn.
    int windows, size, positions, channels;
    float divisor;
} DisjointPoolArguments;
