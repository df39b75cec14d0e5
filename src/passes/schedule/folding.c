/* Hands a library call the work of the loop that reads its product: a bias, or the addition to a tensor that
 * the loop updates. No optimizer is known by name. An update qualifies if what it stores is the product,
 * times at most one number, plus terms that do not depend on the product. */
#include <stdlib.h>
#include <string.h>

#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"
#include "passes/schedule/products.h"

enum { MOST_ADDENDS = 4 };

/* The lines that lead from the loop's load of the product to a store. Only the next reads each. */
typedef struct {
    const ws_access *made, *factor, *store; /* the factor may be NULL */
    int32_t value;                          /* the line that is stored */
    int count;
    int32_t sums[MOST_ADDENDS], addends[MOST_ADDENDS]; /* each addition's line, and that of its other term */
    bool scales_a_sum;
} chain;

static bool reads(const ws_instruction *line, int32_t number)
{
    return line->operands[0] == number || line->operands[1] == number || line->operands[2] == number;
}

static int count_readers(const ws_nest *loop, int32_t number)
{
    int count = 0;
    WS_EACH (line, loop->body)
        for (int i = 0; i < 3; i++)
            count += line->operands[i] == number;
    return count;
}

static const ws_access *loaded_by(const ws_nest *loop, int32_t number)
{
    const ws_instruction *line = &loop->body.items[number];
    return line->op == WS_INPUT ? &loop->accesses.items[line->access] : NULL;
}

static const ws_access *number_loaded_by(const ws_nest *loop, int32_t number)
{
    const ws_access *access = loaded_by(loop, number);
    return access && ws_access_elements(loop, access) == 1 ? access : NULL;
}

static bool loads(const ws_nest *loop, int32_t number, const ws_access *access)
{
    return loaded_by(loop, number) && ws_access_same(loaded_by(loop, number), access);
}

static bool find_chain(const ws_nest *loop, int32_t product, chain *path)
{
    *path = (chain){.value = WS_NONE};
    for (int32_t at = 0; at < (int32_t)loop->body.count; at++) {
        const ws_instruction *line = &loop->body.items[at];
        if (loaded_by(loop, at) && loaded_by(loop, at)->buffer == product) {
            path->made = loaded_by(loop, at);
            path->value = at;
        }
        if (path->value == WS_NONE || !reads(line, path->value)) continue;
        if (line->op == WS_OUTPUT) {
            path->store = &loop->accesses.items[line->access];
            return path->count &&
                   !memcmp(path->store->strides, path->made->strides, sizeof path->made->strides);
        }
        if (count_readers(loop, path->value) != 1) continue; /* it may yet be stored */
        const int32_t other = line->operands[line->operands[0] == path->value];
        if (line->op == WS_ADD && path->count < MOST_ADDENDS) {
            path->sums[path->count] = at;
            path->addends[path->count++] = other;
        } else if (line->op == WS_MUL && !path->factor && (path->factor = number_loaded_by(loop, other))) {
            path->scales_a_sum = path->count > 0;
        } else {
            return false;
        }
        path->value = at;
    }
    return false;
}

static void give_operand(ws_nest *call, ws_gemm_operand which, const ws_access *access)
{
    if (!access) return;
    call->accesses.items[which].buffer = access->buffer;
    call->accesses.items[which].offset = access->offset;
}

static bool fold_bias(const ws_schedule *schedule, ws_nest *call, const ws_nest *loop, const chain *path)
{
    const ws_access *bias = loaded_by(loop, path->addends[0]);
    const ws_blas_gemm gemm = ws_blas_gemm_of(call, call->sizes);
    if (!bias || ws_storage_of(schedule, call->accesses.items)->dtype != WS_F32 || loop->body.count != 4 ||
        loop->rank != 2 || gemm.batches != 1 || loop->sizes[1] != gemm.m || path->made->strides[1] != 1 ||
        bias->strides[0] || bias->strides[1] != 1)
        return false;
    give_operand(call, WS_BIAS, bias);
    return true;
}

/* Whether the old value of the updated tensor goes into exactly one addend, and into nothing else that the
 * loop stores. With two, as in weight decay without momentum, the smaller could be lost in rounding before
 * the product came. `old` has room for each line. */
static bool adds_old_value_once(const ws_nest *loop, const chain *path, bool *old)
{
    for (int32_t at = 0; at < (int32_t)loop->body.count; at++) {
        const ws_instruction *line = &loop->body.items[at];
        old[at] = loads(loop, at, path->store);
        for (int i = 0; i < 3 && at != path->value; i++)
            old[at] |= line->operands[i] != WS_NONE && old[line->operands[i]];
        if (old[at] && line->access != WS_NONE && loop->accesses.items[line->access].writes) return false;
    }
    int count = 0;
    for (int i = 0; i < path->count; i++)
        count += old[path->addends[i]];
    return count == 1 && ws_count_accesses(loop, path->store->buffer) == 2;
}

/* Whether the library can add to the old value with no loop before it. */
static bool adds_directly(const ws_engine *engine, ws_nest *call, const ws_nest *loop, const chain *path)
{
    if (path->count != 1 || path->scales_a_sum) return false;
    const ws_instruction *term = &loop->body.items[path->addends[0]];
    for (int side = 0; engine->takes_beta && term->op == WS_MUL && side < 2; side++) {
        const ws_access *beta = number_loaded_by(loop, term->operands[side]);
        if (!beta || !loads(loop, term->operands[!side], path->store)) continue;
        give_operand(call, WS_BETA, beta);
        return true;
    }
    return loads(loop, path->addends[0], path->store);
}

/* Drops the stores to one buffer, or else to all the others. */
static bool drop_stores(const ws_schedule *schedule, ws_nest *loop, int32_t buffer, bool of_others)
{
    bool *needed = malloc(schedule->buffers.count);
    if (!needed) return false;
    memset(needed, !of_others, schedule->buffers.count);
    needed[buffer] = of_others;
    const bool succeeded = ws_loop_drop_stores(loop, needed);
    free(needed);
    return succeeded;
}

/* A loop that stores what the chain would if the product were zero. */
static bool store_the_rest(const ws_schedule *schedule, const ws_nest *loop, const chain *path, ws_nest *rest)
{
    *rest = ws_empty_loop(loop->node, loop->rank, loop->sizes, loop->reduced);
    rest->fusions = loop->fusions;
    bool copied = true;
    WS_EACH (access, loop->accesses)
        copied = copied && WS_PUSH(rest->accesses, *access);
    WS_EACH (node, loop->nodes)
        copied = copied && WS_PUSH(rest->nodes, *node);
    WS_EACH (original, loop->body) {
        ws_instruction line = *original;
        for (int i = 0; i < 3; i++)
            if (line.operands[i] == path->sums[0]) line.operands[i] = path->addends[0];
        copied = copied && WS_PUSH(rest->body, line);
    }
    return copied && drop_stores(schedule, rest, path->store->buffer, true);
}

/* Makes the loop load what it stored, and drops the lines that computed it. */
static bool take_from_memory(const ws_schedule *schedule, ws_nest *loop, const chain *path)
{
    ws_access stored = *path->store;
    stored.writes = false;
    if (!WS_PUSH(loop->accesses, stored)) return false;
    ws_instruction *line = &loop->body.items[path->value];
    *line = (ws_instruction){
        WS_INPUT, line->dtype, {WS_NONE, WS_NONE, WS_NONE}, .access = (int32_t)loop->accesses.count - 1};
    return drop_stores(schedule, loop, stored.buffer, false);
}

/* The call moves up to its loop, behind `rest` if that has a body. An emptied loop goes. */
static bool rearrange(ws_schedule *schedule, ws_nest *call, ws_nest *loop, ws_nest *rest)
{
    const ws_nest moved = *call;
    const size_t place = (size_t)(loop - schedule->nests.items) - 1;
    memmove(call, call + 1, (size_t)(loop - call - 1) * sizeof moved);
    loop[-1] = moved;
    if (!loop->accesses.count) {
        ws_nest_free(loop);
        memmove(loop, loop + 1, (--schedule->nests.count - place - 1) * sizeof moved);
    }
    return !rest->body.count || ws_insert_nest(schedule, place, rest);
}

/* A loop before the call costs nothing more only where a tile stays in cache. */
static bool fold(ws_schedule *schedule, const ws_target *target, ws_nest *call, ws_nest *loop)
{
    chain path;
    ws_nest rest = {0};
    if (!find_chain(loop, call->accesses.items[WS_PRODUCT].buffer, &path) ||
        ws_count_accesses(call, path.store->buffer))
        return true;
    bool *old = malloc(loop->body.count), succeeded = old != NULL;
    const bool updates =
        old && ws_enabled(target, WS_FUSE_ACCUMULATE) && adds_old_value_once(loop, &path, old);
    free(old);
    const bool directly = updates && adds_directly(target->engine, call, loop, &path);
    if (directly || (updates && target->cache_bytes)) {
        succeeded = directly || store_the_rest(schedule, loop, &path, &rest);
        give_operand(call, WS_ALPHA, path.factor);
        call->accumulates = true;
        call->whole = call->reduced;
        call->fusions |= 1U << WS_FUSE_ACCUMULATE;
        succeeded = succeeded && WS_PUSH(call->nodes, loop->node);
    } else if (target->engine->takes_bias && ws_enabled(target, WS_FUSE_EPILOGUE) &&
               fold_bias(schedule, call, loop, &path)) {
        call->fusions |= 1U << WS_FUSE_EPILOGUE;
    } else {
        return succeeded;
    }
    give_operand(call, WS_PRODUCT, path.store);
    if (succeeded && take_from_memory(schedule, loop, &path) && rearrange(schedule, call, loop, &rest))
        return true;
    ws_nest_free(&rest);
    return false;
}

bool ws_fold_into_calls(ws_schedule *schedule, const ws_target *target)
{
    if (!target->engine) return true;
    int32_t *uses = ws_count_uses(schedule);
    bool succeeded = uses != NULL;
    for (size_t at = schedule->nests.count; succeeded && at-- > 0;) {
        ws_nest *call = &schedule->nests.items[at];
        ws_nest *loop = call->kind == WS_NEST_LIBRARY ? ws_sole_reader(schedule, uses, call) : NULL;
        if (loop) succeeded = fold(schedule, target, call, loop);
    }
    free(uses);
    return succeeded;
}
