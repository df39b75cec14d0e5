/* The driver, with two GPUs of sm_80. cuda.h gives each function the name of its current version. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doubles.h"
#include "support/process.h"
#include "support/sha256.h"
#include "support/text.h"

enum { GPUS = 2, DEEPEST_CONTEXT = 8, LARGEST_ARGUMENTS = 256 };

typedef struct {
    void (*work)(const void *arguments, bool in_graph);
    _Alignas(16) char arguments[LARGEST_ARGUMENTS];
} node;

struct CUgraph_st {
    WS_ARRAY(node) nodes;
    CUcontext context;
};

struct CUgraphExec_st {
    struct CUgraph_st graph;
};

struct CUctx_st {
    bool retained;
};

struct CUstream_st {
    CUcontext context;
};

struct CUfunc_st {
    void (*code)(const void *table);
    CUmodule module;
    CUfunction next;
};

/* An unloaded module stays in this list, so that a later launch of it can be caught. */
struct CUmod_st {
    void *library;
    CUcontext context;
    CUfunction functions;
    CUmodule next;
};

typedef struct {
    CUfunction function;
    const void *table;
    doubles_dim grid;
    unsigned threads;
} kernel_launch;

static bool initialized;
static struct CUctx_st contexts[GPUS];
static struct CUstream_st streams[GPUS];
static CUmodule modules;
static _Thread_local CUcontext stack[DEEPEST_CONTEXT];
static _Thread_local int depth;
static _Thread_local CUstream capturing;
static _Thread_local CUgraph captured;

#define DRIVER_MAY_FAIL MAY_FAIL(CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN)

static void finish_uploads(int64_t last);

static CUcontext current(void)
{
    REQUIRE(initialized && depth);
    return stack[depth - 1];
}

void doubles_require_context(void)
{
    (void)current();
}

bool doubles_is_capturing(void)
{
    return capturing != NULL;
}

static void require_users_stream(CUstream stream)
{
    REQUIRE(current() && !capturing && (intptr_t)stream == doubles_stream);
}

void doubles_enqueue(void *stream, void (*work)(const void *arguments, bool in_graph), const void *arguments,
                     size_t bytes)
{
    node made = {.work = work};
    REQUIRE(bytes <= sizeof made.arguments);
    memcpy(made.arguments, arguments, bytes);
    if (capturing) {
        REQUIRE(stream == capturing && WS_PUSH(captured->nodes, made));
        return;
    }
    require_users_stream(stream);
    doubles_direct_launches++;
    work(made.arguments, false);
}

/* Devices and contexts. */

CUresult cuInit(unsigned Flags)
{
    DRIVER_MAY_FAIL;
    REQUIRE(!Flags);
    initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
    *pStr = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    DRIVER_MAY_FAIL;
    REQUIRE(initialized);
    *device = ordinal;
    return ordinal < GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    DRIVER_MAY_FAIL;
    REQUIRE(dev < GPUS);
    *pi = attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 8 : 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    DRIVER_MAY_FAIL;
    (*pctx = &contexts[dev])->retained = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
    DRIVER_MAY_FAIL;
    REQUIRE(ctx->retained && depth < DEEPEST_CONTEXT);
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
    REQUIRE(!capturing);
    *pctx = current();
    depth--;
    DRIVER_MAY_FAIL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    DRIVER_MAY_FAIL;
    REQUIRE(current() && !capturing);
    doubles_synchronizations++;
    return CUDA_SUCCESS;
}

/* Streams and graphs. */

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    DRIVER_MAY_FAIL;
    REQUIRE(Flags == CU_STREAM_NON_BLOCKING); /* or its capture would forbid all use of the legacy stream */
    (*phStream = &streams[current() - contexts])->context = current();
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    finish_uploads(doubles_uploads);
    doubles_synchronizations++;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    DRIVER_MAY_FAIL;
    REQUIRE(hStream == &streams[current() - contexts] && !capturing);
    REQUIRE(mode != CU_STREAM_CAPTURE_MODE_GLOBAL); /* which would forbid other threads to allocate */
    if (doubles_no_capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    REQUIRE((captured = calloc(1, sizeof *captured)));
    captured->context = current();
    capturing = hStream;
    return CUDA_SUCCESS;
}

static void free_graph(CUgraph graph)
{
    free(graph->nodes.items);
    free(graph);
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    REQUIRE(capturing && hStream == capturing);
    capturing = NULL;
    *phGraph = NULL;
    if (doubles_calls + 1 == doubles_failing_call) free_graph(captured);
    DRIVER_MAY_FAIL;
    *phGraph = captured;
    doubles_graphs++;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags)
{
    DRIVER_MAY_FAIL;
    REQUIRE(!flags && hGraph->context == current() && (*phGraphExec = calloc(1, sizeof **phGraphExec)));
    (*phGraphExec)->graph.context = current();
    for (size_t i = 0; i < hGraph->nodes.count; i++)
        REQUIRE(WS_PUSH((*phGraphExec)->graph.nodes, hGraph->nodes.items[i]));
    doubles_graphs++;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    CUgraph graph = &hGraphExec->graph;
    REQUIRE(graph->context == current());
    doubles_graph_launches++;
    for (size_t i = 0; i < graph->nodes.count; i++)
        graph->nodes.items[i].work(graph->nodes.items[i].arguments, true);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    REQUIRE(hGraph->context == current());
    free_graph(hGraph);
    doubles_graphs--;
    DRIVER_MAY_FAIL;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    return cuGraphDestroy(&hGraphExec->graph);
}

/* Pinned memory and events. A GPU may read an upload's source until the host has waited for it, so each is
 * kept in `unfinished` till then, and its source must not change. */

typedef struct {
    const char *source;
    char *copy;
    size_t bytes;
    CUcontext context;
    int64_t number;
} upload;

struct CUevent_st {
    CUcontext context;
    int64_t follows; /* the number of an upload */
};

typedef struct {
    const char *start;
    size_t bytes;
} pinned_block;

static WS_ARRAY(upload) unfinished;
static WS_ARRAY(pinned_block) pinned;

static void finish_uploads(int64_t last)
{
    size_t kept = 0;
    WS_EACH (one, unfinished) {
        const bool source_is_unchanged = !memcmp(one->source, one->copy, one->bytes);
        REQUIRE(source_is_unchanged);
        if (one->context == current() && one->number <= last)
            free(one->copy);
        else
            unfinished.items[kept++] = *one;
    }
    unfinished.count = kept;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    DRIVER_MAY_FAIL;
    REQUIRE(current() && !capturing && !Flags && (*pp = malloc(bytesize)));
    REQUIRE(WS_PUSH(pinned, (pinned_block){*pp, bytesize}));
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p)
{
    WS_EACH (one, unfinished)
        REQUIRE(one->context != current());
    WS_EACH (block, pinned)
        if (block->start == p) block->bytes = 0;
    free(p);
    DRIVER_MAY_FAIL;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    DRIVER_MAY_FAIL;
    REQUIRE(Flags == CU_EVENT_DISABLE_TIMING && (*phEvent = calloc(1, sizeof **phEvent)));
    (*phEvent)->context = current();
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    REQUIRE(hEvent->context == current());
    hEvent->follows = doubles_uploads;
    return CUDA_SUCCESS;
}

/* It counts as a wait only if it leaves the GPU with nothing to do. */
CUresult cuEventSynchronize(CUevent hEvent)
{
    DRIVER_MAY_FAIL;
    REQUIRE(!capturing && hEvent->context == current());
    doubles_synchronizations += hEvent->follows && hEvent->follows == doubles_uploads;
    finish_uploads(hEvent->follows);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    bool is_pinned = false;
    WS_EACH (block, pinned)
        is_pinned |= (const char *)srcHost >= block->start &&
                     (const char *)srcHost + ByteCount <= block->start + block->bytes;
    const upload made = {srcHost, malloc(ByteCount), ByteCount, current(), ++doubles_uploads};
    REQUIRE(is_pinned && made.copy && WS_PUSH(unfinished, made));
    memcpy(made.copy, srcHost, ByteCount);
    memcpy(doubles_reach((void *)dstDevice, ByteCount), srcHost, ByteCount);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    memcpy(dstHost, doubles_reach((void *)srcDevice, ByteCount), ByteCount);
    return CUDA_SUCCESS;
}

/* Modules. */

/* Builds the source for the host, unless an earlier test has. */
static void *open_kernels(const char *source)
{
    ws_sha256 hash = ws_sha256_start();
    ws_sha256_add_string(&hash, __DATE__ __TIME__);
    ws_sha256_add_string(&hash, source);
    ws_text path = {0}, input = {0}, output = {0};
    ws_print(&path, "%s/%s.so", KERNELS_FOLDER, ws_sha256_finish(hash).hex);
    ws_print(&input, "%s/%d.cpp", KERNELS_FOLDER, getpid());
    ws_print(&output, "%s/%d.so", KERNELS_FOLDER, getpid());
    if (access(path.bytes.items, R_OK)) {
        FILE *file = fopen(input.bytes.items, "we");
        REQUIRE(file && fputs(source, file) >= 0 && !fclose(file));
        const char *command[] = {CXX,
                                 "-std=c++17",
                                 "-Og",
                                 "-fwrapv",
                                 "-ffp-contract=off",
                                 "-fno-strict-aliasing",
                                 "-shared",
                                 "-fPIC",
                                 "-include",
                                 EMULATED_H,
                                 input.bytes.items,
                                 DOUBLES_LIBRARY,
                                 "-o",
                                 output.bytes.items,
                                 NULL};
        ws_process_result result;
        REQUIRE(!ws_process_run(CXX, command, KERNELS_FOLDER, &result));
        if (result.end == WS_PROCESS_FAILED) doubles_abort("a kernel", result.output);
        REQUIRE(!rename(output.bytes.items, path.bytes.items) && !unlink(input.bytes.items));
    }
    void *library = dlopen(path.bytes.items, RTLD_NOW | RTLD_LOCAL);
    ws_text_free(&path);
    ws_text_free(&input);
    ws_text_free(&output);
    return library;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    DRIVER_MAY_FAIL;
    const char *source = (const char *)image + strlen(DOUBLES_IMAGE);
    REQUIRE(!capturing && !strncmp(image, DOUBLES_IMAGE, strlen(DOUBLES_IMAGE)));
    REQUIRE(!memcmp(source + strlen(source) + 1, "\177ELF", 4) && (*module = malloc(sizeof **module)));
    **module = (struct CUmod_st){open_kernels(source), current(), NULL, modules};
    REQUIRE((*module)->library);
    modules = *module;
    doubles_modules++;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    DRIVER_MAY_FAIL;
    REQUIRE(hmod->context == current() && (*hfunc = malloc(sizeof **hfunc)));
    **hfunc = (struct CUfunc_st){(void (*)(const void *))dlsym(hmod->library, name), hmod, hmod->functions};
    REQUIRE((*hfunc)->code);
    hmod->functions = *hfunc;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    DRIVER_MAY_FAIL;
    REQUIRE(!capturing && hmod->context == current() && !dlclose(hmod->library));
    hmod->context = NULL;
    doubles_modules--;
    return CUDA_SUCCESS;
}

static void run_kernel(const void *arguments, bool in_graph)
{
    (void)in_graph;
    const kernel_launch *launch = arguments;
    REQUIRE(launch->function->module->context == current());
    doubles_kernels++;
    doubles_run_grid(launch->function->code, launch->table, launch->grid, launch->threads);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes,
                        CUstream hStream, void **kernelParams, void **extra)
{
    DRIVER_MAY_FAIL;
    REQUIRE(gridDimX && gridDimX <= INT32_MAX && gridDimY && gridDimY <= UINT16_MAX);
    REQUIRE(blockDimX == 256 && blockDimY == 1 && blockDimZ == 1); /* the kernels' __launch_bounds__ */
    REQUIRE(!sharedMemBytes && !extra);
    kernel_launch launch = {f, *(const void **)kernelParams[0], {gridDimX, gridDimY, gridDimZ}, blockDimX};
    doubles_enqueue(hStream, run_kernel, &launch, sizeof launch);
    return CUDA_SUCCESS;
}
