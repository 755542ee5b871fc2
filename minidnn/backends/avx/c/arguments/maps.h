typedef enum {
    MAP_NONE,
    MAP_RELU,
    MAP_SIGMOID,
    MAP_TANH,
    MAP_AFFINE,
    MAP_CLIP,
    MAP_LEAKY_RELU,
    MAP_ELU,
    MAP_GELU,
    MAP_SILU,
    MAP_HARD_SIGMOID,
    MAP_HARD_SWISH,
    MAP_SOFTPLUS,
    MAP_SOFTSIGN,
    MAP_ASINH,
    MAP_POWER,
    MAP_EXP,
    MAP_LOG,
    MAP_SQRT,
    MAP_ABS,
    MAP_ERF
} MapFunction;

typedef struct {
    const float *x, *dy; // With `dy`, the result is the gradient.
    float *y;
    Activation activation;
    ptrdiff_t size;
} MapArguments;
