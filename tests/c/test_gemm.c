/* Small whole numbers make every product exact, so results must equal the plain loop's. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/emit.h"
#include "kernels/cpu/gemm/gemm.h"
#include "runtime/cpu/library.h"
#include "suite.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef void product_function(const void *a, const void *b, void *c, void *scratch);

typedef struct {
    char *memory;
    int64_t count, origin;
    ws_dtype dtype;
    ws_matrix_strides strides;
} matrix;

static uint32_t seed = 1;

static int64_t draw(int64_t limit)
{
    seed = seed * 1664525 + 1013904223;
    return (seed >> 8) % limit;
}

static int64_t place(const matrix *x, int64_t i, int64_t j)
{
    return x->origin + i * x->strides.row + j * x->strides.column;
}

static double get(const matrix *x, int64_t at)
{
    return x->dtype == WS_F32 ? ((float *)x->memory)[at] : ((double *)x->memory)[at];
}

static void set(matrix *x, int64_t at, double value)
{
    if (x->dtype == WS_F32)
        ((float *)x->memory)[at] = (float)value;
    else
        ((double *)x->memory)[at] = value;
}

/* Gaps between the elements hold NaN, and so do the elements unless `filled`. */
static matrix make_matrix(ws_dtype dtype, int64_t rows, int64_t columns, ws_matrix_strides strides,
                          bool filled)
{
    int64_t down = ws_max(rows - 1, 0) * strides.row, across = ws_max(columns - 1, 0) * strides.column;
    matrix x = {NULL, llabs(down) + llabs(across) + 1, -ws_min(down, 0) - ws_min(across, 0), dtype, strides};
    x.memory = malloc((size_t)x.count * ws_dtypes[dtype].bytes);
    for (int64_t at = 0; at < x.count; at++)
        set(&x, at, NAN);
    for (int64_t i = 0; filled && i < rows * columns; i++)
        set(&x, place(&x, i / columns, i % columns), (double)draw(9) - 4);
    return x;
}

static void *start(const matrix *x)
{
    return x->memory + x->origin * (int64_t)ws_dtypes[x->dtype].bytes;
}

static bool is_right(const ws_gemm *p, product_function *function, size_t scratch_bytes)
{
    matrix a = make_matrix(p->dtype, p->m, p->k, p->a, true),
           b = make_matrix(p->dtype, p->k, p->n, p->b, true);
    matrix c = make_matrix(p->dtype, p->m, p->n, p->c, p->accumulate);
    matrix expected = make_matrix(p->dtype, p->m, p->n, p->c, false);
    for (int64_t i = 0; i < p->m; i++)
        for (int64_t j = 0; j < p->n; j++) {
            double sum = p->accumulate ? get(&c, place(&c, i, j)) : 0;
            for (int64_t k = 0; k < p->k; k++)
                sum += get(&a, place(&a, i, k)) * get(&b, place(&b, k, j));
            set(&expected, place(&c, i, j), sum);
        }
    void *scratch = aligned_alloc(64, scratch_bytes ? scratch_bytes : 64);
    memset(scratch, 0xff, scratch_bytes);
    function(start(&a), start(&b), start(&c), scratch);
    bool right = true;
    for (int64_t at = 0; at < c.count; at++)
        right &= get(&c, at) == get(&expected, at) || (isnan(get(&c, at)) && isnan(get(&expected, at)));
    free(scratch);
    free(a.memory);
    free(b.memory);
    free(c.memory);
    free(expected.memory);
    return right;
}

static void check(const ws_gemm *products, size_t count, int vector_bytes)
{
    ws_text text = {0};
    ws_routine_set set = {.vector_bytes = vector_bytes};
    ws_emit_prelude(&text, 0);
    for (size_t i = 0; i < count; i++)
        ws_line(&text, "void *entry_%zu = gemm_%d;", i, ws_emit_gemm(&text, &set, &products[i]).number);
    ws_library *library;
    ws_error error = {""};
    if (ws_library_load(ws_text_string(&text), 1, &library, &error) != WS_OK) puts(error.message);
    CU_ASSERT_STRING_EQUAL_FATAL(error.message, "");
    for (size_t i = 0; i < count; i++) {
        product_function **entry = ws_library_symbol(library, ws_code_of("entry_%zu", i).text);
        bool right = is_right(&products[i], *entry, ws_emit_gemm(&text, &set, &products[i]).scratch_bytes);
        if (!right) printf("product %zu is wrong with vectors of %d bytes\n", i, vector_bytes);
        CU_ASSERT(right);
    }
    ws_library_free(library);
    ws_routine_set_free(&set);
    ws_text_free(&text);
}

static ws_matrix_strides layout(int64_t rows, int64_t columns, int64_t kind)
{
    const ws_matrix_strides kinds[] = {{columns, 1},  {1, rows},        {columns + 3, 1},
                                       {1, rows + 5}, {2 * columns, 2}, {-columns, 1},
                                       {1, -rows},    {0, 1},           {0, 0}};
    return kinds[kind];
}

/* The bits of `form` transpose a, b and c. */
static ws_gemm dense(ws_dtype dtype, int64_t m, int64_t k, int64_t n, int form)
{
    return (ws_gemm){
        dtype, m, n, k, layout(m, k, form & 1), layout(k, n, form >> 1 & 1), .c = layout(m, n, form >> 2)};
}

static void multiplies_every_form_across_cache_blocks(void)
{
    ws_gemm products[] = {
        dense(WS_F32, 60, 300, 520, 0), dense(WS_F32, 60, 300, 520, 1), dense(WS_F32, 60, 300, 520, 2),
        dense(WS_F32, 96, 300, 520, 3), dense(WS_F32, 96, 300, 520, 4), dense(WS_F32, 320, 270, 320, 6),
        dense(WS_F32, 8, 100, 4200, 0), dense(WS_F32, 8, 1030, 50, 2),  dense(WS_F32, 1, 1568, 128, 2),
        dense(WS_F32, 64, 64, 1, 2),    dense(WS_F32, 64, 1, 64, 0),    dense(WS_F32, 2, 500, 3, 1),
        dense(WS_F32, 7, 43, 1024, 0),  dense(WS_F64, 131, 277, 70, 1), dense(WS_F32, 20, 333, 100, 0),
    };
    for (size_t i = 0; i < COUNT(products); i += 2)
        products[i].accumulate = true;
    check(products, COUNT(products), 0);
}

static void handles_empty_sizes(void)
{
    ws_gemm products[] = {dense(WS_F32, 0, 3, 4, 0), dense(WS_F32, 3, 0, 4, 0), dense(WS_F64, 3, 4, 0, 0),
                          dense(WS_F64, 3, 0, 4, 4), dense(WS_F32, 3, 0, 4, 0)};
    products[4].accumulate = true;
    check(products, COUNT(products), 0);
}

static void multiplies_any_strides_at_every_vector_width(void)
{
    static const int64_t sizes[] = {1, 2, 3, 6, 10, 16, 17, 33, 70};
    for (int bytes = 16; bytes <= 4 * ws_vector_unit_for(0, WS_F32).lanes; bytes *= 2) {
        ws_gemm products[14];
        for (size_t i = 0; i < COUNT(products); i++) {
            int64_t m = sizes[draw(9)], n = sizes[draw(9)], k = sizes[draw(9)] * (1 + 4 * draw(2));
            products[i] = (ws_gemm){i % 3 ? WS_F32 : WS_F64, m, n, k, .accumulate = draw(2)};
            products[i].a = layout(m, k, draw(9));
            products[i].b = layout(k, n, draw(9));
            products[i].c = layout(m, n, draw(7));
        }
        check(products, COUNT(products), bytes);
    }
}

static void emits_a_repeated_product_once(void)
{
    ws_text text = {0};
    ws_routine_set set = {0};
    const ws_gemm first = dense(WS_F32, 64, 32, 64, 0), second = dense(WS_F32, 64, 32, 64, 2);
    int number = ws_emit_gemm(&text, &set, &first).number;
    CU_ASSERT_NOT_EQUAL(ws_emit_gemm(&text, &set, &second).number, number);
    size_t length = text.bytes.count;
    CU_ASSERT_EQUAL(ws_emit_gemm(&text, &set, &first).number, number);
    CU_ASSERT_EQUAL(text.bytes.count, length);
    ws_routine_set_free(&set);
    ws_text_free(&text);
}

/* With narrower vectors the arithmetic outweighs a copy. */
static void reads_a_large_weight_in_place_for_a_small_batch(void)
{
    for (int vector_bytes = 32; vector_bytes <= 64; vector_bytes *= 2)
        for (int form = 0; form <= 2; form += 2) {
            const ws_gemm product = dense(WS_F32, 8, 2048, 2048, form);
            ws_gemm_blocking plan =
                ws_choose_gemm_blocking(&product, ws_vector_unit_for(vector_bytes, WS_F32));
            CU_ASSERT(!plan.swapped && !plan.pack_b);
        }
}

WS_SUITE("gemm", WS_TEST(multiplies_every_form_across_cache_blocks), WS_TEST(handles_empty_sizes),
         WS_TEST(multiplies_any_strides_at_every_vector_width), WS_TEST(emits_a_repeated_product_once),
         WS_TEST(reads_a_large_weight_in_place_for_a_small_batch))
