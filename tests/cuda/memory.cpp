// The stand-in's memory and copies. A copy's ranges are checked when it is asked for, and again when it runs.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "driver.h"

namespace {

constexpr size_t PAGE = 4096;
using Allocations = std::map<CUdeviceptr, size_t>;
// No card can reach another's memory.
Allocations on_device[MOST_CARDS], pinned;
size_t used[MOST_CARDS];

size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
size_t total_memory() { return setting("STAND_IN_MEMORY", 8ul << 30); }

void require_within(const Allocations& all, CUdeviceptr start, size_t size, const char* rule) {
    auto found = all.upper_bound(start);
    REQUIRE(found != all.begin() && (--found, start + size <= found->first + found->second), rule);
}

// A copy to or from pageable memory may or may not wait, so nothing could rely on it.
void require_pinned(const void* start, size_t size) {
    require_within(pinned, CUdeviceptr(start), size, "a range is not within one live allocation of pinned memory");
}

CUdeviceptr allocate(Allocations& all, size_t size) {
    return all.emplace(CUdeviceptr(memset(map_guarded(size), 0xff, size)), size).first->first;
}

size_t release(Allocations& all, CUdeviceptr start) {
    REQUIRE(all.contains(start), "memory was freed that is not allocated");
    const size_t size = all.extract(start).mapped();
    unmap_guarded((char*)start, size);
    return size;
}

CUresult put_off(CUstream stream, std::function<void()> check, std::function<void()> work) {
    check();
    Live<CUstream_st>::at(stream).work.push_back([=] { check(), work(); });
    return CUDA_SUCCESS;
}

}  // namespace

char* map_guarded(size_t size) {
    const size_t pages = rounded(size, PAGE);
    char* start = (char*)mmap(nullptr, pages + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(start != MAP_FAILED && mprotect(start + pages, PAGE, PROT_NONE) == 0, "the machine is out of memory");
    return start + pages - rounded(size, 16);
}

void unmap_guarded(char* start, size_t size) {
    munmap(start + rounded(size, 16) - rounded(size, PAGE), rounded(size, PAGE) + PAGE);
}

void require_device_memory(CUdeviceptr start, size_t size) {
    require_within(on_device[current_card()], start, size, "a range is not within one live allocation of the device's memory");
}

bool has_memory() {
    return std::any_of(used, used + MOST_CARDS, [](size_t bytes) { return bytes > 0; }) || !pinned.empty();
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    IN_CONTEXT;
    *total = total_memory(), *free = *total - used[current_card()];
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
    IN_CONTEXT;
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    size_t& taken = used[current_card()];
    if (taken + size > setting("STAND_IN_FREE_MEMORY", total_memory())) return CUDA_ERROR_OUT_OF_MEMORY;
    *start = allocate(on_device[current_card()], size), taken += size;
    return CUDA_SUCCESS;
}

// It does not wait for work that uses the memory, since the documents do not promise that it would.
CUresult cuMemFree(CUdeviceptr start) {
    IN_CONTEXT;
    used[current_card()] -= release(on_device[current_card()], start);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void** start, size_t size) {
    IN_CONTEXT;
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    *start = (void*)allocate(pinned, size);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
    IN_CONTEXT;
    release(pinned, CUdeviceptr(start));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    IN_CONTEXT;
    const auto check = [=] { require_device_memory(to, size), require_pinned(from, size); };
    return put_off(stream, check, [=] { memcpy((void*)to, from, size); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    const auto check = [=] { require_pinned(to, size), require_device_memory(from, size); };
    return put_off(stream, check, [=] { memcpy(to, (void*)from, size); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(to + size <= from || from + size <= to, "the ranges of a copy overlap");
    const auto check = [=] { require_device_memory(to, size), require_device_memory(from, size); };
    return put_off(stream, check, [=] { memcpy((void*)to, (void*)from, size); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
    IN_CONTEXT;
    return put_off(stream, [=] { require_device_memory(to, size); }, [=] { memset((void*)to, byte, size); });
}
