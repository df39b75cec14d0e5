/* The Python calls that a step makes, as a tree.
 *
 * A site is one function, called from one instruction, with a first argument of one class. Which site a call
 * belongs to decides only which plans are tried: their guards decide the rest. */
#pragma once

#include "replay/replay.h"

typedef struct ws_site {
    const void *caller, *type; /* only compared */
    PyCodeObject *code;
    struct ws_site *children, *next;

    /* Of the latest time that its Python ran. */
    int calls, backwards; /* of PyTorch's */
    bool has_break;       /* other than at its end */

    ws_replayer replayer;
    bool is_refused;
    int runs;        /* of its Python, as far as a few */
    PyObject *place; /* a Break with its name, at the user's line; or NULL until it is watched */
    long long run_in, replayed_in; /* the step's latest calls in which it was */
} ws_site;

/* The child for this call, added if it is new. NULL if there is no room. */
ws_site *ws_find_site(ws_site *parent, const ws_python_call *call, int *count);
void ws_drop_children(ws_site *site, int *count);

/* Whether skipping its Python would save anything. */
enum { WS_FEWEST_CALLS = 2 };
bool ws_is_candidate(const ws_site *site);
/* Whether it or a site beneath it, of those that have run since that call, could be watched and has not been.
 */
bool ws_has_untried_site(const ws_site *site, long long since);

/* The outermost candidates that run backward, and whose function is not also that of a site with a break. */
enum { WS_MOST_ISLANDS = 4 };
int ws_find_islands(ws_site *root, ws_site **islands);

/* Appends to the lists: the places of the sites replayed in `call`, and why others are not. */
int ws_list_sites(const ws_site *site, long long call, PyObject *replayed, PyObject *refusals);
int ws_traverse_sites(const ws_site *site, visitproc visit, void *arg);
