#include "passes/pipeline.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "ir/algebra.h"
#include "passes/schedule/passes.h"
#include "support/folder.h"

static void *for_each_node(const ws_graph *graph, size_t bytes)
{
    return calloc((size_t)ws_count(graph) + 1, bytes);
}

/* Tells the lowering which values have a second copy, and which of the two each is. */
static void mark_copies(ws_id count, const ws_id *firsts, const ws_id *seconds, const ws_id *kept,
                        ws_value *values)
{
    for (ws_id id = 0; id < count; id++) {
        ws_id first = kept[firsts[id]], second = seconds[id] == WS_NONE ? WS_NONE : kept[seconds[id]];
        if (first != WS_NONE) values[first].original = true;
        if (first != WS_NONE && second != WS_NONE) values[first].repeated = values[second].repeated = true;
    }
}

/* Replaces the graph, and renames the copies of each of `count` values to match. */
static bool narrow(ws_graph *graph, const ws_target *target, ws_id count, ws_id *firsts, ws_id *seconds)
{
    ws_graph narrowed = {0};
    bool *repeated = for_each_node(graph, sizeof *repeated);
    ws_id *renamed = for_each_node(graph, sizeof *renamed);
    for (ws_id id = 0; repeated && id < count; id++)
        if (seconds[id] != WS_NONE) repeated[firsts[id]] = repeated[seconds[id]] = true;
    const bool succeeded =
        repeated && renamed && ws_narrow_products(graph, target, repeated, &narrowed, renamed);
    for (ws_id id = 0; succeeded && id < count; id++) {
        firsts[id] = renamed[firsts[id]];
        if (seconds[id] != WS_NONE) seconds[id] = renamed[seconds[id]];
    }
    ws_graph_free(graph);
    *graph = narrowed;
    free(repeated);
    free(renamed);
    return succeeded;
}

/* Dumps are named for `given`, which is `graph` at its example. */
static ws_status run_passes(const ws_graph *given, const ws_graph *graph, const ws_target *target,
                            ws_schedule *schedule, ws_error *error)
{
    *schedule = (ws_schedule){.renamed = for_each_node(graph, sizeof(ws_id))};
    ws_pipeline run = {given, schedule, .error = error};
    ws_graph simple = {0}, rebuilt = {0}, *pruned = &schedule->graph;
    ws_id *firsts = NULL, *seconds = NULL, *kept = NULL;
    ws_value *values = NULL;
    if (!ws_after_pass(&run, "graph", schedule->renamed, graph)) goto done;

    /* From graph to graph. */
    if (!ws_after_pass(&run, "1-simplify", ws_simplify(graph, target, &simple, schedule->renamed), &simple))
        goto done;
    firsts = for_each_node(&simple, sizeof *firsts);
    seconds = for_each_node(&simple, sizeof *seconds);
    bool succeeded = firsts && seconds && ws_rematerialize(&simple, target, &rebuilt, firsts, seconds);
    if (!ws_after_pass(&run, "2-rematerialize", succeeded, &rebuilt)) goto done;
    succeeded = narrow(&rebuilt, target, ws_count(&simple), firsts, seconds);
    if (!ws_after_pass(&run, "3-narrow", succeeded, &rebuilt)) goto done;
    kept = for_each_node(&rebuilt, sizeof *kept);
    succeeded = kept && ws_prune(&rebuilt, pruned, kept) && (values = for_each_node(pruned, sizeof *values));
    if (!ws_after_pass(&run, "4-prune", succeeded, pruned)) goto done;
    for (ws_id id = 0; id < ws_count(graph); id++)
        schedule->renamed[id] = kept[firsts[schedule->renamed[id]]];
    mark_copies(ws_count(&simple), firsts, seconds, kept, values);

    /* Choices about each value, which show in the nests that they give. */
    succeeded = ws_choose_layouts(pruned, values) && ws_choose_inlining(pruned, target, values);
    if (!ws_after_pass(&run, "5-lower", succeeded && ws_lower(schedule, target, values), NULL)) goto done;

    /* From nests to nests. */
    if (!ws_after_pass(&run, "6-order", ws_order_nests(schedule), NULL)) goto done;
    if (!ws_after_pass(&run, "7-merge", ws_merge_loops(schedule, target), NULL)) goto done;
    succeeded = ws_call_library(schedule, target) && ws_fold_into_calls(schedule, target);
    if (!ws_after_pass(&run, "8-library", succeeded, NULL)) goto done;
    if (!ws_after_pass(&run, "9-kernels", ws_form_kernels(schedule, target), NULL)) goto done;
    succeeded = ws_place_buffers(schedule, target);
    ws_balance_tiles(schedule, target);
    ws_after_pass(&run, "schedule", succeeded, NULL);
done:
    ws_graph_free(&simple);
    ws_graph_free(&rebuilt);
    free(firsts);
    free(seconds);
    free(kept);
    free(values);
    return run.status;
}

ws_status ws_schedule_graph(const ws_graph *graph, const ws_target *target, ws_schedule *schedule,
                            ws_error *error)
{
    return run_passes(graph, graph, target, schedule, error);
}

ws_status ws_schedule_sized_graph(const ws_graph *graph, const struct ws_sizing *sizing,
                                  const ws_target *target, ws_schedule *schedule, ws_error *error)
{
    ws_graph varying = {0};
    *schedule = (ws_schedule){0};
    ws_status status = ws_vary_graph(graph, sizing, &varying, error);
    if (status == WS_OK) status = ws_algebra_status(error);
    if (status == WS_OK) status = run_passes(graph, &varying, target, schedule, error);
    ws_graph_free(&varying);
    return status;
}

/* Between passes. */

static const char *dump_folder(void)
{
    const char *folder = getenv("WHOLESTEP_DUMP_DIR");
    return folder && *folder ? folder : NULL;
}

void ws_write_dump(const ws_graph *graph, const char *ending, const ws_text *text)
{
    const char *folder = dump_folder();
    if (!folder) return;
    char name[64];
    ws_path path;
    (void)snprintf(name, sizeof name, "%016" PRIx64 ".%s", ws_graph_hash(graph), ending);
    if (ws_path_join(&path, folder, name))
        (void)ws_write_file(&path, ws_text_string(text), text->bytes.count);
}

bool ws_after_pass(ws_pipeline *run, const char *name, bool succeeded, const ws_graph *rewritten)
{
    if (!succeeded) {
        run->status = ws_fail(run->error, WS_NO_MEMORY, "out of memory while scheduling a graph");
        return false;
    }
    if ((run->status = ws_algebra_status(run->error)) != WS_OK) return false;
    if (dump_folder()) {
        ws_text text = {0};
        if (rewritten)
            ws_dump(rewritten, &text);
        else
            ws_schedule_dump(run->schedule, &text);
        ws_write_dump(run->graph, name, &text);
        ws_text_free(&text);
    }
#ifdef NDEBUG
    if (!dump_folder()) return true;
#endif
    ws_error fault;
    ws_status status = rewritten ? ws_verify(rewritten, &fault)
                                 : ws_verify_schedule(run->schedule, run->checks_may_lag, &fault);
    if (status == WS_OK) return true;
    run->status = ws_fail(run->error, status, "in the compiler's stage %s, %s", name, fault.message);
    return false;
}
