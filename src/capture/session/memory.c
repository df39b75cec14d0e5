#include "capture/session/memory.h"

#include "capture/session/session.h"
#include "capture/torch/device.h"
#include "ir/build.h"

/* A storage's pieces are searched in turn, so there must not be too many. */
enum { PIECE_LIMIT = 4096 };

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `piece` */
#define EACH_PIECE(piece, memory, first) \
    for (ws_piece *piece = piece_at(memory, first); (piece); (piece) = piece_at(memory, (piece)->next))
/* NOLINTEND(bugprone-macro-parentheses) */

static ws_piece *piece_at(const ws_memory *memory, int number)
{
    return number == WS_NONE ? NULL : &memory->pieces.items[number];
}

/* Borrowed, or NULL if the storage has died. Its tensors keep it alive. */
static PyObject *storage_object(const ws_tracked_storage *storage)
{
    PyObject *object = PyObject_CallNoArgs(storage->weak);
    Py_XDECREF(object);
    return object == Py_None ? NULL : object;
}

static int add_storage(ws_memory *memory, PyObject *tensor, PyObject *object, bool fresh)
{
    int is_private = fresh ? 1 : ws_steal_bool(PyObject_CallMethodNoArgs(object, ws_names.resizable));
    if (!is_private) is_private = ws_steal_bool(PyObject_CallOneArg(ws_py_storages.is_private, tensor));
    PyObject *weak = is_private < 0 ? NULL : PyWeakref_NewRef(object, NULL);
    if (!weak) return -1;
    int number = (int)memory->storages.count;
    if (!WS_RESERVE(memory->storages, 1) || !ws_map_put(&memory->index, object, number)) {
        Py_DECREF(weak);
        return ws_no_memory();
    }
    memory->storages.items[memory->storages.count++] =
        (ws_tracked_storage){weak, WS_NONE, WS_NONE, 0, fresh, !is_private};
    return number;
}

static int find_storage(ws_memory *memory, PyObject *tensor, bool fresh)
{
    PyObject *object = PyObject_CallOneArg(ws_py_torch.untyped_storage, tensor);
    if (!object) return -1;
    int number = fresh ? WS_NONE : ws_map_get(&memory->index, object);
    if (number == WS_NONE || !storage_object(&memory->storages.items[number]))
        number = add_storage(memory, tensor, object, fresh);
    Py_DECREF(object);
    return number;
}

static int add_piece(ws_session *session, int number, const ws_tensor_desc *layout, ws_id value,
                     ws_id position)
{
    ws_memory *memory = &session->memory;
    ws_tracked_storage *storage = &memory->storages.items[number];
    int *list = position == WS_NONE ? &storage->reads : &storage->writes;
    if (!WS_PUSH(memory->pieces, (ws_piece){*layout, value, position, number, *list})) return ws_no_memory();
    *list = (int)memory->pieces.count - 1;
    if (++storage->piece_count > PIECE_LIMIT) session->flush_soon = WS_TOO_MANY_PIECES;
    return 0;
}

static bool is_written_through_another(const ws_memory *memory, int number, const ws_tensor_desc *layout)
{
    for (size_t i = 0; memory->overwrites && i < memory->storages.count; i++) {
        const ws_tracked_storage *other = &memory->storages.items[i];
        if ((int)i == number || other->fresh) continue;
        EACH_PIECE(piece, memory, other->writes)
        if (ws_spans_overlap(&piece->layout, layout) && storage_object(other)) return true;
    }
    return false;
}

/* Whether the elements of one are those of the other, perhaps under another dtype. */
static bool can_bitcast(const ws_tensor_desc *written, const ws_tensor_desc *read)
{
    return ws_is_aligned(read) && ws_dtypes[written->dtype].bytes == ws_dtypes[read->dtype].bytes &&
           (read->dtype != WS_BOOL || written->dtype == WS_BOOL);
}

static ws_piece piece_as(ws_graph *graph, const ws_piece *piece, ws_dtype dtype)
{
    ws_piece cast = *piece;
    cast.layout.dtype = dtype;
    cast.value = ws_bitcast(graph, piece->value, dtype);
    return cast;
}

static ws_storage_state state_of(const ws_memory *memory, int number, const ws_tensor_desc *layout)
{
    const ws_tracked_storage *storage = &memory->storages.items[number];
    if (storage->shared && is_written_through_another(memory, number, layout)) return WS_PENDING_ALIASED;
    ws_storage_state state = storage->piece_count ? WS_WAS_READ : WS_UNTOUCHED;
    EACH_PIECE(piece, memory, storage->writes)
    {
        if (!ws_spans_overlap(&piece->layout, layout)) continue;
        if (!can_bitcast(&piece->layout, layout)) return WS_PENDING_ALIASED;
        state = WS_PENDING;
    }
    return state;
}

int ws_state_of(ws_session *session, const ws_tensor *tensor)
{
    int number = find_storage(&session->memory, tensor->object, false);
    return number < 0 ? -1 : (int)state_of(&session->memory, number, &tensor->layout);
}

bool ws_graph_uses(const ws_memory *memory, PyObject *storage, const ws_tensor_desc *layout, bool only_fresh)
{
    int number = ws_map_get(&memory->index, storage);
    const ws_tracked_storage *tracked = number == WS_NONE ? NULL : &memory->storages.items[number];
    if (tracked && tracked->piece_count && storage_object(tracked)) return tracked->fresh || !only_fresh;
    return !only_fresh && is_written_through_another(memory, WS_NONE, layout);
}

int ws_expose(ws_session *session, const ws_tensor *tensor)
{
    int number = find_storage(&session->memory, tensor->object, false);
    if (number < 0) return -1;
    session->memory.storages.items[number].shared = true;
    return 0;
}

static int refuse_aliased(void)
{
    PyErr_SetString(PyExc_BufferError,
                    "wholestep cannot follow memory that one step uses under dtypes of two sizes, "
                    "or through DLPack, in a backward pass or an optimizer's update");
    return -1;
}

static ws_id add_input(ws_session *session, int number, const ws_tensor_desc *layout)
{
    session->unweighed_bytes += ws_span(layout);
    int slot = ws_add_slot(session, layout, storage_object(&session->memory.storages.items[number]));
    if (slot < 0) return WS_NONE;
    return ws_input(&session->graph, slot, layout->dtype, &layout->shape, layout->strides);
}

static bool covers_exactly(const ws_tensor_desc *whole, const ws_tensor_desc *part)
{
    return whole->data == part->data && whole->dtype == part->dtype && ws_span(whole) == ws_span(part) &&
           ws_is_dense(whole);
}

/* A part of an earlier input becomes an input of its own, so that its offset stays out of the graph. */
static ws_id read_bytes(ws_session *session, int number, const ws_tensor_desc *layout)
{
    ws_memory *memory = &session->memory;
    EACH_PIECE(piece, memory, memory->storages.items[number].reads)
    if (ws_same_layout(&piece->layout, layout) || covers_exactly(&piece->layout, layout))
        return ws_read_part(&session->graph, &piece->layout, piece->value, layout);
    ws_id input = add_input(session, number, layout);
    return input == WS_NONE || add_piece(session, number, layout, input, WS_NONE) ? WS_NONE : input;
}

/* Replaces the pending pieces that `layout`, which covers them, overlaps. */
static int replace_pieces(ws_session *session, int number, const ws_tensor_desc *layout, ws_id value)
{
    ws_memory *memory = &session->memory;
    ws_tracked_storage *storage = &memory->storages.items[number];
    for (int *link = &storage->writes; *link != WS_NONE;) {
        ws_piece *piece = piece_at(memory, *link);
        if (ws_spans_overlap(&piece->layout, layout)) {
            *link = piece->next;
            storage->piece_count--;
        } else {
            link = &piece->next;
        }
    }
    memory->overwrites |= !storage->fresh;
    return add_piece(session, number, layout, value, ws_count(&session->graph));
}

/* The pending piece that contains `layout`. If there is none, those that it overlaps are merged into one. */
static ws_piece *piece_around(ws_session *session, int number, const ws_tensor_desc *layout)
{
    ws_memory *memory = &session->memory;
    char *start = layout->data, *end = start + ws_span(layout);
    EACH_PIECE(piece, memory, memory->storages.items[number].writes)
    {
        if (ws_span_contains(&piece->layout, layout)) return piece;
        if (!ws_spans_overlap(&piece->layout, layout)) continue;
        char *first = piece->layout.data, *last = first + ws_span(&piece->layout);
        if (first < start) start = first;
        if (last > end) end = last;
    }
    ws_tensor_desc flat = {start,
                           layout->dtype,
                           {1, {(end - start) / (int64_t)ws_dtypes[layout->dtype].bytes}},
                           {1},
                           .device = layout->device};
    ws_id value = read_bytes(session, number, &flat);
    if (value == WS_NONE) return NULL;
    EACH_PIECE(piece, memory, memory->storages.items[number].writes)
    {
        if (!ws_spans_overlap(&piece->layout, &flat)) continue;
        ws_piece part = piece_as(&session->graph, piece, flat.dtype);
        value = ws_write_part(&session->graph, &flat, value, &part.layout, part.value);
    }
    if (replace_pieces(session, number, &flat, value)) return NULL;
    return piece_at(memory, memory->storages.items[number].writes);
}

static PyObject *copy_of(const ws_tensor *tensor)
{
    ws_tensor_desc layout = tensor->layout;
    if (layout.device || layout.is_conjugate || !ws_is_dense(&layout))
        return PyObject_CallOneArg(ws_py_storages.private_copy, tensor->object);
    PyObject *copy = ws_new_tensor(&layout);
    if (copy) memcpy(layout.data, tensor->layout.data, ws_span(&layout));
    return copy;
}

static ws_id read_copy(ws_session *session, const ws_tensor *tensor)
{
    PyObject *copy = copy_of(tensor);
    if (copy) WS_NOTIFY(session, input, copy, tensor->object, NULL);
    ws_id value = copy ? ws_read_object(session, copy) : WS_NONE;
    Py_XDECREF(copy);
    return value;
}

static ws_id read_pending(ws_session *session, int number, const ws_tensor_desc *layout)
{
    const ws_piece *piece = piece_around(session, number, layout);
    if (!piece) return WS_NONE;
    ws_piece whole = piece_as(&session->graph, piece, layout->dtype);
    return ws_read_part(&session->graph, &whole.layout, whole.value, layout);
}

/* Negates the second of each pair. */
static ws_id conjugate(ws_graph *graph, ws_id pairs)
{
    ws_shape shape = ws_shape_of(graph, pairs);
    int64_t strides[WS_MAX_RANK];
    ws_row_major(&shape, strides);
    shape.rank--;
    return ws_place(graph, pairs, ws_unary(graph, WS_NEG, ws_view(graph, pairs, &shape, 1, strides)), 1,
                    strides);
}

ws_id ws_read(ws_session *session, const ws_tensor *tensor)
{
    const ws_tensor_desc *layout = &tensor->layout;
    if (!ws_span(layout)) return ws_full(&session->graph, layout->dtype, &layout->shape, 0);
    ws_memory *memory = &session->memory;
    int number = find_storage(memory, tensor->object, false);
    if (number < 0) return WS_NONE;
    ws_storage_state state = state_of(memory, number, layout);
    if (state == WS_PENDING_ALIASED) return refuse_aliased();
    if (state != WS_PENDING && (memory->storages.items[number].shared || !ws_is_aligned(layout)))
        return read_copy(session, tensor);
    ws_id value =
        state == WS_PENDING ? read_pending(session, number, layout) : read_bytes(session, number, layout);
    return layout->is_conjugate && value != WS_NONE ? conjugate(&session->graph, value) : value;
}

ws_id ws_read_object(ws_session *session, PyObject *object)
{
    ws_tensor tensor;
    return ws_require_tensor(object, &tensor) ? WS_NONE : ws_read(session, &tensor);
}

static bool covers_all_it_overlaps(const ws_memory *memory, int number, const ws_tensor_desc *layout)
{
    EACH_PIECE(piece, memory, memory->storages.items[number].writes)
    if (ws_spans_overlap(&piece->layout, layout) && !ws_span_contains(layout, &piece->layout)) return false;
    return ws_is_dense(layout);
}

int ws_write(ws_session *session, const ws_tensor *tensor, ws_id value)
{
    const ws_tensor_desc *layout = &tensor->layout;
    if (!ws_span(layout)) return 0;
    ws_memory *memory = &session->memory;
    int number = find_storage(memory, tensor->object, false);
    if (number < 0) return -1;
    if (state_of(memory, number, layout) == WS_PENDING_ALIASED || !ws_is_aligned(layout))
        return refuse_aliased();
    if (memory->storages.items[number].shared) session->flush_soon = WS_SHARED_WRITE;
    if (layout->is_conjugate) value = conjugate(&session->graph, value);
    if (covers_all_it_overlaps(memory, number, layout)) return replace_pieces(session, number, layout, value);
    const ws_piece *piece = piece_around(session, number, layout);
    if (!piece) return -1;
    ws_piece whole = piece_as(&session->graph, piece, layout->dtype);
    return replace_pieces(session, number, &whole.layout,
                          ws_write_part(&session->graph, &whole.layout, whole.value, layout, value));
}

int ws_adopt(ws_session *session, const ws_tensor *tensor, ws_id value)
{
    if (!ws_span(&tensor->layout)) return 0;
    int number = find_storage(&session->memory, tensor->object, true);
    return number < 0 ? -1 : add_piece(session, number, &tensor->layout, value, value + 1);
}

PyObject *ws_new_pending(ws_session *session, const ws_tensor_desc *layout, ws_id value)
{
    ws_tensor tensor = {.layout = *layout};
    if (!(tensor.object = ws_new_tensor(&tensor.layout)) && ws_make_gpu_room()) {
        ws_drop_spent_grads(session);
        tensor.object = ws_new_tensor(&tensor.layout);
    }
    if (tensor.object && ws_adopt(session, &tensor, value)) Py_CLEAR(tensor.object);
    return tensor.object;
}

int ws_track_private(ws_session *session, PyObject *tensor, PyObject **storage)
{
    *storage = PyObject_CallOneArg(ws_py_torch.untyped_storage, tensor);
    return *storage ? add_storage(&session->memory, tensor, *storage, true) : -1;
}

int ws_write_private(ws_session *session, int number, const ws_tensor_desc *layout, ws_id value)
{
    return add_piece(session, number, layout, value, value + 1);
}

ws_id ws_read_private(ws_session *session, PyObject *storage, const ws_tensor_desc *layout)
{
    int slot = ws_add_slot(session, layout, storage);
    return slot < 0 ? WS_NONE
                    : ws_input(&session->graph, slot, layout->dtype, &layout->shape, layout->strides);
}

static int append_output(ws_session *session, const ws_piece *written, PyObject *owner)
{
    ws_memory *memory = &session->memory;
    const ws_tracked_storage *storage = &memory->storages.items[written->storage];
    const ws_tensor_desc *layout = &written->layout;
    ws_id value = written->value, overwrites = storage->shared ? WS_OVERLAPS : WS_FRESH;
    const ws_piece *read = NULL;
    EACH_PIECE(piece, memory, storage->reads)
    {
        if (!ws_spans_overlap(&piece->layout, layout)) continue;
        if (read || !covers_exactly(&piece->layout, layout)) overwrites = WS_OVERLAPS;
        read = piece;
    }
    if (overwrites == WS_FRESH && read) {
        value = ws_read_part(&session->graph, layout, value, &read->layout);
        layout = &read->layout;
        overwrites = read->value;
    } else if (overwrites == WS_FRESH && !storage->fresh) {
        /* Nothing reads the old bytes, but they must survive a failed check. */
        if ((overwrites = add_input(session, written->storage, layout)) == WS_NONE) return -1;
    }
    int slot = ws_add_slot(session, layout, owner);
    if (slot < 0) return -1;
    ws_output(&session->graph, slot, value, overwrites, layout->strides);
    return 0;
}

int ws_append_outputs(ws_session *session)
{
    ws_memory *memory = &session->memory;
    int count = 0;
    for (size_t i = 0; i < memory->storages.count; i++) {
        const ws_tracked_storage *storage = &memory->storages.items[i];
        PyObject *owner = storage->writes == WS_NONE ? NULL : storage_object(storage);
        EACH_PIECE(piece, memory, owner ? storage->writes : WS_NONE)
        {
            if (append_output(session, piece, owner)) return -1;
            count++;
        }
    }
    return count;
}

int ws_append_outputs_before(ws_session *session, ws_id failed, ws_graph *prefix)
{
    ws_memory *memory = &session->memory;
    for (size_t i = 0; i < memory->pieces.count; i++) {
        const ws_piece *piece = &memory->pieces.items[i];
        const ws_tracked_storage *storage = &memory->storages.items[piece->storage];
        PyObject *owner = piece->position == WS_NONE ? NULL : storage_object(storage);
        if (!owner) continue;
        if (piece->position > failed) {
            /* Eager would never have made this tensor. It must not show whatever the allocator left. */
            if (storage->fresh) ws_spoil_memory(&piece->layout);
            continue;
        }
        int slot = ws_add_slot(session, &piece->layout, owner);
        if (slot < 0) return -1;
        ws_output(prefix, slot, piece->value, WS_OVERLAPS, piece->layout.strides);
    }
    return 0;
}

void ws_memory_clear(ws_memory *memory)
{
    while (memory->storages.count)
        Py_DECREF(memory->storages.items[--memory->storages.count].weak);
    memory->pieces.count = 0;
    memory->overwrites = false;
    ws_map_clear(&memory->index);
}

void ws_memory_free(ws_memory *memory)
{
    free(memory->storages.items);
    free(memory->pieces.items);
    ws_map_free(&memory->index);
}
