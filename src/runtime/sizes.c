#include "runtime/sizes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "passes/schedule/cost.h"
#include "runtime/bindings.h"

enum {
    TUNED_GROWTH = 4, /* times its typical value, up to which a size is served well */
    HIGHEST_AIM = 256,
    MOST_WAKINGS = 16, /* the most that a program may cost at sizes that it only aims for */
};

bool ws_keep_sizes(ws_program_sizes *sizes, const ws_algebra *algebra, const ws_schedule *schedule,
                   ws_size_list *numbers)
{
    sizes->symbol_count = algebra->sizing->symbol_count;
    for (int i = 0; i < sizes->symbol_count; i++)
        sizes->most_tuned[i] = algebra->lengths >> i & 1 ? TUNED_GROWTH * algebra->typicals[i] : INT64_MAX;
    if (!(sizes->delegates = calloc(schedule->nests.count + 1, sizeof *sizes->delegates))) return false;
    WS_EACH (nest, schedule->nests) {
        if (nest->kind != WS_NEST_DELEGATE) continue;
        sizes->delegates[nest - schedule->nests.items] = numbers->numbers.count;
        ws_list_delegate(schedule, nest, numbers);
    }
    sizes->guard_count = algebra->guards.count;
    return !numbers->failed &&
           ws_make_formulas(&sizes->guards, algebra, algebra->guards.items, algebra->guards.count) &&
           ws_make_formulas(&sizes->numbers, algebra, numbers->numbers.items, numbers->numbers.count);
}

void ws_program_sizes_free(ws_program_sizes *sizes)
{
    ws_formulas_free(&sizes->guards);
    ws_formulas_free(&sizes->numbers);
    free(sizes->delegates);
}

static ws_status evaluate(const ws_formulas *formulas, const int64_t *symbols, ws_evaluation *evaluation)
{
    size_t count = formulas->values.count;
    evaluation->values = count <= WS_FEW_VALUES ? evaluation->few : malloc(count * sizeof(int64_t));
    if (!evaluation->values) return WS_NO_MEMORY;
    return ws_evaluate_formulas(formulas, symbols, evaluation->values) ? WS_OK : WS_INVALID;
}

void ws_end_evaluation(ws_evaluation *evaluation)
{
    if (evaluation->values != evaluation->few) free(evaluation->values);
    evaluation->values = NULL;
}

static ws_status check_guards(const ws_program_sizes *sizes, const int64_t *symbols,
                              ws_evaluation *evaluation)
{
    evaluation->values = NULL;
    ws_status status = symbols ? evaluate(&sizes->guards, symbols, evaluation) : WS_INVALID;
    for (size_t i = 0; status == WS_OK && i < sizes->guard_count; i++)
        if (evaluation->values[i] < 0) status = WS_INVALID;
    ws_end_evaluation(evaluation);
    return status;
}

ws_status ws_check_sizes(const ws_program_sizes *sizes, const int64_t *symbols)
{
    ws_evaluation evaluation;
    return check_guards(sizes, symbols, &evaluation);
}

ws_status ws_evaluate_sizes(const ws_program_sizes *sizes, const int64_t *symbols, ws_evaluation *evaluation)
{
    ws_status status = check_guards(sizes, symbols, evaluation);
    return status == WS_OK ? evaluate(&sizes->numbers, symbols, evaluation) : status;
}

bool ws_sizes_are_tuned_for(const ws_program_sizes *sizes, const int64_t *symbols)
{
    for (int i = 0; i < sizes->symbol_count; i++)
        if (symbols[i] > sizes->most_tuned[i]) return false;
    return true;
}

static double cost_at(const ws_formulas *cost, const int64_t *symbols)
{
    ws_evaluation evaluation;
    double cycles = evaluate(cost, symbols, &evaluation) == WS_OK ? (double)evaluation.values[0] : INFINITY;
    ws_end_evaluation(&evaluation);
    return cycles;
}

/* While a program is too small for threads, how it is tuned matters much less than building it again. */
bool ws_aim_higher(const ws_algebra *algebra, const ws_schedule *schedule, const ws_target *target,
                   int64_t *near)
{
    const double waking = ws_cost_of_waking(target);
    const int64_t formula = ws_varying_cost(schedule);
    ws_formulas cost = {0};
    bool has_risen = false, may_rise = ws_make_formulas(&cost, algebra, &formula, 1);
    int64_t higher[WS_MAX_SYMBOLS];
    memcpy(higher, algebra->typicals, sizeof higher);
    while (may_rise && cost_at(&cost, higher) < waking) {
        may_rise = false;
        for (int i = 0; i < algebra->sizing->symbol_count; i++) {
            if (!(algebra->lengths >> i & 1) || higher[i] >= HIGHEST_AIM) continue;
            higher[i] *= WS_GRID;
            may_rise = true;
        }
        may_rise = may_rise && cost_at(&cost, higher) <= MOST_WAKINGS * waking;
        if (may_rise) memcpy(near, higher, sizeof higher);
        has_risen |= may_rise;
    }
    ws_formulas_free(&cost);
    return has_risen;
}
