/* The driver, with two GPUs of sm_80. cuda.h gives each function the name of its current version. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doubles.h"
#include "ir/graph.h"
#include "support/process.h"
#include "support/sha256.h"
#include "support/text.h"

enum { GPUS = 2, DEEPEST_CONTEXT = 8 };

struct CUgraph_st {
    WS_ARRAY(doubles_node) nodes;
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
    CUstream next;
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
static CUstream streams;
static CUmodule modules;
static _Thread_local CUcontext stack[DEEPEST_CONTEXT];
static _Thread_local int depth;
static _Thread_local CUstream capturing;
static _Thread_local CUgraph captured;

#define DRIVER_MAY_FAIL MAY_FAIL(CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN)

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

void doubles_enqueue(void *stream, doubles_work *work, const void *arguments, size_t bytes)
{
    doubles_node made = doubles_node_of(work, arguments, bytes);
    if ((made.in_graph = capturing != NULL)) {
        REQUIRE(stream == capturing && WS_PUSH(captured->nodes, made));
        return;
    }
    require_users_stream(stream);
    doubles_direct_launches++;
    doubles_defer(made);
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
    *pctx = current();
    depth--;
    DRIVER_MAY_FAIL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    DRIVER_MAY_FAIL;
    REQUIRE(current() && !capturing);
    doubles_finish();
    doubles_synchronizations++;
    return CUDA_SUCCESS;
}

/* Streams and graphs. */

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    DRIVER_MAY_FAIL;
    REQUIRE(Flags == CU_STREAM_NON_BLOCKING); /* or its capture would forbid all use of the legacy stream */
    REQUIRE((*phStream = malloc(sizeof **phStream)));
    **phStream = (struct CUstream_st){current(), streams};
    streams = *phStream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    doubles_finish();
    doubles_synchronizations++;
    return CUDA_SUCCESS;
}

void doubles_begin_capture(void *stream)
{
    REQUIRE(stream && !capturing && (captured = calloc(1, sizeof *captured)));
    capturing = stream;
    captured->context = capturing->context;
}

void *doubles_end_capture(void)
{
    REQUIRE(capturing);
    capturing = NULL;
    doubles_graphs++;
    return captured;
}

void doubles_launch_graph(const void *graph)
{
    REQUIRE(!capturing);
    doubles_graph_launches++;
    WS_EACH (node, ((const struct CUgraph_st *)graph)->nodes)
        doubles_defer(*node);
}

void doubles_destroy_graph(void *graph)
{
    free(((CUgraph)graph)->nodes.items);
    free(graph);
    doubles_graphs--;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    DRIVER_MAY_FAIL;
    REQUIRE(hStream && hStream->context == current());
    REQUIRE(mode != CU_STREAM_CAPTURE_MODE_GLOBAL); /* which would forbid other threads to allocate */
    if (doubles_no_capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    doubles_begin_capture(hStream);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    REQUIRE(hStream == capturing);
    CUgraph graph = doubles_end_capture();
    *phGraph = NULL;
    if (doubles_calls + 1 == doubles_failing_call) doubles_destroy_graph(graph);
    DRIVER_MAY_FAIL;
    *phGraph = graph;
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
    REQUIRE(hGraphExec->graph.context == current());
    doubles_launch_graph(&hGraphExec->graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    REQUIRE(hGraph->context == current());
    doubles_destroy_graph(hGraph);
    DRIVER_MAY_FAIL;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    return cuGraphDestroy(&hGraphExec->graph);
}

/* Pinned memory, events and copies. A copy reads its source only when its turn comes. */

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
    uint64_t hash; /* of an upload's source, when it was enqueued */
} transfer;

struct CUevent_st {
    CUcontext context;
    int64_t follows, upload; /* counts: of the queue's nodes, and of uploads */
};

typedef struct {
    const char *start;
    size_t bytes;
} pinned_block;

static WS_ARRAY(pinned_block) pinned;

static bool is_pinned(const char *start, size_t bytes)
{
    WS_EACH (block, pinned)
        if (start >= block->start && start + bytes <= block->start + block->bytes) return true;
    return false;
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

static void pass_event(const void *arguments, bool in_graph)
{
    REQUIRE(arguments && !in_graph);
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    REQUIRE(hEvent->context == current());
    hEvent->follows = doubles_defer((doubles_node){.work = pass_event});
    hEvent->upload = doubles_uploads;
    return CUDA_SUCCESS;
}

/* It counts as a wait only if it leaves the GPU with no later step to do. */
CUresult cuEventSynchronize(CUevent hEvent)
{
    DRIVER_MAY_FAIL;
    REQUIRE(!capturing && hEvent->context == current());
    doubles_synchronizations += hEvent->upload && hEvent->upload == doubles_uploads;
    doubles_finish_up_to(hEvent->follows);
    return CUDA_SUCCESS;
}

static void upload(const void *arguments, bool in_graph)
{
    const transfer *own = arguments;
    REQUIRE(!in_graph && is_pinned(own->from, own->bytes));
    const bool source_is_unchanged = ws_hash_bytes(1, own->from, own->bytes) == own->hash;
    REQUIRE(source_is_unchanged);
    memcpy(doubles_reach(own->to, own->bytes), own->from, own->bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    const transfer made = {(void *)dstDevice, srcHost, ByteCount, ws_hash_bytes(1, srcHost, ByteCount)};
    doubles_uploads++;
    doubles_defer(doubles_node_of(upload, &made, sizeof made));
    return CUDA_SUCCESS;
}

static void download(const void *arguments, bool in_graph)
{
    const transfer *own = arguments;
    REQUIRE(!in_graph);
    memcpy(own->to, doubles_reach(own->from, own->bytes), own->bytes);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
    DRIVER_MAY_FAIL;
    require_users_stream(hStream);
    doubles_defer(
        doubles_node_of(download, &(transfer){dstHost, (void *)srcDevice, ByteCount, 0}, sizeof(transfer)));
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
    const bool module_is_loaded = launch->function->module->context != NULL;
    REQUIRE(module_is_loaded);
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
    REQUIRE(!sharedMemBytes && !extra && f->module->context == current());
    kernel_launch launch = {f, *(const void **)kernelParams[0], {gridDimX, gridDimY, gridDimZ}, blockDimX};
    doubles_enqueue(hStream, run_kernel, &launch, sizeof launch);
    return CUDA_SUCCESS;
}
