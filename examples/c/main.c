// Names the class of each binary PGM or PPM file, which must have the model's size.
//
//   minidnn export model.mdnn model.c
//   cc -O3 -march=native -I. examples/c/main.c model.c -lm -o classify
//   ./classify picture.pgm
#include <ctype.h>
#include <stdio.h>

#include "model.h"

enum { PIXELS = MODEL_IMAGE_HEIGHT * MODEL_IMAGE_WIDTH, CHANNELS = MODEL_IMAGE_CHANNELS };

static const char *const class_names[] = MODEL_CLASS_NAMES;
static _Alignas(16) unsigned char arena[MODEL_ARENA_BYTES];
static float input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];

// The next number in a file's header, or -1.
static long next_number(FILE *file) {
    int c, in_comment = 0;
    while ((c = getc(file)) != EOF && (in_comment || isspace(c) || c == '#'))
        in_comment = c == '#' || (in_comment && c != '\n');
    long number = isdigit(c) ? 0 : -1;
    for (; isdigit(c) && number < 1000000; c = getc(file))
        number = 10 * number + (c - '0');
    return number;
}

// Fills `input`, and tells whether the file was as expected.
static int read_picture(FILE *file) {
    if (getc(file) != 'P' || getc(file) != (CHANNELS == 1 ? '5' : '6') ||
        next_number(file) != MODEL_IMAGE_WIDTH || next_number(file) != MODEL_IMAGE_HEIGHT ||
        next_number(file) != 255)
        return 0;
    for (int i = 0; i < MODEL_INPUT_SIZE; i++) {
        const int at = MODEL_IMAGE_CHANNELS_FIRST ? i % CHANNELS * PIXELS + i / CHANNELS : i;
        input[at] =
            MODEL_IMAGE_BLACK + getc(file) * ((MODEL_IMAGE_WHITE - MODEL_IMAGE_BLACK) / 255);
    }
    return !feof(file) && !ferror(file);
}

static int best_class(void) {
    if (MODEL_OUTPUT_SIZE < MODEL_CLASS_COUNT) // One score, for the second of two classes.
        return output[0] > (MODEL_NEEDS_SIGMOID ? 0 : 0.5f);
    int best = 0;
    for (int i = 1; i < MODEL_OUTPUT_SIZE; i++)
        best = output[i] > output[best] ? i : best;
    return best;
}

int main(int count, char **arguments) {
    if (count < 2) {
        fprintf(stderr, "usage: %s PICTURE...\n", arguments[0]);
        return 2;
    }
    for (int i = 1; i < count; i++) {
        FILE *file = fopen(arguments[i], "rb");
        if (!file) {
            perror(arguments[i]);
            return 1;
        }
        const int is_read = read_picture(file);
        fclose(file);
        if (!is_read) {
            fprintf(stderr, "%s: expected a whole 8-bit binary %s file, %d wide and %d high\n",
                    arguments[i], CHANNELS == 1 ? "PGM" : "PPM", MODEL_IMAGE_WIDTH,
                    MODEL_IMAGE_HEIGHT);
            return 1;
        }
        model_run(input, output, arena);
        printf("%s: %s\n", arguments[i], class_names[best_class()]);
    }
    return 0;
}
