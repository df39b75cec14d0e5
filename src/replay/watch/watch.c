/* A watch from its start to its plan, and the frames that it follows. */
#include "replay/watch/watch.h"

#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"
#include "replay/plan/sizes.h"

_Thread_local ws_watch *ws_watching;

/* The fields of a row of python/wholestep/replay/bytecode.py. */
enum { RULE, OPERANDS, NEXT, RESULT, LINE, IS_HANDLER };
enum { MOST_OPERANDS = 16 };

static void stop_tracing(ws_watch *watch)
{
    if (!watch->is_tracing) return;
    watch->is_tracing = false;
    ws_stop_tracing();
    if (watch->collected_garbage) PyGC_Enable();
}

void ws_abandon(ws_watch *watch)
{
    watch->is_refused = true;
    ws_watching = NULL;
    stop_tracing(watch);
}

PyObject *ws_user_place(const ws_watch *watch)
{
    for (size_t i = watch->frames.count; i-- > 1;) {
        const ws_watched_frame *frame = &watch->frames.items[i];
        if (frame->rows && (!frame->is_library || i == 1))
            return Py_BuildValue("Oi", frame->frame.code, frame->line);
    }
    Py_RETURN_NONE;
}

void ws_refuse(ws_watch *watch, const char *format, ...)
{
    if (watch->is_refused) return;
    ws_abandon(watch);
    va_list values;
    va_start(values, format);
    PyObject *reason = PyUnicode_FromFormatV(format, values);
    va_end(values);
    watch->refusal = PyObject_CallFunction(ws_py_replay.locate_refusal, "ONN", watch->function, reason,
                                           ws_user_place(watch));
    if (!watch->refusal) (void)ws_failed(watch, NULL);
}

bool ws_failed(ws_watch *watch, PyObject *result)
{
    if (!ws_steal_status(result)) return false;
    bool is_ours = PyErr_ExceptionMatches(ws_py_replay.watch_errors);
    ws_exception raised = ws_set_aside();
    if (!is_ours && !watch->signalled.type) {
        watch->signalled = raised;
        ws_abandon(watch);
        return true;
    }
    PyErr_NormalizeException(&raised.type, &raised.value, &raised.traceback);
    ws_refuse(watch, "%S", raised.value);
    Py_XDECREF(raised.type);
    Py_XDECREF(raised.value);
    Py_XDECREF(raised.traceback);
    return true;
}

static PyObject *add_to(ws_watch *watch, PyObject *list, PyObject *object)
{
    if (object && PyList_Append(list, object)) Py_CLEAR(object);
    return ws_failed(watch, object) ? NULL : object;
}

PyObject *ws_keep(ws_watch *watch, PyObject *object)
{
    return add_to(watch, watch->kept, object);
}

PyObject *ws_hold(ws_watch *watch, PyObject *object)
{
    return add_to(watch, watch->held, object);
}

void ws_let_go(ws_watch *watch)
{
    if (PyList_GET_SIZE(watch->held)) (void)PyList_SetSlice(watch->held, 0, PY_SSIZE_T_MAX, NULL);
}

PyObject *ws_call_recording(ws_watch *watch, const char *method, PyObject *args)
{
    ws_hiding hiding;
    PyObject *result = NULL;
    if (args && watch->is_refused) {
        Py_DECREF(args);
        return NULL;
    }
    if (args && !ws_hide_modes(&hiding)) {
        PyThreadState_EnterTracing(PyThreadState_Get());
        result = ws_show_modes(&hiding, PyObject_CallMethod(watch->recording, method, "O", args));
        PyThreadState_LeaveTracing(PyThreadState_Get());
    }
    Py_XDECREF(args);
    return ws_hold(watch, result);
}

/* Frames. The first stands for our own call of the step's function. */

ws_watched_frame *ws_top_frame(ws_watch *watch)
{
    return &watch->frames.items[watch->frames.count - 1];
}

static int field(PyObject *row, int which)
{
    return (int)PyLong_AsLong(PyTuple_GET_ITEM(row, which));
}

ws_local *ws_result_address(ws_watch *watch)
{
    const ws_watched_frame *frame = ws_top_frame(watch);
    return &frame->frame.locals[field(frame->row, RESULT)];
}

ws_local *ws_operand_address(ws_watch *watch, int number)
{
    const ws_watched_frame *frame = ws_top_frame(watch);
    return &frame->frame.locals[field(PyTuple_GET_ITEM(frame->row, OPERANDS), number)];
}

/* (rows, is_library). Borrowed. */
static PyObject *decode(ws_watch *watch, PyCodeObject *code)
{
    int number = ws_map_get(&watch->codes, code);
    if (number >= 0) return PyList_GET_ITEM(watch->kept, number);
    PyObject *decoded = ws_keep(watch, Py_NewRef(code));
    if (decoded) decoded = ws_keep(watch, PyObject_CallOneArg(ws_py_replay.decode, (PyObject *)code));
    if (!decoded ||
        ws_out_of_memory(watch, ws_map_put(&watch->codes, code, (int)PyList_GET_SIZE(watch->kept) - 1)))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(code->co_consts); i++)
        ws_note_constant(watch, PyTuple_GET_ITEM(code->co_consts, i));
    return decoded;
}

static void guard_function(ws_watch *watch, PyObject *function)
{
    static const Py_ssize_t opened[] = {offsetof(PyFunctionObject, func_defaults),
                                        offsetof(PyFunctionObject, func_kwdefaults),
                                        offsetof(PyFunctionObject, func_closure)};
    ws_known *old = ws_old(watch, function);
    if (old && old->is_entered) return;
    if (old) old->is_entered = true;
    ws_read_field(watch, function, offsetof(PyFunctionObject, func_code));
    for (size_t i = 0; i < Py_ARRAY_LENGTH(opened); i++) {
        /* Without these no call could have bound otherwise, and a closure goes with its code. */
        if (!*(PyObject **)((char *)function + opened[i])) continue;
        ws_use_operand(watch, ws_read_field(watch, function, opened[i]), WS_OPENED);
    }
}

/* Whether the frame is that of a function that is not followed. A replay must then meet the very same one. */
static bool enter_trusted(ws_watch *watch, const ws_frame *frame)
{
    if (PySet_Contains(ws_py_replay.weak_callbacks, (PyObject *)frame->code) == 1)
        return ++watch->trusted_depth;
    PyObject *trust = PyDict_GetItem(ws_py_replay.trusted, frame->function);
    if (!trust || PyTuple_GET_ITEM(trust, 0) != (PyObject *)frame->code) return false;
    watch->trusted_depth++;
    ws_guard_probes(watch, PyTuple_GET_ITEM(trust, 1));
    ws_root(watch, frame->function);
    ws_read_field(watch, frame->function, offsetof(PyFunctionObject, func_code));
    for (int i = 0; i < frame->code->co_argcount; i++) { /* it may do anything with a number */
        PyObject *argument = ws_object_in(frame->locals[i]);
        if (argument && (PyLong_Check(argument) || PyFloat_Check(argument)))
            ws_use_operand(watch, argument, WS_WHOLE);
    }
    return true;
}

/* Python gives a signal's handler the frame that it interrupts. */
static bool handles_a_signal(const ws_frame *frame)
{
    int count =
        frame->code->co_argcount + frame->code->co_kwonlyargcount + !!(frame->code->co_flags & CO_VARARGS);
    for (int i = 0; i < count; i++) {
        PyObject *argument = ws_object_in(frame->locals[i]);
        if (argument && PyCell_Check(argument)) argument = PyCell_GET(argument);
        if (argument && PyTuple_CheckExact(argument) && PyTuple_GET_SIZE(argument))
            argument = PyTuple_GET_ITEM(argument, PyTuple_GET_SIZE(argument) - 1);
        if (argument && PyFrame_Check(argument)) return true;
    }
    return false;
}

static void on_enter(const ws_frame *frame)
{
    ws_watch *watch = ws_watching;
    if (!watch || !watch->is_tracing) return;
    if (watch->trusted_depth || ws_top_frame(watch)->trusts || ws_is_inside_capture()) {
        watch->trusted_depth++;
        return;
    }
    ws_exception thrown = ws_set_aside();
    if (handles_a_signal(frame)) ws_abandon(watch);
    PyObject *decoded = watch->is_refused || enter_trusted(watch, frame) ? NULL : decode(watch, frame->code);
    if (decoded) {
        guard_function(watch, frame->function);
        ws_watched_frame watched = {.frame = *frame,
                                    .rows = PyTuple_GET_ITEM(decoded, 0),
                                    .is_library = PyTuple_GET_ITEM(decoded, 1) == Py_True,
                                    .line = frame->code->co_firstlineno};
        (void)ws_out_of_memory(watch, WS_PUSH(watch->frames, watched));
    }
    ws_let_go(watch);
    ws_raise_again(thrown);
}

static void end_instruction(ws_watch *watch, ws_watched_frame *frame)
{
    if (frame->awaits_torch) ws_refuse(watch, "capture does not see this call of PyTorch's");
    frame->passes = frame->trusts = frame->converts = frame->hides_operands = false;
    frame->awaited = WS_DO_USE;
    frame->computation = frame->keywords = NULL;
}

static void on_leave(PyObject *value)
{
    ws_watch *watch = ws_watching;
    if (!watch || !watch->is_tracing) return;
    if (watch->trusted_depth) {
        watch->trusted_depth--;
        return;
    }
    ws_exception raised = ws_set_aside();
    end_instruction(watch, ws_top_frame(watch));
    if (!ws_top_frame(watch)->rows) {
        ws_abandon(watch);
    } else {
        if (value && !ws_top_frame(watch)[-1].passes) ws_use_operand(watch, value, WS_WHOLE);
        watch->frames.count--;
    }
    ws_let_go(watch);
    ws_raise_again(raised);
}

/* Each is a string, or the index of a local or of a place on the stack, which a call may leave empty. */
static void perform_row(ws_watch *watch, const ws_watched_frame *frame, PyObject *row)
{
    PyObject *places = PyTuple_GET_ITEM(row, OPERANDS), *few[MOST_OPERANDS] = {0};
    Py_ssize_t count = 0, most = PyTuple_GET_SIZE(places);
    PyObject **operands =
        most <= MOST_OPERANDS ? few : (PyObject **)PyMem_Malloc((size_t)most * sizeof(PyObject *));
    if (ws_out_of_memory(watch, operands)) return;
    for (Py_ssize_t i = 0; i < most; i++) {
        PyObject *place = PyTuple_GET_ITEM(places, i);
        count +=
            (operands[count] = PyLong_Check(place) ? ws_object_in(frame->frame.locals[PyLong_AsLong(place)])
                                                   : place) != NULL;
    }
    ws_perform(watch, PyTuple_GET_ITEM(row, RULE), operands, count);
    if (operands != few) PyMem_Free((void *)operands);
}

static void on_instruction(int offset)
{
    ws_watch *watch = ws_watching;
    if (!watch || !watch->is_tracing || watch->trusted_depth || !ws_top_frame(watch)->rows) return;
    ws_watched_frame *frame = ws_top_frame(watch);
    PyObject *row =
        offset / 2 < PyList_GET_SIZE(frame->rows) ? PyList_GET_ITEM(frame->rows, offset / 2) : Py_None;
    if (row == frame->row && offset > frame->offset) return; /* it was seen at its EXTENDED_ARG */
    int next = frame->row ? field(frame->row, NEXT) : WS_NONE;
    if (row == Py_None || (next != WS_NONE && next != offset && !field(row, IS_HANDLER))) {
        ws_refuse(watch, "Python did not report every instruction");
        return;
    }
    if (frame->awaited != WS_DO_USE && next == offset)
        ws_take_result(watch, frame);
    else if (frame->awaited == WS_DO_IMPORT)
        ws_refuse(watch, "an import fails");
    end_instruction(watch, frame);
    frame->row = row;
    frame->offset = offset;
    frame->line = field(row, LINE);
    if (PyTuple_GET_ITEM(row, RULE) != Py_None) perform_row(watch, frame, row);
    ws_let_go(watch);
}

static const ws_tracer tracer = {on_enter, on_instruction, on_leave};

/* Start and end */

static void watch_free(ws_watch *watch)
{
    for (size_t i = 0; i < watch->places.count; i++) {
        Py_XDECREF(watch->places.items[i]->key);
        Py_XDECREF(watch->places.items[i]->value);
        PyMem_Free(watch->places.items[i]);
    }
    for (size_t i = 0; i < watch->known.count; i++) {
        Py_DECREF(watch->known.items[i]->object);
        Py_XDECREF(watch->known.items[i]->places);
        PyMem_Free(watch->known.items[i]);
    }
    free((void *)watch->places.items);
    free((void *)watch->known.items);
    free(watch->frames.items);
    free((void *)watch->loose.items);
    ws_arguments_free(&watch->arguments);
    ws_map *maps[] = {&watch->index, &watch->kinds, &watch->new_functions, &watch->codes};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(maps); i++)
        ws_map_free(maps[i]);
    Py_XDECREF(watch->plan);
    Py_XDECREF(watch->recording);
    Py_XDECREF(watch->kept);
    Py_XDECREF(watch->held);
    Py_XDECREF(watch->probes);
    PyMem_Free(watch);
}

ws_watch *ws_watch_begin(ws_session *session, PyObject *function, PyObject *counters, bool is_region,
                         bool follows_sizes)
{
    ws_watch *watch = ws_allocate(1, sizeof *watch);
    if (!watch) return NULL;
    watch->function = function;
    watch->counters = counters;
    if (!((watch->plan = ws_plan_new()) && (watch->held = PyList_New(0)) && (watch->kept = PyList_New(0)) &&
          (!follows_sizes || (watch->plan->sizes = ws_allocate(1, sizeof(ws_plan_sizes)))) &&
          (watch->probes = PyDict_New()) &&
          (watch->recording = PyObject_CallOneArg(ws_py_replay.Recording, is_region ? Py_True : Py_False)) &&
          (WS_PUSH(watch->frames, (ws_watched_frame){0}) || !ws_no_memory()))) {
        watch_free(watch);
        return NULL;
    }
    watch->plan->is_region = is_region;
    ws_listen(session, &watch->listener, &ws_watch_events);
    /* These come first, since reading a tensor under another mode would run the user's code. */
    PyObject *probes = ws_hold(watch, PyObject_CallNoArgs(ws_py_replay.ambient_probes));
    if (probes) ws_guard_probes(watch, probes);
    return watch;
}

static void start(ws_watch *watch)
{
    ws_let_go(watch);
    if (!watch->is_refused && ws_start_tracing(&tracer)) (void)ws_failed(watch, NULL);
    /* A finaliser's Python would pass for the step's. */
    if ((watch->is_tracing = !watch->is_refused)) watch->collected_garbage = PyGC_Disable();
}

static PyObject *stop(ws_watch *watch, PyObject *result)
{
    ws_exception raised = ws_set_aside();
    stop_tracing(watch);
    if (result)
        end_instruction(watch, watch->frames.items);
    else
        ws_abandon(watch);
    ws_raise_again(raised);
    return result;
}

PyObject *ws_watch_function(ws_watch *watch, PyObject *args, PyObject *kwargs)
{
    PyObject *roots[] = {watch->function, args, kwargs};
    if (!watch->is_refused) ws_watching = watch;
    for (int i = 0; i < 3; i++)
        ws_admit(watch, ws_guard_from(0, WS_FETCH_ROOT, NULL, i), roots[i]);
    ws_watch_unpacked_call(watch, roots, kwargs ? 3 : 2);
    start(watch);
    return stop(watch, PyObject_Call(roots[0], args, kwargs));
}

/* The roots are the function and its arguments. Python has made the dict for **kwargs, so that is new. */
PyObject *ws_watch_region(ws_watch *watch, const ws_python_call *call)
{
    if (!watch->is_refused) ws_watching = watch;
    ws_admit(watch, ws_guard_from(0, WS_FETCH_ROOT, NULL, 0), watch->function);
    ws_local *arguments = call->frame.locals;
    for (int i = 0; i < call->argument_count; i++) {
        ws_guard guard = ws_guard_from(0, WS_FETCH_ROOT, NULL, 1 + i);
        if (ws_may_hold_counter(watch, &guard, ws_object_in(arguments[i])))
            ws_set_local_apart(watch, &arguments[i]);
        ws_admit(watch, guard, ws_object_in(arguments[i]));
    }
    if (call->frame.code->co_flags & CO_VARKEYWORDS) {
        PyObject *keywords = ws_object_in(arguments[call->argument_count - 1]);
        ws_use_operand(watch, keywords, WS_OPENED);
        if (!watch->is_refused) ws_find_known(watch, keywords)->guard = WS_NONE;
    }
    watch->frames.items[0].passes = true;
    start(watch);
    return stop(watch, ws_run_call(call));
}

static void require_ambient_state_restored(ws_watch *watch)
{
    PyObject *probe = NULL, *first = NULL;
    for (Py_ssize_t at = 0; !watch->is_refused && PyDict_Next(watch->probes, &at, &probe, &first);) {
        PyObject *last = ws_hold(watch, ws_probe(probe));
        if (last && !ws_same_value(first, last))
            ws_refuse(watch, "the step leaves the grad mode, or another of PyTorch's, changed");
    }
}

/* Maps the address of each old object to its register. */
static PyObject *list_registers(ws_watch *watch)
{
    PyObject *registers = PyDict_New();
    for (size_t i = 0; registers && i < watch->known.count; i++) {
        ws_known *known = watch->known.items[i];
        if (known->guard == WS_NONE) continue;
        if (known->loose_uses && !known->is_given) ws_pin(watch, known);
        PyObject *address = PyLong_FromVoidPtr(known->object), *number = PyLong_FromLong(known->guard);
        if (!address || !number || PyDict_SetItem(registers, address, number)) Py_CLEAR(registers);
        Py_XDECREF(address);
        Py_XDECREF(number);
    }
    return registers;
}

static ws_plan *complete(ws_watch *watch, PyObject *result)
{
    if (!watch->has_flushed) ws_refuse(watch, "the step computes no tensor");
    require_ambient_state_restored(watch);
    PyObject *writes = ws_find_writes(watch), *registers = ws_hold(watch, list_registers(watch));
    PyObject *script = watch->is_refused
                           ? NULL
                           : ws_call_recording(watch, "finish",
                                               Py_BuildValue("OOOni", result, writes, registers,
                                                             (Py_ssize_t)watch->plan->guards.count,
                                                             watch->plan->final_break != NULL));
    if (!script || (ws_plan_complete(watch->plan, script) && ws_failed(watch, NULL))) return NULL;
    return (ws_plan *)Py_NewRef(watch->plan);
}

ws_plan *ws_watch_end(ws_watch *watch, PyObject *result, PyObject **refusal)
{
    ws_exception raised = ws_set_aside();
    ws_watching = NULL;
    if (!result) ws_abandon(watch);
    ws_plan *plan = watch->is_refused ? NULL : complete(watch, result);
    *refusal = watch->refusal;
    ws_exception signalled = watch->signalled;
    watch_free(watch);
    ws_raise_again(signalled);
    ws_raise_again(raised);
    return plan;
}
