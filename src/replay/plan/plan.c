#include "replay/plan/plan.h"

#include "replay/plan/sizes.h"

ws_plan *ws_plan_new(void)
{
    ws_plan *plan = (ws_plan *)PyType_GenericAlloc(&ws_plan_type, 0);
    if (plan && !((plan->held = PyList_New(0)) && (plan->places = PyList_New(0)))) Py_CLEAR(plan);
    if (plan) plan->failed_guard = WS_NONE;
    return plan;
}

static int plan_traverse(ws_plan *plan, visitproc visit, void *arg)
{
    Py_VISIT(plan->held);
    if (!plan->sizes) return 0;
    Py_VISIT(plan->sizes->leaves);
    WS_EACH (part, plan->sizes->parts) {
        Py_VISIT(part->model);
        Py_VISIT(part->resized);
    }
    return 0;
}

static void plan_dealloc(ws_plan *plan)
{
    PyObject_GC_UnTrack(plan);
    ws_free_plan_sizes(plan->sizes);
    Py_XDECREF(plan->held);
    Py_XDECREF(plan->places);
    Py_XDECREF(plan->executable);
    Py_XDECREF(plan->delegated);
    Py_XDECREF(plan->body);
    Py_XDECREF(plan->notes);
    Py_XDECREF(plan->final_break);
    void *arrays[] = {plan->guards.items,      plan->tensors.items,    plan->overlaps.items,
                      plan->objects.all.items, plan->memory.all.items, plan->tensor_objects.all.items,
                      plan->slots.items,       plan->scalars.items,    plan->variables.items,
                      plan->checks.items,      plan->delegates.items,  plan->operands.items,
                      plan->kept.items,        plan->assumptions.items};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(arrays); i++)
        free(arrays[i]);
    for (int stage = 0; stage < WS_STAGE_COUNT; stage++)
        free(plan->effects[stage].items);
    PyMem_Free((void *)plan->registers);
    Py_TYPE(plan)->tp_free(plan);
}

PyTypeObject ws_plan_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Plan",
    .tp_basicsize = sizeof(ws_plan),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)plan_traverse,
    .tp_dealloc = (destructor)plan_dealloc,
};

static void keep(ws_plan *plan, Py_ssize_t number)
{
    if (number >= 0 && (size_t)number < plan->guards.count) plan->guards.items[number].kept = true;
}

static int add_effect(ws_plan *plan, ws_stage stage, PyObject *fields)
{
    ws_effect effect = {.first = (int)plan->operands.count};
    PyObject *operands = NULL;
    int locates = 0;
    if (!PyArg_ParseTuple(fields, "iOO!p", &effect.target, &effect.function, &PyTuple_Type, &operands,
                          &locates))
        return -1;
    if (effect.function == Py_None) effect.function = NULL;
    effect.count = (int)PyTuple_GET_SIZE(operands);
    effect.locates = locates;
    plan->runs_python |= stage == WS_FINISH && effect.function && PyFunction_Check(effect.function);
    for (int i = 0; i < effect.count; i++) {
        int operand = (int)PyLong_AsLong(PyTuple_GET_ITEM(operands, i));
        keep(plan, operand);
        if (!WS_PUSH(plan->operands, operand)) return ws_no_memory();
    }
    return WS_PUSH(plan->effects[stage], effect) && WS_PUSH(plan->kept, effect.target) ? 0 : ws_no_memory();
}

/* (register, offset, device, whether it is fresh, strides or None for the graph's own) */
static int add_slot(ws_plan *plan, PyObject *fields)
{
    ws_binding slot = {0};
    PyObject *strides = NULL;
    int is_fresh = 0;
    if (!PyArg_ParseTuple(fields, "iLipO", &slot.address.tensor, &slot.address.offset, &slot.layout.device,
                          &is_fresh, &strides))
        return -1;
    slot.is_fresh = is_fresh;
    if ((slot.is_rearranged = strides != Py_None) &&
        ws_parse_integers(strides, slot.layout.strides, WS_MAX_RANK) < 0)
        return -1;
    return WS_PUSH(plan->slots, slot) ? 0 : ws_no_memory();
}

void ws_describe_slots(ws_plan *plan)
{
    const ws_graph *graph = &plan->body->graph;
    for (ws_id id = 0; id < ws_count(graph); id++) {
        ws_op op = ws_op_of(graph, id);
        if (op != WS_INPUT && op != WS_OUTPUT) continue;
        ws_binding *slot = &plan->slots.items[ws_attrs(graph, id)[0]];
        slot->node = id;
        slot->layout.dtype = ws_dtype_of(graph, id);
        slot->layout.shape = ws_shape_of(graph, id);
        if (!slot->is_rearranged)
            memcpy(slot->layout.strides, ws_attrs(graph, id) + (op == WS_INPUT ? 1 : 2),
                   (size_t)slot->layout.shape.rank * sizeof(int64_t));
    }
}

/* Tensors that overlapped, as (register, offset from the first) each, and the bytes that they all lie in. */
static int add_cluster(ws_plan *plan, PyObject *fields)
{
    PyObject *members = NULL;
    Py_ssize_t bytes = 0;
    int is_written = 0, first = WS_NONE;
    if (!PyArg_ParseTuple(fields, "O!np", &PyList_Type, &members, &bytes, &is_written)) return -1;
    int span = ws_add_span(&plan->memory, (size_t)bytes, is_written);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(members); i++) {
        int member = 0;
        int64_t offset = 0;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(members, i), "iL", &member, &offset)) return -1;
        if (!i) first = member;
        if (span < 0 || !WS_PUSH(plan->overlaps, (ws_overlap){{first, offset}, i ? member : WS_NONE, span}))
            return ws_no_memory();
        ws_tensor_guard *tensor = &plan->tensors.items[plan->guards.items[member].number];
        tensor->is_used = true;
        tensor->is_written = is_written;
    }
    return 0;
}

static int keep_what_guards_read(ws_plan *plan)
{
    for (size_t i = 0; i < plan->variables.count; i++)
        keep(plan, plan->variables.items[i].source);
    for (size_t i = plan->guards.count; i--;) {
        ws_guard *guard = &plan->guards.items[i];
        if (guard->fetch >= WS_FETCH_AGAIN) keep(plan, guard->from);
        if (guard->fetch == WS_FETCH_ARITHMETIC) keep(plan, guard->place);
        if (guard->check == WS_IS_SAME || guard->check == WS_IS_SAME_NUMBER) keep(plan, guard->number);
        for (Py_ssize_t k = 0; guard->fetch == WS_FETCH_CACHED && k < PyTuple_GET_SIZE(guard->key) - 1; k++)
            keep(plan, PyLong_AsLong(PyTuple_GET_ITEM(guard->key, k)));
        guard->kept |= guard->check == WS_IS_TENSOR || guard->is_size || guard->fetch == WS_FETCH_ORDER;
        if (guard->kept && !WS_PUSH(plan->kept, (int)i)) return ws_no_memory();
    }
    return 0;
}

static int allocate_registers(ws_plan *plan, size_t count, PyObject *constants)
{
    plan->registers = ws_allocate(2 * count + plan->operands.count + plan->slots.count, sizeof(void *));
    if (!plan->registers) return -1;
    plan->arguments = plan->registers + count;
    plan->pointers = (char **)(plan->arguments + plan->operands.count);
    plan->buffers = (void **)(plan->pointers + count);
    PyObject *number = NULL, *constant = NULL;
    for (Py_ssize_t at = 0; PyDict_Next(constants, &at, &number, &constant);) {
        long target = PyLong_AsLong(number);
        plan->registers[target] = constant;
        if (ws_is_tensor(constant)) (void)ws_has_layout(constant, NULL, &plan->pointers[target]);
    }
    return 0;
}

static int add_each(ws_plan *plan, PyObject *list, int (*add)(ws_plan *, PyObject *))
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
        if (add(plan, PyList_GET_ITEM(list, i))) return -1;
    return 0;
}

int ws_plan_complete(ws_plan *plan, PyObject *script)
{
    PyObject *constants = NULL, *stages = NULL, *slots = NULL, *clusters = NULL;
    Py_ssize_t count = 0;
    int has_fixed_scalars = 0;
    if (PyList_Append(plan->held, script) ||
        !PyArg_ParseTuple(script, "nO!O!O!O!ip", &count, &PyDict_Type, &constants, &PyTuple_Type, &stages,
                          &PyList_Type, &slots, &PyList_Type, &clusters, &plan->result, &has_fixed_scalars))
        return -1;
    for (int stage = 0; stage < WS_STAGE_COUNT; stage++) {
        PyObject *effects = PyTuple_GET_ITEM(stages, stage);
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(effects); i++)
            if (add_effect(plan, (ws_stage)stage, PyList_GET_ITEM(effects, i))) return -1;
    }
    keep(plan, plan->result);
    plan->has_fixed_scalars = has_fixed_scalars;
    plan->runs_python |= plan->delegates.count > 0;
    if (add_each(plan, slots, add_slot) || add_each(plan, clusters, add_cluster) ||
        keep_what_guards_read(plan))
        return -1;
    ws_describe_slots(plan);
    if (allocate_registers(plan, (size_t)count, constants)) return -1;
    return plan->sizes ? ws_describe_plan(plan, constants) : 0;
}
