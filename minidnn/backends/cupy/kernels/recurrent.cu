// Recurrent cells. A block takes one sample through all the steps, and a thread some of its units.
// `carry` is (samples, units): an LSTM's c, or the gradient that goes around the hidden weights.

#include "common.cuh"

enum Cell { TANH, RELU, GRU, LSTM };

struct Sequence {
    int cell, steps, units, gates, kept, reverse;

    // Where this block's `step`th step lies, in rows of the batched arrays.
    __device__ int row(int step) const {
        return blockIdx.x * steps + (reverse ? steps - 1 - step : step);
    }
};

__global__ void recurrent(Sequence s, const float *x, const float *weights, const float *bias,
                          float *carry, float *y, float *saved) {
    const int units = s.units, width = s.gates * units;
    for (int step = 0; step < s.steps; step++) {
        const float *before = step ? y + s.row(step - 1) * units : nullptr;
        for (int unit = threadIdx.x; unit < units; unit += blockDim.x) {
            const auto input = [&](int gate) {
                return x[s.row(step) * width + gate * units + unit];
            };
            const auto hidden = [&](int gate) {
                float sum = 0;
                for (int k = 0; k < units; k++)
                    sum += (step ? before[k] : 0) * weights[k * width + gate * units + unit];
                return sum + bias[gate * units + unit];
            };
            const auto total = [&](int gate) { return input(gate) + hidden(gate); };
            const auto keep = [&](int place, float value) {
                if (saved)
                    saved[(s.row(step) * s.kept + place) * units + unit] = value;
                return value;
            };
            float h;
            if (s.cell == GRU) {
                const float r = keep(0, sigmoid(total(0))), z = keep(1, sigmoid(total(1)));
                const float n = keep(2, tanhf(input(2) + r * keep(3, hidden(2))));
                h = n + z * ((step ? before[unit] : 0) - n);
            } else if (s.cell == LSTM) {
                const float i = keep(0, sigmoid(total(0))), f = keep(1, sigmoid(total(1)));
                const float g = keep(2, tanhf(total(2))), o = keep(3, sigmoid(total(3)));
                float &c = carry[blockIdx.x * units + unit];
                c = keep(4, f * (step ? c : 0) + i * g);
                h = o * tanhf(c);
            } else
                h = s.cell == TANH ? tanhf(total(0)) : at_least(total(0), 0);
            y[s.row(step) * units + unit] = h;
        }
        __syncthreads();
    }
}

// Unless the cell is a GRU, `dhidden` is `dx`.
__global__ void recurrent_grad(Sequence s, const float *weights, const float *y, const float *saved,
                               const float *dy, float *carry, float *dx, float *dhidden) {
    const int units = s.units, width = s.gates * units;
    for (int step = s.steps - 1; step >= 0; step--) {
        const bool is_last = step == s.steps - 1;
        for (int unit = threadIdx.x; unit < units; unit += blockDim.x) {
            const auto kept = [&](int at, int place) {
                return saved[(s.row(at) * s.kept + place) * units + unit];
            };
            const auto gate = [&](int place) { return s.row(step) * width + place * units + unit; };
            float dh = 0, &carried = carry[blockIdx.x * units + unit];
            for (int k = 0; k < width && !is_last; k++)
                dh += dhidden[s.row(step + 1) * width + k] * weights[unit * width + k];
            dh += dy[s.row(step) * units + unit];
            if (s.cell == GRU) {
                const float r = kept(step, 0), z = kept(step, 1), n = kept(step, 2);
                const float h = step ? y[s.row(step - 1) * units + unit] : 0;
                dh += is_last ? 0 : carried;
                carried = dh * z;
                const float dn = dh * (1 - z) * (1 - n * n);
                dx[gate(0)] = dhidden[gate(0)] = dn * kept(step, 3) * r * (1 - r);
                dx[gate(1)] = dhidden[gate(1)] = dh * (h - n) * z * (1 - z);
                dx[gate(2)] = dn;
                dhidden[gate(2)] = dn * r;
            } else if (s.cell == LSTM) {
                const float i = kept(step, 0), f = kept(step, 1), g = kept(step, 2);
                const float o = kept(step, 3), squashed = tanhf(kept(step, 4));
                const float dc = (is_last ? 0 : carried) + dh * o * (1 - squashed * squashed);
                carried = dc * f;
                dx[gate(0)] = dc * g * i * (1 - i);
                dx[gate(1)] = dc * (step ? kept(step - 1, 4) : 0) * f * (1 - f);
                dx[gate(2)] = dc * i * (1 - g * g);
                dx[gate(3)] = dh * squashed * o * (1 - o);
            } else {
                const float h = y[s.row(step) * units + unit];
                dx[gate(0)] = s.cell == TANH ? dh * (1 - h * h) : h <= 0 ? 0 : dh;
            }
        }
        __syncthreads();
    }
}
