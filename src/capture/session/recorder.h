/* The one thread that is recording a step, and how the rest of the process meets its pending tensors.
 *
 * Only one thread records at a time. While it does, every other thread that runs Python has a function mode
 * (python/wholestep/capture/threads.py), which makes a call on a tensor of the graph's wait until the graph
 * has run. If the recorder stalls, as it does when it waits for that very thread, the other runs the graph
 * itself.
 *
 * Neither that nor a signal's handler may happen in the middle of our own work, which is bracketed by
 * ws_enter_capture and ws_leave_capture. The GIL protects all of this state. */
#ifndef WS_CAPTURE_SESSION_RECORDER_H
#define WS_CAPTURE_SESSION_RECORDER_H

#include "capture/session/session.h"

bool ws_is_anyone_recording(void);
bool ws_is_another_recording(void);
/* Waits for another thread's call to end. False if it will not soon. */
bool ws_await_turn(void);
/* Makes `session`, which may be NULL, the one that other threads wait for, and returns the one that was. */
ws_session *ws_set_recorded(ws_session *session);

/* They nest, and do nothing on any other thread than the recorder. */
void ws_enter_capture(void);
void ws_leave_capture(void);
bool ws_is_inside_capture(void);
/* For a real call, in which the user's code may run. The second takes what the first gave. */
int ws_suspend_capture(void);
void ws_resume_capture(int depth);

/* Whether another thread's graph reads or writes this tensor's storage. */
int ws_is_awaited(PyObject *tensor);

/* Whether this thread has the mode that makes it wait. */
extern _Thread_local bool ws_thread_waits;

extern PyMethodDef ws_recorder_functions[];

#endif
