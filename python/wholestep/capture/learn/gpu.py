"""Where learning a call on a GPU differs from learning it on the CPU."""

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
        and "backward" not in name
        and named_arguments(operator, args, kwargs).get("dropout_p")
    )
    return name in _ASSERTING or bool(drops_out)


def changes_device(operator: Operator, args: Any, kwargs: Any, results: list[Tensor]) -> bool:
    """A graph makes no transfers, except that a GPU's operator may take or give 0-d host tensors."""
    tensors = tensors_in((args, kwargs)) + results
    if len({tensor.device for tensor in tensors}) < 2:
        return False
    placed = [x for x in tensors if x.dim() or x.is_cuda] + written_tensors(operator, args, kwargs)
    return operator_name(operator)[1] in _TRANSFERS or len({tensor.device for tensor in placed}) > 1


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
