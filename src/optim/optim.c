/* Numbers are combined in f64, as Python does, and rounded once where they meet a tensor. */
#include "optim/optim.h"

#include <float.h>

#include "ir/build.h"

#define MEAN_MARGIN 0x1p20 /* a mean is multiplied by the learning rate */
#define SQUARE_MARGIN 4.0
#define LEAST_HIDING_EPS 1e-16

static ws_id one_minus(ws_graph *graph, ws_id number)
{
    return ws_binary(graph, WS_SUB, ws_const(graph, WS_F64, 1), number);
}

static ws_id scaled(ws_graph *graph, ws_id tensor, ws_id number)
{
    return ws_binary(graph, WS_MUL, tensor, ws_cast(graph, number, ws_dtype_of(graph, tensor)));
}

static ws_id add_scaled(ws_graph *graph, ws_id base, ws_id tensor, ws_id number)
{
    return ws_binary(graph, WS_ADD, base, scaled(graph, tensor, number));
}

/* Starts from the nearer end, as torch.lerp does, so that a weight of 0 or 1 is exact. */
static ws_id lerp(ws_graph *graph, ws_id start, ws_id end, ws_id weight)
{
    ws_dtype dtype = ws_dtype_of(graph, start);
    weight = ws_cast(graph, weight, dtype);
    ws_id near_start = ws_binary(graph, WS_LT, weight, ws_const(graph, dtype, 0.5));
    ws_id from_end = ws_binary(graph, WS_SUB, weight, ws_const(graph, dtype, 1));
    ws_id factor = ws_where(graph, near_start, weight, from_end);
    ws_id base = ws_where(graph, near_start, start, end);
    return add_scaled(graph, base, ws_binary(graph, WS_SUB, end, start), factor);
}

/* The size below which a moment counts as zero: `margin` times the least normal number, so that scaling it
 * gives no subnormal either. */
static ws_id negligible(ws_graph *graph, ws_id moment, double margin)
{
    ws_dtype dtype = ws_dtype_of(graph, moment);
    return ws_const(graph, dtype, margin * (dtype == WS_F32 ? FLT_MIN : DBL_MIN));
}

/* A moment whose gradient stays zero decays to a subnormal number and sticks there, and arithmetic on those
 * is many times slower. Comparing them is not. */
static ws_id without_residue(ws_graph *graph, ws_id moment, ws_id limit)
{
    ws_id is_residue = ws_binary(graph, WS_LT, ws_unary(graph, WS_ABS, moment), limit);
    return ws_where(graph, is_residue, ws_const(graph, ws_dtype_of(graph, moment), 0), moment);
}

/* Adam divides one moment by the other, so they are negligible only beside a large enough eps. */
static ws_id adam_moment(ws_graph *graph, const ws_adam_options *options, ws_id moment, double margin)
{
    ws_id hidden = ws_binary(graph, WS_LT, ws_const(graph, WS_F64, LEAST_HIDING_EPS), options->eps);
    ws_id zero = ws_const(graph, ws_dtype_of(graph, moment), 0);
    return without_residue(graph, moment, ws_where(graph, hidden, negligible(graph, moment, margin), zero));
}

static ws_id bias_correction(ws_graph *graph, ws_id beta, ws_id step)
{
    return one_minus(graph, ws_binary(graph, WS_POW, beta, ws_cast(graph, step, WS_F64)));
}

static ws_id adam_denominator(ws_graph *graph, const ws_adam_options *options, const ws_adam_state *state)
{
    ws_id root = ws_unary(graph, WS_SQRT, options->amsgrad ? state->max_exp_avg_sq : state->exp_avg_sq);
    /* Multiplying by the inverse saves a division for each element. */
    ws_id inverse = ws_unary(graph, WS_RSQRT, bias_correction(graph, options->beta2, state->step));
    return add_scaled(graph, ws_cast(graph, options->eps, ws_dtype_of(graph, root)), root, inverse);
}

void ws_adam_update(ws_graph *graph, const ws_adam_options *options, ws_id gradient, ws_adam_state *state)
{
    state->step = ws_binary(graph, WS_ADD, state->step, ws_const(graph, ws_dtype_of(graph, state->step), 1));
    if (options->maximize) gradient = ws_unary(graph, WS_NEG, gradient);
    if (options->has_weight_decay && options->decoupled_weight_decay) {
        ws_id decay = ws_binary(graph, WS_MUL, options->lr, options->weight_decay);
        state->parameter = scaled(graph, state->parameter, one_minus(graph, decay));
    } else if (options->has_weight_decay) {
        gradient = add_scaled(graph, gradient, state->parameter, options->weight_decay);
    }

    state->exp_avg = adam_moment(graph, options, state->exp_avg, MEAN_MARGIN);
    state->exp_avg_sq = adam_moment(graph, options, state->exp_avg_sq, SQUARE_MARGIN);
    state->exp_avg = lerp(graph, state->exp_avg, gradient, one_minus(graph, options->beta1));
    ws_id square =
        ws_binary(graph, WS_MUL, scaled(graph, gradient, one_minus(graph, options->beta2)), gradient);
    state->exp_avg_sq = add_scaled(graph, square, state->exp_avg_sq, options->beta2);
    if (options->amsgrad)
        state->max_exp_avg_sq = ws_binary(graph, WS_MAXIMUM, state->max_exp_avg_sq, state->exp_avg_sq);

    ws_id step_size =
        ws_binary(graph, WS_DIV, options->lr, bias_correction(graph, options->beta1, state->step));
    ws_id numerator = scaled(graph, state->exp_avg, step_size);
    ws_id change = ws_binary(graph, WS_DIV, numerator, adam_denominator(graph, options, state));
    state->parameter = ws_binary(graph, WS_SUB, state->parameter, change);
}

void ws_sgd_update(ws_graph *graph, const ws_sgd_options *options, ws_id gradient, ws_sgd_state *state)
{
    if (options->maximize) gradient = ws_unary(graph, WS_NEG, gradient);
    if (options->has_weight_decay)
        gradient = add_scaled(graph, gradient, state->parameter, options->weight_decay);
    if (options->has_momentum) {
        ws_id buffer = gradient;
        if (state->momentum_buffer != WS_NONE) {
            ws_id limit = negligible(graph, state->momentum_buffer, MEAN_MARGIN);
            ws_id kept =
                scaled(graph, without_residue(graph, state->momentum_buffer, limit), options->momentum);
            buffer = add_scaled(graph, kept, gradient, one_minus(graph, options->dampening));
        }
        state->momentum_buffer = buffer;
        gradient = options->nesterov ? add_scaled(graph, gradient, buffer, options->momentum) : buffer;
    }
    state->parameter = add_scaled(graph, state->parameter, gradient, ws_unary(graph, WS_NEG, options->lr));
}
