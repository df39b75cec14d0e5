/* Makes a call's template, or finds that it has none, for new sizes from those that were learned at others,
 * with no learning.
 *
 * The templates of one place in a step form a family (sizes/family.h), whose given numbers are the call's
 * key. When a call falls outside the domain, one template is learned some way beyond it. So sizes that keep
 * growing are learned a logarithmic number of times. */
#pragma once

#include "capture/tape/template.h"

/* `families` is a function's dict, and `key` describes the call. None if no family serves it. */
PyObject *ws_recipe_from_family(PyObject *families, const ws_example *key, ws_session *session);
/* For a template, or a tuple of a handling and a lesson, that was learned for the call. It appends to `key`.
 */
int ws_add_to_families(PyObject *families, ws_example *key, const ws_session *session, PyObject *recipe);

/* Calls Python for a recipe, with Ctrl-C held back, and charges the time to the session. `args` may be NULL.
 */
PyObject *ws_learn(ws_session *session, PyObject *learner, PyObject *args);
