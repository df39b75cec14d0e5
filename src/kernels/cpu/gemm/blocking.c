#include "kernels/cpu/gemm/blocking.h"

#include <stdlib.h>

enum {
    MAX_TILE_ROWS = 8,     /* each row's address takes an integer register */
    SUMS_IN_FLIGHT = 8,    /* two multiply-adds start in a cycle, and each takes four */
    NEAR_BYTES = 32 << 10, /* fits the first-level cache */
    BLOCK_VECTORS = 4096,  /* stay in the second-level cache beside the next block, a and c */
    SHALLOW_BLOCK = 128,
    DEEP_BLOCK = 256,
    STREAM_BYTES = 2048,    /* the processor learns to fetch along a row as long as this */
    ALIASING_BYTES = 2048,  /* rows that lie a multiple of this apart share a few cache sets */
    LONG_PRODUCT = 1 << 16, /* multiply-adds */
    MAX_EDGE_VECTORS = 4,   /* each width of an edge takes a routine */
    FEW_ROWS = 24,          /* too few to pay for packing b */
    STREAMED_ROWS = 16,     /* of an unpacked b, read side by side */
};

/* The size of the fewest, most even pieces of at most `limit` that cover `total`. */
static int64_t even_piece(int64_t total, int64_t limit)
{
    return ws_parts(total, ws_parts(total, ws_max(limit, 1)));
}

static ws_matrix_strides typical_strides(ws_matrix_strides strides)
{
    return (ws_matrix_strides){ws_typical(strides.row), ws_typical(strides.column)};
}

/* What estimates are made for. */
static ws_gemm typical_gemm(const ws_gemm *p)
{
    return (ws_gemm){p->dtype,
                     ws_typical(p->m),
                     ws_typical(p->n),
                     ws_typical(p->k),
                     typical_strides(p->a),
                     typical_strides(p->b),
                     typical_strides(p->c),
                     p->accumulate,
                     p->calls,
                     p->in_order};
}

static ws_matrix_strides flipped(ws_matrix_strides strides)
{
    return (ws_matrix_strides){strides.column, strides.row};
}

/* The stride along a size of one is free to choose. */
static ws_matrix_strides densest(ws_matrix_strides strides, int64_t rows, int64_t columns)
{
    return (ws_matrix_strides){rows == 1 ? 1 : strides.row, columns == 1 ? 1 : strides.column};
}

static ws_gemm_blocking start_blocking(const ws_gemm *p, ws_gemm_method method, bool swapped)
{
    ws_matrix_strides a = densest(p->a, p->m, p->k), b = densest(p->b, p->k, p->n),
                      c = densest(p->c, p->m, p->n);
    ws_gemm gemm = {p->dtype, p->m, p->n, p->k, a, b, c, p->accumulate, p->calls, p->in_order};
    if (swapped)
        gemm = (ws_gemm){p->dtype,   p->n,       p->m,          p->k,     flipped(b),
                         flipped(a), flipped(c), p->accumulate, p->calls, p->in_order};
    const ws_gemm t = typical_gemm(p);
    return (ws_gemm_blocking){
        .method = method,
        .swapped = swapped,
        .gemm = gemm,
        .tile_rows = 1,
        .tile_columns = 1,
        .unrolled = (double)t.m * (double)t.n * (double)t.k * (double)ws_max(t.calls, 1) >= LONG_PRODUCT};
}

static double copy_cycles(ws_matrix_strides from, int64_t rows, int64_t columns, int lanes)
{
    double vectors = (double)ws_ceil_div(columns, lanes);
    if (from.column == 1) return 1.5 * (double)rows * vectors;
    if (from.row != 1) return 1.5 * (double)rows * (double)columns;
    return 4 * (double)ws_round_up(rows, lanes) * vectors;
}

/* One trip along k of a tile that holds `sums` vectors. */
static double trip_cycles(int64_t sums, int64_t loads)
{
    return (double)ws_max(ws_max(sums, SUMS_IN_FLIGHT), loads + loads / 4) / 2 + 0.1 * (double)loads;
}

/* How tiles cover one side of a product: with some of each of two lengths. */
typedef struct {
    int64_t lengths[2];
    double counts[2];
} cover;

/* A side that varies ends in a tile that is half empty on average. */
static cover cover_of(int64_t size, int64_t tile)
{
    if (ws_varies(size))
        return (cover){{tile}, {((double)ws_typical(size) + (double)(tile - 1) / 2) / (double)tile}};
    const int64_t whole = size / tile;
    return (cover){{tile, size % tile}, {(double)whole, size % tile > 0}};
}

/* Sums trip_cycles over the tiles, where a column is one register wide. */
static double sweep_cycles(cover down, cover across)
{
    double cycles = 0;
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 2; j++)
            cycles += down.counts[i] * across.counts[j] *
                      trip_cycles(down.lengths[i] * across.lengths[j], down.lengths[i] + across.lengths[j]);
    return cycles;
}

/* Sets the tile, in rows and registers, that sweeps fastest, and returns its cycles for one trip along k. */
static double choose_tile(ws_gemm_blocking *blocking, int64_t columns, int registers)
{
    const int64_t rows = ws_typical(blocking->gemm.m);
    const int64_t most_columns = ws_min(ws_typical(columns), ws_varies(columns) ? MAX_EDGE_VECTORS : 8);
    double best = 0;
    for (int64_t height = ws_min(rows, MAX_TILE_ROWS); height > 0; height--) {
        int64_t widest = ws_min(most_columns, (registers - 1) / (height + 1));
        for (int64_t width = widest; width > 0; width--) {
            const cover down = cover_of(blocking->gemm.m, height), across = cover_of(columns, width);
            /* An uneven cover needs more routines, and each takes time to build. */
            double uneven = 1 + 0.005 * (down.counts[1] + across.counts[1]);
            double cycles = sweep_cycles(down, across) * uneven;
            if (blocking->method == WS_BY_OUTER_PRODUCTS && rows <= FEW_ROWS)
                cycles *= 1 + 0.05 * (double)ws_ceil_div(rows, height); /* each pass reads b where it lies */
            if (blocking->method == WS_BY_OUTER_PRODUCTS && rows > FEW_ROWS)
                cycles *= 1 + 0.2 / (double)height; /* b comes from the second-level cache */
            if (best > 0 && cycles >= best) continue;
            best = cycles;
            blocking->tile_rows = height;
            blocking->tile_columns = width;
        }
    }
    return best;
}

static bool is_worth_fetching(ws_matrix_strides strides, int64_t bytes)
{
    return bytes > NEAR_BYTES && ws_min(strides.row, strides.column) == 1;
}

static void choose_blocks(ws_gemm_blocking *blocking, ws_vector_unit unit)
{
    const ws_gemm *exact = &blocking->gemm, typical = typical_gemm(exact), *p = &typical;
    const int64_t bytes = ws_dtype_bytes(p->dtype);
    const int64_t block_bytes = bytes * unit.lanes * BLOCK_VECTORS;
    const bool b_is_far =
        p->k * llabs(p->b.row) * bytes > NEAR_BYTES && llabs(p->b.row) > blocking->tile_columns;
    blocking->pack_b = p->b.column != 1 || (b_is_far && p->m > FEW_ROWS);
    blocking->streams_b = !blocking->pack_b && b_is_far && p->n * bytes >= STREAM_BYTES;

    /* Shallow blocks are on their way sooner, but pass over c more often. */
    const bool c_stays = p->m * ws_min(p->n * bytes, block_bytes / SHALLOW_BLOCK) <= 2 * block_bytes;
    const int64_t deepest = blocking->streams_b             ? STREAMED_ROWS
                            : !blocking->pack_b && b_is_far ? 2 * STREAMED_ROWS
                            : c_stays                       ? SHALLOW_BLOCK
                                                            : DEEP_BLOCK;
    blocking->k_block =
        p->in_order ? exact->k : ws_smaller(ws_padded(even_piece(exact->k, deepest), unit.lanes), exact->k);
    const int64_t depth = ws_typical(blocking->k_block);
    const int64_t panels = even_piece(ws_parts(exact->n, blocking->tile_columns),
                                      block_bytes / (depth * blocking->tile_columns * bytes));
    blocking->n_block = ws_smaller(ws_times(panels, blocking->tile_columns), exact->n);
    blocking->pack_a = p->a.row == 1 && p->m > 1 && ws_typical(blocking->n_block) > blocking->tile_columns &&
                       depth * llabs(p->a.column) * bytes > NEAR_BYTES;
    blocking->pack_c =
        p->c.column != 1 || (blocking->streams_b && p->m > 2 && p->c.row * bytes % ALIASING_BYTES == 0);

    blocking->fetch_b = !blocking->streams_b && is_worth_fetching(p->b, p->k * p->n * bytes) &&
                        (depth < p->k || ws_typical(blocking->n_block) < p->n);
    blocking->fetch_a = is_worth_fetching(p->a, p->m * p->k * bytes) && p->m > FEW_ROWS;
    blocking->m_block = blocking->tile_rows * (p->a.row == 1 || !blocking->fetch_a ? 8 : 2);
    if (!ws_varies(exact->m)) blocking->m_block = ws_min(blocking->m_block, p->m);
}

static ws_gemm_blocking by_outer_products(const ws_gemm *gemm, ws_vector_unit unit, bool swapped)
{
    ws_gemm_blocking blocking = start_blocking(gemm, WS_BY_OUTER_PRODUCTS, swapped);
    const ws_gemm typical = typical_gemm(&blocking.gemm), *p = &typical;
    int64_t vectors = ws_parts(blocking.gemm.n, unit.lanes);
    blocking.cycles = choose_tile(&blocking, vectors, unit.registers) * (double)p->k +
                      (double)p->m * (double)ws_ceil_div(p->n, unit.lanes);
    blocking.tile_columns *= unit.lanes;
    choose_blocks(&blocking, unit);
    if (blocking.pack_b) blocking.cycles += copy_cycles(p->b, p->k, p->n, unit.lanes);
    if (blocking.pack_c) blocking.cycles += 1.5 * copy_cycles(p->c, p->m, p->n, unit.lanes);
    return blocking;
}

/* The columns of b are read once, so a should be the smaller operand. */
static ws_gemm_blocking by_dot_products(const ws_gemm *gemm, ws_vector_unit unit)
{
    ws_gemm_blocking blocking =
        start_blocking(gemm, WS_BY_DOT_PRODUCTS, ws_typical(gemm->m) > ws_typical(gemm->n));
    const ws_gemm typical = typical_gemm(&blocking.gemm), *p = &typical;
    double sums = (double)p->m * (double)p->n;
    blocking.cycles =
        choose_tile(&blocking, blocking.gemm.n, unit.registers) * (double)ws_ceil_div(p->k, unit.lanes);
    if (p->m * p->k * ws_dtype_bytes(p->dtype) > NEAR_BYTES) blocking.cycles *= 1.15;
    if (p->m > FEW_ROWS) blocking.cycles *= 1.15;
    blocking.cycles += 3 * sums;
    blocking.pack_a = p->a.column != 1;
    blocking.pack_b = p->b.row != 1;
    if (blocking.pack_a) blocking.cycles += copy_cycles(p->a, p->m, p->k, unit.lanes);
    if (blocking.pack_b) blocking.cycles += copy_cycles(flipped(p->b), p->n, p->k, unit.lanes);
    return blocking;
}

ws_gemm_blocking ws_choose_gemm_blocking(const ws_gemm *gemm, ws_vector_unit unit)
{
    ws_gemm_blocking best = by_outer_products(gemm, unit, false);
    const ws_gemm_blocking others[] = {by_outer_products(gemm, unit, true), by_dot_products(gemm, unit)};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        if (others[i].cycles < best.cycles && !(gemm->in_order && others[i].method == WS_BY_DOT_PRODUCTS))
            best = others[i];
    return best;
}
