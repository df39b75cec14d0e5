#include "ir/formulas.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    ws_formulas *formulas;
    const ws_algebra *algebra;
    int32_t
        *places; /* for each definition: 0 if it is not needed, then one more than its place in `values` */
    bool failed;
} maker;

static int32_t add_value(maker *make, int64_t value)
{
    make->failed |= !WS_PUSH(make->formulas->values, value);
    return (int32_t)make->formulas->values.count - 1;
}

static int32_t add_step(maker *make, ws_formula_step step)
{
    make->failed |= !WS_PUSH(make->formulas->steps, step);
    return step.to;
}

static int32_t place_of(maker *make, int64_t number)
{
    if (!ws_varies(number)) return add_value(make, number);
    int32_t place = make->places[ws_definition_of(number)] - 1;
    if (number > 0) return place;
    int32_t minus_one = add_value(make, -1);
    return add_step(make, (ws_formula_step){WS_TIMES, add_value(make, 0), place, minus_one});
}

static void mark(const maker *make, int64_t number)
{
    if (ws_varies(number)) make->places[ws_definition_of(number)] = 1;
}

static int32_t add_definition(maker *make, const ws_definition *own)
{
    ws_formula_step step = {.op = own->op, .to = add_value(make, 0)};
    if (own->op == WS_POLYNOMIAL) {
        step.a = (int32_t)make->formulas->polynomials.count;
        make->failed |=
            !WS_PUSH(make->formulas->polynomials, make->algebra->polynomials.items[own->operands[0]]);
    } else {
        step.a = place_of(make, own->operands[0]);
        step.b = place_of(make, own->operands[1]);
    }
    return add_step(make, step);
}

bool ws_make_formulas(ws_formulas *formulas, const ws_algebra *algebra, const int64_t *numbers, size_t count)
{
    const ws_definition *definitions = algebra->definitions.items;
    maker make = {formulas, algebra, calloc(algebra->definitions.count + 1, sizeof(int32_t)), false};
    if (!make.places) return false;
    for (size_t i = 0; i < count; i++) {
        add_value(&make, numbers[i]);
        mark(&make, numbers[i]);
    }
    for (size_t at = algebra->definitions.count; at-- > 0;)
        for (int i = 0; i < 2 && make.places[at] && definitions[at].op != WS_POLYNOMIAL; i++)
            mark(&make, definitions[at].operands[i]);
    for (size_t at = 0; at < algebra->definitions.count; at++)
        if (make.places[at]) make.places[at] = add_definition(&make, &definitions[at]) + 1;
    for (size_t i = 0; i < count; i++)
        if (ws_varies(numbers[i]))
            add_step(&make, (ws_formula_step){WS_STAND_IN, (int32_t)i, place_of(&make, numbers[i]), 0});
    free(make.places);
    return !make.failed;
}

bool ws_evaluate_formulas(const ws_formulas *formulas, const int64_t *symbols, int64_t *values)
{
    if (formulas->values.count)
        memcpy(values, formulas->values.items, formulas->values.count * sizeof *values);
    bool is_right = true;
    const ws_formula_step *steps = formulas->steps.items;
    for (size_t at = 0, count = formulas->steps.count; at < count; at++) {
        const ws_formula_step step = steps[at];
        if (step.op == WS_STAND_IN)
            values[step.to] = values[step.a];
        else if (step.op == WS_POLYNOMIAL)
            is_right &= ws_evaluate(&formulas->polynomials.items[step.a], symbols, &values[step.to]);
        else
            is_right &= ws_apply_arithmetic(step.op, values[step.a], values[step.b], &values[step.to]);
    }
    return is_right;
}

void ws_formulas_free(ws_formulas *formulas)
{
    free(formulas->values.items);
    free(formulas->steps.items);
    free(formulas->polynomials.items);
    *formulas = (ws_formulas){0};
}
