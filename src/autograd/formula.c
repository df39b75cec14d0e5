#include "autograd/formula.h"

#include <pthread.h>
#include <string.h>

#include "autograd/sums.h"

enum { MAX_OPERANDS = 3, MAX_TERMS = 32 };

typedef enum { NUMBER, OPERAND, RESULT, GRADIENT, CALL, MEAN } term_kind;

typedef struct {
    term_kind kind;
    int which; /* an OPERAND's number, or a CALL's operator */
    double number;
} term;

/* In postfix order. */
typedef struct {
    term terms[MAX_TERMS];
    int count;
} formula;

static formula formulas[WS_OP_COUNT][MAX_OPERANDS];

/* Not strtod, which follows the locale of the user's process. */
static double parse_number(const char *text, size_t length)
{
    long double digits = 0, scale = 1;
    bool negative = *text == '-', in_fraction = false;
    for (size_t i = negative; i < length; i++) {
        if (text[i] == '.') {
            in_fraction = true;
            continue;
        }
        digits = digits * 10 + (text[i] - '0');
        if (in_fraction) scale *= 10;
    }
    return (double)((negative ? -digits : digits) / scale);
}

/* Returns how many arguments the word takes, or -1 if it means nothing. */
static int parse_word(const char *word, size_t length, term *parsed)
{
    if (length && strspn(word, "-.0123456789") == length) {
        *parsed = (term){NUMBER, .number = parse_number(word, length)};
        return 0;
    }
    if (length == 1 && strchr("abcyg", *word)) {
        *parsed = (term){*word == 'y' ? RESULT : *word == 'g' ? GRADIENT : OPERAND, .which = *word - 'a'};
        return 0;
    }
    bool is_mean = length == strlen("mean") && !strncmp(word, "mean", length);
    ws_op op = is_mean ? WS_SUM : ws_op_named(word, length);
    if (op == WS_OP_COUNT || (op != WS_SUM && ws_ops[op].kind != WS_KIND_POINTWISE)) return -1;
    *parsed = (term){is_mean ? MEAN : CALL, .which = (int)op};
    return ws_ops[op].operands;
}

/* Returns what follows the expression, or NULL if it is malformed. */
static const char *parse_expression(const char *text, formula *out) /* NOLINT(misc-no-recursion) */
{
    text += strspn(text, " ");
    size_t length = strcspn(text, "(),; ");
    term parsed = {0};
    int arguments = parse_word(text, length, &parsed);
    if (arguments < 0) return NULL;
    text += length;
    for (int i = 0; i < arguments; i++) {
        if (*text != (i ? ',' : '(')) return NULL;
        text = parse_expression(text + 1, out);
        if (!text) return NULL;
    }
    if (out->count == MAX_TERMS || (arguments && *text != ')')) return NULL;
    out->terms[out->count++] = parsed;
    return text + (arguments > 0);
}

static void parse_table(void)
{
    for (int op = 0; op < WS_OP_COUNT; op++) {
        const char *text = ws_ops[op].derivative;
        for (int operand = 0; operand < MAX_OPERANDS && *text; operand++) {
            const char *end = text + strcspn(text, ";");
            if (parse_expression(text, &formulas[op][operand]) != end) formulas[op][operand].count = 0;
            text = end + (*end == ';');
        }
    }
}

static const formula *formula_for(ws_op op, int operand)
{
    static pthread_once_t parsed = PTHREAD_ONCE_INIT;
    pthread_once(&parsed, parse_table);
    return &formulas[op][operand];
}

bool ws_has_formula(ws_op op, int operand)
{
    return operand < MAX_OPERANDS && formula_for(op, operand)->count;
}

static ws_id mean(ws_graph *graph, ws_id value, int64_t axes)
{
    ws_shape shape = ws_shape_of(graph, value);
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++)
        if (axes >> axis & 1) count *= shape.sizes[axis];
    ws_id sum = ws_reduce(graph, WS_SUM, value, axes);
    return ws_binary(graph, WS_DIV, sum, ws_const(graph, ws_dtype_of(graph, value), (double)count));
}

/* Conditions stay bool. */
static ws_id read_as(ws_graph *graph, ws_id value, ws_dtype dtype)
{
    return ws_dtype_of(graph, value) == WS_BOOL ? value : ws_cast(graph, value, dtype);
}

ws_id ws_apply_formula(ws_graph *graph, ws_id id, int operand, ws_id gradient)
{
    const formula *chosen = formula_for(ws_op_of(graph, id), operand);
    ws_dtype dtype = ws_arithmetic_dtype(ws_dtype_of(graph, id));
    int64_t axes = ws_at(graph, id)->attr_count ? ws_attrs(graph, id)[0] : 0;
    ws_id stack[MAX_TERMS] = {0};
    int depth = 0;
    for (const term *next = chosen->terms; next < chosen->terms + chosen->count; next++) {
        if (next->kind == CALL || next->kind == MEAN) depth -= ws_ops[next->which].operands;
        ws_id *top = &stack[depth++];
        switch (next->kind) {
        case NUMBER: *top = ws_const(graph, dtype, next->number); break;
        case OPERAND: *top = read_as(graph, ws_operand(graph, id, next->which), dtype); break;
        case RESULT: *top = read_as(graph, id, dtype); break;
        case GRADIENT: *top = read_as(graph, gradient, dtype); break;
        case MEAN: *top = mean(graph, *top, axes); break;
        case CALL:
            *top = next->which == WS_SUM ? ws_reduce(graph, WS_SUM, *top, axes)
                                         : ws_pointwise(graph, (ws_op)next->which, top);
            break;
        }
    }
    return stack[0];
}
