/* The module wholestep._core. python/wholestep/_core.pyi describes it. */
#include "capture/execute/cuda.h"
#include "capture/execute/executable.h"
#include "capture/flush/waiting.h"
#include "capture/record/backward.h"
#include "capture/record/collective.h"
#include "capture/record/intercept.h"
#include "capture/record/modes.h"
#include "capture/record/optimizer.h"
#include "capture/record/optimizer_table.h"
#include "capture/session/recorder.h"
#include "capture/tape/derivative.h"
#include "capture/tape/tape.h"
#include "capture/tape/unwinding.h"
#include "capture/torch/interrupts.h"
#include "capture/torch/masks.h"
#include "capture/torch/threads.h"
#include "kernels/cpu/onednn.h"
#include "module/contents.h"
#include "module/finding/finder.h"
#include "module/finding/sensors.h"

WS_DEFINE_TABLE(step, WS_STEP_TABLE)

/* Once every table of python/wholestep/seam.py is bound. */
static PyObject *start(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    ws_default_runner = &((ws_compiled_function *)ws_py_step.orphans)->runner;
    return ws_intern_names() || ws_bind_dlpack() ? NULL : Py_NewRef(Py_None);
}

static PyObject *active_step(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return Py_NewRef(ws_active ? (PyObject *)ws_step_of(ws_active) : Py_None);
}

static PyObject *is_recording(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(ws_active != NULL);
}

static PyObject *may_fail(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(ws_active && ws_active->may_fail);
}

static PyObject *open_onednn(PyObject *Py_UNUSED(module), PyObject *path)
{
    PyObject *encoded = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&encoded)) return NULL;
    ws_error error;
    ws_status status = ws_onednn_open(PyBytes_AS_STRING(encoded), &error);
    Py_DECREF(encoded);
    return status == WS_OK ? PyUnicode_FromString(ws_onednn_version())
                           : PyErr_Format(PyExc_OSError, "%s", error.message);
}

static PyObject *choose_onednn(PyObject *Py_UNUSED(module), PyObject *path)
{
    PyObject *encoded = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&encoded)) return NULL;
    bool kept = ws_onednn_choose(PyBytes_AS_STRING(encoded));
    Py_DECREF(encoded);
    return kept ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *as_method(PyObject *Py_UNUSED(module), PyObject *function)
{
    return PyInstanceMethod_New(function);
}

#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL
static PyMethodDef functions[] = {
    WS_BINDER(step),
    {"start", start, METH_NOARGS, NULL},
    {"active_step", active_step, METH_NOARGS, NULL},
    {"await_graph", ws_await_graph, METH_O, NULL},
    {"exclude_recorder", ws_exclude_recorder, METH_O, NULL},
    {"is_recording", is_recording, METH_NOARGS, NULL},
    {"may_fail", may_fail, METH_NOARGS, NULL},
    {"as_method", as_method, METH_O, NULL},
    {"open_onednn", open_onednn, METH_O, NULL},
    {"choose_onednn", choose_onednn, METH_O, NULL},
    {"placeholder_forward", FAST(ws_placeholder_forward), NULL},
    {"placeholder_backward", FAST(ws_placeholder_backward), NULL},
    {"repeat_backward", FAST(ws_repeat_backward), NULL},
    {"unwind_iteratively", ws_unwind_iteratively, METH_O, NULL},
    {"call_outside_graph", ws_call_outside_graph, METH_VARARGS, NULL},
    {"interrupt_threads", ws_interrupt_threads, METH_O, NULL},
    {"interrupt_frame", ws_interrupt_frame, METH_VARARGS, NULL},
    {"keep_signal_action", ws_keep_signal_action, METH_VARARGS, NULL},
    {"draw_mask", ws_draw_mask_from, METH_VARARGS, NULL},
    {"walk", ws_walk, METH_VARARGS, NULL},
    {"differentiate", ws_differentiate_nodes, METH_VARARGS, NULL},
    {"update", ws_update, METH_VARARGS, NULL},
    {"zero_grad", ws_zero_grad, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "wholestep._core", .m_size = -1,
                                        .m_methods = functions};

/* The tables that Python reads rather than repeats. */
static int add_tables(PyObject *module)
{
#define REASON(name, text, advice) #name "\t" text "\t" advice "\n"
#define ADD_HANDLING(name) PyModule_AddIntConstant(module, #name, WS_##name) ||
    PyObject *optimizers = PyList_New(0);
    for (int i = 0; optimizers && i < WS_OPTIMIZER_COUNT; i++) {
        PyObject *classes = PyUnicode_FromString(ws_optimizers[i].classes);
        if (!classes || PyList_Append(optimizers, classes)) Py_CLEAR(optimizers);
        Py_XDECREF(classes);
    }
    int status = PyModule_AddObjectRef(module, "OPTIMIZERS", optimizers);
    Py_XDECREF(optimizers);
    return status || WS_HANDLINGS(ADD_HANDLING)
                         PyModule_AddStringConstant(module, "REASONS", WS_REASONS(REASON));
}

PyMODINIT_FUNC PyInit__core(void)
{
    PyTypeObject *types[] = {&ws_step_type,  &ws_executable_type, &ws_template_type,
                             &ws_entry_type, &ws_mode_type,       &ws_bounds_type};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++)
        if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
    PyMethodDef *tables[] = {ws_collective_functions, ws_inspect_functions,  ws_cuda_functions,
                             ws_host_functions,       ws_recorder_functions, ws_intercept_functions,
                             ws_operator_functions,   ws_finder_functions,   ws_sensor_functions,
                             ws_system_functions};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(tables); i++)
        if (PyModule_AddFunctions(module, tables[i])) Py_CLEAR(module);
    if (module && (add_tables(module) || ws_add_saved_graphs(module) || ws_add_replay(module)))
        Py_CLEAR(module);
    return module;
}
