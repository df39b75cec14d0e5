/* A graph lowered for any back end: nests over buffers, in execution order, grouped into kernels.
 *
 * A NEST of loops has a domain of axes, and each of its accesses gives an element of a buffer for
 * every point of the domain: offset + sum(index[axis] * strides[axis]). No domain is empty. Running the nests
 * whole, one after another, is always correct when the schedule was made with one thread and no cache.
 *
 * A KERNEL is a run of nests that are each cut along one axis into the same number of tiles. Tile t of a nest
 * depends only on tile t of the nests before it, so tiles may run in any order or at once, and what only
 * they exchange never leaves the cache. Kernels run one after another.
 *
 * Nests that write memory the caller already holds a value in come after every CHECK and DELEGATE.
 *
 * If the graph's sizes vary, so may any size, stride, offset or count of bytes here, as ir/numbers.h says. */
#pragma once

#include "ir/attention.h"
#include "passes/graph/target.h"
#include "support/integers.h"

enum { WS_MAX_AXES = 12, WS_ALIGNMENT = 64 };

typedef enum {
    WS_IN_SLOT,    /* the caller's memory; `at` is the slot */
    WS_IN_SCALARS, /* `at` is the SCALAR's slot */
    WS_IN_ARENA,   /* `at` is a byte offset, here and below */
    WS_IN_TILE,    /* in a thread's scratch, holding the current tile only: element 0 is the tile's first */
    WS_IN_PARTIAL, /* in a thread's scratch: zeroed before the kernel, and added up into `total` after it */
} ws_space;

/* One of the schedule's buffers. */
typedef struct {
    ws_space space;
    ws_dtype dtype;
    int64_t elements, at;
    int32_t total;    /* WS_IN_PARTIAL only: a buffer of as many elements */
    ws_id node;       /* WS_IN_SLOT only: its INPUT, or else its OUTPUT */
    bool overwritten; /* WS_IN_SLOT only: writing it destroys something of the caller's */
    bool overlaps;    /* WS_IN_SLOT only: it may share memory with any input, so its nests come last */
} ws_storage;

typedef struct {
    int32_t buffer; /* WS_NONE for an IOTA, whose value is the address itself */
    bool writes;
    int64_t offset, strides[WS_MAX_AXES];
} ws_access;

/* One line of a loop's body. Besides the pointwise operators and CAST, `op` is one of:
 *   CONST           `bits`, as the node's attr
 *   INPUT, IOTA     the element, or the address, of `access`
 *   OUTPUT          stores operand 0 at `access`
 *   SUM, MAX, MIN   reduces operand 0 over the nest's reduced axes, into `access`
 * A store may share its memory with a load of the same point, so do a point's loads before its stores. */
typedef struct {
    ws_op op;
    ws_dtype dtype;
    int32_t operands[3]; /* earlier instructions, or WS_NONE */
    int32_t access;
    int64_t bits;
} ws_instruction;

/* clang-format off */
#define WS_NEST_KINDS(X) /* id, the name that users see; the axes, and the accesses in order */ \
    X(LOOP, "loop")         /* axes in memory order, the slowest first */ \
    X(GEMM, "product")      /* batch..., m, n, k; a, b, result */ \
    X(LIBRARY, "library")   /* a product that the target's engine computes, as passes/schedule/products.h says */ \
    X(SLIDING, "sliding")   /* as passes/schedule/sliding.h says; a, b, result */ \
    X(RECURRENT, "recurrent") /* as passes/schedule/recurrent.h says */ \
    X(ROUTINE, "routine")   /* as passes/schedule/routine.h says */ \
    X(GATHER, "gather")     /* the result's, then the source's indexed axis; source, index, result */ \
    X(SCATTER, "scatter")   /* the source's, then the result's indexed axis; index, source, result. The \
                               result holds the base already. The node says how to combine */ \
    X(ARGMAX, "argmax")     /* the source's; source, result */ \
    X(CUMSUM, "cumsum")     /* the source's; source, result. The node says whether to multiply instead */ \
    X(CHECK, "check")       /* the source's; source */ \
    X(DELEGATE, "delegate") /* none; operands, then results, each with strides over its own shape */

typedef enum {
#define WS_ID(id, name) WS_NEST_##id,
    WS_NEST_KINDS(WS_ID)
#undef WS_ID
    WS_NEST_KIND_COUNT
} ws_nest_kind;
/* clang-format on */

extern const char *const ws_nest_names[WS_NEST_KIND_COUNT];

typedef struct {
    ws_nest_kind kind;
    ws_id node; /* in the schedule's graph, for its attrs; a loop names one of its nodes */
    int rank;
    int64_t sizes[WS_MAX_AXES];
    unsigned reduced; /* a bit for each axis that is summed or searched over */
    unsigned varying; /* a bit for each axis whose size varied, set by ws_settle_schedule */
    unsigned whole;   /* a bit for each axis that cannot be cut */
    int cut;          /* the axis that tiles divide, or WS_NONE in a kernel of one tile */
    bool accumulates; /* its sums add to what their buffers hold */
    bool in_order;    /* a product that adds its terms one by one, so that no tiling changes a bit of it */
    unsigned fusions; /* a bit for each ws_fusion that shaped it */
    int32_t epoch;    /* for merge.c: neighbours that wait for the same heavy nest share one */
    WS_ARRAY(ws_access) accesses;
    WS_ARRAY(ws_instruction) body; /* loops only */
    WS_ARRAY(ws_id) nodes;         /* those it computes */
} ws_nest;

/* Each nest's cut axis is `units` equal parts, and a tile takes `tile` of them; the last may take fewer. */
typedef struct {
    int32_t first_nest, nest_count;
    int64_t units, tile;
    int64_t parallel; /* 1 if it is worth several threads, else 0 */
    int64_t grain;    /* if `units` varies: what any smaller tile should be a multiple of, as `tile` is */
} ws_kernel;

typedef struct {
    ws_graph graph; /* simplified */
    ws_id *renamed; /* for each of the caller's nodes, its node in `graph`, or WS_NONE */
    WS_ARRAY(ws_storage) buffers;
    WS_ARRAY(ws_nest) nests;
    WS_ARRAY(ws_kernel) kernels;
    int64_t arena_bytes, scratch_bytes; /* scratch is for each thread; both are multiples of WS_ALIGNMENT */
} ws_schedule;

void ws_nest_free(ws_nest *nest);
bool ws_insert_nest(ws_schedule *schedule, size_t at, const ws_nest *nest); /* false if memory runs out */
void ws_schedule_free(ws_schedule *schedule);
/* Gives each number that varies its value at the example of the open algebra. */
void ws_settle_schedule(ws_schedule *schedule);
void ws_schedule_dump(const ws_schedule *schedule, ws_text *out);
void ws_nest_dump(const ws_schedule *schedule, const ws_nest *nest, ws_text *out); /* one line, unended */

int64_t ws_storage_bytes(const ws_storage *buffer); /* rounded up to WS_ALIGNMENT */
int64_t ws_nest_points(const ws_nest *nest);
int64_t ws_access_elements(const ws_nest *nest, const ws_access *access);
/* The least and the greatest element of its buffer that the access touches. */
void ws_access_range(const ws_nest *nest, const ws_access *access, int64_t *low, int64_t *high);
int ws_count_accesses(const ws_nest *nest, int32_t buffer);
bool ws_nest_overwrites(const ws_schedule *schedule, const ws_nest *nest);

/* A nest that may fail, or that writes memory overlapping others. Nothing is fused across one. */
bool ws_nest_is_fence(const ws_schedule *schedule, const ws_nest *nest);

/* If tiling `axis` divides the access's buffer into slabs that repeat with some period, so that any two
 * accesses of one period meet only within a tile: that period, in elements. Otherwise 0. */
int64_t ws_access_period(const ws_nest *nest, const ws_access *access, int axis);

static inline const ws_storage *ws_storage_of(const ws_schedule *schedule, const ws_access *access)
{
    return &schedule->buffers.items[access->buffer];
}

static inline bool ws_nest_may_fail(const ws_nest *nest)
{
    return nest->kind == WS_NEST_CHECK || nest->kind == WS_NEST_DELEGATE;
}

/* No tiles divide it: every thread enters, and its code shares out the work. */
static inline bool ws_nest_is_teamwork(const ws_schedule *schedule, const ws_nest *nest)
{
    return nest->kind == WS_NEST_RECURRENT ||
           (nest->kind == WS_NEST_ROUTINE && ws_is_attention(ws_op_of(&schedule->graph, nest->node)));
}

static inline bool ws_nest_is_product(const ws_nest *nest)
{
    return nest->kind == WS_NEST_GEMM || nest->kind == WS_NEST_LIBRARY;
}

static inline bool ws_nest_multiplies(const ws_nest *nest)
{
    return ws_nest_is_product(nest) || nest->kind == WS_NEST_SLIDING;
}

/* As WS_EACH over a list of accesses, but for an IOTA's, which touch no memory. */
#define WS_EACH_IN_MEMORY(access, accesses) \
    WS_EACH (access, accesses) \
        if ((access)->buffer != WS_NONE)
