/* Numbers are combined in f64, as Python does, and rounded once where they meet a tensor. */
#include "optim/optim.h"

#include <float.h>

#include "ir/build.h"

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

/* SGD does without, since passes/schedule/folding.c looks for separate products and sums. */
static ws_id fused(ws_graph *graph, ws_id base, ws_id tensor, ws_id number)
{
    return ws_pointwise(graph, WS_ADDCMUL,
                        (ws_id[]){base, tensor, ws_cast(graph, number, ws_dtype_of(graph, tensor))});
}

/* The size below which a number of this dtype, times `factor`, rounds to zero. */
static ws_id vanishing_size(ws_graph *graph, ws_id factor, ws_dtype dtype)
{
    ws_id places = ws_binary(graph, WS_DIV, ws_const(graph, WS_F64, 0.5), factor);
    places = ws_binary(graph, WS_ADD, places, ws_const(graph, WS_F64, 0.49)); /* so that it is rounded up */
    ws_id least = ws_const(graph, WS_F64, dtype == WS_F32 ? FLT_TRUE_MIN : DBL_TRUE_MIN);
    return ws_cast(graph, ws_binary(graph, WS_MUL, places, least), dtype);
}

/* A moment whose gradient stays zero decays to a subnormal number and sticks there, and multiplying those is
 * many times slower. This finds the elements whose decay and whose step both round to zero, so that zero can
 * be multiplied in their place without changing any result. */
static ws_id is_dormant(ws_graph *graph, ws_id moment, ws_id gradient, ws_id decay, ws_id step_size)
{
    ws_dtype dtype = ws_dtype_of(graph, moment);
    ws_id factor =
        ws_binary(graph, WS_MAXIMUM, ws_unary(graph, WS_ABS, decay), ws_unary(graph, WS_ABS, step_size));
    ws_id is_tiny =
        ws_binary(graph, WS_LT, ws_unary(graph, WS_ABS, moment), vanishing_size(graph, factor, dtype));
    return ws_binary(graph, WS_AND, is_tiny, ws_binary(graph, WS_EQ, gradient, ws_const(graph, dtype, 0)));
}

static ws_id unless(ws_graph *graph, ws_id dormant, ws_id tensor)
{
    return ws_where(graph, dormant, ws_const(graph, ws_dtype_of(graph, tensor), 0), tensor);
}

/* Starts from the nearer end, as torch.lerp does, so that a weight of 0 or 1 is exact. */
static ws_id lerp(ws_graph *graph, ws_id start, ws_id end, ws_id weight, ws_id dormant)
{
    ws_dtype dtype = ws_dtype_of(graph, start);
    weight = ws_cast(graph, weight, dtype);
    ws_id near_start = ws_binary(graph, WS_LT, weight, ws_const(graph, dtype, 0.5));
    ws_id from_end = ws_binary(graph, WS_SUB, weight, ws_const(graph, dtype, 1));
    ws_id factor = ws_where(graph, near_start, weight, from_end);
    ws_id base = ws_where(graph, near_start, start, end);
    return fused(graph, base, unless(graph, dormant, ws_binary(graph, WS_SUB, end, start)), factor);
}

static ws_id bias_correction(ws_graph *graph, ws_id beta, ws_id step)
{
    return one_minus(graph, ws_binary(graph, WS_POW, beta, ws_cast(graph, step, WS_F64)));
}

/* Updates the second moment, and returns what is to be taken of it. Where the first is dormant this only
 * divides zero, so it may rest too, unless there is no eps to take its place. */
static ws_id add_square(ws_graph *graph, const ws_adam_options *options, ws_id gradient, ws_id dormant,
                        ws_id *moment)
{
    ws_dtype dtype = ws_dtype_of(graph, gradient);
    ws_id old = *moment, weight = one_minus(graph, options->beta2), zero = ws_const(graph, dtype, 0);
    ws_id has_eps = ws_binary(graph, WS_LT, zero, ws_cast(graph, options->eps, dtype));
    ws_id limit = ws_where(graph, has_eps, vanishing_size(graph, weight, dtype), zero);
    dormant = ws_binary(graph, WS_AND, dormant, ws_binary(graph, WS_LT, old, limit));
    ws_id kept = scaled(graph, unless(graph, dormant, old), options->beta2);
    ws_id taken = fused(graph, kept, scaled(graph, gradient, weight), gradient);
    *moment = ws_where(graph, dormant, old, taken);
    return taken;
}

static ws_id adam_denominator(ws_graph *graph, const ws_adam_options *options, ws_id square, ws_id step)
{
    ws_id root = ws_unary(graph, WS_SQRT, square);
    /* Multiplying by the inverse saves a division for each element. */
    ws_id inverse = ws_unary(graph, WS_RSQRT, bias_correction(graph, options->beta2, step));
    return fused(graph, ws_cast(graph, options->eps, ws_dtype_of(graph, root)), root, inverse);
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

    ws_id step_size =
        ws_binary(graph, WS_DIV, options->lr, bias_correction(graph, options->beta1, state->step));
    ws_id weight = one_minus(graph, options->beta1);
    ws_id dormant = is_dormant(graph, state->exp_avg, gradient, weight, step_size);
    state->exp_avg = lerp(graph, state->exp_avg, gradient, weight, dormant);
    ws_id square = add_square(graph, options, gradient, dormant, &state->exp_avg_sq);
    if (options->amsgrad)
        square = state->max_exp_avg_sq =
            ws_binary(graph, WS_MAXIMUM, state->max_exp_avg_sq, state->exp_avg_sq);

    ws_id numerator = scaled(graph, unless(graph, dormant, state->exp_avg), step_size);
    ws_id change = ws_binary(graph, WS_DIV, numerator, adam_denominator(graph, options, square, state->step));
    state->parameter = ws_binary(graph, WS_SUB, state->parameter, change);
}

/* `factor` times the tensor, but for elements that are below `limit`, which give `small`. No subnormal number
 * is multiplied, and the choice does not wait for the gradient, so a library can add that afterwards. */
static ws_id scaled_unless_below(ws_graph *graph, ws_id tensor, ws_id factor, ws_id limit, ws_id small)
{
    ws_id is_tiny = ws_binary(graph, WS_LT, ws_unary(graph, WS_ABS, tensor), limit);
    ws_id product = scaled(graph, unless(graph, is_tiny, tensor), factor);
    return small == WS_NONE ? product : ws_where(graph, is_tiny, small, product);
}

static ws_id vanishing_under(ws_graph *graph, ws_id factor, ws_id tensor)
{
    return vanishing_size(graph, ws_unary(graph, WS_ABS, factor), ws_dtype_of(graph, tensor));
}

void ws_sgd_update(ws_graph *graph, const ws_sgd_options *options, ws_id gradient, ws_sgd_state *state)
{
    if (options->maximize) gradient = ws_unary(graph, WS_NEG, gradient);
    if (options->has_weight_decay)
        gradient = add_scaled(graph, gradient, state->parameter, options->weight_decay);
    /* With weight decay no gradient stays zero, so no buffer decays to a subnormal number. */
    const bool may_be_dormant = options->has_momentum && !options->has_weight_decay && !options->on_gpu;
    if (options->has_momentum) {
        ws_id old = state->momentum_buffer, buffer = gradient;
        if (old != WS_NONE) {
            ws_id added = scaled(graph, gradient, one_minus(graph, options->dampening));
            ws_id loss = one_minus(graph, options->momentum);
            ws_id kept = may_be_dormant ? scaled_unless_below(graph, old, options->momentum,
                                                              vanishing_under(graph, loss, old), old)
                                        : scaled(graph, old, options->momentum);
            buffer = ws_binary(graph, WS_ADD, added, kept);
        }
        state->momentum_buffer = buffer;
        if (options->nesterov && may_be_dormant) {
            ws_id ahead = ws_binary(graph, WS_MUL, options->lr, options->momentum);
            buffer = unless(graph, is_dormant(graph, buffer, gradient, ahead, options->lr), buffer);
        }
        gradient = options->nesterov ? add_scaled(graph, gradient, buffer, options->momentum) : buffer;
    }
    ws_id rate = ws_unary(graph, WS_NEG, options->lr);
    ws_id change = may_be_dormant ? scaled_unless_below(graph, gradient, rate,
                                                        vanishing_under(graph, rate, gradient), WS_NONE)
                                  : scaled(graph, gradient, rate);
    state->parameter = ws_binary(graph, WS_ADD, state->parameter, change);
}
