#include "capture/session/fallible.h"

#include "capture/torch/device.h"

ws_id ws_checked_source(const ws_graph *graph, ws_id check)
{
    ws_id source = ws_operand(graph, check, 0);
    while (ws_op_of(graph, source) == WS_VIEW)
        source = ws_operand(graph, source, 0);
    return source;
}

bool ws_holds_for_all(const ws_graph *graph, ws_id input, const void *data, const int64_t *limits)
{
    const int64_t *sizes = ws_sizes(graph, input), *strides = ws_attrs(graph, input) + 1;
    bool is_bool = ws_dtype_of(graph, input) == WS_BOOL;
    int64_t index[WS_MAX_RANK] = {0}, offset = 0;
    for (int64_t left = ws_elements(graph, input); left > 0; left--) {
        int64_t value = is_bool ? ((const uint8_t *)data)[offset] : ((const int64_t *)data)[offset];
        if ((value < limits[0] || value >= limits[1]) && value != limits[2]) return false;
        for (int axis = ws_at(graph, input)->rank - 1; axis >= 0; axis--) {
            offset += strides[axis];
            if (++index[axis] < sizes[axis]) break;
            offset -= strides[axis] * sizes[axis];
            index[axis] = 0;
        }
    }
    return true;
}

static bool is_known_to_hold(ws_session *session, ws_id check)
{
    const ws_graph *graph = &session->graph;
    const int64_t *limits = ws_attrs(graph, check);
    ws_id source = ws_checked_source(graph, check);
    if (ws_op_of(graph, source) == WS_IOTA) return limits[0] <= 0 && ws_elements(graph, source) <= limits[1];
    if (ws_op_of(graph, source) != WS_INPUT || session->slots.items[ws_attrs(graph, source)[0]].device)
        return false;
    if (ws_holds_for_all(graph, source, session->slots.items[ws_attrs(graph, source)[0]].data, limits))
        return true;
    session->flush_soon = WS_BAD_INDEX;
    return false;
}

static void note_possible_failure(ws_session *session)
{
    session->may_fail = true;
    ws_map_clear(&session->journaled);
}

int ws_add_delegate(ws_session *session, ws_id node, PyObject *function, bool communicates)
{
    const ws_node *at = ws_at(&session->graph, node);
    session->graph.numbers.items[at->numbers_at + at->rank] =
        (int64_t)session->delegates.count; /* its slot */
    if (!WS_PUSH(session->delegates, (ws_fallible_node){node, function, communicates})) return ws_no_memory();
    Py_INCREF(function);
    note_possible_failure(session);
    return 0;
}

static int await_precheck(ws_session *session, ws_id node, bool is_on_host)
{
    ws_waiting_node waiting = {node, is_on_host};
    return session->runner->is_symbolic || WS_PUSH(session->prechecks.waiting, waiting) ? 0 : ws_no_memory();
}

int ws_add_check(ws_session *session, ws_id node, PyObject *failure, bool is_on_host)
{
    if (!WS_PUSH(session->checks, (ws_fallible_node){node, failure, false})) return ws_no_memory();
    Py_INCREF(failure);
    if (is_known_to_hold(session, node)) return 0;
    note_possible_failure(session);
    return await_precheck(session, node, is_on_host);
}

int ws_add_operator(ws_session *session, ws_id node, PyObject *delegate)
{
    session->costs.delegates++;
    PyObject *found = PyObject_CallFunction(ws_py_reports.locate, "sO", "{}", delegate);
    bool failed = !found || ws_append_item(&session->delegated, found) ||
                  ws_add_delegate(session, node, delegate, false);
    Py_XDECREF(found);
    int can_fail = failed ? -1 : ws_steal_bool(PyObject_GetAttr(delegate, ws_names.can_fail));
    return can_fail > 0 ? await_precheck(session, node, true) : can_fail;
}

void ws_forget_fallibles(ws_session *session, ws_id first)
{
    while (session->checks.count && session->checks.items[session->checks.count - 1].node >= first)
        Py_DECREF(session->checks.items[--session->checks.count].object);
    while (session->delegates.count && session->delegates.items[session->delegates.count - 1].node >= first)
        Py_DECREF(session->delegates.items[--session->delegates.count].object);
    session->prechecks.waiting.count = 0;
    ws_map_clear(&session->prechecks.computed);
}

/* Only an object's first change after a fallible node is journaled: more would keep tensors alive. */
static bool needs_entry(const ws_session *session, PyObject *object)
{
    return session->may_fail && ws_map_get(&session->journaled, object) < 0;
}

/* Steals `undo`, which may be NULL, and which keeps `object` alive. */
static int add_entry(ws_session *session, PyObject *object, PyObject *undo)
{
    if (!undo) return -1;
    if (!WS_PUSH(session->journal, (ws_change){ws_count(&session->graph), undo})) {
        Py_DECREF(undo);
        return ws_no_memory();
    }
    return !object || ws_map_put(&session->journaled, object, 0) ? 0 : ws_no_memory();
}

int ws_journal_undo(ws_session *session, PyObject *undo)
{
    return add_entry(session, NULL, Py_NewRef(undo));
}

PyObject *ws_rewinding(PyObject *generator)
{
    PyObject *state = PyObject_CallMethodNoArgs(generator, ws_names.get_state);
    return state ? Py_BuildValue("NN", PyObject_GetAttr(generator, ws_names.set_state), state) : NULL;
}

static int journal_state(ws_session *session, PyObject *generator)
{
    return add_entry(session, generator, ws_rewinding(generator));
}

int ws_journal_generator(ws_session *session, PyObject *generator)
{
    if (!needs_entry(session, generator)) return 0;
    int status = journal_state(session, generator);
    if (status || !ws_gpus_in_use || generator != ws_py_torch.default_generator) return status;
    PyObject *others = PyObject_CallNoArgs(ws_py_gpu.gpu_generators);
    for (Py_ssize_t i = 0; others && !status && i < PyTuple_GET_SIZE(others); i++)
        status = journal_state(session, PyTuple_GET_ITEM(others, i));
    return ws_steal_status(others) ? -1 : status;
}

int ws_journal_new_key(ws_session *session, PyObject *dict, PyObject *key)
{
    return session->may_fail ? add_entry(session, NULL, PyTuple_Pack(3, ws_py_builtins.delitem, dict, key))
                             : 0;
}

int ws_journal_grad(ws_session *session, PyObject *tensor)
{
    if (!needs_entry(session, tensor)) return 0;
    PyObject *old = PyObject_GetAttr(tensor, ws_names.grad);
    return add_entry(session, tensor,
                     Py_BuildValue("OOON", ws_py_builtins.setattr, tensor, ws_names.grad, old));
}

int ws_roll_back(ws_session *session, ws_id failed)
{
    for (size_t i = session->journal.count; i-- && session->journal.items[i].position > failed;) {
        PyObject *undo = session->journal.items[i].undo;
        PyObject **items = PySequence_Fast_ITEMS(undo);
        if (ws_steal_status(
                PyObject_Vectorcall(items[0], items + 1, (size_t)PyTuple_GET_SIZE(undo) - 1, NULL)))
            return -1;
    }
    return 0;
}

void ws_raise_check(const ws_session *session, ws_id failed)
{
    for (size_t i = 0; i < session->checks.count; i++) {
        PyObject *failure = session->checks.items[i].object;
        if (session->checks.items[i].node != failed) continue;
        PyObject *whole = PyObject_CallMethod(failure, "spelled_out", NULL);
        if (whole) PyErr_SetObject(PyTuple_GET_ITEM(whole, 0), PyTuple_GET_ITEM(whole, 1));
        Py_XDECREF(whole);
    }
}
