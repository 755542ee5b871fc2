// Runs an int8 network on the samples in samples.h, where a product would read its sensor.
#include "board.h"
#include "model.h"

static const int8_t samples[][MODEL_INPUT_INT8_SIZE] = {
#include "samples.h"
};

static _Alignas(16) unsigned char arena[MODEL_ARENA_BYTES];
static const int8_t *input;
static int8_t output[MODEL_OUTPUT_INT8_SIZE];

static void infer(void) { model_run_int8(input, output, arena); }

static void report(const char *label, uint32_t value) {
    print(label);
    print_number((int32_t)value);
    print("\n");
}

int main(void) {
    for (unsigned sample = 0; sample < sizeof samples / sizeof *samples; sample++) {
        input = samples[sample];
        infer();
        print("output");
        for (int i = 0; i < MODEL_OUTPUT_INT8_SIZE; i++) {
            print(" ");
            print_number(output[i]);
        }
        print("\n");
    }
    report("instructions ", count_instructions(infer));
    report("stack ", measure_stack(infer));
    report("arena ", sizeof arena);
    return 0;
}
