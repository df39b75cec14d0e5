/* Guards as much of an operand as C code may read. Python that it calls is followed anyway. */
#include "capture/session/mode_stack.h"
#include "replay/watch/watch.h"

/* NOLINTBEGIN(misc-no-recursion) */

enum { DEEPEST = 32, MOST_EFFORT = 5000000 };

typedef struct {
    ws_watch *watch;
    ws_use use;
    int depth;
} reading;

static void refuse_class(ws_watch *watch, const char *format, PyObject *object)
{
    ws_refuse(watch, format, Py_TYPE(object)->tp_name);
}

static void refuse_foreign(ws_watch *watch, PyObject *object)
{
    if (ws_is_tensor(object))
        ws_refuse(watch, "only plain strided tensors are followed");
    else
        refuse_class(watch, "the state of a %s is not followed", object);
}

static bool is_container(ws_kind kind)
{
    return kind == WS_KIND_TUPLE || kind == WS_KIND_LIST || kind == WS_KIND_DICT || kind == WS_KIND_SET;
}

static int read_whole(PyObject *object, void *context);

static void read_items(const reading *how, PyObject *container, ws_kind kind)
{
    ws_guard_items(how->watch, container, false);
    PyObject *key = NULL, *value = NULL;
    if (kind == WS_KIND_DICT) {
        for (Py_ssize_t at = 0; !how->watch->is_refused && PyDict_Next(container, &at, &key, &value);)
            if (!read_whole(key, (void *)how)) read_whole(value, (void *)how);
        return;
    }
    PyObject *items = kind == WS_KIND_SET ? ws_hold(how->watch, ws_order_of(container)) : container;
    for (Py_ssize_t i = 0; items && !how->watch->is_refused && i < Py_SIZE(items); i++)
        read_whole(PySequence_Fast_GET_ITEM(items, i), (void *)how);
}

static void read_members(const reading *how, PyObject *object, const char *const *names)
{
    for (; *names; names++)
        read_whole(ws_read_member(how->watch, object, *names), (void *)how);
}

/* Guards an old sparse or meta tensor by its form and its dense parts. False for any other object. */
static bool read_parts(const reading *how, ws_known *known)
{
    ws_watch *watch = how->watch;
    PyObject *tensor = known->object;
    const int guard = known->guard;
    ws_hiding hiding;
    if (known->is_open || !ws_is_tensor(tensor)) return known->is_open;
    if (ws_hide_modes(&hiding)) return !ws_failed(watch, NULL);
    PyObject *found =
        ws_keep(watch, ws_show_modes(&hiding, PyObject_CallOneArg(ws_py_replay.parts_of, tensor)));
    if (!found || !PyList_GET_SIZE(found)) return false;
    known->is_open = true;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(found); i++) {
        PyObject *function = PyTuple_GET_ITEM(PyList_GET_ITEM(found, i), 0),
                 *value = PyTuple_GET_ITEM(PyList_GET_ITEM(found, i), 1);
        ws_admit(watch, ws_guard_from(guard, WS_FETCH_ARITHMETIC, function, WS_NONE), value);
        if (ws_is_tensor(value)) read_whole(value, (void *)how);
    }
    return true;
}

static bool is_acceptable(ws_use use, ws_kind kind, PyObject *object)
{
    if (use != WS_TEXT && use != WS_ARGUMENT) return true;
    if (kind == WS_KIND_SET) return false; /* its order may depend on addresses */
    return is_container(kind) || kind == WS_KIND_VALUE || kind == WS_KIND_MEMBER || kind == WS_KIND_NUMBER ||
           kind == WS_KIND_COMPUTED || kind == WS_KIND_CLASS || kind == WS_KIND_SLICE ||
           (use == WS_TEXT ? kind == WS_KIND_ITERATOR || PyGen_Check(object)
                           : kind == WS_KIND_TENSOR || (PyObject *)Py_TYPE(object) == ws_py_torch.Generator);
}

/* A `visitproc`. */
static int read_whole(PyObject *object, void *context)
{
    reading how = *(const reading *)context;
    ws_watch *watch = how.watch;
    if (++how.depth > DEEPEST || ++watch->effort > MOST_EFFORT)
        ws_refuse(watch, "the step reads containers that are too large or too deeply nested");
    if (!object || watch->is_refused) return watch->is_refused;
    (void)ws_old(watch, object = ws_look_through(watch, object));
    ws_kind kind = ws_kind_of(watch, object);
    ws_known *known = ws_find_known(watch, object);
    if (kind == WS_KIND_ADDRESS) {
        if (how.use != WS_KEY) ws_refuse(watch, "the step uses the id of a new object, other than as a key");
    } else if (kind == WS_KIND_FOREIGN) {
        if (!known || how.use == WS_TEXT || !read_parts(&how, known)) refuse_foreign(watch, object);
    } else if (!is_acceptable(how.use, kind, object)) {
        refuse_class(watch, how.use == WS_TEXT ? "the step makes text of a %s" : "PyTorch is given a %s",
                     object);
    } else if (is_container(kind)) {
        read_items(&how, object, kind);
    } else if (known && kind == WS_KIND_TENSOR) {
        watch->plan->tensors.items[watch->plan->guards.items[known->guard].number].is_argument = true;
    } else if (known && kind == WS_KIND_NUMBER && how.use == WS_ARGUMENT) {
        ws_note_loose_use(watch, known);
    } else if (known && (kind == WS_KIND_NUMBER || kind == WS_KIND_COMPUTED)) {
        ws_pin(watch, known);
    } else if (kind == WS_KIND_NAMESPACE) {
        read_whole(known ? ws_read_attributes(watch, object)
                         : ws_hold(watch, PyObject_GenericGetDict(object, NULL)),
                   &how);
    } else if (kind == WS_KIND_SLICE) {
        read_members(&how, object, (const char *[]){"start", "stop", "step", NULL});
    } else if (kind == WS_KIND_PARTIAL) {
        read_members(&how, object, (const char *[]){"func", "args", "keywords", NULL});
    } else if (kind == WS_KIND_REFERENCE) {
        read_whole(ws_read_field(watch, object, offsetof(PyWeakReference, wr_object)), &how);
    } else if (kind == WS_KIND_METHOD) {
        ws_read_member(watch, object, "__func__");
        ws_read_member(watch, object, "__self__");
    } else if (kind == WS_KIND_ITERATOR && Py_TYPE(object)->tp_traverse) {
        Py_TYPE(object)->tp_traverse(object, read_whole, &how);
    }
    return watch->is_refused;
}

static bool is_always_true(const PyTypeObject *type)
{
    return !(type->tp_as_number && type->tp_as_number->nb_bool) &&
           !(type->tp_as_mapping && type->tp_as_mapping->mp_length) &&
           !(type->tp_as_sequence && type->tp_as_sequence->sq_length);
}

static void change(ws_watch *watch, ws_known *old, ws_use use)
{
    if (old->kind == WS_KIND_SET && !old->members)
        old->members = ws_keep(watch, PyFrozenSet_New(old->object));
    if (use == WS_UPDATED && (old->kind == WS_KIND_DICT || old->kind == WS_KIND_SET))
        ws_guard_items(watch, old->object, false);
    else if (use != WS_APPENDED || old->kind != WS_KIND_LIST)
        refuse_class(watch, "this change to a %s that outlives the step is not followed", old->object);
    old->is_written = true;
}

void ws_use_operand(ws_watch *watch, PyObject *operand, ws_use use)
{
    if (!operand) return;
    ws_known *old = ws_old(watch, operand = ws_look_through(watch, operand));
    if (use == WS_TRACKED) use = ws_is_tensor(operand) ? WS_WHOLE : WS_PASSED;
    if (use == WS_FORBIDDEN) ws_refuse(watch, "a builtin is called in a way that is not followed");
    if (use == WS_PASSED || watch->is_refused) return;
    ws_kind kind = ws_kind_of(watch, operand);
    if (use == WS_PAIRED)
        use =
            kind == WS_KIND_DICT || kind == WS_KIND_NUMBER || kind == WS_KIND_COMPUTED ? WS_OPENED : WS_WHOLE;
    if (use == WS_SHAPED && (kind == WS_KIND_TUPLE || kind == WS_KIND_LIST)) {
        ws_guard_items(watch, operand, false);
        for (Py_ssize_t i = 0; i < Py_SIZE(operand); i++) {
            PyObject *item = PySequence_Fast_GET_ITEM(operand, i);
            ws_use_operand(watch, item, PyLong_CheckExact(item) ? WS_PASSED : WS_WHOLE);
        }
    } else if (use == WS_CALLED && PyCallable_Check(operand)) {
        ws_watch_callback(watch, operand);
    } else if (use == WS_UPDATED || use == WS_APPENDED || use == WS_MUTATED) {
        if (old) change(watch, old, use);
    } else if (use == WS_SIZED && is_container(kind)) {
        if (old) ws_guard_length(watch, old);
    } else if (use == WS_SIZED && kind == WS_KIND_NUMBER && old) {
        ws_admit(watch, ws_guard_from(old->guard, WS_FETCH_ARITHMETIC, ws_py_builtins.truth, WS_NONE),
                 PyObject_IsTrue(operand) ? Py_True : Py_False);
    } else if (use == WS_SIZED && kind == WS_KIND_ITERATOR) { /* a new deque, or the view of an open dict */
    } else if (use == WS_OPENED && !PyLong_Check(operand)) {  /* an integer may say how many */
        if (kind == WS_KIND_FOREIGN) read_whole(operand, &(reading){watch, WS_WHOLE, 0});
        if (is_container(kind)) ws_guard_items(watch, operand, false);
    } else if (use != WS_SIZED || !is_always_true(Py_TYPE(operand))) {
        read_whole(operand, &(reading){watch, use, 0});
    }
}

/* NOLINTEND(misc-no-recursion) */
