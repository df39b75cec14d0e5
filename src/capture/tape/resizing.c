#include "capture/tape/resizing.h"

/* NOLINTBEGIN(misc-no-recursion): Python's limit on recursion bounds it */

/* One traversal serves both purposes, so that they agree on the order. With a cursor, each function below
 * replaces what it is pointed at. */
typedef struct {
    ws_example *example;
    PyObject *leaves;
    ws_cursor *cursor;
} walk;

static int visit(const walk *how, PyObject **object);

#define BONES(how, value) ((how)->example ? ws_add_bones((how)->example, &(value), sizeof(value)) : (void)0)

static void visit_number(const walk *how, int64_t *number)
{
    if (how->cursor)
        ws_take_number(how->cursor, number);
    else
        ws_add_number(how->example, *number, 0);
}

static void visit_layout(const walk *how, ws_tensor_desc *layout)
{
    int kind[] = {(int)layout->dtype, layout->shape.rank, layout->device};
    BONES(how, kind);
    for (int axis = 0; axis < layout->shape.rank; axis++) {
        if (how->cursor)
            ws_take_size(how->cursor, &layout->shape.sizes[axis]);
        else
            ws_add_size(how->example, layout->shape.sizes[axis], 0);
        visit_number(how, &layout->strides[axis]);
    }
}

/* Templates */

static void describe_roles(const walk *how, const ws_template *template)
{
    int facts[] = {template->source_count, template->output_count, template->scalar_count,
                   template->is_view,      template->frees,        template->elementwise,
                   template->may_split,    !template->eager_nodes, !template->saved_nodes,
                   !template->stand_ins};
    BONES(how, facts);
    for (const ws_source *x = template->sources; x < template->sources + template->source_count; x++) {
        int roles[] = {x->node,   x->origin, x->differentiable, x->saved,          x->aliased,
                       x->needed, x->unread, x->stands_in,      x->is_intermediate};
        BONES(how, roles);
    }
    for (const ws_template_output *x = template->outputs; x < template->outputs + template->output_count;
         x++) {
        int roles[] = {x->node, x->argument, x->differentiable, x->saved, x->bumps_version};
        BONES(how, roles);
    }
    for (int i = 0; i < template->scalar_count; i++) {
        BONES(how, template->scalars[i].value);
        BONES(how, template->scalars[i].argument);
    }
    size_t nodes = template->graph.nodes.count;
    if (template->saved_nodes) ws_add_bones(how->example, template->saved_nodes, nodes * sizeof(bool));
    if (template->stand_ins) ws_add_bones(how->example, template->stand_ins, nodes * sizeof(int));
}

static int visit_template(const walk *how, PyObject **object)
{
    ws_template *template = how->cursor ? ws_copy_template((ws_template *)*object) : (ws_template *)*object;
    if (!template) return -1;
    if (how->cursor) {
        Py_SETREF(*object, (PyObject *)template);
        ws_take_graph(how->cursor, &template->graph);
    } else {
        describe_roles(how, template);
        ws_add_graph(how->example, &template->graph, 0);
    }
    for (int i = 0; i < template->output_count; i++)
        visit_layout(how, &template->outputs[i].layout);
    for (int i = 0; i < template->source_count; i++) {
        visit_layout(how, &template->sources[i].layout);
        if (visit(how, &template->sources[i].object)) return -1;
    }
    return visit(how, &template->fallibles) || visit(how, &template->lesson) ||
                   visit(how, &template->returns) || visit(how, &template->container)
               ? -1
               : 0;
}

/* Containers */

/* A new tuple of `type` with the items of this tuple or list as the walk leaves them, or None if they stay.
 */
static PyObject *visit_items(const walk *how, PyObject *sequence, PyTypeObject *type)
{
    Py_ssize_t count = Py_SIZE(sequence);
    BONES(how, count);
    PyObject *changed = NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *old = PySequence_Fast_GET_ITEM(sequence, i), *item = Py_NewRef(old);
        int status = visit(how, &item);
        if (!status && item != old && !changed) {
            status = (changed = type->tp_alloc(type, count)) ? 0 : -1;
            for (Py_ssize_t k = 0; changed && k < i; k++)
                PyTuple_SET_ITEM(changed, k, Py_NewRef(PySequence_Fast_GET_ITEM(sequence, k)));
        }
        if (changed)
            PyTuple_SET_ITEM(changed, i, item);
        else
            Py_DECREF(item);
        if (!status) continue;
        Py_XDECREF(changed);
        return NULL;
    }
    return changed ? changed : Py_NewRef(Py_None);
}

static PyObject *visit_dict(const walk *how, PyObject *dict)
{
    PyObject *changed = Py_NewRef(Py_None), *key = NULL, *old = NULL;
    Py_ssize_t count = PyDict_GET_SIZE(dict);
    BONES(how, count);
    for (Py_ssize_t at = 0; changed && PyDict_Next(dict, &at, &key, &old);) {
        PyObject *value = Py_NewRef(old);
        if ((how->leaves && PyList_Append(how->leaves, key)) || visit(how, &value)) Py_CLEAR(changed);
        if (changed == Py_None && value != old) Py_SETREF(changed, PyDict_Copy(dict));
        if (changed && value != old && PyDict_SetItem(changed, key, value)) Py_CLEAR(changed);
        Py_DECREF(value);
    }
    return changed;
}

static bool is_new(const PyObject *changed)
{
    return changed && changed != Py_None;
}

static PyObject *visit_slice(const walk *how, const PySliceObject *slice)
{
    PyObject *parts = PyTuple_Pack(3, slice->start, slice->stop, slice->step);
    if (parts) Py_SETREF(parts, visit_items(how, parts, &PyTuple_Type));
    if (is_new(parts)) Py_SETREF(parts, PyObject_Call((PyObject *)&PySlice_Type, parts, NULL));
    return parts;
}

static PyObject *visit_instance(const walk *how, PyObject *object)
{
    PyObject *attributes = PyObject_GenericGetDict(object, NULL);
    if (attributes) Py_SETREF(attributes, visit_dict(how, attributes));
    if (!is_new(attributes)) return attributes;
    PyObject *copy = PyObject_CallMethod((PyObject *)&PyBaseObject_Type, "__new__", "O", Py_TYPE(object));
    PyObject *name = NULL, *value = NULL;
    for (Py_ssize_t at = 0; copy && PyDict_Next(attributes, &at, &name, &value);)
        if (PyObject_GenericSetAttr(copy, name, value)) Py_CLEAR(copy);
    Py_DECREF(attributes);
    return copy;
}

static PyObject *visit_integer(const walk *how, int64_t old)
{
    int64_t number = old;
    visit_number(how, &number);
    return number == old ? Py_NewRef(Py_None) : PyLong_FromLongLong(number);
}

/* What takes the object's place, or None. A tuple with attributes, or with hidden items, is a leaf. */
static PyObject *visit_contents(const walk *how, PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    int overflows = 0;
    int64_t number = type == &PyLong_Type ? PyLong_AsLongLongAndOverflow(object, &overflows) : 0;
    if (type == &PyLong_Type && !overflows) return visit_integer(how, number);
    if (PyTuple_Check(object) && !type->tp_dictoffset && !_PyType_Lookup(type, ws_names.n_sequence_fields))
        return visit_items(how, object, type);
    if (type == &PyDict_Type) return visit_dict(how, object);
    if (type == &PySlice_Type) return visit_slice(how, (PySliceObject *)object);
    if (type->tp_base == (PyTypeObject *)ws_py_learning.Resizable) return visit_instance(how, object);
    if (type != &PyList_Type)
        return how->leaves && PyList_Append(how->leaves, object) ? NULL : Py_NewRef(Py_None);
    PyObject *items = visit_items(how, object, &PyTuple_Type);
    if (is_new(items)) Py_SETREF(items, PySequence_List(items));
    return items;
}

static int visit(const walk *how, PyObject **object)
{
    const void *type = *object ? Py_TYPE(*object) : NULL;
    BONES(how, type);
    if (!type) return 0;
    if (type == &ws_template_type) return visit_template(how, object);
    if (Py_EnterRecursiveCall(" while resizing")) return -1;
    PyObject *changed = visit_contents(how, *object);
    Py_LeaveRecursiveCall();
    if (is_new(changed)) Py_SETREF(*object, Py_NewRef(changed));
    return ws_steal_status(changed);
}

/* NOLINTEND(misc-no-recursion) */

int ws_describe_object(PyObject *object, ws_example *example, PyObject *leaves)
{
    if (visit(&(walk){example, leaves, NULL}, &object)) return -1;
    return example->failed ? ws_no_memory() : 0;
}

PyObject *ws_resize_object(PyObject *object, ws_cursor *cursor)
{
    Py_INCREF(object);
    if (visit(&(walk){.cursor = cursor}, &object)) Py_CLEAR(object);
    return object;
}

int ws_same_leaves(PyObject *first, PyObject *second)
{
    return ws_steal_bool(PyObject_CallFunctionObjArgs(ws_py_learning.same_leaves, first, second, NULL));
}
