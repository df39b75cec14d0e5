/* A saved step: one graph over named tensors, and its file, which docs/export-format.md defines.
 *
 * Every tensor is row-major and overlaps no other. Of n tensors, tensor t is read through slot t and written
 * through slot n + t. The file names only the tensor, so it cannot state a slot, a stride or an overlap. */
#pragma once

#include "ir/graph.h"

enum {
    WS_FORMAT_VERSION = 1,
    WS_MOST_FILE_BYTES = 64 << 20,
    WS_MOST_SAVED_NODES = 1000000,
    WS_MOST_SAVED_TENSORS = 100000,
    WS_MOST_NAME_BYTES = 1000,
    WS_MOST_SAVED_ELEMENTS = INT32_MAX, /* of one value, so that no count of work or memory overflows */
};

/* clang-format off */
#define WS_ROLES(X) /* id, name, may be read, may be written */ \
    X(ARGUMENT, "argument", true, false) \
    X(UPDATED, "updated", true, true)  /* an argument that the step writes to */ \
    X(RESULT, "result", false, true) \
    X(DRAW, "draw", true, false)       /* filled before each step. Its name is its distribution */ \
    X(STATE, "state", true, true) \
    X(SETTING, "setting", true, false) /* state that is a hyperparameter */

typedef enum {
#define WS_ID(id, ...) WS_AS_##id,
    WS_ROLES(WS_ID)
#undef WS_ID
    WS_ROLE_COUNT
} ws_role;
/* clang-format on */

typedef struct {
    const char *name;
    bool read, written;
} ws_role_info;

extern const ws_role_info ws_roles[WS_ROLE_COUNT];

typedef struct {
    ws_role role;
    ws_dtype dtype;
    ws_shape shape;
    char *name;
    int64_t parameters[2]; /* of a draw: integers for `integers`, else the bits of doubles */
} ws_saved_tensor;

/* Start it zeroed. It owns its strings. */
typedef struct {
    WS_ARRAY(ws_saved_tensor) tensors;
    ws_graph graph;
    char *interface; /* one line that only Python reads */
} ws_saved;

/* Checks everything in the file. Free `saved` whether or not this succeeds. */
ws_status ws_saved_read(const char *bytes, size_t length, ws_saved *saved, ws_error *error);
/* Of an INPUT or OUTPUT, only the slot is used. Reading the text back is what checks it. */
void ws_saved_write(const ws_saved *saved, ws_text *out);
/* Ends the text with the line that holds its checksum. */
void ws_saved_seal(ws_text *out);
void ws_saved_free(ws_saved *saved);

/* WS_ROLE_COUNT if no role has this name. */
ws_role ws_role_named(const char *name, size_t length);

static inline bool ws_is_stored(ws_role role)
{
    return role == WS_AS_STATE || role == WS_AS_SETTING;
}
