// Batch normalisation, and other sums by channel.
#pragma once

#include "kernel.h"
#include "arguments/norm.h"

enum { SUM_BLOCK = 64 }; // Rows summed in float, and in the first-level cache, at a time.

// Chan's formula: adds `count` values with this mean and sum of squared deviations to `seen`.
INLINE void merge_moments(double seen, double *mean, double *squares, double count,
                          double other_mean, double other_squares) {
    double difference = other_mean - *mean, weight = count / (seen + count);
    *mean += difference * weight;
    *squares += other_squares + difference * difference * (seen * weight);
}

// Sums are taken about a block's first value: about zero, they would lose a small variance.
INLINE void block_moments(const MomentsArguments *a, const float *x, ptrdiff_t rows,
                          ptrdiff_t channel, int lanes) {
    vec pivot = load_part(x, lanes), sums[4] = {0}, squares[4] = {0};
    for (ptrdiff_t row = 0; row < rows; row += 4)
        UNROLL for (int r = 0; r < 4; r++) if (row + r < rows) {
            vec deviation = load_part(x + (row + r) * a->channels, lanes) - pivot;
            sums[r] += deviation;
            squares[r] += deviation * deviation;
        }
    vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]), shift = sum / (float)rows;
    vec square = (squares[0] + squares[1]) + (squares[2] + squares[3]) - sum * shift;
    double seen = a->partial[0], *restrict mean = a->partial + 1 + channel;
    double *restrict total = mean + a->channels;
    for (int lane = 0; lane < lanes; lane++)
        merge_moments(seen, mean + lane, total + lane, (double)rows,
                      (double)pivot[lane] + shift[lane], square[lane]);
}

KERNEL(moments, MomentsArguments) {
    if (job->fresh)
        memset(a->partial, 0, (1 + 2 * (size_t)a->channels) * sizeof(double));
    ptrdiff_t count = (ptrdiff_t)job->samples * a->positions;
    for (ptrdiff_t row = 0; row < count; row += SUM_BLOCK) {
        ptrdiff_t rows = least(count - row, SUM_BLOCK), channel = 0;
        const float *x = a->x + row * a->channels;
        for (; channel + LANES <= a->channels; channel += LANES)
            block_moments(a, x + channel, rows, channel, LANES);
        if (channel < a->channels)
            block_moments(a, x + channel, rows, channel, (int)(a->channels - channel));
        a->partial[0] += (double)rows;
    }
}

KERNEL(merge_moments, MergeMomentsArguments) {
    for (ptrdiff_t channel = 0; channel < a->channels; channel++) {
        double seen = 0, mean = 0, squares = 0;
        for (ptrdiff_t copy = 0; copy < a->copies; copy++) {
            const double *partial = a->partials + copy * (1 + 2 * (ptrdiff_t)a->channels);
            merge_moments(seen, &mean, &squares, partial[0], partial[1 + channel],
                          partial[1 + a->channels + channel]);
            seen += partial[0];
        }
        a->mean[channel] = (float)mean;
        a->variance[channel] = squares < 0 ? 0 : (float)(squares / seen);
    }
}

KERNEL(norm_factors, NormFactorsArguments) {
    for (int c = 0; c < a->channels; c++) {
        float inverse = 1 / sqrtf(a->variance[c] + a->eps);
        float gain = a->gain[c] = a->scale ? a->scale[c] * inverse : inverse;
        if (a->dscale) {
            a->offset[c] = -gain * a->dshift[c] * a->inverse_count;
            a->slope[c] = -gain * a->dscale[c] * a->inverse_count * inverse;
        }
    }
}

// A few rows of one or two vectors of channels, whose factors stay in registers.
INLINE void norm_columns(int vectors, int lanes, bool backward, const NormArguments *a,
                         ptrdiff_t at, ptrdiff_t rows, ptrdiff_t channel) {
    vec mean[2], slope[2], offset[2], gain[2];
    UNROLL for (int v = 0; v < vectors; v++) {
        ptrdiff_t c = channel + v * LANES;
        mean[v] = load_part(a->mean + c, lanes), slope[v] = load_part(a->slope + c, lanes);
        offset[v] = load_part(a->offset + c, lanes);
        gain[v] = backward ? load_part(a->gain + c, lanes) : splat(0);
    }
    for (at += channel; rows > 0; rows--, at += a->channels) {
        vec y[2];
        prefetch_ahead(a->x + at);
        prefetch_ahead((backward ? a->dy : a->y) + at);
        UNROLL for (int v = 0; v < vectors; v++) {
            y[v] = (load_part(a->x + at + v * LANES, lanes) - mean[v]) * slope[v] + offset[v];
            if (backward)
                y[v] += load_part(a->dy + at + v * LANES, lanes) * gain[v];
        }
        if (!backward)
            finish(&a->epilogue, vectors, y, at, LANES, lanes);
        UNROLL for (int v = 0; v < vectors; v++) store_part(a->y + at + v * LANES, y[v], lanes);
    }
}

INLINE void normalise(bool backward, const NormArguments *a, const Job *job) {
    enum { ROWS = 8 }; // Few enough that the prefetcher still sees one stream.
    Range own = share(job, (ptrdiff_t)job->samples * a->positions, ROWS);
    for (ptrdiff_t row = own.start; row < own.stop; row += ROWS) {
        ptrdiff_t rows = least(own.stop - row, ROWS), at = row * a->channels, channel = 0;
        for (; channel + 2 * LANES <= a->channels; channel += 2 * LANES)
            norm_columns(2, LANES, backward, a, at, rows, channel);
        for (; channel < a->channels; channel += LANES)
            norm_columns(1, (int)least(a->channels - channel, LANES), backward, a, at, rows,
                         channel);
    }
}

KERNEL(norm, NormArguments) { normalise(false, a, job); }
KERNEL(norm_grad, NormArguments) { normalise(true, a, job); }

INLINE void block_sums(bool with_x, const ChannelSumsArguments *a, ptrdiff_t at, ptrdiff_t rows,
                       ptrdiff_t channel, int lanes) {
    vec mean = with_x ? load_part(a->mean + channel, lanes) : splat(0);
    vec sums[4] = {0}, products[4] = {0};
    for (ptrdiff_t row = 0; row < rows; row += 4)
        UNROLL for (int r = 0; r < 4; r++) if (row + r < rows) {
            ptrdiff_t cell = at + (row + r) * a->channels + channel;
            vec dy = load_part(a->dy + cell, lanes);
            sums[r] += dy;
            if (with_x)
                products[r] += dy * (load_part(a->x + cell, lanes) - mean);
        }
    vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    store_part(a->sums + channel, load_part(a->sums + channel, lanes) + sum, lanes);
    if (with_x) {
        vec product = (products[0] + products[1]) + (products[2] + products[3]);
        product =
            product * load_part(a->gain + channel, lanes) + load_part(a->products + channel, lanes);
        store_part(a->products + channel, product, lanes);
    }
}

INLINE void sum_channels(bool with_x, const ChannelSumsArguments *a, const Job *job) {
    if (job->fresh)
        zero(a->sums, a->channels);
    if (job->fresh && with_x)
        zero(a->products, a->channels);
    ptrdiff_t count = (ptrdiff_t)job->samples * a->positions;
    for (ptrdiff_t row = 0; row < count; row += SUM_BLOCK) {
        ptrdiff_t rows = least(count - row, SUM_BLOCK), at = row * a->channels, channel = 0;
        for (; channel + LANES <= a->channels; channel += LANES)
            block_sums(with_x, a, at, rows, channel, LANES);
        if (channel < a->channels)
            block_sums(with_x, a, at, rows, channel, (int)(a->channels - channel));
    }
}

KERNEL(bias_grad, ChannelSumsArguments) { sum_channels(false, a, job); }
KERNEL(norm_grad_weights, ChannelSumsArguments) { sum_channels(true, a, job); }
