#include "kernels/cpu/primitives.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "ir/graph.h"
#include "kernels/cpu/onednn.h"

/* docs/kernels.md has the measurements behind these. */
enum {
    LEAST_NARROW_WORK = 1 << 17, /* multiply-adds */
    LEAST_GRADIENT_SIDE = 1024,
    LEAST_GRADIENT_TERMS = 128,
    LEAST_TILE_SIDE = 128,
    LEAST_PACKED_SIDE = 384, /* below this, oneDNN's older kernels read their operands where they lie */
};
enum { KEPT_PRIMITIVES = 128, STRICT_MATH = 0 };
enum { SOURCE, WEIGHTS, RESULT, SCRATCHPAD, SCALE, ARGUMENTS };

typedef struct {
    ws_product product;
    void *primitive; /* NULL in an unused entry */
    ws_dnnl_argument arguments[ARGUMENTS];
    size_t scratch_bytes;
    uint64_t last_use;
} entry;

/* A thread's own, since oneDNN's memory objects hold the addresses of one call. oneDNN shares the code of
 * equal primitives among threads. */
typedef struct {
    void *stream, *scratchpad;
    size_t scratch_bytes;
    uint64_t uses;
    entry entries[KEPT_PRIMITIVES];
} workshop;

/* oneDNN would start a parallel region of its own. The setting is per thread. Returns the former one. */
static int set_threads(const ws_dnnl_interface *dnnl, int threads)
{
    if (!dnnl->get_max_threads || !dnnl->set_num_threads) return threads;
    const int former = dnnl->get_max_threads();
    if (former != threads) dnnl->set_num_threads(threads);
    return former;
}

/* oneDNN is row-major, so it multiplies the transposes the other way round. */
static bool lay_out(const ws_dnnl_interface *dnnl, const ws_product *p, void **layouts)
{
    const int type = p->dtype == WS_F16 ? WS_DNNL_F16 : p->dtype == WS_BF16 ? WS_DNNL_BF16 : WS_DNNL_F32;
    const struct {
        int rank, type;
        int64_t sizes[WS_DNNL_MAX_RANK], strides[WS_DNNL_MAX_RANK];
    } matrices[ARGUMENTS] = {
        [SOURCE] = {2, type, {p->n, p->k}, {p->transposes_b ? 1 : p->ldb, p->transposes_b ? p->ldb : 1}},
        [WEIGHTS] = {2, type, {p->k, p->m}, {p->transposes_a ? 1 : p->lda, p->transposes_a ? p->lda : 1}},
        [RESULT] = {2, WS_DNNL_F32, {p->n, p->m}, {p->ldc, 1}},
        [SCALE] = {1, WS_DNNL_F32, {1}, {1}}};
    for (int i = 0; i < ARGUMENTS; i++)
        if (i != SCRATCHPAD &&
            dnnl->memory_desc_create_with_strides(&layouts[i], matrices[i].rank, matrices[i].sizes,
                                                  matrices[i].type, matrices[i].strides))
            return false;
    return true;
}

/* NULL if oneDNN has no such primitive. Strict math keeps an environment variable from lowering precision. */
static void *describe(const ws_dnnl_interface *dnnl, const ws_product *product)
{
    void *layouts[ARGUMENTS] = {0}, *attributes = NULL, *sum = NULL, *description = NULL;
    if (!lay_out(dnnl, product, layouts) || dnnl->primitive_attr_create(&attributes) ||
        dnnl->primitive_attr_set_scratchpad_mode(attributes, WS_DNNL_USER_SCRATCHPAD) ||
        dnnl->primitive_attr_set_fpmath_mode(attributes, STRICT_MATH) ||
        (product->scales && dnnl->primitive_attr_set_scales_mask(attributes, WS_DNNL_ARG_SRC, 0)) ||
        (product->accumulates && (dnnl->post_ops_create(&sum) || dnnl->post_ops_append_sum(sum, 1, 0, 0) ||
                                  dnnl->primitive_attr_set_post_ops(attributes, sum))) ||
        dnnl->matmul_primitive_desc_create(&description, dnnl->engine, layouts[SOURCE], layouts[WEIGHTS],
                                           NULL, layouts[RESULT], attributes))
        description = NULL;
    if (sum) (void)dnnl->post_ops_destroy(sum);
    if (attributes) (void)dnnl->primitive_attr_destroy(attributes);
    for (int i = 0; i < ARGUMENTS; i++)
        if (layouts[i]) (void)dnnl->memory_desc_destroy(layouts[i]);
    return description;
}

/* Choosing. */

typedef enum { UNKNOWN, SLOW, PACKED, BLOCKED } kernel_kind;

/* oneDNN names a kernel `brg...` only where the processor has instructions for the dtype. For half types its
 * `gemm...` emulates them, and `ref...` is plain loops. */
static kernel_kind kernel_for(ws_dtype dtype)
{
    static _Atomic kernel_kind known[WS_DTYPE_COUNT];
    if (known[dtype] != UNKNOWN) return known[dtype];
    if (ws_onednn_open(NULL, NULL) != WS_OK) return SLOW;
    const ws_dnnl_interface *dnnl = ws_onednn();
    const int64_t side = LEAST_TILE_SIDE;
    void *description =
        describe(dnnl, &(ws_product){dtype, side, side, side, .lda = side, .ldb = side, side});
    const char *name = "";
    if (description)
        (void)dnnl->primitive_desc_query(description, WS_DNNL_QUERY_IMPLEMENTATION, 0, (void *)&name);
    known[dtype] = !strncmp(name, "brg", 3)                       ? BLOCKED
                   : dtype == WS_F32 && !strncmp(name, "gemm", 4) ? PACKED
                                                                  : SLOW;
    if (description) (void)dnnl->primitive_desc_destroy(description);
    return known[dtype];
}

/* Generated float32 code is as fast, so of those oneDNN gets only a large gradient that an update follows,
 * and only at fixed sizes: each new size takes a new primitive. */
static bool takes(const ws_offered_product *p)
{
    const double work = (double)ws_typical(p->m) * (double)ws_typical(p->n) * (double)ws_typical(p->k);
    const bool is_large_gradient = p->dtype == WS_F32 && p->feeds_update && !ws_either_varies(p->m, p->n) &&
                                   !ws_varies(p->k) && ws_min(p->m, p->n) >= LEAST_GRADIENT_SIDE &&
                                   p->k >= LEAST_GRADIENT_TERMS;
    return (is_large_gradient || (ws_is_half(p->dtype) && work >= LEAST_NARROW_WORK)) &&
           kernel_for(p->dtype) != SLOW;
}

static int64_t least_side(ws_dtype dtype)
{
    return kernel_for(dtype) == PACKED ? LEAST_PACKED_SIDE : LEAST_TILE_SIDE;
}

const ws_engine ws_onednn_engine = {.takes = takes, .least_side = least_side};

/* Primitives. */

static void empty_entry(const ws_dnnl_interface *dnnl, entry *kept)
{
    for (int i = 0; i < ARGUMENTS; i++)
        if (kept->arguments[i].memory) (void)dnnl->memory_destroy(kept->arguments[i].memory);
    if (kept->primitive) (void)dnnl->primitive_destroy(kept->primitive);
    *kept = (entry){0};
}

static bool fill_entry(const ws_dnnl_interface *dnnl, entry *kept, const ws_product *product)
{
    static const int roles[ARGUMENTS] = {WS_DNNL_ARG_SRC, WS_DNNL_ARG_WEIGHTS, WS_DNNL_ARG_DST,
                                         WS_DNNL_ARG_SCRATCHPAD, WS_DNNL_ARG_SCALES | WS_DNNL_ARG_SRC};
    void *description = describe(dnnl, product), *layouts[ARGUMENTS] = {0};
    if (!description) return false;
    const void *scratchpad = dnnl->primitive_desc_query_md(description, WS_DNNL_QUERY_SCRATCHPAD, 0);
    *kept = (entry){*product, .scratch_bytes = dnnl->memory_desc_get_size(scratchpad)};
    bool made = lay_out(dnnl, product, layouts) && !dnnl->primitive_create(&kept->primitive, description);
    for (int i = 0; i < ARGUMENTS; i++) {
        kept->arguments[i].role = roles[i];
        made = made && !dnnl->memory_create(&kept->arguments[i].memory,
                                            i == SCRATCHPAD ? scratchpad : layouts[i], dnnl->engine, NULL);
        if (layouts[i]) (void)dnnl->memory_desc_destroy(layouts[i]);
    }
    (void)dnnl->primitive_desc_destroy(description);
    if (!made) empty_entry(dnnl, kept);
    return made;
}

/* It takes the place of the one that has waited longest. */
static entry *entry_for(const ws_dnnl_interface *dnnl, workshop *own, const ws_product *product)
{
    entry *oldest = own->entries;
    for (entry *kept = own->entries; kept < own->entries + KEPT_PRIMITIVES; kept++) {
        if (kept->primitive && !memcmp(&kept->product, product, sizeof *product)) return kept;
        if (kept->last_use < oldest->last_use) oldest = kept;
    }
    empty_entry(dnnl, oldest);
    return fill_entry(dnnl, oldest, product) ? oldest : NULL;
}

static void close_workshop(void *memory)
{
    workshop *own = memory;
    for (int i = 0; i < KEPT_PRIMITIVES; i++)
        empty_entry(ws_onednn(), &own->entries[i]);
    if (own->stream) (void)ws_onednn()->stream_destroy(own->stream);
    free(own->scratchpad);
    free(own);
}

static pthread_key_t workshop_key;
static bool has_key;

static void make_key(void)
{
    has_key = !pthread_key_create(&workshop_key, close_workshop);
}

static workshop *own_workshop(const ws_dnnl_interface *dnnl)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (pthread_once(&once, make_key) || !has_key) return NULL;
    workshop *own = pthread_getspecific(workshop_key);
    if (own || !(own = calloc(1, sizeof *own))) return own;
    if (!dnnl->stream_create(&own->stream, dnnl->engine, WS_DNNL_IN_ORDER) &&
        !pthread_setspecific(workshop_key, own))
        return own;
    close_workshop(own);
    return NULL;
}

static bool execute(const ws_dnnl_interface *dnnl, const ws_product *product, const void *a, const void *b,
                    float *c, const float *alpha)
{
    workshop *own = own_workshop(dnnl);
    entry *kept = own ? entry_for(dnnl, own, product) : NULL;
    if (!kept) return false;
    kept->last_use = ++own->uses;
    if (kept->scratch_bytes > own->scratch_bytes) {
        free(own->scratchpad);
        own->scratchpad = aligned_alloc(64, (size_t)ws_round_up((int64_t)kept->scratch_bytes, 64));
        own->scratch_bytes = own->scratchpad ? kept->scratch_bytes : 0;
        if (!own->scratchpad) return false;
    }
    const void *addresses[ARGUMENTS] = {b, a, c, own->scratchpad, alpha};
    const int count = product->scales ? ARGUMENTS : SCALE;
    for (int i = 0; i < count; i++)
        if (dnnl->memory_set_data_handle(kept->arguments[i].memory, (void *)addresses[i])) return false;
    return !dnnl->primitive_execute(kept->primitive, own->stream, count, kept->arguments);
}

static float element(int64_t dtype, const void *matrix, int64_t at)
{
    if (dtype == WS_F32) return ((const float *)matrix)[at];
    const uint32_t bits = ((const uint16_t *)matrix)[at], exponent = bits >> 10U & 31U,
                   fraction = bits & 1023U;
    if (dtype == WS_BF16)
        return (union {
                   uint32_t bits;
                   float value;
               }){bits << 16U}
            .value;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? ldexpf((float)(fraction | 1024U), (int)exponent - 25)
                                      : ldexpf((float)fraction, -24);
    return bits >> 15U ? -size : size;
}

/* Other tensors may have been updated by now, so the run cannot be given up. */
static void multiply_plainly(const ws_product *p, const void *a, const void *b, float *c, const float *alpha)
{
    for (int64_t j = 0; j < p->n; j++)
        for (int64_t i = 0; i < p->m; i++) {
            double sum = 0;
            for (int64_t k = 0; k < p->k; k++)
                sum += (double)element(p->dtype, a, p->transposes_a ? i * p->lda + k : k * p->lda + i) *
                       element(p->dtype, b, p->transposes_b ? k * p->ldb + j : j * p->ldb + k);
            float *result = &c[j * p->ldc + i];
            *result = (float)(sum * (p->scales ? *alpha : 1) + (p->accumulates ? *result : 0));
        }
}

void ws_onednn_multiply(const ws_product *product, const void *a, const void *b, float *c, const float *alpha)
{
    const ws_dnnl_interface *dnnl = ws_onednn();
    const int threads = dnnl ? set_threads(dnnl, 1) : 1;
    if (!dnnl || !execute(dnnl, product, a, b, c, alpha)) multiply_plainly(product, a, b, c, alpha);
    if (dnnl) (void)set_threads(dnnl, threads);
}
