/* A program is the prelude, one function for each distinct nest, and the tables that prelude/driver.h walks.
 */
#include "kernels/cpu/emit.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/nest.h"
#include "kernels/cpu/prelude/run.h"

/* The build makes these from the files in prelude/. */
extern const char ws_prelude_vector[], ws_prelude_narrow[], ws_prelude_elementary[], ws_prelude_doubles[],
    ws_prelude_run[], ws_prelude_driver[];

enum { MOST_DESCRIBED = 10000 }; /* calls. The comments of a long unrolled loop would be half of its source */

/* A table of numbers is printed for fixed shapes, and is otherwise left to each run. */
typedef struct {
    const char *type, *name;
    ws_text text;
    ws_size_list list;
} table;

typedef struct {
    const ws_schedule *schedule;
    ws_size_list *numbers;
    ws_text functions, calls;
    table kernels, arguments, sums;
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
    if (needs & WS_NEEDS_ELEMENTARY) ws_print(text, "%s\n%s\n", ws_prelude_elementary, ws_prelude_doubles);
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
    case WS_NEST_LIBRARY: ws_emit_library_nest(emit); break;
    case WS_NEST_SLIDING: ws_emit_sliding_nest(emit); break;
    case WS_NEST_RECURRENT: ws_emit_recurrent_nest(emit); break;
    case WS_NEST_ROUTINE:
        (ws_nest_is_teamwork(emit->schedule, nest) ? ws_emit_attention_nest : ws_emit_order)(emit);
        break;
    case WS_NEST_GATHER:
    case WS_NEST_SCATTER: ws_emit_indexing(emit); break;
    default: ws_emit_scan(emit);
    }
    ws_line(emit->out, "return 0;");
}

/* A copy of its own lets the C compiler see that no store changes them. */
static void declare_sizes(ws_text *out, const ws_nest *nest, size_t count)
{
    if (!count) return;
    if (nest->kind == WS_NEST_GEMM || nest->kind == WS_NEST_SLIDING) {
        ws_line(out, "const int64_t *const sizes = piece->sizes;");
        return;
    }
    ws_line(out, "int64_t sizes[%zu];", count);
    for (size_t i = 0; i < count; i++)
        ws_line(out, "sizes[%zu] = piece->sizes[%zu];", i, i);
}

/* A function that does a nest, and what a call of it needs. */
typedef struct {
    int32_t number;
    ws_size_list list;
    int64_t scratch_bytes;
} nest_function;

/* For the nest with its cut axis `length` long. */
static nest_function require_function(emitter *emit, const ws_nest *nest, int64_t length)
{
    nest_function made = {0};
    ws_text rest = {.depth = 1}, body = {.depth = 1};
    ws_nest_emitter one = {emit->schedule,  nest, variable_axis(nest), {0}, &rest, &emit->functions,
                           &emit->routines, 0,    &made.list};
    memcpy(one.sizes, nest->sizes, sizeof one.sizes);
    if (nest->cut != WS_NONE) one.sizes[nest->cut] = length;
    emit_body(&one);
    made.scratch_bytes = one.scratch_bytes;
    declare_sizes(&body, nest, made.list.numbers.count);
    ws_print(&body, "%s", ws_text_string(&rest));
    body.failed |= rest.failed || made.list.failed;
    ws_text_free(&rest);

    const char *fresh = ws_add_function(&emit->distinct, body, &made.number, &emit->functions);
    if (!fresh) return made;
    ws_print(&emit->functions, "WS_LINKAGE ws_nest_function nest_%d;\n#if WS_IN_PART(%d)\n", made.number,
             made.number);
    ws_print(&emit->functions, "int nest_%d(char *const *at, const ws_piece *piece)\n{\n%s}\n#endif\n\n",
             made.number, fresh);
    return made;
}

/* The same function, with a stand-in replaced in what a call of it needs. */
static nest_function with_replaced(const nest_function *function, int64_t stand_in, int64_t value)
{
    nest_function other = {function->number,
                           .scratch_bytes = ws_replace(function->scratch_bytes, stand_in, value)};
    WS_EACH (number, function->list.numbers)
        ws_list_size(&other.list, ws_replace(*number, stand_in, value));
    return other;
}

/* For a whole tile, and for the last. Where their lengths vary, one function does both. */
static void require_functions(emitter *emit, const ws_kernel *kernel, const ws_nest *nest, int64_t per_unit,
                              nest_function functions[2])
{
    int64_t before_last = ws_whole_parts(ws_minus(kernel->units, 1), kernel->tile);
    int64_t last = ws_minus(kernel->units, ws_times(before_last, kernel->tile));
    bool varies = nest->cut != WS_NONE && ws_either_varies(kernel->tile, per_unit);
    int64_t tile = varies && last != kernel->tile ? ws_stand_in(kernel->tile) : kernel->tile;
    functions[0] = require_function(emit, nest, ws_times(tile, per_unit));
    functions[1] = varies || last == tile ? with_replaced(&functions[0], tile, last)
                                          : require_function(emit, nest, ws_times(last, per_unit));
    for (int i = 0; i < 2; i++) {
        int64_t bytes = functions[i].scratch_bytes;
        if (bytes) emit->scratch_bytes = emit->scratch_bytes ? ws_larger(emit->scratch_bytes, bytes) : bytes;
    }
}

/* Tables. */

static void add_numbers(const emitter *emit, table *rows, const int64_t *numbers, int count)
{
    for (int i = 0; emit->numbers && i < count; i++)
        ws_list_size(&rows->list, numbers[i]);
    if (!emit->numbers) ws_print_numbers(&rows->text, ", ", numbers, count);
}

static void add_argument(const emitter *emit, table *rows, const ws_storage *buffer, int64_t offset,
                         int64_t per_unit)
{
    static const struct {
        int64_t number;
        const char *name;
    } bases[] = {[WS_IN_SCALARS] = {WS_SCALARS, "WS_SCALARS"},
                 [WS_IN_ARENA] = {WS_ARENA, "WS_ARENA"},
                 [WS_IN_TILE] = {WS_SCRATCH, "WS_SCRATCH"},
                 [WS_IN_PARTIAL] = {WS_SCRATCH, "WS_SCRATCH"}};
    bool in_slot = buffer->space == WS_IN_SLOT;
    int64_t bytes = ws_dtype_bytes(buffer->dtype);
    int64_t start = in_slot ? 0 : buffer->space == WS_IN_SCALARS ? buffer->at * bytes : buffer->at;
    const int64_t numbers[] = {ws_plus(start, ws_times(offset, bytes)),
                               buffer->space == WS_IN_TILE ? 0 : ws_times(per_unit, bytes)};
    if (emit->numbers) ws_list_size(&rows->list, in_slot ? buffer->at : bases[buffer->space].number);
    ws_print(&rows->text, " {%s, ", in_slot ? ws_integer(buffer->at).text : bases[buffer->space].name);
    add_numbers(emit, rows, numbers, 2);
    ws_print(&rows->text, "},");
}

static void add_sum(emitter *emit, const ws_storage *partial)
{
    ws_print(&emit->sums.text, "    {");
    add_numbers(emit, &emit->sums,
                (int64_t[]){partial->at, partial->elements, ws_dtype_bytes(partial->dtype)}, 3);
    ws_print(&emit->sums.text, ",");
    add_argument(emit, &emit->sums, &emit->schedule->buffers.items[partial->total], 0, 0);
    ws_print(&emit->sums.text, "},\n");
    emit->sum_count++;
}

/* Moves a list to the end of the run's numbers, and returns where it starts there. */
static size_t hand_over(const emitter *emit, ws_size_list *list)
{
    size_t start = emit->numbers->numbers.count;
    WS_EACH (number, list->numbers)
        ws_list_size(emit->numbers, *number);
    emit->numbers->failed |= list->failed;
    free(list->numbers.items);
    return start;
}

static void emit_call(emitter *emit, const ws_kernel *kernel, const ws_nest *nest)
{
    if (nest->kind == WS_NEST_DELEGATE) {
        ws_print(&emit->calls, "    {0},\n");
        return;
    }
    int variable = variable_axis(nest), first = emit->argument_count;
    int64_t per_unit = variable == WS_NONE ? 0 : ws_quotient(nest->sizes[variable], kernel->units);
    WS_EACH (line, nest->body)
        emit->prelude |= ws_ops[line->op].needs | ws_dtypes[line->dtype].needs;
    if (ws_nest_is_teamwork(emit->schedule, nest)) emit->prelude |= WS_NEEDS_ELEMENTARY;
    ws_print(&emit->arguments.text, "   ");
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        const ws_storage *buffer = ws_storage_of(emit->schedule, access);
        emit->prelude |= ws_dtypes[buffer->dtype].needs;
        int64_t stride = nest->cut == WS_NONE ? 0 : access->strides[nest->cut];
        add_argument(emit, &emit->arguments, buffer, access->offset, ws_times(stride, per_unit));
        emit->argument_count++;
        if (buffer->space == WS_IN_PARTIAL) add_sum(emit, buffer);
    }
    ws_print(&emit->arguments.text, "\n");
    int count = emit->argument_count - first;
    if (count > emit->most_arguments) emit->most_arguments = count;
    nest_function functions[2];
    require_functions(emit, kernel, nest, per_unit, functions);
    ws_print(&emit->calls, "    {nest_%d, nest_%d, %d, %d, ", functions[0].number, functions[1].number, first,
             count);
    if (emit->numbers) {
        ws_list_size(emit->numbers, per_unit);
        for (int i = 0; i < 2; i++)
            ws_print(&emit->calls, i ? ", %zu" : "%zu", hand_over(emit, &functions[i].list));
    } else {
        ws_print(&emit->calls, "%" PRId64, per_unit);
    }
    ws_print(&emit->calls, "},");
    if (emit->schedule->nests.count <= MOST_DESCRIBED) {
        ws_print(&emit->calls, " /* ");
        ws_nest_dump(emit->schedule, nest, &emit->calls);
        ws_print(&emit->calls, " */");
    }
    ws_print(&emit->calls, "\n");
}

static void emit_kernel(emitter *emit, const ws_kernel *kernel)
{
    int first_sum = emit->sum_count;
    for (int32_t at = kernel->first_nest; at < kernel->first_nest + kernel->nest_count; at++)
        emit_call(emit, kernel, &emit->schedule->nests.items[at]);
    bool together = kernel->parallel &&
                    ws_nest_is_teamwork(emit->schedule, &emit->schedule->nests.items[kernel->first_nest]);
    const int64_t row[] = {kernel->first_nest,
                           kernel->nest_count,
                           first_sum,
                           emit->sum_count - first_sum,
                           kernel->units,
                           kernel->tile,
                           together ? WS_TOGETHER : kernel->parallel};
    ws_print(&emit->kernels.text, "    {");
    add_numbers(emit, &emit->kernels, row, sizeof row / sizeof *row);
    ws_print(&emit->kernels.text, "},\n");
}

/* C has no empty arrays, so each table ends with a row that nothing reads. */
static void paste_rows(ws_text *source, const char *type, const char *name, const ws_text *rows)
{
    ws_line(source, "static const %s %s[] = {\n%s    {0}};\n", type, name, ws_text_string(rows));
    source->failed |= rows->failed;
}

static void paste_table(const emitter *emit, ws_text *source, table *rows)
{
    if (emit->numbers)
        ws_line(source, "const %s *%s = (const void *)(run->numbers + %zu);", rows->type, rows->name,
                hand_over(emit, &rows->list));
    else
        paste_rows(source, rows->type, rows->name, &rows->text);
    ws_text_free(&rows->text);
}

static void define_bytes(const emitter *emit, ws_text *source, const char *name, size_t place, int64_t bytes)
{
    if (!emit->numbers) {
        ws_line(source, "#define %s %" PRId64, name, bytes);
        return;
    }
    ws_line(source, "#define %s (run->numbers[%zu])", name, place);
    if (place < emit->numbers->numbers.count) emit->numbers->numbers.items[place] = bytes;
}

ws_program_needs ws_emit_program(const ws_schedule *schedule, ws_size_list *numbers, ws_text *source)
{
    emitter emit = {schedule,
                    numbers,
                    .kernels = {.type = "ws_kernel_row", .name = "kernels"},
                    .arguments = {.type = "ws_argument", .name = "arguments"},
                    .sums = {.type = "ws_partial_sum", .name = "sums"},
                    .most_arguments = 1};
    for (int i = 0; numbers && i <= WS_TILE_SCRATCH_BYTES_AT; i++)
        ws_list_size(numbers, 0);
    WS_EACH (kernel, schedule->kernels)
        emit_kernel(&emit, kernel);
    ws_program_needs needs = {ws_plus(schedule->scratch_bytes, emit.scratch_bytes),
                              (int)emit.distinct.texts.count + 1};

    ws_emit_prelude(source, emit.prelude);
    if (numbers) ws_line(source, "#define WS_SIZED");
    define_bytes(&emit, source, "WS_ARENA_BYTES", WS_ARENA_BYTES_AT, schedule->arena_bytes);
    define_bytes(&emit, source, "WS_SCRATCH_BYTES", WS_SCRATCH_BYTES_AT, needs.scratch_bytes);
    define_bytes(&emit, source, "WS_TILE_SCRATCH_BYTES", WS_TILE_SCRATCH_BYTES_AT, schedule->scratch_bytes);
    ws_line(source, "#define WS_MOST_ARGUMENTS %d", emit.most_arguments);
    ws_line(source, "#define WS_SUM_COUNT %d", emit.sum_count);
    ws_print(source, "\n%s\n%s\n%s", ws_prelude_run, ws_prelude_driver, ws_text_string(&emit.functions));
    ws_line(source, "#if WS_IN_PART(0)");
    paste_rows(source, "ws_call", "calls", &emit.calls);
    ws_open(source, "int wholestep_run(const ws_run *run)");
    paste_table(&emit, source, &emit.arguments);
    paste_table(&emit, source, &emit.sums);
    paste_table(&emit, source, &emit.kernels);
    ws_line(source, "return ws_drive(&(ws_tables){kernels, calls, arguments, sums, %zu, %zu}, run);",
            schedule->kernels.count, schedule->nests.count);
    ws_close(source);
    ws_line(source, "#endif");

    source->failed |= emit.functions.failed || emit.routines.sizes.failed || (numbers && numbers->failed);
    ws_text_free(&emit.functions);
    ws_text_free(&emit.calls);
    ws_routine_set_free(&emit.routines);
    ws_function_set_free(&emit.distinct);
    return needs;
}
