/* Which objects are old, and the guards on the places that they came from. */
#include "replay/watch/watch.h"

#include <structmember.h>

#include "capture/session/mode_stack.h"

enum { MOST_GUARDS = 200000, DEEPEST_VALUE = 4, LONGEST_VALUE = 4096 };

ws_known *ws_find_known(const ws_watch *watch, PyObject *object)
{
    int number = ws_map_get(&watch->index, object);
    return number < 0 ? NULL : watch->known.items[number];
}

ws_known *ws_add_known(ws_watch *watch, PyObject *object, ws_kind kind, int guard)
{
    ws_known *known = watch->is_refused ? NULL : PyMem_Malloc(sizeof *known);
    if (ws_out_of_memory(watch, known && WS_RESERVE(watch->known, 1) &&
                                    ws_map_put(&watch->index, object, (int)watch->known.count))) {
        PyMem_Free(known);
        return NULL;
    }
    *known =
        (ws_known){.object = Py_NewRef(object), .kind = kind, .guard = guard, .length = ws_length_of(object)};
    return watch->known.items[watch->known.count++] = known;
}

PyTypeObject *ws_base_in_c(PyTypeObject *type)
{
    destructor of_python_classes = ((PyTypeObject *)ws_py_replay.Recording)->tp_dealloc;
    while (type->tp_dealloc == of_python_classes && PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) &&
           !((PyHeapTypeObject *)type)->_ht_tpname)
        type = type->tp_base;
    return type;
}

static unsigned version_of(ws_watch *watch, PyTypeObject *type)
{
    if (!type->tp_version_tag) ws_tag_class(type);
    if (!type->tp_version_tag) ws_refuse(watch, "the class %s has been changed too often", type->tp_name);
    return type->tp_version_tag;
}

static ws_kind kind_by_class(ws_watch *watch, PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    if (ws_is_tensor(object))
        return (PyObject *)type == ws_py_torch.Tensor || (PyObject *)type == ws_py_torch.Parameter
                   ? WS_KIND_TENSOR
                   : WS_KIND_FOREIGN;
    if (PyLong_CheckExact(object) && !ws_is_shared_integer(object)) return WS_KIND_NUMBER;
    int kind = ws_map_get(&watch->kinds, type);
    if (kind >= 0 || watch->is_refused) return kind < 0 ? WS_KIND_FOREIGN : (ws_kind)kind;
    PyObject *found = ws_hold(watch, PyObject_CallFunction(ws_py_replay.kind_of, "OOI", type,
                                                           ws_base_in_c(type), version_of(watch, type)));
    if (!found || !ws_keep(watch, Py_NewRef(type))) return WS_KIND_FOREIGN;
    kind = (int)PyLong_AsLong(found);
    return ws_out_of_memory(watch, ws_map_put(&watch->kinds, type, kind)) ? WS_KIND_FOREIGN : (ws_kind)kind;
}

ws_kind ws_kind_of(ws_watch *watch, PyObject *object)
{
    const ws_known *known = ws_find_known(watch, object);
    return known ? known->kind : kind_by_class(watch, object);
}

static bool can_change(PyTypeObject *type)
{
    return !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE);
}

static bool is_value(ws_watch *watch, PyObject *object, int depth) /* NOLINT(misc-no-recursion) */
{
    if (PyType_Check(object)) return !can_change((PyTypeObject *)object);
    if (PyInstanceMethod_Check(object))
        object = PyInstanceMethod_GET_FUNCTION(object); /* pybind11's method */
    if (PyCFunction_Check(object)) {
        PyObject *self = ((PyCFunctionObject *)object)->m_self;
        return !self || PyModule_Check(self) || PyType_Check(self) ||
               kind_by_class(watch, self) == WS_KIND_FOREIGN;
    }
    if (!PyTuple_CheckExact(object) && !PyFrozenSet_CheckExact(object))
        return kind_by_class(watch, object) == WS_KIND_VALUE;
    if (depth == DEEPEST_VALUE || ws_length_of(object) > LONGEST_VALUE) return false;
    PyObject *items = ws_hold(watch, PySequence_Tuple(object));
    for (Py_ssize_t i = 0; items && i < PyTuple_GET_SIZE(items); i++)
        if (!is_value(watch, PyTuple_GET_ITEM(items, i), depth + 1)) return false;
    return true;
}

bool ws_is_value(ws_watch *watch, PyObject *object)
{
    return is_value(watch, object, 0);
}

ws_guard ws_guard_from(int from, ws_fetch fetch, PyObject *key, Py_ssize_t place)
{
    return (ws_guard){.fetch = (uint8_t)fetch,
                      .from = from,
                      .span = WS_NONE,
                      .length = WS_NONE,
                      .place = place,
                      .key = key};
}

int ws_add_guard(ws_watch *watch, ws_guard guard, ws_check check, PyObject *expected)
{
    ws_plan *plan = watch->plan;
    if (plan->guards.count == MOST_GUARDS)
        ws_refuse(watch, "the step reads more than %d objects", MOST_GUARDS);
    if (watch->is_refused) return 0;
    guard.check = (uint8_t)check;
    guard.expected = expected;
    PyObject *place = ws_user_place(watch);
    bool added = place && !PyList_Append(plan->places, place) &&
                 !(guard.key && PyList_Append(plan->held, guard.key)) &&
                 !(expected && PyList_Append(plan->held, expected)) && WS_PUSH(plan->guards, guard);
    Py_XDECREF(place);
    return ws_out_of_memory(watch, added) ? 0 : (int)plan->guards.count - 1;
}

/* False for one that the graph cannot hold. */
static bool add_tensor(ws_watch *watch, PyObject *object, unsigned *number)
{
    ws_hiding hiding;
    if (ws_hide_modes(&hiding)) return !ws_failed(watch, NULL);
    ws_tensor tensor;
    char *pointer = NULL;
    bool is_plain = ws_describe(object, &tensor) && ws_has_layout(object, &tensor.layout, &pointer);
    int requires_grad = ws_requires_grad(object),
        is_leaf = ws_steal_bool(PyObject_GetAttr(object, ws_names.is_leaf));
    if (ws_failed(watch, ws_show_modes(&hiding, PyErr_Occurred() ? NULL : Py_NewRef(Py_None))) || !is_plain)
        return false;
    *number = (unsigned)watch->plan->tensors.count;
    ws_tensor_guard guard = {.layout = tensor.layout,
                             .version = version_of(watch, Py_TYPE(object)),
                             .is_used = !ws_span(&tensor.layout), /* no slot would show it */
                             .requires_grad = requires_grad,
                             .is_leaf = is_leaf};
    return !ws_out_of_memory(watch, WS_PUSH(watch->plan->tensors, guard)) &&
           ws_call_recording(watch, "meet", Py_BuildValue("Oi", object, (int)watch->plan->guards.count));
}

static int admit_object(ws_watch *watch, ws_guard guard, PyObject *object)
{
    ws_kind kind = kind_by_class(watch, object);
    ws_check check = PyType_Check(object) ? WS_IS_CLASS : WS_IS_TYPE;
    guard.number = version_of(watch, check == WS_IS_CLASS ? (PyTypeObject *)object : Py_TYPE(object));
    if (kind == WS_KIND_TENSOR && add_tensor(watch, object, &guard.number))
        check = WS_IS_TENSOR;
    else if (kind == WS_KIND_TENSOR || kind == WS_KIND_ITERATOR || kind == WS_KIND_TRANSIENT ||
             kind == WS_KIND_CONTEXT)
        kind = WS_KIND_FOREIGN;
    guard.span =
        ws_add_span(check == WS_IS_TENSOR ? &watch->plan->tensor_objects : &watch->plan->objects, 1, true);
    (void)ws_out_of_memory(watch, guard.span >= 0);
    int number = ws_add_guard(watch, guard, check, NULL);
    ws_known *known = ws_add_known(watch, object, kind, number);
    if (!known) return 0;
    known->is_rooted = guard.fetch == WS_FETCH_WEAK || check == WS_IS_CLASS;
    if (kind == WS_KIND_PROXY) (void)ws_old(watch, ws_look_through(watch, object));
    if (kind == WS_KIND_MEMBER)
        ws_add_guard(watch, ws_guard_from(number, WS_FETCH_AGAIN, NULL, 0), WS_IS_EQUAL, object);
    if (kind == WS_KIND_BUILTIN) {
        ws_root(watch, object);
        ws_read_field(watch, object, offsetof(PyCFunctionObject, m_self));
    }
    return number;
}

/* Makes the number in this register known by its address, which other places and constants may share. */
static void reveal(ws_watch *watch, PyObject *number, int guard)
{
    const ws_known *known = ws_find_known(watch, number);
    ws_guard again = ws_guard_from(guard, WS_FETCH_AGAIN, NULL, 0);
    if (!known) {
        ws_add_known(watch, number, kind_by_class(watch, number), guard);
    } else if (known->guard == WS_NONE) {
        ws_add_guard(watch, again, WS_IS_EQUAL, number);
    } else {
        again.number = (unsigned)known->guard;
        ws_add_guard(watch, again, WS_IS_SAME_NUMBER, NULL);
    }
}

static int admit(ws_watch *watch, ws_guard guard, PyObject *value, bool hides_floats)
{
    if (!value) return ws_add_guard(watch, guard, WS_IS_ABSENT, NULL);
    for (int i = 0; PyRange_Check(value) && i < 3; i++) {
        PyObject *bound =
            ws_hold(watch, PyObject_GetAttrString(value, (const char *[]){"start", "stop", "step"}[i]));
        if (bound) ws_note_constant(watch, bound);
    }
    if (kind_by_class(watch, value) == WS_KIND_NUMBER) {
        guard.number = version_of(watch, Py_TYPE(value));
        int number = ws_add_guard(watch, guard, WS_IS_TYPE, NULL);
        if (!hides_floats) reveal(watch, value, number);
        return number;
    }
    const ws_known *known = ws_find_known(watch, value);
    bool has_counter =
        guard.fetch == WS_FETCH_ROOT && PyTuple_Check(value) && ws_may_hold_counter(watch, &guard, value);
    if (known ? known->guard == WS_NONE : !has_counter && is_value(watch, value, 0))
        return ws_add_guard(watch, guard, WS_IS_EQUAL, value);
    if (!known) return admit_object(watch, guard, value);
    guard.number = (unsigned)known->guard;
    return ws_add_guard(watch, guard, WS_IS_SAME, NULL);
}

int ws_admit(ws_watch *watch, ws_guard guard, PyObject *value)
{
    return admit(watch, guard, value, false);
}

void ws_root(ws_watch *watch, PyObject *object)
{
    ws_known *known = ws_find_known(watch, object);
    if (watch->is_refused || (known && known->is_rooted)) return;
    if (known) known->is_rooted = true;
    PyObject *weak = ws_hold(watch, PyWeakref_NewRef(object, NULL));
    if (weak) ws_admit(watch, ws_guard_from(0, WS_FETCH_WEAK, weak, 0), object);
}

ws_known *ws_old(ws_watch *watch, PyObject *object)
{
    if (watch->is_refused) return NULL;
    ws_known *known = ws_find_known(watch, object);
    if (known && (known->kind != WS_KIND_CLASS || !can_change(Py_TYPE(object))))
        return known->guard == WS_NONE ? NULL : known;
    if (can_change(Py_TYPE(object))) ws_root(watch, (PyObject *)Py_TYPE(object));
    if (PyType_Check(object) ? can_change((PyTypeObject *)object)
                             : PyFunction_Check(object) && ws_map_get(&watch->new_functions, object) < 0)
        ws_root(watch, object);
    return ws_find_known(watch, object);
}

void ws_pin(ws_watch *watch, ws_known *number)
{
    if (number->kind == WS_KIND_COMPUTED) ws_refuse(watch, "Python uses a value that the step computes");
    if (number->guard == WS_NONE || number->is_pinned) return;
    number->is_pinned = true;
    ws_add_guard(watch, ws_guard_from(number->guard, WS_FETCH_AGAIN, NULL, 0), WS_IS_EQUAL, number->object);
}

void ws_note_constant(ws_watch *watch, PyObject *constant) /* NOLINT(misc-no-recursion) */
{
    bool is_tuple = PyTuple_CheckExact(constant);
    if (!is_tuple && kind_by_class(watch, constant) != WS_KIND_NUMBER) return;
    for (Py_ssize_t i = 0; is_tuple && i < PyTuple_GET_SIZE(constant); i++)
        ws_note_constant(watch, PyTuple_GET_ITEM(constant, i));
    if (ws_find_known(watch, constant))
        ws_use_operand(watch, constant, WS_WHOLE);
    else
        ws_add_known(watch, constant, is_tuple ? WS_KIND_TUPLE : WS_KIND_NUMBER, WS_NONE);
}

void ws_guard_probes(ws_watch *watch, PyObject *probes)
{
    for (Py_ssize_t i = 0; !watch->is_refused && i < PyTuple_GET_SIZE(probes); i++) {
        PyObject *probe = PyTuple_GET_ITEM(probes, i);
        if (PyDict_GetItem(watch->probes, probe)) continue;
        PyObject *value = ws_hold(watch, ws_probe(probe));
        if (value && !ws_out_of_memory(watch, !PyDict_SetItem(watch->probes, probe, value)))
            ws_add_guard(watch, ws_guard_from(0, WS_FETCH_PROBE, probe, 0), WS_IS_EQUAL, value);
    }
}

/* Places */

/* A string stands for itself, and any other object for its address. Indexes and offsets are negative. */
static PyObject *name_for(PyObject *key)
{
    return PyUnicode_Check(key) ? PyUnicode_FromObject(key) : PyLong_FromVoidPtr(key);
}

static ws_place *place_named(const ws_watch *watch, const ws_known *owner, PyObject *name)
{
    PyObject *number = name && owner->places ? PyDict_GetItem(owner->places, name) : NULL;
    return number ? watch->places.items[PyLong_AsLong(number)] : NULL;
}

static PyObject *name_for_number(Py_ssize_t number)
{
    return PyLong_FromSsize_t(-1 - number);
}

ws_place *ws_find_place(const ws_watch *watch, const ws_known *owner, PyObject *key)
{
    bool is_index = PyLong_CheckExact(key) && !PyDict_Check(owner->object);
    PyObject *name = is_index ? name_for_number(PyLong_AsSsize_t(key)) : name_for(key);
    ws_place *place = place_named(watch, owner, name);
    Py_XDECREF(name);
    return place;
}

static ws_place *add_place(ws_watch *watch, ws_known *owner, PyObject *name, PyObject *key, PyObject *value)
{
    ws_place *place = PyMem_Malloc(sizeof *place);
    PyObject *number = PyLong_FromSize_t(watch->places.count);
    bool added = place && number && WS_RESERVE(watch->places, 1) &&
                 (owner->places || (owner->places = PyDict_New())) &&
                 !PyDict_SetItem(owner->places, name, number);
    Py_XDECREF(number);
    if (ws_out_of_memory(watch, added) || !place) {
        PyMem_Free(place);
        return NULL;
    }
    *place = (ws_place){.owner = owner, .key = Py_XNewRef(key), .value = Py_XNewRef(value)};
    return watch->places.items[watch->places.count++] = place;
}

/* Guards a place at its first reading. Steals `name`. `key` is what a write to it needs, or NULL. */
static ws_place *read_place(ws_watch *watch, ws_known *owner, PyObject *name, PyObject *key, ws_guard guard,
                            PyObject *value, bool hides_floats)
{
    ws_place *place = ws_out_of_memory(watch, name) ? NULL : place_named(watch, owner, name);
    if (!place && !watch->is_refused) value = ws_set_counter_apart(watch, owner->object, &guard, value);
    if (!place && !watch->is_refused && (place = add_place(watch, owner, name, key, value))) {
        place->guard = admit(watch, guard, value, true);
        place->is_hidden = value && kind_by_class(watch, value) == WS_KIND_NUMBER;
    }
    Py_XDECREF(name);
    if (place && place->value != value && !owner->is_written) ws_abandon(watch); /* another thread's doing */
    if (place && place->is_hidden && !(hides_floats && PyFloat_Check(place->value))) {
        place->is_hidden = false;
        reveal(watch, place->value, place->guard);
    }
    return place;
}

PyObject *ws_read_item(ws_watch *watch, PyObject *dict, PyObject *name)
{
    PyObject *value = PyDict_GetItem(dict, name);
    ws_known *owner = ws_old(watch, dict);
    /* Once all its entries have guards, any other key is one that the step added. */
    if (owner && (!owner->is_open || ws_find_place(watch, owner, name)))
        read_place(watch, owner, name_for(name), name, ws_guard_from(owner->guard, WS_FETCH_ITEM, name, 0),
                   value, false);
    return value;
}

static void read_index(ws_watch *watch, ws_known *owner, Py_ssize_t index, bool hides_floats)
{
    PyObject *key = PyLong_FromSsize_t(index);
    if (index >= Py_SIZE(owner->object))
        ws_abandon(watch);
    else if (!ws_out_of_memory(watch, key))
        read_place(watch, owner, name_for_number(index), key,
                   ws_guard_from(owner->guard, WS_FETCH_INDEX, NULL, index),
                   PySequence_Fast_GET_ITEM(owner->object, index), hides_floats);
    Py_XDECREF(key);
}

void ws_read_index(ws_watch *watch, PyObject *sequence, Py_ssize_t index)
{
    ws_known *owner = ws_old(watch, sequence);
    if (!owner) return;
    if (index < 0 || index >= owner->length) ws_guard_length(watch, owner);
    if (index < 0) index += Py_SIZE(sequence);
    if (index >= 0 && index < owner->length) read_index(watch, owner, index, false);
}

static PyObject *read_field(ws_watch *watch, PyObject *object, Py_ssize_t offset, PyObject *descriptor)
{
    PyObject *value = *(PyObject **)((char *)object + offset);
    ws_known *owner = ws_old(watch, object);
    if (owner)
        read_place(watch, owner, name_for_number(PY_SSIZE_T_MAX - offset), descriptor,
                   ws_guard_from(owner->guard, WS_FETCH_FIELD, descriptor, offset), value, false);
    return value;
}

PyObject *ws_read_field(ws_watch *watch, PyObject *object, Py_ssize_t offset)
{
    return read_field(watch, object, offset,
                      PyCell_Check(object) ? _PyType_Lookup(&PyCell_Type, ws_names.cell_contents) : NULL);
}

PyObject *ws_read_descriptor(ws_watch *watch, PyObject *object, PyObject *descriptor)
{
    if (!PyObject_TypeCheck(object, PyDescr_TYPE(descriptor))) return NULL;
    if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) {
        const PyMemberDef *member = ((PyMemberDescrObject *)descriptor)->d_member;
        if (member->type == T_OBJECT || member->type == T_OBJECT_EX)
            return read_field(watch, object, member->offset, descriptor);
        ws_refuse(watch, "%s.%s is not followed", Py_TYPE(object)->tp_name, member->name);
        return NULL;
    }
    ws_known *owner = ws_old(watch, object);
    PyObject *value = owner ? ws_call_recording(watch, "get", PyTuple_Pack(2, descriptor, object)) : NULL;
    if (value && !(ws_find_place(watch, owner, descriptor) && !ws_is_tensor(object)))
        read_place(watch, owner, name_for(descriptor), descriptor,
                   ws_guard_from(owner->guard, WS_FETCH_GETTER, descriptor, 0), value, false);
    return value;
}

PyObject *ws_read_member(ws_watch *watch, PyObject *object, const char *name)
{
    PyObject *descriptor = PyDict_GetItemString(ws_py_replay.members, name);
    return ws_read_descriptor(watch, object, descriptor);
}

PyObject *ws_read_attributes(ws_watch *watch, PyObject *object)
{
    bool is_per_thread = PyObject_TypeCheck(object, (PyTypeObject *)ws_py_replay.ThreadLocal);
    ws_known *owner = is_per_thread || Py_TYPE(object)->tp_dictoffset ? ws_old(watch, object) : NULL;
    if (!owner || owner->attributes) return owner ? owner->attributes : NULL;
    owner->attributes = ws_hold(watch, is_per_thread ? PyObject_CallOneArg(ws_py_replay.vars, object)
                                                     : PyObject_GenericGetDict(object, NULL));
    ws_guard guard = is_per_thread
                         ? ws_guard_from(owner->guard, WS_FETCH_ARITHMETIC, ws_py_replay.vars, WS_NONE)
                         : ws_guard_from(owner->guard, WS_FETCH_DICT, NULL, 0);
    if (owner->attributes) ws_admit(watch, guard, owner->attributes);
    return owner->attributes;
}

void ws_guard_length(ws_watch *watch, ws_known *container)
{
    if (container->length > INT_MAX) ws_refuse(watch, "the step reads a container that is too long");
    if (!watch->is_refused) watch->plan->guards.items[container->guard].length = (int)container->length;
}

static void open_entry(ws_watch *watch, ws_known *owner, Py_ssize_t index, PyObject *key, PyObject *value,
                       bool hides_floats)
{
    ws_guard entry = ws_guard_from(owner->guard, WS_FETCH_ENTRY, key, index);
    if (!PyUnicode_CheckExact(key)) {
        ws_admit(watch, ws_guard_from(owner->guard, WS_FETCH_ENTRY_KEY, NULL, index), key);
        entry = ws_guard_from(owner->guard, WS_FETCH_ENTRY_VALUE, NULL, index);
    } else if (ws_find_place(watch, owner, key)) {
        ws_add_guard(watch, entry, WS_IS_PRESENT, NULL);
    }
    read_place(watch, owner, name_for(key), key, entry, value, hides_floats);
}

/* The step deletes no key, so the first entries are those that the dict came with. */
static void open_dict(ws_watch *watch, ws_known *owner, bool hides_floats)
{
    PyObject *key = NULL, *value = NULL;
    Py_ssize_t at = 0;
    for (Py_ssize_t i = 0;
         i < owner->length && !watch->is_refused && PyDict_Next(owner->object, &at, &key, &value); i++)
        if (!owner->is_open)
            open_entry(watch, owner, i, key, value, hides_floats);
        else if (ws_find_place(watch, owner, key))
            read_place(watch, owner, name_for(key), key, (ws_guard){0}, value, hides_floats);
}

/* Guards the order of an OrderedDict, which is not that of its entries, or the members of a set. */
static void guard_order(ws_watch *watch, const ws_known *owner)
{
    PyObject *order = ws_hold(watch, ws_order_of(owner->object));
    if (order) order = ws_hold(watch, PyTuple_GetSlice(order, 0, owner->length));
    if (!order) return;
    ws_admit(watch, ws_guard_from(owner->guard, WS_FETCH_ORDER, NULL, 0), order);
    ws_use_operand(watch, order, WS_WHOLE);
}

void ws_guard_items(ws_watch *watch, PyObject *container, bool hides_floats)
{
    ws_known *owner = ws_old(watch, container);
    if (!owner || (owner->is_open && (hides_floats || !owner->hides_floats))) return;
    bool was_open = owner->is_open;
    ws_guard_length(watch, owner);
    if (owner->kind == WS_KIND_DICT) open_dict(watch, owner, hides_floats);
    for (Py_ssize_t i = 0;
         owner->kind != WS_KIND_DICT && owner->kind != WS_KIND_SET && i < owner->length && !watch->is_refused;
         i++)
        read_index(watch, owner, i, hides_floats);
    owner->is_open = true;
    owner->hides_floats = hides_floats;
    if (was_open) return;
    if (owner->kind == WS_KIND_SET ? owner->length : PyODict_Check(container) && owner->length > 1)
        guard_order(watch, owner);
    /* Hashing and comparing keys reads them. */
    PyObject *key = NULL;
    for (Py_ssize_t at = 0; owner->kind == WS_KIND_DICT && PyDict_Next(container, &at, &key, NULL);)
        ws_use_operand(watch, key, WS_WHOLE);
}

void ws_allow_writes(ws_watch *watch, PyObject *object)
{
    ws_known *owner = ws_old(watch, object);
    if (owner) owner->is_written = true;
}
