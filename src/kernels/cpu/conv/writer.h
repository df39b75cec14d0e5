/* What the emitters of this folder share. */
#pragma once

#include "kernels/cpu/gemm/gemm.h"

enum { IMAGE, CHANNEL, ROW, COLUMN }; /* an image tensor's axes */

typedef struct {
    ws_text *text;
    int number;
    ws_dtype dtype;
    const char *type;
    int64_t bytes; /* of an element */
    ws_vector_unit unit;
    int64_t scratch_bytes;
    ws_routine_set *set;
    bool varies; /* so its functions take `sizes`, which is this list */
    ws_size_list list;
} ws_writer;

static inline const char *ws_place_name(int place)
{
    return place == 0 ? "a" : place == 1 ? "b" : "result";
}

/* The last parameter of each function, and the argument for it, with their commas; or nothing. */
static inline const char *ws_sizes_parameter(const ws_writer *w)
{
    return w->varies ? ", const int64_t *sizes" : "";
}

static inline const char *ws_sizes_argument(const ws_writer *w)
{
    return w->varies ? ", sizes" : "";
}

static inline bool ws_axis_varies(const ws_sliding_axis *axis)
{
    return ws_either_varies(axis->x_size, axis->y_size);
}

void ws_open_function(ws_writer *w);
/* Declares a pointer to the call's next `elements` of scratch memory. */
void ws_declare_scratch(ws_writer *w, const char *name, int64_t elements);
/* Opens `for (index = 0; index < count; index++)`. */
void ws_open_count(ws_writer *w, const char *index, int64_t count);

/* Cuts a length into pieces of whole tiles. The last piece also takes what is left over. But a length that
 * varies is cut into pieces of `each`, and the last may be shorter than a tile. */
typedef struct {
    int64_t length, tile, tiles, pieces, each;
} ws_cut;

/* About `wanted` pieces. They hold whole tiles even if the length is only `least_length`. */
ws_cut ws_cut_into(int64_t length, int64_t least_length, int64_t tile, int64_t wanted);
int64_t ws_longest_piece(const ws_cut *cut);
/* Declares where the piece with this number starts, and how long it is. */
void ws_declare_piece(ws_writer *w, const ws_cut *cut, const char *number, const char *start,
                      const char *length);

typedef struct {
    int64_t size;
    const char *count; /* an expression that multiplies the size, or NULL */
    int64_t to, from;  /* strides */
} ws_copy_axis;

/* Copies, or adds, a box of up to four axes, by whole vectors or transposed squares wherever its strides
 * allow. */
void ws_emit_box_copy(ws_writer *w, const char *to, const char *from, const ws_copy_axis *given, int rank,
                      bool add);

/* Calls the first product if `condition` holds, and else the second, on these three pointers. */
void ws_emit_either_gemm(ws_writer *w, const char *condition, const ws_routine products[2],
                         const char *operands);

/* The forms, each in a file of its own. Only sliding.c, which chooses among them, calls these. */
void ws_emit_convolution(ws_writer *w, const ws_sliding_kernel *kernel);
void ws_emit_weight_gradient(ws_writer *w, const ws_sliding_kernel *kernel);
bool ws_is_gemm(const ws_sliding_kernel *kernel);
void ws_emit_as_gemm(ws_writer *w, const ws_sliding_kernel *kernel);
bool ws_suits_winograd(ws_writer *w, const ws_sliding_kernel *kernel);
void ws_emit_winograd(ws_writer *w, const ws_sliding_kernel *kernel);
void ws_emit_pooling(ws_writer *w, const ws_sliding_kernel *kernel);
