/* A template is what one PyTorch call does, for one set of argument layouts, as a small graph that is pasted
 * into the session's. Python learns it once. The template of its derivative is made from it here. */
#pragma once

#include "capture/session/session.h"

/* A tensor that the call reads: its arguments first, then its own constants and random draws. */
typedef struct {
    ws_id node;
    ws_tensor_desc layout; /* of its gradient */
    bool differentiable;   /* eager's graph has an edge to it */
    bool saved;            /* eager's backward reads it, and checks its version */
    bool may_be_saved;     /* in a derivative: eager's formula reads it, and may have saved it again */
    bool aliased;          /* eager saves a view of it, which a later `.data =` leaves alone */
    bool needed;           /* our derivative reads it */
    bool written;
    bool unread;          /* no node takes it */
    bool stands_in;       /* in a fused template: it only repeats a differentiable value, see `stand_ins` */
    bool is_intermediate; /* and may be read only in the call's own graph */
    PyObject *object;     /* a constant tensor, a function that draws one from a generator, or NULL */
    int origin; /* in a derivative: which of the call's sources, outputs, cotangents, then pasted nodes */
} ws_source;

/* A tensor that the call makes or writes to. */
typedef struct {
    ws_id node;
    ws_tensor_desc layout;
    int argument; /* the source that it overwrites, or WS_NONE */
    bool differentiable, saved, bumps_version;
    int origin; /* in a derivative: the source whose gradient it is */
} ws_template_output;

typedef struct {
    double value;
    int argument; /* which of the call's numbers that are data gives the value instead, or WS_NONE */
} ws_template_scalar;

typedef struct ws_template {
    PyObject ob_base;
    ws_graph graph;
    int source_count, output_count, scalar_count;
    ws_source *sources;
    ws_template_output *outputs;
    ws_template_scalar *scalars;
    PyObject *fallibles; /* a tuple, with an object for each CHECK and DELEGATE in turn */
    /* What the call returns: None, an index, or a tuple of both, to be passed to `container`. An index counts
     * the outputs and then the sources. */
    PyObject *returns, *container;
    bool is_view;        /* the real call only makes views, and the graph serves for their derivative */
    bool differentiable; /* some output is */
    bool frees;          /* eager's backward can run only once without retain_graph */
    bool *saved_nodes;   /* by node, or NULL if eager saves nothing but the call's arguments */
    /* Of a fused template (fused.h) and its differentiable derivatives, and otherwise NULL. By node, the
     * source that has its value, or WS_NONE. Such a node is there only to carry gradients. */
    int *stand_ins;
    bool may_split; /* eager can run backward once for some of its sources, and again for the others */
    bool writes;
    bool elementwise;        /* a single operator, which may write to a tensor that it also reads */
    PyObject *eager_nodes;   /* see python/wholestep/capture/learn/eager_nodes.py; or NULL */
    PyObject *check_changes; /* in a derivative: what EagerNodes.checker gave; or NULL */
    PyObject *derivatives;   /* a dict, or NULL */
    PyObject *lesson;        /* a function that learns it again; or NULL */
    /* Of one that was made by resizing: the template whose sizes `eager_nodes` has. Otherwise NULL. */
    struct ws_template *model;
} ws_template;

extern PyTypeObject ws_template_type;

/* The value of a source, and its tensor where one exists. */
typedef struct {
    ws_id value;
    PyObject *tensor;
} ws_operand_ref;

typedef struct {
    ws_id value;
    double number;
} ws_scalar_ref;

ws_template *ws_template_new(int source_count, int output_count, int scalar_count);
/* A copy to be resized, which has no derivatives yet. */
ws_template *ws_copy_template(ws_template *model);
/* Gives it eager's nodes at its own sizes. */
int ws_learn_eager_nodes(ws_template *template);
/* Gives it `stand_ins` for this many nodes, with none set. */
int ws_allow_stand_ins(ws_template *template, size_t nodes);
/* Whether the node has the elements of its first operand, in their order. */
bool ws_only_renames(const ws_graph *graph, ws_id id);

/* Appends the template's nodes. Until the next call, session->renamed maps its ids to the session's. */
int ws_paste(ws_session *session, const ws_template *template, const ws_operand_ref *sources,
             const ws_scalar_ref *scalars);
