// Gathering a batch from a data set, and converting it.
#pragma once

#include "cpu.h"
#include "kernel.h"
#include "arguments/rows.h"

INLINE void from_bytes(float *restrict y, const uint8_t *restrict x, ptrdiff_t size) {
    for (ptrdiff_t at = 0; at < size; at++)
        y[at] = x[at];
}

INLINE void from_doubles(float *restrict y, const double *restrict x, ptrdiff_t size) {
    uint64_t mode = float_mode();
    set_float_mode(default_float_mode()); // To keep denormals, as NumPy does.
    for (ptrdiff_t at = 0; at < size; at++)
        y[at] = (float)x[at];
    set_float_mode(mode);
}

KERNEL(take_rows, TakeRowsArguments) {
    for (ptrdiff_t sample = 0; sample < job->samples; sample++) {
        ptrdiff_t in_batch = job->first_sample + sample;
        ptrdiff_t start = (a->rows ? a->rows[1 + in_batch] : in_batch) * a->size;
        float *y = a->y + sample * a->size;
        switch (a->rows ? a->rows[0] : 0) {
        case sizeof(uint8_t): from_bytes(y, (const uint8_t *)a->source + start, a->size); break;
        case sizeof(double): from_doubles(y, (const double *)a->source + start, a->size); break;
        default: copy(y, (const float *)a->source + start, a->size);
        }
    }
}
