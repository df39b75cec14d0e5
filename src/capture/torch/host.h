/* The Python objects that capture calls, in a table for each subsystem: `ws_py_NAME`, which `_core.bind_NAME`
 * fills. python/wholestep/seam.py makes those calls, and _core.pyi gives each entry's type.
 *
 * Throughout src/capture, src/replay and src/module, failure is NULL, -1 or WS_NONE with an exception set, a
 * returned object is a new reference unless its declaration says otherwise, and the GIL is held. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

/* clang-format off */
/* What torch itself provides. */
#define WS_TORCH_TABLE(X) \
    X(Tensor) X(Parameter) X(Generator) X(Device) X(Size) X(dtypes) X(singleton_types) X(dlpack_api) \
    X(default_generator) X(empty_strided) X(plain_empty_strided) X(empty_on_cpu) X(get_data) X(add) X(where) X(copy_) X(fill_) X(detach) \
    X(item) X(untyped_storage) X(has_storage) X(is_neg) X(is_conj) X(complex_dtypes) X(is_view) X(is_inference) X(increment_version) \
    X(is_grad_enabled) X(is_inference_mode_enabled) X(is_autocast_enabled) X(is_functorch_active) \
    X(saved_tensor_hooks) X(get_default_dtype) X(get_num_threads) X(forward_ad_globals) \
    X(profiler_globals)
/* And Python. */
#define WS_BUILTINS_TABLE(X) \
    X(setattr) X(delitem) X(id) X(len) X(truth) X(conversions) X(number_operators)
/* Who else can reach a tensor's memory. */
#define WS_STORAGES_TABLE(X) \
    X(is_private) X(is_unshared) X(may_be_frozen_leaf) X(dropped_bytes) X(align) X(private_copy)
/* Our two modes, and the stacks that they lie on. */
#define WS_MODES_TABLE(X) \
    X(DisableTorchFunction) X(function_mode) X(push_function_mode) X(pop_function_mode) X(dispatch_mode) \
    X(push_dispatch_mode) X(pop_dispatch_mode) X(remove_modes) X(remove_dispatch_mode) \
    X(count_function_modes) \
    X(count_dispatch_modes) X(are_function_modes_enabled)
/* What to do with a call. */
#define WS_LEARNING_TABLE(X) \
    X(classify) X(settings_of) X(learn) X(may_read_unseen) X(replacement_of) X(is_followed) X(Resizable) X(same_leaves) X(record_collective) X(validation_failure) X(true_tensor) \
    X(lengths_in) X(plan_sequence)
/* The placeholder node, and PyTorch's engine. */
#define WS_AUTOGRAD_TABLE(X) \
    X(PlaceholderNode) X(apply_placeholder) X(AccumulateGrad) X(unheld_node_references) \
    X(engine_keeps_graph) X(run_autograd) X(plain_gradient) X(twin_of) X(is_batched) X(batched_backward) \
    X(wanted_inputs)
/* Running graphs and delegated operators with PyTorch's kernels. */
#define WS_RUNNING_TABLE(X) \
    X(interpret) X(evaluate) X(run_delegate) X(Operand) X(kernel_ranges)
/* The user's line, and the error of fullgraph. */
#define WS_REPORTS_TABLE(X) \
    X(locate) X(locate_break) X(refuse)
/* Streams, memory and settings on a GPU. */
#define WS_GPU_TABLE(X) \
    X(open_cuda) X(current_gpu) X(current_stream) X(synchronize) X(gpu_generators) X(gpu_settings) \
    X(gpu_workspace) X(make_gpu_room) X(is_gpu_half_full) X(GpuMemory) X(GpuDelegation) X(FirstRun) X(OutOfMemoryError)

#define WS_TABLES(X) \
    X(torch, WS_TORCH_TABLE) X(builtins, WS_BUILTINS_TABLE) X(storages, WS_STORAGES_TABLE) \
    X(modes, WS_MODES_TABLE) X(learning, WS_LEARNING_TABLE) X(autograd, WS_AUTOGRAD_TABLE) \
    X(running, WS_RUNNING_TABLE) X(reports, WS_REPORTS_TABLE) X(gpu, WS_GPU_TABLE)

/* Interned strings. */
#define WS_NAMES(X) \
    X(can_fail) X(direct_call) X(gradient_strides) X(requires_grad) X(_raw_saved_tensors) X(register_hooks) X(is_leaf) X(grad) X(grad_fn) X(output_nr) X(_version) X(_backward_hooks) \
    X(_post_accumulate_grad_hooks) X(resizable) X(next_functions) X(saved_tensors) X(entry) X(to_save) \
    X(dirty_tensors) X(materialize_grads) X(_current_level) X(__enter__) X(__exit__) X(get_state) \
    X(set_state) X(param_groups) X(params) X(state) X(lr) X(betas) X(eps) X(weight_decay) X(amsgrad) \
    X(maximize) X(decoupled_weight_decay) X(capturable) X(differentiable) X(foreach) X(fused) X(momentum) \
    X(dampening) X(nesterov) X(step) X(exp_avg) X(exp_avg_sq) X(max_exp_avg_sq) X(momentum_buffer) X(dtype) \
    X(_is_profiler_enabled) X(n_sequence_fields) X(device) X(grad_dtype) X(_base) X(__name__) \
    X(__call__) X(__dict__) X(__getattr__) X(__getattribute__) X(__setattr__) X(__slots__) X(cell_contents) \
    X(handle_torch_function) X(compile_wrapper)
/* clang-format on */

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define WS_FIELD(name) PyObject *name;
#define WS_FIELD_NAME(name) #name,
#define WS_DECLARE_TABLE(name, ENTRIES) \
    extern struct ws_py_##name { \
        ENTRIES(WS_FIELD) \
    } ws_py_##name;
#define WS_DEFINE_TABLE(name, ENTRIES) \
    struct ws_py_##name ws_py_##name; \
    static PyObject *bind_##name(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args), PyObject *objects) \
    { \
        return ws_bind((PyObject **)&ws_py_##name, (const char *[]){ENTRIES(WS_FIELD_NAME) NULL}, objects); \
    }
#define WS_BINDER(name) \
    {"bind_" #name, (PyCFunction)(void (*)(void))bind_##name, METH_VARARGS | METH_KEYWORDS, NULL}
/* NOLINTEND(bugprone-macro-parentheses) */

WS_TABLES(WS_DECLARE_TABLE)
extern struct ws_names {
    WS_NAMES(WS_FIELD)
} ws_names;

extern PyMethodDef ws_host_functions[];
/* Fills a table from a dict that has each of its names, and returns None. */
PyObject *ws_bind(PyObject **fields, const char *const *names, PyObject *objects);
int ws_intern_names(void);

/* The truth of `result`, which is stolen and may be NULL. */
int ws_steal_bool(PyObject *result);
/* 0, or -1 if `result` is NULL. It is stolen. */
int ws_steal_status(PyObject *result);
/* Sets MemoryError and returns -1. */
int ws_no_memory(void);
/* Zeroed memory for PyMem_Free. */
void *ws_allocate(size_t count, size_t size);

/* Appends to a list that is made when it is first needed. */
int ws_append_item(PyObject **list, PyObject *item);
/* From a steady clock. */
double ws_seconds(void);

/* An exception put aside while Python code runs. */
typedef struct {
    PyObject *type, *value, *traceback;
} ws_exception;

ws_exception ws_set_aside(void);
/* Raises it again, unless it is empty or a newer exception is set. */
void ws_raise_again(ws_exception exception);
