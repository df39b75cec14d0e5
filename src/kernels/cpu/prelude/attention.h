/* The loops of ir/attention.h, over blocks of queries and of keys. Scores are held transposed, a key to a
 * row, so that vectors run along the queries and no sum crosses a vector. The forward pass rescales its
 * totals as each block of keys raises a maximum. The backward pass makes the weights again from their
 * logarithms. */
#ifndef WS_PRELUDE_ATTENTION_H
#define WS_PRELUDE_ATTENTION_H

/* The emitter defines WS_QUERIES and WS_KEYS, the sides of a block. */
#define WS_EACH_QUERY(i) for (int i = 0; i < WS_QUERIES; i += WS_LANES)

typedef void ws_block_product(const float *a, const float *b, float *c, void *scratch);

typedef struct {
    int64_t batch, heads, queries, keys, width, causal;
    int64_t mask_strides[4];
    const float *query, *key, *value, *result, *gradient, *mask;
    /* [keys, width] by [width, queries]; [keys, width] transposed by [keys, queries], added; [keys, queries]
     * by [queries, width], added */
    ws_block_product *to_scores, *to_queries, *to_keys;
} ws_attention;

/* A block's first query and key, and how many of each lie inside. */
typedef struct {
    int64_t head, query, queries, key, keys;
} ws_block;

static inline float *ws_take(float **room, int64_t elements)
{
    return (*room += elements) - elements;
}

/* A whole block of rows: where they lie if there are enough, and else in `stage`, followed by zeros. */
static const float *ws_whole_rows(const float *rows, int64_t count, int64_t wanted, int64_t width,
                                  float *stage)
{
    if (count == wanted) return rows;
    __builtin_memcpy(stage, rows, count * width * sizeof *rows);
    __builtin_memset(stage + count * width, 0, (wanted - count) * width * sizeof *rows);
    return stage;
}

static void ws_stage_columns(float *to, const float *rows, int64_t stride, int64_t count, int64_t width)
{
    if (count < WS_QUERIES) __builtin_memset(to, 0, width * WS_QUERIES * sizeof *to);
    ws_copy_columns_f32(to, WS_QUERIES, rows, stride, width, count, 0);
}

static inline int64_t ws_keys_seen(const ws_attention *a, const ws_block *block)
{
    return a->causal && block->query + block->queries < a->keys ? block->query + block->queries : a->keys;
}

/* Adds the mask, and hides the keys that come after a query or lie outside. */
static void ws_mask_scores(const ws_attention *a, const ws_block *block, float *scores)
{
    const int64_t *strides = a->mask_strides;
    if (a->mask) {
        const float *mask = a->mask + block->head / a->heads * strides[0] +
                            block->head % a->heads * strides[1] + block->query * strides[2] +
                            block->key * strides[3];
        if (strides[2] && strides[3]) {
            ws_copy_columns_f32(scores, WS_QUERIES, mask, strides[2], block->keys, block->queries, 1);
        } else if (strides[2]) {
            ws_copy_rows_f32(scores, WS_QUERIES, mask, 0, block->keys, block->queries, 1);
        } else {
            for (int64_t j = 0; j < block->keys; j++)
                WS_EACH_QUERY(i) * (ws_vf32 *)(scores + j * WS_QUERIES + i) += mask[j * strides[3]];
        }
    }
    for (int64_t j = 0; j < WS_KEYS; j++) {
        const int64_t hidden = j >= block->keys ? WS_QUERIES : a->causal ? block->key + j - block->query : 0;
        for (int i = 0; i < hidden && i < WS_QUERIES; i += WS_LANES) {
            ws_vf32 *score = (ws_vf32 *)(scores + j * WS_QUERIES + i);
            *score = ws_select_f32(ws_first_lanes(hidden - i), ws_splat_f32(-__builtin_inff()), *score);
        }
    }
}

/* Turns scores into weights under the new maxima, and rescales the earlier totals and sums to match. */
static void ws_weigh_scores(float *scores, float *maxima, float *totals, float *sums, int64_t width)
{
    WS_EACH_QUERY(i)
    {
        const ws_vf32 before = ws_load_f32(maxima + i);
        ws_vf32 greatest[2] = {before, before}, total = {0};
        for (int j = 0; j < WS_KEYS; j += 2)
            for (int half = 0; half < 2; half++)
                greatest[half] =
                    ws_maximum_f32(greatest[half], ws_load_f32(scores + (j + half) * WS_QUERIES + i));
        const ws_vf32 after = ws_maximum_f32(greatest[0], greatest[1]);
        const ws_vf32 shift = ws_select_f32(after == -__builtin_inff(), (ws_vf32){0}, after);
        for (int j = 0; j < WS_KEYS; j++) {
            ws_vf32 *score = (ws_vf32 *)(scores + j * WS_QUERIES + i);
            total += *score = ws_exp_f32(*score - shift);
        }
        const ws_vf32 factor = ws_exp_f32(before - shift);
        ws_store_f32(maxima + i, after);
        ws_store_f32(totals + i, ws_fma_f32(ws_load_f32(totals + i), factor, total));
        for (int64_t column = 0; column < width; column++)
            *(ws_vf32 *)(sums + column * WS_QUERIES + i) *= factor;
    }
}

static void ws_attend_block(const ws_attention *a, ws_block block, float *result, float *room)
{
    const int64_t width = a->width, first = block.head * a->queries + block.query;
    float *scores = ws_take(&room, WS_KEYS * WS_QUERIES), *query = ws_take(&room, width * WS_QUERIES),
          *stage = ws_take(&room, WS_KEYS * width), *maxima = ws_take(&room, WS_QUERIES),
          *sums = ws_take(&room, width * WS_QUERIES), *totals = ws_take(&room, WS_QUERIES);
    ws_stage_columns(query, a->query + first * width, width, block.queries, width);
    __builtin_memset(sums, 0, (width + 1) * WS_QUERIES * sizeof *sums);
    WS_EACH_QUERY(i) ws_store_f32(maxima + i, ws_splat_f32(-__builtin_inff()));
    for (const int64_t seen = ws_keys_seen(a, &block); block.key < seen; block.key += WS_KEYS) {
        const int64_t at = (block.head * a->keys + block.key) * width;
        block.keys = ws_clamp(seen - block.key, 0, WS_KEYS);
        a->to_scores(ws_whole_rows(a->key + at, block.keys, WS_KEYS, width, stage), query, scores, room);
        ws_mask_scores(a, &block, scores);
        ws_weigh_scores(scores, maxima, totals, sums, width);
        a->to_queries(ws_whole_rows(a->value + at, block.keys, WS_KEYS, width, stage), scores, sums, room);
    }
    WS_EACH_QUERY(i)
    {
        const ws_vf32 total = ws_load_f32(totals + i), zero = {0};
        const ws_vf32 factor = ws_select_f32(total == 0, zero, 1 / total);
        for (int64_t column = 0; column < width; column++)
            *(ws_vf32 *)(sums + column * WS_QUERIES + i) *= factor;
        ws_store_f32(totals + i,
                     ws_select_f32(total == 0, zero, ws_log_f32(total) + ws_load_f32(maxima + i)));
    }
    /* The logarithms follow the sums, as one more row. */
    ws_copy_columns_f32(result + first * (width + 1), width + 1, sums, WS_QUERIES, block.queries, width + 1,
                        0);
}

/* Threads take blocks in turn, which evens out causal ones. */
WS_OUTLINE void ws_attend(const ws_attention *a, float *result, const ws_piece *piece)
{
    const int64_t blocks = (a->queries + WS_QUERIES - 1) / WS_QUERIES;
    for (int64_t task = piece->worker->thread; task < a->batch * a->heads * blocks;
         task += piece->worker->threads) {
        const int64_t query = task % blocks * WS_QUERIES;
        ws_attend_block(a,
                        (ws_block){task / blocks, query, ws_clamp(a->queries - query, 0, WS_QUERIES), 0, 0},
                        result, piece->scratch);
    }
}

/* Adds a block's product to the gradients of its keys or values. */
static void ws_add_to_keys(const ws_attention *a, const ws_block *block, const float *weights,
                           const float *rows, float *to, float *stage, void *scratch)
{
    if (block->keys == WS_KEYS) {
        a->to_keys(weights, rows, to, scratch);
        return;
    }
    __builtin_memset(stage, 0, WS_KEYS * a->width * sizeof *stage);
    a->to_keys(weights, rows, stage, scratch);
    ws_copy_rows_f32(to, a->width, stage, a->width, block->keys, a->width, 1);
}

static void ws_attend_block_back(const ws_attention *a, ws_block block, float *gradients, float *room)
{
    const int64_t width = a->width, first = block.head * a->queries + block.query, area = width * WS_QUERIES;
    float *weights = ws_take(&room, WS_KEYS * WS_QUERIES), *slopes = ws_take(&room, WS_KEYS * WS_QUERIES),
          *query = ws_take(&room, area), *query_stage = ws_take(&room, area),
          *gradient = ws_take(&room, area), *gradient_rows = ws_take(&room, area),
          *sums = ws_take(&room, area), *logs = ws_take(&room, WS_QUERIES),
          *means = ws_take(&room, WS_QUERIES), *key_stage = ws_take(&room, WS_KEYS * width),
          *stage = ws_take(&room, WS_KEYS * width);
    const float *query_rows =
        ws_whole_rows(a->query + first * width, block.queries, WS_QUERIES, width, query_stage);
    ws_stage_columns(query, query_rows, width, block.queries, width);
    ws_stage_columns(gradient, a->gradient + first * (width + 1), width + 1, block.queries, width);
    ws_copy_columns_f32(gradient_rows, width, gradient, WS_QUERIES, WS_QUERIES, width, 0);
    ws_stage_columns(sums, a->result + first * (width + 1), width + 1, block.queries,
                     width + 1); /* and `logs` */
    WS_EACH_QUERY(i)
    {
        ws_vf32 mean = {0}; /* of the slopes, under the weights */
        for (int64_t at = i; at < area; at += WS_QUERIES)
            mean = ws_fma_f32(ws_load_f32(sums + at), ws_load_f32(gradient + at), mean);
        ws_store_f32(means + i, mean);
    }
    __builtin_memset(sums, 0, area * sizeof *sums);
    float *to_key = gradients + a->queries * width, *to_value = to_key + a->keys * width;
    for (const int64_t seen = ws_keys_seen(a, &block); block.key < seen; block.key += WS_KEYS) {
        const int64_t at = (block.head * a->keys + block.key) * width;
        block.keys = ws_clamp(seen - block.key, 0, WS_KEYS);
        const float *key = ws_whole_rows(a->key + at, block.keys, WS_KEYS, width, key_stage);
        a->to_scores(key, query, weights, room);
        ws_mask_scores(a, &block, weights);
        a->to_scores(ws_whole_rows(a->value + at, block.keys, WS_KEYS, width, stage), gradient, slopes, room);
        for (int j = 0; j < WS_KEYS * WS_QUERIES; j += WS_QUERIES)
            WS_EACH_QUERY(i)
            {
                ws_vf32 *weight = (ws_vf32 *)(weights + j + i), *slope = (ws_vf32 *)(slopes + j + i);
                *weight = ws_exp_f32(*weight - ws_load_f32(logs + i));
                *slope = *weight * (*slope - ws_load_f32(means + i));
            }
        ws_add_to_keys(a, &block, weights, gradient_rows, to_value + block.key * width, stage, room);
        ws_add_to_keys(a, &block, slopes, query_rows, to_key + block.key * width, stage, room);
        a->to_queries(key, slopes, sums, room);
    }
    ws_copy_columns_f32(gradients + block.query * width, width, sums, WS_QUERIES, block.queries, width, 0);
}

/* A head's blocks add to the same gradients, so one thread takes all of them. */
WS_OUTLINE void ws_attend_back(const ws_attention *a, float *result, const ws_piece *piece)
{
    for (int64_t head = piece->worker->thread; head < a->batch * a->heads; head += piece->worker->threads) {
        float *gradients = result + head * (a->queries + 2 * a->keys) * a->width;
        __builtin_memset(gradients + a->queries * a->width, 0, 2 * a->keys * a->width * sizeof *result);
        for (int64_t query = 0; query < a->queries; query += WS_QUERIES)
            ws_attend_block_back(a,
                                 (ws_block){head, query, ws_clamp(a->queries - query, 0, WS_QUERIES), 0, 0},
                                 gradients, piece->scratch);
    }
}

#endif
