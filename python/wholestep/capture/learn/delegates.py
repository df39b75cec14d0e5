"""An operator that PyTorch runs within a graph. Where it can, capture/execute/delegates.c makes the call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep import ir
from wholestep.capture.learn import gpu, padding, pairs
from wholestep.capture.learn.arguments import is_dense, map_leaves, tensors_in
from wholestep.capture.learn.effects import Layout, written_tensors
from wholestep.capture.learn.fallible import can_fail
from wholestep.capture.learn.resizing import Resizable
from wholestep.torch_internals import Operator, bare_operator, operator_name, schema


class Operand(NamedTuple):
    """Stands among the arguments for the DELEGATE's operand of this number."""

    number: int


class DirectCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out_names: tuple[str, ...]  # one for each result, if the function is the operator's `out` form
    layouts: tuple[tuple[ir.Shape, ir.Shape, bool], ...]  # operands, then results: as pairs, and if complex
    default_dtype: torch.dtype


def _with_operands(tree: Any, operands: Sequence[Tensor]) -> Any:
    if isinstance(tree, Operand):
        return operands[tree.number]
    if isinstance(tree, dict):
        return {name: _with_operands(item, operands) for name, item in tree.items()}
    return (
        type(tree)(_with_operands(item, operands) for item in tree) if type(tree) in (list, tuple) else tree
    )


@functools.cache
def _out_form(operator: Operator) -> tuple[Operator, tuple[str, ...]] | None:
    """The overload with the same arguments and an `out` tensor for each result, and the names of those."""
    own = [(x.name, str(x.type)) for x in schema(operator).arguments]
    for overload in (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads()):
        outs = [x for x in schema(overload).arguments if x.is_out]
        others = [(x.name, str(x.type)) for x in schema(overload).arguments if not x.is_out]
        if outs and others == own and all(str(x.type) == "Tensor" for x in outs):
            return overload, tuple(x.name for x in outs)
    return None


def _stored_layout(result: Tensor) -> Layout:
    layout = Layout.of(result)
    return (
        layout if is_dense(result) and result.numel() else layout._replace(strides=ir.row_major(layout.shape))
    )


def _memory_order(layout: Layout) -> tuple[int, ...]:
    """The axes of its pairs, outermost first. Those of size 1 keep their places, since sizes may vary."""
    shape, strides = pairs.shape_of(layout), pairs.strides_of(layout.strides, layout.dtype)
    moved = iter(sorted((x for x in range(len(shape)) if shape[x] != 1), key=lambda x: -strides[x]))
    return tuple(x if shape[x] == 1 else next(moved) for x in range(len(shape)))


class Delegate(Resizable):
    """Runs an operator on a DELEGATE's operands. Its results are its new tensors, then those it writes to.

    A RESULT has its axes in the order of eager's memory, so that the operator can write straight into it.
    """

    def __init__(self, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        self.operator = operator
        self.__name__ = str(operator)
        self.can_fail = can_fail(operator, tensors_in((args, kwargs)))
        self.operands = list({id(tensor): tensor for tensor in tensors_in((args, kwargs))}.values())
        numbers = {id(tensor): number for number, tensor in enumerate(self.operands)}
        self.written = sorted({numbers[id(tensor)] for tensor in written_tensors(operator, args, kwargs)})
        self.results = [tensor for tensor in tensors_in(result) if id(tensor) not in numbers]
        gives_only_new = len(self.results) == len(tensors_in(result)) and not self.written
        self.results += [self.operands[number] for number in self.written]
        self._tree = map_leaves(
            lambda leaf: Operand(numbers[id(leaf)]) if isinstance(leaf, Tensor) else leaf, (args, kwargs)
        )
        self._layouts = [Layout.of(tensor).compacted() for tensor in self.operands]
        self._default_dtype = torch.get_default_dtype()
        self._expected = [(tensor.shape, tensor.dtype) for tensor in self.results]
        self._orders = [_memory_order(_stored_layout(tensor)) for tensor in self.results]
        is_flat = isinstance(result, Tensor | None) or all(isinstance(x, Tensor | None) for x in result)
        is_on_cpu = all(tensor.is_cpu for tensor in self.operands + self.results)
        is_direct = gives_only_new and is_flat and is_on_cpu and not padding.is_padded(operator, args)
        self.direct_call = self._prepare(args, kwargs) if is_direct else None
        self.can_be_captured = gpu.can_be_captured(operator, self.operands + self.results)

    @property
    def host_operands(self) -> list[int]:
        return [number for number, layout in enumerate(self._layouts) if layout.device.type == "cpu"]

    @property
    def draws(self) -> bool:
        """Whether it may be attention that takes a place in a GPU's random numbers."""
        return operator_name(self.operator)[0] == "wholestep" and isinstance(self._tree[0][0], Operand)

    def description(self) -> str:
        """Equal for two that do the same."""
        return repr((self.operator, self._tree, self._layouts, self._orders, self._default_dtype))

    def _prepare(self, args: Any, kwargs: Any) -> DirectCall:
        layouts = self._layouts + [_stored_layout(tensor) for tensor in self.results]
        form = _out_form(self.operator)
        operator, names = form if form and self._writes_in_place(*form, args, kwargs) else (self.operator, ())
        described = (
            (pairs.shape_of(x), pairs.strides_of(x.strides, x.dtype), x.dtype.is_complex) for x in layouts
        )
        args, kwargs = self._tree
        return DirectCall(bare_operator(operator), args, kwargs, names, tuple(described), self._default_dtype)

    def _writes_in_place(self, operator: Operator, names: tuple[str, ...], args: Any, kwargs: Any) -> bool:
        """Whether this `out` form gives the scratch call's results, leaving its tensors as they lie."""
        outs = [_stored_layout(tensor).empty() for tensor in self.results]
        before = [(Layout.of(tensor), tensor.data_ptr()) for tensor in outs]
        try:
            operator(*args, **kwargs, **dict(zip(names, outs, strict=True)))
        except (RuntimeError, ValueError, TypeError):
            return False
        return before == [(Layout.of(tensor), tensor.data_ptr()) for tensor in outs] and all(
            torch.allclose(out, result, 0, 0, equal_nan=True)
            for out, result in zip(outs, self.results, strict=True)
        )

    def append_to(self, graph: ir.Graph, operands: Sequence[ir.Value]) -> list[ir.Value]:
        """Appends the DELEGATE, and returns the values of the results."""
        node = graph.append("delegate", torch.bool, (), operands, (0, len(self.results)))
        stored = [
            graph.append(
                "result", x.dtype.to_real(), [pairs.shape_of(x)[axis] for axis in order], (node,), (number,)
            )
            for number, (x, order) in enumerate(zip(self.results, self._orders, strict=True))
        ]
        return [
            value.permute([order.index(axis) for axis in range(value.rank)])
            for value, order in zip(stored, self._orders, strict=True)
        ]

    def forget_scratch(self) -> None:
        del self.operands, self.results

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        given = list(self._laid_out(operands))
        ids = set(map(id, given))
        args, kwargs = _with_operands(self._tree, given)
        returned = padding.padded(self.operator, args, self._run(args, kwargs))
        results = [tensor for tensor in tensors_in(returned) if id(tensor) not in ids]
        results += [given[number] for number in self.written]
        if [(tensor.shape, tensor.dtype) for tensor in results] != self._expected:
            raise RuntimeError(
                f"wholestep cannot run {self.operator}: the shapes of its results depend on values"
            )
        return [pairs.of(tensor).permute(order) for tensor, order in zip(results, self._orders, strict=True)]

    def _run(self, args: Any, kwargs: Any) -> Any:
        """The step may have changed the default dtype since it made the call."""
        if (current := torch.get_default_dtype()) == self._default_dtype:
            return self.operator(*args, **kwargs)
        try:
            torch.set_default_dtype(self._default_dtype)
            return self.operator(*args, **kwargs)
        finally:
            torch.set_default_dtype(current)

    def _laid_out(self, operands: Sequence[Tensor]) -> Iterator[Tensor]:
        """As eager had them, since some operators insist. What the operator writes to is always a copy."""
        for number, (operand, layout) in enumerate(zip(operands, self._layouts, strict=True)):
            operand = pairs.joined(operand.to(layout.device), layout.dtype)  # a GPU's graph holds every value
            if operand.stride() != layout.strides or number in self.written:
                yield layout.holding(operand)
            else:
                yield operand.detach()
