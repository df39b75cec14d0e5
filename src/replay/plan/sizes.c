#include "replay/plan/sizes.h"

#include "capture/tape/resizing.h"

#define BONES(example, value) ws_add_bones(example, &(value), sizeof(value))

/* Describing */

static ws_tensor_guard *tensor_of(const ws_plan *plan, const ws_guard *guard)
{
    ws_tensor_guard *tensor = guard->check == WS_IS_TENSOR ? &plan->tensors.items[guard->number] : NULL;
    return tensor && (tensor->is_used || tensor->is_argument) ? tensor : NULL;
}

/* An axis of one element may have any stride. */
static int64_t stride_of(const ws_tensor_desc *layout, int axis)
{
    return layout->shape.sizes[axis] == 1 ? 0 : layout->strides[axis];
}

static void describe_tensor(ws_example *example, const ws_tensor_guard *tensor)
{
    const ws_tensor_desc *layout = &tensor->layout;
    int facts[] = {(int)layout->dtype,   layout->shape.rank,    layout->device,
                   (int)tensor->version, tensor->requires_grad, tensor->is_leaf,
                   tensor->is_used,      tensor->is_written,    tensor->is_argument};
    BONES(example, facts);
    for (int axis = 0; axis < layout->shape.rank; axis++) {
        ws_add_size(example, layout->shape.sizes[axis], WS_GIVEN);
        ws_add_number(example, stride_of(layout, axis), WS_GIVEN);
    }
    ws_add_number(example, ws_shape_elements(&layout->shape), WS_GIVEN);
}

static int describe_guard(ws_plan *plan, int number)
{
    ws_plan_sizes *sizes = plan->sizes;
    ws_example *example = &sizes->example;
    const ws_guard *guard = &plan->guards.items[number];
    Py_ssize_t facts[] = {guard->fetch,  guard->check,  guard->from,  guard->span,
                          guard->length, guard->number, guard->place, guard->is_size};
    BONES(example, facts);
    const ws_tensor_guard *tensor = tensor_of(plan, guard);
    PyObject *size = guard->is_size ? guard->expected : guard->fetch == WS_FETCH_SIZE ? guard->key : NULL;
    if ((tensor || size) && !WS_PUSH(sizes->givens, (ws_given){number, example->numbers.count}))
        return ws_no_memory();
    if (tensor) describe_tensor(example, tensor);
    if (size) ws_add_number(example, PyLong_AsLongLong(size), guard->is_size ? WS_GIVEN | WS_SIZE : 0);
    PyObject *leaves[] = {guard->key, guard->expected};
    for (int i = 0; !size && i < 2; i++)
        if (PyList_Append(sizes->leaves, leaves[i] ? leaves[i] : Py_None)) return -1;
    return 0;
}

static int describe_part(ws_plan_sizes *sizes, PyObject **address)
{
    ws_plan_part part = {address, *address, NULL, sizes->example.numbers.count, 0};
    if (ws_describe_object(part.model, &sizes->example, sizes->leaves)) return -1;
    if ((part.end = sizes->example.numbers.count) == part.at) return 0;
    if (!WS_PUSH(sizes->parts, part)) return ws_no_memory();
    Py_INCREF(part.model);
    return 0;
}

/* The graph, and where it lies in memory. resize_graph reads the numbers back. */
static void describe_graph(const ws_plan *plan, ws_example *example)
{
    ws_add_graph(example, &plan->body->graph, 0);
    WS_EACH (slot, plan->slots) {
        int facts[] = {slot->address.tensor, slot->layout.device, slot->is_fresh, slot->is_rearranged};
        BONES(example, facts);
        ws_add_number(example, slot->address.offset, 0);
        for (int axis = 0; slot->is_rearranged && axis < slot->layout.shape.rank; axis++)
            ws_add_number(example, slot->layout.strides[axis], 0);
    }
    WS_EACH (overlap, plan->overlaps) {
        int facts[] = {overlap->address.tensor, overlap->leader, overlap->span};
        BONES(example, facts);
        ws_add_number(example, overlap->address.offset, 0);
    }
    WS_EACH (span, plan->memory.all)
        ws_add_number(example, (int64_t)span->bytes, 0);
}

static void describe_values(const ws_plan *plan, ws_example *example)
{
    size_t first = example->skeleton.count;
    ws_add_bones(example, plan->scalars.items, plan->scalars.count * sizeof(double));
    WS_EACH (variable, plan->variables) {
        if (!example->failed && !plan->has_fixed_scalars)
            memset(example->skeleton.items + first + (size_t)variable->slot * sizeof(double), 0,
                   sizeof(double));
        BONES(example, *variable);
    }
    WS_EACH (assumption, plan->assumptions) {
        int64_t facts[] = {assumption->node, ws_elements(&plan->body->graph, assumption->node)};
        BONES(example, facts);
        BONES(example, assumption->elements);
    }
}

static int describe_effects(ws_plan *plan, PyObject *constants)
{
    ws_plan_sizes *sizes = plan->sizes;
    BONES(&sizes->example, plan->result);
    ws_add_bones(&sizes->example, plan->operands.items, plan->operands.count * sizeof(int));
    for (int stage = 0; stage < WS_STAGE_COUNT; stage++)
        WS_EACH (effect, plan->effects[stage]) {
            int facts[] = {stage, effect->target, effect->count, effect->locates};
            BONES(&sizes->example, facts);
            if (describe_part(sizes, &effect->function)) return -1;
        }
    PyObject *number = NULL;
    for (Py_ssize_t at = 0; PyDict_Next(constants, &at, &number, NULL);)
        if (describe_part(sizes, &plan->registers[PyLong_AsLong(number)])) return -1;
    WS_EACH (delegate, plan->delegates)
        if (describe_part(sizes, &delegate->object)) return -1;
    return 0;
}

int ws_describe_plan(ws_plan *plan, PyObject *constants)
{
    ws_plan_sizes *sizes = plan->sizes;
    ws_example *example = &sizes->example;
    if (!(sizes->leaves = PyList_New(0))) return -1;
    for (int i = 0; i < (int)plan->guards.count; i++)
        if (describe_guard(plan, i)) return -1;
    ws_add_example(example, &sizes->calls);
    ws_example_free(&sizes->calls);
    ws_add_number(example, 0, WS_OPENS);
    sizes->graph_at = example->numbers.count;
    describe_graph(plan, example);
    describe_values(plan, example);
    /* Only a region raises its checks' errors. */
    if (describe_effects(plan, constants) ||
        (plan->is_region && describe_part(sizes, &plan->body->fallibles)))
        return -1;
    return example->failed ? ws_no_memory() : 0;
}

/* Generalising */

static bool varies_within(const ws_plan_sizes *sizes, size_t at, size_t end)
{
    while (at < end && !(sizes->family.model.roles.items[at] & WS_VARIES))
        at++;
    return at < end;
}

static bool is_varying(const ws_plan *plan, const ws_given *given)
{
    const ws_tensor_guard *tensor = tensor_of(plan, &plan->guards.items[given->guard]);
    return varies_within(plan->sizes, given->at,
                         given->at + (tensor ? 2 * (size_t)tensor->layout.shape.rank : 1));
}

/* Python may read a size before the guards have met all that it follows from. */
static bool are_sizes_known_in_time(ws_plan *plan)
{
    ws_plan_sizes *sizes = plan->sizes;
    WS_EACH (given, sizes->givens) {
        const ws_polynomial *polynomial = plan->guards.items[given->guard].fetch == WS_FETCH_SIZE
                                              ? ws_polynomial_at(&sizes->family.sizing, given->at)
                                              : NULL;
        if (polynomial && ws_symbols_in(polynomial) &
                              ~ws_solve_before(&sizes->family, sizes->example.numbers.items, given->at))
            return false;
    }
    return true;
}

/* Keeps only what varies, and tells its guards. */
static void loosen(ws_plan *plan)
{
    ws_plan_sizes *sizes = plan->sizes;
    size_t kept = 0;
    WS_EACH (given, sizes->givens) {
        ws_guard *guard = &plan->guards.items[given->guard];
        if (!is_varying(plan, given)) continue;
        if (guard->fetch == WS_FETCH_SIZE) {
            guard->place = (Py_ssize_t)given->at;
            continue;
        }
        if (guard->is_size)
            guard->check = WS_IS_PRESENT;
        else
            tensor_of(plan, guard)->varies = true;
        sizes->givens.items[kept++] = *given;
    }
    sizes->givens.count = kept;
    kept = 0;
    WS_EACH (part, sizes->parts)
        if (varies_within(sizes, part->at, part->end))
            sizes->parts.items[kept++] = *part;
        else
            Py_DECREF(part->model);
    sizes->parts.count = kept;
    memcpy(sizes->present, sizes->family.sizing.example, sizeof sizes->present);
}

static int is_alike(const ws_plan *a, const ws_plan *b)
{
    return a->sizes && !a->sizes->must_not_vary && !a->busy &&
                   ws_same_skeleton(&a->sizes->example, &b->sizes->example)
               ? ws_same_leaves(a->sizes->leaves, b->sizes->leaves)
               : 0;
}

int ws_generalise(PyObject *plans, ws_plan *plan)
{
    if (!plan->sizes || plan->sizes->must_not_vary) return 0;
    ws_family *family = &plan->sizes->family;
    uint64_t examples = 0;
    for (Py_ssize_t i = PyList_GET_SIZE(plans); i--;) {
        ws_plan *other = (ws_plan *)PyList_GET_ITEM(plans, i);
        int alike = is_alike(other, plan);
        if (alike < 0 ||
            (alike && ws_is_sized(other) && ws_confirm(&other->sizes->family, &plan->sizes->example))) {
            ws_family_free(family);
            return alike;
        }
        if (alike && !ws_is_sized(other) && ws_add_to_family(family, &other->sizes->example))
            examples |= 1ULL << i;
    }
    if (!ws_add_to_family(family, &plan->sizes->example) || !ws_fit_domain(family) ||
        !are_sizes_known_in_time(plan)) {
        ws_family_free(family);
        return 0;
    }
    loosen(plan);
    for (Py_ssize_t i = PyList_GET_SIZE(plans); i--;) {
        const ws_plan *other = (ws_plan *)PyList_GET_ITEM(plans, i);
        if (examples >> i & 1 && ws_confirm(family, &other->sizes->example) && PySequence_DelItem(plans, i))
            return -1;
    }
    return 0;
}

/* Replaying */

/* Puts the numbers that the guards before `end` have found in the plan's own example. */
static bool read_givens(ws_plan *plan, int end)
{
    ws_plan_sizes *sizes = plan->sizes;
    for (size_t i = 0; i < sizes->givens.count && sizes->givens.items[i].guard < end; i++) {
        const ws_given *given = &sizes->givens.items[i];
        const ws_tensor_guard *tensor = tensor_of(plan, &plan->guards.items[given->guard]);
        int64_t *numbers = sizes->example.numbers.items + given->at;
        int overflows = 0;
        if (!tensor) *numbers = PyLong_AsLongLongAndOverflow(plan->registers[given->guard], &overflows);
        if (overflows) return false;
        for (int axis = 0; tensor && axis < tensor->layout.shape.rank; axis++) {
            *numbers++ = tensor->layout.shape.sizes[axis];
            *numbers++ = stride_of(&tensor->layout, axis);
        }
        if (tensor) *numbers = ws_shape_elements(&tensor->layout.shape);
    }
    return true;
}

PyObject *ws_predict_size(ws_plan *plan, const ws_guard *guard)
{
    ws_family *family = &plan->sizes->family;
    size_t at = (size_t)guard->place;
    int64_t size = 0;
    if (!read_givens(plan, (int)(guard - plan->guards.items))) return NULL;
    (void)ws_solve_before(family, plan->sizes->example.numbers.items, at);
    return ws_evaluate(ws_polynomial_at(&family->sizing, at), family->symbols, &size)
               ? PyLong_FromLongLong(size)
               : NULL;
}

static void resize_graph(ws_plan *plan, ws_cursor *cursor)
{
    ws_take_graph(cursor, &plan->body->graph);
    WS_EACH (slot, plan->slots) {
        ws_take_number(cursor, &slot->address.offset);
        for (int axis = 0; slot->is_rearranged && axis < slot->layout.shape.rank; axis++)
            ws_take_number(cursor, &slot->layout.strides[axis]);
    }
    WS_EACH (overlap, plan->overlaps)
        ws_take_number(cursor, &overlap->address.offset);
    for (size_t i = 0; i < plan->memory.all.count; i++) {
        int64_t bytes = (int64_t)plan->memory.all.items[i].bytes;
        ws_take_number(cursor, &bytes);
        ws_resize_span(&plan->memory, (int)i, (size_t)bytes);
    }
    if (plan->is_region) ws_describe_slots(plan);
}

int ws_resize_plan(ws_plan *plan, bool checks_domain)
{
    ws_plan_sizes *sizes = plan->sizes;
    ws_family *family = &sizes->family;
    if (!read_givens(plan, INT_MAX) || !ws_predict(family, sizes->example.numbers.items) ||
        (checks_domain && !ws_is_in_domain(family)))
        return 0;
    size_t bytes = (size_t)family->sizing.symbol_count * sizeof *family->symbols;
    if (!memcmp(sizes->present, family->symbols, bytes)) return 1;
    sizes->present[0] = INT64_MIN; /* until it has succeeded */
    resize_graph(plan, &(ws_cursor){&family->model, sizes->graph_at});
    WS_EACH (part, sizes->parts) {
        PyObject *resized = ws_resize_object(part->model, &(ws_cursor){&family->model, part->at});
        if (!resized) return -1;
        if (part->address == &plan->body->fallibles) /* the one address that owns its object */
            Py_SETREF(plan->body->fallibles, Py_NewRef(resized));
        *part->address = resized;
        Py_XSETREF(part->resized, resized);
    }
    memcpy(sizes->present, family->symbols, bytes);
    return 1;
}

void ws_free_plan_sizes(ws_plan_sizes *sizes)
{
    if (!sizes) return;
    WS_EACH (part, sizes->parts) {
        Py_DECREF(part->model);
        Py_XDECREF(part->resized);
    }
    ws_example_free(&sizes->calls);
    ws_example_free(&sizes->example);
    ws_family_free(&sizes->family);
    Py_XDECREF(sizes->leaves);
    free(sizes->givens.items);
    free(sizes->parts.items);
    PyMem_Free(sizes);
}
