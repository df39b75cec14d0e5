#include "capture/record/modes.h"

#include "capture/flush/breaks.h"
#include "capture/record/backward.h"
#include "capture/record/indexing.h"
#include "capture/record/reads.h"
#include "capture/record/sequences.h"
#include "capture/session/fallible.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"
#include "ir/build.h"

_Thread_local PyObject *(*ws_mode_owner)(const ws_call *call);

static PyObject *call_for_real(const ws_call *call)
{
    return PyObject_Call(call->function, call->args, call->kwargs);
}

static PyObject *call_users_code(const ws_call *call)
{
    int depth = ws_suspend_capture();
    PyObject *result = call_for_real(call);
    ws_resume_capture(depth);
    return result;
}

/* The call may run any Python, even another compiled function, which then starts a session of its own. */
static PyObject *call_unrecorded(ws_session *session, const ws_call *call, ws_reason reason, bool tentative)
{
    if (ws_break(session, reason, call, tentative)) return NULL;
    session->costs.unrecorded += !tentative;
    ws_active = NULL;
    ws_handling handling = session->reductions ? ws_classify(call) : WS_OPAQUE;
    bool is_backward = handling == WS_BACKWARD || handling == WS_AUTOGRAD;
    bool failed = handling == WS_FAILED || (is_backward && ws_hand_over_reductions(session));
    PyObject *result = failed ? NULL : call_users_code(call);
    ws_active = session;
    return result;
}

static PyObject *call_in_general(ws_session *session, const ws_call *call)
{
    session->general_depth++;
    PyObject *result = call_users_code(call);
    session->general_depth--;
    return result;
}

/* PyTorch took our function mode off its stack to call us. Hooks and custom backwards must find it there. */
static PyObject *call_autograd(ws_session *session, const ws_call *call)
{
    if (ws_push_function_mode()) return NULL;
    ws_call through = {ws_py_autograd.run_autograd,
                       PyTuple_Pack(3, call->function, call->args, call->kwargs ? call->kwargs : Py_None),
                       NULL, false};
    PyObject *result = through.args ? call_in_general(session, &through) : NULL;
    Py_XDECREF(through.args);
    ws_exception raised = ws_set_aside();
    if (ws_pop_function_mode() < 0) Py_CLEAR(result);
    ws_raise_again(raised);
    return result;
}

static bool has_only_defaults(const ws_call *call)
{
    PyObject *value = NULL;
    for (Py_ssize_t at = 0; call->kwargs && PyDict_Next(call->kwargs, &at, NULL, &value);)
        if (value != Py_None && value != Py_False) return false;
    return PyTuple_GET_SIZE(call->args) == 1;
}

/* torch.distributions raises unless its arguments are all valid. We answer yes, and check in the graph. */
static ws_handling validate_late(ws_session *session, const ws_call *call, bool is_truth, PyObject **result)
{
    const ws_handling otherwise = is_truth ? WS_READ : WS_GENERAL;
    ws_tensor valid;
    if (!has_only_defaults(call) || !ws_describe(PyTuple_GET_ITEM(call->args, 0), &valid) ||
        valid.layout.dtype != WS_BOOL)
        return otherwise;
    PyObject *failure = PyObject_CallOneArg(ws_py_learning.validation_failure, is_truth ? Py_True : Py_False);
    if (!failure || failure == Py_None) return ws_steal_status(failure) ? WS_FAILED : otherwise;
    ws_id value = ws_before_recording(session) ? WS_NONE : ws_read(session, &valid);
    ws_spec check = {WS_CHECK, WS_BOOL, 0, 1, 3, NULL, &value, (const int64_t[]){1, 2, 1}};
    int status =
        value == WS_NONE ? -1 : ws_add_check(session, ws_append(&session->graph, &check), failure, true);
    Py_DECREF(failure);
    if (status) return WS_FAILED;
    *result = Py_NewRef(is_truth ? Py_True : ws_py_learning.true_tensor);
    return WS_RECORDED;
}

static ws_handling classify_literal(ws_session *session, const ws_call *call)
{
    ws_arguments *arguments = &session->arguments;
    if (ws_gather_arguments(arguments, call->args, call->kwargs, WS_NUMBERS_IN_KEY, false)) return WS_FAILED;
    size_t direct = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(call->args); i++)
        direct += ws_is_tensor(PyTuple_GET_ITEM(call->args, i));
    /* The elements of a list are read with the dispatch mode switched off. */
    if (arguments->foreign_tensor || arguments->tensors.count > direct) return WS_SERIALISE;
    return direct ? WS_GENERAL : WS_DIRECT;
}

static PyObject *ask_about(PyObject *question, const ws_call *call)
{
    PyObject *kwargs = call->kwargs ? Py_NewRef(call->kwargs) : PyDict_New();
    PyObject *answer =
        kwargs ? PyObject_CallFunctionObjArgs(question, call->function, call->args, kwargs, NULL) : NULL;
    Py_XDECREF(kwargs);
    return answer;
}

/* torch.func wraps a call's tensors, and unwraps them for its operators, which are recorded. */
static ws_handling handling_under_transform(ws_session *session, const ws_call *call, ws_handling handling)
{
    if (call->is_operator || handling == WS_COLLECTIVE || handling == WS_OPAQUE) return WS_OPAQUE;
    if (handling == WS_READ || handling == WS_EXPOSE) return WS_SERIALISE;
    if (handling == WS_LITERAL) return classify_literal(session, call);
    if (handling == WS_BACKWARD || handling == WS_AUTOGRAD) return WS_AUTOGRAD;
    int is_unseen = ws_steal_bool(ask_about(ws_py_learning.may_read_unseen, call));
    return is_unseen < 0 ? WS_FAILED : is_unseen ? WS_OPAQUE : WS_GENERAL;
}

/* With our modes hidden: records the call if it can, and otherwise says what it needs. */
static ws_handling try_recording(ws_session *session, const ws_call *call, ws_handling handling,
                                 PyObject **result)
{
    if (handling == WS_DIRECT || handling == WS_SERIALISE) return handling;
    int transformed = ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_functorch_active));
    if (transformed) return transformed < 0 ? WS_FAILED : handling_under_transform(session, call, handling);
    switch (handling) {
    case WS_LEARN:
    case WS_ARITHMETIC:
    case WS_FOREACH: return ws_record(session, call, result);
    case WS_GET_ITEM:
    case WS_SET_ITEM: return ws_record_indexing(session, call, handling, result);
    case WS_SEQUENCE: return ws_record_sequence(session, call, result);
    case WS_LITERAL: return classify_literal(session, call);
    case WS_COLLECTIVE: {
        int done = ws_steal_bool(PyObject_CallFunctionObjArgs(ws_py_learning.record_collective,
                                                              call->function, call->args,
                                                              call->kwargs ? call->kwargs : Py_None, NULL));
        if (done <= 0) return done < 0 ? WS_FAILED : WS_OPAQUE;
        *result = Py_NewRef(Py_None);
        return WS_RECORDED;
    }
    case WS_VALIDATE: return validate_late(session, call, false, result);
    case WS_READ:
        return PyDict_GetItem(ws_py_builtins.conversions, call->function) == (PyObject *)&PyBool_Type
                   ? validate_late(session, call, true, result)
                   : WS_READ;
    case WS_BACKWARD: {
        int done = has_only_defaults(call) ? ws_plain_backward(session, PyTuple_GET_ITEM(call->args, 0)) : 0;
        if (done <= 0) return done < 0 ? WS_FAILED : WS_AUTOGRAD;
        *result = Py_NewRef(Py_None);
        return WS_RECORDED;
    }
    default: return handling;
    }
}

static PyObject *carry_out(ws_session *session, const ws_call *call, ws_handling handling, PyObject *result)
{
    if (handling == WS_FAILED) return NULL;
    WS_NOTIFY(session, handling, call, handling);
    switch (handling) {
    case WS_RECORDED:
        if (ws_after_recording(session, call->function)) Py_CLEAR(result);
        return result;
    case WS_DIRECT:
        if ((result = call_for_real(call))) WS_NOTIFY(session, made, call, result);
        return result;
    case WS_READ: return ws_call_reading(session, call);
    case WS_EXPOSE: return ws_call_exposing(session, call);
    case WS_SERIALISE: return call_unrecorded(session, call, WS_SERIALISES, true);
    default:
        return call_unrecorded(session, call, handling == WS_ALIASED ? WS_ALIASED_MEMORY : WS_UNRECORDABLE,
                               false);
    }
}

/* Some functions of a sparse tensor are left to reach their operators, which may have replacements. */
static ws_handling follow_sparse(const ws_session *session, const ws_call *call, ws_handling handling)
{
    if (handling != WS_OPAQUE || !session->arguments.foreign_tensor) return handling;
    int is_followed = ws_steal_bool(ask_about(ws_py_learning.is_followed, call));
    return is_followed < 0 ? WS_FAILED : is_followed ? WS_GENERAL : WS_OPAQUE;
}

/* For an operator that the graph cannot hold as it is: see python/wholestep/capture/sparse.py. */
static PyObject *replace_operator(ws_session *session, const ws_call *call)
{
    PyObject *replacement = ask_about(ws_py_learning.replacement_of, call), *result = NULL;
    if (replacement && (PyBool_Check(replacement) || !session->general_depth)) {
        result = carry_out(session, call, replacement == Py_True ? WS_DIRECT : WS_OPAQUE, NULL);
    } else if (replacement && !ws_push_dispatch_mode()) {
        result = PyObject_Call(replacement, call->args, call->kwargs);
        ws_exception raised = ws_set_aside();
        if (ws_pop_dispatch_mode() < 0) Py_CLEAR(result);
        ws_raise_again(raised);
    }
    Py_XDECREF(replacement);
    return result;
}

/* A view of a sparse tensor may read its parts. */
static bool views_a_foreign_tensor(const ws_call *call)
{
    PyObject *first = PyTuple_GET_SIZE(call->args) ? PyTuple_GET_ITEM(call->args, 0) : NULL;
    return first && ws_is_tensor(first) && !ws_read_layout(first, &(ws_tensor_desc){0});
}

static PyObject *handle_function(ws_session *session, const ws_call *call, ws_handling handling)
{
    session->costs.calls += !session->general_depth;
    session->costs.reads += handling == WS_READ || handling == WS_EXPOSE || handling == WS_SERIALISE;
    session->costs.backwards += handling == WS_BACKWARD || handling == WS_AUTOGRAD;
    int popped = ws_pop_dispatch_mode();
    if (popped < 0) return NULL;
    ws_hiding hiding = {NULL, popped};
    PyObject *result = NULL;
    if (popped)
        handling = follow_sparse(session, call, try_recording(session, call, handling, &result));
    else if (handling != WS_READ && handling != WS_EXPOSE && handling != WS_SERIALISE)
        handling = WS_OPAQUE; /* another dispatch mode must see real operators on real values */
    if (handling != WS_GENERAL && handling != WS_AUTOGRAD)
        return ws_show_modes(&hiding, carry_out(session, call, handling, result));
    if (ws_push_dispatch_mode()) return NULL;
    return handling == WS_GENERAL ? call_in_general(session, call) : call_autograd(session, call);
}

static int parse_call(PyObject *const *args, Py_ssize_t count, bool is_operator, ws_call *call)
{
    PyObject *kwargs = count == 4 && args[3] != Py_None ? args[3] : NULL;
    if (count < 3 || count > 4 || !PyTuple_Check(args[2]) || (kwargs && !PyDict_Check(kwargs))) {
        PyErr_SetString(PyExc_TypeError, "expected (function, types, args, kwargs)");
        return -1;
    }
    *call = (ws_call){args[0], args[2], kwargs, is_operator};
    return 0;
}

static PyObject *answer(ws_session *session, const ws_call *call)
{
    ws_handling handling = ws_classify(call);
    switch (handling) {
    case WS_FAILED: return NULL;
    case WS_METADATA: return call_for_real(call);
    case WS_SET_GRAD:
        return ws_journal_grad(session, PyTuple_GET_ITEM(call->args, 0)) ? NULL : call_for_real(call);
    case WS_HOOK:
    case WS_GRAD_FN: {
        PyObject *result = call_for_real(call);
        session->hooked |= handling == WS_HOOK || result != Py_None;
        return result;
    }
    case WS_DIRECT:
        if (!session->costs.backwards && (session->entries || session->costs.graphs) &&
            Py_IS_TYPE(call->function, Py_TYPE(ws_py_torch.get_data)))
            session->runner->uses_data |=
                PyObject_RichCompareBool(call->function, ws_py_torch.get_data, Py_EQ) > 0;
        return handle_function(session, call, handling);
    default: return handle_function(session, call, handling);
    }
}

PyObject *ws_handle_call(ws_session *session, const ws_call *call)
{
    ws_enter_capture();
    WS_NOTIFY(session, calling, call);
    PyObject *result = answer(session, call);
    WS_NOTIFY(session, called, call, &result);
    ws_leave_capture();
    return result;
}

static PyObject *torch_function(PyObject *Py_UNUSED(mode), PyObject *const *args, Py_ssize_t count)
{
    ws_call call;
    if (parse_call(args, count, false, &call)) return NULL;
    if (ws_mode_owner) return ws_mode_owner(&call);
    return ws_active ? ws_handle_call(ws_active, &call) : call_for_real(&call);
}

PyObject *ws_call_outside_graph(PyObject *Py_UNUSED(module), PyObject *args)
{
    int reason = 0;
    ws_call call = {0};
    if (!PyArg_ParseTuple(args, "iOO!O!", &reason, &call.function, &PyTuple_Type, &call.args, &PyDict_Type,
                          &call.kwargs))
        return NULL;
    ws_session *session = ws_active;
    ws_hiding hiding;
    if (!session || ws_is_inside_capture()) return call_for_real(&call);
    if (ws_hide_modes(&hiding)) return NULL;
    WS_NOTIFY(session, handling, &call, WS_OPAQUE);
    PyObject *result = call_unrecorded(session, &call, (ws_reason)reason, true);
    for (Py_ssize_t i = 0; result && i < PyTuple_GET_SIZE(call.args); i++) {
        ws_tensor tensor; /* whose memory the callee may go on using */
        if (ws_describe(PyTuple_GET_ITEM(call.args, i), &tensor) && ws_expose(session, &tensor))
            Py_CLEAR(result);
    }
    return ws_show_modes(&hiding, result);
}

/* The function mode did not see this operator's caller, which may use the result's bytes directly. */
static PyObject *backstop(ws_session *session, const ws_call *call)
{
    WS_NOTIFY(session, handling, call, WS_OPAQUE);
    int touches = ws_touches_graph(session, call);
    if (touches <= 0) return touches < 0 ? NULL : call_for_real(call);
    return call_unrecorded(session, call, WS_UNSEEN_CALLER, false);
}

/* An in-place foreach operator leaves the versions to the operators that it calls, which beneath a mode is
 * too late. */
static int bump_foreach_versions(const ws_call *call)
{
    if (!PyTuple_GET_SIZE(call->args) || !PyList_Check(PyTuple_GET_ITEM(call->args, 0))) return 0;
    PyObject *name = PyObject_GetAttr(call->function, ws_names.__name__);
    const char *text = name ? PyUnicode_AsUTF8(name) : NULL;
    int status = text ? 0 : -1;
    if (text && !strncmp(text, "_foreach_", strlen("_foreach_")) && strstr(text, "_."))
        status = ws_bump_versions(PyTuple_GET_ITEM(call->args, 0));
    Py_XDECREF(name);
    return status;
}

static PyObject *torch_dispatch(PyObject *Py_UNUSED(mode), PyObject *const *args, Py_ssize_t count)
{
    ws_call call;
    ws_hiding hiding;
    if (parse_call(args, count, true, &call) || ws_hide_function_modes(&hiding)) return NULL;
    ws_session *session = ws_active;
    ws_handling handling = session ? ws_classify(&call) : WS_DIRECT;
    bool is_recordable = handling >= WS_LEARN && handling <= WS_FOREACH;
    PyObject *result = NULL;
    if (!session) {
        result = call_for_real(&call);
    } else if (is_recordable && !session->general_depth) {
        result = backstop(session, &call);
    } else {
        if (is_recordable) handling = try_recording(session, &call, handling, &result);
        const bool is_foreign = handling == WS_OPAQUE ||
                                (!is_recordable && handling == WS_DIRECT && views_a_foreign_tensor(&call));
        result = is_foreign ? replace_operator(session, &call) : carry_out(session, &call, handling, result);
    }
    if (result == Py_None && bump_foreach_versions(&call)) Py_CLEAR(result);
    return ws_show_modes(&hiding, result);
}

static PyMethodDef methods[] = {
    {"__torch_function__", (PyCFunction)(void (*)(void))torch_function, METH_FASTCALL, NULL},
    {"__torch_dispatch__", (PyCFunction)(void (*)(void))torch_dispatch, METH_FASTCALL, NULL},
    {0},
};

/* torch asks for these by a new string on every call, which defeats the cache of attribute lookups. */
static PyObject *mode_getattr(PyObject *mode, PyObject *name)
{
    if (PyUnicode_CompareWithASCIIString(name, methods[0].ml_name) == 0)
        return PyCFunction_New(methods, mode);
    if (PyUnicode_CompareWithASCIIString(name, "_mode_key") != 0) return PyObject_GenericGetAttr(mode, name);
    PyErr_SetObject(PyExc_AttributeError, name);
    return NULL;
}

PyTypeObject ws_mode_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Mode",
    .tp_basicsize = sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_getattro = mode_getattr,
    .tp_methods = methods,
};
