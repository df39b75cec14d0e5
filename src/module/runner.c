/* A step's programs: finding, building and running them. */
#include "module/function.h"

#include <structmember.h>

#include "capture/execute/cuda.h"
#include "capture/execute/measure.h"

enum { MOST_PROGRAMS = 64 };
/* Below this, other threads would gain less from the GIL than we could lose in waiting to get it back. */
enum { WORTH_RELEASING_THE_GIL = 2000000 };

static void compiled_dealloc(ws_executable *compiled)
{
    if (compiled->program) ws_program_free(compiled->program);
    ws_gpu_code_free(compiled->gpu);
    ws_graph_free(&compiled->graph);
    Py_XDECREF(compiled->notes);
    PyMem_Free(compiled->seconds);
    Py_TYPE(compiled)->tp_free(compiled);
}

static PyMemberDef members[] = {{"notes", T_OBJECT, offsetof(ws_executable, notes), 0, NULL},
                                {"runs", T_LONGLONG, offsetof(ws_executable, runs), READONLY, NULL},
                                {0}};

PyTypeObject ws_executable_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Program",
    .tp_basicsize = sizeof(ws_executable),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)compiled_dealloc,
    .tp_members = members,
};

/* Borrowed. */
static ws_executable *find(PyObject *programs, const ws_graph *graph)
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

ws_executable *ws_find_compiled(PyObject *programs, const ws_graph *graph)
{
    ws_executable *found = find(programs, graph);
    return found && (found->program || found->gpu) ? (ws_executable *)Py_NewRef(found) : NULL;
}

/* At least 1, or -1. */
static int thread_count(void)
{
    PyObject *threads = PyObject_CallNoArgs(ws_host.get_num_threads);
    int count = threads ? (int)PyLong_AsLong(threads) : -1;
    Py_XDECREF(threads);
    return count;
}

static int build(ws_session *session, PyObject *programs, ws_executable *compiled)
{
    ws_compiled_function *step = session->step;
    ws_error error = {0};
    ws_target target;
    if (ws_host_target(&target, &error) != WS_OK) {
        PyErr_Format(PyExc_ValueError, "%s", error.message);
        return -1;
    }
    if ((target.threads = thread_count()) < 0) return -1;
    PyObject *announcement = PyObject_CallOneArg(ws_host.announce_build, (PyObject *)step);
    if (!announcement) return -1;
    double start = ws_seconds();
    ws_status status = WS_OK;
    if (!session->placement.device) {
        PyThreadState *thread = PyEval_SaveThread();
        status = ws_program_compile_for(&compiled->graph, &target, &compiled->program, &error);
        PyEval_RestoreThread(thread);
    } else if (ws_build_for_gpu(session, compiled, &status, &error)) {
        Py_DECREF(announcement);
        return -1;
    }
    double seconds = ws_seconds() - start;
    ws_note_build(&step->policy, &compiled->graph, seconds);
    session->costs.builds++;
    session->costs.building += seconds;
    step->compile_seconds += seconds;
    step->compiles += status == WS_OK && programs == step->programs;
    if (status != WS_OK) compiled->program = NULL;
    int failed = ws_steal_status(PyObject_CallOneArg(announcement, status == WS_OK ? Py_True : Py_False));
    Py_DECREF(announcement);
    if (failed || PyList_Insert(programs, 0, (PyObject *)compiled) ||
        PyList_SetSlice(programs, MOST_PROGRAMS, PY_SSIZE_T_MAX, NULL))
        return -1;
    return ws_steal_status(PyObject_CallFunction(ws_host.report_build, "Oiiy", step, status == WS_OK,
                                                 status == WS_NO_COMPILER, error.message));
}

static ws_executable *compile(ws_session *session, PyObject *programs, const ws_graph *graph)
{
    ws_executable *compiled = (ws_executable *)PyType_GenericAlloc(&ws_executable_type, 0);
    if (compiled &&
        ((ws_graph_copy(&compiled->graph, graph) ? build(session, programs, compiled) : ws_no_memory()) ||
         !(compiled->program || compiled->gpu)))
        Py_CLEAR(compiled);
    return compiled;
}

ws_executable *ws_compile_if_worthwhile(ws_session *session)
{
    ws_compiled_function *step = session->step;
    const ws_graph *graph = &session->graph;
    bool at_once = step->compiles_at_once || (session->in_step && ws_may_compile_update(&step->policy));
    if (step->interpret_only || find(step->programs, graph) ||
        !(at_once || ws_should_compile(&step->policy, session->signature, graph, false)))
        return NULL;
    return compile(session, step->programs, graph);
}

ws_executable *ws_compile_side_graph(ws_session *session, const ws_graph *graph)
{
    ws_compiled_function *step = session->step;
    if (step->interpret_only || find(step->side_programs, graph) ||
        !ws_should_compile(&step->policy, session->signature, graph, true))
        return NULL;
    return compile(session, step->side_programs, graph);
}

int ws_run_compiled(ws_executable *compiled, ws_bindings *bindings, ws_status *outcome)
{
    if (!compiled->program) {
        *outcome = WS_NODE_FAILED; /* a GPU's code may have been rejected */
        compiled->runs++;
        return compiled->gpu ? ws_run_on_gpu(compiled->gpu, bindings, outcome) : 0;
    }
    if ((bindings->threads = thread_count()) < 0) return -1;
    ws_begin_measuring(compiled, bindings);
    PyThreadState *thread =
        ws_program_work(compiled->program) < WORTH_RELEASING_THE_GIL ? NULL : PyEval_SaveThread();
    *outcome = ws_program_run(compiled->program, bindings);
    if (thread) PyEval_RestoreThread(thread);
    ws_end_measuring(compiled, bindings, *outcome);
    return 0;
}
