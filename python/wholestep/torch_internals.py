"""Every private name of torch that wholestep uses. A torch that lacks one fails here, at import."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
import torch.autograd.forward_ad
import torch.distributed._composable_state
import torch.optim.optimizer
import torch.utils.checkpoint
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C
_optimizer: Any = sys.modules["torch.optim.optimizer"]

Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket

AccumulateGrad: Any = _C._functions.AccumulateGrad
FunctionContext: type = _C._FunctionBase
# Python that asks the function mode even about plain numbers and truths.
NUMBER_FUNCTIONS = frozenset(
    function
    for name, function in vars(torch).items()
    if isinstance(function, types.FunctionType) and (name == "_assert" or name.lstrip("_").startswith("sym_"))
)
DLPACK_EXPORTERS = _C._to_dlpack, _C._to_dlpack_versioned
SHARING_METHODS = "_share_fd_cpu_", "_share_filename_cpu_"  # of a storage
BINDINGS_SYMBOL = "THPVariableClass"  # in libtorch_python
MODULE_MEMBERS = "_parameters", "_buffers", "_modules"

hidden_from_function_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
are_function_modes_enabled: Callable[[], bool] = _C._is_torch_function_mode_enabled
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
is_functorch_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
profiler_range: Callable[[str], contextlib.AbstractContextManager[None]] = _C._profiler._RecordFunctionFast
empty_on_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu
pack_padded: Callable[..., tuple[Tensor, Tensor]] = _C._VariableFunctions._pack_padded_sequence
pad_packed: Callable[..., tuple[Tensor, Tensor]] = _C._VariableFunctions._pad_packed_sequence
run_engine: Callable[..., Any] = torch.autograd.graph._engine_run_backward
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
number_of_node: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
call_module: Callable[..., Any] = torch.nn.Module._wrapped_call_impl
OPTIMIZER_STEP: types.CodeType = torch.optim.Optimizer.profile_hook_step(
    len
).__code__  # is around every `step`
run_bare_engine: Callable[..., Any] = torch.autograd.Variable._execution_engine.run_backward


def _count_references_to_an_unheld_node() -> int:
    """One for the tuple that gives it, and in some versions one for the graph."""
    with torch.inference_mode(False):
        result: Any = -torch.empty(1, device="cpu", requires_grad=True)
    edges = result.grad_fn.next_functions
    return sys.getrefcount(edges[0][0]) - 1


_UNHELD_NODE_REFERENCES = _count_references_to_an_unheld_node()
# The private names in the tables that seam.py binds.
TORCH_TABLE: dict[str, Any] = {
    "dlpack_api": Tensor.__dlpack_c_exchange_api__,
    "is_view": Tensor._is_view,
    "has_storage": _C._has_storage,
    "empty_on_cpu": empty_on_cpu,
    "increment_version": _C._increment_version,
    "is_autocast_enabled": _C._is_any_autocast_enabled,
    "is_functorch_active": is_functorch_active,
    "forward_ad_globals": vars(torch.autograd.forward_ad),
    "saved_tensor_hooks": _C._autograd._top_saved_tensors_default_hooks,
    "profiler_globals": vars(torch.autograd.profiler),
}
AUTOGRAD_TABLE: dict[str, Any] = {
    "AccumulateGrad": AccumulateGrad,
    "unheld_node_references": _UNHELD_NODE_REFERENCES,
    "engine_keeps_graph": _C._autograd._get_current_graph_task_keep_graph,
}
GPU_TABLE: dict[str, Any] = {  # only a torch with CUDA has these
    "current_stream": getattr(_C, "_cuda_getCurrentRawStream", None),
    "current_gpu": getattr(_C, "_cuda_getDevice", None),
}
MODES_TABLE: dict[str, Any] = {
    "DisableTorchFunction": _C.DisableTorchFunction,
    "push_function_mode": _C._push_on_torch_function_stack,
    "pop_function_mode": _C._pop_torch_function_stack,
    "push_dispatch_mode": _C._push_on_torch_dispatch_stack,
    "pop_dispatch_mode": _C._pop_torch_dispatch_stack,
    "count_function_modes": function_mode_count,
    "count_dispatch_modes": dispatch_mode_count,
    "are_function_modes_enabled": are_function_modes_enabled,
}
_GUARDS = _C.DisableTorchFunction, _C._DisableTorchDispatch, _C._DisableAutocast, _C._DisableFuncTorch
without_autocast: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableAutocast
borrow_storage: Callable[[int, torch.device, int], Any] = _C._construct_storage_from_data_pointer
_storage_use_count = _C._storage_Use_Count
_set_versions = _C._autograd._unsafe_set_version_counter
_USED_LATER = (
    _C.TensorBase._use_count,
    _C.TensorBase._is_zerotensor,
    _C.TensorBase._version,
    _C.StorageBase._cdata,
)
_STEP_HOOKS = _optimizer._global_optimizer_pre_hooks, _optimizer._global_optimizer_post_hooks


class DispatchMode(TorchDispatchMode):
    """A mode that does not make torch import its compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def schema(operator: Operator) -> Any:
    return operator._schema


def operator_name(operator: Operator | OperatorPacket) -> tuple[str, str]:
    """The namespace, and the name without its overload."""
    qualified = operator._schema.name if isinstance(operator, Operator) else operator._qualified_op_name
    namespace, name = qualified.split("::")
    return namespace, name


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def version(tensor: Tensor) -> int:
    return tensor._version


def hooks_of(tensor: Tensor) -> list[dict[int, Any]]:
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def set_version(tensor: Tensor, count: int) -> None:
    _set_versions((tensor,), (count,))


def bare_operator(operator: Operator) -> Callable[..., Any]:
    """Its C function, without the Python of `__call__`."""
    return operator._op


is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
sparse_indices: Callable[[Tensor], Tensor] = Tensor._indices
sparse_values: Callable[[Tensor], Tensor] = Tensor._values


def wrap_sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...], is_coalesced: bool) -> Tensor:
    make, sparse_dims = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default, len(indices)
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    return make(
        sparse_dims, len(shape) - sparse_dims, shape, indices, values, is_coalesced=is_coalesced, **options
    )


def has_plain_bytes(tensor: Tensor) -> bool:
    return not (tensor._is_zerotensor() or tensor.is_neg() or tensor.is_nested)


def has_storage(tensor: Tensor) -> bool:
    return bool(_C._has_storage(tensor))


def is_unshared(tensor: Tensor) -> bool:
    """Whether this Python object, and it alone, can reach the tensor and its memory."""
    storage = tensor.untyped_storage()
    return (
        tensor._use_count() == 1  # type: ignore[attr-defined]
        and _storage_use_count(storage._cdata) == 2  # the tensor, and `storage`
        and sys.getrefcount(storage) <= _UNSHARED_STORAGE_REFERENCES
        and storage.resizable()
        and storage.nbytes() == tensor.nbytes
        and not (
            tensor.requires_grad or tensor.is_inference() or vars(tensor) or weakref.getweakrefcount(tensor)
        )
    )


def has_storage_to_itself(tensor: Tensor) -> bool:
    """Apart from its base. An array that `numpy()` gave would hold another tensor."""
    storage = tensor.untyped_storage()
    return bool(_storage_use_count(storage._cdata) == 2 + tensor._is_view())


def may_be_frozen_leaf(tensor: Tensor) -> bool:
    """For one that does not require grad. A graph that leads to it holds it."""
    return tensor.grad is not None or tensor._use_count() > 1  # type: ignore[attr-defined]


def dropped_bytes(storages: list[torch.UntypedStorage]) -> int:
    """The size of those that no tensor is left on."""
    distinct = {storage._cdata: storage.nbytes() for storage in storages}
    return sum(size for address, size in distinct.items() if _storage_use_count(address) == 1)


def _count_references_to_an_unshared_storage() -> int:
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


_UNSHARED_STORAGE_REFERENCES = _count_references_to_an_unshared_storage()


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Calls made here are real, whatever modes and transforms the user or wholestep has active."""
    with _GUARDS[0](), _GUARDS[1](), _GUARDS[2](), _GUARDS[3](), torch.no_grad():
        yield


@contextlib.contextmanager
def plain_torch_for_modes() -> Iterator[None]:
    """The same, but a dispatch mode that is entered here does see the calls."""
    with _GUARDS[0](), _GUARDS[2](), _GUARDS[3](), _disable_current_modes(), torch.no_grad():
        yield


def function_modes() -> list[object]:
    """From the bottom up."""
    return [_C._get_function_stack_at(place) for place in range(function_mode_count())]


def put_beneath_function_modes(mode: object) -> None:
    others = [_C._pop_torch_function_stack() for _ in range(function_mode_count())]
    for each in (mode, *reversed(others)):
        _C._push_on_torch_function_stack(each)


def remove_modes(*unwanted: object) -> None:
    """Takes these modes off their stacks, wherever they lie."""
    functions = [_C._pop_torch_function_stack() for _ in range(function_mode_count())]
    dispatches = [_C._pop_torch_dispatch_stack(None) for _ in range(dispatch_mode_count())]
    for push, modes in (
        (_C._push_on_torch_function_stack, functions),
        (_C._push_on_torch_dispatch_stack, dispatches),
    ):
        for mode in reversed(modes):
            if not any(mode is ours for ours in unwanted):
                push(mode)


def derive_node_class(function: type[torch.autograd.Function], apply: object) -> type:
    """Makes the function's nodes from a new subclass of their class, which the engine runs by `apply`."""
    base = function._backward_cls
    members = {"__slots__": (), "__module__": base.__module__, "apply": apply}
    function._backward_cls = type(base.__name__, (base,), members)
    return function._backward_cls


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that prepares for functorch."""
    return vars(_C._FunctionBase)["apply"].__get__(None, function)


_functorch: Any = _C._functorch


def is_batched(tensor: Tensor) -> bool:
    return bool(_functorch.is_batchedtensor(tensor) or _functorch.is_legacy_batchedtensor(tensor))


@contextlib.contextmanager
def outside_vmap(
    tensors: Iterable[Tensor | None],
) -> Iterator[tuple[int, Callable[..., Tensor], Callable[..., Tensor]]]:
    """Leaves the innermost vmap, which has batched some of these.

    Gives its size, and the functions that turn its batch into a first axis and back.
    """
    batched = [x for x in tensors if x is not None and is_batched(x)]
    if _functorch.is_batchedtensor(batched[0]):
        interpreter = torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter()
        level, size = interpreter.level(), interpreter.batch_size()  # type: ignore[attr-defined]
        with interpreter.lower():
            yield (
                size,
                lambda x: _functorch._remove_batch_dim(x, level, size, 0),
                lambda x: _functorch._add_batch_dim(x, 0, level),
            )
        return
    level = _C._vmapmode_decrement_nesting() + 1  # the older vmap, which `is_grads_batched` uses
    try:
        size = max(len(torch._remove_batch_dim(x, level, 1, 0)) for x in batched)
        yield (
            size,
            lambda x: torch._remove_batch_dim(x, level, size, 0),
            lambda x: torch._add_batch_dim(x, 0, level),
        )
    finally:
        _C._vmapmode_increment_nesting()


_unsafe_view = torch.ops.aten._unsafe_view.default


def twin_of(tensor: Tensor) -> Tensor:
    """An alias whose history leads to the tensor's, and stays as it is if that is written to."""
    return (
        tensor.unsafe_chunk(1)[0] if tensor.dim() else _unsafe_view(tensor, ())
    )  # the first is much quicker


def attention_settings() -> bytes:
    """Those that `sdpa_kernel` changes. They choose the kernel, and so the strides of its result."""
    backends = _C._get_flash_sdp_enabled, _C._get_mem_efficient_sdp_enabled, _C._get_math_sdp_enabled
    return bytes(
        [*(is_on() for is_on in (*backends, _C._get_cudnn_sdp_enabled)), *_C._get_sdp_priority_order()]
    )


def saves_a_number(node: object) -> bool:
    """Saved-tensor hooks do not see the number in `x * 2`, although backward frees it like any tensor."""
    return hasattr(type(node), "_raw_saved_other")


def body_of(function: Callable[..., Any], run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a backward or grad function that asks no mode, and calls `run_backward` for the engine."""
    names = function.__globals__ | {"_engine_run_backward": run_backward}
    names["has_torch_function"] = names["has_torch_function_unary"] = lambda _: False
    body = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def swap_engine(replace: Callable[[Any], Any]) -> Any:
    """Changes the function by which eager `backward` and `grad` run the engine, and gives the old one."""
    names = vars(torch.autograd)
    engine = names["_engine_run_backward"]
    names["_engine_run_backward"] = replace(engine)
    return engine


def is_compiled_by_torch(module: torch.nn.Module) -> bool:
    return (
        bool(module._compiled_call_impl)
        or "_orig_mod" in module._modules
        or isinstance(module, torch.jit.ScriptModule)
    )


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    before, after = _STEP_HOOKS
    return bool(
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or before or after
    )


_ddp: Any = sys.modules[DistributedDataParallel.__module__]
_distributed: Any = torch.distributed
tensors_in: Callable[[object], Iterable[Tensor]] = _ddp._find_tensors
composed_modules: Collection[object] = _distributed._composable_state._module_state_mapping
_DDP_PARTS = "_pre_forward", "_run_ddp_forward", "_post_forward", "_sync_buffers", "_sync_module_buffers"


def wrap_ddp_pre_forward(wrap: Callable[[Any], Any]) -> None:
    _ddp.DistributedDataParallel._pre_forward = wrap(_ddp.DistributedDataParallel._pre_forward)


def is_coalescing_collectives() -> bool:
    return bool(_distributed.distributed_c10d._world.pg_coalesce_state)


def ddp_feature(model: Any) -> str | None:
    """What makes this DistributedDataParallel communicate otherwise than by default, at the moment."""
    if model._comm_hooks or "buffer_hook" in vars(model):
        return "a communication hook"
    if model._join_config.enable:
        return "been entered with join()"
    return "a static graph" if model.static_graph else None


def ddp_lasting_feature(model: Any) -> str | None:
    """The same for what is set once, or is slow to look up."""
    features = {
        "a communication hook": model._get_ddp_logging_data().get("comm_hook"),
        "mixed precision": model.mixed_precision is not None,
        "a reducer for torch.compile": model._use_python_reducer,
        "parameters whose reduction is delayed or skipped": model._delay_all_reduce_params
        or model.skip_all_reduce_unused_params,
        "optimizers that run in backward": any(
            hasattr(p, "_in_backward_optimizers") for p in model.parameters()
        ),
        "sparse gradients": any(getattr(module, "sparse", False) is True for module in model.modules()),
        "methods of its own": any(
            getattr(getattr(model, name), "__func__", None) is not getattr(DistributedDataParallel, name)
            for name in _DDP_PARTS
        ),
    }
    return next((name for name, is_present in features.items() if is_present), None)


def ddp_has_final_buckets(model: Any) -> bool:
    return bool(model._has_rebuilt_buckets)


def note_first_buckets(model: Any) -> None:
    model._has_rebuilt_buckets = False


def ddp_buckets(model: Any) -> tuple[list[list[Tensor]], list[Tensor]]:
    """The reducer's parameters: as its buckets hold them, and as it numbers them."""
    buckets = [bucket.parameters() for bucket in model.reducer._get_zeros_like_grad_buckets()]
    reduced = {id(parameter) for bucket in buckets for parameter in bucket}
    return buckets, [parameter for parameter in model._module_parameters if id(parameter) in reduced]


def ddp_buffers(model: Any) -> list[Tensor]:
    return [buffer for name, buffer in model.module.named_buffers() if name not in model.parameters_to_ignore]


def ddp_broadcaster(model: Any) -> Callable[[list[Tensor]], None]:
    group, size = model.process_group, model.broadcast_bucket_size
    return lambda buffers: _distributed._broadcast_coalesced(group, buffers, size, 0)


def ddp_run_module(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if model.device_ids:
        device = torch.device(model.device_type, model.device_ids[0])
        (args, *_), (kwargs, *_) = _ddp._to_kwargs(args, kwargs, device, False)
    return model.module(*args, **kwargs)


def check_reducer_is_idle(reducer: Any) -> None:
    reducer._check_reducer_finalized()


def mark_used(reducer: Any, parameter_number: int) -> None:
    reducer._autograd_hook(parameter_number)


def engine_will_run(node: Any) -> bool:
    """During a backward: whether a gradient is wanted for this node."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # it is a leaf that `autograd.grad` was asked about
        return True


def engine_will_reach(leaf: Tensor) -> bool:
    return leaf.requires_grad and bool(
        _C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    )


# Replay

increment_version: Callable[..., None] = _C._increment_version
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
top_saved_tensor_hooks: Callable[[bool], object] = _C._autograd._top_saved_tensors_default_hooks
_why_no_hooks = _C._autograd._saved_tensors_hooks_get_disabled_error_message
# The settings that decide what any call does, or whether it is recorded: each a C function and its arguments.
AMBIENT: tuple[tuple[Any, ...], ...] = (
    (function_mode_count,),
    (dispatch_mode_count,),
    (_C._is_torch_function_enabled,),
    (is_functorch_active,),
    (is_jit_tracing,),
    (torch.is_anomaly_enabled,),
    (torch.is_grad_enabled,),
    (torch.is_inference_mode_enabled,),
    (torch.get_default_dtype,),
    (is_any_autocast_enabled,),
    (top_saved_tensor_hooks, True),
    (vars(torch.autograd.forward_ad).get, "_current_level"),
)
_AUTOCAST = (
    (torch.is_autocast_cache_enabled,),
    *(
        (get, device)
        for get in (torch.is_autocast_enabled, torch.get_autocast_dtype)
        for device in ("cpu", "cuda")
    ),
)
_unwrap_dead_wrappers = torch._functorch.utils.unwrap_dead_wrappers  # which newer versions write in C
# torch.func wraps tensors and keeps its stack of transforms with these. None is active when a step begins.
_TRANSFORMING = [
    getattr(_C._functorch, name)
    for name in """_vmap_increment_nesting _vmap_decrement_nesting _add_batch_dim _remove_batch_dim
    is_batchedtensor _grad_increment_nesting _grad_decrement_nesting _jvp_increment_nesting
    _jvp_decrement_nesting _wrap_for_grad _unwrap_for_grad get_inplace_requires_grad_allowed
    set_inplace_requires_grad_allowed""".split()
]
# C functions that no mode sees and that a replayed step may call, with how they read their arguments (see
# src/replay/watch/watch.h) and the further settings that they read or write.
UNDISPATCHED: dict[Any, tuple[str, tuple[tuple[Any, ...], ...] | None]] = {
    **{probe[0]: ("w", None) for probe in AMBIENT[:-2]},
    **{probe[0]: ("w", _AUTOCAST) for probe in _AUTOCAST},
    **dict.fromkeys((torch.set_autocast_enabled, torch.set_autocast_dtype), ("w", _AUTOCAST)),
    **dict.fromkeys((torch.set_autocast_cache_enabled, torch.clear_autocast_cache), ("w", _AUTOCAST)),
    **dict.fromkeys((torch.autocast_increment_nesting, torch.autocast_decrement_nesting), ("w", _AUTOCAST)),
    **dict.fromkeys((_C._has_torch_function_unary, _C._has_torch_function_variadic), ("-", None)),
    **dict.fromkeys((_C._is_torch_function_mode_enabled, _C._get_function_stack_at), ("w", None)),
    **dict.fromkeys((_C._get_tracing_state, _C._log_api_usage_once, _C._is_autocast_available), ("w", None)),
    _C._get_privateuse1_backend_name: ("w", ((_C._get_privateuse1_backend_name,),)),
    _C._get_cudnn_enabled: ("w", ((_C._get_cudnn_enabled,),)),
    _C._get_deterministic_algorithms: ("w", ((_C._get_deterministic_algorithms,),)),
    _C._set_grad_enabled: ("w", None),
    _C._has_torch_function: ("o", None),
    _C._current_graph_task_id: ("w", None),  # only to tell one backward from another
    **{f: ("w", ((f,),)) for f in [getattr(_C, "_get_graph_exec_group", None)] if f},
    **{f: ("r", None) for f in [getattr(_C._autograd, "_make_saved_tensor", None)] if f},
    **{f.__func__: ("m", None) for f in [getattr(_C._autograd.SavedTensor, "unpack", None)] if f},
    top_saved_tensor_hooks: ("w", None),
    _unwrap_dead_wrappers: ("o", None),
    _C._accelerator_getAccelerator: ("w", None),
    _C._autograd._pop_saved_tensors_default_hooks: ("-", None),
    _C._group_tensors_by_device_and_dtype: ("w", None),
    _C._dynamo.eval_frame.set_eval_frame: ("t", None),  # only to switch torch.compile off
    **dict.fromkeys(_TRANSFORMING, ("w", None)),
    **dict.fromkeys((_C._enter_dual_level, _C._exit_dual_level), ("w", None)),
    **dict.fromkeys((_C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled), ("w", None)),
    **dict.fromkeys((_why_no_hooks, _C._autograd._saved_tensors_hooks_enable), ("w", None)),
    _C._autograd._saved_tensors_hooks_disable: ("t", None),
    _C._dynamo.compiled_autograd.set_autograd_compiler: ("t", None),  # only to switch it off, and back
}
UNFOLLOWED = [
    # An optimizer's, which only complains while a CUDA graph is being captured.
    *(f for name, f in vars(torch.optim.Optimizer).items() if name.endswith("capture_health_check")),
    *(f for f in [_unwrap_dead_wrappers] if isinstance(f, types.FunctionType)),
    torch.cuda.is_current_stream_capturing,  # and then no step is recorded
    # `autocast` asks these, whose answers hold for the whole process.
    *(
        torch.cuda.is_available,
        torch.cuda.is_bf16_supported,
        torch.cuda.amp.common.amp_definitely_not_available,
    ),
    torch.autograd._is_checkpoint_valid,
    torch.utils.checkpoint._is_compiling,
]
GPU_SETTERS = [
    setter
    for name, setter in vars(_C).items()
    if name.startswith(("_set_cublas_", "_set_cudnn_", "_set_deterministic_algorithms"))
    or name in ("_set_float32_matmul_precision", "_set_fp32_precision_setter")
]
GPU_LIBRARY_SETTINGS: tuple[Callable[[], object], ...] = (
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    functools.partial(_C._get_fp32_precision_getter, "cuda", "conv"),
)
REGISTERS_GENERATORS_LAZILY = torch.__version__ >= "2.14.0a0"  # with a CUDA graph; and warns if asked to


def stop_allocating_to_pool(device: torch.device, pool: object) -> None:
    """After a capture has failed, which some versions leave undone."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device.index, pool)


push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
StopRecomputation: type[Exception] = torch.utils.checkpoint._StopRecomputationError
_DISPATCHED_MODULES = _C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft, _C._sparse


def is_dispatched(function: Any, owner: type | None) -> bool:
    """Whether this C function, a method of `owner` if that is not None, should ask the function mode."""
    if owner is not None:
        return owner is _C.TensorBase and function.__name__ not in ("__new__", "__init__")
    return any(function is getattr(module, function.__name__, None) for module in _DISPATCHED_MODULES)


def is_profiler_operator(function: Any) -> bool:
    return isinstance(function, Operator | OperatorPacket) and operator_name(function)[0] == "profiler"


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def turn_of(node: Any) -> int:
    """Of the autograd nodes that are ready, the engine runs the one with the highest turn."""
    return int(node._sequence_nr())


def order_nodes(*tensors: Any) -> None:
    """Deals the turns of these tensors' nodes out again, from the lowest."""
    nodes = [tensor.grad_fn for tensor in tensors]
    for node, turn in zip(nodes, sorted(map(turn_of, nodes)), strict=True):
        node._set_sequence_nr(turn)


def is_released(node: Any) -> bool:
    """Whether backward has freed what this autograd node saved, so that it cannot run again."""
    if hasattr(node, "entry"):
        return bool(node.entry.released)
    try:
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                getattr(node, name.removeprefix("_raw_" if isinstance(node, FunctionContext) else "_raw"))
    except RuntimeError:
        return True
    return False


def _is_node_held(leaf: Tensor) -> bool:
    """Whether Python holds the leaf's AccumulateGrad node, as it must for a hook on that to last."""
    with torch.inference_mode(False), torch.enable_grad():
        view: Any = leaf.view_as(leaf)
    edges: Any = view.grad_fn.next_functions if view.grad_fn else ()
    return bool(edges) and sys.getrefcount(edges[0][0]) - 1 > _UNHELD_NODE_REFERENCES


REPLAY_TABLE: dict[str, Any] = {
    "is_torch_function_enabled": _C._is_torch_function_enabled,
    "use_count": _C.TensorBase._use_count,
    "is_node_held": _is_node_held,
    "backward_hooks_getter": vars(_C.TensorBase)["_backward_hooks"],
    "accumulate_hooks_getter": vars(_C.TensorBase)["_post_accumulate_grad_hooks"],
}
