// The kernels that change a network's state, and the guard before them.

#include "common.cuh"

enum Health { STOPPED, OVERFLOWED, COMPLETED_STEPS };
enum Rule { SGD, NESTEROV, ADAM, ADAMW, ADAMAX, ADAGRAD, RMSPROP };

// Squares of finite floats cannot overflow a double, so one sum gives the norm and shows any fault.
__global__ void guard_squares(int count, const float *gradients, double *partial) {
    double sum = 0;
    for (int i = thread_index(); i < count; i += gridDim.x * BLOCK)
        sum += double(gradients[i]) * gradients[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        partial[blockIdx.x] = sum;
}

__global__ void guard_scores(int rows, const float *scores, int *health) {
    if (thread_index() < rows && !isfinite(scores[2 * thread_index()]))
        health[STOPPED] = 1;
}

// One block, with a thread for each partial sum.
__global__ void guard_decide(int parts, float clip_norm, const double *partial, int *health,
                             float *factor) {
    const double squares = block_sum(thread_index() < parts ? partial[thread_index()] : 0.0);
    if (threadIdx.x != 0)
        return;
    if (health[OVERFLOWED] || !isfinite(squares))
        health[STOPPED] = 1;
    if (!health[STOPPED])
        health[COMPLETED_STEPS] += 1;
    if (factor)
        factor[0] = float(fmin(1.0, clip_norm / (sqrt(squares) + 1e-6)));
}

// A gain is 1 - its decay, which float32 would compute badly from a decay such as 0.999.
__global__ void update(int count, int rule, float decay, float gain, float second_decay,
                       float second_gain, float eps, float weight_decay, float clip_value,
                       const float *gradients, const float *factor, const float *rates,
                       float *weights, float *firsts, float *seconds, int *health) {
    const int i = thread_index();
    if (i >= count || health[STOPPED])
        return;
    const float rate = rates[0], step_size = rates[1], correction = rates[2];
    float weight = weights[i], first = firsts[i], second = seconds[i];
    float gradient =
        clamp(factor ? gradients[i] * factor[0] : gradients[i], -clip_value, clip_value);
    if (rule == ADAMW)
        weight *= 1 - rate * weight_decay;
    else
        gradient += weight_decay * weight;

    float direction;
    if (rule == SGD || rule == NESTEROV) {
        first = decay * first + gradient;
        direction = rule == NESTEROV ? gradient + decay * first : first;
    } else if (rule == ADAM || rule == ADAMW) {
        first = decay * first + gain * gradient;
        second = second_decay * second + second_gain * gradient * gradient;
        direction = first / (sqrtf(second) * correction + eps);
    } else if (rule == ADAMAX) {
        first = decay * first + gain * gradient;
        second = at_least(fabsf(gradient) + eps, second_decay * second);
        direction = first / second;
    } else if (rule == ADAGRAD) {
        second += gradient * gradient;
        direction = gradient / (sqrtf(second) + eps);
    } else {
        second = second_decay * second + second_gain * gradient * gradient;
        direction = first = decay * first + gradient / (sqrtf(second) + eps);
    }
    weight -= step_size * direction;

    if (isfinite(weight) && isfinite(first) && isfinite(second)) {
        weights[i] = weight;
        firsts[i] = first;
        seconds[i] = second;
    } else {
        health[OVERFLOWED] = 1;
    }
}

__global__ void blend(int count, float keep, float take, const float *values, const int *health,
                      float *running) {
    const int i = thread_index();
    if (i >= count || health[STOPPED])
        return;
    if (const float blended = keep * running[i] + take * values[i]; isfinite(blended))
        running[i] = blended;
}

// A block for each of the two columns.
__global__ void tally(int rows, const float *scores, const int *health, double *totals) {
    double sum = 0;
    for (int row = threadIdx.x; row < rows; row += BLOCK)
        sum += scores[2 * row + blockIdx.x];
    sum = block_sum(sum);
    if (threadIdx.x == 0 && !health[STOPPED])
        totals[blockIdx.x] += sum;
}
