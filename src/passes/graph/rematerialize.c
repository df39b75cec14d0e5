/* Some large values come from small ones: a weight gradient from a small batch, an embedding's from a few
 * rows, attention weights from queries and keys. Where such a value is read again much later, after the
 * global norm or in the backward pass, this pass builds it a second time. Each copy then lives only in the
 * tiles of one kernel. */
#include <stdlib.h>

#include "passes/graph/passes.h"

enum {
    SMALLER = 8,          /* how many times smaller an operand must be to be kept instead */
    LATER = 2,            /* levels */
    MOST_NODES = 24,      /* in one value's recipe */
    CHEAP = 24,           /* cycles a vector: less than a trip to memory and back */
    AFFORDABLE = 110,     /* worth paying only to save much memory */
    MOST_TERMS = 1 << 15, /* in a product, whose copies add them one by one */
    CACHES_IF_CHEAP = 2,
    CACHES_IF_AFFORDABLE = 20,
};

typedef struct {
    int level; /* the most products on a path to it; a sum to one number counts as LATER of them */
    int nodes; /* in its recipe, or 0 if it has none */
    double cost;
} recipe;

typedef struct {
    const ws_graph *graph;
    const ws_target *target;
    ws_graph *rebuilt;
    ws_id *renamed, *again;
    recipe *recipes;
} rebuilder;

static bool is_part_of_recipe(const rebuilder *build, ws_id id, ws_id operand)
{
    return build->recipes[operand].nodes &&
           ws_elements(build->graph, operand) == ws_elements(build->graph, id) &&
           ws_op_of(build->graph, id) != WS_MATMUL;
}

static int level_of_operands(const rebuilder *build, ws_id id)
{
    int level = 0;
    for (int i = 0; i < ws_operand_count(build->graph, id); i++) {
        const recipe *operand = &build->recipes[ws_operand(build->graph, id, i)];
        if (operand->level > level) level = operand->level;
    }
    return level;
}

static int64_t terms_of(const ws_graph *graph, ws_id product)
{
    return ws_sizes(graph, ws_operand(graph, product, 0))[ws_at(graph, product)->rank - 1];
}

static bool is_worthwhile(const rebuilder *build, ws_id id, const recipe *made)
{
    int64_t bytes = ws_typical_elements(build->graph, id) * ws_dtype_bytes(ws_dtype_of(build->graph, id));
    int64_t caches = made->cost <= CHEAP ? CACHES_IF_CHEAP : CACHES_IF_AFFORDABLE;
    return made->nodes <= MOST_NODES && made->cost <= AFFORDABLE &&
           bytes >= caches * build->target->cache_bytes &&
           (ws_op_of(build->graph, id) != WS_MATMUL ||
            ws_assume_at_most(terms_of(build->graph, id), MOST_TERMS));
}

static recipe find_recipe(const rebuilder *build, ws_id id)
{
    const ws_graph *graph = build->graph;
    ws_op op = ws_op_of(graph, id);
    bool light = ws_is_elementwise(op) || op == WS_VIEW, source = op == WS_MATMUL || op == WS_SCATTER_ADD;
    recipe none = {.level = level_of_operands(build, id)};
    if (ws_is_reduction(op))
        none.level += ws_elements(graph, id) == 1 && none.level ? LATER : 0;
    else if (!light && ws_operand_count(graph, id))
        none.level++;
    if (!light && !source) return none;

    recipe made = {none.level, 1, op == WS_VIEW ? 0 : ws_ops[op].cost};
    if (op == WS_MATMUL) made.cost = 0.6 * (double)ws_typical(terms_of(graph, id));
    for (int i = 0; i < ws_operand_count(graph, id); i++) {
        ws_id operand = ws_operand(graph, id, i);
        const recipe *part = &build->recipes[operand];
        if (is_part_of_recipe(build, id, operand)) {
            if (i && operand == ws_operand(graph, id, i - 1)) continue;
            made.nodes += part->nodes;
            made.cost += part->cost;
            source |= part->level + LATER > made.level;
        } else if ((part->level || op == WS_MATMUL) &&
                   ws_typical_elements(graph, operand) * SMALLER > ws_typical_elements(graph, id)) {
            return none;
        }
    }
    return source && is_worthwhile(build, id, &made) ? made : none;
}

static ws_id build_again(const rebuilder *build, ws_id id);

/* Appends a node, or with `again` its second copy. A second copy reads the second copies of its recipe's
 * parts. Any other node reads the second copy of an operand that was made LATER levels before, or more. */
static ws_id append(const rebuilder *build, ws_id id,
                    bool again) /* NOLINT(misc-no-recursion): recipes are short */
{
    const ws_graph *graph = build->graph;
    ws_id operands[3] = {0};
    int count = ws_operand_count(graph, id) <= 3 ? ws_operand_count(graph, id) : 0,
        level = level_of_operands(build, id);
    for (int i = 0; i < count; i++) {
        ws_id operand = ws_operand(graph, id, i);
        const recipe *part = &build->recipes[operand];
        bool fresh =
            again ? is_part_of_recipe(build, id, operand) : part->nodes && part->level + LATER <= level;
        operands[i] = fresh ? build_again(build, operand) : build->renamed[operand];
    }
    ws_id copy = ws_append_copy(build->rebuilt, graph, id, build->renamed);
    if (build->rebuilt->failed) return copy;
    const ws_node *node = ws_at(build->rebuilt, copy);
    for (int i = 0; i < count; i++)
        build->rebuilt->operands.items[node->operands_at + (uint32_t)i] = operands[i];
    return copy;
}

static ws_id build_again(const rebuilder *build, ws_id id) /* NOLINT(misc-no-recursion) */
{
    if (build->again[id] == WS_NONE) build->again[id] = append(build, id, true);
    return build->again[id];
}

bool ws_rematerialize(const ws_graph *graph, const ws_target *target, ws_graph *rebuilt, ws_id *renamed,
                      ws_id *again)
{
    rebuilder build = {graph,   target, rebuilt,
                       renamed, again,  calloc((size_t)ws_count(graph) + 1, sizeof(recipe))};
    if (!build.recipes) return false;
    bool enabled = ws_enabled(target, WS_FUSE_REBUILD) && target->cache_bytes;
    for (ws_id id = 0; id < ws_count(graph) && !rebuilt->failed; id++) {
        again[id] = WS_NONE;
        if (enabled) build.recipes[id] = find_recipe(&build, id);
        renamed[id] = append(&build, id, false);
    }
    free(build.recipes);
    return !rebuilt->failed;
}
