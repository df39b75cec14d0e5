"""Where learning a call on a GPU differs from learning it on the CPU."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wholestep import _core, ir, lowering
from wholestep.capture.learn.arguments import tensors_in
from wholestep.capture.learn.effects import named_arguments, written_tensors
from wholestep.torch_internals import Operator, operator_name, schema

# Scratch values would fail an assertion in these, which on a GPU ends the process's use of CUDA.
_ASSERTING = frozenset({"_assert_async", "_functional_assert_async", "repeat_interleave", "segment_reduce"})
_TRANSFERS = frozenset({"_to_copy", "copy_", "copy", "_foreach_copy_"})
# These only launch kernels, whose arguments depend on no value. A failed capture could harm the process.
_CAPTURABLE = re.compile(
    "^(convolution|upsample|_upsample|grid_sampler|im2col|col2im|sort|topk|cummax|cummin|embedding_dense_backward)"
    "|_pool[23]d|_pad[123]d|batch_norm(_backward)?$|index_put"
)
# Eager sorts the indices of these, or of their gradients, and so its sums repeat bit for bit.
_SORTED_GRADIENTS = frozenset({"index", "_unsafe_index", "embedding"})
_MOST_ADDED_IN_ORDER = 16  # by the generated kernels, which otherwise use atomics

# These take the same arguments, and give the same first results.
_NATIVE_TWINS = {torch.ops.aten.cudnn_batch_norm.default: torch.ops.aten.native_batch_norm.default}


def is_involved(tensors: Sequence[Tensor]) -> bool:
    return any(tensor.is_cuda for tensor in tensors)


def must_not_be_tried(operator: Operator, args: Any, kwargs: Any) -> bool:
    """Whether only the real call, on real values, can be made."""
    name = operator_name(operator)[1]
    if name == "_pin_memory" or kwargs.get("pin_memory"):
        return True
    if not is_involved(tensors_in((args, kwargs))):
        return False
    drops_out = (
        "attention" in name
        and operator_name(operator)[0] == "aten"
        and "backward" not in name
        and named_arguments(operator, args, kwargs).get("dropout_p")
    )
    return name in _ASSERTING or bool(drops_out)


def changes_device(operator: Operator, args: Any, kwargs: Any, results: list[Tensor]) -> bool:
    """A graph makes no transfers, except that a GPU's operator may take or give 0-d host tensors."""
    tensors = tensors_in((args, kwargs)) + results
    if len({tensor.device for tensor in tensors}) < 2 or operator_name(operator)[0] == "wholestep":
        return False
    placed = [x for x in tensors if x.dim() or x.is_cuda] + written_tensors(operator, args, kwargs)
    return operator_name(operator)[1] in _TRANSFERS or len({tensor.device for tensor in placed}) > 1


def can_be_captured(operator: Operator, tensors: Sequence[Tensor]) -> bool:
    """Whether a CUDA graph may hold a call with these operands and results."""
    namespace, name = operator_name(operator)
    is_plain = all(x.is_cuda and x.dtype not in (torch.bool, torch.uint8) for x in tensors if x.numel())
    return namespace == "wholestep" or (is_plain and is_involved(tensors) and bool(_CAPTURABLE.search(name)))


def adds_in_sorted_order(operator: Operator, args: Any, kwargs: Any, is_tracked: bool) -> bool:
    """Whether the call, or its gradient if that is tracked, must be PyTorch's to repeat as eager's does."""
    name, given = operator_name(operator)[1], named_arguments(operator, args, kwargs)
    adds = name == "embedding_dense_backward" or ("index_put" in name and given.get("accumulate"))
    if not (adds or (is_tracked and name in _SORTED_GRADIENTS)) or not (
        args[0].is_cuda and args[0].is_floating_point()
    ):
        return False
    indices = torch.broadcast_shapes(*(x.shape for x in tensors_in(given["indices"])))
    return indices.numel() > _MOST_ADDED_IN_ORDER


def lower(
    graph: ir.Graph,
    operator: Operator,
    args: Any,
    kwargs: Any,
    results: Sequence[Tensor | None],
    on_gpu: bool,
) -> lowering.Lowered:
    """As `lowering.lower`, given eager's results, for a call on either kind of device."""
    twin, start = _NATIVE_TWINS.get(operator, operator), len(graph.nodes)
    shared = len(results if twin is operator else schema(twin).returns)
    shapes = [x if x is None else lowering.Result(x.dtype, tuple(x.shape)) for x in results[:shared]]
    lowered = lowering.lower(graph, twin, args, kwargs, shapes, on_gpu=on_gpu)
    if on_gpu and not all(_core.supports(1, node[0]) for node in graph.nodes[start:]):
        raise ir.Unsupported("on a GPU it is left to PyTorch")
    return lowered._replace(results=lowered.results + [None] * (len(results) - shared))
