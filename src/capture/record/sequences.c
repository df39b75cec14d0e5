#include "capture/record/sequences.h"

#include "capture/record/reads.h"
#include "capture/record/record.h"

static ws_handling follow_plan(ws_session *session, PyObject *plan, PyObject **result)
{
    ws_call call = {0};
    PyObject *known = NULL;
    if (!PyArg_ParseTuple(plan, "OO!O", &call.function, &PyTuple_Type, &call.args, &known)) return WS_FAILED;
    if (call.function == Py_None) {
        *result = Py_NewRef(known);
        return WS_RECORDED;
    }
    ws_tensor lengths;
    if (ws_require_tensor(PyTuple_GET_ITEM(call.args, 1), &lengths)) return WS_FAILED;
    session->costs.shapes = session->costs.shapes * 31 + (uint64_t)lengths.layout.shape.sizes[0] + 1;
    ws_handling handling = ws_record(session, &call, result);
    if (handling != WS_RECORDED)
        return handling == WS_FAILED || handling == WS_ALIASED ? handling : WS_OPAQUE;
    if (known != Py_None) Py_SETREF(*result, PyTuple_Pack(2, *result, known));
    return *result ? WS_RECORDED : WS_FAILED;
}

ws_handling ws_record_sequence(ws_session *session, const ws_call *call, PyObject **result)
{
    PyObject *found =
        PyObject_CallFunctionObjArgs(ws_py_learning.lengths_in, call->function, call->args, NULL);
    if (!found) return WS_FAILED;
    Py_DECREF(found); /* it is None, or one of the arguments */
    if (found == Py_None) return ws_record(session, call, result);
    ws_tensor lengths;
    if (session->runner->is_symbolic || !ws_describe(found, &lengths) || lengths.layout.device)
        return WS_OPAQUE;
    WS_NOTIFY(session, handling, call, WS_OPAQUE); /* what is recorded follows from no guard */
    PyObject *values = ws_values_for(session, call, &lengths);
    PyObject *plan = values ? PyObject_CallFunction(ws_py_learning.plan_sequence, "OOON", call->function,
                                                    call->args, call->kwargs ? call->kwargs : Py_None, values)
                            : NULL;
    ws_handling handling = !plan             ? WS_FAILED
                           : plan == Py_None ? WS_OPAQUE
                                             : follow_plan(session, plan, result);
    Py_XDECREF(plan);
    return handling;
}
