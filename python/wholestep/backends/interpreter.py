"""Runs a graph with ATen calls: the first time that it is seen, and where there is no C compiler.

Values are tensors of any strides, which may share memory with each other and with the inputs. The caller
turns grad mode, autocast and every mode off.
"""

from __future__ import annotations

import functools
import math
import struct
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from wholestep.backends import interpreter_attention, interpreter_recurrent, interpreter_sliding
from wholestep.backends.spilling import Spiller
from wholestep.ir import (
    FRESH,
    MARKERS,
    POINTWISE,
    TORCH_DTYPES,
    Attrs,
    Node,
    Shape,
    resized,
    row_major,
    unrepeated,
)
from wholestep.torch_internals import storage_address

Buffers = Sequence[Tensor] | Mapping[int, Tensor]
Scalars = Sequence[float] | Mapping[int, float]
Delegate = Callable[[int, list[Tensor]], Sequence[Tensor]]
Kernel = Callable[..., Tensor]  # (dtype, shape, attrs, *operands)

_EFFECTS = frozenset({"check", "delegate", "output"})
_LARGEST_SHARED = 1 << 16  # elements


class NodeFailed(Exception):
    """A CHECK did not hold (`cause` is None), or a DELEGATE raised `cause`, or a GPU had no room for it."""

    def __init__(self, node_id: int, cause: Exception | None) -> None:
        super().__init__(node_id, cause)
        self.node_id = node_id
        self.cause = cause


def run(
    nodes: Sequence[Node],
    buffers: Buffers,
    scalars: Scalars,
    delegate: Delegate,
    repeatable: Container[int] = (),
) -> None:
    """Stores every OUTPUT in its buffer, or raises `NodeFailed` for the first failure.

    By then only fresh outputs may have been stored. Large ones are stored at once, to save memory. The
    delegates whose slots are `repeatable` are called again if a GPU was out of memory.
    """
    effects = [id for id, node in enumerate(nodes) if node[0] in _EFFECTS]
    homes = {
        operands[0]: buffers[attrs[0]]
        for op, _, shape, operands, attrs in map(nodes.__getitem__, effects)
        if op == "output" and attrs[1] == FRESH and math.prod(shape) > _LARGEST_SHARED
    }
    values = values_of(nodes, effects, buffers, scalars, delegate, homes, repeatable)
    outputs = [
        id for id in effects if nodes[id][0] == "output" and values[id] is not buffers[nodes[id][4][0]]
    ]
    if not outputs:
        return
    sources, gpu = [values[id] for id in outputs], _gpu_among(buffers)
    del values
    if any(nodes[id][4][1] != FRESH for id in outputs):
        inputs = {storage_address(buffers[node[4][0]]) for node in nodes if node[0] == "input"}
        sources = [x.to("cpu", copy=True) if storage_address(x) in inputs else x for x in sources]
    targets = [buffers[nodes[id][4][0]].data for id in outputs]  # `.data` has a version counter of its own
    for number, target in enumerate(targets):
        if 0 in target.stride():
            once = unrepeated(target.stride())
            targets[number], sources[number] = target[once], sources[number][once]
    with torch.inference_mode():  # which may write to every kind of tensor
        if gpu:  # where one call would store overlapping outputs in any order
            for target in targets:
                source = sources.pop(0)
                if source.is_cpu:  # or else the GPU would need room to rearrange it
                    source = torch.empty_like(target, device="cpu").copy_(source)
                target.copy_(source)
            return
        # One call, so that Ctrl-C finds all or nothing stored.
        torch.ops.aten._foreach_copy_(targets, sources)


def evaluate(nodes: Sequence[Node], buffers: Buffers, scalars: Scalars, id: int) -> Tensor:
    """The value of one node that depends on no DELEGATE. It may share memory with an input."""
    return values_of(nodes, [id], buffers, scalars, _no_delegate)[id]


def _no_delegate(slot: int, operands: list[Tensor]) -> Sequence[Tensor]:
    raise ValueError("only a whole run can call a delegate")


def _tensors_of(buffers: Buffers) -> Iterable[Tensor]:
    return buffers.values() if isinstance(buffers, Mapping) else buffers


def _gpu_among(buffers: Buffers) -> torch.device | None:
    """If there is one, values are computed there, as far as its memory allows."""
    return next((tensor.device for tensor in _tensors_of(buffers) if tensor.is_cuda), None)


def _reads(node: Node) -> tuple[int, ...]:
    return node[3][:1] if node[0] in MARKERS else node[3]


def needed_by(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """The roots and all the nodes that they need, in order."""
    needed = set(roots)
    waiting = list(needed)
    while waiting:
        for operand in _reads(nodes[waiting.pop()]):
            if operand not in needed:
                needed.add(operand)
                waiting.append(operand)
    return sorted(needed)


def _without_repeats(nodes: Sequence[Node], roots: Sequence[int]) -> tuple[dict[int, Node], dict[int, int]]:
    """The nodes to run, and the one that stands for each that is needed.

    Markers are skipped, and small equal nodes run once: each parameter's update repeats the same numbers, and
    backward repeats parts of forward. Sharing a large one would keep it alive for long.
    """
    kept: dict[int, Node] = {}
    renamed: dict[int, int] = {}
    seen: dict[Node, int] = {}
    for id in needed_by(nodes, roots):
        op, dtype, shape, operands, attrs = nodes[id]
        if op in MARKERS:
            renamed[id] = renamed[operands[0]]
            continue
        reads = tuple([renamed[operand] for operand in operands])
        node = nodes[id] if reads == operands else (op, dtype, shape, reads, attrs)
        is_shared = op not in _EFFECTS and math.prod(shape) <= _LARGEST_SHARED
        renamed[id] = seen.setdefault(node, id) if is_shared else id
        if renamed[id] == id:
            kept[id] = node
    return kept, renamed


def values_of(
    nodes: Sequence[Node],
    roots: Iterable[int],
    buffers: Buffers,
    scalars: Scalars,
    delegate: Delegate,
    homes: Mapping[int, Tensor] | None = None,
    repeatable: Container[int] = (),
) -> dict[int, Tensor]:
    """The value of a node that has a home is moved there as soon as it is known."""
    roots = list(roots)
    kept, renamed = _without_repeats(nodes, roots)
    uses = Counter([operand for node in kept.values() for operand in node[3]] + [renamed[id] for id in roots])
    homes = {renamed[id]: x for id, x in (homes or {}).items()}
    values = _run_nodes(kept, dict(uses), buffers, scalars, delegate, homes, repeatable)
    return {id: values[renamed[id]] for id in roots if renamed[id] in values}


def _run_nodes(
    nodes: dict[int, Node],
    uses: dict[int, int],
    buffers: Buffers,
    scalars: Scalars,
    delegate: Delegate,
    homes: Mapping[int, Tensor],
    repeatable: Container[int],
) -> dict[int, Tensor]:
    # A chain of writes to one tensor need not copy it for each, while no other value shares its memory.
    places = {id for id, node in nodes.items() if node[0] == "place"}
    private = places & {nodes[id][3][0] for id in places}
    values: dict[int, Tensor] = {}

    def compute(id: int) -> None:
        op, dtype, shape, reads, attrs = nodes[id]
        operands = [values[operand] for operand in reads]
        if function := _POINTWISE.get(op):
            value = function(*operands)
            values[id] = value if value.shape == shape else value.expand(shape)
        elif op == "view":
            if (window := _rearranged(operands[0], shape, attrs)) is None:
                values[reads[0]] = operands[0].contiguous()  # once, for all of its views
                window = _view(values[reads[0]], shape, attrs)
            values[id] = window
        elif kernel := KERNELS.get(op):
            values[id] = kernel(TORCH_DTYPES[dtype], shape, attrs, *operands)
        elif op == "input":
            values[id] = buffers[attrs[0]]
        elif op == "scalar":
            values[id] = torch.scalar_tensor(scalars[attrs[0]], dtype=torch.float64)
        elif op == "place":
            values[id] = _place(attrs, *operands, in_place=reads[0] in private and uses[reads[0]] == 1)
        elif op == "check":
            _check(id, operands[0], *attrs)
        elif op == "delegate":
            private.difference_update(reads)  # it may keep them
            values.update(_delegated(id, delegate, attrs[0], operands, uses, attrs[0] in repeatable))
        elif op == "output":
            values[id] = operands[0]
        else:
            raise NotImplementedError(f"the interpreter has no {op}")
        if id in homes:
            homes[id].data.copy_(values[id])
            values[id] = homes[id]
        for operand in reads if private and id in values and op != "place" else ():
            if operand in private:
                _keep_apart(values, id, operand, private)

    gpu = _gpu_among(buffers)
    spiller = gpu and Spiller(gpu, nodes, values, _tensors_of(buffers))
    for id, node in nodes.items():
        if node[0] == "result":
            continue
        if spiller:
            try:
                spiller.run(compute, id)
            except torch.OutOfMemoryError as error:
                raise NodeFailed(id, error) from None
        else:
            compute(id)
        for operand in node[3]:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return values


def _keep_apart(values: dict[int, Tensor], id: int, base: int, private: set[int]) -> None:
    """Copies a value that shows a part of `base`, or else gives up writing over that."""
    if storage_address(values[id]) != storage_address(values[base]):
        return
    if values[id].numel() < values[base].numel():
        values[id] = values[id].clone()
    else:
        private.discard(base)


def _check(id: int, value: Tensor, low: int, high: int, ignored: int) -> None:
    value = value.long()
    if (((value < low) | (value >= high)) & (value != ignored)).any():
        raise NodeFailed(id, None)


def _delegated(
    id: int, delegate: Delegate, slot: int, operands: list[Tensor], uses: Container[int], may_repeat: bool
) -> dict[int, Tensor]:
    try:
        results = delegate(slot, operands)
    except Exception as error:
        if may_repeat and isinstance(error, torch.OutOfMemoryError):
            raise
        raise NodeFailed(id, error) from error
    return {result_id: result for result_id, result in enumerate(results, id + 1) if result_id in uses}


def _window(dense: Tensor, shape: Sequence[int], attrs: Attrs) -> tuple[Tensor, list[int]]:
    """The elements that a view selects, and the axes to reverse, since ATen has no negative strides."""
    offset, *strides = attrs
    backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
    for axis in backwards:
        offset += (shape[axis] - 1) * strides[axis]
        strides[axis] = -strides[axis]
    return dense.as_strided(shape, strides, dense.storage_offset() + offset), backwards


def _rearranged(source: Tensor, shape: Shape, attrs: Attrs) -> Tensor | None:
    """A view that only permutes and broadcasts whole axes needs no row-major copy of its source."""
    if attrs[0] or source.is_contiguous() or not source.numel():
        return None
    axes = dict(zip(zip(source.shape, row_major(source.shape), strict=True), source.stride(), strict=True))
    try:
        strides = [axes[axis] if axis[1] else 0 for axis in zip(shape, attrs[1:], strict=True)]
    except KeyError:
        return None
    steps = [step for step in attrs[1:] if step]
    return source.as_strided(shape, strides) if len(set(steps)) == len(steps) else None


def _view(dense: Tensor, shape: Shape, attrs: Attrs) -> Tensor:
    window, backwards = _window(dense, shape, attrs)
    return window.flip(backwards) if backwards else window


def _place(attrs: Attrs, base: Tensor, part: Tensor, *, in_place: bool) -> Tensor:
    result = base if in_place else base.clone(memory_format=torch.contiguous_format)
    window, backwards = _window(result, part.shape, attrs)
    window.copy_(part.flip(backwards) if backwards else part)
    return result


def _const(dtype: torch.dtype, bits: int) -> Tensor:
    if not dtype.is_floating_point:
        return torch.scalar_tensor(bits, dtype=torch.int64).to(dtype)
    (number,) = struct.unpack("d", struct.pack("q", bits))
    return torch.scalar_tensor(number, dtype=torch.float64).to(dtype)


def _reduction(function: Callable[..., Tensor]) -> Kernel:
    def kernel(dtype: torch.dtype, shape: Shape, attrs: Attrs, operand: Tensor) -> Tensor:
        axes = [axis for axis in range(len(shape)) if attrs[0] >> axis & 1]
        return function(operand, axes, keepdim=True).to(dtype) if axes else operand

    return kernel


def _full_index(index: Tensor, indexed: Tensor, axis: int) -> Tensor:
    shape = resized(tuple(indexed.shape), axis, index.shape[axis])
    return index.clamp(0, indexed.shape[axis] - 1).expand(shape)


def _gather(dtype: torch.dtype, shape: Shape, attrs: Attrs, source: Tensor, index: Tensor) -> Tensor:
    return source.gather(attrs[0], _full_index(index, source, attrs[0]))


def _order(dtype: torch.dtype, shape: Shape, attrs: Attrs, keys: Tensor) -> Tensor:
    if attrs[0] in (0, 3):  # a lone row of integers would get a radix sort
        return keys[None].argsort(dim=-1, stable=not attrs[0])[0, ..., : shape[-1]]
    return keys.topk(shape[-1], largest=False, sorted=attrs[0] == 1).indices


def _scattering(function: Callable[..., Tensor]) -> Kernel:
    def kernel(
        dtype: torch.dtype, shape: Shape, attrs: Attrs, base: Tensor, index: Tensor, source: Tensor
    ) -> Tensor:
        return function(base, attrs[0], _full_index(index, base, attrs[0]), source)

    return kernel


_POINTWISE: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in POINTWISE}

KERNELS: dict[str, Kernel] = {
    **interpreter_attention.KERNELS,
    **interpreter_recurrent.KERNELS,
    **interpreter_sliding.KERNELS,
    "const": lambda dtype, shape, attrs: _const(dtype, attrs[0]),
    "iota": lambda dtype, shape, attrs: torch.arange(shape[0]),
    "cast": lambda dtype, shape, attrs, operand: operand.to(dtype),
    "bitcast": lambda dtype, shape, attrs, operand: operand.view(dtype),
    "concat": lambda dtype, shape, attrs, *parts: torch.cat(parts, attrs[0]),
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "argmax": lambda dtype, shape, attrs, operand: operand.argmax(attrs[0], keepdim=True),
    "cumsum": lambda dtype, shape, attrs, operand: operand.cumsum(attrs[0], dtype=dtype),
    "cumprod": lambda dtype, shape, attrs, operand: operand.cumprod(attrs[0], dtype=dtype),
    "order": _order,
    "matmul": lambda dtype, shape, attrs, left, right: left.to(dtype) @ right.to(dtype),
    "gather": _gather,
    "scatter": _scattering(torch.scatter),
    "scatter_add": _scattering(torch.scatter_add),
    "scatter_max": _scattering(functools.partial(torch.scatter_reduce, reduce="amax")),
}
