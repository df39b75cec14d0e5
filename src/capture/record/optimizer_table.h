/* The optimizers with a native update: where torch.optim keeps their settings and state, and their IR. */
#pragma once

#include "capture/torch/host.h"
#include "ir/graph.h"

enum { WS_MOST_SETTINGS = 5, WS_MOST_STATES = 4, WS_OPTIMIZER_COUNT = 2 };

/* The truths in a parameter group that change the graph. */
typedef struct {
    bool maximize, amsgrad, nesterov, decoupled, has_weight_decay, has_momentum;
    bool on_gpu; /* of each parameter in turn */
} ws_group_flags;

/* Keys are places in ws_names. Each list ends at its first NULL key. */
typedef struct {
    const char *classes; /* of torch.optim, between spaces */
    struct {
        PyObject **key;
        int index;    /* in a pair, such as betas; or WS_NONE */
        bool is_flag; /* its truth is one of the flags, so it cannot be a tensor */
    } settings[WS_MOST_SETTINGS];
    struct {
        PyObject **key, **only_if; /* the second names the group's entry that it is kept for, or is NULL */
        bool counts_steps;         /* it is 0-d, and the others are shaped like the parameter */
    } states[WS_MOST_STATES];
    bool starts_at_zero; /* if not, a new state is WS_NONE, and is laid out like the gradient */
    /* Returns the new parameter, and replaces `states` with their new values. */
    ws_id (*update)(ws_graph *graph, const ws_group_flags *flags, const ws_id *settings, ws_id parameter,
                    ws_id gradient, ws_id *states);
} ws_optimizer;

extern const ws_optimizer ws_optimizers[WS_OPTIMIZER_COUNT];
