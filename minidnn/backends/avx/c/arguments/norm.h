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

// Writes the table of NormArguments: with `dscale` for the gradient, and otherwise for the norm.
typedef struct {
    const float *mean, *variance, *scale, *shift, *dscale, *dshift;
    float *factors;
    int channels, row;
    float eps, inverse_count;
} NormFactorsArguments;

// The norm is y = (x - mean) * slope + offset, and its gradient that plus dy * gain.
//
// `factors` has a row for each of those four, and `sums` one for dy and one for dy * (x - mean).
// A row goes on past the last channel with the first ones again, so that x can be walked in whole
// vectors whatever the number of channels.
typedef struct {
    const float *x, *dy, *factors;
    float *y, *sums;
    Epilogue epilogue;
    int from_output;       // Whether the activation's gradient wants its output.
    ptrdiff_t size, first; // x is `first` floats into a sample.
    ptrdiff_t period;      // After this many floats, a strip of vectors meets the same channels.
    int channels, row;
} NormArguments;

typedef struct {
    const float *partials, *variance;
    float *dscale, *dshift;
    int copies, channels, row;
    float eps;
} MergeNormSumsArguments;

typedef struct {
    const float *dy;
    float *sums;
    int positions, channels;
} ChannelSumsArguments;
