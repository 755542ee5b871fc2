// Runs a block's threads one at a time, each on a stack of its own, until it has to wait.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <ucontext.h>

namespace host {

constexpr int MOST_THREADS = 1024, LANES = 32;
// Stacks that are a power of two apart would all fall into the same lines of the cache.
constexpr size_t STACK_BYTES = (64 << 10) + 320;

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)
// Switching only the stack is far faster than swapcontext, which makes a system call.
struct Context {
    void *stack_pointer;
};

extern "C" void switch_context(Context *from, Context *to);
asm(R"(
    .pushsection .text
switch_context:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    pop %rax
    jmp *%rax
    .popsection
)");

inline void prepare(Context &context, char *stack, void (*entry)()) {
    void **top = reinterpret_cast<void **>(stack + STACK_BYTES);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void *>(entry);
    context.stack_pointer = top - 8;
}
#else
using Context = ucontext_t;

inline void switch_context(Context *from, Context *to) { swapcontext(from, to); }

inline void prepare(Context &context, char *stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, entry, 0);
}
#endif

enum Order { FORWARD, REVERSE, RANDOM };
enum Fault { NONE, DIVERGENT_BARRIER, DIVERGENT_SHUFFLE };
enum Status { READY, AT_SHUFFLE, AT_BARRIER, FINISHED };

struct Fiber {
    Context context;
    Status status;
    int line; // Of the barrier that it waits at.
    uint64_t offered, received;
    int partner;
};

inline Fiber fibers[MOST_THREADS];
inline Context scheduler;
inline int current;
inline void (*body)();
inline uint64_t random_state = 1;

inline void wait(Status status) {
    fibers[current].status = status;
    switch_context(&fibers[current].context, &scheduler);
}

inline void fiber_main() {
    for (;;) {
        body();
        wait(FINISHED);
    }
}

inline void arrange(int *items, int count, Order order) {
    for (int i = 0; i < count; i++) {
        items[i] = order == REVERSE ? count - 1 - i : i;
        if (order == RANDOM) {
            random_state = random_state * 6364136223846793005u + 1442695040888963407u;
            std::swap(items[i], items[(random_state >> 32) * (i + 1) >> 32]);
        }
    }
}

// A warp runs as far as it can before the next starts, which is what exposes a missing barrier.
template <class Enter> Fault run_warp(int first, int count, Order order, Enter enter) {
    Fiber *lanes = fibers + first;
    int turns[LANES];
    for (arrange(turns, count, order);;) {
        int shuffling = 0;
        for (int turn = 0; turn < count; turn++) {
            current = first + turns[turn];
            enter(current);
            switch_context(&scheduler, &fibers[current].context);
            shuffling += fibers[current].status == AT_SHUFFLE;
        }
        if (shuffling == 0)
            return NONE;
        if (shuffling != LANES)
            return DIVERGENT_SHUFFLE;
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane].received = lanes[lanes[lane].partner].offered;
    }
}

template <class Enter> Fault run_block(int threads, Order order, Enter enter) {
    static char *const stacks = static_cast<char *>(aligned_alloc(64, MOST_THREADS * STACK_BYTES));
    for (int i = 0; i < threads; i++)
        if (fibers[i].status !=
            FINISHED) // It is new, or a fault left it in the middle of a kernel.
            prepare(fibers[i].context, stacks + i * STACK_BYTES, fiber_main);

    const int warps = (threads - 1) / LANES + 1;
    for (int turns[MOST_THREADS / LANES];;) {
        arrange(turns, warps, order);
        for (int turn = 0; turn < warps; turn++) {
            const int first = turns[turn] * LANES;
            if (Fault fault = run_warp(first, std::min(LANES, threads - first), order, enter))
                return fault;
        }
        const bool finished = fibers[0].status == FINISHED;
        for (int i = 1; i < threads; i++)
            if (fibers[i].status != fibers[0].status ||
                (!finished && fibers[i].line != fibers[0].line))
                return DIVERGENT_BARRIER;
        if (finished)
            return NONE;
    }
}

} // namespace host
