/* Nodes that may fail when the graph runs, and the journal that takes Python's state back to such a node. */
#ifndef WS_CAPTURE_HAZARDS_H
#define WS_CAPTURE_HAZARDS_H

#include "capture/session.h"

/* Registers a CHECK with its ir.Failure, or a DELEGATE with its function. A check of data that is already
 * there is tried at once, so that it raises at its own line. */
int ws_add_hazard(ws_session *session, ws_id node, PyObject *object);
/* The same for a DELEGATE that stands for no operator, and so is not reported. */
int ws_add_delegate(ws_session *session, ws_id node, PyObject *function);

/* The node whose elements a CHECK looks at, through any views. */
ws_id ws_checked_source(const ws_graph *graph, ws_id check);
/* Whether every element of an INPUT, which lies at `data`, is within a CHECK's limits. */
bool ws_holds_for_all(const ws_graph *graph, ws_id input, const void *data, const int64_t *limits);

/* Each comes before the change that it names. */
int ws_journal_generator(ws_session *session, PyObject *generator);
int ws_journal_new_key(ws_session *session, PyObject *dict, PyObject *key);
int ws_journal_grad(ws_session *session, PyObject *tensor);

/* Undoes the changes made after this node was recorded. */
int ws_roll_back(ws_session *session, ws_id failed);
/* Raises what eager raises where this CHECK fails. */
void ws_raise_check(const ws_session *session, ws_id failed);

#endif
