typedef enum {
    LOSS_SOFTMAX_CROSS_ENTROPY,
    LOSS_CROSS_ENTROPY,
    LOSS_SIGMOID_CROSS_ENTROPY,
    LOSS_MSE,
    LOSS_MAE
} LossFunction;

typedef struct {
    const float *y, *target, *weights, *scale;
    const int *labels;
    float *scores, *dy;
    LossFunction function;
    int rows, channels;
    float setting, floor;
} LossArguments;

typedef struct {
    const float *x, *dy; // With `dy`, x is the softmax's output and the result is the gradient.
    float *y;
    int rows, channels;
} SoftmaxArguments;
