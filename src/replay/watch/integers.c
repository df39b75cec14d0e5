/* Follows small integers that change, such as a count of steps.
 *
 * The watch tells numbers apart by address, but Python shares one object for each small integer. So
 * such an integer is guarded by its value, until it has been seen to change. From then on, a watch that reads
 * its place first puts an equal integer with an address of its own there.
 *
 * `counters` is a set of the names of those places. None stands for all that have no name. */
#include "replay/watch/watch.h"

bool ws_is_shared_integer(PyObject *integer)
{
    if (!PyLong_CheckExact(integer)) return false;
    Py_ssize_t value = PyNumber_AsSsize_t(integer, NULL);
    PyObject *first = PyLong_FromSsize_t(value), *second = PyLong_FromSsize_t(value);
    bool is_shared = first == integer && second == integer;
    PyErr_Clear();
    Py_XDECREF(first);
    Py_XDECREF(second);
    return is_shared;
}

void ws_set_apart(ws_watch *watch, PyObject **address)
{
    if (!ws_is_shared_integer(*address) || PyLong_AsLong(*address) < 0) return;
    PyObject *distinct = ws_distinct_integer((digit)PyLong_AsLong(*address));
    if (!ws_out_of_memory(watch, distinct)) Py_SETREF(*address, distinct);
}

void ws_set_local_apart(ws_watch *watch, ws_local *local)
{
    PyObject *value = Py_NewRef(ws_object_in(*local));
    ws_set_apart(watch, &value);
    if (value == ws_object_in(*local))
        Py_DECREF(value);
    else
        ws_replace_local(local, value);
}

static PyObject *name_of(const ws_guard *guard)
{
    return guard->key && PyUnicode_CheckExact(guard->key) ? guard->key : Py_None;
}

static bool holds_shared_integer(PyObject *value)
{
    for (Py_ssize_t i = 0; PyTuple_CheckExact(value) && i < PyTuple_GET_SIZE(value); i++)
        if (ws_is_shared_integer(PyTuple_GET_ITEM(value, i))) return true;
    return ws_is_shared_integer(value);
}

int ws_note_counter(PyObject *counters, const ws_guard *guard)
{
    return guard->check == WS_IS_EQUAL && holds_shared_integer(guard->expected)
               ? PySet_Add(counters, name_of(guard))
               : 0;
}

bool ws_may_hold_counter(const ws_watch *watch, const ws_guard *guard, PyObject *value)
{
    return value && PySet_GET_SIZE(watch->counters) && holds_shared_integer(value) &&
           PySet_Contains(watch->counters, name_of(guard)) == 1;
}

PyObject *ws_set_counter_apart(ws_watch *watch, PyObject *owner, const ws_guard *guard, PyObject *value)
{
    if (!ws_may_hold_counter(watch, guard, value) || !PyLong_CheckExact(value)) return value;
    PyObject **address = guard->fetch == WS_FETCH_FIELD   ? (PyObject **)((char *)owner + guard->place)
                         : guard->fetch == WS_FETCH_INDEX ? PySequence_Fast_ITEMS(owner) + guard->place
                                                          : NULL;
    if (address) {
        ws_set_apart(watch, address);
        return *address;
    }
    if (guard->fetch != WS_FETCH_ITEM && guard->fetch != WS_FETCH_ENTRY) return value;
    PyObject *distinct = Py_NewRef(value);
    ws_set_apart(watch, &distinct);
    if (!ws_out_of_memory(watch, !PyDict_SetItem(owner, guard->key, distinct))) value = distinct;
    Py_DECREF(distinct);
    return value;
}

/* Equal small integers must still be the same object to the step. */
void ws_compare_identities(ws_watch *watch, PyObject *first, PyObject *second)
{
    if (!PyLong_CheckExact(first) || !PyLong_CheckExact(second)) return;
    for (int i = 0; i < 2; i++) {
        ws_local *operand = ws_operand_address(watch, i);
        ws_use_operand(watch, ws_object_in(*operand), WS_WHOLE);
        PyObject *usual = PyLong_FromSsize_t(PyNumber_AsSsize_t(ws_object_in(*operand), NULL));
        if (!ws_out_of_memory(watch, usual) && ws_is_shared_integer(usual))
            ws_replace_local(operand, Py_NewRef(usual));
        Py_XDECREF(usual);
    }
}
