/* Follows CPython's lookup of attributes, to guard each place that it tries. The version of an object's class
 * stands for all that the class and its bases define or lack. */
#include "replay/watch/watch.h"

/* NOLINTBEGIN(misc-no-recursion) */

static bool is_named(PyObject *name, const char *text)
{
    return !PyUnicode_CompareWithASCIIString(name, text);
}

static void refuse_attribute(ws_watch *watch, PyObject *object, PyObject *name)
{
    ws_refuse(watch, "the attribute %U of a %s is not followed", name, Py_TYPE(object)->tp_name);
}

/* The C function behind `type.__getattribute__` or the like, or NULL. */
static void *wrapped_by(PyObject *method)
{
    return method && Py_IS_TYPE(method, &PyWrapperDescr_Type) ? ((PyWrapperDescrObject *)method)->d_wrapped
                                                              : NULL;
}

static bool is_c_accessor(PyObject *attribute)
{
    return Py_IS_TYPE(attribute, &PyMemberDescr_Type) || Py_IS_TYPE(attribute, &PyGetSetDescr_Type);
}

static bool holds_a_function(PyObject *attribute)
{
    return Py_IS_TYPE(attribute, &PyStaticMethod_Type) || Py_IS_TYPE(attribute, &PyClassMethod_Type);
}

/* For an attribute that the class `type` defines or inherits. */
static void guard_class_attribute(ws_watch *watch, PyTypeObject *type, PyObject *name, PyObject *attribute)
{
    if (holds_a_function(attribute)) {
        PyObject *function = ws_hold(watch, PyObject_GetAttrString(attribute, "__func__"));
        if (function && PyFunction_Check(function))
            ws_root(watch, function);
        else if (function && !ws_is_value(watch, function))
            refuse_attribute(watch, (PyObject *)type, name);
    } else if (PyFunction_Check(attribute)) {
        ws_root(watch, attribute);
    } else if (ws_kind_of(watch, attribute) == WS_KIND_NUMBER) {
        ws_note_constant(watch, attribute);
    } else if (!Py_IS_TYPE(attribute, &PyProperty_Type) && !ws_is_value(watch, attribute)) {
        ws_known *owner = ws_old(watch, (PyObject *)type);
        ws_known *known = ws_find_known(watch, attribute);
        if (!owner || (known && known->is_rooted)) return;
        ws_admit(watch, ws_guard_from(owner->guard, WS_FETCH_CLASS_ATTRIBUTE, name, 0), attribute);
        if ((known = ws_find_known(watch, attribute))) known->is_rooted = true;
    }
}

PyObject *ws_class_attribute(ws_watch *watch, PyTypeObject *type, PyObject *name)
{
    PyObject *attribute = _PyType_Lookup(type, name);
    if (attribute) guard_class_attribute(watch, type, name, attribute);
    return attribute;
}

static bool is_part_of_new_exception(ws_watch *watch, PyObject *object, PyObject *name)
{
    return PyExceptionInstance_Check(object) && ws_kind_of(watch, object) == WS_KIND_TRANSIENT &&
           (is_named(name, "__traceback__") || is_named(name, "args"));
}

static void get_by_c_accessor(ws_watch *watch, PyObject *object, PyObject *name, PyObject *accessor)
{
    ws_kind kind = ws_kind_of(watch, object);
    if (is_named(name, "__class__") || is_part_of_new_exception(watch, object, name)) return;
    if (is_named(name, "__dict__") && kind != WS_KIND_CLASS) {
        ws_read_attributes(watch, object);
    } else if (kind == WS_KIND_TENSOR) {
        ws_top_frame(watch)->awaits_torch = true;
    } else if (kind == WS_KIND_VALUE || kind == WS_KIND_MEMBER || kind == WS_KIND_NUMBER) {
        ws_use_operand(watch, object, WS_WHOLE);
    } else if (kind == WS_KIND_CLASS || kind == WS_KIND_CONTEXT) {
        if (PySet_Contains(kind == WS_KIND_CLASS ? ws_py_replay.class_attributes
                                                 : ws_py_replay.context_attributes,
                           name) != 1)
            refuse_attribute(watch, object, name);
    } else if (kind == WS_KIND_FUNCTION || kind == WS_KIND_BUILTIN ||
               (kind != WS_KIND_FOREIGN && Py_IS_TYPE(accessor, &PyMemberDescr_Type))) {
        ws_read_descriptor(watch, object, accessor);
    } else {
        refuse_attribute(watch, object, name);
    }
}

static void require_python(ws_watch *watch, PyObject *object, PyObject *name, PyObject *property,
                           const char *part)
{
    PyObject *function = ws_hold(watch, PyObject_GetAttrString(property, part));
    if (function && function != Py_None && !PyFunction_Check(function)) refuse_attribute(watch, object, name);
}

/* What `attribute`, found in the class `type`, reads when it is bound to `object`, which may be NULL. */
static void bind(ws_watch *watch, PyTypeObject *type, PyObject *object, PyObject *name, PyObject *attribute)
{
    guard_class_attribute(watch, type, name, attribute);
    PyTypeObject *kind = Py_TYPE(attribute);
    if (!kind->tp_descr_get || holds_a_function(attribute) || PyInstanceMethod_Check(attribute)) return;
    if (!object && (is_c_accessor(attribute) || ws_base_in_c(kind) == &PyProperty_Type)) return;
    if (!object) object = (PyObject *)type;
    if (is_c_accessor(attribute))
        get_by_c_accessor(watch, object, name, attribute);
    else if (PyObject_TypeCheck(attribute, &PyProperty_Type))
        require_python(watch, object, name, attribute, "fget");
    else if (ws_kind_of(watch, attribute) == WS_KIND_FOREIGN)
        refuse_attribute(watch, object, name);
    else if (PyTuple_Check(object) && Py_TYPE(attribute)->tp_descr_set) /* a named tuple's field */
        ws_use_operand(watch, object, WS_OPENED);
}

static bool takes_precedence(PyObject *attribute)
{
    return attribute && Py_TYPE(attribute)->tp_descr_get && Py_TYPE(attribute)->tp_descr_set;
}

static void get_from_instance(ws_watch *watch, PyObject *object, PyObject *name)
{
    PyObject *attribute = _PyType_Lookup(Py_TYPE(object), name);
    if (!takes_precedence(attribute)) {
        PyObject *attributes = ws_read_attributes(watch, object);
        if (attributes && ws_read_item(watch, attributes, name)) return;
        if (attributes && !attribute && PyModule_Check(object)) {
            PyObject *fallback = ws_read_item(watch, attributes, ws_names.__getattr__);
            if (fallback) ws_watch_callee(watch, fallback, &name, 1);
        }
    }
    if (attribute) bind(watch, Py_TYPE(object), object, name, attribute);
}

static void get_from_class(ws_watch *watch, PyTypeObject *type, PyObject *name)
{
    PyObject *of_metaclass = _PyType_Lookup(Py_TYPE(type), name);
    PyObject *attribute = takes_precedence(of_metaclass) ? NULL : _PyType_Lookup(type, name);
    if (attribute)
        bind(watch, type, NULL, name, attribute);
    else if (of_metaclass)
        bind(watch, Py_TYPE(type), (PyObject *)type, name, of_metaclass);
}

void ws_get_super_attribute(ws_watch *watch, PyObject *after, PyObject *object, PyObject *name)
{
    bool is_class = PyType_Check(object) && PyType_Check(after) &&
                    PyType_IsSubtype((PyTypeObject *)object, (PyTypeObject *)after);
    PyTypeObject *type = is_class ? (PyTypeObject *)object : Py_TYPE(object);
    (void)ws_old(watch, object);
    Py_ssize_t at = 0, count = PyTuple_GET_SIZE(type->tp_mro);
    while (at < count && PyTuple_GET_ITEM(type->tp_mro, at) != after)
        at++;
    if (at == count) refuse_attribute(watch, object, name);
    while (!watch->is_refused && ++at < count) {
        PyObject *base = PyTuple_GET_ITEM(type->tp_mro, at);
        PyObject *defined = ws_hold(watch, PyObject_GetAttrString(base, "__dict__"));
        if (!defined || PySequence_Contains(defined, name) != 1) continue;
        bind(watch, (PyTypeObject *)base, is_class ? NULL : object, name,
             _PyType_Lookup((PyTypeObject *)base, name));
        return;
    }
}

static void get_from_super(ws_watch *watch, PyObject *proxy, PyObject *name)
{
    PyObject *object = ws_old(watch, proxy) ? NULL : ws_read_member(watch, proxy, "super.__self__");
    if (object)
        ws_get_super_attribute(watch, ws_read_member(watch, proxy, "__thisclass__"), object, name);
    else
        refuse_attribute(watch, proxy, name);
}

/* Its metaclass finds attributes where `type` does. */
static bool is_from_pybind11(PyObject *method)
{
    return wrapped_by(method) && !strcmp(PyDescr_TYPE(method)->tp_name, "pybind11_type");
}

void ws_get_attribute(ws_watch *watch, PyObject *object, PyObject *name, bool plainly)
{
    (void)ws_old(watch, object);
    if (!PyUnicode_CheckExact(name)) ws_refuse(watch, "an attribute's name is a %s", Py_TYPE(name)->tp_name);
    if (watch->is_refused) return;
    PyObject *method = _PyType_Lookup(Py_TYPE(object), ws_names.__getattribute__);
    PyObject *fallback = plainly ? NULL : ws_class_attribute(watch, Py_TYPE(object), ws_names.__getattr__);
    if (fallback && !PyFunction_Check(fallback))
        ws_watch_callee(watch, fallback, (PyObject *[]){object, name}, 2);
    void *get = wrapped_by(method);
    if (PyType_Check(object) &&
        (plainly || get == (void *)PyType_Type.tp_getattro || is_from_pybind11(method))) {
        get_from_class(watch, (PyTypeObject *)object, name);
    } else if (plainly || get == (void *)PyObject_GenericGetAttr ||
               get == (void *)PyModule_Type.tp_getattro ||
               get == (void *)((PyTypeObject *)ws_py_replay.ThreadLocal)->tp_getattro) {
        get_from_instance(watch, object, name);
    } else if (get == (void *)PySuper_Type.tp_getattro) {
        get_from_super(watch, object, name);
    } else if (PyMethod_Check(object)) {
        if (_PyType_Lookup(&PyMethod_Type, name))
            get_from_instance(watch, object, name);
        else
            ws_get_attribute(watch, ws_read_member(watch, object, "__func__"), name, false);
    } else if (!method || !PyFunction_Check(method)) {
        refuse_attribute(watch, object, name);
    }
    ws_top_frame(watch)->passes = true;
}

static void set_by_descriptor(ws_watch *watch, PyObject *object, PyObject *name, PyObject *descriptor)
{
    guard_class_attribute(watch, Py_TYPE(object), name, descriptor);
    ws_kind kind = ws_kind_of(watch, object);
    if (PyObject_TypeCheck(descriptor, &PyProperty_Type)) {
        require_python(watch, object, name, descriptor, "fset");
    } else if (!is_c_accessor(descriptor)) {
        if (ws_kind_of(watch, descriptor) == WS_KIND_FOREIGN) refuse_attribute(watch, object, name);
    } else if (kind == WS_KIND_TENSOR) {
        ws_top_frame(watch)->awaits_torch = true;
    } else if (kind == WS_KIND_CONTEXT || is_part_of_new_exception(watch, object, name)) {
        get_by_c_accessor(watch, object, name, descriptor);
    } else if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type) && kind != WS_KIND_FOREIGN) {
        ws_read_descriptor(watch, object, descriptor);
        ws_allow_writes(watch, object);
    } else if (kind != WS_KIND_FUNCTION || ws_old(watch, object) || is_named(name, "__dict__")) {
        refuse_attribute(watch, object, name);
    }
}

void ws_set_attribute(ws_watch *watch, PyObject *object, PyObject *name, bool plainly)
{
    (void)ws_old(watch, object);
    if (!PyUnicode_CheckExact(name) || PyType_Check(object))
        ws_refuse(watch, "the step sets an attribute of a class, or one whose name is not a string");
    PyObject *method =
        watch->is_refused ? NULL : ws_class_attribute(watch, Py_TYPE(object), ws_names.__setattr__);
    if (!method) return;
    if (!plainly && wrapped_by(method) != (void *)PyObject_GenericSetAttr &&
        wrapped_by(method) != (void *)((PyTypeObject *)ws_py_replay.ThreadLocal)->tp_setattro) {
        ws_watch_callee(watch, method, (PyObject *[]){object, name, Py_None}, 3);
        return;
    }
    PyObject *descriptor = _PyType_Lookup(Py_TYPE(object), name), *attributes = NULL;
    if (descriptor && Py_TYPE(descriptor)->tp_descr_set) {
        set_by_descriptor(watch, object, name, descriptor);
    } else if ((attributes = ws_read_attributes(watch, object))) {
        ws_read_item(watch, attributes, name);
        ws_allow_writes(watch, attributes);
    }
}

/* NOLINTEND(misc-no-recursion) */
