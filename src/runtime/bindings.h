/* What a caller gives a compiled graph for one run, on either back end. */
#pragma once

#include "kernels/code.h"

typedef struct {
    void *data;
    ws_dtype dtype;
    ws_shape shape;
    int64_t strides[WS_MAX_RANK];
    /* Only capture sets the rest. */
    int device;        /* 0 for the host, or one more than a GPU's ordinal */
    bool is_complex;   /* the last axis holds the two parts of each element */
    bool is_conjugate; /* of what its memory holds */
} ws_buffer;

/* Runs the DELEGATE with this slot: reads the operands, fills the results and returns whether it succeeded.
 * It is called on the thread that began the run, outside any parallel region. */
typedef bool (*ws_delegate)(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                            const ws_buffer *results, int result_count);

typedef struct {
    void *const *buffers;   /* by INPUT and OUTPUT slot; aligned only to their element size */
    const double *scalars;  /* by SCALAR slot */
    const int64_t *symbols; /* for a program whose sizes vary: values that it fits */
    int threads;
    ws_delegate delegate;
    void *host;
    /* NULL, or a number for each of the schedule's nests and then for each of its kernels. A run adds to them
     * the seconds that its first thread spent in the nest, and that the whole kernel took. */
    double *seconds;
    /* NULL, or told the number of each kernel as it begins, on the thread that began the run. */
    void (*enter_kernel)(void *listener, int kernel);
    void *listener;
} ws_bindings;

/* Where sizes vary, a delegate is described by a list of numbers, and is run with their values. */
void ws_list_delegate(const ws_schedule *schedule, const ws_nest *nest, ws_size_list *list);
/* Calls the bindings' delegate for one nest of a schedule, whose arena starts at `arena_start`. `numbers` is
 * NULL if no size varies. */
ws_status ws_run_delegate(const ws_schedule *schedule, const ws_nest *nest, const ws_bindings *bindings,
                          char *arena_start, const int64_t *numbers);
