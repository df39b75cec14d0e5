/* A product is a few loops around routines that each compute one register tile. Routines take most strides
 * as arguments, so that a file's products share them and a further product costs little to build. Where m or
 * n varies, one more routine takes any tile that sticks out. */
#include "kernels/cpu/gemm/gemm.h"

#include <stdlib.h>

extern const char ws_prelude_tile[];

enum {
    STREAMED_LINES = 4, /* how far ahead each streamed row is fetched */
    RARE_SHARE = 6,     /* an edge tile is rare if a side of the product is this many times longer */
};

typedef struct {
    ws_text *text;
    ws_routine_set *set;
    ws_gemm_blocking blocking;
    const char *type;
    int lanes;
    int64_t scratch_bytes;
    ws_size_list list;
} emitter;

static int last_lanes_of(int64_t length, int lanes)
{
    return !ws_varies(length) ? (int)(length % lanes) : ws_is_multiple(length, lanes) ? 0 : WS_ANY_LANES;
}

/* The tile's `vectors` count columns for dot products, and its `last_lanes` are those of the last trip. */
static ws_tile tile_for(const emitter *e, int64_t rows, int64_t columns)
{
    const ws_gemm *p = &e->blocking.gemm;
    if (e->blocking.method == WS_BY_OUTER_PRODUCTS) return ws_tile_of(p->dtype, e->lanes, rows, columns);
    return (ws_tile){p->dtype, e->lanes, (int)rows, (int)columns, last_lanes_of(p->k, e->lanes)};
}

/* The strides with which routines read the operands. */
static ws_matrix_strides strides_of_a(const ws_gemm_blocking *blocking)
{
    return blocking->pack_a ? (ws_matrix_strides){1, blocking->tile_rows} : blocking->gemm.a;
}

static ws_matrix_strides strides_of_b(const ws_gemm_blocking *blocking)
{
    return blocking->pack_b ? (ws_matrix_strides){blocking->tile_columns, 1} : blocking->gemm.b;
}

/* What a routine takes for granted. Only a long product's common tiles are worth a routine of their own. */
typedef struct {
    bool unrolled;
    int64_t a_row, a_column, b_row; /* zero where the argument counts */
} speciality;

static speciality speciality_for(const emitter *e, const ws_tile *tile)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const int64_t columns = blocking->method == WS_BY_DOT_PRODUCTS
                                ? tile->vectors
                                : (tile->vectors - 1) * (int64_t)tile->lanes + tile->last_lanes;
    const bool is_rare =
        (tile->rows < blocking->tile_rows &&
         (int64_t)tile->rows * RARE_SHARE < ws_typical(blocking->gemm.m)) ||
        (columns < blocking->tile_columns && columns * RARE_SHARE < ws_typical(blocking->gemm.n));
    if (!blocking->unrolled || is_rare) return (speciality){0};
    if (blocking->method == WS_BY_DOT_PRODUCTS) return (speciality){.unrolled = true};
    const ws_matrix_strides a = strides_of_a(blocking);
    return (speciality){true, a.row == 1, blocking->pack_a || a.column == 1 ? a.column : 0,
                        blocking->pack_b ? blocking->tile_columns : 0};
}

static ws_code tile_name(const emitter *e, const ws_tile *tile)
{
    return ws_code_of("%s_%s_%dx%d_%s", e->blocking.method == WS_BY_OUTER_PRODUCTS ? "outer" : "dot", e->type,
                      tile->rows, tile->vectors,
                      tile->last_lanes == WS_ANY_LANES ? "any" : ws_code_of("%d", tile->last_lanes).text);
}

static ws_code routine_name(const emitter *e, const ws_tile *tile)
{
    const speciality fixed = speciality_for(e, tile);
    const ws_code name = tile_name(e, tile);
    if (!fixed.unrolled) return name;
    return ws_code_of("%s_by_" I64 "_" I64 "_" I64 "%s", name.text, fixed.a_row, fixed.a_column, fixed.b_row,
                      e->blocking.streams_b ? "_streaming" : "");
}

/* Whether the file still lacks the routine, which the caller must then emit. */
static bool claim_routine(emitter *e, const char *name)
{
    ws_text key = {0};
    ws_print(&key, "%s", name);
    return ws_add_function(&e->set->helpers, key, &(int32_t){0}, e->text);
}

static int vectors_in_line(const ws_tile *tile)
{
    return WS_LINE_BYTES / tile->lanes / (int)ws_dtypes[tile->dtype].bytes;
}

/* Declares where each of an edge's lines starts. Those beyond the `count` repeat the first, and are not
 * stored. */
static void declare_starts(emitter *e, const char *stride, int lines, const char *count)
{
    for (int i = 0; i < lines; i++)
        ws_line(e->text, "const int64_t %s_%d = %d < %s ? %d * %s : 0;", stride, i, i, count, i, stride);
}

static ws_code line_start(const char *stride, int line, bool at_edge)
{
    return at_edge ? ws_code_of("%s_%d", stride, line) : ws_code_of("%d * %s", line, stride);
}

static void emit_outer_product(emitter *e, const ws_tile *tile, bool at_edge)
{
    for (int vector = 0; vector < tile->vectors; vector++)
        ws_tile_hold(e->text, tile, ws_code_of("b%d", vector).text, "b", vector);
    for (int row = 0; row < tile->rows; row++) {
        ws_line(e->text, "const ws_t%s a%d = a[%s] - (ws_t%s){0};", e->type, row,
                line_start("a_row", row, at_edge).text, e->type);
        for (int vector = 0; vector < tile->vectors; vector++)
            ws_line(e->text, "WS_ADD_PRODUCT_%s(c%d_%d, a%d, b%d);", e->type, row, vector, row, vector);
    }
}

static void emit_prefetch_of_c(emitter *e, const ws_tile *tile)
{
    ws_open(e->text, "for (int row = 0; row < %d; row++)", tile->rows);
    for (int column = tile->vectors * tile->lanes - 1; column >= 0;
         column -= vectors_in_line(tile) * e->lanes)
        ws_line(e->text, "__builtin_prefetch(c + row * c_row + %d);", column);
    ws_close(e->text);
}

/* Adds c, from `row` on, to the tile's sums; or stores them there. */
static void emit_rows_of_c(ws_text *text, const ws_tile *tile, bool stores)
{
    for (int row = 0; row < tile->rows; row++) {
        if (row) ws_line(text, "row += c_row; WS_KEEP_ADDRESS(row);");
        for (int vector = 0; vector < tile->vectors; vector++)
            if (stores)
                ws_tile_store(text, tile, "row", vector, ws_code_of("c%d_%d", row, vector).text);
            else
                ws_line(text, "c%d_%d += %s;", row, vector, ws_tile_load(tile, "row", vector).text);
    }
}

static void emit_outer_trips(emitter *e, const ws_tile *tile, int trips)
{
    const int line = vectors_in_line(tile);
    ws_open(e->text, "for (; k >= %d; k -= %d)", trips, trips);
    for (int trip = 0; trip < trips; trip++) {
        if (trips > 1) ws_open(e->text, "/* %d */", trip);
        emit_outer_product(e, tile, false);
        for (int vector = 0; trips > 1 && e->blocking.streams_b && vector < tile->vectors; vector += line)
            ws_line(e->text, "__builtin_prefetch(b + %d);", (STREAMED_LINES * line + vector) * e->lanes);
        ws_line(e->text, "a += a_column, b += b_row;");
        if (trips > 1) ws_close(e->text);
    }
    ws_close(e->text);
}

static void open_outer_routine(emitter *e, const char *name, bool at_edge)
{
    ws_open(
        e->text,
        "WS_ROUTINE void %s(const ws_%s *a, int64_t a_row, int64_t a_column, const ws_%s *b, int64_t b_row, "
        "ws_%s *c, int64_t c_row, int64_t k, int add%s)",
        name, e->type, e->type, e->type, at_edge ? ", int rows, int columns" : "");
}

static void emit_outer_routine(emitter *e, const ws_tile *tile)
{
    const speciality fixed = speciality_for(e, tile);
    open_outer_routine(e, routine_name(e, tile).text, false);
    if (fixed.a_row) ws_line(e->text, "a_row = " I64 ";", fixed.a_row);
    if (fixed.a_column) ws_line(e->text, "a_column = " I64 ";", fixed.a_column);
    if (fixed.b_row) ws_line(e->text, "b_row = " I64 ";", fixed.b_row);
    ws_tile_declare(e->text, tile);
    if (fixed.unrolled) {
        emit_prefetch_of_c(e, tile);
        emit_outer_trips(e, tile, tile->rows * tile->vectors > 16 ? 2 : 4);
    }
    emit_outer_trips(e, tile, 1);
    ws_line(e->text, "ws_%s *row = c;", e->type);
    ws_open(e->text, "if (add)");
    emit_rows_of_c(e->text, tile, false);
    ws_line(e->text, "row = c;");
    ws_close(e->text);
    emit_rows_of_c(e->text, tile, true);
    ws_close(e->text);
}

static void emit_outer_edge(emitter *e, const ws_tile *tile, const char *name)
{
    const int width = tile->vectors * tile->lanes;
    open_outer_routine(e, name, true);
    ws_line(e->text, "const int lanes = columns - %d;", width - tile->lanes);
    declare_starts(e, "a_row", tile->rows, "rows");
    ws_tile_declare(e->text, tile);
    ws_open(e->text, "for (; k > 0; k--, a += a_column, b += b_row)");
    emit_outer_product(e, tile, true);
    ws_close(e->text);
    ws_line(e->text, "ws_t%s sums[%d];", e->type, tile->rows * tile->vectors);
    for (int i = 0; i < tile->rows * tile->vectors; i++)
        ws_line(e->text, "sums[%d] = c%d_%d;", i, i / tile->vectors, i % tile->vectors);
    ws_line(e->text, "ws_copy_rows_%s(c, c_row, (const ws_%s *)sums, %d, rows, columns, add);", e->type,
            e->type, width);
    ws_close(e->text);
}

static void emit_dot_trip(emitter *e, const ws_tile *tile, int lanes, bool at_edge)
{
    const ws_tile run = {tile->dtype, tile->lanes, 1, 1, lanes};
    for (int j = 0; j < tile->vectors; j++)
        ws_tile_hold(e->text, &run, ws_code_of("b%d", j).text,
                     ws_code_of("b + %s", line_start("b_column", j, at_edge).text).text, 0);
    for (int i = 0; i < tile->rows; i++) {
        ws_tile_hold(e->text, &run, ws_code_of("a%d", i).text,
                     ws_code_of("a + %s", line_start("a_row", i, at_edge).text).text, 0);
        for (int j = 0; j < tile->vectors; j++)
            ws_line(e->text, "WS_ADD_PRODUCT_%s(c%d_%d, a%d, b%d);", e->type, i, j, i, j);
    }
}

/* A cache line of each column at a time, while a part of the next columns is fetched from `ahead` on. */
static void emit_dot_lines(emitter *e, const ws_tile *tile)
{
    const int trips = vectors_in_line(tile);
    ws_open(e->text, "for (; trips >= %d; trips -= %d, ahead += ahead_stride)", trips, trips);
    for (int j = 0; j < tile->vectors; j++)
        ws_line(e->text, "__builtin_prefetch((const ws_%s *)ahead + %d * b_column);", e->type, j);
    for (int trip = 0; trip < trips; trip++) {
        ws_open(e->text, "/* %d */", trip);
        emit_dot_trip(e, tile, tile->lanes, false);
        ws_line(e->text, "a += %d, b += %d;", tile->lanes, tile->lanes);
        ws_close(e->text);
    }
    ws_close(e->text);
}

static void emit_dot_routine(emitter *e, const ws_tile *tile, const char *name, bool at_edge)
{
    ws_text *text = e->text;
    const bool has_any_lanes = tile->last_lanes == WS_ANY_LANES;
    ws_open(text,
            "WS_ROUTINE void %s(const ws_%s *a, int64_t a_row, const ws_%s *b, int64_t b_column, ws_%s *c, "
            "int64_t c_row, int64_t c_column, int64_t %s, int add, uintptr_t ahead, int64_t ahead_stride%s)",
            name, e->type, e->type, e->type, has_any_lanes ? "k" : "trips",
            at_edge ? ", int rows, int columns" : "");
    if (has_any_lanes) ws_line(text, "int64_t trips = k / %d, lanes = k %% %d;", tile->lanes, tile->lanes);
    if (at_edge) declare_starts(e, "a_row", tile->rows, "rows");
    if (at_edge) declare_starts(e, "b_column", tile->vectors, "columns");
    ws_tile_declare(text, tile);
    if (!at_edge && speciality_for(e, tile).unrolled) emit_dot_lines(e, tile);
    ws_open(text, "for (; trips > 0; trips--, a += %d, b += %d)", tile->lanes, tile->lanes);
    emit_dot_trip(e, tile, tile->lanes, at_edge);
    ws_close(text);
    if (tile->last_lanes) emit_dot_trip(e, tile, tile->last_lanes, at_edge);
    ws_tile_total(text, tile);
    if (at_edge)
        ws_line(text, "ws_copy_elements_%s(c, c_row, c_column, totals, %d, 1, rows, columns, add);", e->type,
                tile->vectors);
    else
        ws_line(text, "WS_SPREAD(c, c_row, c_column, totals, %d, %d, add);", tile->rows, tile->vectors);
    ws_close(text);
}

/* Each of these returns the routine's name. */

static ws_code require_routine(emitter *e, int64_t rows, int64_t columns)
{
    const ws_tile tile = tile_for(e, rows, columns);
    const ws_code name = routine_name(e, &tile);
    if (!claim_routine(e, name.text)) return name;
    if (e->blocking.method == WS_BY_OUTER_PRODUCTS)
        emit_outer_routine(e, &tile);
    else
        emit_dot_routine(e, &tile, name.text, false);
    ws_print(e->text, "\n");
    return name;
}

/* It takes any fewer rows, and any fewer columns that need as many registers. */
static ws_code require_edge(emitter *e, int64_t columns)
{
    const bool is_outer = e->blocking.method == WS_BY_OUTER_PRODUCTS;
    ws_tile tile = tile_for(e, e->blocking.tile_rows, columns);
    if (is_outer) tile.last_lanes = WS_ANY_LANES;
    const ws_code name = ws_code_of("%s_edge", tile_name(e, &tile).text);
    if (!claim_routine(e, name.text)) return name;
    if (is_outer)
        emit_outer_edge(e, &tile, name.text);
    else
        emit_dot_routine(e, &tile, name.text, true);
    ws_print(e->text, "\n");
    return name;
}

static ws_code packer_name(const emitter *e, int64_t width)
{
    return ws_code_of("pack_%s_" I64, e->type, width);
}

/* Deals dense rows out to panels. It stores whole vectors, so a panel needs room for one more. */
static void require_packer(emitter *e, int64_t width)
{
    ws_text *text = e->text;
    const ws_tile row = ws_tile_of(e->blocking.gemm.dtype, e->lanes, 1, width);
    if (!claim_routine(e, packer_name(e, width).text)) return;
    ws_open(text,
            "WS_ROUTINE void %s(ws_%s *to, int64_t to_panel, const ws_%s *from, int64_t from_row, "
            "int64_t rows, int64_t columns)",
            packer_name(e, width).text, e->type, e->type);
    ws_line(text, "const int64_t panels = columns / " I64 ", rest = columns %% " I64 ";", width, width);
    ws_open(text, "for (int64_t i = 0; i < rows; i++)");
    ws_open(text, "for (int64_t j = 0; j < panels; j++)");
    ws_line(text, "const ws_%s *source = from + i * from_row + j * " I64 ";", e->type, width);
    ws_line(text, "__builtin_prefetch(source + 8 * from_row);");
    for (int vector = 0; vector < row.vectors; vector++)
        ws_line(text, "*(ws_tu%s *)(to + j * to_panel + i * " I64 " + %d) = %s;", e->type, width,
                vector * e->lanes, ws_tile_load(&row, "source", vector).text);
    ws_close_levels(text, 2);
    ws_line(text,
            "if (rest) ws_copy_rows_%s(to + panels * to_panel, " I64
            ", from + columns - rest, from_row, rows, rest, 0);",
            e->type, width);
    ws_close(text);
    ws_print(text, "\n");
}

/* Expressions that pick a routine by i and j. `edge` is empty unless m or n varies. */
typedef struct {
    ws_code inside, edge;
} routine_choice;

/* The last tile of a side that varies is an edge, unless it is whole. */
static int64_t last_tile(int64_t size, int64_t tile)
{
    return ws_varies(size) ? tile : (size - 1) % tile + 1;
}

static bool sticks_out(int64_t size, int64_t tile)
{
    return ws_varies(size) && !ws_is_multiple(size, tile);
}

static ws_code choose_edge(emitter *e, const int64_t widths[2])
{
    const int64_t n = e->blocking.gemm.n;
    ws_code choice = require_edge(e, widths[0]);
    if (e->blocking.method == WS_BY_DOT_PRODUCTS) return choice;
    for (int64_t width = ws_round_up(widths[0], e->lanes) - e->lanes; width > 0; width -= e->lanes)
        if (ws_varies(n) || ws_round_up(widths[1], e->lanes) == width)
            choice = ws_code_of("(%s - j <= " I64 " ? %s : %s)", SIZE(e, n), width,
                                require_edge(e, width).text, choice.text);
    return choice;
}

static routine_choice require_routines(emitter *e)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    int64_t m = blocking->gemm.m, n = blocking->gemm.n;
    const int64_t heights[] = {ws_min(blocking->tile_rows, m), last_tile(m, blocking->tile_rows)};
    const int64_t widths[] = {ws_min(blocking->tile_columns, n), last_tile(n, blocking->tile_columns)};
    const bool in_panels = blocking->method == WS_BY_OUTER_PRODUCTS;
    if (in_panels && blocking->pack_a) require_packer(e, blocking->tile_rows);
    if (in_panels && blocking->pack_b && blocking->gemm.b.column == 1)
        require_packer(e, blocking->tile_columns);
    ws_code choices[2];
    for (int i = 0; i < 2; i++) {
        const ws_code whole = require_routine(e, heights[i], widths[0]);
        const ws_code last = require_routine(e, heights[i], widths[1]);
        choices[i] = widths[0] == widths[1]
                         ? whole
                         : ws_code_of("(j < " I64 " ? %s : %s)", n - widths[1], whole.text, last.text);
    }
    routine_choice choice = {choices[0], {""}};
    if (heights[0] != heights[1])
        choice.inside =
            ws_code_of("(i < " I64 " ? %s : %s)", m - heights[1], choices[0].text, choices[1].text);
    if (sticks_out(m, heights[0]) || sticks_out(n, widths[0])) choice.edge = choose_edge(e, widths);
    return choice;
}

static void emit_tile_call(emitter *e, const routine_choice *choice, const char *first, const char *rest)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    if (!*choice->edge.text) {
        ws_line(e->text, "%s(%s, %s);", choice->inside.text, first, rest);
        return;
    }
    const int64_t m = blocking->gemm.m, n = blocking->gemm.n;
    ws_line(e->text, "const int rows = ws_clamp(%s - i, 0, " I64 ");", SIZE(e, m), blocking->tile_rows);
    ws_line(e->text, "const int across = ws_clamp(%s - j, 0, " I64 ");", SIZE(e, n), blocking->tile_columns);
    ws_line(e->text, "if (rows < " I64 " || across < " I64 ")", ws_varies(m) ? blocking->tile_rows : 0,
            ws_varies(n) ? blocking->tile_columns : 0);
    ws_line(e->text, "    %s(%s, %s, rows, across);", choice->edge.text, first, rest);
    ws_line(e->text, "else");
    ws_line(e->text, "    %s(%s, %s);", choice->inside.text, first, rest);
}

static void declare_scratch(emitter *e, const char *name, int64_t elements)
{
    ws_line(e->text, "ws_%s *%s = (ws_%s *)((char *)scratch + %s);", e->type, name, e->type,
            SIZE(e, e->scratch_bytes));
    e->scratch_bytes =
        ws_plus(e->scratch_bytes, ws_padded(ws_times(elements, ws_dtype_bytes(e->blocking.gemm.dtype)), 64));
}

static ws_code element(emitter *e, const char *matrix, ws_matrix_strides strides, const char *row,
                       const char *column)
{
    return ws_code_of("%s + %s * %s + %s * %s", matrix, row, SIZE(e, strides.row), column,
                      SIZE(e, strides.column));
}

/* Opens a loop over pieces of `size`, and declares how long the current one is. */
static void open_pieces(emitter *e, const char *index, const char *start, const char *end, int64_t size,
                        const char *length)
{
    const ws_code step = ws_size_code(&e->list, size);
    ws_open(e->text, "for (int64_t %s = %s; %s < %s; %s += %s)", index, start, index, end, index, step.text);
    if (length)
        ws_line(e->text, "const int64_t %s = %s - %s < %s ? %s - %s : %s;", length, end, index, step.text,
                end, index, step.text);
}

/* Panels that lay a power of two apart would compete for a few cache sets. */
static int64_t panel_elements(const emitter *e, int64_t width)
{
    const int64_t line = WS_LINE_BYTES / ws_dtype_bytes(e->blocking.gemm.dtype);
    return ws_plus(ws_padded(ws_times(e->blocking.k_block, width), line), line);
}

/* Packs `depth` rows and `columns` columns of a matrix. */
static void emit_packing(emitter *e, const char *to, ws_matrix_code from, const char *columns, int64_t width)
{
    const int64_t panel = panel_elements(e, width);
    if (from.strides.column == 1) {
        ws_line(e->text, "%s(%s, %s, %s, %s, depth, %s);", packer_name(e, width).text, to, SIZE(e, panel),
                from.at, SIZE(e, from.strides.row), columns);
        return;
    }
    open_pieces(e, "at", "0", columns, width, "columns");
    ws_emit_copy(
        e->text, &e->list, e->blocking.gemm.dtype,
        (ws_matrix_code){ws_code_of("%s + at / " I64 " * %s", to, width, SIZE(e, panel)).text, {width, 1}},
        (ws_matrix_code){ws_code_of("%s + at * %s", from.at, SIZE(e, from.strides.column)).text,
                         from.strides},
        "depth", "columns", false);
    ws_close(e->text);
}

/* Declares a ws_ahead for an operand's next block, and returns the call that fetches one of its `shares`. */
static ws_code start_fetching(emitter *e, const char *name, ws_matrix_code block, int64_t rows,
                              int64_t columns, int64_t shares)
{
    const int64_t bytes = ws_dtype_bytes(e->blocking.gemm.dtype);
    const bool by_rows = block.strides.column == 1;
    const int64_t runs = ws_typical(by_rows ? rows : columns),
                  length = ws_typical(by_rows ? columns : rows) * bytes;
    const int64_t stride = ws_times(by_rows ? block.strides.row : block.strides.column, bytes);
    const int64_t lines = ws_ceil_div(length, WS_LINE_BYTES) +
                          (!ws_is_multiple(llabs(stride), WS_LINE_BYTES) && ws_typical(stride) > length);
    ws_line(e->text, "ws_ahead %s = {(uintptr_t)(%s), 0};", name, block.at);
    return ws_code_of("ws_fetch(&%s, " I64 ", " I64 ", %s);", name, ws_ceil_div(runs * lines, shares), lines,
                      SIZE(e, stride));
}

static int64_t typical_tiles(const ws_gemm_blocking *blocking, int64_t rows)
{
    return ws_ceil_div(ws_typical(rows), blocking->tile_rows) *
           ws_ceil_div(ws_typical(blocking->n_block), blocking->tile_columns);
}

static ws_code start_fetching_b(emitter *e)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    if (!blocking->fetch_b) return (ws_code){""};
    const ws_code next = ws_code_of("k + depth < %s ? %s : %s", SIZE(e, p->k),
                                    element(e, "b", p->b, "(k + depth)", "block").text,
                                    element(e, "b", p->b, "0", "(block + width)").text);
    return start_fetching(e, "next_b", (ws_matrix_code){next.text, p->b}, blocking->k_block,
                          blocking->n_block, typical_tiles(blocking, p->m));
}

static ws_code start_fetching_a(emitter *e)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    if (!blocking->fetch_a) return (ws_code){""};
    const ws_code next =
        ws_code_of("top + height < %s ? %s : a + (k + depth < %s ? k + depth : 0) * %s", SIZE(e, p->m),
                   element(e, "a", p->a, "(top + height)", "k").text, SIZE(e, p->k), SIZE(e, p->a.column));
    return start_fetching(e, "next_a", (ws_matrix_code){next.text, p->a}, blocking->m_block,
                          blocking->k_block, typical_tiles(blocking, blocking->m_block));
}

static void open_tiles(emitter *e)
{
    for (int level = 0; level < 2; level++) {
        if (level == e->blocking.pack_b) /* a panel that lies apart is finished while it is near */
            open_pieces(e, "j", "block", "block + width", e->blocking.tile_columns, NULL);
        else
            open_pieces(e, "i", "top", "top + height", e->blocking.tile_rows, NULL);
    }
}

/* A block of b stays in the second-level cache, as panels one tile wide, while rows of a pass over it. The
 * next block of each is fetched meanwhile, a few lines before each tile. */
static void emit_outer_loops(emitter *e, const routine_choice *routines)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    const ws_matrix_strides a = strides_of_a(blocking), b = strides_of_b(blocking);
    const ws_matrix_strides c =
        blocking->pack_c
            ? (ws_matrix_strides){ws_plus(ws_padded(blocking->n_block, e->lanes), 3 * (int64_t)e->lanes), 1}
            : p->c;
    const int64_t a_panel = panel_elements(e, blocking->tile_rows),
                  b_panel = panel_elements(e, blocking->tile_columns);
    if (blocking->pack_a)
        declare_scratch(e, "packed_a", ws_times(a_panel, ws_parts(blocking->m_block, blocking->tile_rows)));
    if (blocking->pack_b)
        declare_scratch(e, "packed_b",
                        ws_times(b_panel, ws_parts(blocking->n_block, blocking->tile_columns)));
    if (blocking->pack_c) declare_scratch(e, "packed_c", ws_times(p->m, c.row));
    const ws_code a_at = blocking->pack_a ? ws_code_of("packed_a + (i - top) / " I64 " * %s",
                                                       blocking->tile_rows, SIZE(e, a_panel))
                                          : element(e, "a", a, "i", "k");
    const ws_code b_at = blocking->pack_b ? ws_code_of("packed_b + (j - block) / " I64 " * %s",
                                                       blocking->tile_columns, SIZE(e, b_panel))
                                          : element(e, "b", b, "k", "j");

    open_pieces(e, "block", "0", SIZE(e, p->n), blocking->n_block, "width");
    open_pieces(e, "k", "0", SIZE(e, p->k), blocking->k_block, "depth");
    if (blocking->pack_b)
        emit_packing(e, "packed_b", (ws_matrix_code){element(e, "b", p->b, "k", "block").text, p->b}, "width",
                     blocking->tile_columns);
    const ws_code fetch_b = start_fetching_b(e);
    open_pieces(e, "top", "0", SIZE(e, p->m), blocking->m_block, "height");
    if (blocking->pack_a)
        emit_packing(e, "packed_a",
                     (ws_matrix_code){element(e, "a", p->a, "top", "k").text, {p->a.column, p->a.row}},
                     "height", blocking->tile_rows);
    const ws_code fetch_a = start_fetching_a(e);
    open_tiles(e);
    if (blocking->fetch_a) ws_line(e->text, "%s", fetch_a.text);
    if (blocking->fetch_b) ws_line(e->text, "%s", fetch_b.text);
    const ws_code operands = ws_code_of("%s, %s, %s, %s, %s", a_at.text, SIZE(e, a.row), SIZE(e, a.column),
                                        b_at.text, SIZE(e, b.row));
    const ws_code result = ws_code_of(
        "%s, %s, depth, %s", element(e, blocking->pack_c ? "packed_c - block" : "c", c, "i", "j").text,
        SIZE(e, c.row), p->accumulate && !blocking->pack_c ? "1" : "k > 0");
    emit_tile_call(e, routines, operands.text, result.text);
    ws_close_levels(e->text, 4);
    if (blocking->pack_c)
        ws_emit_copy(e->text, &e->list, p->dtype,
                     (ws_matrix_code){element(e, "c", p->c, "0", "block").text, p->c},
                     (ws_matrix_code){"packed_c", c}, SIZE(e, p->m), "width", p->accumulate);
    ws_close(e->text);
}

static void emit_dot_loops(emitter *e, const routine_choice *routines)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    const int64_t run = ws_padded(p->k, e->lanes),
                  shares = ws_ceil_div(ws_typical(p->m), blocking->tile_rows);
    const ws_matrix_strides a = blocking->pack_a ? (ws_matrix_strides){run, 1} : p->a;
    const ws_matrix_strides b = blocking->pack_b ? (ws_matrix_strides){1, run} : p->b;
    const ws_code m = ws_size_code(&e->list, p->m), n = ws_size_code(&e->list, p->n),
                  k = ws_size_code(&e->list, p->k);
    if (blocking->pack_a) {
        declare_scratch(e, "packed_a", ws_times(p->m, run));
        ws_emit_copy(e->text, &e->list, p->dtype, (ws_matrix_code){"packed_a", a},
                     (ws_matrix_code){"a", p->a}, m.text, k.text, false);
    }
    if (blocking->pack_b) {
        declare_scratch(e, "packed_b", ws_times(p->n, run));
        ws_emit_copy(e->text, &e->list, p->dtype, (ws_matrix_code){"packed_b", b},
                     (ws_matrix_code){"b", p->b}, k.text, n.text, false);
    }
    open_pieces(e, "j", "0", n.text, blocking->tile_columns, NULL);
    ws_line(e->text, "const ws_%s *columns = %s + j * %s;", e->type, blocking->pack_b ? "packed_b" : "b",
            SIZE(e, b.column));
    open_pieces(e, "i", "0", m.text, blocking->tile_rows, NULL);
    /* Each tile of rows fetches its share of the next columns. */
    ws_line(e->text, "const uintptr_t ahead = (uintptr_t)(columns + %s + i / " I64 " * " I64 ");",
            SIZE(e, ws_times(blocking->tile_columns, b.column)), blocking->tile_rows,
            ws_typical(p->k) / shares);
    const int64_t length =
        last_lanes_of(p->k, e->lanes) == WS_ANY_LANES ? p->k : ws_whole_parts(p->k, e->lanes);
    const ws_code operands = ws_code_of("%s + i * %s, %s, columns, %s", blocking->pack_a ? "packed_a" : "a",
                                        SIZE(e, a.row), SIZE(e, a.row), SIZE(e, b.column));
    const ws_code result =
        ws_code_of("%s, %s, %s, %s, %d, ahead, " I64, element(e, "c", p->c, "i", "j").text, SIZE(e, p->c.row),
                   SIZE(e, p->c.column), SIZE(e, length), p->accumulate, ws_ceil_div(WS_LINE_BYTES, shares));
    emit_tile_call(e, routines, operands.text, result.text);
    ws_close_levels(e->text, 2);
}

void ws_require_tiles(ws_text *text, ws_routine_set *set)
{
    if (set->has_tiles) return;
    set->has_tiles = true;
    ws_print(text, "#define WS_TILE_BYTES %d\n%s\n", ws_vector_unit_for(set->vector_bytes, WS_U8).lanes,
             ws_prelude_tile);
}

static void emit_body(emitter *e, const ws_gemm *p, const routine_choice *routines)
{
    ws_line(e->text, "/* %s x %s by %s x %s */", SIZE(e, p->m), SIZE(e, p->k), SIZE(e, p->k), SIZE(e, p->n));
    if (*routines->inside.text)
        (e->blocking.method == WS_BY_OUTER_PRODUCTS ? emit_outer_loops : emit_dot_loops)(e, routines);
    else if (!p->accumulate)
        ws_emit_copy(e->text, &e->list, p->dtype, (ws_matrix_code){"c", p->c},
                     (ws_matrix_code){ws_code_of("&(ws_%s){0}", e->type).text, {0, 0}}, SIZE(e, p->m),
                     SIZE(e, p->n), false);
}

/* Returns its number. Products that differ only in numbers that vary share a function. */
static int require_function(emitter *e, const ws_gemm *p)
{
    ws_text *file = e->text, body = {.depth = 1}, whole = {0};
    ws_require_tiles(file, e->set);
    const routine_choice routines = p->m && p->n && p->k ? require_routines(e) : (routine_choice){0};
    e->text = &body;
    emit_body(e, p, &routines);
    ws_print(&whole, "(const ws_%s *%s, const ws_%s *%s, ws_%s *c, void *scratch%s)\n{\n%s}\n", e->type,
             e->blocking.swapped ? "b" : "a", e->type, e->blocking.swapped ? "a" : "b", e->type,
             e->list.numbers.count ? ", const int64_t *sizes" : "", ws_text_string(&body));
    whole.failed |= body.failed;
    ws_text_free(&body);
    e->text = file;
    int32_t number = 0;
    const char *fresh = ws_add_function(&e->set->products, whole, &number, file);
    if (fresh) ws_print(file, "WS_ROUTINE void gemm_%d%s\n", number, fresh);
    return number;
}

ws_routine ws_routine_of(ws_routine_set *set, int number, int64_t scratch_bytes, ws_size_list *list)
{
    ws_routine function = {number, scratch_bytes, set->sizes.numbers.count, 0};
    WS_EACH (size, list->numbers)
        ws_list_size(&set->sizes, *size);
    function.size_count = set->sizes.numbers.count - function.first_size;
    set->sizes.failed |= list->failed;
    free(list->numbers.items);
    *list = (ws_size_list){0};
    return function;
}

ws_code ws_pass_sizes(ws_size_list *caller, const ws_routine_set *set, const ws_routine *function)
{
    if (!function->size_count) return (ws_code){""};
    const ws_code argument = ws_code_of(", sizes + %zu", caller->numbers.count);
    for (size_t i = 0; i < function->size_count; i++)
        ws_list_size(caller, set->sizes.numbers.items[function->first_size + i]);
    return argument;
}

static bool same_strides(ws_matrix_strides x, ws_matrix_strides y)
{
    return x.row == y.row && x.column == y.column;
}

static bool same_gemm(const ws_gemm *x, const ws_gemm *y)
{
    return x->dtype == y->dtype && x->m == y->m && x->n == y->n && x->k == y->k &&
           x->accumulate == y->accumulate && x->calls == y->calls && x->in_order == y->in_order &&
           same_strides(x->a, y->a) && same_strides(x->b, y->b) && same_strides(x->c, y->c);
}

ws_routine ws_emit_gemm(ws_text *text, ws_routine_set *set, const ws_gemm *gemm)
{
    for (size_t i = 0; i < set->gemms.count; i++)
        if (same_gemm(&set->gemms.items[i].gemm, gemm)) return set->gemms.items[i].function;

    ws_vector_unit unit = ws_vector_unit_for(set->vector_bytes, gemm->dtype);
    emitter e = {.text = text, .set = set, .type = ws_dtypes[gemm->dtype].name, .lanes = unit.lanes};
    if (gemm->m && gemm->n && gemm->k) e.blocking = ws_choose_gemm_blocking(gemm, unit);
    int number = require_function(&e, gemm);
    ws_routine function = ws_routine_of(set, number, e.scratch_bytes, &e.list);
    if (!WS_PUSH(set->gemms, (ws_emitted_gemm){*gemm, function})) text->failed = true;
    return function;
}

void ws_routine_set_free(ws_routine_set *set)
{
    free(set->gemms.items);
    free(set->slidings.items);
    free(set->sizes.numbers.items);
    ws_function_set_free(&set->helpers);
    ws_function_set_free(&set->products);
    *set = (ws_routine_set){0};
}
