/* Test doubles of NVIDIA's driver, cuBLAS and cuBLASLt, and a wrapper of the real NVRTC, in one library.
 *
 * They are written against NVIDIA's headers, and abort where a call breaks a documented rule. Device
 * addresses cannot be read by the host. Work waits in a queue until the host synchronises or looks at device
 * memory. */
#ifndef WS_TESTS_DOUBLES_H
#define WS_TESTS_DOUBLES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
#define DOUBLES_COUNTERS(X) \
    X(calls) X(compiles) X(modules) X(graphs) X(lt_objects) /* the last three are alive now */ \
    X(kernels) X(gemms) X(batched_gemms) X(bias_gemms) X(accumulating_gemms) X(tf32_gemms) X(half_gemms) \
    X(direct_launches) X(graph_launches) X(uploads) X(synchronizations) X(failed_assertions) X(allocated_bytes) \
    X(peak_bytes) /* of those, since a test reset it */ X(waiting) /* in the queue */ \
    X(torch_waits) /* operators that move values between the host and a GPU */

#define DOUBLES_SWITCHES(X) \
    X(stream)            /* the only one, besides those that capture, that may be given work */ \
    X(failing_call)      /* the value of `calls` at which a call fails */ \
    X(failing_status)    /* in that call, 1 for want of memory and else some other error */ \
    X(memory_limit)      /* if not 0, on `allocated_bytes` */ \
    X(no_lt_algorithm) X(no_capture) \
    X(wrong_gemms)       /* 1: all of them; 2: those in graphs */
/* clang-format on */

#define DOUBLES_DECLARE(name) extern int64_t doubles_##name;
DOUBLES_COUNTERS(DOUBLES_DECLARE)
DOUBLES_SWITCHES(DOUBLES_DECLARE)

/* Device memory, on a multiple of 512 and full of NaNs; or NULL. */
void *doubles_allocate(size_t bytes);
void doubles_free(void *address);
bool doubles_is_device(const void *address);
/* Where the host finds these bytes, which must lie in one allocation. */
void *doubles_reach(const void *address, size_t bytes);
/* Does all the work in the queue. */
void doubles_finish(void);

/* For the simulated torch, which makes graphs as the runtime API does, without a current context. */
void doubles_begin_capture(void *stream);
void *doubles_end_capture(void);
void doubles_launch_graph(const void *graph);
void doubles_destroy_graph(void *graph);

/* For kernels: emulated.h uses these. */

typedef struct {
    unsigned x, y, z;
} doubles_dim;
extern doubles_dim threadIdx, blockIdx, gridDim;
void *doubles_touch(const void *address, size_t bytes, size_t alignment, int how);
void doubles_barrier(void);
unsigned doubles_shuffle(unsigned mask, unsigned value, int distance);

/* Between the doubles. */

#define DOUBLES_IMAGE "the source, and then a real cubin\n"

#define REQUIRE(condition) ((condition) ? (void)0 : doubles_abort(__func__, #condition))
__attribute__((noreturn)) void doubles_abort(const char *function, const char *rule);
/* Counts a call, and returns from it if it is the one to fail. */
#define MAY_FAIL(exhausted, other) \
    if (++doubles_calls == doubles_failing_call) return doubles_failing_status == 1 ? (exhausted) : (other)

void doubles_require_context(void);
bool doubles_is_capturing(void);

/* A piece of work, with a copy of its arguments. */
typedef void doubles_work(const void *arguments, bool in_graph);
typedef struct {
    doubles_work *work;
    bool in_graph;
    __attribute__((aligned(16))) char arguments[256];
} doubles_node;

doubles_node doubles_node_of(doubles_work *work, const void *arguments, size_t bytes);
/* Adds to the queue, and gives the count of all that was ever added. */
int64_t doubles_defer(doubles_node node);
void doubles_finish_up_to(int64_t count);
/* Adds to the graph that `stream` is capturing, or else to the queue. */
void doubles_enqueue(void *stream, doubles_work *work, const void *arguments, size_t bytes);
void doubles_run_grid(void (*kernel)(const void *table), const void *table, doubles_dim grid, unsigned count);

#ifdef __cplusplus
}
#endif

#endif
