/* The tape: an entry for each differentiable call.
 *
 * Every call also gets a real node in PyTorch's graph, so grad_fn, hooks and errors behave as in eager. For a
 * view it is PyTorch's own. For the rest it is a placeholder Function that owns the entry, and whose backward
 * records the entry's derivative. Our own walk (backward.h) follows the entries' edges instead, which are
 * valid only in the session that made them, and which PyTorch's graph keeps alive. */
#pragma once

#include "capture/tape/template.h"

/* With neither an entry nor a leaf, it leads to a node that only PyTorch's engine can run. */
typedef struct {
    ws_entry *entry;
    int output;
    PyObject *leaf;
} ws_edge;

/* What an entry keeps of one source. */
typedef struct {
    ws_edge edge;     /* owns its leaf */
    PyObject *tensor; /* the argument itself */
    int64_t version;
    bool has_changed; /* and so was let go */
    PyObject *twin;   /* another tensor with the history that the argument had, if a write could lose that */
    PyObject *values; /* the tensor that backward reads; while NULL, it reads `value` */
    char *stashed;    /* or else these bytes of the entry's stash */
    ws_id value;
} ws_saved_input;

struct ws_entry {
    PyObject ob_base;
    ws_template *template;
    PyObject *node; /* borrowed: the placeholder, or NULL for a view */
    uint64_t serial, epoch, order;
    ws_id start, length; /* of its nodes; and of its epoch's graph, once the call was recorded */
    ws_entry *next, **link;
    ws_saved_input *held;
    ws_scalar_ref *scalars;
    PyObject *stash; /* one storage for the many small values that a fused template needs after a flush */
    PyObject *intermediates; /* a dict from its derivative's origins to tensors, if a flush has kept those */
    bool has_intermediates;  /* there, or in the stash */
    bool released, saves_outputs;
    PyObject *const *outputs; /* while the placeholder is being made */

    /* The state of a walk. */
    ws_operand_ref *cotangents; /* by output; owns the tensors */
    PyObject *strides;          /* a list of theirs, or NULL: see strides.h */
    PyObject *unpacked;         /* the saved outputs */
    bool visited, needed, is_target;
    bool is_partial; /* eager would not run all the calls of its fused template */
};

extern PyTypeObject ws_entry_type;

/* A tensor that is written becomes the placeholder's output, so it must be among its inputs. */
static inline bool ws_is_placeholder_input(const ws_source *source)
{
    return source->differentiable || source->written;
}

/* Pastes a template, makes or writes its outputs, and puts it on the tape. The caller releases `outputs`. New
 * ones are laid out as `layouts` says, unless that is NULL. */
int ws_apply(ws_session *session, ws_template *template, const ws_operand_ref *sources,
             const ws_scalar_ref *scalars, const ws_tensor_desc *layouts, PyObject **outputs);
/* Only the last of those, for `outputs` that have no history yet. */
int ws_tape_call(ws_session *session, ws_template *template, const ws_operand_ref *sources,
                 const ws_scalar_ref *scalars, PyObject *const *outputs);
/* For a real call that made views. */
int ws_tape_views(ws_session *session, ws_template *template, PyObject *const *sources,
                  PyObject *const *outputs);
/* A copy of the template and numbers, outside any session. It holds no tensors yet, and writes to none. */
ws_entry *ws_entry_like(const ws_entry *model);
/* Once the source's tensor and edge are held. */
int ws_keep_history(ws_entry *entry, int source);
/* The entry that has this node of PyTorch's graph, or NULL. It is borrowed. */
int ws_entry_of(const ws_session *session, PyObject *node, ws_entry **entry);
/* Which output of that entry is the node's output `number`. */
int ws_output_of(const ws_session *session, PyObject *node, const ws_entry *entry, int number);
/* The edge's leaf is borrowed. */
int ws_edge_of(ws_session *session, PyObject *tensor, ws_edge *edge);

static inline bool ws_has_changed(const ws_saved_input *held)
{
    return held->has_changed || (held->tensor && ws_version(held->tensor) != held->version);
}

/* Readies an entry for its derivative. Raises, as eager does, if what it saved is freed or out of date. */
int ws_entry_unpack(ws_entry *entry);
/* Records the derivative of an unpacked entry, from its cotangents, and drops both. `request` needs only its
 * bytes for sources. Given `strides`, an answer of strides.h, each gradient is a new tensor. Absent ones are
 * {WS_NONE, NULL}. */
int ws_entry_reverse(ws_session *session, ws_entry *entry, char *request, bool create_graph,
                     PyObject *strides, ws_operand_ref *gradients);
void ws_entry_end_walk(ws_entry *entry);
void ws_entry_release(ws_entry *entry);
/* If it is released, frees the outputs that its placeholder saved. A flush does so at the latest. */
int ws_entry_forget_outputs(ws_entry *entry);

/* Before a flush: frees what released entries saved, and stores the other entries' values in tensors. */
int ws_tape_prepare_flush(ws_session *session);
void ws_tape_drop_views(ws_session *session);
void ws_tape_close(ws_session *session);

/* The placeholder's forward(ctx, entry, *inputs). */
PyObject *ws_placeholder_forward(PyObject *module, PyObject *const *args, Py_ssize_t count);
