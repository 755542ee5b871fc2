// What the firmware needs of QEMU's mps2-an386, a board with a Cortex-M4F.
#pragma once

#include <stdint.h>

void print(const char *text);
void print_number(int32_t value);
// Exact under `-icount shift=7`, up to 1.3 billion.
uint32_t count_instructions(void (*function)(void));
// The bytes of stack that the function writes to, up to 64 kB.
uint32_t measure_stack(void (*function)(void));
