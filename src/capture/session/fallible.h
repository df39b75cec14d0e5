/* Nodes that may fail when the graph runs, and the journal that takes Python's state back to such a node. */
#pragma once

#include "capture/session/session.h"

/* The first registers a CHECK with its ir.Failure, and the second a DELEGATE with the operator that it calls.
 * If values can make the node fail, it waits for flush/precheck.h. With `is_on_host`, eager would wait for a
 * GPU here too. */
int ws_add_check(ws_session *session, ws_id node, PyObject *failure, bool is_on_host);
int ws_add_operator(ws_session *session, ws_id node, PyObject *delegate);
/* For a DELEGATE that stands for no operator, and so is not reported. */
int ws_add_delegate(ws_session *session, ws_id node, PyObject *function, bool communicates);

/* Unregisters the nodes from `first` on, which are about to be dropped. */
void ws_forget_fallibles(ws_session *session, ws_id first);

/* The node whose elements a CHECK looks at, through any views. */
ws_id ws_checked_source(const ws_graph *graph, ws_id check);
/* Whether every element of an INPUT, which lies at `data`, is within a CHECK's limits. */
bool ws_holds_for_all(const ws_graph *graph, ws_id input, const void *data, const int64_t *limits);

/* Each comes before the change that it names. */
int ws_journal_generator(ws_session *session, PyObject *generator);
int ws_journal_new_key(ws_session *session, PyObject *dict, PyObject *key);
int ws_journal_grad(ws_session *session, PyObject *tensor);

/* For a change made just before the latest nodes, which eager makes after them. `undo` is a function and its
 * arguments, as ws_rewinding gives one that takes a generator back to where it is now. */
int ws_journal_undo(ws_session *session, PyObject *undo);
PyObject *ws_rewinding(PyObject *generator);

/* Undoes the changes made after this node was recorded. */
int ws_roll_back(ws_session *session, ws_id failed);
/* Raises what eager raises where this CHECK fails. */
void ws_raise_check(const ws_session *session, ws_id failed);
