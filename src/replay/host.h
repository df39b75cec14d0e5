/* The Python objects that replay calls, from python/wholestep/replay. */
#pragma once

#include "capture/torch/host.h"

/* clang-format off */
#define WS_REPLAY_TABLE(X) \
    X(Recording) X(kind_of) X(rule_of) X(trusted) X(size_readers) X(placeholder) X(members) X(class_attributes) X(context_attributes) X(read_variable) X(ThreadLocal) X(vars) X(weak_callbacks) X(StopRecomputation) X(decode) \
    X(parts_of) X(ambient_probes) X(locate_refusal) X(watch_errors) X(grad_getter) X(requires_grad_getter) \
    X(is_leaf_getter) X(backward_hooks_getter) X(accumulate_hooks_getter) X(use_count) X(is_node_held) \
    X(locate_region) X(handle_torch_function) X(is_torch_function_enabled)
/* clang-format on */
WS_DECLARE_TABLE(replay, WS_REPLAY_TABLE)
