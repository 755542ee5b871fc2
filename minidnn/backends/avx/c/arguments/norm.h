typedef struct {
    const float *x;
    double *partial; // The count, then each channel's mean and sum of squared deviations.
    int positions, channels;
} MomentsArguments;

typedef struct {
    const double *partials;
    float *mean, *variance;
    int copies, channels;
} MergeMomentsArguments;

// gain = scale / sqrt(variance + eps), and from it what the gradient needs.
typedef struct {
    const float *variance, *scale, *dscale, *dshift;
    float *gain, *offset, *slope;
    int channels;
    float eps, inverse_count;
} NormFactorsArguments;

// y = (x - mean) * slope + offset + dy * gain, where `dy` is set only for the gradient.
typedef struct {
    const float *x, *mean, *slope, *offset, *dy, *gain;
    float *y;
    Epilogue epilogue;
    int positions, channels;
} NormArguments;

// sums += dy, and if `x` is set, products += dy * (x - mean) * gain.
typedef struct {
    const float *dy, *x, *mean, *gain;
    float *sums, *products;
    int positions, channels;
} ChannelSumsArguments;
