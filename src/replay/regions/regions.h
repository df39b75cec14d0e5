/* Replays the calls inside a step that cannot be replayed whole. docs/replay.md says when.
 *
 * Each Python call that the step makes comes here first. A region is one that a watch proved to be a function
 * of what it read. If its guards hold, its graph is pasted into the session's, and its Python is skipped. If
 * not, its Python runs, and the calls that it makes come here in turn. So the outermost regions are the ones
 * that are used.
 *
 * A step that breaks too often to gain is left to eager PyTorch, and its session sleeps. That wakes only for
 * the islands, which are calls such as an optimizer's closure, and runs each as a graph of its own. */
#pragma once

#include "replay/regions/sites.h"

/* A step's. Start it zeroed. */
typedef struct {
    ws_site root;
    int site_count;
    bool are_on;
    long long calls_on;
    long long spent,
        next_trial;        /* as for a replayer, but of whole calls, since a watch splits their graphs */
    PyObject *sleep;       /* the Break with which the session last fell asleep, while it stays so */
    long long next_waking; /* the call that is recorded from its start again */
} ws_regions;

/* Follows one recorded call. The caller fills the first part. */
typedef struct ws_tracker {
    ws_regions *regions; /* or NULL, to follow calls for `around` alone */
    ws_session *session;
    PyObject *function; /* the step's own, which is no region */
    long long call;
    ws_watch *watch; /* the step's, or a region's; or NULL */
    bool may_start;  /* regions, if the step's own watch is refused */
    bool expects_break;
    /* Gets each call in the place of ws_track_call; or NULL. It may end the tracking beneath calls that have
     * not returned, and then sets `session` to NULL, and keeps the tracker until they have. */
    PyObject *(*around)(struct ws_tracker *tracker, const ws_python_call *call);

    int possible_regions; /* among the calls in progress */
    bool has_watched, has_replayed;
    ws_site *site;  /* of the running function, or NULL */
    bool may_watch; /* its callees */
    bool is_awake;
    ws_site *islands[WS_MOST_ISLANDS];
    int island_count; /* plus one, once they have been looked for */
    struct ws_tracker *outer;
} ws_tracker;

/* Around the call of the step's function, with our modes pushed. */
int ws_begin_tracking(ws_tracker *tracker);
void ws_end_tracking(ws_tracker *tracker);
PyObject *ws_track_call(ws_tracker *tracker, const ws_python_call *call);
/* For a call of torch.overrides.handle_torch_function, which takes longer than recording: does what that
 * would, with `handle` for our function mode. */
PyObject *ws_hand_to_mode(const ws_python_call *call, PyObject *(*handle)(const ws_call *call));

/* Whether regions are about to change the graphs that the step records. */
bool ws_are_regions_coming(const ws_tracker *tracker);
void ws_clear_regions(ws_regions *regions);
