// The stand-in's device, its primary context and its streams.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>

#include "driver.h"

using Clock = std::chrono::steady_clock;

struct CUctx_st {
    int holders;
};

struct CUevent_st {
    std::shared_ptr<std::optional<Clock::time_point>> time;
};

std::mutex lock;
CUresult loss;

static bool is_initialized;
static CUctx_st primary[MOST_CARDS];
static thread_local CUcontext current;

size_t setting(const char* name, size_t usual) { return getenv(name) ? strtoull(getenv(name), nullptr, 10) : usual; }

void require_context() { REQUIRE(current && current->holders > 0, "the thread has no live context"); }

int current_card() { return current - primary; }

static int cards() { return std::min<int>(setting("STAND_IN_CARDS", 1), MOST_CARDS); }

static void require_device(CUdevice device) {
    REQUIRE(is_initialized && device >= 0 && device < cards(), "cuInit has not given this device");
}

CUresult cuInit(unsigned flags) {
    const std::lock_guard guard(lock);
    REQUIRE(flags == 0, "cuInit's flags must be 0");
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    is_initialized = !visible || *visible == '0';
    return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
    *version = setting("STAND_IN_DRIVER", 12000);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    require_device(0);
    *count = cards();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    require_device(*device = ordinal);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice device) {
    require_device(device);
    snprintf(name, len, "Stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    require_device(device);
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = setting("STAND_IN_CAPABILITY", 8); break;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = setting("STAND_IN_SMS", 0); break;
        case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = 0; break;
        default: broke("the stand-in has no such attribute");
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    const std::lock_guard guard(lock);
    require_device(device);
    (*context = &primary[device])->holders++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    const std::lock_guard guard(lock);
    require_device(device);
    REQUIRE(primary[device].holders-- > 0, "the primary context was released more often than it was retained");
    const bool is_clean = !has_memory() && Live<CUstream_st>::all.empty();
    const bool is_held = std::any_of(primary, primary + MOST_CARDS, [](CUctx_st it) { return it.holders > 0; });
    REQUIRE(is_held || loss || is_clean, "the context was reset with memory or streams in it");
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    const std::lock_guard guard(lock);
    current = context;
    if (context) require_context();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, "a stream has unknown flags");
    *stream = Live<CUstream_st>::make();
    return CUDA_SUCCESS;
}

static CUresult finish(CUstream stream) {
    for (auto& work = Live<CUstream_st>::at(stream).work; !work.empty() && !loss; work.pop_front()) work.front()();
    return loss;
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    return finish(stream);
}

CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    finish(stream);
    return Live<CUstream_st>::destroy(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_EVENT_DEFAULT, "the stand-in has only plain events");
    *event = Live<CUevent_st>::make();
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    const auto time = Live<CUevent_st>::at(event).time = std::make_shared<std::optional<Clock::time_point>>();
    Live<CUstream_st>::at(stream).work.push_back([time] { *time = Clock::now(); });
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT;
    if (!Live<CUevent_st>::at(start).time || !Live<CUevent_st>::at(end).time) return CUDA_ERROR_INVALID_HANDLE;
    if (!*start->time || !*end->time) return CUDA_ERROR_NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(**end->time - **start->time).count();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    return Live<CUevent_st>::destroy(event);
}
