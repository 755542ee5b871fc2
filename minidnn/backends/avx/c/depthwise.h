// The usual depthwise convolution: 3x3, stride 1, "same". The filter stays in registers and slides
// along a row, so each input is loaded three times instead of nine, and nothing is padded.
#pragma once

#include "conv_grad.h"
#include "arguments/depthwise.h"

enum { LINE_BLOCK = 4 }; // Rows that stay in cache while every vector of channels visits them.

// The input rows above, at and below an output row, for one vector of channels.
INLINE void find_lines(const DepthwiseArguments *a, ptrdiff_t line, int h, ptrdiff_t channel,
                       const float *lines[3]) {
    ptrdiff_t length = (ptrdiff_t)a->width * a->channels;
    lines[1] = a->x + line * length + channel;
    lines[0] = h > 0 ? lines[1] - length : a->zeros;
    lines[2] = h < a->height - 1 ? lines[1] + length : a->zeros;
}

INLINE void put_pixel(const DepthwiseArguments *a, vec value, ptrdiff_t at, int lanes) {
    finish(&a->epilogue, 1, &value, at, 0, lanes);
    store_part(a->y + at, value, lanes);
}

INLINE void filter_lines(int lanes, const DepthwiseArguments *a, Range block, ptrdiff_t channel) {
    ptrdiff_t pixel = a->channels, length = a->width * pixel, panel = channel / PANEL * PANEL;
    ptrdiff_t tap = panel_vectors(pixel - panel) * LANES;
    vec w[9], bias = a->bias ? load_part(a->bias + channel, lanes) : splat(0);
    UNROLL for (int i = 0; i < 9; i++) w[i] = load(a->packed + 8 * panel + channel + i * tap);
    int h = (int)(block.start % a->height);
    for (ptrdiff_t line = block.start; line < block.stop;
         line++, h = h + 1 < a->height ? h + 1 : 0) {
        const float *lines[3];
        find_lines(a, line, h, channel, lines);
        // Each column of inputs completes one output, continues the next and starts a third.
        ptrdiff_t out = line * length + channel;
        vec open = bias, started = bias;
        UNROLL for (int i = 0; i < 3; i++) {
            vec x = load_part(lines[i], lanes);
            open += x * w[3 * i + 1], started += x * w[3 * i];
        }
        for (ptrdiff_t at = pixel; at < length; at += pixel) {
            vec done = open;
            open = started, started = bias;
            UNROLL for (int i = 0; i < 3; i++) {
                vec x = load_part(lines[i] + at, lanes);
                done += x * w[3 * i + 2], open += x * w[3 * i + 1], started += x * w[3 * i];
            }
            put_pixel(a, done, out + at - pixel, lanes);
        }
        put_pixel(a, open, out + length - pixel, lanes);
    }
}

INLINE void sum_lines(int lanes, const DepthwiseArguments *a, Range block, ptrdiff_t channel,
                      bool fresh) {
    ptrdiff_t pixel = a->channels, length = a->width * pixel;
    vec sums[9] = {0};
    int h = (int)(block.start % a->height);
    for (ptrdiff_t line = block.start; line < block.stop;
         line++, h = h + 1 < a->height ? h + 1 : 0) {
        const float *lines[3], *dy = a->dy + line * length + channel;
        find_lines(a, line, h, channel, lines);
        vec left = splat(0), middle = load_part(dy, lanes);
        for (ptrdiff_t at = 0; at < length; at += pixel) {
            vec right = at + pixel < length ? load_part(dy + at + pixel, lanes) : splat(0);
            UNROLL for (int i = 0; i < 3; i++) {
                vec x = load_part(lines[i] + at, lanes);
                sums[3 * i] += x * right, sums[3 * i + 1] += x * middle,
                    sums[3 * i + 2] += x * left;
            }
            left = middle, middle = right;
        }
    }
    UNROLL for (int i = 0; i < 9; i++)
        accumulate(a->y + i * pixel + channel, sums[i], lanes, fresh);
}

INLINE void slide(bool gradient, const DepthwiseArguments *a, const Job *job) {
    Range own = share(job, (ptrdiff_t)job->samples * a->height, LINE_BLOCK);
    for (Range block = {own.start, own.start}; block.stop < own.stop; block.start = block.stop) {
        block.stop += even_block(own.stop - block.start, gradient ? 2 * LINE_BLOCK : LINE_BLOCK);
        bool fresh = job->fresh && block.start == 0;
        for (ptrdiff_t channel = 0; channel < a->channels; channel += LANES) {
            int lanes = (int)least(a->channels - channel, LANES);
            if (gradient)
                lanes == LANES ? sum_lines(LANES, a, block, channel, fresh)
                               : sum_lines(lanes, a, block, channel, fresh);
            else
                lanes == LANES ? filter_lines(LANES, a, block, channel)
                               : filter_lines(lanes, a, block, channel);
        }
    }
}

KERNEL(depthwise3x3, DepthwiseArguments) { slide(false, a, job); }
KERNEL(depthwise3x3_grad, DepthwiseArguments) { slide(true, a, job); }
