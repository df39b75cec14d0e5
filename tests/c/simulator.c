#include "simulator.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "passes/schedule/products.h"
#include "reference.h"
#include "reference_recurrent.h"

typedef struct {
    const ws_schedule *schedule;
    const ws_bindings *bindings;
    char *arena, *scratch;
    const ws_nest *nest;
    int64_t from[WS_MAX_AXES], to[WS_MAX_AXES], at[WS_MAX_AXES]; /* the tile, and a point in it */
} machine;

static void *memory_of(const machine *run, const ws_storage *buffer)
{
    if (buffer->space == WS_IN_SLOT) return run->bindings->buffers[buffer->at];
    if (buffer->space == WS_IN_SCALARS) return (void *)(run->bindings->scalars + buffer->at);
    return (buffer->space == WS_IN_ARENA ? run->arena : run->scratch) + buffer->at;
}

static const ws_storage *buffer_of(const machine *run, int access)
{
    return &run->schedule->buffers.items[run->nest->accesses.items[access].buffer];
}

static int64_t address(const machine *run, int number)
{
    const ws_access *access = &run->nest->accesses.items[number];
    bool in_tile = access->buffer != WS_NONE && buffer_of(run, number)->space == WS_IN_TILE;
    int64_t at = access->offset;
    for (int axis = 0; axis < run->nest->rank; axis++)
        at += (run->at[axis] - (in_tile ? run->from[axis] : 0)) * access->strides[axis];
    if (access->buffer != WS_NONE && (at < 0 || at >= buffer_of(run, number)->elements)) abort();
    return at;
}

static double get(const machine *run, int access)
{
    return reference_read(memory_of(run, buffer_of(run, access)), buffer_of(run, access)->dtype,
                          address(run, access));
}

static void put(const machine *run, int access, double value)
{
    reference_write(memory_of(run, buffer_of(run, access)), buffer_of(run, access)->dtype,
                    address(run, access), value);
}

static void reduce(const machine *run, ws_op op, int access, double value)
{
    bool first = !run->nest->accumulates;
    for (int axis = 0; axis < run->nest->rank; axis++)
        first &= !(run->nest->reduced >> axis & 1) || !run->at[axis];
    ws_op combine = op == WS_SUM ? WS_ADD : op == WS_MAX ? WS_MAXIMUM : WS_MINIMUM;
    put(run, access,
        first
            ? value
            : reference_apply(combine, buffer_of(run, access)->dtype, (double[3]){get(run, access), value}));
}

static void run_body(const machine *run)
{
    const ws_instruction *body = run->nest->body.items;
    double values[run->nest->body.count];
    memset(values, 0, sizeof values);
    WS_EACH (line, run->nest->body) {
        double operands[3] = {0}, *value = &values[line - body];
        for (int i = 0; i < 3 && line->operands[i] != WS_NONE; i++)
            operands[i] = values[line->operands[i]];
        *value = operands[0];
        if (line->op == WS_CONST) *value = (double)line->bits;
        if (line->op == WS_CONST && ws_is_float(line->dtype)) memcpy(value, &line->bits, sizeof *value);
        if (line->op == WS_INPUT) *value = get(run, line->access);
        if (line->op == WS_IOTA) *value = (double)address(run, line->access);
        if (line->op == WS_CAST || ws_ops[line->op].kind == WS_KIND_POINTWISE)
            *value = reference_apply(line->op, line->dtype, operands);
    }
    WS_EACH (line, run->nest->body) {
        if (line->op == WS_OUTPUT) put(run, line->access, values[line - body]);
        if (ws_is_reduction(line->op)) reduce(run, line->op, line->access, values[line - body]);
    }
}

static void run_indexing(machine *run)
{
    bool gathers = run->nest->kind == WS_NEST_GATHER;
    int indexed = run->nest->rank - 1;
    int64_t index = (int64_t)fmin(fmax(get(run, gathers), 0), (double)run->nest->sizes[indexed] - 1);
    if (index < run->from[indexed] || index >= run->to[indexed]) return;
    run->at[indexed] = index;
    bool adds = ws_op_of(&run->schedule->graph, run->nest->node) == WS_SCATTER_ADD;
    put(run, 2, get(run, !gathers) + (adds ? get(run, 2) : 0));
}

static void run_scan(machine *run, int64_t axis)
{
    int64_t here = run->at[axis];
    double value = get(run, 0), before = here ? (run->at[axis]--, get(run, 1)) : 0;
    if (run->nest->kind == WS_NEST_CUMSUM) {
        value += before;
    } else {
        run->at[axis] = (int64_t)before;
        value = value > get(run, 0) ? (double)here : before;
    }
    run->at[axis] = here;
    put(run, 1, value);
}

static bool run_delegate(const machine *run, const int64_t *attrs)
{
    const ws_graph *graph = &run->schedule->graph;
    ws_id id = run->nest->node;
    int count = (int)run->nest->accesses.count, operands = count - (int)attrs[1];
    ws_buffer buffers[count + 1];
    for (int i = 0; i < count; i++) {
        const ws_access *access = &run->nest->accesses.items[i];
        const ws_storage *buffer = buffer_of(run, i);
        buffers[i] = (ws_buffer){
            .data = (char *)memory_of(run, buffer) + access->offset * (int64_t)ws_dtypes[buffer->dtype].bytes,
            .dtype = buffer->dtype,
            .shape = ws_shape_of(graph, i < operands ? ws_operand(graph, id, i) : id + 1 + i - operands)};
        memcpy(buffers[i].strides, access->strides, sizeof buffers[i].strides);
    }
    return run->bindings->delegate(run->bindings->host, attrs[0], buffers, operands, buffers + operands,
                                   count - operands);
}

/* Access i walks axis i. The room for the packed weight is dirtied before anything is read. */
static void run_recurrence(machine *run)
{
    const ws_recurrence recurrence = ws_recurrence_of(&run->schedule->graph, run->nest->node);
    const int64_t *sizes = run->nest->sizes;
    const int result = run->nest->rank - 2, packed = result + 1;
    long double *values[WS_MAX_AXES] = {0};
    for (int64_t *at = &run->at[packed]; *at < sizes[packed]; ++*at)
        put(run, packed, NAN);
    for (int i = 0; i <= result; i++) {
        values[i] = calloc((size_t)sizes[i], sizeof **values);
        for (; i < result && run->at[i] < sizes[i]; run->at[i]++)
            values[i][run->at[i]] = get(run, i);
    }
    reference_recur(&recurrence, values, values[result]);
    for (int64_t *at = &run->at[result]; *at < sizes[result]; ++*at)
        put(run, result, (double)values[result][*at]);
    for (int i = 0; i < WS_MAX_AXES; i++)
        free(values[i]);
}

static double given_or(const machine *run, ws_gemm_operand which, double absent)
{
    return run->nest->accesses.items[which].buffer == WS_NONE ? absent : get(run, (int)which);
}

static void run_library_call(const machine *run)
{
    if (run->nest->accumulates && !run->at[run->nest->rank - 1])
        put(run, WS_PRODUCT, given_or(run, WS_BETA, 1) * get(run, WS_PRODUCT));
    reduce(run, WS_SUM, WS_PRODUCT, given_or(run, WS_ALPHA, 1) * get(run, WS_LEFT) * get(run, WS_RIGHT));
}

static bool run_point(machine *run)
{
    const int64_t *attrs = ws_attrs(&run->schedule->graph, run->nest->node);
    switch (run->nest->kind) {
    case WS_NEST_LOOP: run_body(run); return true;
    case WS_NEST_GEMM: reduce(run, WS_SUM, 2, get(run, 0) * get(run, 1)); return true;
    case WS_NEST_LIBRARY: run_library_call(run); return true;
    case WS_NEST_GATHER:
    case WS_NEST_SCATTER: run_indexing(run); return true;
    case WS_NEST_ARGMAX:
    case WS_NEST_CUMSUM: run_scan(run, attrs[0]); return true;
    case WS_NEST_CHECK:
        return (get(run, 0) >= (double)attrs[0] && get(run, 0) < (double)attrs[1]) ||
               get(run, 0) == (double)attrs[2];
    case WS_NEST_DELEGATE: return run_delegate(run, attrs);
    default: abort();
    }
}

static bool run_tile(machine *run, const ws_kernel *kernel, int64_t unit)
{
    const ws_nest *nest = run->nest;
    for (int axis = 0; axis < nest->rank; axis++) {
        int64_t size = nest->sizes[axis], end = (unit + kernel->tile) * (size / kernel->units);
        run->at[axis] = run->from[axis] = axis == nest->cut ? unit * (size / kernel->units) : 0;
        run->to[axis] = axis == nest->cut && end < size ? end : size;
    }
    if (nest->kind == WS_NEST_RECURRENT) {
        run_recurrence(run);
        return true;
    }
    int walked = nest->rank - (nest->kind == WS_NEST_GATHER || nest->kind == WS_NEST_SCATTER);
    for (;;) {
        if (!run_point(run)) return false;
        int axis = walked - 1;
        for (; axis >= 0 && ++run->at[axis] == run->to[axis]; axis--)
            run->at[axis] = run->from[axis];
        if (axis < 0) return true;
    }
}

static void each_partial(const machine *run, const ws_kernel *kernel, bool finished)
{
    for (int32_t at = kernel->first_nest; at < kernel->first_nest + kernel->nest_count; at++) {
        WS_EACH (access, run->schedule->nests.items[at].accesses) {
            const ws_storage *buffer = access->writes ? &run->schedule->buffers.items[access->buffer] : NULL;
            if (!buffer || buffer->space != WS_IN_PARTIAL) continue;
            size_t bytes = (size_t)buffer->elements * ws_dtypes[buffer->dtype].bytes;
            if (finished)
                memcpy(memory_of(run, &run->schedule->buffers.items[buffer->total]), memory_of(run, buffer),
                       bytes);
            else
                memset(memory_of(run, buffer), 0, bytes);
        }
    }
}

ws_status simulator_run(const void *subject, const ws_bindings *bindings)
{
    const ws_schedule *schedule = subject;
    size_t arena = (size_t)schedule->arena_bytes + 1, scratch = (size_t)schedule->scratch_bytes + 1;
    machine run = {.schedule = schedule,
                   .bindings = bindings,
                   .arena = memset(malloc(arena), 0x4B, arena),
                   .scratch = malloc(scratch)};
    bool succeeded = true;
    WS_EACH (kernel, schedule->kernels) {
        memset(run.scratch, 0x4B, scratch);
        each_partial(&run, kernel, false);
        for (int64_t unit = (kernel->units - 1) / kernel->tile * kernel->tile; unit >= 0;
             unit -= kernel->tile) {
            for (int32_t at = 0; at < kernel->nest_count && succeeded; at++) {
                run.nest = &schedule->nests.items[kernel->first_nest + at];
                succeeded = run_tile(&run, kernel, unit);
            }
        }
        if (succeeded) each_partial(&run, kernel, true);
    }
    free(run.arena);
    free(run.scratch);
    return succeeded ? WS_OK : WS_NODE_FAILED;
}
