#include "autograd/products.h"

#include <stdlib.h>

enum { LEAST_USES_TO_JOIN = 3 };

static bool has_swapped_strides(const ws_graph *graph, ws_id matrix)
{
    if (ws_op_of(graph, matrix) != WS_VIEW) return false;
    const int64_t *last_strides = ws_attrs(graph, matrix) + 1 + ws_at(graph, matrix)->rank - 2;
    return last_strides[0] == 1 && last_strides[1] > 1;
}

/* The node that may take a factor's gradient directly: each use of a weight has a transpose of its own. */
static ws_id owner_of(const ws_sums *sums, ws_id factor)
{
    const ws_graph *graph = sums->graph;
    if (!has_swapped_strides(graph, factor) || ws_sum_of(sums, factor)->is_input) return factor;
    ws_id source = ws_operand(graph, factor, 0);
    const int64_t *sizes = ws_sizes(graph, factor);
    ws_shape shape = ws_shape_of(graph, source);
    bool is_transpose = ws_at(graph, factor)->rank == 2 && ws_attrs(graph, factor)[2] == sizes[0] &&
                        ws_shape_equal(&shape, &(ws_shape){2, {sizes[1], sizes[0]}});
    return is_transpose ? source : factor;
}

void ws_count_product(ws_sums *sums, ws_id id)
{
    for (int i = 0; i < 2; i++) {
        ws_id factor = ws_operand(sums->graph, id, i);
        if (ws_is_wanted(sums, factor)) ws_sum_of(sums, owner_of(sums, factor))->product_uses++;
    }
}

static ws_id multiply(ws_graph *graph, ws_product_term product)
{
    product.factors[product.transposed] = ws_transpose(graph, product.factors[product.transposed]);
    return ws_matmul(graph, product.factors[0], product.factors[1]);
}

/* The axis that is summed over, in both factors. */
static int inner_axis(const ws_graph *graph, const ws_product_term *product)
{
    return ws_at(graph, product->factors[0])->rank - 2 + product->transposed;
}

/* Whether copying the factors costs less than reading and writing the result. */
static bool is_thin(const ws_graph *graph, const ws_product_term *product, ws_id owner)
{
    return ws_elements(graph, product->factors[0]) + ws_elements(graph, product->factors[1]) <=
           2 * ws_elements(graph, owner);
}

/* The product is not transposed afterwards, so that a weight's gradient is laid out as the weight is. */
static void add_product(ws_sums *sums, ws_id factor, ws_id left, ws_id right, int transposed)
{
    ws_graph *graph = sums->graph;
    if (graph->failed || !ws_is_wanted(sums, factor)) return;
    bool swapped = has_swapped_strides(graph, factor);
    ws_id owner = owner_of(sums, factor);
    ws_sum *sum = ws_sum_of(sums, owner);
    ws_product_term product = {
        {swapped ? right : left, swapped ? left : right}, transposed, sum->last_product};
    if (swapped && owner == factor)
        ws_add_term(sums, factor, ws_transpose(graph, multiply(graph, product)));
    else if (sum->product_uses < LEAST_USES_TO_JOIN || !is_thin(graph, &product, owner))
        ws_add_term(sums, owner, multiply(graph, product));
    else if (WS_PUSH(sums->products, product))
        sum->last_product = (int32_t)sums->products.count - 1;
    else
        graph->failed = true;
}

void ws_matmul_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_id left = ws_operand(sums->graph, id, 0), right = ws_operand(sums->graph, id, 1);
    add_product(sums, left, gradient, right, 1);
    add_product(sums, right, left, gradient, 0);
}

/* One side of all the node's products of this form, concatenated; WS_NONE if there are none. */
static ws_id joined_factors(ws_sums *sums, ws_id id, int transposed, int side)
{
    ws_graph *graph = sums->graph;
    WS_ARRAY(ws_id) factors = {0};
    int64_t axis = 0, length = 0;
    for (int32_t at = ws_sum_of(sums, id)->last_product; at != WS_NONE;
         at = sums->products.items[at].previous) {
        const ws_product_term *product = &sums->products.items[at];
        if (product->transposed != transposed) continue;
        axis = inner_axis(graph, product);
        length += ws_sizes(graph, product->factors[side])[axis];
        if (!WS_PUSH(factors, product->factors[side])) graph->failed = true;
    }
    ws_id joined = factors.count ? factors.items[0] : WS_NONE;
    if (factors.count > 1) {
        ws_shape shape = ws_shape_of(graph, joined);
        shape.sizes[axis] = length;
        joined = ws_shaped(graph, WS_CONCAT, ws_dtype_of(graph, id), &shape, (int)factors.count,
                           factors.items, &axis);
    }
    free(factors.items);
    return joined;
}

void ws_settle_products(ws_sums *sums, ws_id id)
{
    for (int transposed = 0; transposed < 2; transposed++) {
        ws_id left = joined_factors(sums, id, transposed, 0), right = joined_factors(sums, id, transposed, 1);
        if (left != WS_NONE)
            ws_add_term(sums, id,
                        multiply(sums->graph, (ws_product_term){{left, right}, transposed, WS_NONE}));
    }
    ws_sum_of(sums, id)->last_product = WS_NONE;
}
