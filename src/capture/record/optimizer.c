#include "capture/record/optimizer.h"

#include "capture/flush/breaks.h"
#include "capture/record/grads.h"
#include "capture/record/update.h"
#include "capture/session/fallible.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"
#include "ir/build.h"

/* The functions that read an optimizer return UNSUPPORTED or SUPPORTED, or -1. */
enum { UNSUPPORTED, SUPPORTED };

typedef struct {
    PyObject *dict, *settings[WS_MOST_SETTINGS]; /* borrowed; a setting is a number or a tensor */
    PyObject *state_keys[WS_MOST_STATES];        /* NULL for a state that this group does not keep */
    ws_group_flags flags;
    bool fused, foreach_on_gpus; /* the second as eager chooses, unless it is told */
    size_t end;                  /* of its updates */
} param_group;

typedef struct {
    ws_tensor parameter, grad; /* both owned */
    PyObject *state;           /* borrowed, or NULL */
    ws_tensor kept[WS_MOST_STATES];
    bool is_new;
} param_update;

typedef struct {
    ws_session *session;
    const ws_optimizer *kind;
    PyObject *states, *written;
    WS_ARRAY(param_group) groups;
    WS_ARRAY(param_update) updates;
} optimizer_call;

static bool flag(const optimizer_call *call, PyObject *group, PyObject *name)
{
    WS_NOTIFY(call->session, setting, group, name, WS_NONE, WS_NONE);
    PyObject *value = PyDict_GetItem(group, name);
    return value && value != Py_None && value != Py_False && (value == Py_True || PyObject_IsTrue(value));
}

static bool is_number(PyObject *object)
{
    return object && (PyFloat_Check(object) || PyLong_Check(object));
}

static bool is_setting(PyObject *object)
{
    ws_tensor tensor;
    return is_number(object) ||
           (object && ws_describe(object, &tensor) && ws_shape_elements(&tensor.layout.shape) == 1);
}

/* Borrowed, or NULL. */
static PyObject *item_of(PyObject *value, int index)
{
    if (index == WS_NONE) return value;
    bool is_pair =
        value && (PyTuple_Check(value) || PyList_Check(value)) && PySequence_Fast_GET_SIZE(value) == 2;
    return is_pair ? PySequence_Fast_GET_ITEM(value, index) : NULL;
}

static int read_settings(const optimizer_call *call, PyObject *group, param_group *out)
{
    const ws_optimizer *kind = call->kind;
    *out = (param_group){group, .fused = flag(call, group, ws_names.fused)};
    out->flags = (ws_group_flags){flag(call, group, ws_names.maximize),
                                  flag(call, group, ws_names.amsgrad),
                                  flag(call, group, ws_names.nesterov),
                                  flag(call, group, ws_names.decoupled_weight_decay),
                                  flag(call, group, ws_names.weight_decay),
                                  flag(call, group, ws_names.momentum),
                                  .on_gpu = false};
    out->foreach_on_gpus = !out->fused && PyDict_GetItem(group, ws_names.foreach) == Py_None;
    /* Eager's foreach form of Nesterov momentum also writes to the gradients. */
    bool is_supported = !flag(call, group, ws_names.capturable) &&
                        !flag(call, group, ws_names.differentiable) &&
                        !(out->flags.nesterov && flag(call, group, ws_names.foreach));
    for (int i = 0; i < WS_MOST_STATES && kind->states[i].key; i++)
        if (!kind->states[i].only_if || flag(call, group, *kind->states[i].only_if))
            out->state_keys[i] = *kind->states[i].key;
    if (PyErr_Occurred()) return -1;
    for (int i = 0; i < WS_MOST_SETTINGS && kind->settings[i].key; i++) {
        PyObject *setting = out->settings[i] =
            item_of(PyDict_GetItem(group, *kind->settings[i].key), kind->settings[i].index);
        is_supported &= kind->settings[i].is_flag ? is_number(setting) : is_setting(setting);
    }
    return is_supported ? SUPPORTED : UNSUPPORTED;
}

static bool is_shaped_like(const ws_tensor *tensor, const ws_tensor *parameter)
{
    return tensor->layout.dtype == parameter->layout.dtype &&
           tensor->layout.device == parameter->layout.device &&
           ws_shape_equal(&tensor->layout.shape, &parameter->layout.shape);
}

static bool is_writable(const ws_tensor_desc *layout)
{
    for (int axis = 0; axis < layout->shape.rank; axis++)
        if (!layout->strides[axis] && layout->shape.sizes[axis] > 1) return false;
    return (layout->dtype == WS_F32 || layout->dtype == WS_F64) && ws_is_aligned(layout);
}

/* Looked up afresh for each update, since a parameter may be listed twice. */
static int find_state(const optimizer_call *call, const param_group *group, param_update *update)
{
    PyObject *state = update->state = PyDict_GetItemWithError(call->states, update->parameter.object);
    if (!state && PyErr_Occurred()) return -1;
    if (state && !PyDict_CheckExact(state)) return UNSUPPORTED;
    update->is_new = group->state_keys[0] && (!state || !PyDict_GET_SIZE(state));
    for (int which = 0; !update->is_new && which < WS_MOST_STATES; which++) {
        PyObject *key = group->state_keys[which], *object = key ? PyDict_GetItem(state, key) : NULL;
        ws_tensor *kept = &update->kept[which];
        if (key && !(object && ws_describe(object, kept) && is_writable(&kept->layout) &&
                     (call->kind->states[which].counts_steps ? !kept->layout.shape.rank
                                                             : is_shaped_like(kept, &update->parameter))))
            return UNSUPPORTED;
    }
    return SUPPORTED;
}

static int read_update(optimizer_call *call, const param_group *group, PyObject *parameter)
{
    PyObject *grad = PyObject_GetAttr(parameter, ws_names.grad);
    if (!grad || grad == Py_None) return ws_steal_status(grad) ? -1 : SUPPORTED;
    int status = WS_RESERVE(call->updates, 1) ? UNSUPPORTED : ws_no_memory();
    param_update *update = status ? NULL : &call->updates.items[call->updates.count];
    if (update && ws_describe(parameter, &update->parameter) && ws_describe(grad, &update->grad) &&
        is_writable(&update->parameter.layout) && is_shaped_like(&update->grad, &update->parameter) &&
        !(group->fused && update->parameter.layout.is_complex) && /* which eager refuses */
        !(group->flags.nesterov && group->foreach_on_gpus && update->parameter.layout.device))
        status = find_state(call, group, update);
    if (status != SUPPORTED) {
        Py_DECREF(grad);
        return status;
    }
    Py_INCREF(parameter);
    call->updates.count++;
    return SUPPORTED;
}

/* Borrowed, or NULL with no exception if the group is not in its usual form. */
static PyObject *parameters_of(PyObject *group)
{
    PyObject *parameters = PyDict_Check(group) ? PyDict_GetItem(group, ws_names.params) : NULL;
    return parameters && PyList_Check(parameters) ? parameters : NULL;
}

/* A foreach update reads all of a group's parameters before it writes to any, which shows if they overlap. */
static bool have_overlap(const optimizer_call *call, size_t first)
{
    const param_update *updates = call->updates.items;
    for (size_t i = first; i < call->updates.count; i++) {
        uintptr_t start = (uintptr_t)updates[i].parameter.layout.data;
        size_t span = ws_span(&updates[i].parameter.layout);
        for (size_t j = first; j < call->updates.count; j++)
            if (j != i && (uintptr_t)updates[j].parameter.layout.data - start < span) return true;
    }
    return false;
}

static int read_group(optimizer_call *call, PyObject *group)
{
    PyObject *parameters = parameters_of(group);
    param_group found;
    size_t first = call->updates.count;
    int status = parameters ? read_settings(call, group, &found) : UNSUPPORTED;
    for (Py_ssize_t i = 0; status == SUPPORTED && i < PyList_GET_SIZE(parameters); i++)
        status = read_update(call, &found, PyList_GET_ITEM(parameters, i));
    if (status == SUPPORTED && flag(call, group, ws_names.foreach) && have_overlap(call, first))
        return UNSUPPORTED;
    found.end = call->updates.count;
    return status != SUPPORTED || WS_PUSH(call->groups, found) ? status : ws_no_memory();
}

/* State is created from the tensors as the closure left them, so its writes to them are committed first. */
static int break_if_state_is_late(optimizer_call *call)
{
    for (size_t i = 0; i < call->updates.count; i++) {
        const param_update *update = &call->updates.items[i];
        int state = update->is_new ? ws_state_of(call->session, &update->parameter) : WS_UNTOUCHED;
        if (state < 0) return -1;
        if (state >= WS_PENDING) return ws_break(call->session, WS_LATE_STATE, NULL, false);
    }
    return 0;
}

static ws_id setting_value(ws_session *session, PyObject *setting)
{
    if (is_number(setting)) {
        double number = PyFloat_AsDouble(setting);
        return number == -1 && PyErr_Occurred() ? WS_NONE : ws_add_scalar(session, number);
    }
    ws_id value = ws_read_object(session, setting);
    if (value == WS_NONE) return WS_NONE;
    return ws_cast(&session->graph, ws_reshape(&session->graph, value, &(ws_shape){0}), WS_F64);
}

static int step_dtype(const param_group *group)
{
    PyObject *dtype = PyObject_CallNoArgs(ws_py_torch.get_default_dtype);
    if (ws_steal_status(dtype)) return -1;
    return !group->fused && dtype == PyTuple_GET_ITEM(ws_py_torch.dtypes, WS_F64) ? WS_F64 : WS_F32;
}

static int load_state(optimizer_call *call, const param_group *group, param_update *update, ws_id *values)
{
    for (int which = 0; which < WS_MOST_STATES; which++) {
        ws_tensor_desc *layout = &update->kept[which].layout;
        values[which] = WS_NONE;
        if (!group->state_keys[which]) continue;
        if (!update->is_new) {
            if ((values[which] = ws_read(call->session, &update->kept[which])) == WS_NONE) return -1;
            continue;
        }
        *layout =
            ws_layout_like(call->kind->starts_at_zero ? &update->parameter.layout : &update->grad.layout);
        if (call->kind->states[which].counts_steps) {
            int dtype = step_dtype(group);
            if (dtype < 0) return -1;
            *layout = (ws_tensor_desc){.dtype = (ws_dtype)dtype, .device = group->fused ? layout->device : 0};
        }
        if (call->kind->starts_at_zero)
            values[which] = ws_full(&call->session->graph, layout->dtype, &layout->shape, 0);
    }
    return 0;
}

static int insert(optimizer_call *call, PyObject *dict, PyObject *key, PyObject *stolen)
{
    int status =
        !stolen || ws_journal_new_key(call->session, dict, key) ? -1 : PyDict_SetItem(dict, key, stolen);
    Py_XDECREF(stolen);
    return status;
}

static int store(optimizer_call *call, const ws_tensor *tensor, ws_id value)
{
    return ws_write(call->session, tensor, value) ? -1 : PyList_Append(call->written, tensor->object);
}

static int store_state(optimizer_call *call, const param_group *group, param_update *update,
                       const ws_id *values)
{
    if (update->is_new && !update->state &&
        insert(call, call->states, update->parameter.object, update->state = PyDict_New()))
        return -1;
    for (int which = 0; which < WS_MOST_STATES; which++) {
        PyObject *key = group->state_keys[which];
        const ws_tensor *kept = &update->kept[which];
        if (key && (update->is_new ? insert(call, update->state, key,
                                            ws_new_pending(call->session, &kept->layout, values[which]))
                                   : store(call, kept, values[which])))
            return -1;
    }
    return 0;
}

static int record_update(optimizer_call *call, const param_group *group, const ws_id *settings,
                         param_update *update)
{
    ws_session *session = call->session;
    ws_id values[WS_MOST_STATES], parameter = WS_NONE, gradient = WS_NONE;
    if ((update->is_new && find_state(call, group, update) < 0) || load_state(call, group, update, values) ||
        (parameter = ws_read(session, &update->parameter)) == WS_NONE ||
        (gradient = ws_read(session, &update->grad)) == WS_NONE)
        return -1;
    ws_group_flags flags = group->flags;
    flags.on_gpu = update->parameter.layout.device != 0;
    parameter = ws_append_update(session, call->kind, &flags, settings, parameter, gradient, values);
    return parameter == WS_NONE || store_state(call, group, update, values)
               ? -1
               : store(call, &update->parameter, parameter);
}

static int record_updates(optimizer_call *call)
{
    if (ws_before_recording(call->session) || !(call->written = PyList_New(0))) return -1;
    for (size_t g = 0, at = 0; g < call->groups.count; g++) {
        const param_group *group = &call->groups.items[g];
        ws_id settings[WS_MOST_SETTINGS] = {0};
        for (int i = 0; at < group->end && i < WS_MOST_SETTINGS; i++) {
            settings[i] = WS_NONE;
            if (!group->settings[i]) continue;
            if ((settings[i] = setting_value(call->session, group->settings[i])) == WS_NONE) return -1;
            if (is_number(group->settings[i]))
                WS_NOTIFY(call->session, setting, group->dict, *call->kind->settings[i].key,
                          call->kind->settings[i].index, (int)call->session->scalars.count - 1);
        }
        for (; at < group->end; at++)
            if (record_update(call, group, settings, &call->updates.items[at])) return -1;
    }
    return ws_bump_versions(call->written) ? -1 : ws_after_recording(call->session, NULL);
}

static PyObject *update_all(PyObject *optimizer, const ws_optimizer *kind, bool after_closure)
{
    optimizer_call call = {
        .session = ws_active, .kind = kind, .states = PyObject_GetAttr(optimizer, ws_names.state)};
    PyObject *groups = call.states ? PyObject_GetAttr(optimizer, ws_names.param_groups) : NULL;
    int status = groups ? PyList_Check(groups) && PyDict_Check(call.states) : -1;
    for (Py_ssize_t i = 0; status == SUPPORTED && i < PyList_GET_SIZE(groups); i++)
        status = read_group(&call, PyList_GET_ITEM(groups, i));
    if (status == SUPPORTED && call.updates.count &&
        ((after_closure && break_if_state_is_late(&call)) || record_updates(&call)))
        status = -1;
    for (size_t i = 0; i < call.updates.count; i++) {
        Py_DECREF(call.updates.items[i].parameter.object);
        Py_DECREF(call.updates.items[i].grad.object);
    }
    free(call.groups.items);
    free(call.updates.items);
    Py_XDECREF(call.written);
    Py_XDECREF(call.states);
    Py_XDECREF(groups);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

PyObject *ws_update(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *optimizer = NULL;
    int kind = 0, after_closure = 0;
    if (!PyArg_ParseTuple(args, "Oip", &optimizer, &kind, &after_closure)) return NULL;
    if (!ws_active || kind < 0 || kind >= WS_OPTIMIZER_COUNT) Py_RETURN_FALSE;
    ws_active->costs.calls++;
    ws_hiding hiding;
    if (ws_hide_modes(&hiding)) return NULL;
    return ws_show_modes(&hiding, hiding.dispatch ? update_all(optimizer, &ws_optimizers[kind], after_closure)
                                                  : Py_NewRef(Py_False));
}

static PyObject *clear_all(PyObject *optimizer)
{
    PyObject *groups = PyObject_GetAttr(optimizer, ws_names.param_groups);
    int status = groups ? PyList_Check(groups) : -1;
    for (Py_ssize_t g = 0; status == SUPPORTED && g < PyList_GET_SIZE(groups); g++) {
        PyObject *parameters = Py_XNewRef(parameters_of(PyList_GET_ITEM(groups, g)));
        status = parameters ? SUPPORTED : UNSUPPORTED;
        for (Py_ssize_t i = 0; status == SUPPORTED && i < PyList_GET_SIZE(parameters); i++)
            if (ws_clear_grad(ws_active, PyList_GET_ITEM(parameters, i))) status = -1;
        Py_XDECREF(parameters);
    }
    Py_XDECREF(groups);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

/* Our modes cannot leave their stacks during a call of theirs, so a loop gives up here, between its turns. */
static int give_up_if_asked(ws_session *session)
{
    if (session->general_depth || session->reductions || session->costs.has_slept ||
        !session->runner->gives_up(session))
        return 0;
    session->costs.has_slept = true;
    ws_enter_capture();
    PyObject *found = ws_locate(WS_TOO_MANY_BREAKS, NULL);
    int status = found ? ws_stop_recording(session, found) : -1;
    Py_XDECREF(found);
    ws_leave_capture();
    return status;
}

PyObject *ws_zero_grad(PyObject *Py_UNUSED(module), PyObject *optimizer)
{
    if (ws_active && give_up_if_asked(ws_active)) return NULL;
    if (!ws_active) Py_RETURN_FALSE;
    ws_hiding hiding;
    return ws_hide_modes(&hiding) ? NULL : ws_show_modes(&hiding, clear_all(optimizer));
}
