// The functions of ops.Map, and their slopes.

enum Function {
    IDENTITY,
    RELU,
    SIGMOID,
    TANH,
    AFFINE,
    CLIP,
    LEAKY_RELU,
    ELU,
    GELU,
    SILU,
    HARD_SIGMOID,
    HARD_SWISH,
    SOFTPLUS,
    SOFTSIGN,
    ASINH,
    POWER,
    EXP,
    LOG,
    SQRT,
    ABS,
    ERF
};

__device__ inline float normal_cdf(float x) { return erfcf(x * -0.70710678f) / 2; }
__device__ inline float normal_density(float x) { return expf(-x * x / 2) * 0.39894228f; }
__device__ inline float hard_sigmoid(float x) { return clamp(x + 3, 0, 6) / 6; }

__device__ inline float activate(int function, float x, float a, float b) {
    switch (function) {
    case RELU: return at_least(x, 0);
    case SIGMOID: return sigmoid(x);
    case TANH: return tanhf(x);
    case AFFINE: return x * a + b;
    case CLIP: return clamp(x, a, b);
    case LEAKY_RELU: return x > 0 ? x : x * a;
    case ELU: return b * (x > 0 ? x : a * expm1f(x));
    case GELU: return x * normal_cdf(x);
    case SILU: return x * sigmoid(x);
    case HARD_SIGMOID: return hard_sigmoid(x);
    case HARD_SWISH: return x * hard_sigmoid(x);
    case SOFTPLUS: return softplus(x);
    case SOFTSIGN: return x / (1 + fabsf(x));
    case ASINH: return asinhf(x);
    case POWER: return powf(x, a);
    case EXP: return expf(x);
    case LOG: return logf(x);
    case SQRT: return sqrtf(x);
    case ABS: return fabsf(x);
    case ERF: return erff(x);
    default: return x;
    }
}

// `saved` is the output of those in ops.GRADIENT_FROM_OUTPUT, and the input of the others.
// A closed gate passes nothing, where 0 * inf would be NaN.
__device__ inline float pass_back(int function, float saved, float dy, float a, float b) {
    switch (function) {
    case RELU: return saved <= 0 ? 0 : dy;
    case SIGMOID: return dy * (saved * (1 - saved));
    case TANH: return dy * (1 - saved * saved);
    case AFFINE: return dy * a;
    case CLIP: return saved <= a || saved >= b ? 0 : dy;
    case LEAKY_RELU: return saved > 0 ? dy : dy * a;
    case ELU: return dy * (b * (saved > 0 ? 1 : a * expf(saved)));
    case GELU: return dy * (normal_cdf(saved) + saved * normal_density(saved));
    case SILU: return dy * (sigmoid(saved) * (1 + saved * sigmoid(-saved)));
    case HARD_SIGMOID: return dy * (fabsf(saved) < 3 ? 1.0f / 6 : 0);
    case HARD_SWISH: return dy * (saved <= -3 ? 0 : saved >= 3 ? 1 : saved / 3 + 0.5f);
    case SOFTPLUS: return dy * sigmoid(saved);
    case SOFTSIGN: return dy / (1 + fabsf(saved)) / (1 + fabsf(saved));
    case ASINH: return dy / hypotf(saved, 1);
    case POWER: return dy * (a == 0 ? 0 : a * powf(saved, a - 1));
    case EXP: return dy * saved;
    case LOG: return dy / saved;
    case SQRT: return dy * (0.5f / saved);
    case ABS: return dy * sign(saved);
    case ERF: return dy * (expf(-saved * saved) * 1.12837917f);
    default: return dy;
    }
}
