// Start-up code, a console by semihosting, and two measurements.
#include "board.h"

#define TIMER ((volatile uint32_t *)0x40000000) // Its control, value and reload registers.
#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xe000ed88)

enum { WRITE_TEXT = 4, EXIT = 0x20, APPLICATION_EXIT = 0x20026, STACK_WORDS = 16384 };
static const uint32_t UNTOUCHED = 0xdeadbeef;

extern uint32_t data_start[], data_end[], data_load[], bss_start[], bss_end[], stack_top[];
int main(void);

static void semihost(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void leave(int status) {
    const uint32_t block[2] = {APPLICATION_EXIT, (uint32_t)status};
    semihost(EXIT, block);
}

void print(const char *text) { semihost(WRITE_TEXT, text); }

void print_number(int32_t value) {
    char text[12] = {0}, *start = text + 11;
    uint32_t rest = value < 0 ? -(uint32_t)value : (uint32_t)value;
    do
        *--start = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0)
        *--start = '-';
    print(start);
}

// An instruction takes 128 ns of virtual time, and the timer counts down every 40 ns.
__attribute__((noipa)) static uint32_t timed(void (*function)(void)) {
    const uint32_t start = TIMER[1];
    function();
    return (uint32_t)(((uint64_t)(start - TIMER[1]) * 40 + 64) / 128);
}

__attribute__((naked)) static void only_return(void) { __asm__("bx lr"); }

uint32_t count_instructions(void (*function)(void)) {
    TIMER[1] = ~0u;
    return timed(function) - timed(only_return) + 1;
}

uint32_t measure_stack(void (*function)(void)) {
    volatile uint32_t *top, *word;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (word = top - STACK_WORDS; word < top; word++)
        *word = UNTOUCHED;
    function();
    for (word = top - STACK_WORDS; word < top && *word == UNTOUCHED;)
        word++;
    return (uint32_t)(top - word) * 4;
}

static void fault(void) {
    print("fault\n");
    leave(1);
}

void reset(void) {
    COPROCESSOR_ACCESS |= 15 << 20; // Turns the FPU on.
    __asm__ volatile("dsb\n isb" ::: "memory");
    for (volatile uint32_t *to = data_start, *from = data_load; to < data_end;)
        *to++ = *from++;
    for (volatile uint32_t *to = bss_start; to < bss_end;)
        *to++ = 0;
    TIMER[2] = TIMER[1] = ~0u;
    TIMER[0] = 1;
    leave(main());
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[6])(void);
} vectors = {stack_top, {reset, fault, fault, fault, fault, fault}};
