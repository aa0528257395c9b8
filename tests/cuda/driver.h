// A stand-in for NVIDIA's driver library, which runs the kernels' build for the CPU. Its signatures are checked against
// NVIDIA's own header. It ends the process when a documented rule is broken, even one that a real driver may forgive.
//
// Work is put off until its stream is waited for, and new memory is filled with NaNs. These variables set it up:
//
//     STAND_IN_CARDS         How many cards there are, up to 4. The default is 1.
//     STAND_IN_MEMORY        Each card's bytes. The default is 8 GiB.
//     STAND_IN_FREE_MEMORY   The bytes that can really be allocated, as if another program had taken the rest unseen.
//     STAND_IN_LOSS_FILE     Once this file exists, the next kernel is lost, and the device with it.
//     STAND_IN_DRIVER        The CUDA version of the driver. The default is 12000.
//     STAND_IN_CAPABILITY    The card's major compute capability. The default is 8.
//     STAND_IN_SMS           Its multiprocessors. With the default of 0, Dewar takes it for software.
//     STAND_IN_LOG           Each launch of a kernel or a graph appends its name to this file.

#pragma once

#include <cuda.h>

#include <deque>
#include <functional>
#include <mutex>
#include <set>

#include "block.h"

#define REQUIRE(condition, rule) ((condition) ? void() : broke(rule))

// Starts each call that needs a context. After a loss, every one fails.
#define IN_CONTEXT                     \
    const std::lock_guard guard(lock); \
    require_context();                 \
    if (loss) return loss

#pragma GCC visibility push(hidden)

extern std::mutex lock;
extern CUresult loss;

constexpr int MOST_CARDS = 4;

void require_context();
// That of the calling thread's context.
int current_card();
size_t setting(const char* name, size_t usual);

// The handles of one kind that have not been destroyed.
template <typename T>
struct Live {
    static inline std::set<T*> all;

    static T* make(T value = {}) { return *all.insert(new T(std::move(value))).first; }

    static T& at(T* handle) {
        REQUIRE(all.contains(handle), "a handle was never made, or has been destroyed");
        return *handle;
    }

    static CUresult destroy(T* handle) {
        delete &at(handle);
        all.erase(handle);
        return CUDA_SUCCESS;
    }
};

// Memory with an inaccessible page after it.
char* map_guarded(size_t size);
void unmap_guarded(char* start, size_t size);
void require_device_memory(CUdeviceptr start, size_t size);
bool has_memory();

#pragma GCC visibility pop

struct CUstream_st {
    std::deque<std::function<void()>> work;
};
