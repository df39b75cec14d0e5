/* Finds what a watched call wrote, by looking again at each place that it read. */
#include "replay/watch/watch.h"

static void note_write(ws_watch *watch, PyObject *writes, const ws_known *owner, PyObject *key,
                       PyObject *value, PyObject *old)
{
    if (!owner->is_written || !key || !value) {
        ws_abandon(watch); /* another thread's doing */
        return;
    }
    PyObject *write = PyTuple_Pack(4, owner->object, key, value, old ? old : Py_None);
    (void)ws_out_of_memory(watch, write && !PyList_Append(writes, write));
    Py_XDECREF(write);
}

static void note_counter(ws_watch *watch, const ws_place *place, PyObject *value)
{
    if (!watch->is_refused && PyLong_CheckExact(value))
        (void)ws_out_of_memory(watch,
                               !ws_note_counter(watch->counters, &watch->plan->guards.items[place->guard]));
}

/* In the dict's order, which new keys must keep. */
static void compare_dict(ws_watch *watch, PyObject *writes, const ws_known *owner)
{
    PyObject *key = NULL, *value = NULL;
    for (Py_ssize_t at = 0; !watch->is_refused && PyDict_Next(owner->object, &at, &key, &value);) {
        const ws_place *place = ws_find_place(watch, owner, key);
        if (place ? place->value == value : !owner->is_open) continue;
        note_write(watch, writes, owner, key, value, NULL);
        if (place) note_counter(watch, place, value);
    }
}

static void compare_place(ws_watch *watch, PyObject *writes, const ws_place *place)
{
    const ws_guard *guard = &watch->plan->guards.items[place->guard];
    PyObject *object = place->owner->object, *value = place->value;
    if (guard->fetch == WS_FETCH_FIELD)
        value = *(PyObject **)((char *)object + guard->place);
    else if (guard->fetch == WS_FETCH_INDEX)
        value = guard->place < Py_SIZE(object) ? PySequence_Fast_GET_ITEM(object, guard->place) : NULL;
    else if (guard->fetch == WS_FETCH_GETTER && ws_is_tensor(object))
        value = ws_call_recording(watch, "get", PyTuple_Pack(2, place->key, object));
    if (value == place->value) return;
    note_write(watch, writes, place->owner, place->key, value, place->value);
    if (value) note_counter(watch, place, value);
}

PyObject *ws_find_writes(ws_watch *watch)
{
    PyObject *writes = ws_hold(watch, PyList_New(0));
    for (size_t i = 0; !watch->is_refused && i < watch->places.count; i++)
        compare_place(watch, writes, watch->places.items[i]);
    for (size_t i = 0; !watch->is_refused && i < watch->known.count; i++) {
        const ws_known *owner = watch->known.items[i];
        if (owner->members &&
            ws_hold(watch, PyFrozenSet_Type.tp_richcompare(owner->members, owner->object, Py_EQ)) != Py_True)
            ws_refuse(watch, "the step changes a set that outlives it");
        if (owner->is_written && PyDict_Check(owner->object)) compare_dict(watch, writes, owner);
        for (Py_ssize_t k = owner->length;
             owner->is_written && PyList_Check(owner->object) && k < Py_SIZE(owner->object); k++)
            note_write(watch, writes, owner, Py_None, PyList_GET_ITEM(owner->object, k), NULL);
    }
    return writes;
}
