// Kernels that draw counter-based random numbers: the same ones as the numpy backend's random.py.
#pragma once

#include "kernel.h"
#include "arguments/random.h"

typedef uint32_t uvec __attribute__((vector_size(LANES * sizeof(uint32_t))));

static const uint32_t GOLDEN = 0x9E3779B9;

// MurmurHash3's finaliser, in place, for a scalar or a vector.
#define MIX(bits)                                                                                  \
    (bits = (bits ^ bits >> 16) * 0x85EBCA6B, bits = (bits ^ bits >> 13) * 0xC2B2AE35,             \
     bits ^= bits >> 16)

INLINE uint32_t mix(uint32_t bits) { return MIX(bits); }
INLINE uint32_t key_of(const uint32_t *random, uint32_t stream, uint32_t sample) {
    return mix(mix(random[0] + stream * GOLDEN) + sample);
}
INLINE uint32_t draw(uint32_t key, uint32_t index) { return mix(key ^ index * GOLDEN); }

KERNEL(dropout, DropoutArguments) {
    for (ptrdiff_t sample = 0; sample < job->samples; sample++) {
        uint32_t number = a->random[1] + (uint32_t)(job->first_sample + sample);
        uint32_t key = key_of(a->random, a->stream, number);
        uvec counters = (uvec)lane_numbers() * GOLDEN;
        for (ptrdiff_t at = 0; at < a->size; at += LANES, counters += LANES * GOLDEN) {
            uvec bits = counters ^ key;
            MIX(bits);
            vec x = load_part(a->x + sample * a->size + at, a->size - at);
            vec y = where(bits >= a->threshold, x * a->scale);
            store_part(a->y + sample * a->size + at, y, a->size - at);
        }
    }
}

INLINE ptrdiff_t draw_shift(const JitterArguments *a, uint32_t key, int axis) {
    ptrdiff_t reach = a->reach[axis];
    ptrdiff_t shift =
        (ptrdiff_t)(draw(key, 1 + (uint32_t)axis) % (uint32_t)(2 * reach + 1)) - reach;
    return a->inverse ? -shift : shift;
}

KERNEL(jitter, JitterArguments) {
    ptrdiff_t channels = a->channels, width = a->width, row = width * channels;
    zero(a->y, (ptrdiff_t)job->samples * a->height * row);
    for (ptrdiff_t sample = 0; sample < job->samples; sample++) {
        uint32_t number = a->random[1] + (uint32_t)(job->first_sample + sample);
        uint32_t key = key_of(a->random, a->stream, number);
        ptrdiff_t down = draw_shift(a, key, 0), right = draw_shift(a, key, 1);
        ptrdiff_t first = -least(-right, 0), stop = least(width + right, width);
        bool flips = a->flip && draw(key, 0) >> 31;
        for (ptrdiff_t h = -least(-down, 0); h < least(a->height + down, a->height); h++) {
            const float *x = a->x + (sample * a->height + h - down) * row;
            float *y = a->y + (sample * a->height + h) * row;
            for (ptrdiff_t c = 0; c < channels; c++)
                for (ptrdiff_t w = first; w < stop; w++)
                    y[w * channels + c] =
                        x[(flips ? width - 1 - (w - right) : w - right) * channels + c];
        }
    }
}

// Appends one axis to the packed tables, as tables.fractional() and pack() would. Returns the end.
INLINE int fractional_axis(int *tables, int *header, int at, int length, int outputs, int kernel,
                           float u) {
    float step = (float)(length - kernel) / (float)(kernel ? outputs - (outputs > 1) : outputs);
    int whole = length / outputs;
    float room = fminf((float)(whole + 2) / step - 1,
                       (float)(length + 1 - whole) / step - (float)(outputs - 1));
    // Volatile, because a fused multiply-add with this product would move some windows.
    volatile float phase = kernel ? u : u * room;
    int origin = (int)(phase * step), *out_starts = tables + at;
    header[0] = length, header[1] = outputs, header[2] = at;
    at += outputs + 1;
    for (int output = 0; output < outputs; output++) {
        int edge = (int)(((float)output + phase) * step) - origin;
        int stop = kernel ? edge + kernel : (int)(((float)(output + 1) + phase) * step) - origin;
        int cell = (int)least(edge, length - 1);
        out_starts[output] = at;
        do
            tables[at++] = cell++;
        while (cell < stop && cell < length);
    }
    out_starts[outputs] = header[3] = at;

    // Windows only move forward, so the readers of a cell are a range that moves forward too.
    int *in_starts = tables + at;
    at += length + 1;
    for (int cell = 0, first = 0; cell < length; cell++) {
        in_starts[cell] = at;
        while (first < outputs && tables[out_starts[first + 1] - 1] < cell)
            first++;
        for (int output = first; output < outputs && tables[out_starts[output]] <= cell; output++)
            tables[at++] = output;
    }
    in_starts[length] = header[4] = at;
    for (int output = 0; output < outputs; output++)
        tables[at++] = out_starts[output + 1] - out_starts[output];
    return at;
}

KERNEL(fractional_tables, FractionalArguments) {
    float u = ((float)(draw(key_of(a->random, a->stream, 0), 0) >> 9) + 0.5f) * 0x1p-23f;
    for (int axis = 0, at = 15; axis < 3; axis++)
        at = fractional_axis(a->tables, a->tables + 5 * axis, at, a->lengths[axis],
                             a->outputs[axis], a->kernel[axis], u);
}
