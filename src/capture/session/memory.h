/* What each storage holds, as values of the graph. Tensors are only windows on storages, so views, `.data`
 * and `detach` need no tracking of their own.
 *
 * A storage has the pieces that were read from its real bytes, and the pieces that have a pending value,
 * which are dense and disjoint. It is held weakly: if it dies before the flush, its values are never stored.
 */
#pragma once

#include "capture/torch/tensor.h"
#include "support/map.h"

typedef struct ws_session ws_session;

typedef struct {
    ws_tensor_desc layout;
    ws_id value;
    ws_id position; /* a write takes effect only if no node before this one fails; WS_NONE for a read */
    int storage, next;
} ws_piece;

typedef struct {
    PyObject *weak;
    int reads, writes; /* lists of pieces, newest first, ended by WS_NONE */
    int piece_count;
    bool fresh;  /* made by a recorded call, so its bytes are not written yet */
    bool shared; /* NumPy or another owner may touch its bytes at any time: copy on read, flush on write */
} ws_tracked_storage;

typedef struct {
    WS_ARRAY(ws_tracked_storage) storages;
    WS_ARRAY(ws_piece) pieces; /* in order, with those since replaced: a failed run commits a prefix */
    ws_map index;
    bool overwrites; /* some storage that is not fresh has a pending write */
} ws_memory;

typedef enum {
    WS_UNTOUCHED,
    WS_WAS_READ,
    WS_PENDING,
    WS_PENDING_ALIASED, /* written through another element size or storage: only a flush can read it */
} ws_storage_state;

/* A ws_storage_state, or -1. */
int ws_state_of(ws_session *session, const ws_tensor *tensor);

/* Whether the graph reads or writes a tensor with this storage and layout, or with `only_fresh` makes it. It
 * changes nothing, so that another thread may ask. */
bool ws_graph_uses(const ws_memory *memory, PyObject *storage, const ws_tensor_desc *layout, bool only_fresh);

/* Treats the storage as shared from now on. It must be untouched. */
int ws_expose(ws_session *session, const ws_tensor *tensor);

/* These two raise BufferError for a tensor that is WS_PENDING_ALIASED, and then have changed no value. */
ws_id ws_read(ws_session *session, const ws_tensor *tensor);
int ws_write(ws_session *session, const ws_tensor *tensor, ws_id value);
ws_id ws_read_object(ws_session *session, PyObject *object);

/* A new tensor, in this dense layout, that will hold `value`. */
PyObject *ws_new_pending(ws_session *session, const ws_tensor_desc *layout, ws_id value);
/* Makes a dense tensor that nothing else refers to hold `value`, as if it were new. */
int ws_adopt(ws_session *session, const ws_tensor *tensor, ws_id value);

/* Private memory is a new storage that Python cannot reach. Its parts are written once, and read only by
 * later graphs, so there are no hazards to look for. The first gives a number for the second, and sets
 * `storage`. */
int ws_track_private(ws_session *session, PyObject *tensor, PyObject **storage);
int ws_write_private(ws_session *session, int number, const ws_tensor_desc *layout, ws_id value);
ws_id ws_read_private(ws_session *session, PyObject *storage, const ws_tensor_desc *layout);

/* Appends an OUTPUT for each pending piece that Python can still reach, and returns their count. */
int ws_append_outputs(ws_session *session);
/* The same for the writes made before `failed`, into `prefix`, a copy of the graph up to that node. */
int ws_append_outputs_before(ws_session *session, ws_id failed, ws_graph *prefix);

void ws_memory_clear(ws_memory *memory);
void ws_memory_free(ws_memory *memory);
