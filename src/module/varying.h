/* Notices that a step's graphs differ only in their sizes, and says when one program could serve them all.
 * Start it zeroed. */
#pragma once

#include "sizes/family.h"

enum { WS_GRAPH_FAMILIES = 16 };

typedef struct {
    ws_family family;
    int64_t call;   /* of the step, in which it was last seen */
    int repeats;    /* sightings since its latest new example */
    int builds;     /* for sizes that vary */
    double seconds; /* of interpreting, since the latest of those */
    int refusals;   /* by the back end. A fit that is a coincidence gives way to a better one */
} ws_graph_family;

typedef struct {
    ws_graph_family families[WS_GRAPH_FAMILIES];
    ws_graph_family *latest; /* of the graph that was last noted, or NULL */
    ws_example scratch;
} ws_varying;

typedef enum {
    WS_SEEMS_FIXED, /* as far as the family tells */
    WS_MAY_VARY,    /* the next few calls will show */
    WS_VARIES_SO,   /* the family is fitted, and has foretold an example */
} ws_verdict;

/* For a graph that has no code. Sets `latest`. */
ws_verdict ws_note_graph(ws_varying *varying, const ws_graph *graph, int64_t call);
/* Adds the graph to a family of its skeleton, and fits that again. */
bool ws_refit_with(ws_varying *varying, ws_family *family, const ws_graph *graph);
void ws_varying_free(ws_varying *varying);
