#include "sized_trial.h"

#include <CUnit/Basic.h>
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"

void sized_begin(sized_trial *sized)
{
    sized->sizing.symbol_count = SYMBOLS;
    sized->algebra = ws_open_algebra(&sized->sizing, sized->sizing.example);
    for (int i = 0; i < SYMBOLS; i++) {
        const ws_polynomial symbol = ws_symbol_polynomial(i);
        sized->sizing.example[i] = ws_max(sized->sizing.example[i], 1);
        ws_assume_size(sized->n[i] = ws_number_for(&symbol));
    }
}

ws_id sized_const(ws_graph *graph, ws_dtype dtype, int64_t number)
{
    if (!ws_varies(number)) return ws_const(graph, dtype, (double)number);
    return ws_shaped(graph, WS_IOTA, dtype, &(ws_shape){0}, 0, NULL, &number);
}

static void add_variable(sized_trial *sized, uint32_t at)
{
    const int64_t number = sized->test.graph.numbers.items[at];
    const ws_definition *own = &sized->algebra->definitions.items[ws_definition_of(number)];
    CU_ASSERT_EQUAL_FATAL(own->op, WS_POLYNOMIAL);
    ws_polynomial polynomial = {0};
    ws_add_multiple(&polynomial, number < 0 ? -1 : 1, &sized->algebra->polynomials.items[own->operands[0]]);
    uint32_t found = 0;
    while (found < sized->sizing.polynomials.count &&
           !ws_polynomial_equal(&sized->sizing.polynomials.items[found], &polynomial))
        found++;
    if (found == sized->sizing.polynomials.count)
        CU_ASSERT_FATAL(WS_PUSH(sized->sizing.polynomials, polynomial));
    CU_ASSERT_FATAL(WS_PUSH(sized->sizing.variables, (ws_variable){at, found}));
}

void sized_end(sized_trial *sized)
{
    ws_graph *graph = &sized->test.graph;
    WS_EACH (node, graph->nodes) {
        for (uint32_t i = 0; node->op != WS_CONST && i < (uint32_t)node->rank + node->attr_count; i++)
            if (ws_varies(graph->numbers.items[node->numbers_at + i]))
                add_variable(sized, node->numbers_at + i);
        if (node->op == WS_IOTA && !node->rank) node->op = WS_CONST;
    }
    ws_close_algebra(sized->algebra);
    sized_move(sized, sized->sizing.example);
}

void sized_move(sized_trial *sized, const int64_t *symbols)
{
    ws_graph *graph = &sized->test.graph;
    memmove(sized->sizing.example, symbols, SYMBOLS * sizeof *symbols);
    ws_id id = 0;
    WS_EACH (variable, sized->sizing.variables) {
        int64_t *number = &graph->numbers.items[variable->at];
        ws_evaluate(&sized->sizing.polynomials.items[variable->polynomial], symbols, number);
        while (id + 1 < ws_count(graph) && ws_at(graph, id + 1)->numbers_at <= variable->at)
            id++;
        if (ws_op_of(graph, id) == WS_CONST && ws_is_float(ws_dtype_of(graph, id)))
            memcpy(number, &(double){(double)*number}, sizeof *number);
    }
    ws_error error = {""};
    if (ws_verify(graph, &error) != WS_OK) printf("\n%s\n", error.message);
    CU_ASSERT_FALSE_FATAL(*error.message);
}

void sized_free(sized_trial *sized)
{
    ws_graph_free(&sized->test.graph);
    free(sized->sizing.polynomials.items);
    free(sized->sizing.variables.items);
}

ws_program *sized_compile(sized_trial *sized, const ws_target *target)
{
    ws_program *program = NULL;
    ws_error error = {""};
    if (ws_program_compile_for(&sized->test.graph, &sized->sizing, target, &program, &error) != WS_OK)
        printf("\n%s\n", error.message);
    CU_ASSERT_PTR_NOT_NULL_FATAL(program);
    return program;
}

typedef struct {
    ws_program *program;
    const int64_t *symbols;
} sized_run;

static ws_status run_at_symbols(const void *subject, const ws_bindings *bindings)
{
    const sized_run *run = subject;
    ws_bindings with_symbols = *bindings;
    with_symbols.symbols = run->symbols;
    return ws_program_run(run->program, &with_symbols);
}

bool sized_agrees(sized_trial *sized, ws_program *program, const int64_t *symbols, int threads)
{
    sized_move(sized, symbols);
    bool agrees = ws_program_fits(program, symbols) &&
                  trial_agrees(&sized->test, run_at_symbols, &(sized_run){program, symbols}, threads);
    if (!agrees)
        printf("\nat %ld, %ld and %ld, on %d threads\n", (long)symbols[0], (long)symbols[1], (long)symbols[2],
               threads);
    return agrees;
}
