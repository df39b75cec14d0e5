#include "capture/execute/executable.h"

#include <structmember.h>

#include "capture/execute/delegates.h"

enum { LEAD_FOR_FIXED_SIZES = 256, RUNS_BEFORE_RETUNING = 8 };

static void executable_dealloc(ws_executable *executable)
{
    if (executable->code) executable->backend->free(executable->code);
    ws_graph_free(&executable->graph);
    ws_family_free(&executable->family);
    Py_XDECREF(executable->notes);
    PyMem_Free(executable->seconds);
    Py_TYPE(executable)->tp_free(executable);
}

static PyMemberDef members[] = {{"notes", T_OBJECT, offsetof(ws_executable, notes), 0, NULL},
                                {"runs", T_LONGLONG, offsetof(ws_executable, runs), READONLY, NULL},
                                {0}};

PyTypeObject ws_executable_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Program",
    .tp_basicsize = sizeof(ws_executable),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)executable_dealloc,
    .tp_members = members,
};

static size_t symbol_bytes(const ws_executable *executable)
{
    return (size_t)executable->family.sizing.symbol_count * sizeof(int64_t);
}

/* Sets the family's symbols. */
static bool serves(ws_executable *executable, const ws_graph *graph)
{
    ws_family *family = &executable->family;
    if (graph->nodes.count != executable->graph.nodes.count ||
        graph->numbers.count != executable->graph.numbers.count || !ws_solve(family, graph->numbers.items))
        return false;
    WS_EACH (variable, family->sizing.variables)
        if (family->model.roles.items[variable->at] & WS_SIZE &&
            family->model.numbers.items[variable->at] < 1)
            return false;
    ws_take_graph(&(ws_cursor){&family->model, 0}, &executable->graph);
    return ws_graph_equal(&executable->graph, graph) &&
           executable->backend->fits(executable->code, family->symbols);
}

/* Lower is better. The fewer symbols code has, the more of its sizes are constants. */
static int rank_of(const ws_executable *executable)
{
    const ws_family *family = &executable->family;
    return family->sizing.symbol_count +
           (executable->backend->is_tuned_for(executable->code, family->symbols) ? 0 : WS_MAX_SYMBOLS);
}

ws_executable *ws_find_executable(PyObject *programs, const ws_graph *graph, int64_t *symbols)
{
    PyObject **items = PySequence_Fast_ITEMS(programs);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(programs); i++) {
        ws_executable *found = (ws_executable *)items[i];
        if (found->family.is_fitted || !ws_graph_equal(&found->graph, graph)) continue;
        memmove((void *)(items + 1), (void *)items, (size_t)i * sizeof *items);
        items[0] = (PyObject *)found;
        return found;
    }
    ws_executable *best = NULL; /* the oldest of equals, which is tuned for the smallest sizes */
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(programs); i++) {
        ws_executable *found = (ws_executable *)items[i];
        if (found->family.is_fitted && serves(found, graph) && (!best || rank_of(found) <= rank_of(best)))
            best = found;
    }
    if (best) memcpy(symbols, best->family.symbols, symbol_bytes(best));
    return best;
}

ws_executable *ws_build_executable(const ws_session *session, const ws_graph *graph, const ws_family *family,
                                   ws_status *built, ws_error *error)
{
    ws_executable *executable = (ws_executable *)PyType_GenericAlloc(&ws_executable_type, 0);
    if (!executable) return NULL;
    executable->backend = ws_backend_of(executable->device = session->placement.device);
    bool is_ready =
        ws_graph_copy(&executable->graph, graph) && (!family || ws_copy_family(&executable->family, family));
    if (is_ready && family) ws_take_graph(&(ws_cursor){&executable->family.model, 0}, &executable->graph);
    if (is_ready ? executable->backend->build(executable, session, built, error) : ws_no_memory())
        Py_CLEAR(executable);
    return executable;
}

static bool is_commonest(const ws_executable *executable, const int64_t *symbols)
{
    return !memcmp(executable->commonest, symbols, symbol_bytes(executable));
}

static void count_run(ws_executable *executable, const int64_t *symbols)
{
    for (int i = 0; i < executable->family.sizing.symbol_count; i++) {
        executable->least[i] = executable->runs ? ws_min(executable->least[i], symbols[i]) : symbols[i];
        executable->greatest[i] = executable->runs ? ws_max(executable->greatest[i], symbols[i]) : symbols[i];
    }
    if (!executable->lead) memcpy(executable->commonest, symbols, symbol_bytes(executable));
    executable->lead += !is_commonest(executable, symbols) ? -1 : executable->lead < LEAD_FOR_FIXED_SIZES;
    executable->untuned += executable->untuned < RUNS_BEFORE_RETUNING &&
                           !executable->backend->is_tuned_for(executable->code, symbols);
}

ws_wish ws_wish_of(const ws_executable *executable, const int64_t *symbols)
{
    if (executable->lead == LEAD_FOR_FIXED_SIZES && is_commonest(executable, symbols))
        return WS_WANTS_FIXED_SIZES;
    return executable->untuned == RUNS_BEFORE_RETUNING &&
                   !executable->backend->is_tuned_for(executable->code, symbols)
               ? WS_WANTS_RETUNING
               : WS_CONTENT;
}

int ws_run_executable(ws_executable *executable, void *const *buffers, const double *scalars,
                      const int64_t *symbols, const ws_fallible_node *delegates, ws_status *outcome)
{
    if (executable->family.is_fitted) count_run(executable, symbols);
    ws_bindings bindings = {.buffers = buffers,
                            .scalars = scalars,
                            .symbols = symbols,
                            .delegate = ws_call_delegate,
                            .host = &(ws_delegation){delegates}};
    *outcome = WS_NODE_FAILED;
    return executable->code ? executable->backend->run(executable, &bindings, outcome) : 0;
}
