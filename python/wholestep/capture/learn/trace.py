"""Turns the ATen operators of one call on scratch tensors into a graph, as they run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep import ir, lowering
from wholestep.backends import cuda
from wholestep.capture.learn import crosscheck, gpu, padding, pairs
from wholestep.capture.learn.arguments import (
    Scratch,
    is_representable,
    map_leaves,
    may_overlap_itself,
    tensors_in,
)
from wholestep.capture.learn.delegates import Delegate
from wholestep.capture.learn.draws import in_steps
from wholestep.capture.learn.effects import (
    Draw,
    Layout,
    is_draw,
    is_random,
    named_arguments,
    written_tensors,
)
from wholestep.lowering.complex_values import conjugated_pairs
from wholestep.lowering.table import widened
from wholestep.torch_internals import DispatchMode, Operator, operator_name, schema, storage_id

_log = logging.getLogger("wholestep")

_AS_OTHER_KIND = frozenset({"view_as_real", "view_as_complex"})
_RESHAPES = _AS_OTHER_KIND | {
    "view",
    "_unsafe_view",
    "_reshape_alias",
    "detach",
    "alias",
    "lift_fresh",
    "_conj",
}
_ELEMENTWISE = frozenset({"copy_", "add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_"})
_RESTRIDES = frozenset({"t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"})


class Untraceable(Exception):
    """The call has no template."""


class NeedsValues(Untraceable):
    """An operator gives Python a value, or needs one for a shape or a draw."""


class Resizes(Untraceable):
    """An operator gave an empty `out=` argument its shape."""

    def __init__(self, argument: int, layout: Layout) -> None:
        self.argument, self.layout = argument, layout


@dataclass(eq=False)
class Buffer:
    """A storage, whose value has the shape of the first tensor that was seen on it."""

    value: ir.Value | None  # None if the lowering left it out
    argument: int | None = None
    tracked: bool = False  # autograd follows it back to an argument
    written: bool = False


class View(NamedTuple):
    shape: ir.Shape
    offset: int
    strides: ir.Shape
    conjugates: bool = False

    def of(self, base: ir.Value) -> ir.Value:
        value = base.graph.view(base, self.shape, self.offset, self.strides)
        return conjugated_pairs(value) if self.conjugates else value

    def set_in(self, base: ir.Value, value: ir.Value) -> ir.Value:
        return base.graph.place(
            base, conjugated_pairs(value) if self.conjugates else value, self.offset, self.strides
        )


class Window(NamedTuple):
    tensor: Tensor  # kept alive, so that its id stays its own
    buffer: Buffer
    views: tuple[View, ...] = ()


def _needs_values(operator: Operator, args: Any, kwargs: Any, result: Any) -> bool:
    items = result if isinstance(result, tuple | list) else [result]
    if not all(item is None or isinstance(item, Tensor) for item in items):
        return True
    if operator_name(operator)[1] in ("index", "_unsafe_index"):
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if padding.is_padded(operator, args):
        return False
    if is_random(operator):
        return not is_draw(operator, args, kwargs)
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags))


class Trace(DispatchMode):
    def __init__(self, scratch: Scratch, *, delegates: bool) -> None:
        super().__init__()
        self.graph = ir.Graph()
        self.inputs: list[ir.Value] = []
        self.own_sources: list[Tensor | Draw] = []
        self.delegate: Delegate | None = None
        self.buffers: dict[int, Buffer] = {}  # by storage
        self.found_numbers: set[int] = set()
        self.failure: Exception | None = None
        self.operators = 0  # those that touch elements
        self.is_elementwise = False  # the latest of them reads each element only to write that element
        self.has_constants = self.writes_behind_autograd = False
        self._windows: dict[int, Window] = {}
        # Beneath autograd, PyTorch swaps a lazy conjugate for a copy, which then stands for it.
        self._resolved: set[int] = set()
        self._numbers, self._delegates = scratch.numbers, delegates
        for number, tensor in enumerate(scratch.tensors):
            value = self._input(tensor)
            if id(tensor) not in self._windows:
                self._define(tensor, Buffer(value, number, tensor.requires_grad))

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})

    def run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Runs the operator whatever becomes of the graph, since a call that only makes views needs none."""
        tensors = tensors_in((args, kwargs))
        before = [tensor.shape for tensor in tensors]
        if gpu.must_not_be_tried(operator, args, kwargs):
            raise NeedsValues(str(operator))
        generators = (torch.default_generator, *cuda.generators()) if is_random(operator) else ()
        states = [generator.get_state() for generator in generators]
        try:
            result = padding.padded(operator, args, operator(*args, **kwargs))
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        name, results = operator_name(operator)[1], tensors_in(result)
        if name.startswith("_foreach_"):  # eager's bump is lost under a dispatch mode
            torch.autograd.graph.increment_version(written_tensors(operator, args, kwargs))
        plain = all(map(is_representable, tensors + results))
        aliases = bool(plain and results and tensors) and all(
            storage_id(x) == storage_id(tensors[0]) for x in results
        )
        is_view = aliases and (name in _RESTRIDES or not schema(operator).is_mutable)
        is_empty = plain and name.removeprefix("new_").startswith("empty")
        self.operators += not is_view and not is_empty
        try:
            if self.failure:
                pass
            elif not plain:
                raise Untraceable(f"{operator} makes a sparse or other unusual tensor")
            elif is_view:
                self._view(operator, args, kwargs, before[0], results)
            elif is_empty:
                self._define(
                    result, Buffer(self.graph.full(pairs.shape_of(result), 0, result.dtype.to_real()))
                )
            else:
                self._require_same_shapes(tensors, before)
                self._compute(operator, args, kwargs, result)
        except (Untraceable, ir.Unsupported, ir.NeedsValue) as failure:
            self.failure = failure.with_traceback(None)
        return result

    # Tensors and their values

    def _input(self, tensor: Tensor) -> ir.Value:
        self.inputs.append(self.graph.input(len(self.inputs), tensor.dtype.to_real(), pairs.shape_of(tensor)))
        return self.inputs[-1]

    def _define(self, tensor: Tensor, buffer: Buffer) -> None:
        self.buffers[storage_id(tensor)] = buffer
        self._windows[id(tensor)] = Window(tensor, buffer)

    def window(self, tensor: Tensor) -> Window:
        if id(tensor) in self._windows:
            return self._windows[id(tensor)]
        buffer = self.buffers.get(storage_id(tensor))
        if buffer is None:
            self._define(tensor, Buffer(self._constant(tensor)))
            return self._windows[id(tensor)]
        for known in self._windows.values():  # autograd makes shallow copies
            same = (
                Layout.of(known.tensor) == Layout.of(tensor) and known.tensor.data_ptr() == tensor.data_ptr()
            )
            if known.buffer is buffer and same and known.tensor.is_conj() == tensor.is_conj():
                return known
        raise Untraceable("a view was made without an operator")

    def _constant(self, tensor: Tensor) -> ir.Value:
        """A tensor that the call made from Python data, such as a list of indices."""
        self.has_constants = True
        if tensor.numel() == 1 and not tensor.is_complex():
            return self.graph.scalar(tensor.item(), tensor.dtype).reshape(tensor.shape)
        self.own_sources.append(tensor.detach().clone())
        return self._input(tensor)

    def read(self, tensor: Tensor) -> ir.Value:
        window = self.window(tensor)
        value = window.buffer.value
        if value is None:
            raise ir.Unsupported("a result that has no native form is used")
        for view in window.views:
            value = view.of(value)
        return value

    def computed(self, tensors: Sequence[Tensor], values: Sequence[ir.Value]) -> None:
        """Gives their values to the results of a call that was made outside the trace."""
        self.operators += 1
        for tensor, value in zip(tensors, values, strict=True):
            if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
                raise Untraceable("eager's result has another shape or dtype")
            self._define(tensor, Buffer(value, tracked=tensor.requires_grad))

    def _is_tracked(self, tensor: Tensor) -> bool:
        return (tensor.requires_grad or id(tensor) in self._resolved) and torch.is_grad_enabled()

    def _operand(self, tensor: Tensor) -> ir.Value:
        value = self.read(tensor)
        if self.window(tensor).buffer.tracked and not self._is_tracked(tensor):
            value = value.detach()
        return lowering.operand(value, tensor.dtype)

    def _write(self, tensor: Tensor, value: ir.Value, tracked: bool) -> None:
        _, buffer, views = self.window(tensor)
        if buffer.value is None or may_overlap_itself(tensor):
            raise Untraceable("a write whose result depends on the order of the elements")
        self.writes_behind_autograd |= buffer.tracked and not self._is_tracked(tensor)
        bases = [buffer.value]
        for view in views[:-1]:
            bases.append(view.of(bases[-1]))
        for base, view in reversed(list(zip(bases, views, strict=False))):
            if any(stride == 0 and size > 1 for size, stride in zip(view.shape, view.strides, strict=True)):
                raise Untraceable("a write through a broadcast view")
            value = view.set_in(base, value)
        buffer.value, buffer.written = value, True
        buffer.tracked |= tracked

    # Operators

    def _view(
        self, operator: Operator, args: Any, kwargs: Any, shape: torch.Size, results: list[Tensor]
    ) -> None:
        """A view's place within its operand is that of the same view of a row-major tensor."""
        name, source = operator_name(operator)[1], args[0]
        _, buffer, views = self.window(source)
        if name in _RESTRIDES and buffer.argument is not None:
            self.operators += 1
            raise Untraceable(f"{operator} changes an argument's layout")
        if name not in _AS_OTHER_KIND and any(result.dtype != source.dtype for result in results):
            raise Untraceable("a view under another dtype")
        if name.startswith("as_strided"):
            if source.shape != shape or results[0].shape != shape or not source.is_contiguous():
                raise Untraceable("as_strided addresses the storage itself")
            if views or buffer.argument is not None or not results[0].is_contiguous():
                raise Untraceable("as_strided addresses the storage itself")
        if name in _RESHAPES or name.startswith("as_strided"):
            places = [
                View(pairs.shape_of(x), 0, ir.row_major(pairs.shape_of(x)), name == "_conj") for x in results
            ]
        else:
            models = tensors_in(
                operator(torch.empty(shape, dtype=source.dtype, device="meta"), *args[1:], **kwargs)
            )
            places = [
                View(tuple(x.shape), int(x.storage_offset()), x.stride()) for x in map(pairs.of, models)
            ]
        for result, place in zip(results, places, strict=True):
            self._windows[id(result)] = Window(result, buffer, (*views, place))

    def _require_same_shapes(self, tensors: list[Tensor], before: list[torch.Size]) -> None:
        for tensor, shape in zip(tensors, before, strict=True):
            if tensor.shape == shape:
                continue
            argument = self.window(tensor).buffer.argument
            if shape.numel() or argument is None or not self._delegates:
                raise Untraceable("an operator resized a tensor")
            raise Resizes(argument, Layout.of(tensor))

    def _compute(self, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        if steps := in_steps(operator, args, kwargs):
            return self._draw_in_steps(steps, args, kwargs, result)
        if _needs_values(operator, args, kwargs, result) or gpu.changes_device(
            operator, args, kwargs, tensors_in(result)
        ):
            raise NeedsValues(str(operator))
        tensors = tensors_in((args, kwargs))
        results = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
        if torch.Tag.inplace_view in operator.tags or any(
            x is not None and storage_id(x) in self.buffers and not any(x is y for y in tensors)
            for x in results
        ):
            raise Untraceable(f"{operator} rebinds or aliases a tensor")
        name = operator_name(operator)[1]
        self.is_elementwise = (
            torch.Tag.pointwise in operator.tags or name.removeprefix("_foreach_") in _ELEMENTWISE
        )
        tracked = any(map(self._is_tracked, tensors))
        if tracked and name == "clone" and args[0].is_conj():
            self._resolved.add(id(result))
        if is_random(operator):
            if tracked and schema(operator).is_mutable:
                raise Untraceable("a draw over a tensor that autograd follows")
            self.own_sources.append(Draw(operator, args, kwargs))
            if name == "native_dropout":
                self._drop_out(args[0], args[1], *result)
            else:
                self._store(operator, args, kwargs, [result], [self._input(result)])
        elif tracked and _has_sparse_gradient(operator, args, kwargs):
            raise Untraceable("a sparse gradient")
        elif self._delegates:
            self._lower_or_delegate(operator, args, kwargs, result, results)
        else:
            self._lower(operator, args, kwargs, results, tracked)

    def _drop_out(self, source: Tensor, probability: float, result: Tensor, mask: Tensor) -> None:
        """The one operator that dropout is on a GPU. Only its mask is drawn."""
        kept, values = self._input(mask), widened(self._operand(source))
        values *= kept.cast(values.dtype) * values.scalar(0.0 if probability == 1 else 1 / (1 - probability))
        self._define(mask, Buffer(kept))
        self._define(result, Buffer(values.cast(result.dtype), tracked=self._is_tracked(source)))

    def _draw_in_steps(self, steps: Callable[..., Tensor], args: Any, kwargs: Any, result: Tensor) -> None:
        def require(holds: Tensor, message: str) -> None:
            self.graph.check(self.read(holds), 1, 2, ir.Failure(RuntimeError, message))

        with self, torch.no_grad():
            drawn = steps(require, torch.empty_like(result), *args, **kwargs)
        if not self.failure:
            self._define(result, Buffer(self.read(drawn)))

    def _store(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        tensors: Sequence[Tensor],
        values: Sequence[ir.Value],
    ) -> None:
        written = set(map(id, written_tensors(operator, args, kwargs)))
        for tensor, value in zip(tensors, values, strict=True):
            if id(tensor) in written:
                self._write(tensor, value, tracked=False)
            else:
                self._define(tensor, Buffer(value))

    def _lower(
        self, operator: Operator, args: Any, kwargs: Any, results: list[Tensor | None], tracked: bool
    ) -> None:
        if gpu.adds_in_sorted_order(operator, args, kwargs, tracked):
            raise ir.Unsupported("on a GPU its sums would not repeat")
        tensors = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
        operands = {key: self._operand(tensor) for key, tensor in tensors.items()}

        def symbol(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return operands[id(leaf)]
            if type(leaf) in (int, float) and leaf in self._numbers:
                self.found_numbers.add(self._numbers[leaf])
                return ir.Number(self._numbers[leaf], type(leaf))
            return leaf

        try:
            symbols, keywords = map_leaves(symbol, (args, kwargs))
            on_gpu = gpu.is_involved(list(tensors.values()))
            lowered = gpu.lower(self.graph, operator, symbols, keywords, results, on_gpu)
            if not crosscheck.agrees(operator, args, kwargs, results):
                raise ir.Unsupported(f"the native form of {operator} gives other results")
        except (ir.Unsupported, ir.NeedsValue):
            raise
        except Exception as error:
            _log.warning("the native form of %s failed, so PyTorch will run it", operator, exc_info=True)
            raise ir.Unsupported(str(operator)) from error
        made = [
            (x, y)
            for x, y in zip(results, lowered.results, strict=True)
            if x is not None and id(x) not in tensors
        ]
        if self._delegates and any(value is None for _, value in made):
            raise ir.Unsupported("PyTorch's backward may read a result that has no native form")
        for tensor, value in made:
            self._define(tensor, Buffer(value, tracked=tracked))
        owners = {id(value): tensors[key] for key, value in operands.items()}
        for operand, value in lowered.writes:
            self._write(owners[id(operand)], value, tracked)

    def _lower_or_delegate(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, results: list[Any]
    ) -> None:
        graph = self.graph
        marks = len(graph.nodes), len(graph.checks), len(graph.scalars)
        try:
            return self._lower(operator, args, kwargs, results, tracked=False)
        except ir.Unsupported:
            if self._numbers:
                raise
        del graph.nodes[marks[0] :], graph.checks[marks[1] :], graph.scalars[marks[2] :]
        self.delegate = delegate = Delegate(operator, args, kwargs, result)
        values = delegate.append_to(graph, list(map(self.read, delegate.operands)))
        self._store(operator, args, kwargs, delegate.results, values)
        delegate.forget_scratch()
        return None


def _has_sparse_gradient(operator: Operator, args: Any, kwargs: Any) -> bool:
    given = named_arguments(operator, args, kwargs)
    return bool(given.get("sparse") or given.get("sparse_grad"))
