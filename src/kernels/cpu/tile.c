#include "kernels/cpu/tile.h"

static int host_vector_bytes(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 64;
    if (__builtin_cpu_supports("avx2")) return 32;
#endif
    return 16;
}

ws_vector_unit ws_vector_unit_for(int vector_bytes, ws_dtype dtype)
{
    if (!vector_bytes) vector_bytes = host_vector_bytes();
#ifdef __x86_64__
    int registers = vector_bytes == 64 ? 32 : 16;
#else
    int registers = 32;
#endif
    return (ws_vector_unit){vector_bytes / (int)ws_dtypes[dtype].bytes, registers};
}

ws_tile ws_tile_of(ws_dtype dtype, int lanes, int64_t rows, int64_t columns)
{
    return (ws_tile){dtype, lanes, (int)rows, (int)ws_ceil_div(columns, lanes),
                     (int)((columns - 1) % lanes) + 1};
}

static bool is_partial(const ws_tile *tile, int vector)
{
    return vector == tile->vectors - 1 && tile->last_lanes < tile->lanes;
}

static ws_code last_lanes(const ws_tile *tile)
{
    return tile->last_lanes == WS_ANY_LANES ? ws_code_of("lanes") : ws_code_of("%d", tile->last_lanes);
}

ws_code ws_tile_load(const ws_tile *tile, const char *row, int vector)
{
    const char *type = ws_dtypes[tile->dtype].name;
    if (is_partial(tile, vector))
        return ws_code_of("ws_tile_load_first_%s(%s + %d, %s)", type, row, vector * tile->lanes,
                          last_lanes(tile).text);
    return ws_code_of("*(const ws_tu%s *)(%s + %d)", type, row, vector * tile->lanes);
}

void ws_tile_store(ws_text *text, const ws_tile *tile, const char *row, int vector, const char *value)
{
    const char *type = ws_dtypes[tile->dtype].name;
    if (is_partial(tile, vector))
        ws_line(text, "ws_tile_store_first_%s(%s + %d, %s, %s);", type, row, vector * tile->lanes, value,
                last_lanes(tile).text);
    else
        ws_line(text, "*(ws_tu%s *)(%s + %d) = %s;", type, row, vector * tile->lanes, value);
}

void ws_tile_declare(ws_text *text, const ws_tile *tile)
{
    for (int row = 0; row < tile->rows; row++) {
        ws_print(text, "%*sws_t%s", 4 * text->depth, "", ws_dtypes[tile->dtype].name);
        for (int vector = 0; vector < tile->vectors; vector++)
            ws_print(text, " c%d_%d = {0}%s", row, vector, vector + 1 < tile->vectors ? "," : ";\n");
    }
}

void ws_tile_hold(ws_text *text, const ws_tile *tile, const char *name, const char *row, int vector)
{
    ws_line(text, "ws_t%s %s = %s; WS_KEEP_VECTOR(%s);", ws_dtypes[tile->dtype].name, name,
            ws_tile_load(tile, row, vector).text, name);
}

/* Leaves the totals of `count` sums, from number `first` on, in the lanes of the first one. */
static void emit_folds(ws_text *text, const ws_tile *tile, int first, int count)
{
    for (int run = tile->lanes / 2; run > 0; run /= 2)
        for (int i = 0; i < run && i < count; i++) {
            int x = first + i, y = i + run < count ? x + run : x, width = tile->vectors;
            ws_line(text, "c%d_%d = WS_FOLD(%s, c%d_%d, c%d_%d, %d);", x / width, x % width,
                    ws_dtypes[tile->dtype].name, x / width, x % width, y / width, y % width, run);
        }
}

void ws_tile_total(ws_text *text, const ws_tile *tile)
{
    const char *type = ws_dtypes[tile->dtype].name;
    int sums = tile->rows * tile->vectors;
    ws_line(text, "ws_%s totals[" I64 "];", type, ws_round_up(sums, tile->lanes));
    for (int first = 0; first < sums; first += tile->lanes) {
        emit_folds(text, tile, first, (int)ws_min(sums - first, tile->lanes));
        ws_line(text, "*(ws_tu%s *)(totals + %d) = c%d_%d;", type, first, first / tile->vectors,
                first % tile->vectors);
    }
}

void ws_emit_copy(ws_text *text, ws_size_list *list, ws_dtype dtype, ws_matrix_code to, ws_matrix_code from,
                  const char *rows, const char *columns, bool add)
{
    const char *type = ws_dtypes[dtype].name;
    if (to.strides.column != 1 && to.strides.row == 1) {
        const char *other = rows;
        rows = columns;
        columns = other;
        to.strides = (ws_matrix_strides){to.strides.column, to.strides.row};
        from.strides = (ws_matrix_strides){from.strides.column, from.strides.row};
    }
    bool dense_rows = from.strides.column == 1;
    const ws_code to_row = ws_size_code(list, to.strides.row),
                  to_column = ws_size_code(list, to.strides.column);
    const ws_code from_row = ws_size_code(list, from.strides.row),
                  from_column = ws_size_code(list, from.strides.column);
    if (to.strides.column == 1 && (dense_rows || from.strides.row == 1))
        ws_line(text, "ws_copy_%s_%s(%s, %s, %s, %s, %s, %s, %d);", dense_rows ? "rows" : "columns", type,
                to.at, to_row.text, from.at, dense_rows ? from_row.text : from_column.text, rows, columns,
                add);
    else
        ws_line(text, "ws_copy_elements_%s(%s, %s, %s, %s, %s, %s, %s, %s, %d);", type, to.at, to_row.text,
                to_column.text, from.at, from_row.text, from_column.text, rows, columns, add);
}
