/* Checks a plan's guards. No code of the user's runs here. */
#include "replay/cpython/cpython.h"
#include "replay/plan/sizes.h"

#ifndef WS_TEST_HOOKS
static const int skipped = WS_NONE;
#else
static int skipped = WS_NONE;

PyObject *ws_skip_check(PyObject *Py_UNUSED(module), PyObject *name)
{
#define NAME(check) #check,
    static const char *const names[] = {WS_CHECKS(NAME)};
    skipped = WS_NONE;
    for (int i = 0; PyUnicode_Check(name) && i < (int)Py_ARRAY_LENGTH(names); i++)
        if (!PyUnicode_CompareWithASCIIString(name, names[i])) skipped = i;
    if (skipped == WS_NONE && name != Py_None)
        return PyErr_Format(PyExc_ValueError, "no check is named %R", name);
    Py_RETURN_NONE;
}
#endif

bool ws_same_value(PyObject *a, PyObject *b) /* NOLINT(misc-no-recursion) */
{
    if (a == b) return true;
    if (Py_TYPE(a) != Py_TYPE(b)) return false;
    if (PyFloat_Check(a)) {
        double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
        return x == y ? !signbit(x) == !signbit(y) : isnan(x) && isnan(y);
    }
    if (PyTuple_Check(a)) {
        bool same = PyTuple_GET_SIZE(a) == PyTuple_GET_SIZE(b);
        for (Py_ssize_t i = 0; same && i < PyTuple_GET_SIZE(a); i++)
            same = ws_same_value(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i));
        return same;
    }
    int equal = PyObject_RichCompareBool(a, b, Py_EQ);
    if (equal < 0) PyErr_Clear();
    return equal > 0;
}

Py_ssize_t ws_length_of(PyObject *container)
{
    if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
    if (PyList_Check(container) || PyTuple_Check(container)) return Py_SIZE(container);
    return PyAnySet_Check(container) ? PySet_GET_SIZE(container) : WS_NONE;
}

PyObject *ws_order_of(PyObject *container)
{
    PyObject *order = (PyDict_Check(container) ? &PyODict_Type : &PySet_Type)->tp_iter(container);
    if (order) Py_SETREF(order, PySequence_Tuple(order));
    return order;
}

PyObject *ws_probe(PyObject *probe)
{
    PyObject **items = PySequence_Fast_ITEMS(probe);
    return PyObject_Vectorcall(items[0], items + 1, (size_t)PyTuple_GET_SIZE(probe) - 1, NULL);
}

static PyObject *call_getter(PyObject *descriptor, PyObject *object)
{
    const PyGetSetDef *definition = ((PyGetSetDescrObject *)descriptor)->d_getset;
    return definition->get(object, definition->closure);
}

static PyObject *fetch_cached(PyObject *cache, PyObject *key, PyObject *const *registers)
{
    Py_ssize_t count = PyTuple_GET_SIZE(key) - 1;
    PyObject *args[WS_MOST_CACHED_ARGUMENTS], *keywords = PyTuple_GET_ITEM(key, count);
    for (Py_ssize_t i = 0; i < count; i++)
        args[i] = registers[PyLong_AsLong(PyTuple_GET_ITEM(key, i))];
    return keywords == Py_None
               ? ws_call_without_python(cache, args, (size_t)count, NULL)
               : ws_call_without_python(cache, args, (size_t)(count - PyTuple_GET_SIZE(keywords)), keywords);
}

int ws_is_unhooked(PyObject *leaf, bool only_its_node)
{
    int hooked = only_its_node ? 0 : ws_steal_bool(call_getter(ws_py_replay.backward_hooks_getter, leaf));
    if (!hooked && !only_its_node)
        hooked = ws_steal_bool(call_getter(ws_py_replay.accumulate_hooks_getter, leaf));
    if (hooked) return hooked < 0 ? -1 : 0;
    /* An AccumulateGrad node, which may have hooks of its own, would be a second user of the leaf. */
    PyObject *users = PyObject_CallOneArg(ws_py_replay.use_count, leaf);
    if (!users) return -1;
    hooked =
        PyLong_AsLong(users) == 1 ? 0 : ws_steal_bool(PyObject_CallOneArg(ws_py_replay.is_node_held, leaf));
    Py_DECREF(users);
    return hooked < 0 ? -1 : !hooked;
}

static bool take_sizes(ws_tensor_guard *tensor, PyObject *object)
{
    ws_tensor_desc found;
    if (!ws_read_layout(object, &found) || found.shape.rank != tensor->layout.shape.rank) return false;
    tensor->layout.shape = found.shape;
    memcpy(tensor->layout.strides, found.strides, sizeof found.strides);
    return true;
}

static bool is_like(ws_tensor_guard *tensor, PyObject *object, char **pointer)
{
    if (Py_TYPE(object)->tp_version_tag != tensor->version) return false;
    if (!tensor->is_used && !tensor->is_argument) return true;
    if ((tensor->varies && !take_sizes(tensor, object)) || !ws_has_layout(object, &tensor->layout, pointer))
        return false;
    if (tensor->is_argument &&
        (ws_steal_bool(call_getter(ws_py_replay.requires_grad_getter, object)) != tensor->requires_grad ||
         (tensor->requires_grad &&
          ws_steal_bool(call_getter(ws_py_replay.is_leaf_getter, object)) != tensor->is_leaf)))
        return false;
    /* DLPack drops the bits for negation and conjugation. Asking is slow, so a tensor that has not moved is
     * asked once. */
    bool stayed = object == tensor->last && *pointer == tensor->layout.data;
    if (!tensor->is_used || (stayed && (tensor->is_written || tensor->requires_grad))) return true;
    if (ws_steal_bool(PyObject_CallOneArg(ws_py_torch.is_neg, object))) return false;
    if (tensor->layout.is_complex && ws_steal_bool(PyObject_CallOneArg(ws_py_torch.is_conj, object)))
        return false;
    tensor->last = object;
    tensor->layout.data = *pointer;
    return true;
}

/* The commonest checks come first: a jump table would be mispredicted. */
static inline bool holds(ws_plan *plan, const ws_guard *guard, PyObject *value, char **pointer)
{
    if (!value) return guard->check == WS_IS_ABSENT;
    if (guard->check == WS_IS_TYPE) return Py_TYPE(value)->tp_version_tag == guard->number;
    if (guard->check == WS_IS_EQUAL) return value == guard->expected || ws_same_value(value, guard->expected);
    switch ((ws_check)guard->check) {
    case WS_IS_SAME: return value == plan->registers[guard->number];
    case WS_IS_SAME_NUMBER: return ws_same_value(value, plan->registers[guard->number]);
    case WS_IS_CLASS: return PyType_Check(value) && ((PyTypeObject *)value)->tp_version_tag == guard->number;
    case WS_IS_TENSOR: return is_like(&plan->tensors.items[guard->number], value, pointer);
    case WS_IS_UNHOOKED: return ws_is_unhooked(value, guard->number) > 0;
    default: return guard->check == WS_IS_PRESENT;
    }
}

/* Where entry `index` of a dict is. */
typedef struct {
    const PyObject *dict;
    Py_ssize_t index, position;
} dict_cursor;

static PyObject *look_up(PyObject *dict, const ws_guard *guard, dict_cursor *cursor)
{
    if (guard->fetch == WS_FETCH_ITEM)
        return PyDict_GET_SIZE(dict) ? PyDict_GetItemWithError(dict, guard->key) : NULL;
    if (cursor->dict != dict || cursor->index > guard->place) *cursor = (dict_cursor){dict, 0, 0};
    while (cursor->index < guard->place && PyDict_Next(dict, &cursor->position, NULL, NULL))
        cursor->index++;
    PyObject *key = NULL, *value = NULL;
    Py_ssize_t after = cursor->position;
    if (!PyDict_Next(dict, &after, &key, &value) || guard->fetch == WS_FETCH_ENTRY_KEY) return key;
    *cursor = (dict_cursor){dict, cursor->index + 1, after};
    return guard->fetch == WS_FETCH_ENTRY_VALUE || ws_same_value(key, guard->key) ? value : NULL;
}

/* Earlier guards have shown that `from` is of the class that this one needs. */
static inline PyObject *fetch(ws_plan *plan, const ws_guard *guard, PyObject *from, PyObject *const *roots)
{
    if (guard->fetch == WS_FETCH_FIELD) return Py_XNewRef(*(PyObject **)((char *)from + guard->place));
    switch ((ws_fetch)guard->fetch) {
    case WS_FETCH_ROOT: return Py_XNewRef(roots[guard->place]);
    case WS_FETCH_HELD: return Py_NewRef(guard->key);
    case WS_FETCH_WEAK: return Py_NewRef(((PyWeakReference *)guard->key)->wr_object);
    case WS_FETCH_PROBE: return ws_probe(guard->key);
    case WS_FETCH_SIZE: return guard->place == WS_NONE ? Py_NewRef(guard->key) : ws_predict_size(plan, guard);
    case WS_FETCH_GETTER: return call_getter(guard->key, from);
    case WS_FETCH_DICT: return PyObject_GenericGetDict(from, NULL);
    case WS_FETCH_CLASS_ATTRIBUTE: return Py_XNewRef(_PyType_Lookup((PyTypeObject *)from, guard->key));
    case WS_FETCH_INDEX:
        return guard->place < Py_SIZE(from) ? Py_NewRef(PySequence_Fast_GET_ITEM(from, guard->place)) : NULL;
    case WS_FETCH_ORDER: return ws_order_of(from);
    case WS_FETCH_ARITHMETIC:
        return PyObject_CallFunctionObjArgs(
            guard->key, from, guard->place == WS_NONE ? NULL : plan->registers[guard->place], NULL);
    case WS_FETCH_CACHED: return fetch_cached(from, guard->key, plan->registers);
    default: return Py_NewRef(from);
    }
}

static bool is_skipped(const ws_guard *guard, const PyObject *value)
{
    return (value || guard->check == WS_IS_PRESENT) &&
           skipped == (guard->fetch == WS_FETCH_PROBE ? WS_IS_AMBIENT : guard->check);
}

static bool overlap_as_they_did(ws_plan *plan)
{
    for (size_t i = 0; i < plan->overlaps.count; i++) {
        const ws_overlap *overlap = &plan->overlaps.items[i];
        const char *address = plan->pointers[overlap->address.tensor] + overlap->address.offset;
        if (overlap->leader == WS_NONE)
            ws_place_span(&plan->memory, overlap->span, address);
        else if (address != plan->pointers[overlap->leader])
            return false;
    }
    return ws_spans_lie_apart(&plan->memory);
}

/* Arithmetic that raises is left for Python to meet. A signal's exception is the caller's. */
static int fail(ws_plan *plan, int guard)
{
    plan->failed_guard = guard;
    if (!PyErr_Occurred()) return 0;
    if (!PyErr_ExceptionMatches(PyExc_ArithmeticError) && !PyErr_ExceptionMatches(PyExc_ValueError))
        return -1;
    PyErr_Clear();
    return 0;
}

int ws_assumption_holds(const ws_plan *plan, const ws_assumption *assumption)
{
    ws_assumption found = {assumption->node, {0}};
    ws_cone cone = {.count = 0};
    (void)ws_extend_cone(&cone, &plan->body->graph, found.node);
    if (ws_evaluate_cone(&cone, &plan->body->graph, plan->buffers, plan->scalars.items, found.elements,
                         NULL) != WS_OK)
        return ws_no_memory();
    return !memcmp(found.elements, assumption->elements, sizeof found.elements) || skipped == WS_IS_ASSUMED;
}

int ws_check_guards(ws_plan *plan, PyObject *const *roots)
{
    dict_cursor cursor = {0};
    for (size_t i = 0; i < plan->guards.count; i++) {
        ws_guard *guard = &plan->guards.items[i];
        PyObject *from = plan->registers[guard->from], *value = NULL;
        uint64_t version = guard->fetch >= WS_FETCH_ITEM ? ws_dict_version(from) : 0;
        if (version && version == guard->version) {
            if (guard->check <= WS_IS_EQUAL && !guard->kept) continue;
            value = Py_XNewRef(guard->value);
        } else {
            value = guard->fetch >= WS_FETCH_ITEM ? Py_XNewRef(look_up(from, guard, &cursor))
                                                  : fetch(plan, guard, from, roots);
        }
        bool passes = holds(plan, guard, value, &plan->pointers[i]) || is_skipped(guard, value);
        if (passes && guard->length != WS_NONE)
            passes = ws_length_of(value) == guard->length || skipped == WS_IS_LENGTH;
        if (guard->span != WS_NONE)
            ws_place_span(guard->check == WS_IS_TENSOR ? &plan->tensor_objects : &plan->objects, guard->span,
                          value);
        if (guard->kept)
            plan->registers[i] = value;
        else
            Py_XDECREF(value);
        if (!passes) return fail(plan, (int)i);
        guard->version = version;
        guard->value = value;
    }
    int has_sizes = ws_is_sized(plan) ? ws_resize_plan(plan, skipped != WS_IS_IN_DOMAIN) : 1;
    if (has_sizes <= 0) return has_sizes < 0 ? -1 : fail(plan, WS_NONE);
    bool are_distinct = (ws_spans_lie_apart(&plan->objects) && ws_spans_lie_apart(&plan->tensor_objects)) ||
                        skipped == WS_IS_DISTINCT;
    return are_distinct && (overlap_as_they_did(plan) || skipped == WS_IS_OVERLAP) ? 1 : fail(plan, WS_NONE);
}
