/* What capture tells a watch. Each does nothing unless this thread's call is being watched, and none fails.
 */
#ifndef WS_REPLAY_WATCH_LISTENER_H
#define WS_REPLAY_WATCH_LISTENER_H

#include "capture/record/record.h"
#include "capture/tape/template.h"
#include "module/function.h"

extern _Thread_local struct ws_watch *ws_watching;

/* Gives a call of the function mode's to `handle`, whose own Python is not followed. Only while watching. */
PyObject *ws_watch_torch_call(const ws_call *call, PyObject *(*handle)(const ws_call *));
/* How a call is finally carried out. */
void ws_watch_handling(const ws_call *call, ws_handling handling);
/* Of a call that touched no element. It is passed through. */
PyObject *ws_watch_result(const ws_call *call, PyObject *result);
/* The template's scalars, filled from the session's arguments, are the session's latest. */
void ws_watch_scalars(const ws_session *session, const ws_template *template);
/* `tensor` is `source` itself, a constant, or was drawn by it from the generator `from`, or is a copy of it.
 */
void ws_watch_input(PyObject *tensor, PyObject *source, PyObject *from);
/* The scalar `slot` is group[key], or item `index` of that unless WS_NONE. With no slot, its truth matters.
 */
void ws_watch_setting(PyObject *group, PyObject *key, int index, int slot);
/* For counters.h. The first three give the register of: the element of an old tensor; a constant, or the
 * scalar `slot`; and a function of one or two registers. The last takes the number that the step then gets.
 */
int ws_watch_element(const void *address, ws_dtype dtype);
int ws_watch_number(PyObject *number, int slot);
int ws_watch_arithmetic(PyObject *function, int first, int second);
void ws_watch_reading(PyObject *number, int source);
/* The call does something that a replay would leave out. With None for a reason, later calls will not. */
void ws_watch_objection(PyObject *reason);
/* The graph is about to run. `compiled` may be NULL. */
void ws_watch_graph(const ws_session *session, ws_executable *executable);

#endif
