/* oneDNN 3, opened at run time and never linked, so that one build works with it and without it.
 * It is opened at most once and stays for the life of the process. Thread-safe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "support/status.h"

/* Fails with WS_UNSUPPORTED if `path` is not a usable oneDNN 3. After a success, later calls do nothing. */
ws_status ws_onednn_open(const char *path, ws_error *error);
/* The library takes 12 MB and few programs call it, so this only says what a `path` of NULL will open. */
bool ws_onednn_choose(const char *path); /* false if memory runs out */
const char *ws_onednn_version(void);     /* NULL until it is open */

/* The part of its C interface that we call, which all of version 3 shares. Objects are opaque, and zero is
 * success. */
enum {
    WS_DNNL_F16 = 1,
    WS_DNNL_BF16 = 2,
    WS_DNNL_F32 = 3,
    WS_DNNL_CPU = 1,
    WS_DNNL_IN_ORDER = 1,
    WS_DNNL_USER_SCRATCHPAD = 1,
    WS_DNNL_QUERY_IMPLEMENTATION = 8,
    WS_DNNL_QUERY_SCRATCHPAD = 136,
    WS_DNNL_ARG_SRC = 1,
    WS_DNNL_ARG_DST = 17,
    WS_DNNL_ARG_WEIGHTS = 33,
    WS_DNNL_ARG_SCRATCHPAD = 80,
    WS_DNNL_ARG_SCALES = 4096,
    WS_DNNL_MAX_RANK = 12,
};

typedef struct {
    int role;
    void *memory;
} ws_dnnl_argument;

/* clang-format off */
#define WS_DNNL_FUNCTIONS(X) /* result, name after dnnl_, parameters */ \
    X(int, engine_create, (void **engine, int kind, size_t index)) \
    X(int, stream_create, (void **stream, void *engine, unsigned flags)) \
    X(int, stream_destroy, (void *stream)) \
    X(int, memory_desc_create_with_strides, (void **layout, int rank, const int64_t *sizes, int type, const int64_t *strides)) \
    X(size_t, memory_desc_get_size, (const void *layout)) \
    X(int, memory_desc_destroy, (void *layout)) \
    X(int, memory_create, (void **memory, const void *layout, void *engine, void *data)) \
    X(int, memory_set_data_handle, (void *memory, void *data)) \
    X(int, memory_destroy, (void *memory)) \
    X(int, post_ops_create, (void **chain)) \
    X(int, post_ops_append_sum, (void *chain, float scale, int32_t zero_point, int type)) \
    X(int, post_ops_destroy, (void *chain)) \
    X(int, primitive_attr_create, (void **attributes)) \
    X(int, primitive_attr_set_scratchpad_mode, (void *attributes, int mode)) \
    X(int, primitive_attr_set_fpmath_mode, (void *attributes, int mode)) \
    X(int, primitive_attr_set_scales_mask, (void *attributes, int role, int mask)) \
    X(int, primitive_attr_set_post_ops, (void *attributes, const void *chain)) \
    X(int, primitive_attr_destroy, (void *attributes)) \
    X(int, matmul_primitive_desc_create, (void **description, void *engine, const void *source, const void *weights, \
                                          const void *bias, const void *result, const void *attributes)) \
    X(int, primitive_desc_query, (const void *description, int what, int index, void *answer)) \
    X(const void *, primitive_desc_query_md, (const void *description, int what, int index)) \
    X(int, primitive_desc_destroy, (void *description)) \
    X(int, primitive_create, (void **primitive, const void *description)) \
    X(int, primitive_execute, (const void *primitive, void *stream, int count, const ws_dnnl_argument *arguments)) \
    X(int, primitive_destroy, (void *primitive))
/* clang-format on */

typedef struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define WS_MEMBER(result, name, parameters) result(*name) parameters;
    WS_DNNL_FUNCTIONS(WS_MEMBER)
#undef WS_MEMBER
    void *engine;
    int (*get_max_threads)(void); /* OpenMP's; NULL if oneDNN was built without it */
    void (*set_num_threads)(int);
} ws_dnnl_interface;

const ws_dnnl_interface *ws_onednn(void); /* NULL until it is open */
