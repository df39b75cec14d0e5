#include "replay/plan/history.h"

#include "capture/tape/fused.h"

static PyObject *or_none(PyObject *object)
{
    return Py_NewRef(object ? object : Py_None);
}

PyObject *ws_describe_entry(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (!Py_IS_TYPE(object, &ws_entry_type)) return PyErr_Format(PyExc_TypeError, "expected an entry");
    const ws_entry *entry = (ws_entry *)object;
    const ws_template *template = entry->template;
    PyObject *held = PyTuple_New(2 * (Py_ssize_t)template->source_count);
    PyObject *outputs = held ? PyTuple_New(template->output_count) : NULL;
    bool is_stale = false;
    for (Py_ssize_t i = 0; outputs && i < template->source_count; i++) {
        const ws_saved_input *source = &entry->held[i];
        is_stale |= template->sources[i].may_be_saved ? ws_has_changed(source)
                                                      : source->tensor && ws_has_changed(source);
        PyTuple_SET_ITEM(held, 2 * i, or_none(source->tensor));
        PyTuple_SET_ITEM(held, 2 * i + 1, or_none(source->values));
    }
    for (int i = 0; outputs && i < template->output_count; i++) {
        PyObject *roles =
            Py_BuildValue("ii", template->outputs[i].differentiable, template->outputs[i].saved);
        if (roles)
            PyTuple_SET_ITEM(outputs, i, roles);
        else
            Py_CLEAR(outputs);
    }
    return Py_BuildValue("NNNi", held, outputs, outputs ? ws_entry_like(entry) : NULL, is_stale);
}

static bool is_tuple_of(PyObject *object, int count)
{
    return PyTuple_Check(object) && PyTuple_GET_SIZE(object) == count;
}

PyObject *ws_retape(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    const ws_entry *model = count > 2 && Py_IS_TYPE(args[2], &ws_entry_type) ? (ws_entry *)args[2] : NULL;
    if (!model || !is_tuple_of(args[0], 2 * model->template->source_count) ||
        !is_tuple_of(args[1], model->template->output_count))
        return PyErr_Format(PyExc_TypeError, "expected (held, outputs, entry, *inputs)");
    ws_entry *entry = ws_entry_like(model);
    PyObject **inputs = entry ? (PyObject **)ws_allocate((size_t)count - 2, sizeof(PyObject *)) : NULL;
    PyObject *result = NULL;
    for (Py_ssize_t i = 0; inputs && i < model->template->source_count; i++) {
        ws_saved_input *held = &entry->held[i];
        PyObject *tensor = PyTuple_GET_ITEM(args[0], 2 * i), *values = PyTuple_GET_ITEM(args[0], 2 * i + 1);
        held->values = values == Py_None ? NULL : Py_NewRef(values);
        held->tensor = tensor == Py_None ? NULL : Py_NewRef(tensor);
        if (!held->tensor) continue;
        held->version = ws_version(tensor);
        if (ws_steal_bool(PyObject_GetAttr(tensor, ws_names.is_leaf)) > 0)
            held->edge.leaf = Py_NewRef(tensor);
        if (ws_keep_history(entry, (int)i)) break;
    }
    if (inputs && !PyErr_Occurred()) {
        memcpy((void *)inputs, (const void *)(args + 2), (size_t)(count - 2) * sizeof(PyObject *));
        inputs[0] = (PyObject *)entry;
        entry->outputs = PySequence_Fast_ITEMS(args[1]);
        result = PyObject_Vectorcall(ws_py_autograd.apply_placeholder, inputs, (size_t)count - 2, NULL);
        entry->outputs = NULL;
    }
    PyMem_Free((void *)inputs);
    Py_XDECREF(entry);
    return result;
}

PyObject *ws_find_entry(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *node = NULL;
    ws_entry *entry = NULL;
    int number = 0;
    if (!PyArg_ParseTuple(args, "Oi", &node, &number) || (ws_active && ws_entry_of(ws_active, node, &entry)))
        return NULL;
    /* One from before the region has its nodes in another graph. */
    if (entry && entry->epoch < ws_active->flushed_epoch) entry = NULL;
    return entry ? Py_BuildValue("Oi", entry, ws_output_of(ws_active, node, entry, number))
                 : Py_NewRef(Py_None);
}

static PyObject *describe_source(const ws_source *source, const ws_saved_input *held)
{
    bool is_saved = source->saved || (source->object && source->needed);
    return Py_BuildValue("iiiNN", source->differentiable, ws_is_placeholder_input(source), source->aliased,
                         or_none(is_saved ? held->tensor : NULL),
                         ws_integers(source->layout.shape.sizes, source->layout.shape.rank));
}

PyObject *ws_describe_sources(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (!Py_IS_TYPE(object, &ws_entry_type)) return PyErr_Format(PyExc_TypeError, "expected an entry");
    const ws_entry *entry = (ws_entry *)object;
    PyObject *sources = PyList_New(entry->template->source_count);
    for (int i = 0; sources && i < entry->template->source_count; i++) {
        PyObject *source = describe_source(&entry->template->sources[i], &entry->held[i]);
        if (source)
            PyList_SET_ITEM(sources, i, source);
        else
            Py_CLEAR(sources);
    }
    return Py_BuildValue("NN", sources, or_none(entry->template->eager_nodes));
}

PyObject *ws_fuse_entries(PyObject *Py_UNUSED(module), PyObject *args)
{
    ws_template *body = NULL;
    PyObject *calls = NULL, *eager_nodes = NULL;
    int inputs = 0, tensors = 0;
    if (!PyArg_ParseTuple(args, "O!O!iiO", &ws_template_type, &body, &PyList_Type, &calls, &inputs, &tensors,
                          &eager_nodes))
        return NULL;
    return (PyObject *)ws_fuse(&body->graph, calls, inputs, tensors, eager_nodes);
}
