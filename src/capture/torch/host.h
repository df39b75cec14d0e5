/* The Python objects that capture calls, handed over once by python/wholestep/seam.py.
 *
 * Throughout src/capture, failure is NULL, -1 or WS_NONE with an exception set, a returned object is a new
 * reference unless its declaration says otherwise, and the GIL is held. */
#ifndef WS_CAPTURE_TORCH_HOST_H
#define WS_CAPTURE_TORCH_HOST_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

/* clang-format off */
#define WS_HOST(X) \
    X(Tensor) X(Parameter) X(Generator) X(Device) X(AccumulateGrad) X(unheld_node_references) X(singleton_types) X(dtypes) \
    X(dlpack_api) X(empty_strided) X(plain_empty_strided) X(add) X(copy_) X(fill_) X(detach) X(untyped_storage) X(is_neg) X(is_view) X(increment_version) \
    X(is_grad_enabled) X(get_default_dtype) X(get_num_threads) X(is_autocast_enabled) \
    X(is_inference) X(is_inference_mode_enabled) X(is_functorch_active) X(forward_ad_globals) X(saved_tensor_hooks) X(engine_keeps_graph) \
    X(is_unshared) X(may_be_frozen_leaf) X(is_private) X(align) X(dropped_bytes) X(default_generator) X(true_tensor) X(setattr) X(delitem) \
    X(DisableTorchFunction) X(function_mode) X(push_function_mode) X(pop_function_mode) \
    X(dispatch_mode) X(push_dispatch_mode) X(pop_dispatch_mode) X(remove_modes) \
    X(PlaceholderNode) X(apply_placeholder) X(id) X(twin_of) X(plain_gradient) X(is_batched) X(batched_backward) X(private_copy) \
    X(classify) X(settings_of) X(learn) X(interpret) X(evaluate) X(run_delegate) X(validation_failure) \
    X(run_autograd) X(record_collective) X(obstacle) X(locate) X(locate_break) X(refuse) X(report_build) X(orphans) \
    X(announce_build) X(interrupt_threads) X(wrap_signal_handlers) X(start_waiting) X(stop_waiting) X(must_be_reproducible) \
    X(open_cuda) X(gpu_settings) X(gpu_workspace) X(current_stream) X(current_gpu) X(synchronize) X(GpuMemory) \
    X(FirstRun) X(OutOfMemoryError) X(gpu_generators) \
    X(kernel_ranges) X(profiler_globals) \
    X(Recording) X(kind_of) X(rule_of) X(trusted) X(members) X(class_attributes) X(decode) X(ambient_probes) \
    X(conversions) X(number_operators) X(item) \
    X(locate_refusal) X(truth) X(watch_errors) X(grad_getter) X(requires_grad_getter) X(is_leaf_getter) \
    X(backward_hooks_getter) X(accumulate_hooks_getter) X(use_count) X(is_node_held) X(empty_on_cpu)

#define WS_NAMES(X) \
    X(can_fail) X(gradient_strides) X(requires_grad) X(_raw_saved_tensors) X(register_hooks) X(is_leaf) X(grad) X(grad_fn) X(output_nr) X(_version) X(_backward_hooks) \
    X(_post_accumulate_grad_hooks) X(resizable) X(next_functions) X(saved_tensors) X(entry) X(to_save) \
    X(dirty_tensors) X(materialize_grads) X(_current_level) X(__enter__) X(__exit__) X(get_state) \
    X(set_state) X(param_groups) X(params) X(state) X(lr) X(betas) X(eps) X(weight_decay) X(amsgrad) \
    X(maximize) X(decoupled_weight_decay) X(capturable) X(differentiable) X(foreach) X(fused) X(momentum) \
    X(dampening) X(nesterov) X(step) X(exp_avg) X(exp_avg_sq) X(max_exp_avg_sq) X(momentum_buffer) X(dtype) \
    X(_is_profiler_enabled) X(device) X(grad_dtype) X(_base) X(__name__) \
    X(__call__) X(__dict__) X(__getattr__) X(__getattribute__) X(__setattr__) X(cell_contents)
/* clang-format on */

#define WS_FIELD(name) PyObject *name; /* NOLINT(bugprone-macro-parentheses) */
extern struct ws_host {
    WS_HOST(WS_FIELD)
} ws_host;
extern struct ws_names {
    WS_NAMES(WS_FIELD)
} ws_names;
#undef WS_FIELD

/* Fills both tables. `objects` is a dict with an entry for each name in WS_HOST. */
int ws_bind_host(PyObject *objects);

/* The truth of `result`, which is stolen and may be NULL. */
int ws_steal_bool(PyObject *result);
/* 0, or -1 if `result` is NULL. It is stolen. */
int ws_steal_status(PyObject *result);
/* Sets MemoryError and returns -1. */
int ws_no_memory(void);
/* Zeroed memory for PyMem_Free. */
void *ws_allocate(size_t count, size_t size);

/* An exception put aside while Python code runs. */
typedef struct {
    PyObject *type, *value, *traceback;
} ws_exception;

ws_exception ws_set_aside(void);
/* Raises it again, unless it is empty or a newer exception is set. */
void ws_raise_again(ws_exception exception);

#endif
