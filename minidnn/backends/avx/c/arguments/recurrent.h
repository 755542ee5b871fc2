typedef enum { CELL_TANH, CELL_RELU, CELL_GRU, CELL_LSTM } Cell;

// Panels of (depth, four vectors), from (depth, columns) or its transpose.
typedef struct {
    const float *weights;
    float *packed;
    int transposed;
    ptrdiff_t depth, columns;
} RecurrentPackArguments;

// For the op and its gradient. `width` is that of all gates, and `kept` that of `saved`.
typedef struct {
    const float *packed, *bias, *x, *dy; // For the gradient, the weights are packed transposed.
    float *y, *saved, *dx, *dhidden;
    float *scratch; // For each sample in flight, three rows of `pitch`: see Sample.
    Cell cell;
    int reverse;
    ptrdiff_t steps, units, width, kept, pitch;
} RecurrentArguments;
