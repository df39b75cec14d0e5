#include "capture/tape/template.h"

#include "capture/session/fallible.h"
#include "capture/tape/derivative.h"
#include "capture/torch/nodes.h"
#include "ir/build.h"

ws_template *ws_template_new(int source_count, int output_count, int scalar_count)
{
    ws_template *template = (ws_template *)PyType_GenericAlloc(&ws_template_type, 0);
    if (!template) return NULL;
    if (!(template->sources = ws_allocate((size_t)source_count, sizeof *template->sources)) ||
        !(template->outputs = ws_allocate((size_t)output_count, sizeof *template->outputs)) ||
        !(template->scalars = ws_allocate((size_t)scalar_count, sizeof *template->scalars))) {
        Py_DECREF(template);
        return NULL;
    }
    template->source_count = source_count;
    template->output_count = output_count;
    template->scalar_count = scalar_count;
    return template;
}

static void *copy_of(const void *items, size_t count, size_t size)
{
    void *copy = items ? ws_allocate(count, size) : NULL;
    return copy ? memcpy(copy, items, count * size) : NULL;
}

ws_template *ws_copy_template(ws_template *model)
{
    ws_template *copy = (ws_template *)PyType_GenericAlloc(&ws_template_type, 0);
    if (!copy) return NULL;
    PyObject header = copy->ob_base;
    *copy = *model;
    copy->ob_base = header;
    copy->graph = (ws_graph){0};
    copy->derivatives = NULL;
    copy->model = model->model ? model->model : model;
    PyObject *shared[] = {copy->fallibles,   copy->returns,       copy->container,        copy->lesson,
                          copy->eager_nodes, copy->check_changes, (PyObject *)copy->model};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(shared); i++)
        Py_XINCREF(shared[i]);
    copy->sources = copy_of(model->sources, (size_t)model->source_count, sizeof(ws_source));
    copy->outputs = copy_of(model->outputs, (size_t)model->output_count, sizeof(ws_template_output));
    copy->scalars = copy_of(model->scalars, (size_t)model->scalar_count, sizeof(ws_template_scalar));
    copy->saved_nodes = copy_of(model->saved_nodes, model->graph.nodes.count, sizeof(bool));
    copy->stand_ins = copy_of(model->stand_ins, model->graph.nodes.count, sizeof(int));
    if (!copy->sources) copy->source_count = 0;
    for (int i = 0; i < copy->source_count; i++)
        Py_XINCREF(copy->sources[i].object);
    if (PyErr_Occurred() || (!ws_graph_copy(&copy->graph, &model->graph) && ws_no_memory())) Py_CLEAR(copy);
    return copy;
}

int ws_learn_eager_nodes(ws_template *template)
{
    if (!template->model || !template->lesson) return 0;
    PyObject *learned = PyObject_CallNoArgs(template->lesson);
    if (learned && Py_IS_TYPE(learned, &ws_template_type)) {
        Py_XSETREF(template->eager_nodes, Py_XNewRef(((ws_template *)learned)->eager_nodes));
        Py_CLEAR(template->model);
    }
    return ws_steal_status(learned);
}

int ws_allow_stand_ins(ws_template *template, size_t nodes)
{
    if (!(template->stand_ins = ws_allocate(nodes, sizeof *template->stand_ins))) return -1;
    for (size_t i = 0; i < nodes; i++)
        template->stand_ins[i] = WS_NONE;
    return 0;
}

bool ws_only_renames(const ws_graph *graph, ws_id id)
{
    ws_op op = ws_op_of(graph, id);
    if (op != WS_VIEW) return ws_ops[op].kind == WS_KIND_MARKER;
    ws_shape shape = ws_shape_of(graph, id);
    int64_t strides[WS_MAX_RANK];
    ws_row_major(&shape, strides);
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.sizes[axis] > 1 && ws_attrs(graph, id)[1 + axis] != strides[axis]) return false;
    return ws_elements(graph, id) == ws_elements(graph, ws_operand(graph, id, 0));
}

static void template_dealloc(ws_template *template)
{
    for (int i = 0; i < template->source_count; i++)
        Py_XDECREF(template->sources[i].object);
    ws_graph_free(&template->graph);
    PyMem_Free(template->sources);
    PyMem_Free(template->outputs);
    PyMem_Free(template->scalars);
    PyMem_Free(template->saved_nodes);
    PyMem_Free(template->stand_ins);
    Py_XDECREF(template->eager_nodes);
    Py_XDECREF(template->check_changes);
    Py_XDECREF(template->fallibles);
    Py_XDECREF(template->returns);
    Py_XDECREF(template->container);
    Py_XDECREF(template->derivatives);
    Py_XDECREF(template->lesson);
    Py_XDECREF(template->model);
    Py_TYPE(template)->tp_free(template);
}

static int parse_layout(const ws_graph *graph, ws_id node, PyObject *placement, ws_tensor_desc *layout)
{
    PyObject *strides = NULL;
    int device = 0, is_complex = 0;
    if (!PyArg_ParseTuple(placement, "Oip", &strides, &device, &is_complex)) return -1;
    *layout = (ws_tensor_desc){.dtype = ws_dtype_of(graph, node),
                               .shape = ws_shape_of(graph, node),
                               .device = device,
                               .is_complex = is_complex};
    return ws_parse_integers(strides, layout->strides, WS_MAX_RANK) < 0 ? -1 : 0;
}

static int parse_source(ws_template *template, PyObject *fields, ws_source *source)
{
    PyObject *placement = NULL, *object = NULL;
    int differentiable = 0, saved = 0, aliased = 0;
    if (!PyArg_ParseTuple(fields, "iOpppO", &source->node, &placement, &differentiable, &saved, &aliased,
                          &object) ||
        parse_layout(&template->graph, source->node, placement, &source->layout))
        return -1;
    source->layout = ws_layout_like(&source->layout);
    source->differentiable = differentiable;
    source->saved = saved;
    source->aliased = aliased;
    source->object = object == Py_None ? NULL : Py_NewRef(object);
    return 0;
}

static int parse_output(ws_template *template, PyObject *fields, ws_template_output *output)
{
    PyObject *placement = NULL;
    int differentiable = 0, saved = 0, bumps_version = 0;
    if (!PyArg_ParseTuple(fields, "iOippp", &output->node, &placement, &output->argument, &differentiable,
                          &saved, &bumps_version) ||
        parse_layout(&template->graph, output->node, placement, &output->layout))
        return -1;
    template->differentiable |= output->differentiable = differentiable;
    output->saved = saved;
    output->bumps_version = bumps_version;
    if (output->argument != WS_NONE) template->writes = template->sources[output->argument].written = true;
    return 0;
}

static int find_unread_sources(ws_template *template)
{
    const ws_graph *graph = &template->graph;
    bool *read = ws_allocate(graph->nodes.count, sizeof *read);
    if (!read) return -1;
    for (size_t i = 0; i < graph->operands.count; i++)
        read[graph->operands.items[i]] = true;
    for (int i = 0; i < template->output_count; i++)
        read[template->outputs[i].node] = true;
    for (int i = 0; i < template->source_count; i++)
        template->sources[i].unread = !read[template->sources[i].node];
    PyMem_Free(read);
    return 0;
}

static int parse_saved_nodes(ws_template *template, PyObject *nodes)
{
    if (nodes == Py_None) return 0;
    if (!(template->saved_nodes = ws_allocate(template->graph.nodes.count, sizeof(bool)))) return -1;
    for (Py_ssize_t i = 0; i < PyTuple_Size(nodes); i++) {
        long id = PyLong_AsLong(PyTuple_GET_ITEM(nodes, i));
        if (id >= 0 && id < ws_count(&template->graph)) template->saved_nodes[id] = true;
    }
    return PyErr_Occurred() ? -1 : 0;
}

/* The fields are those of python/wholestep/capture/learn/template.py. */
static PyObject *template_from_python(PyTypeObject *Py_UNUSED(type), PyObject *args,
                                      PyObject *Py_UNUSED(kwargs))
{
    PyObject *nodes = NULL, *sources = NULL, *outputs = NULL, *scalars = NULL, *fallibles = NULL;
    PyObject *returns = NULL, *container = NULL, *saved_nodes = NULL, *eager_nodes = NULL, *lesson = NULL;
    int is_view = 0, frees = 0, elementwise = 0;
    if (!PyArg_ParseTuple(args, "OO!O!O!O!OOppOpOO", &nodes, &PyList_Type, &sources, &PyList_Type, &outputs,
                          &PyList_Type, &scalars, &PyTuple_Type, &fallibles, &returns, &container, &is_view,
                          &frees, &saved_nodes, &elementwise, &eager_nodes, &lesson))
        return NULL;
    ws_template *template = ws_template_new((int)PyList_GET_SIZE(sources), (int)PyList_GET_SIZE(outputs),
                                            (int)PyList_GET_SIZE(scalars));
    if (!template) return NULL;
    template->fallibles = Py_NewRef(fallibles);
    template->returns = Py_NewRef(returns);
    template->container = Py_NewRef(container);
    template->is_view = is_view;
    template->frees = frees;
    template->eager_nodes = eager_nodes == Py_None ? NULL : Py_NewRef(eager_nodes);
    template->elementwise = elementwise;
    template->lesson = Py_NewRef(lesson);
    int status = ws_parse_nodes(nodes, &template->graph);
    for (int i = 0; !status && i < template->source_count; i++)
        status = parse_source(template, PyList_GET_ITEM(sources, i), &template->sources[i]);
    for (int i = 0; !status && i < template->output_count; i++)
        status = parse_output(template, PyList_GET_ITEM(outputs, i), &template->outputs[i]);
    for (int i = 0; !status && i < template->scalar_count; i++)
        status = !PyArg_ParseTuple(PyList_GET_ITEM(scalars, i), "di", &template->scalars[i].value,
                                   &template->scalars[i].argument);
    if (status || parse_saved_nodes(template, saved_nodes) || find_unread_sources(template) ||
        (template->differentiable && ws_prepare_derivative(template)))
        Py_CLEAR(template);
    return (PyObject *)template;
}

PyTypeObject ws_template_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Template",
    .tp_basicsize = sizeof(ws_template),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = template_from_python,
    .tp_dealloc = (destructor)template_dealloc,
};

static ws_id stand_in_for(ws_graph *graph, const ws_template *template, ws_id id,
                          const ws_operand_ref *sources)
{
    ws_shape shape = ws_shape_of(&template->graph, id);
    return ws_reshape(graph, sources[template->stand_ins[id]].value, &shape);
}

int ws_paste(ws_session *session, const ws_template *template, const ws_operand_ref *sources,
             const ws_scalar_ref *scalars)
{
    const ws_graph *from = &template->graph;
    ws_graph *graph = &session->graph;
    if (!WS_RESERVE(session->renamed, from->nodes.count) || !ws_make_room(graph, from)) return ws_no_memory();
    ws_id *renamed = session->renamed.items;
    Py_ssize_t fallibles = 0;
    session->pasted_at = ws_count(graph);
    for (ws_id id = 0; id < ws_count(from); id++) {
        ws_op op = (ws_op)from->nodes.items[id].op;
        if (op == WS_INPUT) {
            renamed[id] = sources[ws_attrs(from, id)[0]].value;
        } else if (op == WS_SCALAR) {
            renamed[id] = scalars[ws_attrs(from, id)[0]].value;
        } else if (op == WS_OUTPUT) { /* a region's: its value is the caller's to store */
            renamed[id] = renamed[ws_operand(from, id, 0)];
        } else if (template->stand_ins && template->stand_ins[id] != WS_NONE) {
            renamed[id] = stand_in_for(graph, template, id, sources);
            if (!ws_make_room(graph, from)) return ws_no_memory();
        } else {
            renamed[id] = ws_copy_into_room(graph, from, id, renamed);
        }
        if (op != WS_CHECK && op != WS_DELEGATE) continue;
        PyObject *object = PyTuple_GET_ITEM(template->fallibles, fallibles++);
        if (op == WS_CHECK ? ws_add_check(session, renamed[id], object, false)
                           : ws_add_operator(session, renamed[id], object))
            return -1;
    }
    return 0;
}
