#include "sizes/domain.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "sizes/fit.h"
#include "support/integers.h"

/* A sum holds by chance for about one set of examples in two to the power of this. */
enum { EVIDENCE_BITS = 14 };

static int64_t number_at(const ws_fitted_rows *examples, int row, size_t at)
{
    return examples->rows[(size_t)row * examples->model->numbers.count + at];
}

/* Evidence */

static bool has_evidence(const ws_sizing *sizing, const ws_fitted_rows *examples,
                         const ws_polynomial *polynomial, size_t at)
{
    int values = ws_count_values(examples->rows, examples->count, examples->model->numbers.count, at);
    if (values < WS_ENOUGH_EXAMPLES) return false;
    if (sizing->symbol_count == 1 || polynomial->count == 1) return true;
    int64_t first = number_at(examples, 0, at), low = first, high = first, step = 0;
    for (int i = 1; i < examples->count; i++) {
        low = ws_min(low, number_at(examples, i, at));
        high = ws_max(high, number_at(examples, i, at));
        step = ws_gcd(llabs(number_at(examples, i, at) - first), step);
    }
    int repeats = examples->count - values; /* each came with other sizes, so it says something too */
    return (values + repeats / 2.0 - (double)ws_min(polynomial->count, 3)) *
               log2((double)(high - low) / (double)step + 1) >=
           EVIDENCE_BITS;
}

/* Two symbols that have moved in proportion cannot be told apart. */
static bool are_in_proportion(const ws_fitted_rows *examples, size_t first, size_t second)
{
    double x = 0, y = 0;
    for (int i = 1; i < examples->count; i++) {
        double dx = (double)(number_at(examples, i, first) - number_at(examples, 0, first));
        double dy = (double)(number_at(examples, i, second) - number_at(examples, 0, second));
        if (dx * y != dy * x) return false;
        if (dx == 0 && dy == 0) continue;
        x = dx;
        y = dy;
    }
    return true;
}

/* Whether each example has the first one's `own`, or else one value of `other`. The lesser of the two may
 * then never have changed, as for the length of a diagonal. */
static bool take_turns(const ws_fitted_rows *examples, size_t own, size_t other)
{
    int first = WS_NONE;
    for (int i = 1; i < examples->count; i++) {
        if (number_at(examples, i, own) == number_at(examples, 0, own)) continue;
        if (first == WS_NONE) first = i;
        if (number_at(examples, i, other) != number_at(examples, first, other)) return false;
    }
    return true;
}

static bool are_enough(const ws_domain *domain, const ws_sizing *sizing, const ws_fitted_rows *examples)
{
    const ws_polynomial *polynomials = sizing->polynomials.items;
    const uint32_t *places = domain->places.items;
    for (size_t i = 0; i < domain->places.count; i++) {
        if (!has_evidence(sizing, examples, &polynomials[i], places[i])) return false;
        for (size_t j = 0; ws_lone_symbol(&polynomials[i]) != WS_NONE && j < i; j++)
            if (ws_lone_symbol(&polynomials[j]) != WS_NONE &&
                (are_in_proportion(examples, places[i], places[j]) ||
                 take_turns(examples, places[i], places[j]) || take_turns(examples, places[j], places[i])))
                return false;
    }
    return true;
}

/* Ranges */

static bool add_range(ws_domain *domain, int first, int second, int64_t constant, bool is_one_sided)
{
    WS_EACH (range, domain->ranges)
        if (range->first == first && range->second == second && range->constant == constant) {
            range->is_one_sided |= is_one_sided;
            return true;
        }
    return WS_PUSH(domain->ranges,
                   (ws_range){first, second, constant, INT64_MAX, INT64_MIN, false, is_one_sided});
}

/* Between one of a call's sizes and its others. */
static bool add_differences(ws_domain *domain, const ws_sizing *sizing, const ws_example *model,
                            const ws_variable *size)
{
    const uint8_t *roles = model->roles.items;
    size_t at = size->at;
    while (at && !(roles[at] & WS_OPENS))
        at--;
    for (at++; at < model->roles.count && !(roles[at] & WS_OPENS); at++) {
        if (!(roles[at] & WS_COMPARED)) continue;
        const ws_polynomial *other = ws_polynomial_at(sizing, at);
        int own = (int)size->polynomial, second = other ? (int)(other - sizing->polynomials.items) : WS_NONE;
        bool is_one_sided = other && (roles[at] | roles[size->at]) & WS_BOUND;
        if (second < own &&
            !add_range(domain, own, second, other ? 0 : model->numbers.items[at], is_one_sided))
            return false;
    }
    return true;
}

/* As for batches that hold a fixed number of tokens. Widening drops those that do change. */
static bool add_products(ws_domain *domain, const ws_fitted_rows *examples)
{
    const uint32_t *places = domain->places.items;
    for (int i = 0; i < (int)domain->places.count; i++)
        for (int j = 0; j < i; j++) {
            uint64_t values[2];
            for (int row = 0; row < 2; row++)
                values[row] = (uint64_t)number_at(examples, row, places[i]) *
                              (uint64_t)number_at(examples, row, places[j]);
            if (values[0] == values[1] && !WS_PUSH(domain->products, (ws_product){i, j, values[0]}))
                return false;
        }
    return true;
}

static bool keeps(const ws_product *product, const int64_t *values)
{
    return (uint64_t)values[product->first] * (uint64_t)values[product->second] == product->value;
}

bool ws_begin_domain(ws_domain *domain, const ws_sizing *sizing, const ws_fitted_rows *examples)
{
    domain->ranges.count = domain->places.count = domain->products.count = 0;
    memset(domain->steps, 0, sizeof domain->steps);
    WS_EACH (variable, sizing->variables) /* polynomials are numbered as they appear */
        if (variable->polynomial == domain->places.count &&
            !(WS_PUSH(domain->places, variable->at) &&
              WS_PUSH(domain->ranges,
                      (ws_range){(int)variable->polynomial, WS_NONE, 0, INT64_MAX, INT64_MIN, false, false})))
            return false;
    if (!are_enough(domain, sizing, examples) || !add_products(domain, examples)) return false;
    WS_EACH (variable, sizing->variables)
        if (examples->model->roles.items[variable->at] & WS_COMPARED &&
            !add_differences(domain, sizing, examples->model, variable))
            return false;
    return ws_find_quotients(sizing, examples, &domain->quotients);
}

static int64_t difference(int64_t first, int64_t second)
{
    return (int64_t)((uint64_t)first - (uint64_t)second);
}

static int64_t value_of(const ws_range *range, const int64_t *values)
{
    return difference(values[range->first],
                      range->second == WS_NONE ? range->constant : values[range->second]);
}

bool ws_widen_domain(ws_domain *domain, const ws_sizing *sizing, const int64_t *symbols,
                     const int64_t *values)
{
    WS_EACH (range, domain->ranges) {
        int64_t value = value_of(range, values);
        if (range->is_one_sided && ws_min(range->low, value) < 0 && ws_max(range->high, value) > 0)
            return false;
    }
    WS_EACH (range, domain->ranges) {
        int64_t value = value_of(range, values);
        range->low = ws_min(range->low, value);
        range->high = ws_max(range->high, value);
        range->may_be_zero |= !value;
    }
    size_t kept = 0;
    WS_EACH (product, domain->products)
        if (keeps(product, values)) domain->products.items[kept++] = *product;
    domain->products.count = kept;
    for (int i = 0; i < sizing->symbol_count; i++)
        domain->steps[i] = ws_gcd(llabs(symbols[i] - sizing->example[i]), domain->steps[i]);
    return true;
}

bool ws_domain_has(const ws_domain *domain, const ws_sizing *sizing, const int64_t *symbols,
                   const int64_t *values)
{
    WS_EACH (range, domain->ranges) {
        int64_t value = value_of(range, values);
        if (value < range->low || value > range->high || (!value && !range->may_be_zero)) return false;
    }
    for (int i = 0; i < sizing->symbol_count; i++)
        if (domain->steps[i] > 1 && (symbols[i] - sizing->example[i]) % domain->steps[i]) return false;
    WS_EACH (product, domain->products)
        if (!keeps(product, values)) return false;
    return ws_do_quotients_hold(&domain->quotients, values);
}

static bool has_other_constant(const ws_fitted_rows *others, int row)
{
    const ws_example *model = others->model;
    for (size_t at = 0; at < model->numbers.count; at++)
        if ((model->roles.items[at] & (WS_GIVEN | WS_VARIES)) == WS_GIVEN &&
            number_at(others, row, at) != model->numbers.items[at])
            return true;
    return false;
}

bool ws_lie_apart_from(const ws_domain *domain, const ws_fitted_rows *others)
{
    unsigned alike = 0; /* a bit for each row */
    for (int i = 0; i < others->count; i++)
        alike |= (unsigned)!has_other_constant(others, i) << i;
    WS_EACH (range, domain->ranges) {
        unsigned below = 0, above = 0;
        for (int i = 0; i < others->count; i++) {
            int64_t value = difference(number_at(others, i, domain->places.items[range->first]),
                                       range->second == WS_NONE
                                           ? range->constant
                                           : number_at(others, i, domain->places.items[range->second]));
            below |= (unsigned)(value < range->low) << i;
            above |= (unsigned)(value > range->high) << i;
        }
        if (!(alike & ~below) || !(alike & ~above)) return true;
    }
    return false;
}

void ws_domain_free(ws_domain *domain)
{
    free(domain->ranges.items);
    free(domain->places.items);
    free(domain->products.items);
}
