/* The Python type of a compiled function. */
#include "module/contents.h"
#include <structmember.h>

#include "module/finding/finder.h"
#include "module/runner.h"

static PyObject *step_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"function", "fullgraph", "interpret_only", NULL};
    PyObject *function = NULL;
    int fullgraph = 0, interpret_only = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|pp", keywords, &function, &fullgraph, &interpret_only))
        return NULL;
    ws_compiled_function *step = (ws_compiled_function *)type->tp_alloc(type, 0);
    if (!step) return NULL;
    step->function = Py_NewRef(function);
    step->runner.fullgraph = (char)fullgraph;
    step->interpret_only = (char)interpret_only;
    if (ws_make_runner(&step->runner)) Py_CLEAR(step);
    return (PyObject *)step;
}

static int step_traverse(ws_compiled_function *step, visitproc visit, void *arg)
{
    Py_VISIT(step->function);
    Py_VISIT(step->observer);
    Py_VISIT(step->breaks);
    Py_VISIT(step->delegated);
    int status = ws_traverse_replayer(&step->replayer, visit, arg);
    return status ? status : ws_traverse_sites(&step->regions.root, visit, arg);
}

static int step_clear(ws_compiled_function *step)
{
    Py_CLEAR(step->function);
    Py_CLEAR(step->observer);
    ws_clear_replayer(&step->replayer);
    ws_clear_regions(&step->regions);
    Py_CLEAR(step->breaks);
    Py_CLEAR(step->delegated);
    return 0;
}

static void step_dealloc(ws_compiled_function *step)
{
    PyObject_GC_UnTrack(step);
    step_clear(step);
    Py_XDECREF(step->runner.programs);
    Py_XDECREF(step->runner.side_programs);
    ws_policy_free(&step->policy);
    ws_varying_free(&step->varying);
    Py_TYPE(step)->tp_free(step);
}

#define FIELD(name, type, field, flags) {"_" name, type, offsetof(ws_compiled_function, field), flags, NULL}
#define SETTING(name, type) FIELD(#name, type, name, 0)
#define FIGURE(name, type) FIELD(#name, type, name, READONLY)
static PyMemberDef members[] = {
    SETTING(disabled, T_BOOL),
    SETTING(observer, T_OBJECT),
    SETTING(calls_to_observe, T_INT),
    SETTING(compiles_at_once, T_BOOL),
    FIELD("is_dry_run", T_BOOL, runner.is_symbolic, 0),
    SETTING(replays_whole, T_BOOL),
    SETTING(replays_regions, T_BOOL),
    FIELD("replay_refusal", T_OBJECT, replayer.refusal, READONLY),
    FIELD("replays", T_LONGLONG, replayer.replays, READONLY),
    FIELD("watches", T_LONGLONG, replayer.watches, READONLY),
    FIELD("programs", T_OBJECT, runner.programs, READONLY),
    FIELD("fullgraph", T_BOOL, runner.fullgraph, READONLY),
    FIELD("eager_seconds", T_DOUBLE, signature.eager, READONLY),
    FIELD("recorded_seconds", T_DOUBLE, signature.recorded, READONLY),
    FIELD("prefers_eager", T_BOOL, signature.prefers_eager, READONLY),
    FIELD("is_cold", T_BOOL, signature.is_cold, READONLY),
    FIELD("is_nominal", T_BOOL, policy.is_nominal, READONLY),
    FIGURE(function, T_OBJECT),
    FIGURE(interpret_only, T_BOOL),
    FIGURE(calls, T_LONGLONG),
    FIGURE(compiles, T_LONGLONG),
    FIGURE(graphs, T_INT),
    FIGURE(breaks, T_OBJECT),
    FIGURE(delegated, T_OBJECT),
    FIGURE(ran_eagerly, T_BOOL),
    FIGURE(compile_seconds, T_DOUBLE),
    FIGURE(call_seconds, T_DOUBLE),
    FIGURE(program_seconds, T_DOUBLE),
    {0},
};

/* The regions that the latest call replayed, and why other calls are not regions. */
static PyObject *list_regions(ws_compiled_function *step, PyObject *Py_UNUSED(ignored))
{
    PyObject *lists = Py_BuildValue("[][]");
    if (lists && step->regions.are_on &&
        ws_list_sites(&step->regions.root, step->calls, PyTuple_GET_ITEM(lists, 0),
                      PyTuple_GET_ITEM(lists, 1)))
        Py_CLEAR(lists);
    return lists;
}

static PyMethodDef methods[] = {{"_list_regions", (PyCFunction)list_regions, METH_NOARGS, NULL}, {0}};

PyTypeObject ws_step_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Step",
    .tp_basicsize = sizeof(ws_compiled_function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = step_new,
    .tp_call = (ternaryfunc)ws_call_beside_finder,
    .tp_traverse = (traverseproc)step_traverse,
    .tp_clear = (inquiry)step_clear,
    .tp_dealloc = (destructor)step_dealloc,
    .tp_members = members,
    .tp_methods = methods,
};
