/* A program is the prelude, one function for each distinct nest, and the tables that prelude/driver.h walks.
 */
#include "kernels/cpu/emit.h"

#include <string.h>

#include "kernels/cpu/nest.h"
#include "kernels/cpu/onednn.h"

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED_AND_QUOTED(...) QUOTED(__VA_ARGS__)

/* The build makes these from the files in prelude/. */
extern const char ws_prelude_vector[], ws_prelude_narrow[], ws_prelude_elementary[], ws_prelude_run[],
    ws_prelude_driver[];

typedef struct {
    const ws_schedule *schedule;
    ws_text functions, kernels, calls, arguments, sums;
    int argument_count, sum_count, most_arguments;
    int64_t scratch_bytes;
    unsigned prelude; /* WS_NEEDS bits */
    ws_routine_set routines;
    ws_function_set distinct;
} emitter;

void ws_emit_prelude(ws_text *text, unsigned needs)
{
    ws_print(text, "%s\n", ws_prelude_vector);
    if (needs & WS_NEEDS_NARROW) ws_print(text, "%s\n", ws_prelude_narrow);
    if (needs & WS_NEEDS_ELEMENTARY) ws_print(text, "%s\n", ws_prelude_elementary);
    ws_print(text, "typedef %s ws_onednn;\n\n", EXPANDED_AND_QUOTED(WS_ONEDNN_TABLE));
}

/* Functions. */

/* A loop takes its outermost length as an argument even when it is not cut, so that more loops are alike. */
static int variable_axis(const ws_nest *nest)
{
    return nest->cut == WS_NONE && nest->kind == WS_NEST_LOOP && nest->rank ? 0 : nest->cut;
}

static void emit_body(ws_nest_emitter *emit)
{
    const ws_nest *nest = emit->nest;
    if (emit->variable != WS_NONE)
        ws_line(emit->out, "const int64_t n __attribute__((unused)) = piece->length;");
    for (int i = 0, argument = 0; i < (int)nest->accesses.count; i++) {
        const ws_access *access = &nest->accesses.items[i];
        if (access->buffer == WS_NONE) continue;
        ws_line(emit->out, "%sws_%s *const p%d = (void *)at[%d];", access->writes ? "" : "const ",
                ws_dtypes[ws_access_dtype(emit, i)].name, i, argument++);
    }
    switch (nest->kind) {
    case WS_NEST_LOOP: ws_emit_loop(emit); break;
    case WS_NEST_GEMM: ws_emit_gemm_nest(emit); break;
    case WS_NEST_SLIDING: ws_emit_sliding_nest(emit); break;
    case WS_NEST_RECURRENT: ws_emit_recurrent_nest(emit); break;
    case WS_NEST_GATHER:
    case WS_NEST_SCATTER: ws_emit_indexing(emit); break;
    default: ws_emit_scan(emit);
    }
    ws_line(emit->out, "return 0;");
}

/* Returns the number of a function that does the nest with its cut axis `length` long. */
static int require_function(emitter *emit, const ws_nest *nest, int64_t length)
{
    ws_text body = {.depth = 1};
    ws_nest_emitter one = {emit->schedule,  nest, variable_axis(nest), {0}, &body, &emit->functions,
                           &emit->routines, 0};
    memcpy(one.sizes, nest->sizes, sizeof one.sizes);
    if (nest->cut != WS_NONE) one.sizes[nest->cut] = length;
    emit_body(&one);
    if (one.scratch_bytes > emit->scratch_bytes) emit->scratch_bytes = one.scratch_bytes;

    int32_t number = 0;
    const char *fresh = ws_add_function(&emit->distinct, body, &number, &emit->functions);
    if (!fresh) return number;
    ws_print(&emit->functions, "WS_LINKAGE ws_nest_function nest_%d;\n#if WS_IN_PART(%d)\n", number, number);
    ws_print(&emit->functions, "int nest_%d(char *const *at, const ws_piece *piece)\n{\n%s}\n#endif\n\n",
             number, fresh);
    return number;
}

/* Tables. */

static ws_code argument_for(const ws_storage *buffer, int64_t offset, int64_t per_unit)
{
    static const char *const bases[] = {[WS_IN_SCALARS] = "WS_SCALARS",
                                        [WS_IN_ARENA] = "WS_ARENA",
                                        [WS_IN_TILE] = "WS_SCRATCH",
                                        [WS_IN_PARTIAL] = "WS_SCRATCH"};
    int64_t bytes = ws_dtype_bytes(buffer->dtype);
    int64_t start = buffer->space == WS_IN_SLOT      ? 0
                    : buffer->space == WS_IN_SCALARS ? buffer->at * bytes
                                                     : buffer->at;
    return ws_code_of("{%s, %" PRId64 ", %" PRId64 "}",
                      buffer->space == WS_IN_SLOT ? ws_integer(buffer->at).text : bases[buffer->space],
                      start + offset * bytes, buffer->space == WS_IN_TILE ? 0 : per_unit * bytes);
}

static void emit_call(emitter *emit, const ws_kernel *kernel, const ws_nest *nest)
{
    if (nest->kind == WS_NEST_DELEGATE) {
        ws_print(&emit->calls, "    {0, 0, 0, 0, 0},\n");
        return;
    }
    int variable = variable_axis(nest), first = emit->argument_count;
    int64_t per_unit = variable == WS_NONE ? 0 : nest->sizes[variable] / kernel->units,
            rest = kernel->units % kernel->tile;
    WS_EACH (line, nest->body)
        emit->prelude |= ws_ops[line->op].needs | ws_dtypes[line->dtype].needs;
    if (nest->kind == WS_NEST_RECURRENT) emit->prelude |= WS_NEEDS_ELEMENTARY;
    ws_print(&emit->arguments, "   ");
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        const ws_storage *buffer = ws_storage_of(emit->schedule, access);
        emit->prelude |= ws_dtypes[buffer->dtype].needs;
        int64_t stride = nest->cut == WS_NONE ? 0 : access->strides[nest->cut];
        ws_print(&emit->arguments, " %s,", argument_for(buffer, access->offset, stride * per_unit).text);
        emit->argument_count++;
        if (buffer->space != WS_IN_PARTIAL) continue;
        ws_print(&emit->sums, "    {%" PRId64 ", %" PRId64 ", %zu, %s},\n", buffer->at, buffer->elements,
                 ws_dtypes[buffer->dtype].bytes,
                 argument_for(&emit->schedule->buffers.items[buffer->total], 0, 0).text);
        emit->sum_count++;
    }
    ws_print(&emit->arguments, "\n");
    int count = emit->argument_count - first;
    if (count > emit->most_arguments) emit->most_arguments = count;
    int whole = require_function(emit, nest, kernel->tile * per_unit);
    int last = rest ? require_function(emit, nest, rest * per_unit) : whole;
    ws_print(&emit->calls, "    {nest_%d, nest_%d, %d, %d, %" PRId64 "}, /* ", whole, last, first, count,
             per_unit);
    ws_nest_dump(emit->schedule, nest, &emit->calls);
    ws_print(&emit->calls, " */\n");
}

static void emit_kernel(emitter *emit, const ws_kernel *kernel)
{
    int first_sum = emit->sum_count;
    for (int32_t at = kernel->first_nest; at < kernel->first_nest + kernel->nest_count; at++)
        emit_call(emit, kernel, &emit->schedule->nests.items[at]);
    ws_print(&emit->kernels, "    {%d, %d, %d, %d, %" PRId64 ", %" PRId64 ", %d},\n", kernel->first_nest,
             kernel->nest_count, first_sum, emit->sum_count - first_sum, kernel->units, kernel->tile,
             kernel->parallel);
}

/* C has no empty arrays, so each table ends with a row that nothing reads. */
static void paste_table(ws_text *source, const char *declaration, ws_text *rows)
{
    ws_print(source, "static const %s[] = {\n%s    {0},\n};\n\n", declaration, ws_text_string(rows));
    source->failed |= rows->failed;
    ws_text_free(rows);
}

ws_program_needs ws_emit_program(const ws_schedule *schedule, ws_text *source)
{
    emitter emit = {.schedule = schedule, .most_arguments = 1};
    WS_EACH (kernel, schedule->kernels)
        emit_kernel(&emit, kernel);
    ws_program_needs needs = {schedule->scratch_bytes + emit.scratch_bytes,
                              (int)emit.distinct.texts.count + 1, emit.routines.calls_onednn};

    ws_emit_prelude(source, emit.prelude);
    ws_line(source, "#define WS_ARENA_BYTES %" PRId64, schedule->arena_bytes);
    ws_line(source, "#define WS_SCRATCH_BYTES %" PRId64, needs.scratch_bytes);
    ws_line(source, "#define WS_TILE_SCRATCH_BYTES %" PRId64, schedule->scratch_bytes);
    ws_line(source, "#define WS_MOST_ARGUMENTS %d", emit.most_arguments);
    ws_line(source, "#define WS_SUM_COUNT %d", emit.sum_count);
    ws_print(source, "\n%s\n%s\n%s", ws_prelude_run, ws_prelude_driver, ws_text_string(&emit.functions));
    ws_line(source, "#if WS_IN_PART(0)");
    paste_table(source, "ws_argument arguments", &emit.arguments);
    paste_table(source, "ws_call calls", &emit.calls);
    paste_table(source, "ws_partial_sum sums", &emit.sums);
    paste_table(source, "ws_kernel_row kernels", &emit.kernels);
    ws_line(source, "int wholestep_run(const ws_run *run)\n{");
    ws_line(source,
            "    return ws_drive(&(ws_tables){kernels, calls, arguments, sums, %zu, %zu}, run);\n}\n#endif",
            schedule->kernels.count, schedule->nests.count);

    source->failed |= emit.functions.failed;
    ws_text_free(&emit.functions);
    ws_routine_set_free(&emit.routines);
    ws_function_set_free(&emit.distinct);
    return needs;
}
