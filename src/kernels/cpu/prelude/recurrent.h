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
    int by_width;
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
    const int64_t least_rows = weight * bytes <= WS_CACHED_WEIGHT ? 2 : WS_ROWS_FOR_A_WEIGHT;
    if (threads == 1 || usual_rows >= threads * least_rows || usual_rows * weight < WS_WORK_TO_MEET * threads)
        return (ws_share){ws_sequences_holding(layer, layer->rows * thread / threads),
                          ws_sequences_holding(layer, layer->rows * (thread + 1) / threads),
                          0,
                          panels,
                          0,
                          width,
                          0};
    const int64_t first = panels * thread / threads, end = panels * (thread + 1) / threads;
    const int64_t columns = ws_clamp(width - first * panel, 0, (end - first) * panel);
    return (ws_share){0, layer->batch, first, end - first, first * panel, columns, 1};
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

#define WS_UNROLLED _Pragma("GCC unroll 8")
#define WS_REAL WS_TYPED(ws_)
#define WS_VECTOR WS_TYPED(ws_v)
#define WS_PANEL ((int64_t)2 * WS_TYPED(WS_TILE_LANES_)) /* columns */

/* Cells go along a row's columns a vector at a time, with `n` lanes in use. */
#define WS_EACH_VECTOR(columns) \
    for (int64_t j = 0, n; n = (columns) - j < WS_LANES ? (columns) - j : WS_LANES, n > 0; j += WS_LANES)
#define WS_GET(row) WS_TYPED(ws_load_first_)((row) + j, __builtin_expect(n, WS_LANES))
#define WS_PUT(row, v) WS_TYPED(ws_store_first_)((row) + j, v, __builtin_expect(n, WS_LANES))

#endif

/* Products. A gate's weight is packed as panels, each of `width` rows of WS_PANEL columns. */

typedef struct {
    const WS_REAL *a, *panels;
    WS_REAL *c;
    int64_t a_row, c_row, width;
    int adds;
    uintptr_t ahead; /* what to fetch meanwhile, by `ahead_bytes` for each row of a panel */
    int64_t ahead_bytes;
} WS_TYPED(ws_product_);

WS_INLINE void WS_TYPED(ws_multiply_tile_)(const WS_TYPED(ws_product_) * p, const int rows, const int panels)
{
    typedef WS_TYPED(ws_t) vector;
    const int64_t width = p->width, a_row = p->a_row, ahead_bytes = p->ahead_bytes;
    const WS_REAL *a = p->a;
    const vector *b = (const vector *)p->panels;
    uintptr_t ahead = p->ahead;
    vector sums[WS_TILE_ROWS][8];
    WS_UNROLLED for (int i = 0; i < rows; i++) WS_UNROLLED for (int v = 0; v < 2 * panels; v++) sums[i][v] =
        (vector){0};
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < width; k++, a++, b += 2, ahead += (uintptr_t)ahead_bytes)
    {
        if (panels == 1) __builtin_prefetch((const void *)ahead, 0, 2);
        WS_UNROLLED for (int i = 0; i < rows; i++)
        {
            const vector factor = a[i * a_row] - (vector){0};
            WS_UNROLLED for (int v = 0; v < 2 * panels; v++)
                WS_TYPED(WS_ADD_PRODUCT_)(sums[i][v], factor, b[v / 2 * 2 * width + v % 2]);
        }
    }
    const int adds = p->adds;
    const int64_t c_row = p->c_row;
    WS_REAL *const c = p->c;
    WS_UNROLLED for (int i = 0; i < rows; i++)
    {
        vector *to = (vector *)(c + i * c_row);
        WS_UNROLLED for (int v = 0; v < 2 * panels; v++) to[v] = adds ? to[v] + sums[i][v] : sums[i][v];
    }
}

/* Sets or adds to `rows` rows of c, for this many panels. Few rows take several panels at a time, to have
 * enough sums in flight. */
WS_ROUTINE void WS_TYPED(ws_multiply_)(WS_TYPED(ws_product_) all, int64_t rows, int64_t panels)
{
    const int64_t tiles = (rows + WS_TILE_ROWS - 1) / WS_TILE_ROWS, least = rows / tiles,
                  taller = rows % tiles;
    const int64_t panel_elements = all.width * WS_PANEL;
    all.ahead_bytes = (WS_PANEL * (int64_t)sizeof(WS_REAL) + tiles - 1) / tiles;
    for (int64_t taken; panels > 0; panels -= taken) {
        taken = rows == 1 && panels >= 4 ? 4 : rows == 2 && panels >= 2 ? 2 : 1;
        WS_TYPED(ws_product_) p = all;
        p.ahead = (uintptr_t)(all.panels + panel_elements);
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t height = least + (tile < taller);
            switch (taken > 1 ? -taken : height) {
            case -4: WS_TYPED(ws_multiply_tile_)(&p, 1, 4); break;
            case -2: WS_TYPED(ws_multiply_tile_)(&p, 2, 2); break;
            case 1: WS_TYPED(ws_multiply_tile_)(&p, 1, 1); break;
            case 2: WS_TYPED(ws_multiply_tile_)(&p, 2, 1); break;
            case 3: WS_TYPED(ws_multiply_tile_)(&p, 3, 1); break;
            case 4: WS_TYPED(ws_multiply_tile_)(&p, 4, 1); break;
            case 5: WS_TYPED(ws_multiply_tile_)(&p, 5, 1); break;
            default: WS_TYPED(ws_multiply_tile_)(&p, WS_TILE_ROWS, 1);
            }
            p.a += height * p.a_row;
            p.c += height * p.c_row;
            p.ahead += (uintptr_t)(p.ahead_bytes * p.width);
        }
        all.panels += taken * panel_elements;
        all.c += taken * WS_PANEL;
    }
}

WS_INLINE WS_REAL *WS_TYPED(ws_panel_)(const ws_layer *layer, WS_REAL *packed, int64_t gate, int64_t panel)
{
    return packed + (gate * ((layer->width + WS_PANEL - 1) / WS_PANEL) + panel) * layer->width * WS_PANEL;
}

/* Each thread packs the panels that it would take if they divided the width. */
WS_ROUTINE void WS_TYPED(ws_pack_)(const ws_layer *layer, const WS_REAL *w, WS_REAL *packed, int transposes,
                                   const ws_worker *worker)
{
    const int64_t width = layer->width, panels = (width + WS_PANEL - 1) / WS_PANEL;
    const int64_t first = panels * worker->thread / worker->threads,
                  end = panels * (worker->thread + 1) / worker->threads;
    for (int64_t gate = 0; gate < layer->gates; gate++, w += width * width) {
        if (first < end && end * WS_PANEL > width)
            __builtin_memset(WS_TYPED(ws_panel_)(layer, packed, gate, end - 1), 0,
                             width * WS_PANEL * sizeof *w);
        /* Either way, w is read a few rows at a time. */
        for (int64_t k = 0, rows = transposes ? width : 8; k < width; k += rows)
            for (int64_t panel = first; panel < end; panel++) {
                WS_REAL *to = WS_TYPED(ws_panel_)(layer, packed, gate, panel) + k * WS_PANEL;
                const int64_t column = panel * WS_PANEL, columns = ws_clamp(width - column, 0, WS_PANEL);
                if (transposes)
                    WS_TYPED(ws_copy_columns_)(to, WS_PANEL, w + column * width, width, width, columns, 0);
                else
                    WS_TYPED(ws_copy_rows_)(to, WS_PANEL, w + k * width + column, width,
                                            ws_clamp(width - k, 0, rows), columns, 0);
            }
    }
}

/* Forward. */

/* One row, from a thread's first column on. Gates are `width` apart, but in `product` they are `span`. */
typedef struct {
    const WS_REAL *x, *bias, *product, *previous;
    WS_REAL *c, *saved, *output, *next; /* h goes to the last two */
    int64_t width, span, columns;
} WS_TYPED(ws_forward_row_);

#define WS_STATE_SHARE(gate) (WS_GET(row.product + (gate) * row.span) + WS_GET(row.bias + (gate) * row.width))
#define WS_GATE_SUM(gate) (WS_STATE_SHARE(gate) + WS_GET(row.x + (gate) * row.width))
#define WS_SAVED(number) (row.saved + (number) * row.width)
#define WS_PUT_STATE(value) \
    const WS_VECTOR h = value; \
    WS_PUT(row.output, h); \
    WS_PUT(row.next, h)

WS_ROUTINE void WS_TYPED(ws_tanh_forward_)(const WS_TYPED(ws_forward_row_) * given)
{
    const WS_TYPED(ws_forward_row_) row = *given;
    WS_EACH_VECTOR (row.columns) {
        WS_PUT_STATE(WS_TYPED(ws_tanh_)(WS_GATE_SUM(0)));
    }
}

WS_ROUTINE void WS_TYPED(ws_relu_forward_)(const WS_TYPED(ws_forward_row_) * given)
{
    const WS_TYPED(ws_forward_row_) row = *given;
    WS_EACH_VECTOR (row.columns) {
        WS_PUT_STATE(WS_TYPED(ws_relu_)(WS_GATE_SUM(0)));
    }
}

/* The gates have a loop of their own, since the processor overlaps short loops better. */
WS_ROUTINE void WS_TYPED(ws_gru_forward_)(const WS_TYPED(ws_forward_row_) * given)
{
    const WS_TYPED(ws_forward_row_) row = *given;
    for (int gate = 0; gate < 2; gate++)
        WS_EACH_VECTOR (row.columns)
            WS_PUT(WS_SAVED(gate), WS_TYPED(ws_sigmoid_)(WS_GATE_SUM(gate)));
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR share = WS_STATE_SHARE(2);
        const WS_VECTOR fresh =
            WS_TYPED(ws_tanh_)(WS_GET(row.x + 2 * row.width) + WS_GET(WS_SAVED(0)) * share);
        WS_PUT(WS_SAVED(2), fresh);
        WS_PUT(WS_SAVED(3), share);
        WS_PUT_STATE((WS_GET(row.previous) - fresh) * WS_GET(WS_SAVED(1)) + fresh);
    }
}

WS_ROUTINE void WS_TYPED(ws_lstm_forward_)(const WS_TYPED(ws_forward_row_) * given)
{
    const WS_TYPED(ws_forward_row_) row = *given;
    WS_EACH_VECTOR (row.columns)
        WS_PUT(WS_SAVED(2), WS_TYPED(ws_tanh_)(WS_GATE_SUM(2)));
    for (int gate = 0; gate < 4; gate += 1 + (gate == 1))
        WS_EACH_VECTOR (row.columns)
            WS_PUT(WS_SAVED(gate), WS_TYPED(ws_sigmoid_)(WS_GATE_SUM(gate)));
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR old = WS_GET(row.c);
        const WS_VECTOR c = WS_GET(WS_SAVED(1)) * old + WS_GET(WS_SAVED(0)) * WS_GET(WS_SAVED(2));
        const WS_VECTOR squashed = WS_TYPED(ws_tanh_)(c);
        WS_PUT(row.c, c);
        WS_PUT(WS_SAVED(4), old);
        WS_PUT(WS_SAVED(5), squashed);
        WS_PUT_STATE(WS_GET(WS_SAVED(3)) * squashed);
    }
}

/* Copies a thread's columns of the states from one sequence to another, if there are any. */
WS_INLINE void WS_TYPED(ws_copy_states_)(const ws_layer *layer, const ws_share *share, WS_REAL *to,
                                         const WS_REAL *from, int64_t first, int64_t end)
{
    first = ws_clamp(first, share->first_sequence, share->end_sequence);
    const int64_t at = first * layer->width + share->first_column;
    WS_TYPED(ws_copy_rows_)(to + at, layer->width, from + at, layer->width,
                            ws_clamp(end, first, share->end_sequence) - first, share->columns, 0);
}

WS_ROUTINE void WS_TYPED(ws_recur_forward_)(ws_layer layer, void (*cell)(const WS_TYPED(ws_forward_row_) *),
                                            const WS_REAL *x, const WS_REAL *w, const WS_REAL *bias,
                                            const WS_REAL *initial, WS_REAL *outputs, WS_REAL *packed,
                                            const ws_piece *piece)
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
    WS_TYPED(ws_pack_)(&layer, w, packed, 1, piece->worker);
    ws_moment now = ws_first_moment(&layer, layer.reversed);
    WS_TYPED(ws_copy_states_)(&layer, &share, previous + now.row * width, initial, 0, now.count);
    if (layer.states > 1) /* c is kept where it is to end */
        WS_TYPED(ws_copy_states_)(&layer, &share, ends + state, initial + state, 0, layer.batch);
    ws_meet(piece->worker);
    while (now.count) {
        const ws_moment next = ws_next_moment(&layer, now, layer.reversed);
        const int64_t end = ws_clamp(now.count, 0, share.end_sequence);
        for (int64_t first = share.first_sequence, rows; first < end; first += rows) {
            rows = ws_clamp(end - first, 0, layer.rows_at_once);
            for (int64_t gate = 0; gate < gates; gate++) {
                const WS_TYPED(ws_product_)
                    product = {.a = previous + (now.row + first) * width,
                               .panels = WS_TYPED(ws_panel_)(&layer, packed, gate, share.first_panel),
                               .c = products + gate * span,
                               .a_row = width,
                               .c_row = gates * span,
                               .width = width};
                WS_TYPED(ws_multiply_)(product, rows, share.panels);
            }
            for (int64_t sequence = first; sequence < first + rows; sequence++) {
                const int64_t row = (now.row + sequence) * width, own = sequence * width + column;
                cell(&(WS_TYPED(ws_forward_row_)){
                    .x = x + row * gates + column,
                    .bias = bias + column,
                    .product = products + (sequence - first) * gates * span,
                    .previous = previous + row + column,
                    .c = ends + state + own,
                    .saved = layer.saved ? saved + row * layer.saved + column : unsaved,
                    .output = outputs + row + column,
                    .next = (sequence < next.count ? previous + next.row * width : ends) + own,
                    .width = width,
                    .span = span,
                    .columns = share.columns});
            }
        }
        if (next.count > now.count) /* going backward, shorter sequences join */
            WS_TYPED(ws_copy_states_)(&layer, &share, previous + next.row * width, initial, now.count,
                                      next.count);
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
} WS_TYPED(ws_backward_row_);

WS_ROUTINE void WS_TYPED(ws_tanh_backward_)(const WS_TYPED(ws_backward_row_) * given)
{
    const WS_TYPED(ws_backward_row_) row = *given;
    WS_EACH_VECTOR (row.columns) {
        const WS_VECTOR h = WS_GET(row.output);
        WS_PUT(row.to_x, (WS_GET(row.to_h) + WS_GET(row.to_output)) * (1 - h * h));
        WS_PUT(row.to_h, (WS_VECTOR){0});
    }
}

WS_ROUTINE void WS_TYPED(ws_relu_backward_)(const WS_TYPED(ws_backward_row_) * given)
{
    const WS_TYPED(ws_backward_row_) row = *given;
    const WS_VECTOR zero = {0};
    WS_EACH_VECTOR (row.columns) {
        const ws_vbool is_flat = WS_TYPED(ws_le_)(WS_GET(row.output), zero);
        WS_PUT(row.to_x, WS_TYPED(ws_select_)(is_flat, zero, WS_GET(row.to_h) + WS_GET(row.to_output)));
        WS_PUT(row.to_h, zero);
    }
}

WS_ROUTINE void WS_TYPED(ws_gru_backward_)(const WS_TYPED(ws_backward_row_) * given)
{
    const WS_TYPED(ws_backward_row_) row = *given;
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

WS_ROUTINE void WS_TYPED(ws_lstm_backward_)(const WS_TYPED(ws_backward_row_) * given)
{
    const WS_TYPED(ws_backward_row_) row = *given;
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

WS_ROUTINE void WS_TYPED(ws_recur_backward_)(ws_layer layer, void (*cell)(const WS_TYPED(ws_backward_row_) *),
                                             const WS_REAL *outputs, const WS_REAL *w,
                                             const WS_REAL *to_outputs, const WS_REAL *to_ends, WS_REAL *to_x,
                                             WS_REAL *packed, const ws_piece *piece)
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
    WS_TYPED(ws_pack_)(&layer, w, packed, 0, piece->worker);
    for (int64_t i = 0; i < layer.states; i++)
        WS_TYPED(ws_copy_states_)(&layer, &share, to_states + i * state, to_ends + i * state, 0, layer.batch);
    ws_meet(piece->worker);
    for (ws_moment now = ws_first_moment(&layer, !layer.reversed); now.count;
         now = ws_next_moment(&layer, now, !layer.reversed)) {
        const int64_t end = ws_clamp(now.count, 0, share.end_sequence);
        for (int64_t sequence = share.first_sequence; sequence < end; sequence++) {
            const int64_t row = (now.row + sequence) * width, own = sequence * width + column;
            cell(&(WS_TYPED(ws_backward_row_)){.output = outputs + row + column,
                                               .previous = previous + row + column,
                                               .saved = saved + row * layer.saved + column,
                                               .to_output = to_outputs + row + column,
                                               .to_h = to_states + own,
                                               .to_c = to_states + state + own,
                                               .to_x = to_x + row * gates + column,
                                               .to_share = to_share + row * gates + column,
                                               .width = width,
                                               .columns = share.columns});
        }
        if (share.by_width) ws_meet(piece->worker);
        for (int64_t first = share.first_sequence, rows; first < end; first += rows) {
            rows = ws_clamp(end - first, 0, layer.rows_at_once);
            for (int64_t gate = 0; gate < gates; gate++) {
                const WS_TYPED(ws_product_)
                    product = {.a = to_share + ((now.row + first) * gates + gate) * width,
                               .panels = WS_TYPED(ws_panel_)(&layer, packed, gate, share.first_panel),
                               .c = products,
                               .a_row = gates * width,
                               .c_row = span,
                               .width = width,
                               .adds = gate > 0};
                WS_TYPED(ws_multiply_)(product, rows, share.panels);
            }
            WS_TYPED(ws_copy_rows_)(to_states + first * width + column, width, products, span, rows,
                                    share.columns, 1);
        }
    }
}
