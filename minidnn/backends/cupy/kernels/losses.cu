// Softmax and the losses. A warp takes one row, and its lanes share out the channels.

#include "common.cuh"

enum Loss { SOFTMAX_CROSS_ENTROPY, CROSS_ENTROPY, SIGMOID_CROSS_ENTROPY, MSE, MAE };

template <class Term> __device__ float row_sum(int channels, Term term) {
    float sum = 0;
    for (int c = lane(); c < channels; c += WARP)
        sum += term(c);
    return warp_sum(sum);
}

// The first largest value, where NaN is the largest of all.
struct Peak {
    float value;
    int channel;

    __device__ bool beats(Peak other) const {
        if (value == other.value || (isnan(value) && isnan(other.value)))
            return channel < other.channel;
        return value > other.value || isnan(value);
    }
};

__device__ inline Peak row_peak(int channels, const float *row) {
    Peak best{-infinity(), channels};
    for (int c = lane(); c < channels; c += WARP)
        if (const Peak own{row[c], c}; own.beats(best))
            best = own;
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        const Peak other{exchange(best.value, distance), exchange(best.channel, distance)};
        if (other.beats(best))
            best = other;
    }
    return best;
}

__global__ void softmax(int rows, int channels, const float *x, float *y) {
    if (warp_index() >= rows)
        return;
    x += warp_index() * channels;
    y += warp_index() * channels;
    const float peak = row_peak(channels, x).value;
    const float total = row_sum(channels, [&](int c) { return expf(x[c] - peak); });
    for (int c = lane(); c < channels; c += WARP)
        y[c] = expf(x[c] - peak) / total;
}

__global__ void softmax_grad(int rows, int channels, const float *y, const float *dy, float *dx) {
    if (warp_index() >= rows)
        return;
    const int first = warp_index() * channels;
    const float shared = row_sum(channels, [&](int c) { return dy[first + c] * y[first + c]; });
    for (int i = first + lane(); i < first + channels; i += WARP)
        dx[i] = y[i] * (dy[i] - shared);
}

// What one channel adds to its row's loss and metric, and the slope of the loss there.
struct Term {
    float loss, metric, slope;
};

// The losses that are a mean over the channels.
__device__ inline Term pointwise_term(int function, float y, float target, float epsilon) {
    if (function == SIGMOID_CROSS_ENTROPY) {
        const float loss = fmaxf(y, 0) - y * target + log1pf(expf(-fabsf(y)));
        return {loss, (y > 0) == (target > 0.5f) ? 1.0f : 0.0f, sigmoid(y) - target};
    }
    const float error = y - target;
    if (function == MSE)
        return {error * error, fabsf(error), 2 * error};
    const float counted = fabsf(error) <= epsilon ? 0 : error;
    return {fabsf(counted), fabsf(error), sign(counted)};
}

// Either `targets` or `labels` is given. `scores` gets (weight * loss, metric) for each row.
__global__ void loss(int rows, int channels, int function, float setting, float least_probability,
                     const float *y, const float *targets, const int *labels, const float *weights,
                     const float *scale, float *scores, float *dy) {
    const int row = warp_index();
    if (row >= rows)
        return;
    const int first = row * channels;
    y += first;
    const int label = labels ? labels[row] : row_peak(channels, targets + first).channel;
    const bool counts = label >= 0 && label < channels;
    const float weight = weights ? weights[row] : 1;
    const auto target = [&](int c) { return labels ? float(c == label) : targets[first + c]; };
    const auto smoothed = [&](int c) { return target(c) * (1 - setting) + setting / channels; };

    const bool classifies = function == SOFTMAX_CROSS_ENTROPY || function == CROSS_ENTROPY;
    const Peak peak = classifies ? row_peak(channels, y) : Peak{};
    float log_total = 0, mass = 0;
    if (function == SOFTMAX_CROSS_ENTROPY) {
        log_total = logf(row_sum(channels, [&](int c) { return expf(y[c] - peak.value); }));
        mass = row_sum(channels, smoothed);
    }

    const float shares = classifies ? 1 : channels;
    float row_loss = 0, row_metric = 0;
    for (int c = lane(); c < channels; c += WARP) {
        const float hit = c == label && c == peak.channel;
        Term term;
        if (function == SOFTMAX_CROSS_ENTROPY) {
            const float wanted = smoothed(c), log_found = y[c] - peak.value - log_total;
            term = {wanted == 0 ? 0 : -wanted * log_found, hit, expf(log_found) * mass - wanted};
        } else if (function == CROSS_ENTROPY) {
            const float found = at_least(y[c], least_probability);
            term = {-target(c) * logf(found), hit, -target(c) / found};
        } else {
            term = pointwise_term(function, y[c], target(c), setting);
        }
        row_loss += term.loss;
        row_metric += term.metric;
        if (dy)
            dy[first + c] = counts ? term.slope / shares * (scale[0] * weight) : 0;
    }
    row_loss = warp_sum(row_loss) / shares;
    row_metric = warp_sum(row_metric) / shares;
    if (lane() == 0) {
        scores[2 * row] = counts ? weight * row_loss : 0;
        scores[2 * row + 1] = counts ? row_metric : 0;
    }
}
