// What the page calls: it fills pixels(), and reads the probabilities that classify() gives.
#include <math.h>

#include "model.h"

#define EXPORT(name) __attribute__((export_name(#name))) name

enum { PIXELS = MODEL_IMAGE_HEIGHT * MODEL_IMAGE_WIDTH, CHANNELS = MODEL_IMAGE_CHANNELS };

static _Alignas(16) unsigned char arena[MODEL_ARENA_BYTES];
static unsigned char picture[MODEL_INPUT_SIZE]; // Channels first.
static float input[MODEL_INPUT_SIZE], output[MODEL_CLASS_COUNT];

unsigned char *EXPORT(pixels)(void) { return picture; }

static void softmax(float *scores) {
    float top = scores[0], total = 0;
    for (int i = 0; i < MODEL_OUTPUT_SIZE; i++)
        top = fmaxf(top, scores[i]);
    for (int i = 0; i < MODEL_OUTPUT_SIZE; i++)
        total += scores[i] = expf(scores[i] - top);
    for (int i = 0; i < MODEL_OUTPUT_SIZE; i++)
        scores[i] /= total;
}

_Static_assert(MODEL_OUTPUT_SIZE <= MODEL_CLASS_COUNT, "the model must score whole pictures");

const float *EXPORT(classify)(void) {
    for (int i = 0; i < MODEL_INPUT_SIZE; i++) {
        const int at = MODEL_IMAGE_CHANNELS_FIRST ? i : i % PIXELS * CHANNELS + i / PIXELS;
        input[at] =
            MODEL_IMAGE_BLACK + picture[i] * ((MODEL_IMAGE_WHITE - MODEL_IMAGE_BLACK) / 255);
    }
    model_run(input, output, arena);
    if (MODEL_NEEDS_SOFTMAX)
        softmax(output);
    for (int i = 0; MODEL_NEEDS_SIGMOID && i < MODEL_OUTPUT_SIZE; i++)
        output[i] = 1 / (1 + expf(-output[i]));
    if (MODEL_OUTPUT_SIZE < MODEL_CLASS_COUNT) { // One score, for the second of two classes.
        output[1] = output[0];
        output[0] = 1 - output[1];
    }
    return output;
}
