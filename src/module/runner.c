#include "module/runner.h"

#include "capture/execute/executable.h"

enum { MOST_PROGRAMS = 64 };

/* Whether it added to `programs`, or -1. A failure to build is a warning, which may be set as an exception. A
 * back end that cannot let these sizes vary adds nothing. */
static int build(ws_session *session, PyObject *programs, const ws_graph *graph, const ws_family *family)
{
    ws_compiled_function *step = ws_step_of(session);
    PyObject *announcement = PyObject_CallOneArg(ws_py_step.announce_build, (PyObject *)step);
    if (!announcement) return -1;
    ws_error error = {0};
    ws_status built = WS_OK;
    double start = ws_seconds();
    ws_executable *executable = ws_build_executable(session, graph, family, &built, &error);
    double seconds = ws_seconds() - start;
    bool succeeded = executable && executable->code, is_kept = succeeded || !family;
    if (is_kept) ws_note_build(&step->policy, graph, seconds);
    session->costs.builds++;
    session->costs.building += seconds;
    step->compile_seconds += seconds;
    step->compiles += succeeded && programs == step->runner.programs;
    ws_exception raised = ws_set_aside();
    int status = ws_steal_status(PyObject_CallOneArg(announcement, succeeded ? Py_True : Py_False));
    ws_raise_again(raised);
    Py_DECREF(announcement);
    bool failed = !executable || status ||
                  (is_kept && (PyList_Insert(programs, 0, (PyObject *)executable) ||
                               PyList_SetSlice(programs, MOST_PROGRAMS, PY_SSIZE_T_MAX, NULL))) ||
                  (!succeeded && !(family && built == WS_UNSUPPORTED) &&
                   ws_steal_status(PyObject_CallFunction(ws_py_step.report_build, "Oiy", step,
                                                         built == WS_NO_COMPILER, error.message)));
    Py_XDECREF(executable);
    return failed ? -1 : is_kept;
}

static int grant_wish(ws_session *session, PyObject *programs, const ws_graph *graph, ws_executable *known,
                      const int64_t *symbols)
{
    ws_compiled_function *step = ws_step_of(session);
    ws_wish wish = ws_wish_of(known, symbols);
    *(wish == WS_WANTS_FIXED_SIZES ? &known->lead : &known->untuned) = 0;
    if (!ws_can_afford_build(&step->policy, graph)) return 0;
    if (wish == WS_WANTS_FIXED_SIZES) return build(session, programs, graph, NULL);
    ws_family family = {.count = 0};
    int status = ws_copy_family(&family, &known->family) && ws_refit_with(&step->varying, &family, graph)
                     ? build(session, programs, graph, &family)
                     : 0;
    ws_family_free(&family);
    return status;
}

static int build_for_family(ws_session *session, PyObject *programs, const ws_graph *graph,
                            ws_graph_family *one)
{
    int status = build(session, programs, graph, &one->family);
    one->builds += status > 0;
    one->refusals += status <= 0;
    one->seconds = 0;
    return status;
}

static ws_outlook outlook_of(const ws_compiled_function *step, bool is_side_graph)
{
    const ws_tracker *tracker = step->tracker;
    return is_side_graph && !step->regions.are_on                      ? WS_ON_THE_SIDE
           : tracker && ws_are_regions_coming(tracker)                 ? WS_WILL_CHANGE
           : tracker && tracker->has_replayed && step->has_new_regions ? WS_WILL_RECUR
                                                                       : WS_MAY_RECUR;
}

static int compile(ws_session *session, PyObject *programs, const ws_graph *graph, ws_executable *known,
                   const int64_t *symbols)
{
    ws_compiled_function *step = ws_step_of(session);
    step->varying.latest = NULL;
    if (step->interpret_only || session->is_provisional) return 0;
    if (known) return grant_wish(session, programs, graph, known, symbols);
    bool is_side_graph = programs == step->runner.side_programs;
    if (!is_side_graph && step->compiles_at_once) return build(session, programs, graph, NULL);
    ws_outlook outlook = outlook_of(step, is_side_graph);
    ws_verdict verdict = ws_note_graph(&step->varying, graph, step->calls);
    ws_graph_family *one = step->varying.latest;
    if (!is_side_graph && session->matches_ranks && ws_may_compile_update(&step->policy)) {
        int status = verdict == WS_VARIES_SO ? build_for_family(session, programs, graph, one) : 0;
        return status ? status : build(session, programs, graph, NULL);
    }
    if (verdict == WS_SEEMS_FIXED)
        return ws_should_compile(&step->policy, session->signature, graph, outlook)
                   ? build(session, programs, graph, NULL)
                   : 0;
    return verdict == WS_VARIES_SO && ws_should_compile_family(&step->policy, session->signature, graph,
                                                               outlook, one->builds, one->seconds)
               ? build_for_family(session, programs, graph, one)
               : 0;
}

static void interpreted(ws_session *session, const ws_graph *graph, double seconds)
{
    ws_compiled_function *step = ws_step_of(session);
    seconds = ws_note_interpreted(&step->policy, graph, seconds);
    if (step->varying.latest) step->varying.latest->seconds += seconds;
    step->varying.latest = NULL;
}

static bool splits_at_update(ws_session *session)
{
    ws_compiled_function *step = ws_step_of(session);
    return !step->interpret_only &&
           !ws_should_compile_with_update(&step->policy, session->signature, &session->graph);
}

static bool gives_up(ws_session *session)
{
    const ws_compiled_function *step = ws_step_of(session);
    return !step->interpret_only && !step->runner.is_symbolic &&
           ws_should_retreat(&step->policy, &session->costs);
}

int ws_make_runner(ws_runner *runner)
{
    runner->compile = compile;
    runner->interpreted = interpreted;
    runner->splits_at_update = splits_at_update;
    runner->gives_up = gives_up;
    return (runner->programs = PyList_New(0)) && (runner->side_programs = PyList_New(0)) ? 0 : -1;
}
