/* The rules, derivatives and kernels of recurrences. */
#include "autograd/autograd.h"
#include "derivatives.h"
#include "ir/recurrent.h"
#include "passes/pipeline.h"
#include "simulator.h"
#include "sized_trial.h"
#include "suite.h"

enum { MOST_STEPS = 8 };

/* A layer of `rows`, or else one with `counts`, which end at the first zero. */
typedef struct {
    ws_cell cell;
    bool reversed;
    int64_t width, batch, rows, counts[MOST_STEPS];
} layer;

static ws_recurrence recurrence_of(const layer *given, ws_dtype dtype)
{
    ws_recurrence r = {WS_RECUR,     dtype, given->cell, given->reversed, true, given->rows, given->batch,
                       given->width, 0};
    for (; r.counts < MOST_STEPS && given->counts[r.counts]; r.counts++)
        r.rows += given->rows ? 0 : given->counts[r.counts];
    return r;
}

static void shape_operands(const ws_recurrence *r, ws_shape shapes[4])
{
    shapes[0] = ws_section_shape(r, WS_TO_X);
    shapes[1] = (ws_shape){2, {shapes[0].sizes[1], r->width}};
    shapes[2] = (ws_shape){1, {shapes[0].sizes[1]}};
    shapes[3] = ws_section_shape(r, WS_ENDS);
}

static ws_id counts_of(ws_graph *graph, const layer *given, int64_t steps)
{
    ws_id each[MOST_STEPS];
    for (int64_t step = 0; step < steps; step++)
        each[step] = ws_full(graph, WS_I64, SHAPE(1), (double)given->counts[step]);
    return steps ? ws_shaped(graph, WS_CONCAT, WS_I64, SHAPE(steps), (int)steps, each, &(int64_t){0})
                 : WS_NONE;
}

static ws_id on_samples(sample *test, const layer *given, bool saves)
{
    ws_recurrence r = recurrence_of(given, WS_F64);
    r.saves = saves;
    ws_shape shapes[4];
    shape_operands(&r, shapes);
    ws_id operands[5] = {[WS_COUNTS_OPERAND] = counts_of(&test->graph, given, r.counts)};
    for (int i = 0; i < 4; i++)
        operands[i] = sample_random(test, &shapes[i], -1, 1);
    return ws_recur(&test->graph, &r, operands);
}

static void derivatives_match_finite_differences(void)
{
    for (int i = 0; i < 2 * WS_CELL_COUNT; i++) {
        const layer dense = {(ws_cell)(i / 2), i / 2 % 2, 2, 2, .rows = 4};
        const layer packed = {(ws_cell)(i / 2), i / 2 % 2 == 0, 2, 2, .counts = {2, 1}};
        sample test = {0};
        ws_graph *graph = &test.graph;
        const ws_id id = on_samples(&test, i % 2 ? &packed : &dense, i != 0);
        const ws_id ends =
            ws_reduce(graph, WS_SUM, ws_unary(graph, WS_EXP, ws_section_of(graph, id, WS_ENDS)), 3);
        CU_ASSERT(
            derivatives_hold(&test, ws_binary(graph, WS_MUL, ws_section_of(graph, id, WS_OUTPUTS), ends)));
    }
}

static void what_is_saved_has_no_derivative(void)
{
    sample test = {0};
    const ws_id id = on_samples(&test, &(layer){WS_CELL_GRU, false, 2, 2, .rows = 4}, true);
    ws_id saved = ws_section_of(&test.graph, id, WS_SAVED), gradient = WS_NONE;
    CU_ASSERT_EQUAL(ws_differentiate(&test.graph, 1, &saved, &saved, 1, test.inputs, &gradient, NULL),
                    WS_UNSUPPORTED);
    ws_graph_free(&test.graph);
}

static void the_verifier_knows_every_number(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    const ws_id id = on_samples(&test, &(layer){WS_CELL_LSTM, false, 3, 2, .rows = 4}, true);
    CU_ASSERT_EQUAL(ws_verify(graph, NULL), WS_OK);
    for (ws_id node = 0; node <= id; node++) {
        int64_t *numbers = graph->numbers.items + ws_at(graph, node)->numbers_at;
        for (int i = 0; i < ws_at(graph, node)->rank + (node == id ? WS_RECURRENCE_ATTRS : 0); i++) {
            numbers[i] += 2;
            CU_ASSERT_EQUAL(ws_verify(graph, NULL), WS_INVALID);
            numbers[i] -= 2;
        }
    }
    ws_graph_free(graph);
    test = (sample){0};
    on_samples(&test, &(layer){WS_CELL_TANH, false, 3, 2, .rows = 5}, true); /* half a step too many */
    CU_ASSERT_EQUAL(ws_verify(graph, NULL), WS_INVALID);
    ws_graph_free(graph);
}

/* Stores all that the layer gives, with and without saving, and all of its backward pass. */
static void add_layer(trial *test, ws_recurrence r, ws_id counts)
{
    ws_graph *graph = &test->graph;
    const ws_dtype dtype = r.dtype;
    ws_shape shapes[4];
    shape_operands(&r, shapes);
    ws_id operands[5] = {[WS_COUNTS_OPERAND] = counts};
    for (int i = 0; i < 4; i++) {
        const ws_id centred =
            ws_binary(graph, WS_SUB, trial_input(test, dtype, &shapes[i]), ws_const(graph, dtype, 0.5));
        operands[i] = ws_binary(graph, WS_MUL, centred, ws_const(graph, dtype, i == 1 ? 0.25 : 2));
    }
    r.saves = false;
    trial_output(test, ws_recur(graph, &r, operands), WS_FRESH);
    r.saves = true;
    trial_output(test, operands[0] = ws_recur(graph, &r, operands), WS_FRESH);
    operands[2] = ws_transpose(graph, trial_input(test, dtype, SHAPE(r.width, r.rows)));
    r.op = WS_RECUR_BACK;
    trial_output(test, ws_recur(graph, &r, operands), WS_FRESH);
}

static void add_layers(trial *test, const layer *layers, size_t count, ws_dtype dtype)
{
    for (size_t i = 0; i < count; i++) {
        const ws_recurrence r = recurrence_of(&layers[i], dtype);
        add_layer(test, r, counts_of(&test->graph, &layers[i], r.counts));
    }
}

static const layer small[] = {
    {WS_CELL_TANH, false, 1, 1, .rows = 1},
    {WS_CELL_RELU, true, 7, 5, .rows = 15},
    {WS_CELL_GRU, false, 19, 7, .counts = {7, 7, 4, 3, 2, 1, 1}},
    {WS_CELL_LSTM, true, 21, 7, .counts = {7, 6, 6, 2, 1}},
    /* Counts that rise, are too many or too few, miss the batch, or are negative. */
    {WS_CELL_LSTM, false, 5, 2, .counts = {2, 1, 2}},
    {WS_CELL_GRU, true, 5, 2, 4, {2, 2, 2}},
    {WS_CELL_GRU, false, 5, 2, 4, {2, 1}},
    {WS_CELL_TANH, true, 5, 2, .counts = {3, 1}},
    {WS_CELL_TANH, true, 5, 2, 3, {2, 2, -1}},
};

static void schedules_match_the_reference(void)
{
    trial test = {.seed = 1};
    ws_schedule schedule;
    add_layers(&test, small, sizeof small / sizeof *small, WS_F32);
    const ws_target target = {.threads = 3, .cache_bytes = 4 << 10};
    CU_ASSERT_EQUAL_FATAL(ws_schedule_graph(&test.graph, &target, &schedule, NULL), WS_OK);
    CU_ASSERT(trial_agrees(&test, simulator_run, &schedule, 3));
    ws_schedule_free(&schedule);
    ws_graph_free(&test.graph);
}

static void kernels_match_the_reference(void)
{
    static const layer large[] = {
        {WS_CELL_GRU, true, 8, 170, .rows = 340}, /* more rows than are multiplied at once */
        {WS_CELL_LSTM, false, 64, 2, .counts = {2, 2, 2, 2, 2, 2, 1}}, /* few rows take several panels */
        {WS_CELL_LSTM, true, 150, 6, .counts = {6, 4, 3}},             /* threads divide the width */
        {WS_CELL_GRU, false, 160, 3, .rows = 9},                       /* and the weight is not packed */
    };
    trial test = {.seed = 2};
    for (ws_dtype dtype = WS_F32; dtype <= WS_F64; dtype++) {
        add_layers(&test, small, sizeof small / sizeof *small, dtype);
        add_layers(&test, large, sizeof large / sizeof *large, dtype);
    }
    ws_program_free(trial_compile(&test, &(ws_target){.threads = 3, .cache_bytes = 512 << 10}));
    ws_graph_free(&test.graph);
}

static void one_program_serves_every_size(void)
{
    sized_trial sized = {.test = {.seed = 3}, .sizing.example = {4, 3, 20}};
    ws_graph *graph = &sized.test.graph;
    sized_begin(&sized);
    const int64_t steps = sized.n[0], batch = sized.n[1], rows = ws_times(steps, batch);
    add_layer(&sized.test, (ws_recurrence){WS_RECUR, WS_F32, WS_CELL_LSTM, true, true, rows, batch, 16, 0},
              WS_NONE);
    add_layer(&sized.test,
              (ws_recurrence){WS_RECUR, WS_F32, WS_CELL_GRU, false, true, rows, batch, sized.n[2], steps},
              ws_expand(graph, sized_const(graph, WS_I64, batch), SHAPE(steps)));
    sized_end(&sized);
    ws_program *program = sized_compile(&sized, &(ws_target){.threads = 2, .cache_bytes = 16 << 10});
    const int64_t symbols[][SYMBOLS] = {{1, 1, 1},  {2, 2, 2},  {9, 1, 33},
                                        {1, 60, 7}, {5, 7, 48}, {2, 3, 130}};
    for (int i = 0; i < (int)(sizeof symbols / sizeof *symbols); i++)
        CU_ASSERT(sized_agrees(&sized, program, symbols[i], 1 + i % 2));
    ws_program_free(program);
    sized_free(&sized);
}

WS_SUITE("recurrent", WS_TEST(derivatives_match_finite_differences), WS_TEST(what_is_saved_has_no_derivative),
         WS_TEST(the_verifier_knows_every_number), WS_TEST(schedules_match_the_reference),
         WS_TEST(kernels_match_the_reference), WS_TEST(one_program_serves_every_size))
