#include "module/finding/iteration.h"

#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"

enum { MOST_LATE_PYTHON_CALLS = 100000 };

/* Whether nothing keeps it from being recorded, or -1. */
static int is_free_to_record(ws_step_call *call)
{
    if (ws_recorder.session || ws_thread_waits) return 0;
    PyObject *obstacle = PyObject_CallOneArg(ws_py_step.obstacle, (PyObject *)call->step);
    int is_free = !obstacle             ? -1
                  : obstacle == Py_None ? !ws_recorder.session
                                        : ws_append_item(&call->report.breaks, obstacle);
    Py_XDECREF(obstacle);
    return is_free;
}

static int begin_recording(ws_iteration *iteration, ws_around around)
{
    ws_recording *recording = &iteration->recording;
    if (ws_begin_recording(&iteration->call, recording)) return -1;
    recording->tracker.around = around;
    if (!PyErr_Occurred() && !ws_push_dispatch_mode()) return ws_begin_tracking(&recording->tracker);
    (void)ws_end_recording(&iteration->call, recording, NULL);
    return -1;
}

ws_iteration *ws_begin_iteration(ws_bounds *bounds, PyObject *args, PyObject *kwargs, ws_around around)
{
    ws_iteration *iteration = ws_allocate(1, sizeof *iteration);
    if (!iteration) return NULL;
    ws_compiled_function *step = (ws_compiled_function *)Py_NewRef(bounds->step);
    *iteration = (ws_iteration){.call = {step, {NULL, args, kwargs}, .signature = WS_NONE},
                                .bounds = (ws_bounds *)Py_NewRef(bounds),
                                .calls_by_backward = WS_NONE,
                                .holders = 1};
    step->calls++;
    int has_update = ws_expects_update(bounds), records = has_update < 0 ? -1 : 0;
    iteration->has_update = has_update;
    if (!records && !ws_is_on_probation(bounds)) {
        int is_wanted = ws_ask_policy(&iteration->call);
        records = is_wanted > 0 ? is_free_to_record(&iteration->call) : is_wanted;
        iteration->is_typical = records == is_wanted;
    }
    iteration->start = ws_seconds();
    if (!records || (records > 0 && !begin_recording(iteration, around))) return iteration;
    ws_release_iteration(iteration);
    return NULL;
}

static int end_recording(ws_iteration *iteration)
{
    ws_recording *recording = &iteration->recording;
    ws_end_tracking(&recording->tracker);
    ws_exception raised = ws_set_aside();
    bool had_mode = ws_pop_function_mode() == 1;
    PyObject *done = ws_pop_dispatch_mode() == 1 ? Py_NewRef(Py_None)
                                                 : PyObject_CallNoArgs(ws_py_modes.remove_dispatch_mode);
    int status = ws_steal_status(ws_end_recording(&iteration->call, recording, done));
    if (had_mode && ws_push_function_mode()) status = -1;
    recording->tracker.session = recording->session = NULL;
    ws_raise_again(raised);
    return status;
}

int ws_end_iteration(ws_iteration *iteration)
{
    ws_step_call *call = &iteration->call;
    ws_bounds *bounds = iteration->bounds;
    bool is_eager = !iteration->recording.session, is_whole = ws_is_finished(iteration);
    int status = is_eager ? 0 : end_recording(iteration);
    if (is_eager) ws_publish(call, !call->report.breaks);
    /* An eager one that strayed has been timed with whatever came after it. */
    ws_tell_policy(call, iteration->start, is_eager, iteration->is_typical && (is_whole || !is_eager));
    const ws_call_costs *costs = &call->report.costs;
    ws_timing *timing = is_eager ? &bounds->eager : &bounds->compiled;
    if (is_whole && !costs->builds && !costs->is_watched && !costs->interpreted)
        *timing = (ws_timing){timing->seconds + costs->seconds, timing->calls + 1};
    if (bounds->eager.calls) call->step->policy.eager = bounds->eager.seconds / (double)bounds->eager.calls;
    bounds->misses = is_whole ? 0 : bounds->misses + 1;
    return status;
}

void ws_release_iteration(ws_iteration *iteration)
{
    if (--iteration->holders) return;
    Py_DECREF(iteration->call.step);
    Py_DECREF(iteration->bounds);
    PyMem_Free(iteration);
}

bool ws_is_past_backward(const ws_iteration *iteration)
{
    const ws_session *session = iteration->recording.session;
    return iteration->backwards + (session ? session->costs.backwards : 0) >= iteration->bounds->backwards;
}

void ws_note_return(ws_iteration *iteration, const PyCodeObject *caller, PyObject *callee)
{
    ws_session *session = iteration->recording.session;
    if (!ws_is_past_backward(iteration)) return;
    if (session && iteration->calls_by_backward == WS_NONE)
        iteration->calls_by_backward = session->costs.calls;
    iteration->late_python_calls++;
    *(session ? &session->costs.endings : &iteration->endings) +=
        ws_is_at(&iteration->bounds->end, caller, callee);
}

bool ws_is_finished(const ws_iteration *iteration)
{
    const ws_session *session = iteration->recording.session;
    int endings = iteration->endings + (session ? session->costs.endings : 0);
    return ws_is_past_backward(iteration) &&
           (!iteration->has_update || endings >= iteration->bounds->endings);
}

bool ws_has_strayed(const ws_iteration *iteration)
{
    const ws_session *session = iteration->recording.session;
    const ws_bounds *bounds = iteration->bounds;
    if (iteration->late_python_calls > MOST_LATE_PYTHON_CALLS) return true;
    if (!session) return iteration->backwards > 8 * bounds->backwards;
    /* A model's own loop may be much longer than it was. */
    int by_backward = iteration->calls_by_backward;
    return session->costs.calls >
           (by_backward == WS_NONE ? 8 * bounds->calls + 256 : by_backward + 2 * bounds->late_calls + 32);
}
