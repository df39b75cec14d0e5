#include "kernels/cuda/emit.h"

#include <stdlib.h>

#include "kernels/code.h"
#include "kernels/cuda/nest.h"

extern const char ws_prelude_device[];

/* The distinct functions of one kind. */
typedef struct {
    const char *before, *after; /* the number, in a function's heading */
    ws_function_set distinct;
} function_kind;

typedef struct {
    ws_cuda_schedule *cuda;
    ws_text *out;
    function_kind nests, jobs, kernels;
} emitter;

/* Takes the body, prints it if it is new, and returns its function's number. */
static int32_t define(const emitter *emit, function_kind *kind, ws_text body)
{
    int32_t number = 0;
    const char *fresh = ws_add_function(&kind->distinct, body, &number, emit->out);
    if (fresh) ws_print(emit->out, "\n%s%d%s\n{\n%s}\n", kind->before, number, kind->after, fresh);
    return number;
}

/* Takes both. Puts before the body the array `sizes`, which it fills from the program's by way of the words
 * of `nest`, which start at `table`. */
static ws_text with_sizes(const emitter *emit, ws_text body, ws_size_list *own, const char *table,
                          int32_t nest)
{
    body.failed |= own->failed;
    if (!own->numbers.count) return body;
    ws_text whole = {.depth = 1, .failed = body.failed};
    ws_line(&whole, "const ws_i64 *const all = (const ws_i64 *)ws_load(%s + %zu);", table,
            emit->cuda->schedule.nests.items[nest].accesses.count + WS_SIZES_WORD);
    ws_print(&whole, "    const ws_i64 sizes[] = {");
    WS_EACH (number, own->numbers)
        ws_print(&whole, "ws_load(all + %zu), ", ws_place_of_size(&emit->cuda->sizes, *number));
    ws_print(&whole, "};\n%s", ws_text_string(&body));
    ws_text_free(&body);
    free(own->numbers.items);
    return whole;
}

static int32_t define_job(emitter *emit, const ws_cuda_job *job)
{
    const ws_cuda_nest *nests = emit->cuda->nests;
    ws_text calls = {.depth = 1};
    for (int32_t at = job->first_nest; at < job->first_nest + job->nest_count; at++) {
        ws_text body = {.depth = 1};
        ws_size_list sizes = {0};
        ws_cuda_emit_nest(emit->cuda, at, &sizes, &body);
        body = with_sizes(emit, body, &sizes, "at", at);
        if (at > job->first_nest) ws_line(&calls, "__syncthreads();");
        ws_line(&calls, "nest_%d(at + %d, block);", define(emit, &emit->nests, body),
                nests[at].word - nests[job->first_nest].word);
    }
    return define(emit, &emit->jobs, calls);
}

/* Each function is called from one place, so that jobs which share it do not multiply the code. */
static int32_t define_kernel(emitter *emit, const ws_cuda_launch *launch)
{
    const ws_cuda_schedule *cuda = emit->cuda;
    int32_t *functions = calloc((size_t)launch->job_count, sizeof *functions);
    ws_text body = {.depth = 1, .failed = !functions};
    ws_size_list sizes = {0};
    int64_t first = 0;
    for (int32_t i = 0; functions && i < launch->job_count; i++) {
        const ws_cuda_job *job = &cuda->jobs.items[launch->first_job + i];
        functions[i] = define_job(emit, job);
        ws_code block = ws_size_code(&sizes, first);
        if (i)
            ws_line(&body, "if (blockIdx.x >= %s) job = %d, first = %s, word = %d;", block.text, functions[i],
                    block.text, cuda->nests[job->first_nest].word - cuda->nests[launch->first_nest].word);
        else
            ws_line(&body, "unsigned job = %d, first = 0, word = 0;", functions[i]);
        first = ws_plus(first, job->blocks);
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
    return define(emit, &emit->kernels, with_sizes(emit, body, &sizes, "table", launch->first_nest));
}

int32_t ws_cuda_emit(ws_cuda_schedule *cuda, ws_text *out)
{
    const char *parameters = "(const ws_word *__restrict__ at, unsigned block)";
    emitter emit = {cuda,
                    out,
                    {.before = "WS_INLINE void nest_", .after = parameters},
                    {.before = "WS_INLINE void job_", .after = parameters},
                    {.before = "extern \"C\" __global__ void __launch_bounds__(WS_THREADS) kernel_",
                     .after = "(const ws_word *__restrict__ table)"}};
    ws_print(out, "%s", ws_prelude_device);
    WS_EACH (launch, cuda->launches)
        if (launch->kind == WS_LAUNCH_KERNEL) launch->function = define_kernel(&emit, launch);
    out->failed |= cuda->sizes.failed;
    int32_t count = (int32_t)emit.kernels.distinct.texts.count;
    ws_function_set_free(&emit.nests.distinct);
    ws_function_set_free(&emit.jobs.distinct);
    ws_function_set_free(&emit.kernels.distinct);
    return count;
}
