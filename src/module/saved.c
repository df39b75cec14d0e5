/* Exported steps as Python sees them: the type SavedGraph, and the functions that saving needs. */
#include "module/contents.h"

#include "capture/torch/nodes.h"
#include "capture/torch/tensor.h"
#include "export/project.h"

typedef struct {
    PyObject ob_base;
    ws_saved saved;
    ws_program *program; /* NULL until it is compiled */
} saved_graph;

static PyObject *raise_status(ws_status status, const ws_error *error)
{
    return status == WS_NO_MEMORY ? PyErr_NoMemory() : PyErr_Format(PyExc_ValueError, "%s", error->message);
}

static PyObject *saved_graph_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    const char *bytes = NULL;
    Py_ssize_t length = 0;
    saved_graph *self =
        PyArg_ParseTuple(args, "y#", &bytes, &length) ? (void *)type->tp_alloc(type, 0) : NULL;
    if (!self) return NULL;
    ws_error error;
    ws_status status = ws_saved_read(bytes, (size_t)length, &self->saved, &error);
    if (status == WS_OK) return (PyObject *)self;
    Py_DECREF(self);
    return raise_status(status, &error);
}

static void saved_graph_dealloc(saved_graph *self)
{
    ws_program_free(self->program);
    ws_saved_free(&self->saved);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *tensors(saved_graph *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *list = PyList_New((Py_ssize_t)self->saved.tensors.count);
    for (size_t i = 0; list && i < self->saved.tensors.count; i++) {
        const ws_saved_tensor *tensor = &self->saved.tensors.items[i];
        PyObject *item = Py_BuildValue(
            "sssNN", ws_roles[tensor->role].name, tensor->name, ws_dtypes[tensor->dtype].name,
            ws_integers(tensor->shape.sizes, tensor->shape.rank), ws_integers(tensor->parameters, 2));
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *nodes(saved_graph *self, PyObject *Py_UNUSED(ignored))
{
    return ws_nodes_of(&self->saved.graph);
}

static PyObject *interface(saved_graph *self, PyObject *Py_UNUSED(ignored))
{
    return PyUnicode_FromString(self->saved.interface);
}

static PyObject *dump(saved_graph *self, PyObject *Py_UNUSED(ignored))
{
    ws_text text = {0};
    ws_dump(&self->saved.graph, &text);
    PyObject *result = text.failed ? PyErr_NoMemory() : PyUnicode_FromString(ws_text_string(&text));
    ws_text_free(&text);
    return result;
}

static int target_for(int threads, ws_target *target)
{
    ws_error error;
    ws_status status = ws_host_target(target, &error);
    target->threads = threads;
    return status == WS_OK ? 0 : ws_steal_status(raise_status(status, &error));
}

/* Gives None, or what went wrong. */
static PyObject *compile(saved_graph *self, PyObject *args)
{
    int threads = 0;
    ws_target target;
    if (!PyArg_ParseTuple(args, "i", &threads) || target_for(threads, &target)) return NULL;
    ws_error error;
    ws_program *program = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    ws_status status = ws_program_compile_for(&self->saved.graph, NULL, &target, &program, &error);
    PyEval_RestoreThread(thread);
    if (status != WS_OK) return PyBytes_FromString(error.message);
    if (self->program)
        ws_program_free(program); /* another thread was first, and may be running its own */
    else
        self->program = program;
    Py_RETURN_NONE;
}

static int bind_tensor(PyObject *object, const ws_saved_tensor *declared, void **slot)
{
    ws_tensor tensor;
    bool fits = ws_describe(object, &tensor) && !tensor.layout.device && !tensor.layout.is_complex;
    ws_tensor_desc expected = {.dtype = declared->dtype, .shape = declared->shape};
    ws_row_major(&expected.shape, expected.strides);
    if (fits) *slot = expected.data = tensor.layout.data;
    if (fits && (!ws_span(&expected) || ws_same_layout(&tensor.layout, &expected))) return 0;
    PyErr_Format(PyExc_ValueError, "%s is not laid out as the graph declares", declared->name);
    return -1;
}

/* Takes a tuple with each of the graph's tensors. Gives whether every check held. */
static PyObject *run(saved_graph *self, PyObject *args)
{
    PyObject *given = NULL;
    ws_bindings bindings = {0};
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &given, &bindings.threads)) return NULL;
    size_t count = self->saved.tensors.count;
    if (!self->program || (size_t)PyTuple_GET_SIZE(given) != count)
        return PyErr_Format(PyExc_ValueError, "expected a compiled graph and %zu tensors", count);
    void **slots = ws_allocate(2 * count, sizeof *slots);
    int failed = !slots;
    for (size_t i = 0; !failed && i < count; i++) {
        failed = bind_tensor(PyTuple_GET_ITEM(given, i), &self->saved.tensors.items[i], &slots[i]);
        slots[count + i] = slots[i];
    }
    ws_status status = WS_OK;
    if (!failed) {
        bindings.buffers = slots;
        PyThreadState *thread = PyEval_SaveThread();
        status = ws_program_run(self->program, &bindings);
        PyEval_RestoreThread(thread);
    }
    PyMem_Free((void *)slots);
    return failed ? NULL : status == WS_NO_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(status == WS_OK);
}

static PyObject *project(saved_graph *self, PyObject *args)
{
    const char *name = NULL;
    int threads = 0;
    ws_target target;
    if (!PyArg_ParseTuple(args, "si", &name, &threads) || target_for(threads, &target)) return NULL;
    ws_project files = {0};
    ws_error error;
    ws_status status = ws_project_write(&self->saved, &target, name, &files, &error);
    PyObject *result =
        status != WS_OK ? raise_status(status, &error)
                        : Py_BuildValue("yyyy", ws_text_string(&files.header), ws_text_string(&files.source),
                                        ws_text_string(&files.example), ws_text_string(&files.build));
    ws_project_free(&files);
    return result;
}

static int parse_tensor(PyObject *fields, ws_saved *saved)
{
    const char *role = NULL, *name = NULL, *dtype = NULL;
    PyObject *shape = NULL, *parameters = NULL;
    ws_saved_tensor tensor = {0};
    if (!PyArg_Parse(fields, "(sssOO)", &role, &name, &dtype, &shape, &parameters) ||
        (tensor.shape.rank = ws_parse_integers(shape, tensor.shape.sizes, WS_MAX_RANK)) < 0 ||
        ws_parse_integers(parameters, tensor.parameters, 2) < 0)
        return -1;
    tensor.role = ws_role_named(role, strlen(role));
    tensor.dtype = ws_dtype_named(dtype, strlen(dtype));
    if (tensor.role == WS_ROLE_COUNT || tensor.dtype == WS_DTYPE_COUNT)
        return ws_steal_status(
            PyErr_Format(PyExc_ValueError, "the format has no %.40s of %.40s", role, dtype));
    if (!WS_RESERVE(saved->tensors, 1) || !(tensor.name = strdup(name))) return ws_no_memory();
    saved->tensors.items[saved->tensors.count++] = tensor;
    return 0;
}

static PyObject *write_graph(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *declared = NULL, *graph = NULL, *result = NULL;
    const char *line = NULL;
    if (!PyArg_ParseTuple(args, "O!Os", &PyTuple_Type, &declared, &graph, &line)) return NULL;
    ws_saved saved = {.interface = strdup(line)};
    int failed = saved.interface ? ws_parse_nodes(graph, &saved.graph) : ws_no_memory();
    for (Py_ssize_t i = 0; !failed && i < PyTuple_GET_SIZE(declared); i++)
        failed = parse_tensor(PyTuple_GET_ITEM(declared, i), &saved);
    if (!failed) {
        ws_text text = {0};
        ws_saved_write(&saved, &text);
        result = text.failed ? PyErr_NoMemory() : PyBytes_FromString(ws_text_string(&text));
        ws_text_free(&text);
    }
    ws_saved_free(&saved);
    return result;
}

#define METHOD(name, flags) {#name, (PyCFunction)(name), flags, NULL}
static PyMethodDef methods[] = {
    METHOD(tensors, METH_NOARGS),   METHOD(nodes, METH_NOARGS),
    METHOD(interface, METH_NOARGS), METHOD(dump, METH_NOARGS),
    METHOD(run, METH_VARARGS),      METHOD(compile, METH_VARARGS),
    METHOD(project, METH_VARARGS),  {0},
};
static PyMethodDef functions[] = {METHOD(write_graph, METH_VARARGS), {0}};

static PyTypeObject saved_graph_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.SavedGraph",
    .tp_basicsize = sizeof(saved_graph),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = saved_graph_new,
    .tp_dealloc = (destructor)saved_graph_dealloc,
    .tp_methods = methods,
};

int ws_add_saved_graphs(PyObject *module)
{
    return PyModule_AddType(module, &saved_graph_type) || PyModule_AddFunctions(module, functions) ||
                   PyModule_AddIntConstant(module, "MOST_FILE_BYTES", WS_MOST_FILE_BYTES)
               ? -1
               : 0;
}
