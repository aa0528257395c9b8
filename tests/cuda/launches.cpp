// The stand-in's modules, launches and graphs. A kernel's parameters and bounds are read from the PTX that is loaded.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "driver.h"

// What a block may have unless more is asked for, and the most that RTX cards give.
constexpr unsigned USUAL_SHARED = 48 << 10, MOST_SHARED = 99 << 10;

struct CUfunc_st {
    std::string name;
    KernelBody body;
    std::vector<size_t> param_sizes;
    unsigned most_threads, static_shared, most_shared = USUAL_SHARED;
};

struct CUmod_st {
    std::map<std::string, CUfunction> functions;
};

// Its parameters are copied when it is made.
struct CUgraphNode_st {
    CUfunction function;
    unsigned grid[3], threads, shared;
    std::vector<std::vector<char>> params;
};

struct CUgraph_st {
    std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
    std::deque<CUgraphNode_st> nodes;
};

namespace {

// The size of what a line of PTX declares, such as `.b8 name[48]` or `.u32 name`.
size_t declared_size(const std::string& line) {
    const size_t bracket = line.find('[');
    if (bracket != line.npos) return atoi(&line[bracket + 1]);
    return line.find("64 ") != line.npos ? 8 : line.find("8 ") != line.npos ? 1 : 4;
}

CUmod_st parse(const char* ptx) {
    CUmod_st module;
    CUfunction function = nullptr;
    for (const char* end; (end = strchr(ptx, '\n')); ptx = end + 1) {
        ptx += strspn(ptx, "\t ");
        if (*ptx != '.') continue;
        const std::string line(ptx, end), entry = ".visible .entry ";
        if (line.starts_with(entry)) {
            const std::string name = line.substr(entry.size(), line.find('(') - entry.size());
            Dl_info self;
            dladdr((void*)cuInit, &self);
            void* body = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), ("kernel_" + name).c_str());
            REQUIRE(body, "the PTX has a kernel that the source has not");
            function = module.functions[name] = Live<CUfunc_st>::make({name, KernelBody(body), {}, 0, 0});
        } else if (function && line.starts_with(".param") && !function->most_threads) {
            function->param_sizes.push_back(declared_size(line));
        } else if (function && line.starts_with(".maxntid")) {
            function->most_threads = atoi(&line[strlen(".maxntid")]);
        } else if (function && line.starts_with(".shared")) {
            function->static_shared += declared_size(line);
        }
    }
    return module;
}

CUgraphNode_st node_of(const CUDA_KERNEL_NODE_PARAMS& call) {
    const CUfunc_st& function = Live<CUfunc_st>::at(call.func);
    REQUIRE(call.gridDimX - 1 < 0x7fffffff && call.gridDimY - 1 < 65535 && call.gridDimZ - 1 < 65535,
            "a grid is empty or too large");
    REQUIRE(call.blockDimX - 1 < function.most_threads && call.blockDimY == 1 && call.blockDimZ == 1,
            "a block is beyond its kernel's bounds");
    REQUIRE(call.sharedMemBytes + function.static_shared <= function.most_shared,
            "a launch has more shared memory than its kernel is allowed");
    REQUIRE(call.kernelParams && !call.extra, "the stand-in takes only kernelParams");
    CUgraphNode_st node = {
        call.func, {call.gridDimX, call.gridDimY, call.gridDimZ}, call.blockDimX, call.sharedMemBytes, {}};
    for (size_t size : function.param_sizes) {
        const char* param = (const char*)call.kernelParams[node.params.size()];
        node.params.emplace_back(param, param + size);
    }
    return node;
}

void log(const std::string& name) {
    if (FILE* file = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : nullptr) {
        fprintf(file, "%s\n", name.c_str());
        fclose(file);
    }
}

void run(const CUgraphNode_st& node) {
    const char* loss_file = getenv("STAND_IN_LOSS_FILE");
    if (loss_file && access(loss_file, F_OK) == 0) return void(loss = CUDA_ERROR_LAUNCH_FAILED);
    const CUfunc_st& function = Live<CUfunc_st>::at(node.function);
    // The first parameter starts with five buffers.
    for (int index = 0; index < 5; index++) {
        if (const CUdeviceptr buffer = ((const CUdeviceptr*)node.params[0].data())[index])
            require_device_memory(buffer, 1);
    }
    char* shared = (char*)memset(map_guarded(node.shared), 0xff, node.shared);
    run_grid(function.body, node.params[0].data(), node.params[1].data(), node.grid, node.threads, shared);
    unmap_guarded(shared, node.shared);
}

CUresult put_off(CUstream stream, const CUgraphNode_st& node) {
    log(node.function->name);
    Live<CUstream_st>::at(stream).work.push_back([node] { run(node); });
    return CUDA_SUCCESS;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    IN_CONTEXT;
    const char* ptx = (const char*)image;
    REQUIRE(strstr(ptx, "\n.version 8.0\n.target sm_80\n"),
            "the PTX is not of the version and target that are promised");
    if (setting("STAND_IN_DRIVER", 12000) < 12000) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    if (setting("STAND_IN_CAPABILITY", 8) < 8) return CUDA_ERROR_INVALID_PTX;
    *module = Live<CUmod_st>::make(parse(ptx));
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    for (const auto& [name, function] : Live<CUmod_st>::at(module).functions) Live<CUfunc_st>::destroy(function);
    return Live<CUmod_st>::destroy(module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    IN_CONTEXT;
    if (!Live<CUmod_st>::at(module).functions.contains(name)) return CUDA_ERROR_NOT_FOUND;
    *function = module->functions[name];
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT;
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "the stand-in has no such attribute");
    if (Live<CUfunc_st>::at(function).static_shared + value > MOST_SHARED) return CUDA_ERROR_INVALID_VALUE;
    function->most_shared = function->static_shared + value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared, CUstream stream, void** params, void** extra) {
    IN_CONTEXT;
    return put_off(
        stream, node_of({function, x, y, z, threads_x, threads_y, threads_z, shared, params, extra, nullptr, nullptr}));
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 0, "a graph's flags must be 0");
    *graph = Live<CUgraph_st>::make();
    return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* needs, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* call) {
    IN_CONTEXT;
    auto& nodes = Live<CUgraph_st>::at(graph).nodes;
    const bool follows = nodes.empty() ? count == 0 : count == 1 && *needs == &nodes.back();
    REQUIRE(follows, "a graph's kernel does not depend on the one before it, so the two may run at once");
    *node = &nodes.emplace_back(node_of(*call));
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(flags == 0, "the stand-in has only plain graphs");
    *executable = Live<CUgraphExec_st>::make({Live<CUgraph_st>::at(graph).nodes});
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT;
    log("graph");
    for (const CUgraphNode_st& node : Live<CUgraphExec_st>::at(executable).nodes) put_off(stream, node);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT;
    return Live<CUgraph_st>::destroy(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    IN_CONTEXT;
    return Live<CUgraphExec_st>::destroy(executable);
}
