#include "passes/schedule/loop.h"

#include "ir/strides.h"

#include <stdlib.h>
#include <string.h>

bool ws_access_same(const ws_access *a, const ws_access *b)
{
    return a->buffer == b->buffer && a->offset == b->offset &&
           !memcmp(a->strides, b->strides, sizeof a->strides);
}

bool ws_access_is_full(const ws_nest *nest, const ws_access *access)
{
    return access->buffer != WS_NONE && ws_access_elements(nest, access) == ws_nest_points(nest);
}

ws_nest ws_empty_loop(ws_id node, int rank, const int64_t *sizes, unsigned reduced)
{
    ws_nest loop = {.kind = WS_NEST_LOOP, .node = node, .rank = rank, .reduced = reduced, .cut = WS_NONE};
    memcpy(loop.sizes, sizes, sizeof loop.sizes);
    return loop;
}

int32_t ws_loop_add(ws_nest *loop, ws_instruction line, const ws_access *access)
{
    for (int32_t at = (int32_t)loop->body.count - 1; at >= 0 && !(access && access->writes); at--) {
        const ws_instruction *other = &loop->body.items[at];
        if (!access) {
            if (other->op == line.op && other->dtype == line.dtype && other->bits == line.bits &&
                !memcmp(other->operands, line.operands, sizeof line.operands))
                return at;
        } else if (other->access != WS_NONE && ws_access_same(&loop->accesses.items[other->access], access)) {
            return other->op == WS_OUTPUT ? other->operands[0] : at;
        }
    }
    line.access = access ? (int32_t)loop->accesses.count : WS_NONE;
    if ((access && !WS_PUSH(loop->accesses, *access)) || !WS_PUSH(loop->body, line)) return WS_NONE;
    return (int32_t)loop->body.count - 1;
}

bool ws_loop_add_buffer(ws_schedule *schedule, const ws_nest *loop, ws_dtype dtype, ws_access *access)
{
    ws_storage buffer = {.space = WS_IN_ARENA, .dtype = dtype, .elements = 1};
    access->buffer = (int32_t)schedule->buffers.count;
    for (int axis = loop->rank - 1; axis >= 0; axis--) {
        access->strides[axis] = loop->sizes[axis] > 1 ? buffer.elements : 0;
        buffer.elements = ws_times(buffer.elements, loop->sizes[axis]);
    }
    return WS_PUSH(schedule->buffers, buffer);
}

bool ws_loop_add_move(const ws_schedule *schedule, ws_nest *loop, ws_op op, ws_access from, ws_access to)
{
    ws_instruction line = {.op = WS_INPUT,
                           .dtype = ws_storage_of(schedule, &from)->dtype,
                           .operands = {WS_NONE, WS_NONE, WS_NONE}};
    from.writes = false;
    to.writes = true;
    line.operands[0] = ws_loop_add(loop, line, &from);
    line.op = op;
    return line.operands[0] != WS_NONE && ws_loop_add(loop, line, &to) != WS_NONE;
}

/* Axes. */

/* A new domain: each axis is some old axis, or a part of it that moves `scales` of its indices at a time. */
typedef struct {
    int rank, from[WS_MAX_AXES];
    int64_t sizes[WS_MAX_AXES], scales[WS_MAX_AXES];
} domain;

static ws_access access_over(const domain *axes, const ws_access *access)
{
    ws_access moved = {.buffer = access->buffer, .writes = access->writes, .offset = access->offset};
    for (int axis = 0; axis < axes->rank; axis++)
        moved.strides[axis] = ws_times(access->strides[axes->from[axis]], axes->scales[axis]);
    return moved;
}

static unsigned reduced_over(const domain *axes, const ws_nest *loop)
{
    unsigned reduced = 0;
    for (int axis = 0; axis < axes->rank; axis++)
        reduced |= (loop->reduced >> axes->from[axis] & 1U) << axis;
    return reduced;
}

static void add_axis(domain *axes, int from, int64_t size, int64_t scale)
{
    axes->from[axes->rank] = from;
    axes->sizes[axes->rank] = size;
    axes->scales[axes->rank++] = scale;
}

static void restate(ws_nest *loop, const domain *axes)
{
    WS_EACH (access, loop->accesses)
        *access = access_over(axes, access);
    loop->reduced = reduced_over(axes, loop);
    loop->rank = axes->rank;
    memcpy(loop->sizes, axes->sizes, sizeof loop->sizes);
}

static bool walked_as_one(const ws_nest *loop, int outer, int inner)
{
    if ((loop->reduced >> outer & 1) != (loop->reduced >> inner & 1)) return false;
    WS_EACH (access, loop->accesses)
        if (access->strides[outer] != ws_times(access->strides[inner], loop->sizes[inner])) return false;
    return true;
}

/* A store if there is one, since scattered writes cost more than scattered reads. */
static const ws_access *leading_access(const ws_nest *loop)
{
    const ws_access *leader = NULL;
    WS_EACH (access, loop->accesses)
        if (ws_access_is_full(loop, access) && (!leader || (access->writes && !leader->writes)))
            leader = access;
    return leader;
}

void ws_loop_tidy(ws_nest *loop)
{
    const ws_access *leader = leading_access(loop);
    int order[WS_MAX_AXES];
    ws_sort_axes(loop->rank, leader ? leader->strides : (int64_t[WS_MAX_AXES]){0}, order);
    domain axes = {0};
    for (int at = 0; at < loop->rank; at++) {
        int axis = order[at];
        if (loop->sizes[axis] == 1) continue;
        if (!axes.rank || !walked_as_one(loop, axes.from[axes.rank - 1], axis)) axes.sizes[axes.rank++] = 1;
        axes.from[axes.rank - 1] = axis;
        axes.sizes[axes.rank - 1] = ws_times(axes.sizes[axes.rank - 1], loop->sizes[axis]);
        axes.scales[axes.rank - 1] = 1;
    }
    restate(loop, &axes);
}

bool ws_loop_split(ws_nest *loop, const ws_access *access, int64_t period)
{
    domain axes = {0};
    for (int axis = 0; axis < loop->rank && loop->rank < WS_MAX_AXES; axis++) {
        int64_t size = loop->sizes[axis], stride = access->strides[axis];
        int64_t inner = stride > 0 && stride != period && !ws_remainder(period, stride)
                            ? ws_quotient(period, stride)
                            : size;
        if (inner != size && !ws_remainder(size, inner) && axes.rank == axis) {
            add_axis(&axes, axis, ws_quotient(size, inner), inner);
            size = inner;
        }
        add_axis(&axes, axis, size, 1);
    }
    if (axes.rank <= loop->rank) return false;
    restate(loop, &axes);
    return true;
}

/* Joining. */

static const ws_access *full_access_to(const ws_nest *loop, int32_t buffer)
{
    WS_EACH (access, loop->accesses)
        if (access->buffer == buffer && ws_access_is_full(loop, access)) return access;
    return NULL;
}

/* Splits the axes of both loops, in the order in which they walk `buffer`, until they are the same. */
static bool common_domain(const ws_nest *const loops[2], int32_t buffer, domain axes[2])
{
    int orders[2][WS_MAX_AXES], next[2] = {0};
    int64_t left[2] = {1, 1};
    for (int i = 0; i < 2; i++) {
        const ws_access *access = full_access_to(loops[i], buffer);
        if (!access) return false;
        ws_sort_axes(loops[i]->rank, access->strides, orders[i]);
        axes[i].rank = 0;
    }
    for (;;) {
        for (int i = 0; i < 2; i++)
            if (left[i] == 1 && next[i] < loops[i]->rank) left[i] = loops[i]->sizes[orders[i][next[i]++]];
        int64_t size = ws_typical(left[0]) < ws_typical(left[1]) ? left[0] : left[1];
        if (size == 1) return left[0] == left[1];
        if (ws_remainder(left[0], size) || ws_remainder(left[1], size) || axes[0].rank == WS_MAX_AXES)
            return false;
        for (int i = 0; i < 2; i++)
            add_axis(&axes[i], orders[i][next[i] - 1], size, left[i] = ws_quotient(left[i], size));
    }
}

/* Where either writes a buffer that both touch, each point must meet only itself. */
static bool meet_pointwise(const ws_nest *const loops[2], const domain axes[2])
{
    WS_EACH (a, loops[0]->accesses) {
        WS_EACH (b, loops[1]->accesses) {
            if (a->buffer != b->buffer || !(a->writes || b->writes)) continue;
            ws_access x = access_over(&axes[0], a), y = access_over(&axes[1], b);
            if (!ws_access_same(&x, &y) || !ws_access_is_full(loops[0], a)) return false;
        }
    }
    return true;
}

/* Appends the lines of `loop` that `kept` holds, or all of them if it is NULL. */
static bool append_body(ws_nest *into, const ws_nest *loop, const domain *axes, const bool *kept)
{
    int32_t *renamed = malloc((loop->body.count + 1) * sizeof *renamed);
    bool appended = renamed != NULL;
    for (size_t at = 0; at < loop->body.count && appended; at++) {
        if (kept && !kept[at]) continue;
        ws_instruction line = loop->body.items[at];
        for (int i = 0; i < 3 && line.operands[i] != WS_NONE; i++)
            line.operands[i] = renamed[line.operands[i]];
        ws_access access = {0};
        if (loop->accesses.items && (size_t)line.access < loop->accesses.count)
            access = loop->accesses.items[line.access];
        if (axes) access = access_over(axes, &access);
        renamed[at] = ws_loop_add(into, line, line.access == WS_NONE ? NULL : &access);
        appended = renamed[at] != WS_NONE;
    }
    free(renamed);
    WS_EACH (node, loop->nodes)
        appended = appended && WS_PUSH(into->nodes, *node);
    return appended;
}

ws_status ws_loop_join(const ws_nest *first, const ws_nest *second, int32_t buffer, ws_nest *joined)
{
    const ws_nest *const loops[] = {first, second};
    domain axes[2] = {0};
    if (!common_domain(loops, buffer, axes) || !meet_pointwise(loops, axes)) return WS_UNSUPPORTED;
    unsigned reduced[] = {reduced_over(&axes[0], first), reduced_over(&axes[1], second)};
    if (reduced[0] && reduced[1] && reduced[0] != reduced[1]) return WS_UNSUPPORTED;

    *joined = ws_empty_loop(second->node, axes[0].rank, axes[0].sizes, reduced[0] | reduced[1]);
    joined->fusions = first->fusions | second->fusions | 1U << WS_FUSE_LOOPS;
    if (!append_body(joined, first, &axes[0], NULL) || !append_body(joined, second, &axes[1], NULL)) {
        ws_nest_free(joined);
        return WS_NO_MEMORY;
    }
    ws_loop_tidy(joined);
    return WS_OK;
}

bool ws_loop_drop_stores(ws_nest *loop, const bool *needed)
{
    bool *kept = calloc(loop->body.count + 1, sizeof *kept);
    if (!kept) return false;
    bool reduces = false;
    for (size_t at = loop->body.count; at-- > 0;) {
        const ws_instruction *line = &loop->body.items[at];
        const ws_access *access = line->access == WS_NONE ? NULL : &loop->accesses.items[line->access];
        if (access && access->writes) kept[at] = needed[access->buffer];
        reduces |= kept[at] && ws_is_reduction(line->op);
        for (int i = 0; kept[at] && i < 3 && line->operands[i] != WS_NONE; i++)
            kept[line->operands[i]] = true;
    }
    ws_nest lean = ws_empty_loop(loop->node, loop->rank, loop->sizes, reduces ? loop->reduced : 0);
    lean.fusions = loop->fusions;
    bool appended = append_body(&lean, loop, NULL, kept);
    free(kept);
    ws_nest_free(loop);
    *loop = lean;
    ws_loop_tidy(loop);
    return appended;
}
