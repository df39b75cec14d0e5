#include "module/runner.h"

#include "capture/execute/executable.h"

enum { MOST_PROGRAMS = 64 };

/* A failure to build is a warning, which may be set as an exception. */
static ws_executable *build(ws_session *session, PyObject *programs, const ws_graph *graph)
{
    ws_compiled_function *step = ws_step_of(session);
    PyObject *announcement = PyObject_CallOneArg(ws_py_step.announce_build, (PyObject *)step);
    if (!announcement) return NULL;
    ws_error error = {0};
    ws_status built = WS_OK;
    double start = ws_seconds();
    ws_executable *executable = ws_build_executable(session, graph, &built, &error);
    double seconds = ws_seconds() - start;
    bool succeeded = executable && executable->code;
    ws_note_build(&step->policy, graph, seconds);
    session->costs.builds++;
    session->costs.building += seconds;
    step->compile_seconds += seconds;
    step->compiles += succeeded && programs == step->runner.programs;
    ws_exception raised = ws_set_aside();
    int status = ws_steal_status(PyObject_CallOneArg(announcement, succeeded ? Py_True : Py_False));
    ws_raise_again(raised);
    Py_DECREF(announcement);
    if (!executable || status || PyList_Insert(programs, 0, (PyObject *)executable) ||
        PyList_SetSlice(programs, MOST_PROGRAMS, PY_SSIZE_T_MAX, NULL) ||
        (!succeeded && ws_steal_status(PyObject_CallFunction(ws_py_step.report_build, "Oiy", step,
                                                             built == WS_NO_COMPILER, error.message))))
        Py_CLEAR(executable);
    return executable;
}

static ws_executable *compile(ws_session *session, PyObject *programs, const ws_graph *graph)
{
    ws_compiled_function *step = ws_step_of(session);
    bool is_side_graph = programs == step->runner.side_programs;
    bool at_once = !is_side_graph && (step->compiles_at_once ||
                                      (session->matches_ranks && ws_may_compile_update(&step->policy)));
    const ws_tracker *tracker = step->tracker;
    ws_outlook outlook = is_side_graph && !step->regions.are_on                      ? WS_ON_THE_SIDE
                         : tracker && ws_are_regions_coming(tracker)                 ? WS_WILL_CHANGE
                         : tracker && tracker->has_replayed && step->has_new_regions ? WS_WILL_RECUR
                                                                                     : WS_MAY_RECUR;
    bool builds = !step->interpret_only && !session->is_provisional &&
                  (at_once || ws_should_compile(&step->policy, session->signature, graph, outlook));
    return builds ? build(session, programs, graph) : NULL;
}

static void interpreted(ws_session *session, const ws_graph *graph, double seconds)
{
    ws_note_interpreted(&ws_step_of(session)->policy, graph, seconds);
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
