/* A product is a few loops around routines that each compute one register tile. Routines take their strides
 * as arguments, so that a file's products share them and a further product costs little to build. */
#include "kernels/cpu/product.h"

#include <stdlib.h>

#include "kernels/cpu/product_plan.h"

typedef struct {
    ws_text *text;
    ws_product_set *set;
    ws_product_plan plan;
    const char *type;
    int lanes;
    int64_t scratch_bytes;
} emitter;

/* The tile's `vectors` count columns for dot products, and its `last_lanes` are those of the last step. */
static ws_tile tile_for(const emitter *e, int64_t rows, int64_t columns)
{
    const ws_product *p = &e->plan.product;
    if (e->plan.method == WS_BY_OUTER_PRODUCTS) return ws_tile_of(p->dtype, e->lanes, rows, columns);
    return (ws_tile){p->dtype, e->lanes, (int)rows, (int)columns, (int)(p->k % e->lanes)};
}

static ws_code routine_name(const emitter *e, const ws_tile *tile)
{
    return ws_code_of("%s_%s_%dx%d_%d%s", e->plan.method == WS_BY_OUTER_PRODUCTS ? "outer" : "dot", e->type,
                      tile->rows, tile->vectors, tile->last_lanes, e->plan.prefetch ? "_ahead" : "");
}

static void emit_outer_routine(emitter *e, const ws_tile *tile)
{
    ws_open(
        e->text,
        "WS_ROUTINE void %s(const ws_%s *a, int64_t a_row, int64_t a_column, const ws_%s *b, int64_t b_row, "
        "ws_%s *c, int64_t c_row, int64_t k, int add)",
        routine_name(e, tile).text, e->type, e->type, e->type);
    ws_tile_declare(e->text, tile);
    ws_open(e->text, "for (; k > 0; k--, a += a_column, b += b_row)");
    ws_tile_add_outer(e->text, tile, "a", "a_row", "b");
    for (int vector = 0; e->plan.prefetch && vector < tile->vectors; vector++)
        ws_line(e->text, "__builtin_prefetch(b + %d);", (vector + tile->vectors) * e->lanes);
    ws_close(e->text);
    ws_tile_finish(e->text, tile, "c", "c_row", "add");
    ws_close(e->text);
}

static void emit_dot_step(emitter *e, const ws_tile *tile, int lanes)
{
    const ws_tile run = ws_tile_of(tile->dtype, tile->lanes, 1, lanes);
    for (int j = 0; j < tile->vectors; j++) {
        ws_tile_hold(e->text, &run, ws_code_of("b%d", j).text, ws_code_of("b + %d * b_column", j).text, 0);
    }
    for (int i = 0; i < tile->rows; i++) {
        ws_tile_hold(e->text, &run, ws_code_of("a%d", i).text, ws_code_of("a + %d * a_row", i).text, 0);
        for (int j = 0; j < tile->vectors; j++)
            ws_line(e->text, "c%d_%d += a%d * b%d;", i, j, i, j);
    }
}

static void emit_dot_routine(emitter *e, const ws_tile *tile)
{
    ws_text *text = e->text;
    ws_open(text,
            "WS_ROUTINE void %s(const ws_%s *a, int64_t a_row, const ws_%s *b, int64_t b_column, ws_%s *c, "
            "int64_t c_row, int64_t c_column, int64_t steps, int add)",
            routine_name(e, tile).text, e->type, e->type, e->type);
    ws_tile_declare(text, tile);
    ws_open(text, "for (; steps > 0; steps--, a += %d, b += %d)", tile->lanes, tile->lanes);
    emit_dot_step(e, tile, tile->lanes);
    ws_close(text);
    if (tile->last_lanes) emit_dot_step(e, tile, tile->last_lanes);
    ws_tile_total(text, tile);
    ws_line(text, "ws_copy_elements_%s(c, c_row, c_column, totals, %d, 1, %d, %d, add);", e->type,
            tile->vectors, tile->rows, tile->vectors);
    ws_close(text);
}

static void require_routine(emitter *e, const ws_tile *tile)
{
    uint32_t key = (uint32_t)e->plan.prefetch << 29 | (uint32_t)e->plan.method << 28 |
                   (uint32_t)tile->dtype << 24 | (uint32_t)tile->rows << 16 | (uint32_t)tile->vectors << 8 |
                   (uint32_t)tile->last_lanes;
    for (size_t i = 0; i < e->set->routines.count; i++)
        if (e->set->routines.items[i] == key) return;
    if (!WS_PUSH(e->set->routines, key)) e->text->failed = true;
    (e->plan.method == WS_BY_OUTER_PRODUCTS ? emit_outer_routine : emit_dot_routine)(e, tile);
    ws_print(e->text, "\n");
}

/* Requires the routines for whole and last tiles, and returns an expression that picks one by i and j. */
static ws_code require_routines(emitter *e)
{
    const ws_product_plan *plan = &e->plan;
    int64_t m = plan->product.m, n = plan->product.n;
    const int64_t heights[] = {ws_least(plan->tile_rows, m), (m - 1) % plan->tile_rows + 1};
    const int64_t widths[] = {ws_least(plan->tile_columns, n), (n - 1) % plan->tile_columns + 1};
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
    e->scratch_bytes += ws_padded(elements * (int64_t)ws_dtypes[e->plan.product.dtype].bytes, 64);
}

static ws_code element(const char *matrix, ws_matrix_strides strides, const char *row, const char *column)
{
    return ws_code_of("%s + %s * " I64 " + %s * " I64, matrix, row, strides.row, column, strides.column);
}

static void declare_length(emitter *e, const char *name, const char *index, const char *end, int64_t size)
{
    ws_line(e->text, "const int64_t %s = %s - %s < " I64 " ? %s - %s : " I64 ";", name, end, index, size, end,
            index, size);
}

/* Opens a loop over pieces of `size`, and declares how long the current one is. */
static void open_pieces(emitter *e, const char *index, const char *start, const char *end, int64_t size,
                        const char *length)
{
    ws_open(e->text, "for (int64_t %s = %s; %s < %s; %s += " I64 ")", index, start, index, end, index, size);
    if (length) declare_length(e, length, index, end, size);
}

/* A block of b stays in the second-level cache, as panels one tile wide, while rows of a pass over it. */
static void emit_outer_loops(emitter *e, const char *routine)
{
    const ws_product_plan *plan = &e->plan;
    const ws_product *p = &plan->product;
    const ws_matrix_strides a = plan->pack_a ? (ws_matrix_strides){1, plan->m_block} : p->a;
    const ws_matrix_strides b = plan->pack_b ? (ws_matrix_strides){plan->tile_columns, 1} : p->b;
    const ws_matrix_strides c =
        plan->pack_c ? (ws_matrix_strides){ws_padded(plan->n_block, e->lanes), 1} : p->c;
    if (plan->pack_a) declare_scratch(e, "packed_a", plan->k_block * a.column);
    if (plan->pack_b) declare_scratch(e, "packed_b", plan->k_block * ws_padded(plan->n_block, b.row));
    if (plan->pack_c) declare_scratch(e, "packed_c", p->m * c.row);
    const ws_code a_at = element("a", p->a, "i", "k"), b_at = element("b", p->b, "k", "j");
    const ws_code panel = ws_code_of("packed_b + (j - block) * " I64, plan->k_block);

    open_pieces(e, "block", "0", ws_code_of(I64, p->n).text, plan->n_block, "width");
    open_pieces(e, "k", "0", ws_code_of(I64, p->k).text, plan->k_block, "depth");
    if (plan->pack_b) {
        open_pieces(e, "j", "block", "block + width", plan->tile_columns, "columns");
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){panel.text, b}, (ws_matrix_code){b_at.text, p->b},
                     "depth", "columns", false);
        ws_close(e->text);
    }
    open_pieces(e, "i", "0", ws_code_of(I64, p->m).text, plan->tile_rows, NULL);
    if (plan->pack_a) {
        ws_open(e->text, "if (i %% " I64 " == 0)", plan->m_block);
        declare_length(e, "rows", "i", ws_code_of(I64, p->m).text, plan->m_block);
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){"packed_a", a}, (ws_matrix_code){a_at.text, p->a},
                     "rows", "depth", false);
        ws_close(e->text);
    }
    open_pieces(e, "j", "block", "block + width", plan->tile_columns, NULL);
    ws_line(e->text, "%s(%s, " I64 ", " I64 ", %s, " I64 ", %s, " I64 ", depth, %s);", routine,
            plan->pack_a ? ws_code_of("packed_a + i %% " I64, plan->m_block).text : a_at.text, a.row,
            a.column, plan->pack_b ? panel.text : b_at.text, b.row,
            element(plan->pack_c ? "packed_c - block" : "c", c, "i", "j").text, c.row,
            p->accumulate && !plan->pack_c ? "1" : "k > 0");
    for (int loop = 0; loop < 3; loop++)
        ws_close(e->text);
    if (plan->pack_c)
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){element("c", p->c, "0", "block").text, p->c},
                     (ws_matrix_code){"packed_c", c}, ws_code_of(I64, p->m).text, "width", p->accumulate);
    ws_close(e->text);
}

static void emit_dot_loops(emitter *e, const char *routine)
{
    const ws_product_plan *plan = &e->plan;
    const ws_product *p = &plan->product;
    const int64_t padded_k = ws_padded(p->k, e->lanes);
    const ws_matrix_strides a = plan->pack_a ? (ws_matrix_strides){padded_k, 1} : p->a;
    const ws_matrix_strides b = plan->pack_b ? (ws_matrix_strides){1, padded_k} : p->b;
    const ws_code m = ws_code_of(I64, p->m), n = ws_code_of(I64, p->n), k = ws_code_of(I64, p->k);
    if (plan->pack_a) {
        declare_scratch(e, "packed_a", p->m * padded_k);
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){"packed_a", a}, (ws_matrix_code){"a", p->a}, m.text,
                     k.text, false);
    }
    if (plan->pack_b) {
        declare_scratch(e, "packed_b", p->n * padded_k);
        ws_emit_copy(e->text, p->dtype, (ws_matrix_code){"packed_b", b}, (ws_matrix_code){"b", p->b}, k.text,
                     n.text, false);
    }
    open_pieces(e, "j", "0", n.text, plan->tile_columns, NULL);
    open_pieces(e, "i", "0", m.text, plan->tile_rows, NULL);
    ws_line(e->text,
            "%s(%s + i * " I64 ", " I64 ", %s + j * " I64 ", " I64 ", %s, " I64 ", " I64 ", " I64 ", %d);",
            routine, plan->pack_a ? "packed_a" : "a", a.row, a.row, plan->pack_b ? "packed_b" : "b", b.column,
            b.column, element("c", p->c, "i", "j").text, p->c.row, p->c.column, p->k / e->lanes,
            p->accumulate);
    ws_close(e->text);
    ws_close(e->text);
}

static void emit_onednn_attempt(emitter *e, const ws_product *p)
{
    bool a_by_rows = p->a.column == 1, b_by_rows = p->b.column == 1;
    ws_line(e->text,
            "if (onednn && !onednn->sgemm('%c', '%c', " I64 ", " I64 ", " I64 ", 1, %s, " I64 ", %s, " I64
            ", %d, c, " I64 ")) return;",
            a_by_rows ? 'N' : 'T', b_by_rows ? 'N' : 'T', p->m, p->n, p->k, e->plan.swapped ? "b" : "a",
            a_by_rows ? p->a.row : p->a.column, e->plan.swapped ? "a" : "b",
            b_by_rows ? p->b.row : p->b.column, p->accumulate, p->c.row);
}

static void emit_function(emitter *e, int number, const ws_product *p)
{
    bool empty = !p->m || !p->n || !p->k;
    ws_require_tiles(e->text, e->set);
    ws_code routine = empty ? (ws_code){""} : require_routines(e);
    ws_line(e->text, "/* " I64 " x " I64 " by " I64 " x " I64 " */", p->m, p->k, p->k, p->n);
    ws_open(e->text,
            "WS_ROUTINE void product_%d(const ws_%s *%s, const ws_%s *%s, ws_%s *c, void *scratch, "
            "const ws_onednn *onednn)",
            number, e->type, e->plan.swapped ? "b" : "a", e->type, e->plan.swapped ? "a" : "b", e->type);
    if (ws_prefers_onednn(p)) emit_onednn_attempt(e, p);
    if (!empty)
        (e->plan.method == WS_BY_OUTER_PRODUCTS ? emit_outer_loops : emit_dot_loops)(e, routine.text);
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

static bool same_product(const ws_product *x, const ws_product *y)
{
    return x->dtype == y->dtype && x->m == y->m && x->n == y->n && x->k == y->k &&
           x->accumulate == y->accumulate && same_strides(x->a, y->a) && same_strides(x->b, y->b) &&
           same_strides(x->c, y->c);
}

ws_product_function ws_emit_product(ws_text *text, ws_product_set *set, const ws_product *product)
{
    for (size_t i = 0; i < set->products.count; i++)
        if (same_product(&set->products.items[i].product, product)) return set->products.items[i].function;

    ws_vector_unit unit = ws_vector_unit_for(set->vector_bytes, product->dtype);
    emitter e = {.text = text, .set = set, .type = ws_dtypes[product->dtype].name, .lanes = unit.lanes};
    if (product->m && product->n && product->k) e.plan = ws_plan_product(product, unit);
    int number = (int)set->products.count;
    emit_function(&e, number, product);
    ws_product_function function = {number, (size_t)e.scratch_bytes};
    if (!WS_PUSH(set->products, (ws_emitted_product){*product, function})) text->failed = true;
    return function;
}

void ws_product_set_free(ws_product_set *set)
{
    free(set->products.items);
    free(set->slidings.items);
    free(set->routines.items);
    *set = (ws_product_set){0};
}
