/* Optimizer updates as ordinary pointwise nodes, which the back end fuses with whatever makes the gradient.
 *
 * They follow torch.optim's single-tensor formulas. Parameters are f32 or f64, and gradients and moments
 * match them. Hyperparameters are 0-d f64 nodes, so a new value changes no graph; those that the flags leave
 * unused are never read. An update replaces the ids in `state` with the new values. */
#pragma once

#include "ir/graph.h"

typedef struct {
    bool amsgrad, maximize, has_weight_decay, decoupled_weight_decay;
    ws_id lr, beta1, beta2, eps, weight_decay;
} ws_adam_options;

typedef struct {
    ws_id parameter;
    ws_id step; /* 0-d, f32 or f64 */
    ws_id exp_avg, exp_avg_sq, max_exp_avg_sq;
} ws_adam_state;

void ws_adam_update(ws_graph *graph, const ws_adam_options *options, ws_id gradient, ws_adam_state *state);

typedef struct {
    bool maximize, nesterov, has_momentum, has_weight_decay;
    ws_id lr, momentum, dampening, weight_decay;
    bool on_gpu; /* where subnormal numbers cost nothing */
} ws_sgd_options;

typedef struct {
    ws_id parameter;
    ws_id momentum_buffer; /* WS_NONE before the first step */
} ws_sgd_state;

void ws_sgd_update(ws_graph *graph, const ws_sgd_options *options, ws_id gradient, ws_sgd_state *state);
