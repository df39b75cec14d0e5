"""Says how capture handles each PyTorch function and ATen operator. The core's record.h lists the ways.

Whatever is not named here is learned by running it on scratch tensors, which is only sound for code that has
no other effect and reaches a tensor's elements through ATen. So Python functions that are not torch's own,
and operators of other libraries, break the graph.
"""

import functools
import types
from typing import Any

import torch

from wholestep import _core
from wholestep.distributed.collectives import IN_PLACE
from wholestep.torch_internals import (
    NUMBER_FUNCTIONS,
    Operator,
    OperatorPacket,
    attention_settings,
    operator_name,
    pack_padded,
    pad_packed,
)


def _table(*rows: tuple[int, str]) -> dict[str, int]:
    return {name: handling for handling, names in rows for name in names.split()}


_FUNCTIONS = _table(
    (_core.METADATA, "size dim ndimension numel nelement stride storage_offset element_size get_device"),
    (_core.METADATA, "dim_order has_names result_type requires_grad_ __len__ __hash__ __dir__ _use_count"),
    (_core.METADATA, "__dlpack_device__ _set_grad_enabled _has_compatible_shallow_copy_type device"),
    (_core.DIRECT, "detach"),
    (_core.GET_ITEM, "__getitem__"),
    (_core.SET_ITEM, "__setitem__"),
    (_core.READ, "item tolist is_nonzero equal allclose __bool__ __int__ __float__ __index__ __complex__"),
    (_core.READ, "__repr__ __str__ __format__ __contains__"),
    (
        _core.EXPOSE,
        "numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage _typed_storage",
    ),
    (_core.SERIALISE, "__reduce_ex__ __deepcopy__ __array_wrap__"),
    (_core.OPAQUE, "apply_ map_ map2_ share_memory_ __setstate__ set_ module_load"),
    (_core.LITERAL, "tensor as_tensor asarray new_tensor new"),
    (_core.HOOK, "register_hook retain_grad register_post_accumulate_grad_hook"),
    (_core.VALIDATE, "_is_all_true"),
    (_core.LEARN, "_is_any_true"),
)
_GETTERS = _table(
    (_core.LEARN, "T mT H mH real imag"),
    (_core.DIRECT, "data"),
    (_core.GRAD_FN, "grad_fn"),
)
_SETTERS = _table(
    (_core.SET_GRAD, "grad _grad"),
    (_core.DIRECT, "data"),
    (_core.HOOK, "_backward_hooks _grad_fn"),
    (_core.OPAQUE, "real imag"),
)
GPU_ATTENTION = [  # gpu_attention.py replaces these
    f"_scaled_dot_product_{kernel}_attention{part}"
    for kernel in ("flash", "efficient", "cudnn")
    for part in ("", "_backward")
]
_OPERATORS = _table(
    (_core.OPAQUE, " ".join(GPU_ATTENTION)),
    (_core.DIRECT, "empty empty_like empty_strided empty_permuted new_empty new_empty_strided lift_fresh"),
    (_core.DIRECT, "_unsafe_view unsafe_split unsafe_split_with_sizes _efficientzerotensor is_same_size"),
    (_core.DIRECT, "t_ transpose_ squeeze_ unsqueeze_ as_strided_ detach_ is_pinned is_set_to"),
    (_core.DIRECT, "_has_compatible_shallow_copy_type _has_same_storage_numel"),
    (_core.READ, "_local_scalar_dense item is_nonzero equal allclose"),
    (_core.OPAQUE, "resize_ resize_as_ set_ _resize_output_"),
    (_core.OPAQUE, "as_strided_copy as_strided_scatter"),  # these address the storage, not the tensor
)
# Each number that these take goes unchanged to one operator, and decides no shape. Names lose their
# underscores first, so that the in-place and operator forms are covered.
_ARITHMETIC = frozenset(
    "add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv divide true_divide truediv "
    "rtruediv itruediv addcmul addcdiv lerp clamp clip clamp_min clamp_max fill full full_like new_full "
    "masked_fill scalar_tensor where eq ne lt le gt ge".split()
)
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
PURE_MODULES = frozenset({"torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init"})
_AUTOGRAD = {
    torch.Tensor.backward: _core.BACKWARD,
    torch.autograd.backward: _core.AUTOGRAD,
    torch.autograd.grad: _core.AUTOGRAD,
}
# pack_padded_sequence sorts its lengths.
_SEQUENCES = frozenset(
    {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, pack_padded, pad_packed, torch.sort}
)
# What a call's template depends on, besides its arguments.
SETTINGS = dict.fromkeys(
    (torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.multi_head_attention_forward),
    attention_settings,
)


def name_of(function: Any) -> str:
    if isinstance(function, Operator | OperatorPacket):
        return operator_name(function)[1]
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        return str(getattr(function.__self__, "__name__", name))
    return str(name)


def classify(function: Any, is_operator: bool) -> int:
    name = name_of(function)
    if isinstance(function, Operator | OperatorPacket):
        namespace = operator_name(function)[0]
        if namespace in ("profiler", "prim"):
            return _core.DIRECT
        if namespace != "aten":
            return _core.LEARN if namespace == "wholestep" and is_operator else _core.OPAQUE
        if not is_operator:
            return _learned(name)
        # In inference mode the composite views arrive whole, and some of them may copy.
        is_view = function.is_view and not function.has_kernel_for_dispatch_key(_COMPOSITE)
        return _core.DIRECT if is_view else _OPERATORS.get(name, _learned(name))
    if is_operator:
        return _core.OPAQUE
    if isinstance(function, types.MethodWrapperType):
        return (_GETTERS if function.__name__ == "__get__" else _SETTERS).get(name, _core.METADATA)
    if function in IN_PLACE:
        return _core.COLLECTIVE
    if function in _SEQUENCES:
        return _core.SEQUENCE
    if function in _AUTOGRAD:
        return _AUTOGRAD[function]
    if isinstance(function, types.FunctionType):
        if function in NUMBER_FUNCTIONS:
            return _core.METADATA
        if function.__module__ not in PURE_MODULES:
            return _core.OPAQUE
    elif not isinstance(
        function, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType
    ):
        return _core.METADATA if function is torch.device else _core.OPAQUE
    return _FUNCTIONS.get(name, _core.METADATA if name.startswith(("is_", "_is_")) else _learned(name))


handling_of = functools.lru_cache(maxsize=4096)(classify)  # for Python, since the core has its own table


def _learned(name: str) -> int:
    bare = name.strip("_")
    if bare.removeprefix("foreach_") not in _ARITHMETIC:
        return _core.LEARN
    return _core.FOREACH if bare.startswith("foreach_") else _core.ARITHMETIC
