#include "kernels/cuda/emit.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "support/table.h"

extern const char ws_prelude_device[];

/* The distinct functions of one kind. */
typedef struct {
    const char *before, *after; /* the number, in a function's heading */
    WS_ARRAY(ws_text) bodies;
    ws_table table;
} function_set;

typedef struct {
    ws_cuda_plan *plan;
    ws_text *out;
    function_set steps, jobs, kernels;
} emitter;

static bool same_body(const void *context, int32_t a, int32_t b)
{
    const function_set *set = context;
    return !strcmp(ws_text_string(&set->bodies.items[a]), ws_text_string(&set->bodies.items[b]));
}

/* Takes the body, prints it if it is new, and returns its function's number. */
static int32_t define(const emitter *emit, function_set *set, ws_text body)
{
    int32_t fresh = (int32_t)set->bodies.count, number = WS_NONE;
    if (!body.failed && WS_RESERVE(set->bodies, 1)) {
        set->bodies.items[fresh] = body;
        number = ws_table_intern(&set->table, ws_hash_bytes(1, body.bytes.items, body.bytes.count), fresh,
                                 same_body, set);
    }
    if (number != fresh) {
        emit->out->failed |= number < 0;
        ws_text_free(&body);
        return number;
    }
    set->bodies.count++;
    ws_print(emit->out, "\n%s%d%s\n{\n%s}\n", set->before, number, set->after, ws_text_string(&body));
    return number;
}

static int32_t define_job(emitter *emit, const ws_cuda_job *job)
{
    const ws_cuda_step *steps = emit->plan->steps;
    ws_text calls = {.depth = 1};
    for (int32_t at = job->first_step; at < job->first_step + job->step_count; at++) {
        ws_text body = {.depth = 1};
        ws_cuda_emit_step(emit->plan, at, &body);
        if (at > job->first_step) ws_line(&calls, "__syncthreads();");
        ws_line(&calls, "step_%d(at + %d, block);", define(emit, &emit->steps, body),
                steps[at].word - steps[job->first_step].word);
    }
    return define(emit, &emit->jobs, calls);
}

/* Each function is called from one place, so that jobs which share it do not multiply the code. */
static int32_t define_kernel(emitter *emit, const ws_cuda_launch *launch)
{
    const ws_cuda_plan *plan = emit->plan;
    int32_t *functions = calloc((size_t)launch->job_count, sizeof *functions);
    ws_text body = {.depth = 1, .failed = !functions};
    int64_t first = 0;
    for (int32_t i = 0; functions && i < launch->job_count; i++) {
        const ws_cuda_job *job = &plan->jobs.items[launch->first_job + i];
        functions[i] = define_job(emit, job);
        if (i)
            ws_line(&body, "if (blockIdx.x >= %" PRId64 ") job = %d, first = %" PRId64 ", word = %d;", first,
                    functions[i], first,
                    plan->steps[job->first_step].word - plan->steps[launch->first_step].word);
        else
            ws_line(&body, "unsigned job = %d, first = 0, word = 0;", functions[i]);
        first += job->blocks;
    }
    for (int32_t i = 0; functions && i < launch->job_count; i++) {
        int32_t earliest = 0;
        while (functions[earliest] != functions[i])
            earliest++;
        if (earliest == i)
            ws_line(&body, "%sif (job == %d) job_%d(table + word, blockIdx.x - first);", i ? "else " : "",
                    functions[i], functions[i]);
    }
    free(functions);
    return define(emit, &emit->kernels, body);
}

static void free_functions(function_set *set)
{
    WS_EACH (body, set->bodies)
        ws_text_free(body);
    free(set->bodies.items);
    free(set->table.entries);
}

int32_t ws_cuda_emit(ws_cuda_plan *plan, ws_text *out)
{
    const char *parameters = "(const ws_word *__restrict__ at, unsigned block)";
    emitter emit = {plan,
                    out,
                    {.before = "WS_INLINE void step_", .after = parameters},
                    {.before = "WS_INLINE void job_", .after = parameters},
                    {.before = "extern \"C\" __global__ void __launch_bounds__(WS_THREADS) kernel_",
                     .after = "(const ws_word *__restrict__ table)"}};
    ws_print(out, "%s", ws_prelude_device);
    WS_EACH (launch, plan->launches)
        if (launch->kind == WS_LAUNCH_KERNEL) launch->function = define_kernel(&emit, launch);
    int32_t count = (int32_t)emit.kernels.bodies.count;
    free_functions(&emit.steps);
    free_functions(&emit.jobs);
    free_functions(&emit.kernels);
    return count;
}
