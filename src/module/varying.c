#include "module/varying.h"

/* Three sets of sizes are often all that there are: training, a short last batch and evaluation. */
enum { SUSPICIOUS_EXAMPLES = 3, REPEATS_OF_FEW = 3, MOST_REFUSALS = 4 };

static const ws_example *describe(ws_varying *varying, const ws_graph *graph)
{
    ws_example_clear(&varying->scratch);
    ws_add_graph(&varying->scratch, graph, WS_GIVEN);
    return varying->scratch.failed ? NULL : &varying->scratch;
}

static ws_graph_family *family_of(ws_varying *varying, const ws_example *example)
{
    ws_graph_family *oldest = varying->families;
    for (ws_graph_family *one = oldest; one < varying->families + WS_GRAPH_FAMILIES; one++) {
        if (one->family.count && ws_same_skeleton(&one->family.model, example)) return one;
        if (one->call < oldest->call) oldest = one;
    }
    ws_family_free(&oldest->family);
    *oldest = (ws_graph_family){.call = 0};
    return oldest;
}

ws_verdict ws_note_graph(ws_varying *varying, const ws_graph *graph, int64_t call)
{
    const ws_example *example = describe(varying, graph);
    ws_graph_family *one = varying->latest = example ? family_of(varying, example) : NULL;
    if (!one) return WS_SEEMS_FIXED;
    one->call = call;
    if (one->refusals >= MOST_REFUSALS) return WS_SEEMS_FIXED;
    ws_family *family = &one->family;
    bool was_foretold = ws_predict(family, example->numbers.items);
    bool is_new = ws_add_to_family(family, example);
    one->repeats = is_new ? 0 : one->repeats + 1;
    if (is_new && family->count >= WS_ENOUGH_EXAMPLES) (void)ws_fit_family(family);
    if (family->is_fitted) return was_foretold ? WS_VARIES_SO : WS_MAY_VARY;
    return family->count == SUSPICIOUS_EXAMPLES && one->repeats < REPEATS_OF_FEW ? WS_MAY_VARY
                                                                                 : WS_SEEMS_FIXED;
}

bool ws_refit_with(ws_varying *varying, ws_family *family, const ws_graph *graph)
{
    const ws_example *example = describe(varying, graph);
    if (example) (void)ws_add_to_family(family, example);
    return example && ws_fit_family(family);
}

void ws_varying_free(ws_varying *varying)
{
    for (int i = 0; i < WS_GRAPH_FAMILIES; i++)
        ws_family_free(&varying->families[i].family);
    ws_example_free(&varying->scratch);
}
