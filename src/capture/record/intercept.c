#include "capture/record/intercept.h"

#include "capture/record/modes.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"

/* From each function to (an untouched copy of it, its handler, the callers that matter or None). */
static PyObject *intercepted;

unsigned long ws_intercepted_calls;

static bool is_listening(void)
{
    return (ws_recorder.session || ws_thread_waits || ws_mode_owner) && !ws_is_inside_capture();
}

static bool is_called_by(PyObject *codes)
{
    PyFrameObject *frame = PyEval_GetFrame();
    PyObject *code = frame ? (PyObject *)PyFrame_GetCode(frame) : NULL;
    bool found = false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(codes); i++)
        found |= code == PyTuple_GET_ITEM(codes, i);
    Py_XDECREF(code);
    return found;
}

/* The handler gets the untouched function first. Replay's watcher does not follow it. */
static PyObject *call_handler(PyObject *handler, PyObject *original, PyObject *const *args, size_t count,
                              PyObject *keywords)
{
    PyObject *bound = PyMethod_New(handler, original);
    if (!bound) return NULL;
    PyThreadState_EnterTracing(PyThreadState_Get());
    PyObject *result = PyObject_Vectorcall(bound, args, count, keywords);
    PyThreadState_LeaveTracing(PyThreadState_Get());
    Py_DECREF(bound);
    return result;
}

static PyObject *call_intercepted(PyObject *function, PyObject *const *args, size_t count, PyObject *keywords)
{
    PyObject *entry = PyDict_GetItem(intercepted, function);
    PyObject *original = PyTuple_GET_ITEM(entry, 0), *callers = PyTuple_GET_ITEM(entry, 2);
    ws_intercepted_calls++;
    if (!is_listening() || (callers != Py_None && !is_called_by(callers)))
        return PyObject_Vectorcall(original, args, count, keywords);
    return call_handler(PyTuple_GET_ITEM(entry, 1), original, args, count, keywords);
}

/* intercept(function, handler, callers): `callers` is None, or a tuple of code objects. */
static PyObject *intercept(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyCFunctionObject *function = NULL;
    PyObject *handler = NULL, *callers = NULL;
    if (!PyArg_ParseTuple(args, "O!OO", &PyCFunction_Type, &function, &handler, &callers) ||
        (!intercepted && !(intercepted = PyDict_New())))
        return NULL;
    if (function->vectorcall == call_intercepted || function->m_ml->ml_flags & METH_METHOD) Py_RETURN_NONE;
    PyMethodDef *definitions = ws_allocate(2, sizeof *definitions); /* which live as long as the process */
    if (!definitions) return NULL;
    definitions[0] = definitions[1] = *function->m_ml;
    /* The interpreter calls a function with the usual flags directly, and this one means nothing here. */
    definitions[1].ml_flags |= METH_COEXIST;
    PyObject *entry = Py_BuildValue(
        "NOO", PyCFunction_NewEx(definitions, function->m_self, function->m_module), handler, callers);
    int status = entry ? PyDict_SetItem(intercepted, (PyObject *)function, entry) : -1;
    Py_XDECREF(entry);
    if (status) {
        PyMem_Free(definitions);
        return NULL;
    }
    function->m_ml = &definitions[1];
    function->vectorcall = call_intercepted;
    Py_RETURN_NONE;
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *function)
{
    PyCFunction code = PyCFunction_GetFunction(function);
    return code ? PyLong_FromSize_t((uintptr_t)code) : NULL;
}

/* Generator.set_state. A method is bound anew for each call, so its definition is what changes. */

static PyMethodDef *real_set_state;
static PyObject *set_state_handler;

static int may_be_pending(PyObject *state)
{
    ws_hiding hiding;
    ws_tensor tensor;
    if (!ws_active) return 1; /* in another thread's graph */
    if (ws_hide_modes(&hiding)) return -1;
    int found = ws_describe(state, &tensor) ? ws_state_of(ws_active, &tensor) : WS_PENDING;
    return ws_steal_bool(ws_show_modes(&hiding, found < 0 ? NULL : PyBool_FromLong(found == WS_PENDING)));
}

static PyObject *set_state(PyObject *generator, PyObject *state)
{
    int pending = is_listening() ? may_be_pending(state) : 0;
    if (pending <= 0) return pending ? NULL : real_set_state->ml_meth(generator, state);
    PyObject *original = PyCFunction_New(real_set_state, generator);
    PyObject *result = original ? call_handler(set_state_handler, original, &state, 1, NULL) : NULL;
    Py_XDECREF(original);
    return result;
}

static PyObject *intercept_set_state(PyObject *Py_UNUSED(module), PyObject *args)
{
    static PyMethodDef definition;
    PyMethodDescrObject *method = NULL;
    PyObject *handler = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &PyMethodDescr_Type, &method, &handler)) return NULL;
    if (method->d_method->ml_flags != METH_O) return PyErr_Format(PyExc_ImportError, "set_state has changed");
    Py_XSETREF(set_state_handler, Py_NewRef(handler));
    if (real_set_state) Py_RETURN_NONE;
    definition = *(real_set_state = method->d_method);
    definition.ml_meth = set_state;
    method->d_method = &definition;
    Py_RETURN_NONE;
}

/* DLPack's table of C functions, which libraries find on the tensor's class. */

static const ws_dl_exchange *real_exchange;
static PyObject *exchange_handler;

static int announce_export(void *tensor)
{
    return is_listening() ? ws_steal_status(PyObject_CallOneArg(exchange_handler, tensor)) : 0;
}

static int to_managed(void *tensor, void *out)
{
    return announce_export(tensor) ? -1 : real_exchange->to_managed(tensor, out);
}

static int describe(void *tensor, void *out)
{
    return announce_export(tensor) ? -1 : real_exchange->describe(tensor, out);
}

/* Returns a capsule to take the place of torch's. */
static PyObject *intercept_dlpack(PyObject *Py_UNUSED(module), PyObject *handler)
{
    static ws_dl_exchange table;
    table = *(real_exchange = ws_dlpack_exchange());
    table.to_managed = to_managed;
    table.describe = describe;
    if (table.minor > WS_DLPACK_MINOR) table.minor = WS_DLPACK_MINOR;
    Py_XSETREF(exchange_handler, Py_NewRef(handler));
    return PyCapsule_New(&table, "dlpack_exchange_api", NULL);
}

PyMethodDef ws_intercept_functions[] = {
    {"intercept", intercept, METH_VARARGS, NULL},
    {"intercept_set_state", intercept_set_state, METH_VARARGS, NULL},
    {"intercept_dlpack", intercept_dlpack, METH_O, NULL},
    {"address_of", address_of, METH_O, NULL},
    {0},
};
