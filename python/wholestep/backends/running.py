"""What a flush asks of Python: to interpret a graph, or run a delegated operator, on the core's memory."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from wholestep import ir
from wholestep.backends import interpreter
from wholestep.backends.cuda import GpuMemory
from wholestep.torch_internals import plain_torch

Delegate = Callable[[Sequence[Tensor]], list[Tensor]]
Bytes = memoryview | GpuMemory
Memory = tuple[Bytes, str, ir.Shape, ir.Shape]  # the bytes, dtype, shape and strides


def tensor_on(memory: Bytes, dtype: str, shape: ir.Shape, strides: Sequence[int]) -> Tensor:
    if isinstance(memory, GpuMemory):
        return memory.tensor(ir.TORCH_DTYPES[dtype], shape, strides)
    if not memory.nbytes:
        return torch.empty(shape, dtype=ir.TORCH_DTYPES[dtype])
    return torch.frombuffer(memory, dtype=ir.TORCH_DTYPES[dtype]).as_strided(shape, strides)


def buffers_of(nodes: list[ir.Node], memories: Mapping[int, Bytes]) -> dict[int, Tensor]:
    return {
        attrs[0]: tensor_on(memories[attrs[0]], dtype, shape, attrs[len(attrs) - len(shape) :])
        for op, dtype, shape, _, attrs in nodes
        if op in ("input", "output")
    }


def operators_among(delegates: Mapping[int, Delegate]) -> set[int]:
    """The slots of those that only compute, unlike a collective."""
    return {slot for slot, delegate in delegates.items() if getattr(delegate, "operator", None)}


def interpret(
    nodes: list[ir.Node],
    memories: Mapping[int, Bytes],
    scalars: Mapping[int, float],
    delegates: Mapping[int, Delegate],
) -> tuple[int, Exception | None] | None:
    """Gives the first node that fails and what it raised, if anything, having stored nothing."""
    with plain_torch():
        try:
            interpreter.run(
                nodes,
                buffers_of(nodes, memories),
                scalars,
                lambda slot, operands: delegates[slot](operands),
                operators_among(delegates),
            )
        except interpreter.NodeFailed as failed:
            # Its traceback would keep tensors on memory that is about to be freed.
            return failed.node_id, failed.cause and failed.cause.with_traceback(None)
    return None


def evaluate(
    nodes: list[ir.Node], memories: Mapping[int, Bytes], scalars: Mapping[int, float], _: object
) -> Tensor:
    with plain_torch():
        return interpreter.evaluate(nodes, buffers_of(nodes, memories), scalars, len(nodes) - 1).clone()


def run_delegate(delegate: Delegate, operands: list[Memory], results: list[Memory]) -> None:
    with plain_torch():
        for memory, value in zip(
            results, delegate([tensor_on(*operand) for operand in operands]), strict=True
        ):
            tensor_on(*memory).copy_(value)


def private_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
