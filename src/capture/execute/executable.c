#include "capture/execute/executable.h"

#include <structmember.h>

#include "capture/torch/device.h"

static void executable_dealloc(ws_executable *executable)
{
    if (executable->code) executable->backend->free(executable->code);
    ws_graph_free(&executable->graph);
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

ws_executable *ws_find_executable(PyObject *programs, const ws_graph *graph)
{
    PyObject **items = PySequence_Fast_ITEMS(programs);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(programs); i++) {
        PyObject *found = items[i];
        if (!ws_graph_equal(&((ws_executable *)found)->graph, graph)) continue;
        memmove((void *)(items + 1), (void *)items, (size_t)i * sizeof *items);
        return (ws_executable *)(items[0] = found);
    }
    return NULL;
}

ws_executable *ws_build_executable(const ws_session *session, const ws_graph *graph, ws_status *built,
                                   ws_error *error)
{
    ws_executable *executable = (ws_executable *)PyType_GenericAlloc(&ws_executable_type, 0);
    if (!executable) return NULL;
    executable->backend = ws_backend_of(executable->device = session->placement.device);
    if (ws_graph_copy(&executable->graph, graph)
            ? executable->backend->build(executable, session, built, error)
            : ws_no_memory())
        Py_CLEAR(executable);
    return executable;
}

PyObject *ws_describe_buffers(const ws_buffer *buffers, int count, int device)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        const ws_buffer *buffer = &buffers[i];
        PyObject *item =
            Py_BuildValue("NsNN", ws_memory_object(buffer->data, ws_span(buffer), device),
                          ws_dtypes[buffer->dtype].name, ws_integers(buffer->shape.sizes, buffer->shape.rank),
                          ws_integers(buffer->strides, buffer->shape.rank));
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

typedef struct {
    const ws_fallible_node *delegates;
    int device;
} delegation;

static bool call_delegate(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                          const ws_buffer *results, int result_count)
{
    PyGILState_STATE state = PyGILState_Ensure();
    const delegation *from = host;
    int status =
        ws_steal_status(PyObject_CallFunction(ws_py_running.run_delegate, "ONN", from->delegates[slot].object,
                                              ws_describe_buffers(operands, operand_count, from->device),
                                              ws_describe_buffers(results, result_count, from->device)));
    PyErr_Clear(); /* the interpreter will meet it again, in program order */
    PyGILState_Release(state);
    return !status;
}

int ws_run_executable(ws_executable *executable, void *const *buffers, const double *scalars,
                      const ws_fallible_node *delegates, ws_status *outcome)
{
    ws_bindings bindings = {.buffers = buffers,
                            .scalars = scalars,
                            .delegate = call_delegate,
                            .host = &(delegation){delegates, executable->device}};
    *outcome = WS_NODE_FAILED;
    return executable->code ? executable->backend->run(executable, &bindings, outcome) : 0;
}
