/* Rules for the C objects that libraries use inside their models. */
#include "replay/watch/watch.h"

PyObject *ws_look_through(ws_watch *watch, PyObject *object)
{
    return PyWeakref_CheckProxy(object) ? ws_read_field(watch, object, offsetof(PyWeakReference, wr_object))
                                        : object;
}

/* The register of an argument by which a cache finds its entry, or WS_NONE. */
static int register_of_key(ws_watch *watch, PyObject *argument)
{
    ws_use_operand(watch, argument, WS_WHOLE);
    const ws_known *old = ws_old(watch, argument);
    if (old) return old->guard;
    return ws_is_value(watch, argument)
               ? ws_add_guard(watch, ws_guard_from(0, WS_FETCH_HELD, argument, 0), WS_IS_PRESENT, NULL)
               : WS_NONE;
}

/* A guard makes the same call, and fails rather than run the function. So the result is an old object. */
void ws_read_cache(ws_watch *watch, PyObject *const *operands, Py_ssize_t count)
{
    ws_watched_frame *frame = ws_top_frame(watch);
    const ws_known *cache = ws_old(watch, operands[0]);
    PyObject *keywords = frame->keywords, *key = ws_hold(watch, PyTuple_New(count));
    bool is_followed = cache && key && count <= WS_MOST_CACHED_ARGUMENTS && keywords != Py_None;
    for (Py_ssize_t i = 1; is_followed && i < count; i++) {
        int number = register_of_key(watch, operands[i]);
        PyTuple_SET_ITEM(key, i - 1, PyLong_FromLong(number));
        is_followed = number != WS_NONE && !ws_out_of_memory(watch, PyTuple_GET_ITEM(key, i - 1));
    }
    if (!is_followed) {
        ws_refuse(watch, "a cached function is called with a new object, or through another function");
        return;
    }
    PyTuple_SET_ITEM(key, count - 1, Py_NewRef(keywords ? keywords : Py_None));
    size_t positional = (size_t)(count - 1 - (keywords ? PyTuple_GET_SIZE(keywords) : 0));
    PyObject *found = ws_call_without_python(operands[0], operands + 1, positional, keywords);
    if (found) {
        ws_admit(watch, ws_guard_from(cache->guard, WS_FETCH_CACHED, key, 0), found);
        Py_DECREF(found);
    } else {
        PyErr_Clear();
        ws_refuse(watch, "a cached function has no result for these arguments yet");
    }
}

/* Its value, and its default, are settings like the grad mode: guarded at first, and restored by the end. */
void ws_use_variable(ws_watch *watch, PyObject *variable)
{
    PyObject *probe = ws_hold(watch, PyTuple_Pack(2, ws_py_replay.read_variable, variable));
    if (!probe || PyDict_GetItem(watch->probes, probe)) return;
    PyObject *values = ws_hold(watch, ws_probe(probe));
    for (Py_ssize_t i = 0; values && i < PyTuple_GET_SIZE(values); i++) {
        PyObject *value = PyTuple_GET_ITEM(values, i);
        if (Py_IS_TYPE(value, &PyBaseObject_Type)) /* a sentinel, which is old */
            ws_admit(watch, ws_guard_from(0, WS_FETCH_HELD, value, 0), value);
        else if (!ws_is_value(watch, value))
            ws_refuse(watch, "%R holds an object that can change", variable);
    }
    PyObject *probes = watch->is_refused ? NULL : ws_hold(watch, PyTuple_Pack(1, probe));
    if (probes) ws_guard_probes(watch, probes);
}

/* An old object must keep its address. That of any other only tells it from its fellows, as in a copy's memo.
 */
void ws_take_id(ws_watch *watch, PyObject *object)
{
    if (object == Py_None) return;
    const ws_known *old = ws_old(watch, object);
    PyObject *address =
        old && old->kind != WS_KIND_NUMBER ? ws_hold(watch, PyLong_FromVoidPtr(object)) : NULL;
    if (!address) {
        ws_top_frame(watch)->awaited = WS_DO_TAKE_ID;
        return;
    }
    ws_add_guard(watch, ws_guard_from(old->guard, WS_FETCH_ARITHMETIC, ws_py_builtins.id, WS_NONE),
                 WS_IS_EQUAL, address);
}

/* It gives the object's class and its __dict__. Python that the class has for this is followed. */
void ws_reduce_object(ws_watch *watch, PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    PyObject *slots = _PyType_Lookup(type, ws_names.__slots__);
    if (ws_kind_of(watch, object) != WS_KIND_PLAIN || ws_base_in_c(type) != &PyBaseObject_Type ||
        (slots && !(PyTuple_CheckExact(slots) && !PyTuple_GET_SIZE(slots))))
        ws_refuse(watch, "the step copies a %s, whose state is not all in its __dict__", type->tp_name);
    ws_use_operand(watch, ws_read_attributes(watch, object), WS_OPENED);
}
