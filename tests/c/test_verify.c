/* The verifier accepts a node that keeps its operator's rules, and refuses each way of breaking them. */
#include <string.h>

#include "sample.h"
#include "suite.h"

/* The nodes that every case starts with. */
enum { MATRIX, ROW, DOUBLES, HALVES, MASK, INDEX, TALL, EMPTY, CHECKED, START };

static ws_graph start(void)
{
    ws_graph graph = {0};
    ws_input(&graph, MATRIX, WS_F32, SIZES(2, 3), NULL);
    ws_input(&graph, ROW, WS_F32, SIZES(1, 3), NULL);
    ws_input(&graph, DOUBLES, WS_F64, SIZES(2, 3), NULL);
    ws_input(&graph, HALVES, WS_BF16, SIZES(2, 3), NULL);
    ws_input(&graph, MASK, WS_BOOL, SIZES(2, 3), NULL);
    ws_input(&graph, INDEX, WS_I64, SIZES(1, 1), NULL);
    ws_input(&graph, TALL, WS_F32, SIZES(3, 2), NULL);
    ws_input(&graph, EMPTY, WS_F32, SIZES(0, 3), NULL);
    ws_append(&graph, &(ws_spec){WS_CHECK, WS_BOOL, 0, 1, 3, NULL, (ws_id[]){INDEX}, (int64_t[]){0, 2, 0}});
    return graph;
}

typedef struct {
    int count;
    int64_t items[4];
} list;

#define OF(...) ((list){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define NONE ((list){0})

static bool valid(ws_op op, ws_dtype dtype, list sizes, list operands, list attrs)
{
    ws_graph graph = start();
    ws_id ids[4] = {0};
    for (int i = 0; i < operands.count; i++)
        ids[i] = (ws_id)operands.items[i];
    ws_append(&graph,
              &(ws_spec){op, dtype, sizes.count, operands.count, attrs.count, sizes.items, ids, attrs.items});
    ws_status status = ws_verify(&graph, NULL);
    CU_ASSERT(status == WS_OK || status == WS_INVALID);
    ws_graph_free(&graph);
    return status == WS_OK;
}

static void operands_are_earlier_values(void)
{
    CU_ASSERT(valid(WS_NEG, WS_F32, OF(2, 3), OF(MATRIX), NONE));
    CU_ASSERT_FALSE(valid(WS_NEG, WS_F32, OF(2, 3), OF(START), NONE));
    CU_ASSERT_FALSE(valid(WS_NEG, WS_F32, OF(2, 3), OF(WS_NONE), NONE));
    CU_ASSERT_FALSE(valid(WS_NEG, WS_F32, OF(2, 3), OF(MATRIX, MATRIX), NONE));
    CU_ASSERT_FALSE(valid(WS_NOT, WS_BOOL, NONE, OF(CHECKED), NONE));
    CU_ASSERT_FALSE(valid(WS_OP_COUNT, WS_F32, NONE, NONE, NONE));
}

static void pointwise_types_and_shapes(void)
{
    CU_ASSERT(valid(WS_ADD, WS_F32, OF(2, 3), OF(MATRIX, ROW), NONE));
    CU_ASSERT(valid(WS_LT, WS_BOOL, OF(2, 3), OF(MATRIX, ROW), NONE));
    CU_ASSERT(valid(WS_WHERE, WS_F32, OF(2, 3), OF(MASK, MATRIX, ROW), NONE));
    CU_ASSERT_FALSE(valid(WS_ADD, WS_F32, OF(2, 3), OF(MATRIX, TALL), NONE));
    CU_ASSERT_FALSE(valid(WS_ADD, WS_F64, OF(2, 3), OF(MATRIX, DOUBLES), NONE));
    CU_ASSERT_FALSE(valid(WS_ADD, WS_BF16, OF(2, 3), OF(HALVES, HALVES), NONE));
    CU_ASSERT_FALSE(valid(WS_ADD, WS_BOOL, OF(2, 3), OF(MASK, MASK), NONE));
    CU_ASSERT_FALSE(valid(WS_EXP, WS_I64, OF(1, 1), OF(INDEX), NONE));
    CU_ASSERT_FALSE(valid(WS_NOT, WS_F32, OF(2, 3), OF(MATRIX), NONE));
    CU_ASSERT_FALSE(valid(WS_LT, WS_F32, OF(2, 3), OF(MATRIX, ROW), NONE));
    CU_ASSERT_FALSE(valid(WS_WHERE, WS_F32, OF(2, 3), OF(MATRIX, MATRIX, ROW), NONE));
}

static void sizes_do_not_overflow(void)
{
    CU_ASSERT(valid(WS_VIEW, WS_F32, OF(1 << 20, 1 << 20), OF(MATRIX), OF(0, 0, 0)));
    CU_ASSERT_FALSE(valid(WS_VIEW, WS_F32, OF(1LL << 40, 1LL << 40), OF(MATRIX), OF(0, 0, 0)));
    CU_ASSERT_FALSE(valid(WS_VIEW, WS_F32, OF(5), OF(MATRIX), OF(0, 1LL << 62)));
    CU_ASSERT_FALSE(valid(WS_IOTA, WS_I64, OF(-1), NONE, NONE));
}

static void views_stay_inside(void)
{
    CU_ASSERT(valid(WS_VIEW, WS_F32, OF(3), OF(MATRIX), OF(5, -2)));
    CU_ASSERT_FALSE(valid(WS_VIEW, WS_F32, OF(3), OF(MATRIX), OF(3, -2)));
    CU_ASSERT_FALSE(valid(WS_VIEW, WS_F32, OF(3), OF(MATRIX), OF(2, 2)));
    CU_ASSERT_FALSE(valid(WS_VIEW, WS_F32, OF(3), OF(MATRIX), OF(0)));
    CU_ASSERT(valid(WS_PLACE, WS_F32, OF(2, 3), OF(MATRIX, ROW), OF(3, 0, 1)));
    CU_ASSERT_FALSE(valid(WS_PLACE, WS_F32, OF(2, 3), OF(MATRIX, ROW), OF(4, 0, 1)));
    CU_ASSERT_FALSE(valid(WS_PLACE, WS_F64, OF(2, 3), OF(DOUBLES, ROW), OF(3, 0, 1)));
}

static void reductions_keep_the_rank(void)
{
    CU_ASSERT(valid(WS_SUM, WS_F32, OF(2, 1), OF(MATRIX), OF(2)));
    CU_ASSERT(valid(WS_SUM, WS_F32, OF(1, 3), OF(EMPTY), OF(1)));
    CU_ASSERT(valid(WS_ARGMAX, WS_I64, OF(2, 1), OF(MATRIX), OF(1)));
    CU_ASSERT_FALSE(valid(WS_SUM, WS_F32, OF(2), OF(MATRIX), OF(2)));
    CU_ASSERT_FALSE(valid(WS_SUM, WS_F32, OF(2, 3), OF(MATRIX), OF(4)));
    CU_ASSERT_FALSE(valid(WS_MAX, WS_F32, OF(1, 3), OF(EMPTY), OF(1)));
    CU_ASSERT_FALSE(valid(WS_ARGMAX, WS_F32, OF(2, 1), OF(MATRIX), OF(1)));
    CU_ASSERT_FALSE(valid(WS_CUMSUM, WS_F32, OF(2, 3), OF(MATRIX), OF(2)));
}

static void products_and_concatenations_fit(void)
{
    CU_ASSERT(valid(WS_MATMUL, WS_F32, OF(2, 2), OF(MATRIX, TALL), NONE));
    CU_ASSERT_FALSE(valid(WS_MATMUL, WS_F32, OF(2, 3), OF(MATRIX, MATRIX), NONE));
    CU_ASSERT_FALSE(valid(WS_MATMUL, WS_F64, OF(2, 2), OF(DOUBLES, TALL), NONE));
    CU_ASSERT(valid(WS_CONCAT, WS_F32, OF(3, 3), OF(MATRIX, EMPTY, ROW), OF(0)));
    CU_ASSERT_FALSE(valid(WS_CONCAT, WS_F32, OF(4, 3), OF(MATRIX, ROW), OF(0)));
    CU_ASSERT_FALSE(valid(WS_CONCAT, WS_F32, OF(2, 6), OF(MATRIX, ROW), OF(1)));
    CU_ASSERT_FALSE(valid(WS_CONCAT, WS_F32, OF(0, 3), NONE, OF(0)));
}

static void indices_have_something_to_pick(void)
{
    CU_ASSERT(valid(WS_GATHER, WS_F32, OF(1, 3), OF(MATRIX, INDEX), OF(0)));
    CU_ASSERT(valid(WS_SCATTER_ADD, WS_F32, OF(2, 3), OF(MATRIX, INDEX, ROW), OF(0)));
    CU_ASSERT_FALSE(valid(WS_GATHER, WS_F32, OF(1, 3), OF(EMPTY, INDEX), OF(0)));
    CU_ASSERT_FALSE(valid(WS_GATHER, WS_F32, OF(1, 3), OF(MATRIX, ROW), OF(0)));
    CU_ASSERT_FALSE(valid(WS_SCATTER, WS_F32, OF(2, 3), OF(MATRIX, INDEX, MATRIX), OF(0)));
}

static void outputs_overwrite_only_a_matching_input(void)
{
    CU_ASSERT(valid(WS_OUTPUT, WS_F32, OF(2, 3), OF(MATRIX), OF(START, MATRIX, 3, 1)));
    CU_ASSERT(valid(WS_OUTPUT, WS_F32, OF(2, 3), OF(MATRIX), OF(START, WS_OVERLAPS, 1, 2)));
    CU_ASSERT_FALSE(valid(WS_OUTPUT, WS_F32, OF(2, 3), OF(MATRIX), OF(START, TALL, 3, 1)));
    CU_ASSERT_FALSE(valid(WS_OUTPUT, WS_F32, OF(2, 3), OF(MATRIX), OF(START, DOUBLES, 3, 1)));
    CU_ASSERT_FALSE(valid(WS_OUTPUT, WS_F32, OF(2, 3), OF(MATRIX), OF(START, WS_FRESH, -3, 1)));
}

static void results_follow_their_delegate(void)
{
    CU_ASSERT(valid(WS_DELEGATE, WS_BOOL, NONE, OF(MATRIX), OF(0, 0)));
    CU_ASSERT_FALSE(valid(WS_DELEGATE, WS_BOOL, NONE, OF(MATRIX), OF(0, 1)));
    CU_ASSERT_FALSE(valid(WS_RESULT, WS_F32, NONE, OF(MATRIX), OF(0)));
}

static void the_message_names_the_node(void)
{
    ws_graph graph = start();
    ws_unary(&graph, WS_EXP, MASK);
    ws_error error;
    CU_ASSERT_EQUAL(ws_verify(&graph, &error), WS_INVALID);
    CU_ASSERT(strstr(error.message, "v9") && strstr(error.message, "exp"));
    graph.failed = true;
    CU_ASSERT_EQUAL(ws_verify(&graph, &error), WS_NO_MEMORY);
    ws_graph_free(&graph);
}

WS_SUITE("verify", WS_TEST(operands_are_earlier_values), WS_TEST(pointwise_types_and_shapes),
         WS_TEST(sizes_do_not_overflow), WS_TEST(views_stay_inside), WS_TEST(reductions_keep_the_rank),
         WS_TEST(products_and_concatenations_fit), WS_TEST(indices_have_something_to_pick),
         WS_TEST(outputs_overwrite_only_a_matching_input), WS_TEST(results_follow_their_delegate),
         WS_TEST(the_message_names_the_node))
