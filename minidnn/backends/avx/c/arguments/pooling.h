// Arrays are float or double, by variant.
typedef enum { REDUCE_MAX, REDUCE_SUM, REDUCE_SQUARES, REDUCE_POWER } Reducer;

typedef struct {
    const void *source;
    void *target;
    const void *x, *y; // For the gradient of a norm.
    int *indices;
    const int *tables;
    Reducer reducer;
    int channels, is_signed;
    double p;
} PoolArguments;

typedef struct {
    const void *x;
    void *y;
    const int *indices;
    int indexed, positions, channels; // `indexed` positions point into `positions` others.
} IndexArguments;
