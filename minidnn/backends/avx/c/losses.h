// Softmax and the losses. Rows are short, so these are scalar.
#pragma once

#include "kernel.h"
#include "arguments/losses.h"

INLINE int arg_max(const float *row, int channels) {
    int best = 0;
    for (int c = 1; c < channels; c++)
        best = row[c] > row[best] || (isnan(row[c]) && !isnan(row[best])) ? c : best;
    return best;
}

// Returns the sum of exp(x - peak), and stores the terms if `powers` is set.
INLINE float sum_of_powers(const float *x, float peak, int channels, float *powers) {
    double sum = 0;
    for (int c = 0; c < channels; c++) {
        float power = expf(x[c] - peak);
        sum += power;
        if (powers)
            powers[c] = power;
    }
    return (float)sum;
}

KERNEL(softmax, SoftmaxArguments) {
    Range own = share(job, (ptrdiff_t)job->samples * a->rows, 1);
    for (ptrdiff_t at = own.start * a->channels; at < own.stop * a->channels; at += a->channels) {
        const float *x = a->x + at;
        float *y = a->y + at;
        if (a->dy) {
            double inner = 0;
            for (int c = 0; c < a->channels; c++)
                inner += x[c] * a->dy[at + c];
            for (int c = 0; c < a->channels; c++)
                y[c] = x[c] * (a->dy[at + c] - (float)inner);
        } else {
            float sum = sum_of_powers(x, x[arg_max(x, a->channels)], a->channels, y);
            for (int c = 0; c < a->channels; c++)
                y[c] /= sum;
        }
    }
}

typedef struct {
    const float *y, *target; // Without `target`, it is 1 at `label` and 0 elsewhere.
    float *dy, factor;
    int label;
} LossRow;

typedef struct {
    double loss, metric;
} Score;

INLINE float target_at(const LossRow *row, int c) {
    return row->target ? row->target[c] : (float)(c == row->label);
}

INLINE Score score_classes(const LossArguments *a, const LossRow *row) {
    int best = arg_max(row->y, a->channels);
    Score score = {0, best == (row->target ? arg_max(row->target, a->channels) : row->label)};
    if (a->function == LOSS_CROSS_ENTROPY) {
        for (int c = 0; c < a->channels; c++) {
            float floored = row->y[c] < a->floor ? a->floor : row->y[c];
            score.loss -= target_at(row, c) * logf(floored);
            if (row->dy)
                row->dy[c] = -target_at(row, c) / floored * row->factor;
        }
        return score;
    }
    float peak = row->y[best], sum = sum_of_powers(row->y, peak, a->channels, row->dy);
    float log_sum = logf(sum), keep = 1 - a->setting, spread = a->setting / (float)a->channels;
    double mass = 0;
    for (int c = 0; c < a->channels; c++) {
        float smoothed = target_at(row, c) * keep + spread;
        mass += smoothed;
        score.loss -= smoothed == 0 ? 0 : smoothed * (row->y[c] - peak - log_sum);
    }
    for (int c = 0; row->dy && c < a->channels; c++)
        row->dy[c] =
            (row->dy[c] / sum * (float)mass - (target_at(row, c) * keep + spread)) * row->factor;
    return score;
}

INLINE Score score_values(const LossArguments *a, const LossRow *row) {
    Score score = {0, 0};
    for (int c = 0; c < a->channels; c++) {
        float y = row->y[c], target = target_at(row, c), error = y - target, slope;
        if (a->function == LOSS_SIGMOID_CROSS_ENTROPY) {
            float small = expf(-fabsf(y));
            score.loss += (y < 0 ? 0 : y) - y * target + log1pf(small);
            score.metric += (y > 0) == (target > 0.5f);
            slope = (y < 0 ? small : 1) / (1 + small) - target;
        } else {
            float counted = a->function == LOSS_MAE && fabsf(error) <= a->setting ? 0 : error;
            score.loss += a->function == LOSS_MSE ? error * error : fabsf(counted);
            score.metric += fabsf(error);
            slope = a->function == LOSS_MSE ? 2 * error
                    : counted > 0           ? 1
                    : counted < 0           ? -1
                                            : counted;
        }
        if (row->dy)
            row->dy[c] = slope / (float)a->channels * row->factor;
    }
    return (Score){score.loss / a->channels, score.metric / a->channels};
}

KERNEL(loss, LossArguments) {
    for (ptrdiff_t sample = 0; sample < job->samples; sample++) {
        Score total = {0, 0};
        for (ptrdiff_t index = sample * a->rows; index < (sample + 1) * a->rows; index++) {
            ptrdiff_t at = index * a->channels;
            float weight = a->weights ? a->weights[index] : 1;
            LossRow row = {a->y + at, a->target ? a->target + at : NULL, a->dy ? a->dy + at : NULL,
                           a->dy ? *a->scale * weight : 0, a->labels ? a->labels[index] : 0};
            if (row.label >= 0 && row.label < a->channels) {
                Score score = a->function <= LOSS_CROSS_ENTROPY ? score_classes(a, &row)
                                                                : score_values(a, &row);
                total.loss += weight * score.loss;
                total.metric += score.metric;
            } else if (row.dy) {
                zero(row.dy, a->channels);
            }
        }
        a->scores[2 * sample] = (float)total.loss;
        a->scores[2 * sample + 1] = (float)total.metric;
    }
}
