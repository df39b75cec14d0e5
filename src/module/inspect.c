/* What Python's tools ask of the core. python/wholestep/_core.pyi describes each function. */
#include "capture/execute/executable.h"
#include "capture/torch/nodes.h"
#include "module/call.h"
#include "module/contents.h"
#include "runtime/cache.h"
#include "runtime/cpu/compiler.h"
#include "runtime/cpu/program.h"

/* Appends `item`, which is stolen and may be NULL. On failure the list is dropped. */
static void append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item)) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *list_ids(const ws_id *ids, size_t count)
{
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++)
        append(&list, PyLong_FromLong(ids[i]));
    return list;
}

static PyObject *list_fusions(unsigned fusions)
{
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < WS_FUSION_COUNT; i++)
        if (fusions >> i & 1) append(&list, PyUnicode_FromString(ws_fusion_names[i]));
    return list;
}

static PyObject *describe_step(const ws_executable *compiled, const ws_schedule *schedule, int32_t number)
{
    const ws_nest *step = &schedule->nests.items[number];
    const char *engine = step->kind == WS_NEST_LIBRARY    ? compiled->backend->library
                         : step->kind == WS_NEST_DELEGATE ? "PyTorch"
                                                          : "generated code";
    return Py_BuildValue("ssNNNd", ws_nest_names[step->kind], engine, ws_integers(step->sizes, step->rank),
                         list_fusions(step->fusions), list_ids(step->nodes.items, step->nodes.count),
                         compiled->seconds ? compiled->seconds[number] : 0);
}

static PyObject *describe_kernel(const ws_executable *compiled, const ws_schedule *schedule, size_t number)
{
    const ws_kernel *kernel = &schedule->kernels.items[number];
    PyObject *steps = PyList_New(0);
    for (int32_t i = 0; steps && i < kernel->nest_count; i++)
        append(&steps, describe_step(compiled, schedule, kernel->first_nest + i));
    return Py_BuildValue("NLNd", steps, (long long)ws_ceil_div(kernel->units, kernel->tile),
                         PyBool_FromLong(kernel->parallel),
                         compiled->seconds ? compiled->seconds[schedule->nests.count + number] : 0);
}

static PyObject *describe_schedule(PyObject *Py_UNUSED(module), PyObject *args)
{
    const ws_executable *compiled = NULL;
    int threads = 0;
    if (!PyArg_ParseTuple(args, "O!i", &ws_executable_type, &compiled, &threads)) return NULL;
    if (!compiled->code) Py_RETURN_NONE;
    ws_code_description code = compiled->backend->describe(compiled->code, threads);
    const ws_schedule *schedule = code.schedule;
    PyObject *kernels = PyList_New(0);
    for (size_t i = 0; kernels && i < schedule->kernels.count; i++)
        append(&kernels, describe_kernel(compiled, schedule, i));
    return Py_BuildValue("NNNLs", kernels, ws_nodes_of(&schedule->graph),
                         list_ids(schedule->renamed, compiled->graph.nodes.count), (long long)code.work_bytes,
                         code.source);
}

static PyObject *nodes_of(PyObject *Py_UNUSED(module), PyObject *args)
{
    const ws_executable *compiled = NULL;
    return PyArg_ParseTuple(args, "O!", &ws_executable_type, &compiled) ? ws_nodes_of(&compiled->graph)
                                                                        : NULL;
}

/* Its sizes as text, or None if none of its numbers varies. */
static PyObject *describe_shape(const ws_executable *compiled, ws_id id)
{
    const ws_node *node = ws_at(&compiled->graph, id);
    bool varies = false;
    for (int i = 0; i < node->rank + node->attr_count; i++)
        varies |= ws_polynomial_at(&compiled->family.sizing, node->numbers_at + (size_t)i) != NULL;
    if (!varies) Py_RETURN_NONE;
    ws_text text = {0};
    for (int axis = 0; axis < node->rank; axis++) {
        const ws_polynomial *size =
            ws_polynomial_at(&compiled->family.sizing, node->numbers_at + (size_t)axis);
        ws_polynomial fixed = ws_constant_polynomial(ws_sizes(&compiled->graph, id)[axis]);
        ws_print(&text, "%s", axis ? ", " : "");
        ws_print_polynomial(&text, size ? size : &fixed);
    }
    PyObject *shape = text.failed ? PyErr_NoMemory() : PyUnicode_FromString(ws_text_string(&text));
    ws_text_free(&text);
    return shape;
}

static PyObject *describe_sizes(PyObject *Py_UNUSED(module), PyObject *args)
{
    const ws_executable *compiled = NULL;
    if (!PyArg_ParseTuple(args, "O!", &ws_executable_type, &compiled)) return NULL;
    if (!compiled->family.is_fitted) Py_RETURN_NONE;
    PyObject *shapes = PyList_New(0);
    for (ws_id id = 0; shapes && id < ws_count(&compiled->graph); id++)
        append(&shapes, describe_shape(compiled, id));
    int count = compiled->family.sizing.symbol_count;
    return Py_BuildValue("NNN", shapes, ws_integers(compiled->least, count),
                         ws_integers(compiled->greatest, count));
}

static ws_status build_and_run(const ws_graph *graph, const ws_bindings *bindings, ws_error *error)
{
    ws_target target;
    ws_program *program = NULL;
    ws_status status = ws_host_target(&target, error);
    target.threads = bindings->threads;
    if (status == WS_OK) status = ws_program_compile_for(graph, NULL, &target, &program, error);
    if (status == WS_OK && (status = ws_program_run(program, bindings)) != WS_OK)
        ws_fail(error, status, "the program did not run to its end");
    ws_program_free(program);
    return status;
}

static PyObject *run_alone(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *nodes = NULL;
    const char *addresses = NULL, *scalars = NULL;
    Py_ssize_t length = 0;
    int threads = 0;
    if (!PyArg_ParseTuple(args, "Oy#y#i", &nodes, &addresses, &length, &scalars, &length, &threads))
        return NULL;
    ws_graph graph = {0};
    ws_error error;
    int status = ws_parse_nodes(nodes, &graph);
    ws_bindings bindings = {
        .buffers = (void *const *)addresses, .scalars = (const double *)scalars, .threads = threads};
    if (!status && (status = build_and_run(&graph, &bindings, &error) != WS_OK))
        PyErr_Format(PyExc_RuntimeError, "%s", error.message);
    ws_graph_free(&graph);
    return status ? NULL : Py_NewRef(Py_None);
}

static PyObject *find_compiler(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    ws_compiler compiler;
    ws_error error;
    return ws_compiler_find(&compiler, &error) == WS_OK ? PyUnicode_DecodeFSDefault(compiler.program.text)
                                                        : PyErr_Format(PyExc_OSError, "%s", error.message);
}

static PyObject *visit_cache(PyObject *Py_UNUSED(module), PyObject *clears)
{
    ws_path folder;
    ws_cache_usage usage;
    ws_error error;
    if (ws_cache_folder(&folder, &error) != WS_OK || ws_cache_measure(&folder, &usage, &error) != WS_OK ||
        (clears == Py_True && ws_cache_clear(&folder, &error) != WS_OK))
        return PyErr_Format(PyExc_OSError, "%s", error.message);
    return Py_BuildValue("NKKK", PyUnicode_DecodeFSDefault(folder.text), (unsigned long long)usage.entries,
                         (unsigned long long)usage.bytes, (unsigned long long)usage.limit_bytes);
}

static PyObject *supports(PyObject *Py_UNUSED(module), PyObject *args)
{
    int device = 0;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "is", &device, &name)) return NULL;
    ws_op op = ws_op_named(name, strlen(name));
    return PyBool_FromLong(op != WS_OP_COUNT && ws_backend_of(device)->supports(op));
}

static PyObject *set_paused(PyObject *Py_UNUSED(module), PyObject *paused)
{
    bool was_paused = ws_paused;
    ws_paused = paused == Py_True;
    return PyBool_FromLong(was_paused);
}

PyMethodDef ws_inspect_functions[] = {
    {"describe_schedule", describe_schedule, METH_VARARGS, NULL},
    {"describe_sizes", describe_sizes, METH_VARARGS, NULL},
    {"nodes_of", nodes_of, METH_VARARGS, NULL},
    {"run_alone", run_alone, METH_VARARGS, NULL},
    {"find_compiler", find_compiler, METH_NOARGS, NULL},
    {"visit_cache", visit_cache, METH_O, NULL},
    {"supports", supports, METH_VARARGS, NULL},
    {"set_paused", set_paused, METH_O, NULL},
    {0},
};
