#include "capture/record/optimizer_table.h"

#include "optim/optim.h"

static ws_id adam(ws_graph *graph, const ws_group_flags *flags, const ws_id *settings, ws_id parameter,
                  ws_id gradient, ws_id *states)
{
    ws_adam_options options = {flags->amsgrad,       flags->maximize,      flags->has_weight_decay,
                               flags->decoupled,     .lr = settings[0],    .weight_decay = settings[1],
                               .beta1 = settings[2], .beta2 = settings[3], .eps = settings[4]};
    ws_adam_state state = {parameter, states[0], states[1], states[2], states[3]};
    ws_adam_update(graph, &options, gradient, &state);
    states[0] = state.step;
    states[1] = state.exp_avg;
    states[2] = state.exp_avg_sq;
    states[3] = state.max_exp_avg_sq;
    return state.parameter;
}

static ws_id sgd(ws_graph *graph, const ws_group_flags *flags, const ws_id *settings, ws_id parameter,
                 ws_id gradient, ws_id *states)
{
    ws_sgd_options options = {flags->maximize,         flags->nesterov,          flags->has_momentum,
                              flags->has_weight_decay, .lr = settings[0],        .weight_decay = settings[1],
                              .momentum = settings[2], .dampening = settings[3], .on_gpu = flags->on_gpu};
    ws_sgd_state state = {parameter, states[0]};
    ws_sgd_update(graph, &options, gradient, &state);
    states[0] = state.momentum_buffer;
    return state.parameter;
}

/* clang-format off */
const ws_optimizer ws_optimizers[WS_OPTIMIZER_COUNT] = {
    {.classes = "Adam AdamW", .update = adam, .starts_at_zero = true,
     .settings = {{&ws_names.lr, .index = WS_NONE}, {&ws_names.weight_decay, WS_NONE, .is_flag = true},
                  {&ws_names.betas, .index = 0}, {&ws_names.betas, .index = 1}, {&ws_names.eps, .index = WS_NONE}},
     .states = {{&ws_names.step, .counts_steps = true}, {.key = &ws_names.exp_avg},
                {.key = &ws_names.exp_avg_sq}, {&ws_names.max_exp_avg_sq, .only_if = &ws_names.amsgrad}}},
    {.classes = "SGD", .update = sgd,
     .settings = {{&ws_names.lr, .index = WS_NONE}, {&ws_names.weight_decay, WS_NONE, .is_flag = true},
                  {&ws_names.momentum, WS_NONE, .is_flag = true}, {&ws_names.dampening, .index = WS_NONE}},
     .states = {{&ws_names.momentum_buffer, .only_if = &ws_names.momentum}}},
};
/* clang-format on */
