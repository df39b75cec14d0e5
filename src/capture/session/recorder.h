/* The one thread that is recording a step. The GIL protects all of this state.
 *
 * Another thread may run its graph (flush/waiting.h), and a signal's handler may read its tensors, but
 * neither in the middle of capture's own work, which lies between ws_enter_capture and ws_leave_capture. */
#pragma once

#include "capture/session/session.h"

extern struct ws_recorder {
    ws_session *session; /* the innermost, or NULL */
    unsigned long thread;
    uint64_t calls;            /* that have been recorded */
    unsigned long next_thread; /* one that waits for its turn, or 0 */
    int depth;                 /* of ws_enter_capture */
    int waiters;               /* threads that wait for its graph. They go before its next call */
    bool is_lent;              /* another thread is running its graph, or moving a storage */
    PyObject *signals; /* a list of the handlers that were put off, each with its arguments; or NULL */
} ws_recorder;

bool ws_is_recorder(void);
bool ws_is_another_recording(void);
/* Makes `session`, which may be NULL, the one that other threads wait for, and returns the one that was. */
ws_session *ws_set_recorded(ws_session *session);

/* They nest, and do nothing on any other thread than the recorder. */
void ws_enter_capture(void);
void ws_leave_capture(void);
bool ws_is_inside_capture(void);
/* For a real call, in which the user's code may run. The second takes what the first gave. */
int ws_suspend_capture(void);
void ws_resume_capture(int depth);

/* Sleeps without the GIL, for longer as a wait that `began` then goes on. */
void ws_nap(double began);

/* Whether this thread has the mode that makes it wait. */
extern _Thread_local bool ws_thread_waits;

extern PyMethodDef ws_recorder_functions[];
