// Reading between the cells: by weighted lists, or through each sample's own matrix.
#pragma once

#include "kernel.h"
#include "arguments/resampling.h"

// One output. Where `taps` is a constant, its weights and offsets stay in registers.
INLINE void resample_output(int taps, const ResampleArguments *a, int first, const float *x,
                            float *restrict y) {
    ptrdiff_t at = 0, inner = a->inner;
    const float *weights = a->weights + first;
    const int *cells = a->cells + first;
    for (; at + LANES <= inner; at += LANES) {
        vec sum = splat(0);
        _Pragma("GCC unroll 4") for (int k = 0; k < taps; k++) sum +=
            weights[k] * load(x + cells[k] * inner + at);
        store(y + at, sum);
    }
    if (at < inner) {
        vec sum = splat(0);
        for (int k = 0; k < taps; k++)
            sum += weights[k] * load_few(x + cells[k] * inner + at, (int)(inner - at));
        store_few(y + at, sum, (int)(inner - at));
    }
}

KERNEL(resample, ResampleArguments) {
    Range own = share(job, (ptrdiff_t)job->samples * a->outer * a->outputs, 1);
    const float *x = a->x + own.start / a->outputs * a->length * a->inner;
    for (ptrdiff_t row = own.start, output = row % a->outputs; row < own.stop; row++) {
        int first = a->starts[output], taps = a->starts[output + 1] - first;
        float *y = a->y + row * a->inner;
        if (taps == 2) // Bilinear,
            resample_output(2, a, first, x, y);
        else if (taps == 4) // and the gradient of doubling.
            resample_output(4, a, first, x, y);
        else
            resample_output(taps, a, first, x, y);
        if (++output == a->outputs)
            output = 0, x += (ptrdiff_t)a->length * a->inner;
    }
}

// A warp works on a copy of the sample in a frame, one cell wide before each axis and two after it.
// Positions are held within that, so no cell needs a test. Vectors find the cells and weights of a
// run of pixels, and then each pixel's channels are blended together: that beats gathers.
enum { FRAME = 3, WARP_RUN = 64 };

typedef struct {
    int corner[WARP_RUN]; // The offset of the first of four cells in the framed sample.
    float down[WARP_RUN], right[WARP_RUN]; // How far towards the others the position lies.
} WarpRun;

INLINE ptrdiff_t framed_line(const WarpArguments *a) {
    return (ptrdiff_t)(a->width + FRAME) * a->channels;
}

INLINE void locate_run(WarpRun *run, const WarpArguments *a, const float *matrix, int row,
                       int column, int pixels) {
    float lengths[2] = {(float)a->height, (float)a->width};
    float i = (float)row - (lengths[0] - 1) / 2;
    for (int at = 0; at < pixels; at += LANES) {
        vec j = __builtin_convertvector(lane_numbers() + column + at, vec) - (lengths[1] - 1) / 2;
        ivec cells[2];
        UNROLL for (int axis = 0; axis < 2; axis++) {
            const float *m = matrix + 3 * axis;
            vec position = m[1] * j + (m[0] * i + m[2] + (lengths[axis] + 1) / 2 + a->offset);
            position = at_most(where(position > 0, position), splat(lengths[axis] + 1));
            cells[axis] = __builtin_convertvector(position, ivec);
            // Past 2^24 cells, the float that limits a position is itself rounded.
            ivec last = splat_int((axis ? a->width : a->height) + 1);
            cells[axis] = (ivec)choose(cells[axis] > last, (vec)last, (vec)cells[axis]);
            store((axis ? run->right : run->down) + at,
                  position - __builtin_convertvector(cells[axis], vec));
        }
        store_indices(run->corner + at, (cells[0] * (a->width + FRAME) + cells[1]) * a->channels,
                      LANES);
    }
}

// Every byte of the frame gets `outside`. So do the spare elements after it, which wide loads
// touch.
OUTLINED void frame_sample(const WarpArguments *a, const float *x) {
    ptrdiff_t line = framed_line(a), length = (ptrdiff_t)a->width * a->channels;
    float *row = a->framed + line + a->channels, *done = a->framed;
    for (int i = 0; i < a->height; i++, done = row + length, row += line) {
        memset(done, a->outside, (size_t)(row - done) * sizeof(float));
        copy(row, x + i * length, length);
    }
    memset(done, a->outside, (size_t)(2 * line + 2 * a->channels + LANES) * sizeof(float));
}

#define BLEND(from, to, share) ((from) + (share) * ((to) - (from)))

// With up to four channels, a cell and its right neighbour come in one load of eight. Stores are of
// eight too, and the next overwrites the excess, so this stops before y runs out of `room`.
// Returns how many pixels it has done.
INLINE ptrdiff_t blend_narrow(const WarpArguments *a, const WarpRun *run, int pixels, float *y,
                              ptrdiff_t room) {
    ptrdiff_t at = 0;
#ifdef EIGHTS
    int channels = a->channels;
    const float *lower = a->framed + framed_line(a);
    ivec lanes = lane_numbers(), second = lanes >= channels;
    ivec lefts = lanes + (second & (8 - channels)), rights = lefts + channels;
    for (; channels <= 4 && at + LANES <= pixels && (at + LANES) * channels + 8 <= room;
         at += LANES) {
        vec downs = load(run->down + at), acrosses = load(run->right + at);
        UNROLL for (int i = 0; i < LANES; i += EIGHTS) {
            vec down = EIGHTS > 1 ? permute(downs, i + lanes / 8) : splat(run->down[at + i]);
            vec across = EIGHTS > 1 ? permute(acrosses, i - second) : splat(run->right[at + i]);
            vec upper = load_eights(a->framed, run->corner + at + i);
            vec pairs = BLEND(upper, load_eights(lower, run->corner + at + i), down);
            vec left = EIGHTS > 1 ? permute(pairs, lefts) : pairs;
            vec right = permute(pairs, EIGHTS > 1 ? rights : lanes + channels);
            store_eight(y + (at + i) * channels, BLEND(left, right, across));
        }
    }
#else
    (void)a, (void)run, (void)pixels, (void)y, (void)room;
#endif
    return at;
}

// Whole vectors are loaded and stored here too, however few the channels.
INLINE void blend_run(const WarpArguments *a, const WarpRun *run, int pixels, float *y,
                      ptrdiff_t room) {
    ptrdiff_t channels = a->channels, line = framed_line(a);
    for (ptrdiff_t at = blend_narrow(a, run, pixels, y, room); at < pixels; at++)
        for (ptrdiff_t c = 0; c < channels; c += LANES) {
            const float *left = a->framed + run->corner[at] + c, *right = left + channels;
            vec from = BLEND(load(left), load(left + line), run->down[at]);
            vec to = BLEND(load(right), load(right + line), run->down[at]);
            ptrdiff_t element = at * channels + c;
            store_part(y + element, BLEND(from, to, run->right[at]), room - element);
        }
}

INLINE void pick_run(const WarpArguments *a, const WarpRun *run, int pixels, float *y) {
    for (ptrdiff_t c = 0; c < a->channels; c++)
        for (ptrdiff_t at = 0; at < pixels; at++)
            copy(y + at * a->channels + c, a->framed + run->corner[at] + c, 1);
}

INLINE void spread_run(const WarpArguments *a, const WarpRun *run, int pixels, const float *x) {
    for (ptrdiff_t at = 0; at < pixels; at++, x += a->channels)
        for (int cell = 0; cell < 4; cell++) {
            int lower = cell / 2, right = cell % 2;
            float weight = (lower ? run->down[at] : 1 - run->down[at]) *
                           (right ? run->right[at] : 1 - run->right[at]);
            float *sum = a->framed + run->corner[at] + lower * framed_line(a) + right * a->channels;
            for (ptrdiff_t c = 0; c < a->channels; c++)
                sum[c] += weight * x[c];
        }
}

KERNEL(warp, WarpArguments) {
    ptrdiff_t length = (ptrdiff_t)a->width * a->channels, size = a->height * length;
    ptrdiff_t line = framed_line(a);
    for (ptrdiff_t sample = 0; sample < job->samples; sample++) {
        const float *x = (const float *)a->x + sample * size;
        float *y = (float *)a->y + sample * size;
        if (a->mode == WARP_TRANSPOSED)
            zero(a->framed, (a->height + FRAME) * line);
        else
            frame_sample(a, x);
        for (int row = 0; row < a->height; row++)
            for (int column = 0; column < a->width; column += WARP_RUN) {
                WarpRun run;
                int pixels = (int)least(a->width - column, WARP_RUN);
                ptrdiff_t at = row * length + (ptrdiff_t)column * a->channels;
                locate_run(&run, a, a->matrix + 6 * sample, row, column, pixels);
                if (a->mode == WARP_BILINEAR)
                    blend_run(a, &run, pixels, y + at, size - at);
                else if (a->mode == WARP_NEAREST)
                    pick_run(a, &run, pixels, y + at);
                else
                    spread_run(a, &run, pixels, x + at);
            }
        for (int row = 0; a->mode == WARP_TRANSPOSED && row < a->height; row++)
            copy(y + row * length, a->framed + (row + 1) * line + a->channels, length);
    }
}
