/* A product is a few loops around routines that each compute one register tile. Routines take most strides
 * as arguments, so that a file's products share them and a further product costs little to build. */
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
} emitter;

/* The tile's `vectors` count columns for dot products, and its `last_lanes` are those of the last trip. */
static ws_tile tile_for(const emitter *e, int64_t rows, int64_t columns)
{
    const ws_gemm *p = &e->blocking.gemm;
    if (e->blocking.method == WS_BY_OUTER_PRODUCTS) return ws_tile_of(p->dtype, e->lanes, rows, columns);
    return (ws_tile){p->dtype, e->lanes, (int)rows, (int)columns, (int)(p->k % e->lanes)};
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
        (tile->rows < blocking->tile_rows && (int64_t)tile->rows * RARE_SHARE < blocking->gemm.m) ||
        (columns < blocking->tile_columns && columns * RARE_SHARE < blocking->gemm.n);
    if (!blocking->unrolled || is_rare) return (speciality){0};
    if (blocking->method == WS_BY_DOT_PRODUCTS) return (speciality){.unrolled = true};
    const ws_matrix_strides a = strides_of_a(blocking);
    return (speciality){true, a.row == 1, blocking->pack_a || a.column == 1 ? a.column : 0,
                        blocking->pack_b ? blocking->tile_columns : 0};
}

static ws_code routine_name(const emitter *e, const ws_tile *tile)
{
    const speciality fixed = speciality_for(e, tile);
    const ws_code name =
        ws_code_of("%s_%s_%dx%d_%d", e->blocking.method == WS_BY_OUTER_PRODUCTS ? "outer" : "dot", e->type,
                   tile->rows, tile->vectors, tile->last_lanes);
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

static void emit_outer_product(emitter *e, const ws_tile *tile)
{
    for (int vector = 0; vector < tile->vectors; vector++)
        ws_tile_hold(e->text, tile, ws_code_of("b%d", vector).text, "b", vector);
    for (int row = 0; row < tile->rows; row++) {
        ws_line(e->text, "const ws_t%s a%d = a[%d * a_row] - (ws_t%s){0};", e->type, row, row, e->type);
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
        emit_outer_product(e, tile);
        for (int vector = 0; trips > 1 && e->blocking.streams_b && vector < tile->vectors; vector += line)
            ws_line(e->text, "__builtin_prefetch(b + %d);", (STREAMED_LINES * line + vector) * e->lanes);
        ws_line(e->text, "a += a_column, b += b_row;");
        if (trips > 1) ws_close(e->text);
    }
    ws_close(e->text);
}

static void emit_outer_routine(emitter *e, const ws_tile *tile)
{
    const speciality fixed = speciality_for(e, tile);
    ws_open(
        e->text,
        "WS_ROUTINE void %s(const ws_%s *a, int64_t a_row, int64_t a_column, const ws_%s *b, int64_t b_row, "
        "ws_%s *c, int64_t c_row, int64_t k, int add)",
        routine_name(e, tile).text, e->type, e->type, e->type);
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

static void emit_dot_trip(emitter *e, const ws_tile *tile, int lanes)
{
    const ws_tile run = ws_tile_of(tile->dtype, tile->lanes, 1, lanes);
    for (int j = 0; j < tile->vectors; j++) {
        ws_tile_hold(e->text, &run, ws_code_of("b%d", j).text, ws_code_of("b + %d * b_column", j).text, 0);
    }
    for (int i = 0; i < tile->rows; i++) {
        ws_tile_hold(e->text, &run, ws_code_of("a%d", i).text, ws_code_of("a + %d * a_row", i).text, 0);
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
        emit_dot_trip(e, tile, tile->lanes);
        ws_line(e->text, "a += %d, b += %d;", tile->lanes, tile->lanes);
        ws_close(e->text);
    }
    ws_close(e->text);
}

static void emit_dot_routine(emitter *e, const ws_tile *tile)
{
    ws_text *text = e->text;
    ws_open(text,
            "WS_ROUTINE void %s(const ws_%s *a, int64_t a_row, const ws_%s *b, int64_t b_column, ws_%s *c, "
            "int64_t c_row, int64_t c_column, int64_t trips, int add, uintptr_t ahead, int64_t ahead_stride)",
            routine_name(e, tile).text, e->type, e->type, e->type);
    ws_tile_declare(text, tile);
    if (speciality_for(e, tile).unrolled) emit_dot_lines(e, tile);
    ws_open(text, "for (; trips > 0; trips--, a += %d, b += %d)", tile->lanes, tile->lanes);
    emit_dot_trip(e, tile, tile->lanes);
    ws_close(text);
    if (tile->last_lanes) emit_dot_trip(e, tile, tile->last_lanes);
    ws_tile_total(text, tile);
    ws_line(text, "WS_SPREAD(c, c_row, c_column, totals, %d, %d, add);", tile->rows, tile->vectors);
    ws_close(text);
}

static void require_routine(emitter *e, const ws_tile *tile)
{
    if (!claim_routine(e, routine_name(e, tile).text)) return;
    (e->blocking.method == WS_BY_OUTER_PRODUCTS ? emit_outer_routine : emit_dot_routine)(e, tile);
    ws_print(e->text, "\n");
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

/* Requires the routines for whole and last tiles, and returns an expression that picks one by i and j. */
static ws_code require_routines(emitter *e)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    int64_t m = blocking->gemm.m, n = blocking->gemm.n;
    const int64_t heights[] = {ws_min(blocking->tile_rows, m), (m - 1) % blocking->tile_rows + 1};
    const int64_t widths[] = {ws_min(blocking->tile_columns, n), (n - 1) % blocking->tile_columns + 1};
    const bool in_panels = blocking->method == WS_BY_OUTER_PRODUCTS;
    if (in_panels && blocking->pack_a) require_packer(e, blocking->tile_rows);
    if (in_panels && blocking->pack_b && blocking->gemm.b.column == 1)
        require_packer(e, blocking->tile_columns);
    ws_code choices[2];
    for (int i = 0; i < 2; i++) {
        ws_tile whole = tile_for(e, heights[i], widths[0]), last = tile_for(e, heights[i], widths[1]);
        require_routine(e, &whole);
        require_routine(e, &last);
        choices[i] = widths[0] == widths[1]
                         ? routine_name(e, &whole)
                         : ws_code_of("(j < " I64 " ? %s : %s)", n - widths[1], routine_name(e, &whole).text,
                                      routine_name(e, &last).text);
    }
    if (heights[0] == heights[1]) return choices[0];
    return ws_code_of("(i < " I64 " ? %s : %s)", m - heights[1], choices[0].text, choices[1].text);
}

static void declare_scratch(emitter *e, const char *name, int64_t elements)
{
    ws_line(e->text, "ws_%s *%s = (ws_%s *)((char *)scratch + " I64 ");", e->type, name, e->type,
            e->scratch_bytes);
    e->scratch_bytes += ws_round_up(elements * ws_dtype_bytes(e->blocking.gemm.dtype), 64);
}

static ws_code element(const char *matrix, ws_matrix_strides strides, const char *row, const char *column)
{
    return ws_code_of("%s + %s * " I64 " + %s * " I64, matrix, row, strides.row, column, strides.column);
}

/* Opens a loop over pieces of `size`, and declares how long the current one is. */
static void open_pieces(emitter *e, const char *index, const char *start, const char *end, int64_t size,
                        const char *length)
{
    ws_open(e->text, "for (int64_t %s = %s; %s < %s; %s += " I64 ")", index, start, index, end, index, size);
    if (length)
        ws_line(e->text, "const int64_t %s = %s - %s < " I64 " ? %s - %s : " I64 ";", length, end, index,
                size, end, index, size);
}

/* Panels that lay a power of two apart would compete for a few cache sets. */
static int64_t panel_elements(const emitter *e, int64_t width)
{
    const int64_t line = WS_LINE_BYTES / ws_dtype_bytes(e->blocking.gemm.dtype);
    return ws_round_up(e->blocking.k_block * width, line) + line;
}

/* Packs `depth` rows and `columns` columns of a matrix. */
static void emit_packing(emitter *e, const char *to, ws_matrix_code from, const char *columns, int64_t width)
{
    const int64_t panel = panel_elements(e, width);
    if (from.strides.column == 1) {
        ws_line(e->text, "%s(%s, " I64 ", %s, " I64 ", depth, %s);", packer_name(e, width).text, to, panel,
                from.at, from.strides.row, columns);
        return;
    }
    open_pieces(e, "at", "0", columns, width, "columns");
    ws_emit_copy(
        e->text, e->blocking.gemm.dtype,
        (ws_matrix_code){ws_code_of("%s + at / " I64 " * " I64, to, width, panel).text, {width, 1}},
        (ws_matrix_code){ws_code_of("%s + at * " I64, from.at, from.strides.column).text, from.strides},
        "depth", "columns", false);
    ws_close(e->text);
}

/* Declares a ws_ahead for an operand's next block, and returns the call that fetches one of its `shares`. */
static ws_code start_fetching(emitter *e, const char *name, ws_matrix_code block, int64_t rows,
                              int64_t columns, int64_t shares)
{
    const int64_t bytes = ws_dtype_bytes(e->blocking.gemm.dtype);
    const bool by_rows = block.strides.column == 1;
    const int64_t runs = by_rows ? rows : columns, length = (by_rows ? columns : rows) * bytes;
    const int64_t stride = (by_rows ? block.strides.row : block.strides.column) * bytes;
    const int64_t lines = ws_ceil_div(length, WS_LINE_BYTES) + (stride % WS_LINE_BYTES && stride > length);
    ws_line(e->text, "ws_ahead %s = {(uintptr_t)(%s), 0};", name, block.at);
    return ws_code_of("ws_fetch(&%s, " I64 ", " I64 ", " I64 ");", name, ws_ceil_div(runs * lines, shares),
                      lines, stride);
}

static ws_code start_fetching_b(emitter *e)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    if (!blocking->fetch_b) return (ws_code){""};
    const ws_code next =
        ws_code_of("k + depth < " I64 " ? %s : %s", p->k, element("b", p->b, "(k + depth)", "block").text,
                   element("b", p->b, "0", "(block + width)").text);
    return start_fetching(
        e, "next_b", (ws_matrix_code){next.text, p->b}, blocking->k_block, blocking->n_block,
        ws_ceil_div(p->m, blocking->tile_rows) * ws_ceil_div(blocking->n_block, blocking->tile_columns));
}

static ws_code start_fetching_a(emitter *e)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    if (!blocking->fetch_a) return (ws_code){""};
    const ws_code next = ws_code_of("top + height < " I64 " ? %s : a + (k + depth) %% " I64 " * " I64, p->m,
                                    element("a", p->a, "(top + height)", "k").text, p->k, p->a.column);
    return start_fetching(e, "next_a", (ws_matrix_code){next.text, p->a}, blocking->m_block,
                          blocking->k_block,
                          ws_ceil_div(blocking->m_block, blocking->tile_rows) *
                              ws_ceil_div(blocking->n_block, blocking->tile_columns));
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
static void emit_outer_loops(emitter *e, const char *routine)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    const ws_matrix_strides a = strides_of_a(blocking), b = strides_of_b(blocking);
    const ws_matrix_strides c =
        blocking->pack_c
            ? (ws_matrix_strides){ws_round_up(blocking->n_block, e->lanes) + 3 * (int64_t)e->lanes, 1}
            : p->c;
    const int64_t a_panel = panel_elements(e, blocking->tile_rows),
                  b_panel = panel_elements(e, blocking->tile_columns);
    if (blocking->pack_a)
        declare_scratch(e, "packed_a", a_panel * ws_ceil_div(blocking->m_block, blocking->tile_rows));
    if (blocking->pack_b)
        declare_scratch(e, "packed_b", b_panel * ws_ceil_div(blocking->n_block, blocking->tile_columns));
    if (blocking->pack_c) declare_scratch(e, "packed_c", p->m * c.row);
    const ws_code a_at =
        blocking->pack_a ? ws_code_of("packed_a + (i - top) / " I64 " * " I64, blocking->tile_rows, a_panel)
                         : element("a", a, "i", "k");
    const ws_code b_at = blocking->pack_b ? ws_code_of("packed_b + (j - block) / " I64 " * " I64,
                                                       blocking->tile_columns, b_panel)
                                          : element("b", b, "k", "j");

    open_pieces(e, "block", "0", ws_code_of(I64, p->n).text, blocking->n_block, "width");
    open_pieces(e, "k", "0", ws_code_of(I64, p->k).text, blocking->k_block, "depth");
    if (blocking->pack_b)
        emit_packing(e, "packed_b", (ws_matrix_code){element("b", p->b, "k", "block").text, p->b}, "width",
                     blocking->tile_columns);
    const ws_code fetch_b = start_fetching_b(e);
    open_pieces(e, "top", "0", ws_code_of(I64, p->m).text, blocking->m_block, "height");
    if (blocking->pack_a)
        emit_packing(e, "packed_a",
                     (ws_matrix_code){element("a", p->a, "top", "k").text, {p->a.column, p->a.row}}, "height",
                     blocking->tile_rows);
    const ws_code fetch_a = start_fetching_a(e);
    open_tiles(e);
    if (blocking->fetch_a) ws_line(e->text, "%s", fetch_a.text);
    if (blocking->fetch_b) ws_line(e->text, "%s", fetch_b.text);
    ws_line(e->text, "%s(%s, " I64 ", " I64 ", %s, " I64 ", %s, " I64 ", depth, %s);", routine, a_at.text,
            a.row, a.column, b_at.text, b.row,
            element(blocking->pack_c ? "packed_c - block" : "c", c, "i", "j").text, c.row,
            p->accumulate && !blocking->pack_c ? "1" : "k > 0");
    ws_close_levels(e->text, 4);
    if (blocking->pack_c)
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){element("c", p->c, "0", "block").text, p->c},
                     (ws_matrix_code){"packed_c", c}, ws_code_of(I64, p->m).text, "width", p->accumulate);
    ws_close(e->text);
}

static void emit_dot_loops(emitter *e, const char *routine)
{
    const ws_gemm_blocking *blocking = &e->blocking;
    const ws_gemm *p = &blocking->gemm;
    const int64_t run = ws_round_up(p->k, e->lanes), shares = ws_ceil_div(p->m, blocking->tile_rows);
    const ws_matrix_strides a = blocking->pack_a ? (ws_matrix_strides){run, 1} : p->a;
    const ws_matrix_strides b = blocking->pack_b ? (ws_matrix_strides){1, run} : p->b;
    const ws_code m = ws_code_of(I64, p->m), n = ws_code_of(I64, p->n), k = ws_code_of(I64, p->k);
    if (blocking->pack_a) {
        declare_scratch(e, "packed_a", p->m * run);
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){"packed_a", a}, (ws_matrix_code){"a", p->a}, m.text,
                     k.text, false);
    }
    if (blocking->pack_b) {
        declare_scratch(e, "packed_b", p->n * run);
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){"packed_b", b}, (ws_matrix_code){"b", p->b}, k.text,
                     n.text, false);
    }
    open_pieces(e, "j", "0", n.text, blocking->tile_columns, NULL);
    ws_line(e->text, "const ws_%s *columns = %s + j * " I64 ";", e->type, blocking->pack_b ? "packed_b" : "b",
            b.column);
    open_pieces(e, "i", "0", m.text, blocking->tile_rows, NULL);
    /* Each tile of rows fetches its share of the next columns. */
    ws_line(e->text, "const uintptr_t ahead = (uintptr_t)(columns + " I64 " + i / " I64 " * " I64 ");",
            blocking->tile_columns * b.column, blocking->tile_rows, p->k / shares);
    ws_line(e->text,
            "%s(%s + i * " I64 ", " I64 ", columns, " I64 ", %s, " I64 ", " I64 ", " I64 ", %d, ahead, " I64
            ");",
            routine, blocking->pack_a ? "packed_a" : "a", a.row, a.row, b.column,
            element("c", p->c, "i", "j").text, p->c.row, p->c.column, p->k / e->lanes, p->accumulate,
            ws_ceil_div(WS_LINE_BYTES, shares));
    ws_close_levels(e->text, 2);
}

static void emit_onednn_attempt(emitter *e, const ws_gemm *p)
{
    e->set->calls_onednn = true;
    bool a_by_rows = p->a.column == 1, b_by_rows = p->b.column == 1;
    ws_line(e->text,
            "if (onednn && !onednn->sgemm('%c', '%c', " I64 ", " I64 ", " I64 ", 1, %s, " I64 ", %s, " I64
            ", %d, c, " I64 ")) return;",
            a_by_rows ? 'N' : 'T', b_by_rows ? 'N' : 'T', p->m, p->n, p->k, e->blocking.swapped ? "b" : "a",
            a_by_rows ? p->a.row : p->a.column, e->blocking.swapped ? "a" : "b",
            b_by_rows ? p->b.row : p->b.column, p->accumulate, p->c.row);
}

void ws_require_tiles(ws_text *text, ws_routine_set *set)
{
    if (set->has_tiles) return;
    set->has_tiles = true;
    ws_print(text, "#define WS_TILE_BYTES %d\n%s\n", ws_vector_unit_for(set->vector_bytes, WS_U8).lanes,
             ws_prelude_tile);
}

static void emit_function(emitter *e, int number, const ws_gemm *p)
{
    bool empty = !p->m || !p->n || !p->k;
    ws_require_tiles(e->text, e->set);
    ws_code routine = empty ? (ws_code){""} : require_routines(e);
    ws_line(e->text, "/* " I64 " x " I64 " by " I64 " x " I64 " */", p->m, p->k, p->k, p->n);
    ws_open(e->text,
            "WS_ROUTINE void gemm_%d(const ws_%s *%s, const ws_%s *%s, ws_%s *c, void *scratch, "
            "const ws_onednn *onednn)",
            number, e->type, e->blocking.swapped ? "b" : "a", e->type, e->blocking.swapped ? "a" : "b",
            e->type);
    if (ws_prefers_onednn(p)) emit_onednn_attempt(e, p);
    if (!empty)
        (e->blocking.method == WS_BY_OUTER_PRODUCTS ? emit_outer_loops : emit_dot_loops)(e, routine.text);
    else if (!p->accumulate)
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){"c", p->c},
                     (ws_matrix_code){ws_code_of("&(ws_%s){0}", e->type).text, {0, 0}},
                     ws_code_of(I64, p->m).text, ws_code_of(I64, p->n).text, false);
    ws_close(e->text);
    ws_print(e->text, "\n");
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
    int number = (int)set->gemms.count;
    emit_function(&e, number, gemm);
    ws_routine function = {number, (size_t)e.scratch_bytes};
    if (!WS_PUSH(set->gemms, (ws_emitted_gemm){*gemm, function})) text->failed = true;
    return function;
}

void ws_routine_set_free(ws_routine_set *set)
{
    free(set->gemms.items);
    free(set->slidings.items);
    ws_function_set_free(&set->helpers);
    *set = (ws_routine_set){0};
}
