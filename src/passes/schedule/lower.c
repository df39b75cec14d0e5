/* Gives every stored value a place in a buffer, and makes the nests that fill those places, in the graph's
 * order. Views cost nothing: they are other strides over the same buffer. A value that an OUTPUT stores is
 * built in the output's own memory wherever nothing can tell. */
#include <stdlib.h>
#include <string.h>

#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"
#include "passes/schedule/recurrent.h"
#include "passes/schedule/routine.h"
#include "passes/schedule/sliding.h"

/* Where a value lies. Without a buffer it is a view of `generator`, a CONST or an IOTA. */
typedef struct {
    int32_t buffer;
    ws_id generator;
    ws_layout layout;
} location;

typedef struct {
    location where;
    int32_t dense_copy; /* a buffer that holds it in row-major order, or WS_NONE */
    ws_id home;         /* the OUTPUT whose memory it should be built in, or WS_NONE */
    ws_layout at_home;
    ws_id loop; /* the last loop that computed it, and its line there */
    int32_t line;
} placement;

typedef struct {
    ws_schedule *schedule;
    const ws_graph *graph;
    const ws_target *target;
    const ws_value *values;
    placement *places;
    ws_id last_fallible;
    bool failed;
} lowering;

static int32_t add_buffer(lowering *lower, ws_storage buffer)
{
    if (!WS_PUSH(lower->schedule->buffers, buffer)) lower->failed = true;
    return (int32_t)lower->schedule->buffers.count - 1;
}

static location in_arena(lowering *lower, ws_id id, const ws_layout *like)
{
    ws_shape shape = ws_shape_of(lower->graph, id);
    ws_storage buffer = {
        .space = WS_IN_ARENA, .dtype = ws_dtype_of(lower->graph, id), .elements = ws_shape_elements(&shape)};
    return (location){add_buffer(lower, buffer), WS_NONE, ws_dense_layout(&shape, like)};
}

static location in_slot(lowering *lower, ws_id id, bool overlaps)
{
    ws_shape shape = ws_shape_of(lower->graph, id);
    ws_layout layout = ws_slot_layout(lower->graph, id);
    ws_storage buffer = {.space = WS_IN_SLOT,
                         .dtype = ws_dtype_of(lower->graph, id),
                         .elements = ws_layout_reach(&shape, &layout),
                         .at = ws_attrs(lower->graph, id)[0],
                         .node = id,
                         .overwritten = overlaps,
                         .overlaps = overlaps};
    return (location){add_buffer(lower, buffer), WS_NONE, layout};
}

/* Nests. */

static ws_nest start_nest(lowering *lower, ws_nest_kind kind, ws_id id, ws_id shaped)
{
    ws_nest nest = {.kind = kind, .node = id, .rank = ws_at(lower->graph, shaped)->rank, .cut = WS_NONE};
    for (int axis = 0; axis < nest.rank; axis++)
        nest.sizes[axis] = ws_sizes(lower->graph, shaped)[axis];
    if (!lower->values[id].original) nest.fusions = 1U << WS_FUSE_REBUILD;
    if (!WS_PUSH(nest.nodes, id)) lower->failed = true;
    return nest;
}

static void finish_nest(lowering *lower, ws_nest *nest)
{
    if (nest->kind == WS_NEST_LOOP || nest->kind == WS_NEST_CHECK) ws_loop_tidy(nest);
    if (!WS_PUSH(lower->schedule->nests, *nest)) {
        ws_nest_free(nest);
        lower->failed = true;
    }
}

/* Lines the axes of a value of rank `own` up with the last of `rank`, as broadcasting does. */
static ws_access access_to(const location *where, int own, int rank, bool writes)
{
    ws_access access = {.buffer = where->buffer, .writes = writes, .offset = where->layout.offset};
    memcpy(access.strides + rank - own, where->layout.strides, (size_t)own * sizeof(int64_t));
    return access;
}

static void add_access(lowering *lower, ws_nest *nest, ws_access access)
{
    if (!WS_PUSH(nest->accesses, access)) lower->failed = true;
}

static int32_t add_line(lowering *lower, ws_nest *loop, ws_instruction line, const ws_access *access)
{
    int32_t number = ws_loop_add(loop, line, access);
    if (number == WS_NONE) lower->failed = true;
    return number;
}

static int32_t add_load(lowering *lower, ws_nest *loop, ws_id id, const location *where)
{
    ws_instruction line = {WS_INPUT, ws_dtype_of(lower->graph, id), {WS_NONE, WS_NONE, WS_NONE}, WS_NONE, 0};
    if (where->buffer == WS_NONE) line.op = ws_op_of(lower->graph, where->generator);
    if (line.op == WS_CONST) line.bits = ws_attrs(lower->graph, where->generator)[0];
    ws_access access = access_to(where, ws_at(lower->graph, id)->rank, loop->rank, false);
    return add_line(lower, loop, line, line.op == WS_CONST ? NULL : &access);
}

static void add_store(lowering *lower, ws_nest *loop, ws_op op, ws_dtype dtype, int32_t value,
                      const location *to)
{
    ws_access access = access_to(to, loop->rank, loop->rank, true);
    add_line(lower, loop, (ws_instruction){op, dtype, {value, WS_NONE, WS_NONE}, WS_NONE, 0}, &access);
}

/* Copies `value` on behalf of node `id`. */
static void copy(lowering *lower, ws_id id, ws_id value, const location *from, const location *to)
{
    if (!ws_elements(lower->graph, value)) return;
    ws_nest loop = start_nest(lower, WS_NEST_LOOP, id, value);
    add_store(lower, &loop, WS_OUTPUT, ws_dtype_of(lower->graph, value), add_load(lower, &loop, value, from),
              to);
    finish_nest(lower, &loop);
}

static location dense_copy(lowering *lower, ws_id id, ws_id value)
{
    placement *place = &lower->places[value];
    ws_shape shape = ws_shape_of(lower->graph, value);
    if (place->dense_copy == WS_NONE) {
        location to = in_arena(lower, value, NULL);
        copy(lower, id, value, &place->where, &to);
        place->dense_copy = to.buffer;
    }
    return (location){place->dense_copy, WS_NONE, ws_dense_layout(&shape, NULL)};
}

/* An operand for a nest that is not a loop: in memory, at strides that are not negative. */
static ws_access stored_operand(lowering *lower, ws_id id, int number)
{
    ws_id value = ws_operand(lower->graph, id, number);
    location where = lower->places[value].where;
    int rank = ws_at(lower->graph, value)->rank;
    bool usable = where.buffer != WS_NONE;
    for (int axis = 0; axis < rank; axis++)
        usable &= where.layout.strides[axis] >= 0;
    if (!usable) where = dense_copy(lower, id, value);
    return access_to(&where, rank, rank, false);
}

/* A value's HOME is the memory of the OUTPUT that stores it. Building it there saves a copy. */

static ws_id overwritten_input(const lowering *lower, ws_id output)
{
    return (ws_id)ws_attrs(lower->graph, output)[1];
}

static bool builds_on_first_operand(ws_op op)
{
    return op == WS_PLACE || ws_is_scatter(op);
}

/* Whether the node is the last to read its first operand's memory, and reads it in no other way. */
static bool outlives_base(const lowering *lower, ws_id id)
{
    const ws_graph *graph = lower->graph;
    ws_id base = ws_operand(graph, id, 0), owner = lower->values[base].owner;
    for (int i = 1; i < ws_operand_count(graph, id); i++)
        if (lower->values[ws_operand(graph, id, i)].owner == owner) return false;
    return ws_enabled(lower->target, WS_FUSE_IN_PLACE) && lower->values[owner].last_read == id &&
           ws_elements(graph, base) == ws_elements(graph, owner);
}

static void find_homes(lowering *lower)
{
    const ws_graph *graph = lower->graph;
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--) {
        ws_op op = ws_op_of(graph, id);
        placement wanted = lower->places[id];
        if (op == WS_OUTPUT) {
            ws_shape shape = ws_shape_of(graph, id);
            wanted.home = id;
            wanted.at_home = ws_slot_layout(graph, id);
            if (overwritten_input(lower, id) == WS_OVERLAPS || !ws_layout_distinct(&shape, &wanted.at_home))
                continue;
        } else if (op == WS_VIEW) {
            if (wanted.home == WS_NONE || !ws_layout_behind(graph, id, &wanted.at_home, &wanted.at_home))
                continue;
        } else if (!builds_on_first_operand(op) || wanted.home == WS_NONE || !outlives_base(lower, id)) {
            continue;
        }
        placement *source = &lower->places[ws_operand(graph, id, 0)];
        if (source->home != WS_NONE && overwritten_input(lower, source->home) != WS_FRESH) continue;
        source->home = wanted.home;
        source->at_home = wanted.at_home;
    }
}

/* Whether node `id` may write `home` now. A pointwise `loop` may also read it, at the points it writes. */
static bool home_is_free(const lowering *lower, ws_id id, const location *home, const ws_nest *loop)
{
    ws_id input = overwritten_input(lower, lower->places[id].home);
    if (input == WS_FRESH) return true;
    ws_id last_read = lower->values[input].last_read;
    if (lower->last_fallible >= id || last_read > id) return false;
    if (last_read < id) return ws_op_of(lower->graph, id) != WS_RESULT;
    if (!loop || loop->reduced) return false;
    ws_access store = access_to(home, loop->rank, loop->rank, true);
    WS_EACH (access, loop->accesses)
        if (access->buffer == home->buffer && !ws_access_same(access, &store)) return false;
    return true;
}

/* Chooses where node `id` is built. Only a loop is as fast in any layout as in the one chosen for it. */
static location settle(lowering *lower, ws_id id, const ws_nest *loop)
{
    placement *place = &lower->places[id];
    const ws_layout *chosen = &lower->values[id].layout;
    if (place->home != WS_NONE) {
        location home = {lower->places[place->home].where.buffer, WS_NONE, place->at_home};
        bool suits = loop || ws_layout_equal(chosen, &home.layout);
        if (suits && home_is_free(lower, id, &home, loop)) return place->where = home;
    }
    return place->where = in_arena(lower, id, chosen);
}

/* Operators. */

static int32_t compute(lowering *lower, ws_nest *loop, ws_id id);

static int32_t value_in(lowering *lower, ws_nest *loop,
                        ws_id id) /* NOLINT(misc-no-recursion): loops are small */
{
    placement *place = &lower->places[id];
    if (!lower->values[id].inlined) return add_load(lower, loop, id, &place->where);
    if (place->loop != loop->node) {
        place->line = compute(lower, loop, id);
        place->loop = loop->node;
        loop->fusions |= 1U << WS_FUSE_LOOPS | (unsigned)lower->values[id].recomputed << WS_FUSE_RECOMPUTE;
        if (!WS_PUSH(loop->nodes, id)) lower->failed = true;
    }
    return place->line;
}

static int32_t compute(lowering *lower, ws_nest *loop, ws_id id) /* NOLINT(misc-no-recursion) */
{
    const ws_graph *graph = lower->graph;
    ws_instruction line = {
        ws_op_of(graph, id), ws_dtype_of(graph, id), {WS_NONE, WS_NONE, WS_NONE}, WS_NONE, 0};
    for (int i = 0; i < ws_operand_count(graph, id); i++)
        line.operands[i] = value_in(lower, loop, ws_operand(graph, id, i));
    return add_line(lower, loop, line, NULL);
}

static void lower_loop(lowering *lower, ws_id id)
{
    ws_op op = ws_op_of(lower->graph, id);
    bool reduces = ws_is_reduction(op);
    ws_id source = reduces ? ws_operand(lower->graph, id, 0) : id;
    ws_nest loop = start_nest(lower, WS_NEST_LOOP, id, source);
    if (reduces) loop.reduced = (unsigned)ws_attrs(lower->graph, id)[0];
    int32_t value = reduces ? value_in(lower, &loop, source) : compute(lower, &loop, id);
    location to = settle(lower, id, &loop);
    add_store(lower, &loop, reduces ? op : WS_OUTPUT, ws_dtype_of(lower->graph, id), value, &to);
    finish_nest(lower, &loop);
}

static bool look_through(const ws_graph *graph, ws_id id, const location *base, location *result)
{
    ws_shape whole = ws_shape_of(graph, ws_operand(graph, id, 0));
    ws_shape shape = ws_shape_of(graph, ws_op_of(graph, id) == WS_PLACE ? ws_operand(graph, id, 1) : id);
    ws_layout window = ws_window_of(graph, id);
    *result = *base;
    return ws_layout_through(&whole, &base->layout, &shape, &window, &result->layout);
}

static void lower_view(lowering *lower, ws_id id)
{
    ws_id source = ws_operand(lower->graph, id, 0);
    location *where = &lower->places[id].where;
    if (!look_through(lower->graph, id, &lower->places[source].where, where)) {
        location dense = dense_copy(lower, id, source);
        look_through(lower->graph, id, &dense, where);
    }
    if (lower->values[id].owner == id) *where = dense_copy(lower, id, id);
}

static bool may_take_over_base(const lowering *lower, ws_id id)
{
    ws_id base = ws_operand(lower->graph, id, 0), owner = lower->values[base].owner;
    ws_shape shape = ws_shape_of(lower->graph, base);
    const location *where = &lower->places[base].where;
    if (!outlives_base(lower, id) || where->buffer == WS_NONE || !ws_layout_distinct(&shape, &where->layout))
        return false;
    const ws_storage *buffer = &lower->schedule->buffers.items[where->buffer];
    bool of_input = ws_op_of(lower->graph, owner) == WS_INPUT;
    if (buffer->space == WS_IN_ARENA) return !of_input; /* an output may be waiting for an input's copy */
    ws_id home = lower->places[id].home;
    return home != WS_NONE && lower->places[home].where.buffer == where->buffer &&
           (!of_input || lower->last_fallible < id);
}

/* Leaves the node's location holding its first operand. Returns the fusions that took. */
static unsigned start_from_base(lowering *lower, ws_id id)
{
    ws_id base = ws_operand(lower->graph, id, 0);
    const location *from = &lower->places[base].where;
    location *where = &lower->places[id].where, part;
    bool places = ws_op_of(lower->graph, id) == WS_PLACE;
    if (may_take_over_base(lower, id) && (!places || look_through(lower->graph, id, from, &part))) {
        *where = *from;
        return 1U << WS_FUSE_IN_PLACE;
    }
    settle(lower, id, NULL);
    if (places && !look_through(lower->graph, id, where, &part)) *where = in_arena(lower, id, NULL);
    copy(lower, id, base, from, where);
    return 0;
}

static void lower_place(lowering *lower, ws_id id)
{
    unsigned fusions = start_from_base(lower, id);
    ws_id part = ws_operand(lower->graph, id, 1);
    location to;
    look_through(lower->graph, id, &lower->places[id].where, &to);
    copy(lower, id, part, &lower->places[part].where, &to);
    if (!lower->failed) lower->schedule->nests.items[lower->schedule->nests.count - 1].fusions |= fusions;
}

static void lower_concat(lowering *lower, ws_id id)
{
    location whole = settle(lower, id, NULL);
    int64_t axis = ws_attrs(lower->graph, id)[0];
    for (int i = 0; i < ws_operand_count(lower->graph, id); i++) {
        ws_id part = ws_operand(lower->graph, id, i);
        location to = whole;
        if (ws_sizes(lower->graph, part)[axis] == 1) to.layout.strides[axis] = 0;
        copy(lower, id, part, &lower->places[part].where, &to);
        whole.layout.offset = ws_plus(
            whole.layout.offset, ws_times(ws_sizes(lower->graph, part)[axis], whole.layout.strides[axis]));
    }
}

static void move_axis(ws_access *access, int from, int to)
{
    access->strides[to] = access->strides[from];
    access->strides[from] = 0;
}

static void add_result(lowering *lower, ws_nest *nest, ws_id id)
{
    location to = settle(lower, id, NULL);
    int rank = ws_at(lower->graph, id)->rank;
    add_access(lower, nest, access_to(&to, rank, rank, true));
}

static void lower_gemm(lowering *lower, ws_id id)
{
    ws_nest nest = start_nest(lower, WS_NEST_GEMM, id, id);
    int k = nest.rank++, n = k - 1, m = k - 2;
    nest.sizes[k] = ws_sizes(lower->graph, ws_operand(lower->graph, id, 0))[n];
    nest.reduced = 1U << k;
    nest.in_order = lower->values[id].repeated;
    if (nest.in_order) nest.whole = nest.reduced;
    ws_access a = stored_operand(lower, id, 0), b = stored_operand(lower, id, 1);
    move_axis(&a, n, k);
    move_axis(&b, m, k);
    add_access(lower, &nest, a);
    add_access(lower, &nest, b);
    add_result(lower, &nest, id);
    finish_nest(lower, &nest);
}

static void lower_sliding(lowering *lower, ws_id id)
{
    ws_nest nest = start_nest(lower, WS_NEST_SLIDING, id, id);
    add_access(lower, &nest, stored_operand(lower, id, 0));
    add_access(lower, &nest, stored_operand(lower, id, 1));
    add_result(lower, &nest, id);
    if (!lower->failed) ws_shape_sliding_nest(lower->graph, lower->target, &nest);
    finish_nest(lower, &nest);
}

/* A nest whose operands and result are dense and row-major. */
static ws_nest start_dense_nest(lowering *lower, ws_nest_kind kind, ws_id id)
{
    ws_nest nest = start_nest(lower, kind, id, id);
    for (int i = 0; i < ws_operand_count(lower->graph, id); i++) {
        ws_id value = ws_operand(lower->graph, id, i);
        ws_shape shape = ws_shape_of(lower->graph, value);
        location where = lower->places[value].where;
        ws_layout dense = ws_dense_layout(&shape, NULL);
        dense.offset = where.layout.offset;
        if (where.buffer == WS_NONE || !ws_layout_equal(&dense, &where.layout))
            where = dense_copy(lower, id, value);
        add_access(lower, &nest, access_to(&where, shape.rank, shape.rank, false));
    }
    add_result(lower, &nest, id);
    return nest;
}

static void lower_routine(lowering *lower, ws_id id)
{
    ws_nest nest = start_dense_nest(lower, WS_NEST_ROUTINE, id);
    if (!lower->failed) ws_shape_routine_nest(lower->graph, &nest);
    finish_nest(lower, &nest);
}

static void lower_recurrent(lowering *lower, ws_id id)
{
    ws_nest nest = start_dense_nest(lower, WS_NEST_RECURRENT, id);
    ws_storage packed = {.space = WS_IN_ARENA,
                         .dtype = ws_dtype_of(lower->graph, id),
                         .elements = ws_packed_weight_elements(lower->graph, id)};
    add_access(lower, &nest, (ws_access){.buffer = add_buffer(lower, packed), .writes = true});
    if (!lower->failed) ws_shape_recurrent_nest(lower->graph, &nest);
    finish_nest(lower, &nest);
}

static void lower_gather(lowering *lower, ws_id id)
{
    ws_nest nest = start_nest(lower, WS_NEST_GATHER, id, id);
    int axis = (int)ws_attrs(lower->graph, id)[0], indexed = nest.rank++;
    nest.sizes[indexed] = ws_sizes(lower->graph, ws_operand(lower->graph, id, 0))[axis];
    nest.whole = 1U << indexed;
    ws_access source = stored_operand(lower, id, 0);
    move_axis(&source, axis, indexed);
    add_access(lower, &nest, source);
    add_access(lower, &nest, stored_operand(lower, id, 1));
    add_result(lower, &nest, id);
    finish_nest(lower, &nest);
}

static void lower_scatter(lowering *lower, ws_id id)
{
    ws_nest nest = start_nest(lower, WS_NEST_SCATTER, id, ws_operand(lower->graph, id, 2));
    int axis = (int)ws_attrs(lower->graph, id)[0], indexed = nest.rank++;
    nest.sizes[indexed] = ws_sizes(lower->graph, id)[axis];
    nest.whole = 1U << axis;
    add_access(lower, &nest, stored_operand(lower, id, 1));
    add_access(lower, &nest, stored_operand(lower, id, 2));
    nest.fusions |= start_from_base(lower, id);
    ws_access result = access_to(&lower->places[id].where, indexed, indexed, true);
    move_axis(&result, axis, indexed);
    add_access(lower, &nest, result);
    finish_nest(lower, &nest);
}

/* ARGMAX, CUMSUM and CHECK walk their one operand. */
static void lower_scan(lowering *lower, ws_nest_kind kind, ws_id id)
{
    ws_nest nest = start_nest(lower, kind, id, ws_operand(lower->graph, id, 0));
    nest.whole = kind == WS_NEST_CHECK ? ~0U : 1U << ws_attrs(lower->graph, id)[0];
    if (kind == WS_NEST_ARGMAX) nest.reduced = nest.whole;
    add_access(lower, &nest, stored_operand(lower, id, 0));
    if (kind != WS_NEST_CHECK) add_result(lower, &nest, id);
    finish_nest(lower, &nest);
}

static void lower_delegate(lowering *lower, ws_id id)
{
    ws_nest nest = start_nest(lower, WS_NEST_DELEGATE, id, id);
    nest.rank = 0;
    for (int i = 0; i < ws_operand_count(lower->graph, id); i++)
        add_access(lower, &nest, stored_operand(lower, id, i));
    for (ws_id result = id + 1; result <= id + ws_attrs(lower->graph, id)[1]; result++)
        add_result(lower, &nest, result);
    finish_nest(lower, &nest);
}

static bool is_home(const lowering *lower, ws_id output)
{
    const location *from = &lower->places[ws_operand(lower->graph, output, 0)].where;
    const location *to = &lower->places[output].where;
    return from->buffer == to->buffer && ws_layout_equal(&from->layout, &to->layout);
}

/* A fresh output is stored at once. The others wait for the end, so their values must last until then. */
static void lower_output(lowering *lower, ws_id id)
{
    if (is_home(lower, id)) return;
    ws_id value = ws_operand(lower->graph, id, 0);
    const location *from = &lower->places[value].where;
    if (overwritten_input(lower, id) == WS_FRESH) {
        copy(lower, id, value, from, &lower->places[id].where);
        return;
    }
    const ws_storage *source = from->buffer == WS_NONE ? NULL : &lower->schedule->buffers.items[from->buffer];
    if (source && source->space == WS_IN_SLOT &&
        (source->overwritten || overwritten_input(lower, id) == WS_OVERLAPS))
        lower->places[id].dense_copy = dense_copy(lower, id, value).buffer;
}

static void store_late(lowering *lower, ws_id id)
{
    if (is_home(lower, id)) return;
    ws_id value = ws_operand(lower->graph, id, 0);
    location from =
        lower->places[id].dense_copy == WS_NONE ? lower->places[value].where : dense_copy(lower, id, value);
    copy(lower, id, value, &from, &lower->places[id].where);
}

static void lower_node(lowering *lower, ws_id id)
{
    const ws_graph *graph = lower->graph;
    ws_op op = ws_op_of(graph, id);
    location *where = &lower->places[id].where;
    switch (op) {
    case WS_INPUT:
    case WS_RESULT: break;
    case WS_SCALAR:
        where->buffer = add_buffer(
            lower, (ws_storage){
                       .space = WS_IN_SCALARS, .dtype = WS_F64, .elements = 1, .at = ws_attrs(graph, id)[0]});
        break;
    case WS_CONST:
    case WS_IOTA:
        *where = (location){WS_NONE, id, {.strides = {ws_elements(graph, id) > 1}}};
        if (ws_is_varying_const(graph, id)) where->layout.offset = ws_attrs(graph, id)[0];
        break;
    case WS_VIEW: lower_view(lower, id); break;
    case WS_PLACE: lower_place(lower, id); break;
    case WS_CONCAT: lower_concat(lower, id); break;
    case WS_MATMUL: lower_gemm(lower, id); break;
    case WS_RECUR:
    case WS_RECUR_BACK: lower_recurrent(lower, id); break;
    case WS_GATHER: lower_gather(lower, id); break;
    case WS_SCATTER:
    case WS_SCATTER_MAX:
    case WS_SCATTER_ADD: lower_scatter(lower, id); break;
    case WS_ARGMAX: lower_scan(lower, WS_NEST_ARGMAX, id); break;
    case WS_CUMPROD:
    case WS_CUMSUM: lower_scan(lower, WS_NEST_CUMSUM, id); break;
    case WS_CHECK: lower_scan(lower, WS_NEST_CHECK, id); break;
    case WS_DELEGATE: lower_delegate(lower, id); break;
    case WS_OUTPUT: lower_output(lower, id); break;
    default:
        if (ws_is_sliding(op))
            lower_sliding(lower, id);
        else if (ws_is_routine(op))
            lower_routine(lower, id);
        else if (!lower->values[id].inlined)
            lower_loop(lower, id);
    }
}

/* An output that overwrites an input shares its buffer, so that the later passes see the hazards. */
static void bind_slots(lowering *lower)
{
    const ws_graph *graph = lower->graph;
    for (ws_id id = 0; id < ws_count(graph) && !lower->failed; id++) {
        ws_op op = ws_op_of(graph, id);
        placement *place = &lower->places[id];
        *place = (placement){.dense_copy = WS_NONE, .home = WS_NONE, .loop = WS_NONE};
        if (op == WS_CHECK || op == WS_DELEGATE) lower->last_fallible = id;
        if (op == WS_INPUT) place->where = in_slot(lower, id, false);
        if (op != WS_OUTPUT) continue;
        ws_id input = overwritten_input(lower, id);
        place->where = input < 0 ? in_slot(lower, id, input == WS_OVERLAPS) : lower->places[input].where;
        if (input >= 0) lower->schedule->buffers.items[place->where.buffer].overwritten = true;
    }
}

bool ws_lower(ws_schedule *schedule, const ws_target *target, const ws_value *values)
{
    const ws_graph *graph = &schedule->graph;
    ws_id count = ws_count(graph);
    lowering lower = {schedule, graph, target, values, calloc((size_t)count + 1, sizeof(placement)),
                      WS_NONE,  false};
    if (!lower.places) return false;
    bind_slots(&lower);
    if (!lower.failed) find_homes(&lower);
    for (ws_id id = 0; id < count && !lower.failed; id++)
        lower_node(&lower, id);
    for (int overlapping = 0; overlapping < 2; overlapping++)
        for (ws_id id = 0; id < count && !lower.failed; id++)
            if (ws_op_of(graph, id) == WS_OUTPUT && overwritten_input(&lower, id) != WS_FRESH &&
                (overwritten_input(&lower, id) == WS_OVERLAPS) == overlapping)
                store_late(&lower, id);
    free(lower.places);
    return !lower.failed;
}
