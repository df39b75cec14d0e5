/* The loops over time of RECUR and RECUR_BACK, whose operands and sections ir/recurrent.h describes. It
 * follows elementary.h, driver.h and tile.h, once for each dtype, whose name WS_TYPED appends.
 *
 * Each step multiplies a few rows by the weight, which is packed once, and takes them through the cell. The
 * threads divide either the batch, and then never wait for each other, or the width, and then meet after each
 * step. Every sum adds its terms in the same order either way. */
#ifndef WS_PRELUDE_RECURRENT_H
#define WS_PRELUDE_RECURRENT_H

enum {
    WS_CACHED_WEIGHT = 1 << 18, /* bytes that stay in a core's own cache from step to step */
    WS_ROWS_FOR_A_WEIGHT = 24,  /* that repay one thread's reading all of a larger weight */
    WS_WORK_TO_MEET = 1 << 16,  /* multiplications in a step that repay a barrier */
    WS_ROWS_TO_PACK = 12,       /* fewer are quicker with the weight as it lies */
    WS_TILE_ROWS = 6,
};

typedef struct {
    int64_t gates, states, saved, width;
    int reversed, has_own_share;
    int64_t rows_at_once; /* whose products fit in scratch */
    int64_t rows, batch;
    const int64_t *counts; /* or NULL, and then `steps` is left to ws_check_steps */
    int64_t steps;
} ws_layer;

/* One thread's share: some sequences, and some panels of the width with their columns. */
typedef struct {
    int64_t first_sequence, end_sequence, first_panel, panels, first_column, columns;
    int by_width, packs;
} ws_share;

WS_INLINE int64_t ws_count_at(const ws_layer *layer, int64_t step)
{
    return step < 0 || step >= layer->steps ? 0 : layer->counts ? layer->counts[step] : layer->batch;
}

/* Whether the counts are valid. */
WS_ROUTINE int ws_check_steps(ws_layer *layer)
{
    if (!layer->counts) layer->steps = layer->rows / layer->batch;
    int64_t rows = 0, most = layer->batch;
    for (int64_t step = 0; step < layer->steps; step++) {
        const int64_t count = ws_count_at(layer, step);
        if (count < 1 || count > most) return 0;
        rows += most = count;
    }
    return rows == layer->rows && ws_count_at(layer, 0) == layer->batch;
}

/* How many sequences hold this many of the rows. The first ones are the longest. */
WS_ROUTINE int64_t ws_sequences_holding(const ws_layer *layer, int64_t wanted)
{
    int64_t sequences = 0;
    for (int64_t rows = 0, length = layer->steps; rows < wanted; sequences++) {
        while (ws_count_at(layer, length - 1) <= sequences)
            length--;
        rows += length;
    }
    return sequences;
}

WS_ROUTINE ws_share ws_share_of(const ws_layer *layer, const ws_worker *worker, int64_t panel, int64_t bytes)
{
    const int64_t thread = worker->thread, threads = worker->threads, width = layer->width;
    const int64_t panels = (width + panel - 1) / panel, weight = layer->gates * width * width;
    const int64_t usual_rows = layer->rows / layer->steps;
    const int is_cached = weight * bytes <= WS_CACHED_WEIGHT;
    ws_share share = {.end_sequence = layer->batch, .panels = panels, .columns = width};
    share.packs = width % panel || (layer->rows > WS_ROWS_TO_PACK && (is_cached || usual_rows > 1));
    share.by_width = threads > 1 && usual_rows < threads * (is_cached ? 2 : WS_ROWS_FOR_A_WEIGHT) &&
                     usual_rows * weight >= WS_WORK_TO_MEET * threads;
    if (share.by_width) {
        share.first_panel = panels * thread / threads;
        share.panels = panels * (thread + 1) / threads - share.first_panel;
        share.first_column = share.first_panel * panel;
        share.columns = ws_clamp(width - share.first_column, 0, share.panels * panel);
    } else {
        share.first_sequence = ws_sequences_holding(layer, layer->rows * thread / threads);
        share.end_sequence = ws_sequences_holding(layer, layer->rows * (thread + 1) / threads);
    }
    return share;
}

/* A place in time. A step's rows begin at `row`. */
typedef struct {
    int64_t step, row, count;
} ws_moment;

WS_INLINE ws_moment ws_first_moment(const ws_layer *layer, int falling)
{
    const int64_t step = falling ? layer->steps - 1 : 0, count = ws_count_at(layer, step);
    return (ws_moment){step, falling ? layer->rows - count : 0, count};
}

/* Its count is 0 after the last. */
WS_INLINE ws_moment ws_next_moment(const ws_layer *layer, ws_moment now, int falling)
{
    const int64_t step = now.step + (falling ? -1 : 1), count = ws_count_at(layer, step);
    return (ws_moment){step, falling ? now.row - count : now.row + now.count, count};
}

/* A step begins with the part of the weight that the one before left in cache. */
WS_INLINE int64_t ws_gate_in_turn(const ws_layer *layer, ws_moment now, int64_t turn)
{
    return now.step % 2 ? layer->gates - 1 - turn : turn;
}

#define WS_EACH_UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)
#define WS_REAL WS_TYPED(ws_)
#define WS_VECTOR WS_TYPED(ws_v)
#define WS_TILE WS_TYPED(ws_t)
#define WS_TILES_AT(p) ((const WS_TYPED(ws_tu) *)(p))
#define WS_PANEL ((int64_t)2 * WS_TYPED(WS_TILE_LANES_)) /* columns */

/* Cells go along a row's columns a vector at a time, with `n` lanes in use. */
#define WS_EACH_VECTOR(columns) \
    for (int64_t j = 0, n; n = (columns) - j < WS_LANES ? (columns) - j : WS_LANES, n > 0; j += WS_LANES)
#define WS_GET(row) WS_TYPED(ws_load_first_)((row) + j, __builtin_expect(n, WS_LANES))
#define WS_PUT(row, v) WS_TYPED(ws_store_first_)((row) + j, v, __builtin_expect(n, WS_LANES))

/* Each dtype has its own of these. */
#define ws_product WS_TYPED(ws_product_)
#define ws_multiply_tile WS_TYPED(ws_multiply_tile_)
#define WS_ADD_PRODUCT WS_TYPED(WS_ADD_PRODUCT_)
#define ws_multiply WS_TYPED(ws_multiply_)
#define ws_multiply_by_transpose WS_TYPED(ws_multiply_by_transpose_)
#define ws_multiply_unpacked WS_TYPED(ws_multiply_unpacked_)
#define ws_panel_at WS_TYPED(ws_panel_at_)
#define ws_pack WS_TYPED(ws_pack_)
#define ws_copy_columns WS_TYPED(ws_copy_columns_)
#define ws_copy_rows WS_TYPED(ws_copy_rows_)
#define ws_forward_row WS_TYPED(ws_forward_row_)
#define ws_tanh_forward WS_TYPED(ws_tanh_forward_)
#define ws_tanh WS_TYPED(ws_tanh_)
#define ws_relu_forward WS_TYPED(ws_relu_forward_)
#define ws_relu WS_TYPED(ws_relu_)
#define ws_gru_forward WS_TYPED(ws_gru_forward_)
#define ws_sigmoid WS_TYPED(ws_sigmoid_)
#define ws_lstm_forward WS_TYPED(ws_lstm_forward_)
#define ws_copy_states WS_TYPED(ws_copy_states_)
#define ws_recur_forward WS_TYPED(ws_recur_forward_)
#define ws_backward_row WS_TYPED(ws_backward_row_)
#define ws_tanh_backward WS_TYPED(ws_tanh_backward_)
#define ws_relu_backward WS_TYPED(ws_relu_backward_)
#define ws_le WS_TYPED(ws_le_)
#define ws_select WS_TYPED(ws_select_)
#define ws_gru_backward WS_TYPED(ws_gru_backward_)
#define ws_lstm_backward WS_TYPED(ws_lstm_backward_)
#define ws_recur_backward WS_TYPED(ws_recur_backward_)

#endif

/* Products. A gate's weight is packed as panels, each of `width` rows of WS_PANEL columns. */

typedef struct {
    const WS_REAL *a, *b;
    WS_REAL *c;
    int64_t a_row, c_row, width;
    int adds;
    uintptr_t ahead; /* what to fetch meanwhile, by `ahead_bytes` for each row of a panel */
    int64_t ahead_bytes;
} ws_product;

WS_INLINE void ws_multiply_tile(const ws_product *p, const int rows, const int panels)
{
    const int64_t width = p->width, a_row = p->a_row, ahead_bytes = p->ahead_bytes;
    const WS_REAL *a = p->a;
    const WS_TILE *b = (const WS_TILE *)p->b;
    uintptr_t ahead = p->ahead;
    WS_TILE sums[WS_TILE_ROWS][8];
    WS_EACH_UNROLLED (i, rows)
        WS_EACH_UNROLLED (v, 2 * panels)
            sums[i][v] = (WS_TILE){0};
    for (int64_t k = 0; k < width; k++, a++, b += 2, ahead += (uintptr_t)ahead_bytes) {
        if (panels == 1) __builtin_prefetch((const void *)ahead, 0, 2);
        WS_EACH_UNROLLED (i, rows) {
            const WS_TILE factor = a[i * a_row] - (WS_TILE){0};
            WS_EACH_UNROLLED (v, 2 * panels)
                WS_ADD_PRODUCT(sums[i][v], factor, b[v / 2 * 2 * width + v % 2]);
        }
    }
    const int adds = p->adds;
    const int64_t c_row = p->c_row;
    WS_REAL *const c = p->c;
    WS_EACH_UNROLLED (i, rows) {
        WS_TILE *to = (WS_TILE *)(c + i * c_row);
        WS_EACH_UNROLLED (v, 2 * panels)
            to[v] = adds ? to[v] + sums[i][v] : sums[i][v];
    }
}

/* Sets or adds to `rows` rows of c, for whole panels. Few rows take several panels at a time, to have
 * enough sums in flight. */
WS_ROUTINE void ws_multiply(ws_product all, int64_t rows, int64_t columns)
{
    const int64_t tiles = (rows + WS_TILE_ROWS - 1) / WS_TILE_ROWS, least = rows / tiles,
                  taller = rows % tiles;
    const int64_t panel_elements = all.width * WS_PANEL;
    all.ahead_bytes = (WS_PANEL * (int64_t)sizeof(WS_REAL) + tiles - 1) / tiles;
    for (int64_t panels = columns / WS_PANEL, taken; panels > 0; panels -= taken) {
        taken = rows == 1 && panels >= 4 ? 4 : rows == 2 && panels >= 2 ? 2 : 1;
        ws_product p = all;
        p.ahead = (uintptr_t)(all.b + panel_elements);
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t height = least + (tile < taller);
            switch (taken > 1 ? -taken : height) {
            case -4: ws_multiply_tile(&p, 1, 4); break;
            case -2: ws_multiply_tile(&p, 2, 2); break;
            case 1: ws_multiply_tile(&p, 1, 1); break;
            case 2: ws_multiply_tile(&p, 2, 1); break;
            case 3: ws_multiply_tile(&p, 3, 1); break;
            case 4: ws_multiply_tile(&p, 4, 1); break;
            case 5: ws_multiply_tile(&p, 5, 1); break;
            default: ws_multiply_tile(&p, WS_TILE_ROWS, 1);
            }
            p.a += height * p.a_row;
            p.c += height * p.c_row;
            p.ahead += (uintptr_t)(p.ahead_bytes * p.width);
        }
        all.b += taken * panel_elements;
        all.c += taken * WS_PANEL;
    }
}

/* The next two take a weight that is not packed, four of its rows at a time. */

WS_ROUTINE void ws_multiply_by_transpose(ws_product p, int64_t rows, int64_t columns)
{
    for (int64_t j = 0; j < columns; j += 4, p.b += 4 * p.width)
        for (int64_t row = 0; row < rows; row++) {
            WS_TILE sums[4][2];
            WS_EACH_UNROLLED (i, 4)
                sums[i][0] = sums[i][1] = (WS_TILE){0};
            for (int64_t k = 0; k < p.width; k += WS_PANEL)
                WS_EACH_UNROLLED (v, 2) {
                    const WS_TILE factor = WS_TILES_AT(p.a + row * p.a_row + k)[v];
                    WS_EACH_UNROLLED (i, 4)
                        WS_ADD_PRODUCT(sums[i][v], factor, WS_TILES_AT(p.b + i * p.width + k)[v]);
                }
            WS_EACH_UNROLLED (i, 4) {
                const WS_TILE lanes = sums[i][0] + sums[i][1];
                WS_REAL total = 0;
                WS_EACH_UNROLLED (lane, WS_PANEL / 2)
                    total += lanes[lane];
                p.c[row * p.c_row + j + i] = total;
            }
        }
}

WS_ROUTINE void ws_multiply_unpacked(ws_product p, int64_t rows, int64_t columns)
{
    for (int64_t k = 0; k < p.width; k += 4, p.b += 4 * p.width)
        for (int64_t row = 0; row < rows; row++) {
            WS_TILE factors[4], *to = (WS_TILE *)(p.c + row * p.c_row);
            WS_EACH_UNROLLED (i, 4)
                factors[i] = p.a[row * p.a_row + k + i] - (WS_TILE){0};
            for (int64_t j = 0; j < columns; j += WS_PANEL / 2, to++) {
                WS_TILE sum = k || p.adds ? *to : (WS_TILE){0};
                WS_EACH_UNROLLED (i, 4)
                    WS_ADD_PRODUCT(sum, factors[i], *WS_TILES_AT(p.b + i * p.width + j));
                *to = sum;
            }
        }
}

WS_INLINE WS_REAL *ws_panel_at(const ws_layer *layer, WS_REAL *packed, int64_t gate, int64_t panel)
{
    return packed + (gate * ((layer->width + WS_PANEL - 1) / WS_PANEL) + panel) * layer->width * WS_PANEL;
}

/* Each thread packs the panels that it would take if they divided the width. */
WS_ROUTINE void ws_pack(const ws_layer *layer, const WS_REAL *w, WS_REAL *packed, int transposes,
                        const ws_worker *worker)
{
    const int64_t width = layer->width, panels = (width + WS_PANEL - 1) / WS_PANEL;
    const int64_t first = panels * worker->thread / worker->threads,
                  end = panels * (worker->thread + 1) / worker->threads;
    for (int64_t gate = 0; gate < layer->gates; gate++, w += width * width) {
        if (first < end && end * WS_PANEL > width)
            __builtin_memset(ws_panel_at(layer, packed, gate, end - 1), 0, width * WS_PANEL * sizeof *w);
        /* Either way, w is read a few rows at a time. */
        for (int64_t k = 0, rows = transposes ? width : 8; k < width; k += rows)
            for (int64_t panel = first; panel < end; panel++) {
                WS_REAL *to = ws_panel_at(layer, packed, gate, panel) + k * WS_PANEL;
                const int64_t column = panel * WS_PANEL, columns = ws_clamp(width - column, 0, WS_PANEL);
                if (transposes)
                    ws_copy_columns(to, WS_PANEL, w + column * width, width, width, columns, 0);
                else
                    ws_copy_rows(to, WS_PANEL, w + k * width + column, width, ws_clamp(width - k, 0, rows),
                                 columns, 0);
            }
    }
}

/* Forward. */

/* One row, from a thread's first column on. Gates are `width` apart, but in `product` they are `span`. */
typedef struct {
    const WS_REAL *x, *bias, *product, *previous;
    WS_REAL *c, *saved, *output, *next; /* h goes to the last two */
    int64_t width, span, columns;
} ws_forward_row;

#define WS_STATE_SHARE(gate) (WS_GET(row.product + (gate) * row.span) + WS_GET(row.bias + (gate) * row.width))
#define WS_GATE_SUM(gate) (WS_STATE_SHARE(gate) + WS_GET(row.x + (gate) * row.width))
#define WS_SAVED(number) (row.saved + (number) * row.width)
#define WS_PUT_STATE(value) \
    const WS_VECTOR h = value; \
    WS_PUT(row.output, h); \
    WS_PUT(row.next, h)

WS_ROUTINE void ws_tanh_forward(const ws_forward_row *given)
{
    const ws_forward_row row = *given;
    WS_EACH_VECTOR (row.columns) {
        WS_PUT_STATE(ws_tanh(WS_GATE_SUM(0)));
    }
}

WS_ROUTINE void ws_relu_forward(const ws_forward_row *given)
{
    const ws_forward_row row = *given;
    WS_EACH_VECTOR (row.columns) {
        WS_PUT_STATE(ws_relu(WS_GATE_SUM(0)));
    }
}

/* The gates have a loop of their own, since the processor overlaps short loops better. */
WS_ROUTINE void ws_gru_forward(const ws_forward_row *given)
{
    const ws_forward_row row = *given;
    for (int gate = 0; gate < 2; gate++)
        WS_EACH_VECTOR (row.columns)
            WS_PUT(WS_SAVED(gate), ws_sigmoid(WS_GATE_SUM(gate)));
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR share = WS_STATE_SHARE(2);
        const WS_VECTOR fresh = ws_tanh(WS_GET(row.x + 2 * row.width) + WS_GET(WS_SAVED(0)) * share);
        WS_PUT(WS_SAVED(2), fresh);
        WS_PUT(WS_SAVED(3), share);
        WS_PUT_STATE((WS_GET(row.previous) - fresh) * WS_GET(WS_SAVED(1)) + fresh);
    }
}

WS_ROUTINE void ws_lstm_forward(const ws_forward_row *given)
{
    const ws_forward_row row = *given;
    WS_EACH_VECTOR (row.columns)
        WS_PUT(WS_SAVED(2), ws_tanh(WS_GATE_SUM(2)));
    for (int gate = 0; gate < 4; gate += 1 + (gate == 1))
        WS_EACH_VECTOR (row.columns)
            WS_PUT(WS_SAVED(gate), ws_sigmoid(WS_GATE_SUM(gate)));
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR old = WS_GET(row.c);
        const WS_VECTOR c = WS_GET(WS_SAVED(1)) * old + WS_GET(WS_SAVED(0)) * WS_GET(WS_SAVED(2));
        const WS_VECTOR squashed = ws_tanh(c);
        WS_PUT(row.c, c);
        WS_PUT(WS_SAVED(4), old);
        WS_PUT(WS_SAVED(5), squashed);
        WS_PUT_STATE(WS_GET(WS_SAVED(3)) * squashed);
    }
}

/* Copies a thread's columns of the states from one sequence to another, if there are any. */
WS_INLINE void ws_copy_states(const ws_layer *layer, const ws_share *share, WS_REAL *to, const WS_REAL *from,
                              int64_t first, int64_t end)
{
    first = ws_clamp(first, share->first_sequence, share->end_sequence);
    const int64_t at = first * layer->width + share->first_column;
    ws_copy_rows(to + at, layer->width, from + at, layer->width,
                 ws_clamp(end, first, share->end_sequence) - first, share->columns, 0);
}

WS_ROUTINE void ws_recur_forward(ws_layer layer, void (*cell)(const ws_forward_row *), const WS_REAL *x,
                                 const WS_REAL *w, const WS_REAL *bias, const WS_REAL *initial,
                                 WS_REAL *outputs, WS_REAL *packed, const ws_piece *piece)
{
    const int64_t width = layer.width, gates = layer.gates, state = layer.batch * width;
    WS_REAL *const ends = outputs + layer.rows * width, *const previous = ends + layer.states * state;
    WS_REAL *const saved = previous + layer.rows * width, *const products = piece->scratch;
    if (!ws_check_steps(&layer)) {
        if (!piece->worker->thread)
            __builtin_memset(outputs, 0,
                             (saved - outputs + layer.rows * layer.saved * width) * sizeof *outputs);
        return;
    }
    const ws_share share = ws_share_of(&layer, piece->worker, WS_PANEL, sizeof *w);
    const int64_t column = share.first_column, span = share.panels * WS_PANEL;
    WS_REAL *const unsaved = products + layer.rows_at_once * gates * span;
    if (share.packs) ws_pack(&layer, w, packed, 1, piece->worker);
    ws_moment now = ws_first_moment(&layer, layer.reversed);
    ws_copy_states(&layer, &share, previous + now.row * width, initial, 0, now.count);
    if (layer.states > 1) /* c is kept where it is to end */
        ws_copy_states(&layer, &share, ends + state, initial + state, 0, layer.batch);
    ws_meet(piece->worker);
    while (now.count) {
        const ws_moment next = ws_next_moment(&layer, now, layer.reversed);
        const int64_t end = ws_clamp(now.count, 0, share.end_sequence);
        for (int64_t first = share.first_sequence, rows; first < end; first += rows) {
            rows = ws_clamp(end - first, 0, layer.rows_at_once);
            for (int64_t turn = 0; turn < gates; turn++) {
                const int64_t gate = ws_gate_in_turn(&layer, now, turn);
                const ws_product product = {.a = previous + (now.row + first) * width,
                                            .b = share.packs
                                                     ? ws_panel_at(&layer, packed, gate, share.first_panel)
                                                     : w + (gate * width + column) * width,
                                            .c = products + gate * span,
                                            .a_row = width,
                                            .c_row = gates * span,
                                            .width = width};
                (share.packs ? ws_multiply : ws_multiply_by_transpose)(product, rows, span);
            }
            for (int64_t sequence = first; sequence < first + rows; sequence++) {
                const int64_t row = (now.row + sequence) * width, own = sequence * width + column;
                cell(&(ws_forward_row){.x = x + row * gates + column,
                                       .bias = bias + column,
                                       .product = products + (sequence - first) * gates * span,
                                       .previous = previous + row + column,
                                       .c = ends + (layer.states - 1) * state + own,
                                       .saved = layer.saved ? saved + row * layer.saved + column : unsaved,
                                       .output = outputs + row + column,
                                       .next =
                                           (sequence < next.count ? previous + next.row * width : ends) + own,
                                       .width = width,
                                       .span = span,
                                       .columns = share.columns});
            }
        }
        if (next.count > now.count) /* going backward, shorter sequences join */
            ws_copy_states(&layer, &share, previous + next.row * width, initial, now.count, next.count);
        if (share.by_width) ws_meet(piece->worker);
        now = next;
    }
}

/* Backward. A cell takes the gradients of the states after a row from `to_h` and `to_c`. It leaves there
 * those of the states before it, but for what reaches h through the weight. */

typedef struct {
    const WS_REAL *output, *previous, *saved, *to_output;
    WS_REAL *to_h, *to_c, *to_x, *to_share;
    int64_t width, columns;
} ws_backward_row;

WS_ROUTINE void ws_tanh_backward(const ws_backward_row *given)
{
    const ws_backward_row row = *given;
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR h = WS_GET(row.output);
        WS_PUT(row.to_x, (WS_GET(row.to_h) + WS_GET(row.to_output)) * (1 - h * h));
        WS_PUT(row.to_h, (WS_VECTOR){0});
    }
}

WS_ROUTINE void ws_relu_backward(const ws_backward_row *given)
{
    const ws_backward_row row = *given;
    const WS_VECTOR zero = {0};
    WS_EACH_VECTOR (row.columns) {
        const ws_vbool is_flat = ws_le(WS_GET(row.output), zero);
        WS_PUT(row.to_x, ws_select(is_flat, zero, WS_GET(row.to_h) + WS_GET(row.to_output)));
        WS_PUT(row.to_h, zero);
    }
}

WS_ROUTINE void ws_gru_backward(const ws_backward_row *given)
{
    const ws_backward_row row = *given;
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR r = WS_GET(WS_SAVED(0)), z = WS_GET(WS_SAVED(1)), fresh = WS_GET(WS_SAVED(2));
        const WS_VECTOR to_h = WS_GET(row.to_h) + WS_GET(row.to_output), kept = to_h * z;
        const WS_VECTOR to_fresh = (to_h - kept) * (1 - fresh * fresh);
        const WS_VECTOR to_r = to_fresh * WS_GET(WS_SAVED(3)) * (1 - r) * r;
        const WS_VECTOR to_z = to_h * (WS_GET(row.previous) - fresh) * (1 - z) * z;
        WS_PUT(row.to_h, kept);
        WS_PUT(row.to_x, to_r);
        WS_PUT(row.to_x + row.width, to_z);
        WS_PUT(row.to_x + 2 * row.width, to_fresh);
        WS_PUT(row.to_share, to_r);
        WS_PUT(row.to_share + row.width, to_z);
        WS_PUT(row.to_share + 2 * row.width, to_fresh * r);
    }
}

WS_ROUTINE void ws_lstm_backward(const ws_backward_row *given)
{
    const ws_backward_row row = *given;
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR i = WS_GET(WS_SAVED(0)), f = WS_GET(WS_SAVED(1)), g = WS_GET(WS_SAVED(2)),
                        o = WS_GET(WS_SAVED(3)), old = WS_GET(WS_SAVED(4)), squashed = WS_GET(WS_SAVED(5));
        const WS_VECTOR to_h = WS_GET(row.to_h) + WS_GET(row.to_output);
        const WS_VECTOR to_c = WS_GET(row.to_c) + to_h * o * (1 - squashed * squashed);
        WS_PUT(row.to_h, (WS_VECTOR){0});
        WS_PUT(row.to_c, to_c * f);
        WS_PUT(row.to_x, to_c * g * (1 - i) * i);
        WS_PUT(row.to_x + row.width, to_c * old * (1 - f) * f);
        WS_PUT(row.to_x + 2 * row.width, to_c * i * (1 - g * g));
        WS_PUT(row.to_x + 3 * row.width, to_h * squashed * (1 - o) * o);
    }
}

WS_ROUTINE void ws_recur_backward(ws_layer layer, void (*cell)(const ws_backward_row *),
                                  const WS_REAL *outputs, const WS_REAL *w, const WS_REAL *to_outputs,
                                  const WS_REAL *to_ends, WS_REAL *to_x, WS_REAL *packed,
                                  const ws_piece *piece)
{
    const int64_t width = layer.width, gates = layer.gates, state = layer.batch * width;
    const WS_REAL *const previous = outputs + layer.rows * width + layer.states * state;
    const WS_REAL *const saved = previous + layer.rows * width;
    WS_REAL *const to_states = to_x + layer.rows * gates * width, *const products = piece->scratch;
    WS_REAL *const to_share = layer.has_own_share ? to_states + layer.states * state : to_x;
    if (!ws_check_steps(&layer)) {
        const int64_t elements = (1 + layer.has_own_share) * (to_states - to_x) + layer.states * state;
        if (!piece->worker->thread) __builtin_memset(to_x, 0, elements * sizeof *to_x);
        return;
    }
    const ws_share share = ws_share_of(&layer, piece->worker, WS_PANEL, sizeof *w);
    const int64_t column = share.first_column, span = share.panels * WS_PANEL;
    if (share.packs) ws_pack(&layer, w, packed, 0, piece->worker);
    for (int64_t i = 0; i < layer.states; i++)
        ws_copy_states(&layer, &share, to_states + i * state, to_ends + i * state, 0, layer.batch);
    ws_meet(piece->worker);
    for (ws_moment now = ws_first_moment(&layer, !layer.reversed); now.count;
         now = ws_next_moment(&layer, now, !layer.reversed)) {
        const int64_t end = ws_clamp(now.count, 0, share.end_sequence);
        for (int64_t sequence = share.first_sequence; sequence < end; sequence++) {
            const int64_t row = (now.row + sequence) * width, own = sequence * width + column;
            cell(&(ws_backward_row){.output = outputs + row + column,
                                    .previous = previous + row + column,
                                    .saved = saved + row * layer.saved + column,
                                    .to_output = to_outputs + row + column,
                                    .to_h = to_states + own,
                                    .to_c = to_states + (layer.states - 1) * state + own,
                                    .to_x = to_x + row * gates + column,
                                    .to_share = to_share + row * gates + column,
                                    .width = width,
                                    .columns = share.columns});
        }
        if (share.by_width) ws_meet(piece->worker);
        for (int64_t first = share.first_sequence, rows; first < end; first += rows) {
            rows = ws_clamp(end - first, 0, layer.rows_at_once);
            for (int64_t turn = 0; turn < gates; turn++) {
                const int64_t gate = ws_gate_in_turn(&layer, now, turn);
                const ws_product product = {.a = to_share + ((now.row + first) * gates + gate) * width,
                                            .b = share.packs
                                                     ? ws_panel_at(&layer, packed, gate, share.first_panel)
                                                     : w + gate * width * width + column,
                                            .c = products,
                                            .a_row = gates * width,
                                            .c_row = span,
                                            .width = width,
                                            .adds = turn > 0};
                (share.packs ? ws_multiply : ws_multiply_unpacked)(product, rows, span);
            }
            ws_copy_rows(to_states + first * width + column, width, products, span, rows, share.columns, 1);
        }
    }
}
