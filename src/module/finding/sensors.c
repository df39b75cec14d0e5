#include "module/finding/sensors.h"

#include "module/finding/finder.h"

/* Stands for the function through which torch runs its engine, and adds no frame to a traceback. */
static PyObject *run_backward(PyObject *engine, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    ws_finder *finder = &ws_thread_finder;
    finder->backwards++;
    PyObject *result = PyObject_Vectorcall(engine, args, (size_t)count, keywords);
    finder->has_run_backward = true;
    if (!--finder->backwards && result && ws_note_backward()) Py_CLEAR(result);
    return result;
}

static PyObject *sense_backward(PyObject *Py_UNUSED(module), PyObject *engine)
{
    static PyMethodDef definition = {"run_backward", (PyCFunction)(void (*)(void))run_backward,
                                     METH_FASTCALL | METH_KEYWORDS, NULL};
    return PyCFunction_New(&definition, engine);
}

/* Modules. Calling one goes through its __call__ function's pointer to the interpreter, which is ours for a
 * time. */

static vectorcallfunc interpret;

/* Times a call that has no step yet, for the finder. */
static PyObject *call_and_time(ws_finder *finder, PyObject *key, PyObject *function, PyObject *const *args,
                               size_t count, PyObject *keywords)
{
    double start = ws_seconds();
    finder->has_run_backward = false;
    PyObject *result = interpret(function, args, count, keywords);
    if (result && finder->owner &&
        ws_steal_status(PyObject_CallMethod(finder->owner, "note_forward", "OOdiL", key, args[0],
                                            ws_seconds() - start, finder->has_run_backward,
                                            finder->iterations)))
        Py_CLEAR(result);
    return result;
}

static PyObject *call_outermost(ws_finder *finder, PyObject *function, PyObject *const *args, size_t count,
                                PyObject *keywords)
{
    int tracks_grad = ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_grad_enabled));
    if (tracks_grad || ws_are_frames_taken())
        return tracks_grad < 0 ? NULL : interpret(function, args, count, keywords);
    PyObject *key =
        PyLong_FromSize_t((uintptr_t)Py_TYPE(args[0]) * 1000003 + (uintptr_t)ws_running_instruction());
    if (!key) return NULL;
    PyObject *step = Py_XNewRef(PyDict_GetItem(finder->forwards, key));
    PyObject *result = !step             ? call_and_time(finder, key, function, args, count, keywords)
                       : step == Py_None ? interpret(function, args, count, keywords)
                                         : PyObject_Vectorcall(step, args, count, keywords);
    Py_XDECREF(step);
    Py_DECREF(key);
    return result;
}

static PyObject *call_module(PyObject *function, PyObject *const *args, size_t count, PyObject *keywords)
{
    ws_finder *finder = &ws_thread_finder;
    if (finder->modules || finder->backwards || finder->survey || finder->iteration || !ws_is_finding() ||
        !PyVectorcall_NARGS(count))
        return interpret(function, args, count, keywords);
    finder->modules++;
    PyObject *result = call_outermost(finder, function, args, count, keywords);
    finder->modules--;
    return result;
}

/* sense_modules(function, is_on), for torch.nn.Module's __call__. */
static PyObject *sense_modules(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyFunctionObject *function = NULL;
    int is_on = 0;
    if (!PyArg_ParseTuple(args, "O!p", &PyFunction_Type, &function, &is_on)) return NULL;
    if (function->vectorcall != call_module) interpret = function->vectorcall;
    function->vectorcall = is_on ? call_module : interpret;
    Py_RETURN_NONE;
}

PyMethodDef ws_sensor_functions[] = {
    {"sense_backward", sense_backward, METH_O, NULL},
    {"sense_modules", sense_modules, METH_VARARGS, NULL},
    {0},
};
