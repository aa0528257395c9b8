// Each warp runs as far as it can before the next starts, and every other grid runs its blocks, warps and lanes
// backwards. So a missing barrier usually changes a result.

#include "block.h"

#include <cstdio>
#include <cstdlib>

#ifndef __x86_64__
#error "The fibers are written for x86-64."
#endif

// Saves the registers that a call must keep, and goes on with another stack.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);
asm(R"(
.text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

Running running;

void broke(const char* rule) {
    fprintf(stderr, "the CUDA stand-in: %s\n", rule);
    abort();
}

namespace {

constexpr unsigned MOST_THREADS = 1024, WARP = 32, SAVED_REGISTERS = 6;

struct Fiber {
    void* stack_pointer;
    Wait wait;
    // Exchanges take turns at two sets of offers, since a lane may make its next before others have read its last.
    unsigned exchanges;
};

Fiber fibers[MOST_THREADS];
// An odd size spreads their tops over the cache's sets.
alignas(64) void* stacks[MOST_THREADS][4096 + 8 * 17];
Offer offers[2][WARP];
void* scheduler;
unsigned reversal;

struct {
    KernelBody body;
    const void *launch, *params;
} kernel;

void start() {
    kernel.body(kernel.launch, kernel.params);
    wait_at(Wait::Done);
}

// Runs a warp to its next block barrier, and returns whether any of its threads is left.
bool run_warp(unsigned first) {
    Fiber* lanes = fibers + first;
    for (unsigned lane = 0; lane < WARP; lane++) lanes[lane].exchanges = 0;
    for (;;) {
        running.thread = first + (reversal & (WARP - 1));
        switch_stack(&scheduler, fibers[running.thread].stack_pointer);
        const Wait wait = lanes[0].wait;
        for (unsigned lane = 1; lane < WARP; lane++) {
            if (lanes[lane].wait != wait) broke("the lanes of a warp wait at different places, or some have exited");
        }
        if (wait >= Wait::Block) return wait == Wait::Block;
    }
}

void run_block() {
    for (unsigned thread = 0; thread < running.threads; thread++) {
        // As after a call, the stack is eight bytes off its alignment when `start` begins.
        void** top = stacks[thread] + sizeof stacks[0] / sizeof(void*) - 2;
        *top = (void*)start;
        fibers[thread].stack_pointer = top - SAVED_REGISTERS;
    }
    const unsigned warps = running.threads / WARP;
    for (unsigned left = warps; left > 0;) {
        left = 0;
        for (unsigned warp = 0; warp < warps; warp++) left += run_warp(WARP * (reversal ? warps - 1 - warp : warp));
        if (left > 0 && left < warps) broke("some of a block's warps wait at a barrier that others never reach");
    }
}

}  // namespace

// A lane hands over to the next, and the last to the scheduler.
void wait_at(Wait wait) {
    Fiber& own = fibers[running.thread];
    own.wait = wait;
    if ((running.thread ^ reversal) % WARP == WARP - 1) return switch_stack(&own.stack_pointer, scheduler);
    running.thread += reversal ? -1 : 1;
    switch_stack(&own.stack_pointer, fibers[running.thread].stack_pointer);
}

const Offer* exchange(Wait wait, const Offer& offer) {
    Offer* lanes = offers[fibers[running.thread].exchanges++ % 2];
    lanes[running.thread % WARP] = offer;
    wait_at(wait);
    return lanes;
}

void run_grid(KernelBody body, const void* launch, const void* params, const unsigned (&grid)[3], unsigned threads,
              void* dynamic_shared) {
    if (threads % WARP != 0) broke("a block is not whole warps");
    kernel = {body, launch, params};
    running.threads = threads, running.dynamic_shared = dynamic_shared;
    reversal = ~reversal;
    const unsigned long blocks = 1ul * grid[0] * grid[1] * grid[2];
    for (unsigned long turn = 0; turn < blocks; turn++) {
        const unsigned long index = reversal ? blocks - 1 - turn : turn;
        running.block[0] = index % grid[0];
        running.block[1] = index / grid[0] % grid[1];
        running.block[2] = index / grid[0] / grid[1];
        run_block();
    }
}
