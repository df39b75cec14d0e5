/* Prints the pieces that products and convolutions share: register tiles and copies of matrices.
 * A tile's sums are the variables c<row>_<vector>. The code needs prelude/tile.h. */
#pragma once

#include <inttypes.h>

#include "kernels/code.h"
#include "support/integers.h"

#define I64 "%" PRId64
/* The code of a number that may vary, for a writer with a `list`. It lasts until the statement ends. */
#define SIZE(writer, number) ws_size_code(&(writer)->list, number).text

enum { WS_LINE_BYTES = 64, WS_ANY_LANES = -1 };

/* The vector unit that tiles are shaped to. */
typedef struct {
    int lanes, registers;
} ws_vector_unit;

/* `vector_bytes` is 16, 32 or 64, or zero for this processor's. */
ws_vector_unit ws_vector_unit_for(int vector_bytes, ws_dtype dtype);

typedef struct {
    ws_dtype dtype;
    int lanes;
    int rows, vectors;
    int last_lanes; /* in use in each row's last vector, or WS_ANY_LANES for as many as `lanes` says */
} ws_tile;

ws_tile ws_tile_of(ws_dtype dtype, int lanes, int64_t rows, int64_t columns);

/* An expression that loads, and a statement that stores, vector `vector` of the row that starts at `row`. */
ws_code ws_tile_load(const ws_tile *tile, const char *row, int vector);
void ws_tile_store(ws_text *text, const ws_tile *tile, const char *row, int vector, const char *value);

/* Declares `name` as that vector, loaded once. */
void ws_tile_hold(ws_text *text, const ws_tile *tile, const char *name, const char *row, int vector);

void ws_tile_declare(ws_text *text, const ws_tile *tile); /* as zeros */

/* Declares the array `totals`, in which each of the sums has its lanes added up. */
void ws_tile_total(ws_text *text, const ws_tile *tile);

/* In elements, from one row to the next and from one column to the next. */
typedef struct {
    int64_t row, column;
} ws_matrix_strides;

typedef struct {
    const char *at;
    ws_matrix_strides strides;
} ws_matrix_code;

void ws_emit_copy(ws_text *text, ws_size_list *list, ws_dtype dtype, ws_matrix_code to, ws_matrix_code from,
                  const char *rows, const char *columns, bool add);
