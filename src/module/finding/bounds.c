#include "module/finding/bounds.h"
#include <structmember.h>

enum { LONGEST_PERIOD = 256 };
static const double TRUSTED_SHARE = 0.1;

/* Some decorators give each function that they wrap a renamed copy of their wrapper's code. */
static bool are_copies(PyObject *first, PyObject *second)
{
    return PyCode_Check(first) && PyCode_Check(second) &&
           ((PyCodeObject *)first)->co_linetable == ((PyCodeObject *)second)->co_linetable &&
           ((PyCodeObject *)first)->co_name == ((PyCodeObject *)second)->co_name;
}

bool ws_is_at(const ws_call_place *place, const PyCodeObject *caller, PyObject *callee)
{
    if (place->caller != (const PyObject *)caller) return false;
    if (place->callee == callee || are_copies(place->callee, callee)) return true;
    /* An attribute's setter is bound anew each time. */
    return (Py_IS_TYPE(callee, Py_TYPE(ws_py_torch.get_data)) &&
            PyObject_RichCompareBool(place->callee, callee, Py_EQ) > 0);
}

bool ws_is_on_probation(ws_bounds *bounds)
{
    if (!bounds->found_at) bounds->found_at = ws_seconds();
    if (bounds->calls_to_time) return bounds->calls_to_time--;
    if (bounds->eager.seconds >= bounds->earning_seconds ||
        (bounds->is_trusted && bounds->eager.seconds >= TRUSTED_SHARE * (ws_seconds() - bounds->found_at)))
        bounds->earning_seconds = 0;
    return bounds->earning_seconds > 0;
}

int ws_expects_update(ws_bounds *bounds)
{
    if (!bounds->parameter || bounds->parameter == Py_None) return 1;
    PyObject *version = PyObject_GetAttr(bounds->parameter, ws_names._version);
    if (!version) return -1;
    if (PyLong_AsLong(version) != bounds->version) {
        /* One short period, as at the end of an epoch, is not the rule. */
        bounds->period =
            bounds->since_update > bounds->period || bounds->since_update == bounds->latest_period
                ? bounds->since_update
                : bounds->period;
        bounds->latest_period = bounds->since_update;
        bounds->since_update = 0;
        bounds->version = PyLong_AsLong(version);
    }
    Py_DECREF(version);
    bounds->since_update += bounds->since_update < LONGEST_PERIOD;
    return bounds->since_update >= (bounds->period ? bounds->period : LONGEST_PERIOD);
}

static int traverse(ws_bounds *bounds, visitproc visit, void *arg)
{
    Py_VISIT(bounds->step);
    Py_VISIT(bounds->parameter);
    return 0;
}

static void dealloc(ws_bounds *bounds)
{
    PyObject_GC_UnTrack(bounds);
    PyObject *owned[] = {bounds->step,         bounds->parameter,  bounds->begin.caller,
                         bounds->begin.callee, bounds->end.caller, bounds->end.callee};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(owned); i++)
        Py_XDECREF(owned[i]);
    Py_TYPE(bounds)->tp_free(bounds);
}

#define FIELD(name, type, field) {name, type, offsetof(ws_bounds, field), 0, NULL}
#define MEMBER(name, type) FIELD(#name, type, name)
static PyMemberDef members[] = {
    MEMBER(step, T_OBJECT),
    FIELD("begin_caller", T_OBJECT, begin.caller),
    FIELD("begin_callee", T_OBJECT, begin.callee),
    MEMBER(line, T_INT),
    MEMBER(backwards, T_INT),
    FIELD("end_caller", T_OBJECT, end.caller),
    FIELD("end_callee", T_OBJECT, end.callee),
    MEMBER(endings, T_INT),
    MEMBER(ends_with_call, T_BOOL),
    MEMBER(calls, T_INT),
    MEMBER(late_calls, T_INT),
    MEMBER(parameter, T_OBJECT),
    MEMBER(misses, T_INT),
    MEMBER(calls_to_time, T_INT),
    MEMBER(earning_seconds, T_DOUBLE),
    MEMBER(is_trusted, T_BOOL),
    FIELD("eager_seconds", T_DOUBLE, eager.seconds),
    FIELD("eager_calls", T_LONGLONG, eager.calls),
    FIELD("compiled_seconds", T_DOUBLE, compiled.seconds),
    FIELD("compiled_calls", T_LONGLONG, compiled.calls),
    {0},
};

PyTypeObject ws_bounds_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Bounds",
    .tp_basicsize = sizeof(ws_bounds),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)dealloc,
    .tp_members = members,
};
