// The kernels that change a network's state, and the guard before them.
#pragma once

#include "kernel.h"
#include "arguments/updates.h"

INLINE double inspect_range(const InspectArguments *a, Range range) {
    ivec bad = {0};
    double by_lane[LANES] = {0}, squares = 0;
    for (ptrdiff_t at = range.start; at < range.stop; at += a->stride == 1 ? LANES : 1) {
        vec v = load_part(a->values + at * a->stride, a->stride == 1 ? range.stop - at : 1);
        bad |= ~is_finite(v);
        if (a->measures)
            for (int lane = 0; lane < LANES; lane++)
                by_lane[lane] += (double)v[lane] * v[lane];
    }
    for (int lane = 0; lane < LANES; lane++)
        squares += by_lane[lane];
    return any(bad) ? NAN : squares;
}

KERNEL(inspect, InspectArguments) {
    Range own = share(job, a->slots, 1);
    for (ptrdiff_t slot = own.start; slot < own.stop; slot++)
        a->findings[slot] = inspect_range(a, share_of((int)slot, a->slots, a->size, LANES));
}

KERNEL(guard, GuardArguments) {
    double squares = 0;
    for (int slot = 0; slot < a->slots; slot++)
        squares += a->findings[slot];
    a->health[STOPPED] |= isnan(squares) || a->health[OVERFLOWED];
    a->health[COMPLETED_STEPS] += !a->health[STOPPED];
    if (a->factor)
        *a->factor = (float)fmin(1, a->clip_norm / (sqrt(squares) + 1e-6));
}

// Advances the moments, and returns the direction to step against.
INLINE vec direction(const UpdateArguments *a, vec gradient, vec *first, vec *second) {
    float decay = (float)a->first_decay, second_decay = (float)a->second_decay;
    vec mean = decay * *first + (float)(1 - a->first_decay) * gradient;
    vec mean_square = second_decay * *second + (float)(1 - a->second_decay) * gradient * gradient;
    switch (a->rule) {
    case RULE_SGD: return *first = decay * *first + gradient;
    case RULE_NESTEROV: *first = decay * *first + gradient; return gradient + decay * *first;
    case RULE_ADAMAX:
        *first = mean, *second = at_least(magnitude(gradient) + a->eps, second_decay * *second);
        return mean / *second;
    case RULE_ADAGRAD:
        *second += gradient * gradient;
        return gradient / (square_root(*second) + a->eps);
    case RULE_RMSPROP:
        *second = mean_square;
        return *first = decay * *first + gradient / (square_root(mean_square) + a->eps);
    default:
        *first = mean, *second = mean_square;
        return mean / (square_root(mean_square) * a->rates[2] + a->eps);
    }
}

KERNEL(update, UpdateArguments) {
    if (a->health[STOPPED])
        return;
    float factor = a->factor ? *a->factor : 1, step_size = a->rates[1];
    float shrink = a->rule == RULE_ADAMW ? 1 - a->rates[0] * a->weight_decay : 1;
    float penalty = a->rule == RULE_ADAMW ? 0 : a->weight_decay;
    Range own = share(job, a->size, 4 * LANES);
    for (ptrdiff_t at = own.start; at < own.stop; at += LANES) {
        ptrdiff_t left = own.stop - at;
        prefetch_ahead(a->weights + at), prefetch_ahead(a->gradients + at);
        prefetch_ahead(a->first + at), prefetch_ahead(a->second + at);
        vec weights = load_part(a->weights + at, left),
            gradient = load_part(a->gradients + at, left);
        vec first = load_part(a->first + at, left), second = load_part(a->second + at, left);
        gradient = within(gradient * factor, -a->clip_value, a->clip_value);
        gradient += penalty * weights;
        weights = weights * shrink - step_size * direction(a, gradient, &first, &second);

        ivec bad = ~(is_finite(weights) & is_finite(first) & is_finite(second));
        if (any(bad) && any(bad & (lane_numbers() < (int)least(left, LANES)))) {
            __atomic_store_n(&a->health[OVERFLOWED], 1, __ATOMIC_RELAXED);
            weights = choose(bad, load_part(a->weights + at, left), weights);
            first = choose(bad, load_part(a->first + at, left), first);
            second = choose(bad, load_part(a->second + at, left), second);
        }
        store_part(a->weights + at, weights, left);
        store_part(a->first + at, first, left);
        store_part(a->second + at, second, left);
    }
}

KERNEL(blend, BlendArguments) {
    for (int at = 0; !a->health[STOPPED] && at < a->size; at++) {
        float blended = a->keep * a->running[at] + a->take * a->value[at];
        if (isfinite(blended))
            a->running[at] = blended;
    }
}

KERNEL(tally, TallyArguments) {
    for (ptrdiff_t at = 0; !a->health[STOPPED] && at < 2 * (ptrdiff_t)a->rows; at++)
        a->totals[at % 2] += a->scores[at];
}
