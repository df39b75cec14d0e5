#include "ir/algebra.h"

#include <inttypes.h>
#include <stdlib.h>

#include "ir/factors.h"
#include "ir/graph.h"

/* A handle's low bits are a pattern that plain arithmetic on it would spoil. */
enum { PATTERN = 0x5A5A5B, PATTERN_BITS = 24, PLACE_BITS = 30, MOST_ERROR = 4 };

static _Thread_local ws_algebra *current;

/* The nearest power of WS_GRID. */
static int64_t on_grid(int64_t value)
{
    int64_t rounded = WS_GRID;
    while (2 * rounded < value && rounded < (int64_t)1 << 48)
        rounded *= WS_GRID;
    return rounded;
}

ws_algebra *ws_open_algebra(const ws_sizing *sizing, const int64_t *near)
{
    if (!(current = calloc(1, sizeof *current))) return NULL;
    current->sizing = sizing;
    for (int i = 0; i < sizing->symbol_count; i++) {
        current->typicals[i] = on_grid(near[i]);
        current->lows[i] = WS_UNBOUNDED;
    }
    return current;
}

void ws_close_algebra(ws_algebra *algebra)
{
    if (!algebra) return;
    free(algebra->definitions.items);
    free(algebra->polynomials.items);
    free(algebra->guards.items);
    free(algebra->table.entries);
    free(algebra);
    current = NULL;
}

ws_status ws_algebra_status(ws_error *error)
{
    if (current && current->failed) return ws_fail(error, WS_NO_MEMORY, "out of memory for sizes that vary");
    if (current && current->overflowed)
        return ws_fail(error, WS_UNSUPPORTED,
                       "a size that varies has too many terms or factors, or is too large");
    return WS_OK;
}

/* Handles. */

static int64_t handle_for(size_t place)
{
    return WS_LEAST_HANDLE | (int64_t)place << PATTERN_BITS | PATTERN;
}

size_t ws_definition_of(int64_t handle)
{
    return (size_t)(llabs(handle) >> PATTERN_BITS) & ((1U << PLACE_BITS) - 1);
}

bool ws_looks_like_handle(int64_t number)
{
    return number != INT64_MIN && llabs(number) == handle_for(ws_definition_of(number));
}

bool ws_is_handle(int64_t number)
{
    return current && ws_looks_like_handle(number) && ws_definition_of(number) < current->definitions.count;
}

static ws_definition *definition(int64_t handle)
{
    return &current->definitions.items[ws_definition_of(handle)];
}

static int64_t with_sign_of(int64_t handle, int64_t value)
{
    return handle < 0 ? -value : value;
}

int64_t ws_typical_of_handle(int64_t handle)
{
    return with_sign_of(handle, ws_max(definition(handle)->typical, 2));
}

int64_t ws_example_of_handle(int64_t handle)
{
    return with_sign_of(handle, definition(handle)->example);
}

static bool same_definition(const void *context, int32_t a, int32_t b)
{
    const ws_algebra *algebra = context;
    const ws_definition *x = &algebra->definitions.items[a], *y = &algebra->definitions.items[b];
    if (x->op != y->op) return false;
    if (x->op != WS_POLYNOMIAL) return x->operands[0] == y->operands[0] && x->operands[1] == y->operands[1];
    return ws_polynomial_equal(&algebra->polynomials.items[x->operands[0]],
                               &algebra->polynomials.items[y->operands[0]]);
}

/* Without memory it gives a plain 1, and the compilation is given up after the pass. */
static int64_t intern(ws_definition made, uint64_t hash)
{
    int32_t fresh = (int32_t)current->definitions.count, found = -1;
    if (WS_RESERVE(current->definitions, 1)) {
        current->definitions.items[fresh] = made;
        found = ws_table_intern(&current->table, hash, fresh, same_definition, current);
    }
    current->failed |= found < 0;
    current->definitions.count += found == fresh;
    return found < 0 ? 1 : handle_for((size_t)found);
}

/* Polynomials. */

static bool polynomial_of(int64_t number, ws_polynomial *polynomial)
{
    *polynomial = ws_constant_polynomial(ws_varies(number) ? 0 : number);
    if (!ws_varies(number)) return true;
    const ws_definition *own = definition(number);
    return own->op == WS_POLYNOMIAL && ws_add_multiple(polynomial, with_sign_of(number, 1),
                                                       &current->polynomials.items[own->operands[0]]);
}

/* A difference of rounded symbols may be far too small, and is then rounded itself. */
static int64_t typical_value(const ws_polynomial *polynomial, int64_t example)
{
    int64_t typical = 0;
    bool subtracts = false;
    for (int i = 0; i < polynomial->count; i++)
        subtracts |= polynomial->terms[i].coefficient < 0 && polynomial->terms[i].degree;
    if (!ws_evaluate(polynomial, current->typicals, &typical) || typical < 1) return on_grid(example);
    return subtracts && example / MOST_ERROR > typical ? on_grid(example) : typical;
}

int64_t ws_number_for(const ws_polynomial *polynomial)
{
    if (!polynomial->count) return 0;
    const ws_term *leader = &polynomial->terms[polynomial->count - 1];
    if (!leader->degree) return leader->coefficient;
    int64_t example = 0;
    current->overflowed |=
        !ws_evaluate(polynomial, current->sizing->example, &example) || example == INT64_MIN;
    int64_t sign = example < 0 || (!example && leader->coefficient < 0) ? -1 : 1;
    ws_polynomial positive = {0};
    current->overflowed |= !ws_add_multiple(&positive, sign, polynomial);
    if (!positive.count || example == INT64_MIN) return 1;
    if (!WS_PUSH(current->polynomials, positive)) {
        current->failed = true;
        return 1;
    }
    size_t known = current->definitions.count;
    int64_t handle =
        intern((ws_definition){WS_POLYNOMIAL,
                               {(int64_t)current->polynomials.count - 1},
                               sign * example,
                               typical_value(&positive, sign * example),
                               .factor = ws_common_term(&positive).coefficient},
               ws_hash_bytes(1, positive.terms, (size_t)positive.count * sizeof *positive.terms));
    if (current->definitions.count == known) current->polynomials.count--;
    return sign * handle;
}

static bool is_never_negative(int64_t number)
{
    ws_polynomial polynomial;
    if (number > 0 && ws_varies(number) && definition(number)->is_guarded) return true;
    return polynomial_of(number, &polynomial) && ws_is_never_negative(&polynomial, current->lows);
}

/* Formulas. */

static int64_t factor_of(int64_t number)
{
    return ws_varies(number) ? definition(number)->factor : llabs(number);
}

static int64_t exact_typical(int64_t number)
{
    return ws_varies(number) ? with_sign_of(number, definition(number)->typical) : number;
}

static int64_t formula(ws_arithmetic op, int64_t a, int64_t b)
{
    ws_definition made = {op, {a, b}, .factor = 1};
    current->overflowed |= !ws_apply_arithmetic(op, ws_at_example(a), ws_at_example(b), &made.example);
    if (!ws_apply_arithmetic(op, exact_typical(a), exact_typical(b), &made.typical))
        made.typical = made.example;
    if (op == WS_STAND_IN) made.typical = exact_typical(b);
    if (op == WS_TIMES && __builtin_mul_overflow(factor_of(a), factor_of(b), &made.factor)) made.factor = 1;
    if (op == WS_PLUS || op == WS_LARGER || op == WS_SMALLER)
        made.factor = ws_gcd(factor_of(a), factor_of(b));
    return intern(made, ws_hash_bytes(op + 2U, made.operands, sizeof made.operands));
}

int64_t ws_stand_in(int64_t number)
{
    return formula(WS_STAND_IN, number, exact_typical(number));
}

int64_t ws_like(int64_t number, int64_t other)
{
    return ws_varies(other) && number != other ? formula(WS_STAND_IN, number, exact_typical(other)) : number;
}

int64_t ws_replace(int64_t formula, int64_t stand_in, int64_t value) /* NOLINT(misc-no-recursion) */
{
    if (value == stand_in || !ws_varies(formula) || ws_definition_of(formula) < ws_definition_of(stand_in))
        return formula;
    if (llabs(formula) == stand_in) return with_sign_of(formula, value);
    const ws_definition own = *definition(formula);
    if (own.op == WS_POLYNOMIAL) return formula;
    int64_t a = ws_replace(own.operands[0], stand_in, value),
            b = ws_replace(own.operands[1], stand_in, value);
    return with_sign_of(formula, ws_calculate(own.op, a, b));
}

/* Arithmetic. */

static int64_t calculate_formula(ws_arithmetic op, int64_t a, int64_t b)
{
    switch (op) {
    case WS_PLUS: return a == -b ? 0 : formula(op, a, b);
    case WS_LARGER:
    case WS_SMALLER: return a == b ? a : formula(op, a, b);
    case WS_WHOLE_PARTS: return b == 1 ? a : formula(op, a, b);
    case WS_QUOTIENT: return b == 1 ? a : a == b;
    case WS_COMMON_FACTOR: return a == b ? a : ws_gcd(factor_of(a), factor_of(b));
    case WS_SURELY_BELOW: return false;
    default: return formula(op, a, b);
    }
}

static int64_t calculate(ws_arithmetic op, int64_t a, int64_t b) /* NOLINT(misc-no-recursion): one level */
{
    ws_polynomial x, y, result;
    if (!polynomial_of(a, &x) || !polynomial_of(b, &y)) return calculate_formula(op, a, b);
    switch (op) {
    case WS_PLUS:
    case WS_TIMES:
        result = x;
        if (op == WS_PLUS ? ws_add_multiple(&result, 1, &y) : ws_multiply_polynomials(&result, &x, &y)) break;
        current->overflowed = true;
        return formula(op, a, b);
    case WS_QUOTIENT: result = ws_divide_polynomials(&x, &y); break;
    case WS_COMMON_FACTOR: result = ws_common_polynomial(&x, &y); return llabs(ws_number_for(&result));
    case WS_SURELY_BELOW:
        return ws_add_multiple(&y, -1, &x) && ws_add_monomial(&y, &(ws_term){.coefficient = -1}) &&
               is_never_negative(ws_number_for(&y));
    case WS_WHOLE_PARTS: { /* as (16 n + 7) / 8 is 2 n */
        int64_t rest = ws_remainder(a, b);
        return rest >= 0 && !ws_either_varies(rest, b) && rest < b ? ws_quotient(a, b) : formula(op, a, b);
    }
    case WS_STAND_IN: return a;
    default:
        if (ws_is_surely_below(a, ws_plus(b, 1))) return op == WS_LARGER ? b : a;
        if (ws_is_surely_below(b, ws_plus(a, 1))) return op == WS_LARGER ? a : b;
        return formula(op, a, b);
    }
    return ws_number_for(&result);
}

int64_t ws_calculate(ws_arithmetic op, int64_t a, int64_t b) /* NOLINT(misc-no-recursion) */
{
    if ((op == WS_PLUS || op == WS_COMMON_FACTOR) && (!a || !b)) return a + b;
    if (op == WS_TIMES && (llabs(a) <= 1 || llabs(b) <= 1)) return a * b;
    if (!ws_either_varies(a, b) && op <= WS_STAND_IN) {
        current->overflowed |= !ws_apply_arithmetic(op, a, b, &a);
        return a;
    }
    const int64_t key[] = {op, a, b};
    struct ws_result *known = &current->remembered[ws_hash_bytes(1, key, sizeof key) % WS_REMEMBERED_RESULTS];
    if (known->op != op || known->a != a || known->b != b) {
        int64_t result = calculate(op, a, b);
        *known = (struct ws_result){op, a, b, result};
    }
    return known->result;
}

/* Guards. */

static void guard(int64_t number)
{
    if (is_never_negative(number)) return;
    if (number > 0 && ws_varies(number)) definition(number)->is_guarded = true;
    if (!WS_PUSH(current->guards, number)) current->failed = true;
}

bool ws_assume_at_most(int64_t number, int64_t limit)
{
    if (ws_at_example(number) > ws_at_example(limit)) return false;
    if (ws_either_varies(number, limit)) guard(ws_minus(limit, number));
    return true;
}

int64_t ws_assume_sign(int64_t number)
{
    if (ws_varies(number)) guard(llabs(number));
    return number;
}

static void bound_symbol(int symbol, int64_t low)
{
    if (low <= current->lows[symbol] || low > current->sizing->example[symbol]) return;
    ws_polynomial alone = ws_symbol_polynomial(symbol);
    guard(ws_minus(ws_number_for(&alone), low));
    current->lows[symbol] = low;
}

/* A product that is at least 1 has no factor of 0. That bounds its symbols, and a last factor such as n - 2.
 */
void ws_assume_at_least(int64_t number, int64_t low)
{
    ws_polynomial polynomial;
    if (!ws_varies(number) || !polynomial_of(number, &polynomial)) return;
    const ws_polynomial common = {1, {ws_common_term(&polynomial)}};
    const ws_polynomial rest = ws_divide_polynomials(&polynomial, &common);
    for (const ws_term *term = polynomial.terms; term < polynomial.terms + polynomial.count; term++)
        for (int i = 0; i < term->degree; i++)
            bound_symbol(term->symbols[i], 0);
    for (int i = 0; low > 0 && i < common.terms[0].degree; i++)
        bound_symbol(common.terms[0].symbols[i], 1);
    const ws_term *last = &rest.terms[1];
    if (low > 0 && rest.count == 2 && !rest.terms[0].degree && last->degree == 1 && last->coefficient > 0 &&
        rest.terms[0].coefficient < 0)
        bound_symbol(last->symbols[0], ws_ceil_div(1 - rest.terms[0].coefficient, last->coefficient));
    guard(ws_minus(number, low));
}

void ws_assume_size(int64_t number)
{
    ws_polynomial polynomial;
    if (!polynomial_of(number, &polynomial)) return;
    for (const ws_term *term = polynomial.terms; term < polynomial.terms + polynomial.count; term++)
        for (int i = 0; i < term->degree; i++)
            current->lengths |= (uint64_t)1 << term->symbols[i];
    ws_assume_at_least(number, 1);
}

void ws_print_number(ws_text *out, int64_t number)
{
    ws_polynomial polynomial;
    if (!ws_varies(number))
        ws_print(out, "%" PRId64, number);
    else if (polynomial_of(number, &polynomial))
        ws_print_polynomial(out, &polynomial);
    else
        ws_print(out, "?");
}
