#include "module/finding/finder.h"

#include "capture/record/modes.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"

/* Calls after which a loop is taken to be over. Its next backward pass would show otherwise. */
enum { MOST_IDLE_CALLS = 20000, MOST_SURVEYED_CALLS = 200000 };

_Thread_local ws_finder ws_thread_finder;

static PyObject *on_idle_call(const ws_python_call *call);
static PyObject *on_recorded_call(ws_tracker *tracker, const ws_python_call *call);
static PyObject *on_torch_call(const ws_call *call);

static bool is_recording(const ws_finder *finder)
{
    return finder->iteration && finder->iteration->recording.session;
}

bool ws_is_finding(void)
{
    const ws_finder *finder = &ws_thread_finder;
    return finder->owner && !finder->compiled_steps && !ws_paused && !ws_is_recorder();
}

/* The hook and the mode */

/* A function that has just been told that there is a mode is about to call it. */
static bool may_be_dispatching(void)
{
    const PyCodeObject *code = ws_running_code();
    for (Py_ssize_t i = 0; code && i < PyTuple_GET_SIZE(code->co_names); i++)
        if (PyTuple_GET_ITEM(code->co_names, i) == ws_names.handle_torch_function) return true;
    return false;
}

/* It is not taken off, or put on, while PyTorch has it in hand. Keeps an exception. */
static int set_mode(ws_finder *finder, bool is_wanted)
{
    if (is_wanted == finder->has_mode || finder->torch_calls || (!is_wanted && may_be_dispatching()))
        return 0;
    ws_exception raised = ws_set_aside();
    int status = 0;
    finder->torch_calls++;
    if (is_wanted) {
        status = ws_steal_bool(PyObject_CallNoArgs(ws_py_modes.count_function_modes));
        finder->has_mode = !status && !(status = ws_push_function_mode());
    } else {
        finder->has_mode = false;
        if (ws_pop_function_mode() != 1)
            status = ws_steal_status(PyObject_CallNoArgs(ws_py_modes.remove_modes));
    }
    finder->torch_calls--;
    ws_mode_owner = finder->has_mode ? on_torch_call : NULL;
    ws_raise_again(raised);
    return status < 0 ? -1 : 0;
}

static bool awaits_call_in_c(const ws_finder *finder)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(finder->awaited); i++)
        if (ws_is_in_c(&((ws_bounds *)PyList_GET_ITEM(finder->awaited, i))->begin)) return true;
    return false;
}

/* An eager iteration is followed from its last backward to its end, unless one call holds it all. */
static bool looks_for_end(const ws_iteration *timed)
{
    return timed && ws_is_past_backward(timed) && !timed->bounds->ends_with_call;
}

static bool follows_every_call(const ws_finder *finder)
{
    return finder->survey || looks_for_end(finder->iteration);
}

/* Makes both suit the finder's state. */
static int settle(ws_finder *finder)
{
    if (is_recording(finder)) return 0;
    const ws_iteration *timed = finder->iteration;
    bool listens = finder->owner && !finder->compiled_steps &&
                   (follows_every_call(finder) || (!finder->is_aside && PyList_GET_SIZE(finder->awaited)));
    bool wants_mode =
        listens && (finder->survey || (timed ? looks_for_end(timed) && ws_is_in_c(&timed->bounds->end)
                                             : awaits_call_in_c(finder)));
    int status = set_mode(finder, wants_mode);
    ws_hook_idle_calls(listens || (finder->has_mode && !finder->compiled_steps) ? on_idle_call : NULL);
    return status;
}

static PyObject *settled(ws_finder *finder, PyObject *result)
{
    if (settle(finder)) Py_CLEAR(result);
    return result;
}

/* Iterations */

static ws_bounds *find_beginning(const ws_finder *finder, const PyCodeObject *caller, PyObject *callee)
{
    for (Py_ssize_t i = 0; finder->owner && i < PyList_GET_SIZE(finder->awaited); i++) {
        ws_bounds *bounds = (ws_bounds *)PyList_GET_ITEM(finder->awaited, i);
        if (ws_is_at(&bounds->begin, caller, callee) && bounds->line == ws_running_line()) return bounds;
    }
    return NULL;
}

/* The finder's own Python is not the program's. */
static int begin(ws_finder *finder, ws_bounds *bounds, PyObject *args, PyObject *kwargs)
{
    int tracks_grad = ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_grad_enabled));
    if (tracks_grad <= 0) return tracks_grad;
    finder->iterations++;
    finder->idle_calls = 0;
    finder->torch_calls++;
    finder->iteration = ws_begin_iteration(bounds, args, kwargs, on_recorded_call);
    finder->torch_calls--;
    return finder->iteration ? 0 : -1;
}

static bool can_end(const ws_finder *finder)
{
    const ws_recording *recording = &finder->iteration->recording;
    const ws_session *session = recording->session;
    return !finder->torch_calls && !finder->compiled_steps &&
           (!session || (ws_recorder.session == session && !ws_recorder.depth && !recording->tracker.watch &&
                         (ws_active == session || session->has_stopped)));
}

/* After a miss, the step waits for a backward pass to show that its loop goes on. Keeps an exception. */
static int end(ws_finder *finder)
{
    ws_iteration *iteration = finder->iteration;
    finder->iteration = NULL;
    finder->torch_calls++;
    int status = ws_end_iteration(iteration);
    finder->torch_calls--;
    for (Py_ssize_t i = finder->owner && iteration->bounds->misses ? PyList_GET_SIZE(finder->awaited) : 0;
         i--;)
        if (PyList_GET_ITEM(finder->awaited, i) == (PyObject *)iteration->bounds)
            status |= PyList_SetSlice(finder->awaited, i, i + 1, NULL);
    ws_release_iteration(iteration);
    return status;
}

/* Before a call. */
static int end_if_overdue(ws_finder *finder, const PyCodeObject *caller, PyObject *callee)
{
    const ws_iteration *iteration = finder->iteration;
    if (!iteration) return 0;
    const ws_session *session = iteration->recording.session;
    bool is_overdue = !finder->owner || ws_has_strayed(iteration) || (session && session->has_stopped) ||
                      (ws_is_past_backward(iteration) && find_beginning(finder, caller, callee));
    return is_overdue && can_end(finder) ? end(finder) : 0;
}

/* After a call. One that may become a region must run to its end first, and cannot be one that pauses. */
static int end_if_finished(ws_finder *finder, const PyCodeObject *caller, PyObject *callee)
{
    ws_iteration *iteration = finder->iteration;
    if (!iteration) return 0;
    ws_note_return(iteration, caller, callee);
    return ws_is_finished(iteration) && !iteration->recording.tracker.possible_regions && can_end(finder)
               ? end(finder)
               : 0;
}

/* PyTorch's calls */

static int tell_survey(ws_finder *finder, const ws_call *call, PyObject *result, double began)
{
    finder->torch_calls++;
    int goes_on = ws_steal_bool(PyObject_CallFunction(
        finder->survey, "OOOOiLd", call->function, call->args, call->kwargs ? call->kwargs : Py_None, result,
        finder->kept_frames, finder->iterations, began - finder->surveyed_at));
    finder->surveyed_at = ws_seconds();
    finder->torch_calls--;
    finder->kept_frames = INT_MAX;
    finder->idle_calls = 0;
    if (goes_on <= 0) Py_CLEAR(finder->survey);
    return goes_on < 0 ? -1 : 0;
}

static PyObject *make_torch_call(ws_finder *finder, const ws_call *call)
{
    finder->torch_calls++;
    PyObject *result =
        ws_active ? ws_handle_call(ws_active, call) : PyObject_Call(call->function, call->args, call->kwargs);
    finder->torch_calls--;
    return result;
}

/* Hooks a later call, in which the mode can change. */
static PyObject *settled_later(ws_finder *finder, PyObject *result)
{
    finder->torch_calls++;
    result = settled(finder, result);
    finder->torch_calls--;
    return result;
}

static int count_idle_call(ws_finder *finder)
{
    if (!finder->owner || ++finder->idle_calls < (finder->survey ? MOST_SURVEYED_CALLS : MOST_IDLE_CALLS))
        return 0;
    finder->idle_calls = 0;
    Py_CLEAR(finder->survey);
    return (finder->iteration && can_end(finder) && end(finder)) ||
                   PyList_SetSlice(finder->awaited, 0, PY_SSIZE_T_MAX, NULL)
               ? -1
               : 0;
}

/* PyTorch has taken the function mode off its stack, and will put it back. */
static PyObject *on_torch_call(const ws_call *call)
{
    ws_finder *finder = &ws_thread_finder;
    if (finder->torch_calls || finder->compiled_steps || ws_is_inside_capture())
        return make_torch_call(finder, call);
    const PyCodeObject *caller = ws_running_code();
    int status = end_if_overdue(finder, caller, call->function);
    if (!status && !is_recording(finder)) status = count_idle_call(finder);
    ws_bounds *bounds = status || finder->iteration || !ws_is_finding()
                            ? NULL
                            : find_beginning(finder, caller, call->function);
    if (bounds) status = begin(finder, bounds, call->args, call->kwargs);
    bool is_surveyed = finder->survey && !finder->iteration && !ws_are_frames_taken();
    double began = is_surveyed ? ws_seconds() : 0;
    PyObject *result = status ? NULL : make_torch_call(finder, call);
    if (result && is_surveyed && finder->survey && tell_survey(finder, call, result, began)) Py_CLEAR(result);
    if (result && end_if_finished(finder, caller, call->function)) Py_CLEAR(result);
    return settled_later(finder, result);
}

/* Python's calls */

static PyObject *run_in_torch(ws_finder *finder, ws_tracker *tracker, const ws_python_call *call)
{
    finder->torch_calls++;
    PyObject *result = tracker ? ws_track_call(tracker, call) : ws_run_call(call);
    finder->torch_calls--;
    return result;
}

static bool is_dispatch(const ws_python_call *call)
{
    return (PyObject *)call->frame.code == ws_py_replay.handle_torch_function;
}

static PyObject *run_in_iteration(ws_finder *finder, const ws_python_call *call, bool is_first)
{
    ws_iteration *iteration = finder->iteration;
    const PyCodeObject *caller = call->caller_code;
    PyObject *callee = (PyObject *)call->frame.code; /* which is only compared, once the call is over */
    bool is_recorded = is_recording(finder), stands_aside = !is_recorded && !follows_every_call(finder);
    iteration->holders++;
    finder->is_aside |= stands_aside;
    PyObject *result = settle(finder) ? ws_skip_call(call, NULL)
                       : is_recorded  ? ws_track_call(&iteration->recording.tracker, call)
                                      : ws_run_call(call);
    finder->is_aside &= !stands_aside;
    bool is_last = is_first && iteration->bounds->ends_with_call;
    if (finder->iteration == iteration && result && end_if_finished(finder, caller, callee)) Py_CLEAR(result);
    if (finder->iteration == iteration && is_last && can_end(finder)) {
        iteration->endings = iteration->bounds->endings; /* whatever was seen of them */
        if (end(finder)) Py_CLEAR(result);
    }
    ws_release_iteration(iteration);
    return settled(finder, result);
}

static PyObject *on_recorded_call(ws_tracker *tracker, const ws_python_call *call)
{
    ws_finder *finder = &ws_thread_finder;
    if (finder->torch_calls || finder->compiled_steps || ws_recorder.depth)
        return ws_track_call(tracker, call);
    if (is_dispatch(call)) return run_in_torch(finder, tracker, call);
    if (end_if_overdue(finder, call->caller_code, (PyObject *)call->frame.code))
        return ws_skip_call(call, settled(finder, NULL));
    return finder->iteration ? run_in_iteration(finder, call, false) : on_idle_call(call);
}

static int begin_at_call(ws_finder *finder, ws_bounds *bounds, const ws_python_call *call)
{
    PyObject *args = PyTuple_New(call->argument_count);
    for (int i = 0; args && i < call->argument_count; i++)
        PyTuple_SET_ITEM(args, i, Py_NewRef(ws_object_in(call->frame.locals[i])));
    int status = !args || set_mode(finder, false) || begin(finder, bounds, args, NULL) ||
                 (is_recording(finder) && set_mode(finder, true));
    Py_XDECREF(args);
    return status ? -1 : 0;
}

static PyObject *on_idle_call(const ws_python_call *call)
{
    ws_finder *finder = &ws_thread_finder;
    if (finder->torch_calls || finder->compiled_steps || ws_is_recorder()) return ws_run_call(call);
    if (is_dispatch(call)) return finder->has_mode ? ws_hand_to_mode(call, on_torch_call) : ws_run_call(call);
    if (finder->has_mode && may_be_dispatching()) return run_in_torch(finder, NULL, call);
    if (call->frame.code->co_name == ws_names.compile_wrapper)
        Py_CLEAR(finder->survey); /* torch.compile would trace it */
    if (finder->survey) finder->kept_frames = Py_MIN(finder->kept_frames, ws_running_depth());
    PyObject *callee = (PyObject *)call->frame.code;
    if (end_if_overdue(finder, call->caller_code, callee) || count_idle_call(finder))
        return ws_skip_call(call, settled(finder, NULL));
    ws_bounds *bounds =
        finder->iteration || ws_paused ? NULL : find_beginning(finder, call->caller_code, callee);
    if (bounds && begin_at_call(finder, bounds, call)) return ws_skip_call(call, settled(finder, NULL));
    if (finder->iteration) return run_in_iteration(finder, call, bounds);
    bool stands_aside = !finder->survey && ws_map_get(&finder->leads, callee) < 0;
    finder->is_aside |= stands_aside;
    PyObject *result = settle(finder) ? ws_skip_call(call, NULL) : ws_run_call(call);
    finder->is_aside &= !stands_aside;
    return settled(finder, result);
}

int ws_note_backward(void)
{
    ws_finder *finder = &ws_thread_finder;
    if (!finder->owner || finder->compiled_steps || ws_paused || ws_active) return 0;
    int status = 0;
    finder->is_aside = false;
    if (finder->iteration) {
        finder->iteration->backwards++;
    } else if (!finder->survey && !ws_is_recorder()) {
        finder->torch_calls++;
        status = ws_steal_status(PyObject_CallMethod(finder->owner, "note_backward", NULL));
        finder->torch_calls--;
    }
    return settle(finder) ? -1 : status;
}

PyObject *ws_call_beside_finder(ws_compiled_function *step, PyObject *args, PyObject *kwargs)
{
    ws_finder *finder = &ws_thread_finder;
    if (ws_active || !(finder->owner || finder->has_mode)) return ws_call_step(step, args, kwargs);
    finder->compiled_steps++;
    PyObject *result = settle(finder) ? NULL : ws_call_step(step, args, kwargs);
    finder->compiled_steps--;
    return settled(finder, result);
}

/* For Python */

/* set_finder(owner): begins a block on this thread, or with None ends it. */
static PyObject *set_finder(PyObject *Py_UNUSED(module), PyObject *owner)
{
    ws_finder *finder = &ws_thread_finder;
    PyObject *awaited = NULL, *forwards = NULL;
    if (owner != Py_None &&
        (!(awaited = PyList_New(0)) || !(forwards = PyObject_GetAttrString(owner, "forwards")))) {
        Py_XDECREF(awaited);
        return NULL;
    }
    int status = finder->iteration && can_end(finder) ? end(finder) : 0;
    ws_map_free(&finder->leads);
    finder->leads = (ws_map){0};
    PyObject *old[] = {finder->owner, finder->awaited, finder->forwards, finder->survey};
    finder->owner = awaited ? Py_NewRef(owner) : NULL;
    finder->awaited = awaited;
    finder->forwards = forwards;
    finder->survey = NULL;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(old); i++)
        Py_XDECREF(old[i]);
    return settled(finder, status ? NULL : Py_NewRef(Py_None));
}

static PyObject *end_iteration(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    ws_finder *finder = &ws_thread_finder;
    return settled(finder, finder->iteration && can_end(finder) && end(finder) ? NULL : Py_NewRef(Py_None));
}

/* await_beginning(bounds, leads), where those are code objects. The turn in progress has run unseen. */
static PyObject *await_beginning(PyObject *Py_UNUSED(module), PyObject *args)
{
    ws_finder *finder = &ws_thread_finder;
    PyObject *bounds = NULL, *leads = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &ws_bounds_type, &bounds, &PyList_Type, &leads)) return NULL;
    if (ws_expects_update((ws_bounds *)bounds) < 0) return NULL;
    int is_awaited = finder->owner ? PySequence_Contains(finder->awaited, bounds) : 1;
    if (is_awaited < 0 || (!is_awaited && PyList_Append(finder->awaited, bounds))) return NULL;
    for (Py_ssize_t i = 0; finder->owner && i < PyList_GET_SIZE(leads); i++)
        if (!ws_map_put(&finder->leads, PyList_GET_ITEM(leads, i), 0)) return PyErr_NoMemory();
    finder->idle_calls = 0;
    Py_RETURN_NONE;
}

/* begin_survey(function): see python/wholestep/finding/survey.py. */
static PyObject *begin_survey(PyObject *Py_UNUSED(module), PyObject *function)
{
    ws_finder *finder = &ws_thread_finder;
    Py_XSETREF(finder->survey, Py_NewRef(function));
    finder->surveyed_at = ws_seconds();
    finder->kept_frames = INT_MAX;
    finder->idle_calls = 0;
    return PyLong_FromLongLong(finder->iterations);
}

PyMethodDef ws_finder_functions[] = {
    {"set_finder", set_finder, METH_O, NULL},
    {"end_iteration", end_iteration, METH_NOARGS, NULL},
    {"await_beginning", await_beginning, METH_VARARGS, NULL},
    {"begin_survey", begin_survey, METH_O, NULL},
    {0},
};
