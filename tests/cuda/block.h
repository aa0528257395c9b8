// Runs a kernel's blocks on a CPU, one at a time, with a fiber for each thread.

#pragma once

#pragma GCC visibility push(hidden)

enum class Wait { Warp, Shuffle, Mma, Block, Done };

struct Running {
    unsigned thread, threads, block[3];
    void* dynamic_shared;
};

extern Running running;

// What a lane shows to the rest of its warp.
struct Offer {
    unsigned words[6];
};

void wait_at(Wait wait);
// Returns the offers of all 32 lanes.
const Offer* exchange(Wait wait, const Offer& offer);

using KernelBody = void (*)(const void* launch, const void* params);
void run_grid(KernelBody body, const void* launch, const void* params, const unsigned (&grid)[3], unsigned threads,
              void* dynamic_shared);

[[noreturn]] void broke(const char* rule);

#pragma GCC visibility pop
