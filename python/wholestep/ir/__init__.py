"""Builds graphs in the IR that src/ir/ops.h defines.

A builder method does what its operator does and no more: type promotion belongs to the lowerings. A Python
number that meets a `Value` in an operator becomes a constant of that value's dtype. Numbers that came from
the user go through `Graph.scalar` instead, which keeps them out of the graph's identity.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple, NoReturn

import torch

from wholestep import _core

Shape = tuple[int, ...]
Attrs = tuple[int, ...]
Node = tuple[str, str, Shape, tuple[int, ...], Attrs]  # op, dtype, shape, operand ids, attrs

MAX_RANK = 8
FRESH = -1  # what an OUTPUT overwrites, if nothing

DTYPES: dict[torch.dtype, str] = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}

FLOATS = frozenset({torch.float32, torch.float64})
COMPLEX = frozenset({torch.complex64, torch.complex128})  # which a graph holds as pairs of floats
HALVES = frozenset({torch.float16, torch.bfloat16})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMBERS = FLOATS | INTEGERS
_EXACT_IN_DOUBLE = 2**53


class Pointwise(NamedTuple):
    """A row of the operator table. Its name is also that of the torch function it equals."""

    operands: int
    accepts: frozenset[torch.dtype]
    gives_bool: bool
    rounds: bool


POINTWISE = {
    name: Pointwise(operands, frozenset(TORCH_DTYPES[x] for x in accepts), gives_bool, rounds)
    for name, kind, operands, accepts, gives_bool, rounds in _core.operators()
    if kind == "pointwise"
}
MARKERS = frozenset(name for name, kind, *_ in _core.operators() if kind == "marker")


class Unsupported(Exception):
    """The IR cannot express this call, so PyTorch must run it."""


class NeedsValue(Exception):
    """A lowering depends on the value of a `Number`. Lower the call again with the real number."""

    def __init__(self, number: Number) -> None:
        super().__init__(f"the value of {number!r} is needed")
        self.number = number


class Number:
    """A Python int or float that is data: its value is not known until the graph runs.

    It is not NaN, is infinite or within bfloat16's range, and, if an int, is exact as a double. It exceeds
    float16's range only if the number that the call was learned with did.
    """

    __slots__ = ("kind", "position")

    def __init__(self, position: int, kind: type) -> None:
        self.position = position
        self.kind = kind

    def __repr__(self) -> str:
        return f"Number({self.position}, {self.kind.__name__})"

    def _read(self, *_: object) -> NoReturn:
        raise NeedsValue(self)

    __bool__ = __int__ = __index__ = __float__ = __complex__ = __hash__ = _read
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _read
    __neg__ = __pos__ = __abs__ = __round__ = __trunc__ = __floor__ = __ceil__ = _read
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _read
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _read


class Failure(NamedTuple):
    """What eager raises where a CHECK fails."""

    kind: type[Exception]
    message: str
    size: int | None = None  # that an index must be below. It is kept apart since it may vary

    def spelled_out(self) -> Failure:
        return self if self.size is None else Failure(self.kind, f"{self.message} with size {self.size}")


def unrepeated(strides: Sequence[int]) -> tuple[slice, ...]:
    """The index that takes one element along each broadcast axis, and all along the others."""
    return tuple(slice(None if stride else 1) for stride in strides)


def row_major(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def broadcast_shape(*shapes: Shape) -> Shape:
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size not in (1, sizes[axis]):
                raise Unsupported(f"shapes {shapes} do not broadcast")
    return tuple(sizes)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _is_in_order(shape: Sequence[int], offset: int, strides: Sequence[int]) -> bool:
    steps = zip(shape, strides, row_major(shape), strict=True)
    return offset == 0 and all(size == 1 or stride == expected for size, stride, expected in steps)


def _view_attrs(shape: Sequence[int], offset: int, strides: Sequence[int]) -> tuple[int, ...]:
    """Zeroes what cannot matter, so that equal views are equal nodes."""
    if 0 in shape:
        return (0,) * (1 + len(shape))
    return (offset, *(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)))


def _mask(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in set(axes))


def _require(op: str, dtype: torch.dtype, accepted: frozenset[torch.dtype]) -> None:
    if dtype not in accepted:
        raise Unsupported(f"{op} has no native form for {dtype}")


class Graph:
    """Nodes in execution order. Axes given to its methods are not negative."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.checks: list[Failure] = []  # one for each CHECK, in order
        self.scalars: list[float | Number] = []  # one for each SCALAR slot

    def append(
        self,
        op: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        operands: Iterable[Value] = (),
        attrs: Iterable[int] = (),
    ) -> Value:
        if dtype not in DTYPES:
            raise Unsupported(f"the IR has no {dtype}")
        if len(shape) > MAX_RANK:
            raise Unsupported(f"the IR has no rank above {MAX_RANK}")
        value = Value(self, len(self.nodes), dtype, tuple(shape))
        self.nodes.append((op, DTYPES[dtype], value.shape, tuple(x.id for x in operands), tuple(attrs)))
        return value

    # Sources

    def input(self, slot: int, dtype: torch.dtype, shape: Sequence[int]) -> Value:
        return self.append("input", dtype, shape, (), (slot, *row_major(shape)))

    def const(self, number: float, dtype: torch.dtype) -> Value:
        """A 0-d constant. An integer wraps into its dtype, as a wrapped number does in eager."""
        if dtype in HALVES:
            return self.const(number, torch.float32).cast(dtype)
        if dtype == torch.bool:
            bits = int(bool(number))
        elif dtype in INTEGERS:
            if not math.isfinite(number):
                raise Unsupported(f"{number} is not a {dtype}")
            limits = torch.iinfo(dtype)
            bits = (int(number) - limits.min) % (1 << limits.bits) + limits.min
        else:
            (bits,) = struct.unpack("q", struct.pack("d", number))
        return self.append("const", dtype, (), (), (bits,))

    def scalar(self, number: float | Number, dtype: torch.dtype) -> Value:
        """A 0-d value for a number from the user. Floats and `Number`s get a slot; ints are constants."""
        if isinstance(number, Number):
            if dtype not in FLOATS and (dtype != torch.int64 or number.kind is not int):
                raise NeedsValue(number)  # eager may refuse a number that does not fit
        elif not isinstance(number, int | float):
            raise Unsupported(f"the IR has no {type(number).__name__} numbers")
        elif isinstance(number, int) and abs(number) > _EXACT_IN_DOUBLE and dtype.is_floating_point:
            raise Unsupported(f"{number} would be rounded twice")
        elif isinstance(number, int) or not dtype.is_floating_point:
            return self.const(number, dtype)
        self.scalars.append(number)
        return self.append("scalar", torch.float64, (), (), (len(self.scalars) - 1,)).cast(dtype)

    def ratio(self, numerator: float, denominator: float, dtype: torch.dtype) -> Value:
        """For sizes, which must stay whole numbers in the graph if they are to vary."""
        return (self.const(numerator, torch.float64) / denominator).cast(dtype)

    def full(self, shape: Sequence[int], number: float, dtype: torch.dtype) -> Value:
        return self.const(number, dtype).expand(shape)

    def iota(self, size: int, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, 2... along one axis of a value whose other sizes are 1."""
        return self.append("iota", torch.int64, (size,)).reshape(resized((1,) * rank, axis, size))

    # Moves

    def bitcast(self, value: Value, dtype: torch.dtype) -> Value:
        """The same bits, in another dtype of their size."""
        if torch.bool in (value.dtype, dtype) or value.dtype.itemsize != dtype.itemsize:
            raise Unsupported(f"{value.dtype} cannot be read as {dtype}")
        return value if value.dtype == dtype else self.append("bitcast", dtype, value.shape, (value,))

    def view(self, value: Value, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Value:
        if tuple(shape) == value.shape and _is_in_order(shape, offset, strides):
            return value
        return self.append("view", value.dtype, shape, (value,), _view_attrs(shape, offset, strides))

    def place(self, base: Value, part: Value, offset: int, strides: Sequence[int]) -> Value:
        """`base` with a view of it set to `part`: just `base` if that is empty, or `part` if it is all."""
        if part.shape == base.shape and _is_in_order(part.shape, offset, strides):
            return part
        if not part.elements:
            return base
        return self.append(
            "place", base.dtype, base.shape, (base, part), _view_attrs(part.shape, offset, strides)
        )

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.append("concat", parts[0].dtype, shape, parts, (axis,))

    # Arithmetic

    def pointwise(self, op: str, *operands: Value | float) -> Value:
        typed = operands[1:] if op == "where" else operands
        dtypes = {x.dtype for x in typed if isinstance(x, Value)}
        if len(dtypes) != 1:
            raise Unsupported(f"{op} needs operands of one dtype, not {dtypes}")
        (dtype,) = dtypes
        _require(op, dtype, POINTWISE[op].accepts)
        values = [x if isinstance(x, Value) else self.const(x, dtype) for x in operands]
        shape = broadcast_shape(*(x.shape for x in values))
        return self.append(op, torch.bool if POINTWISE[op].gives_bool else dtype, shape, values)

    def reduce(self, op: str, value: Value, axes: Iterable[int]) -> Value:
        """SUM, MAX or MIN, keeping the rank."""
        _require(op, value.dtype, NUMBERS)
        mask = _mask(axis for axis in axes if value.shape[axis] != 1)
        if not mask:
            return value
        shape = [1 if mask >> axis & 1 else size for axis, size in enumerate(value.shape)]
        if op != "sum" and any(size == 0 and mask >> axis & 1 for axis, size in enumerate(value.shape)):
            raise Unsupported(f"{op} of no elements")
        return self.append(op, value.dtype, shape, (value,), (mask,))

    def argmax(self, value: Value, axis: int) -> Value:
        _require("argmax", value.dtype, NUMBERS)
        if not value.shape[axis]:
            raise Unsupported("argmax of no elements")
        return self.append("argmax", torch.int64, resized(value.shape, axis, 1), (value,), (axis,))

    def cumsum(self, value: Value, axis: int) -> Value:
        _require("cumsum", value.dtype, NUMBERS)
        return self.append("cumsum", value.dtype, value.shape, (value,), (axis,))

    # Indexing

    def gather(self, source: Value, axis: int, index: Value) -> Value:
        shape = resized(source.shape, axis, index.shape[axis])
        if not source.shape[axis] and 0 not in shape:
            raise Unsupported("gather from no elements")
        return self.append("gather", source.dtype, shape, (source, index), (axis,))

    def scatter(self, base: Value, axis: int, index: Value, source: Value, *, add: bool = False) -> Value:
        """Broadcasts `source`. Where indices repeat, the last wins or, with `add`, all count."""
        if add:
            _require("scatter_add", base.dtype, NUMBERS)
        source = source.expand(resized(base.shape, axis, index.shape[axis]))
        if not base.shape[axis] and source.elements:
            raise Unsupported("scatter into no elements")
        op = "scatter_add" if add else "scatter"
        return self.append(op, base.dtype, base.shape, (base, index, source), (axis,))

    def check(self, value: Value, low: int, high: int, failure: Failure, ignored: int | None = None) -> None:
        """Fails the run unless each element of an i64 or bool value is in [low, high) or is `ignored`."""
        if not value.elements:
            return
        if low >= high:
            raise Unsupported("no index is in range")
        self.append("check", torch.bool, (), (value,), (low, high, low if ignored is None else ignored))
        self.checks.append(failure)

    # Derivatives

    def marker(self, op: str, value: Value, *others: Value, axes: Iterable[int] = ()) -> Value:
        """`value`, with the derivative of the marker's row. Only floats have derivatives to change."""
        if not value.dtype.is_floating_point:
            return value
        return self.append(op, value.dtype, value.shape, (value, *others), (_mask(axes),))


class Value:
    """A node's result. `==` is identity; `eq` and `ne` compare elements."""

    __slots__ = ("dtype", "graph", "id", "shape")

    def __init__(self, graph: Graph, id: int, dtype: torch.dtype, shape: Shape) -> None:
        self.graph = graph
        self.id = id
        self.dtype = dtype
        self.shape = shape

    def __repr__(self) -> str:
        return f"v{self.id}: {DTYPES[self.dtype]}{list(self.shape)}"

    def __bool__(self) -> NoReturn:
        raise Unsupported("the call depends on a tensor's value")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        """Of the row-major order that views index."""
        return row_major(self.shape)

    def scalar(self, number: float | Number) -> Value:
        """A number from the user, in this value's dtype."""
        return self.graph.scalar(number, self.dtype)

    def filled(self, number: float) -> Value:
        """A constant of this value's dtype and shape."""
        return self.graph.full(self.shape, number, self.dtype)

    def positions(self, axis: int) -> Value:
        """Each element's index along one axis, in a shape that broadcasts to this value's."""
        return self.graph.iota(self.shape[axis], axis, self.rank)

    # Moves

    def cast(self, dtype: torch.dtype) -> Value:
        return self if self.dtype == dtype else self.graph.append("cast", dtype, self.shape, (self,))

    def expand(self, shape: Sequence[int]) -> Value:
        if broadcast_shape(self.shape, tuple(shape)) != tuple(shape):
            raise Unsupported(f"{self.shape} does not expand to {tuple(shape)}")
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.graph.view(self, shape, 0, [0] * (len(shape) - self.rank) + kept)

    def reshape(self, shape: Sequence[int]) -> Value:
        if math.prod(shape) != self.elements:
            raise Unsupported(f"{self.shape} does not reshape to {tuple(shape)}")
        return self.graph.view(self, shape, 0, row_major(shape))

    def unsqueeze(self, axis: int) -> Value:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def permute(self, axes: Sequence[int]) -> Value:
        strides = self.strides
        return self.graph.view(self, [self.shape[axis] for axis in axes], 0, [strides[axis] for axis in axes])

    def transposed(self) -> Value:
        """With the last two axes swapped."""
        return self.permute([*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Value:
        strides = self.strides
        stepped = resized(strides, axis, strides[axis] * step)
        return self.graph.view(self, resized(self.shape, axis, length), start * strides[axis], stepped)

    def with_part(self, part: Value, starts: Sequence[int]) -> Value:
        """With the block that begins at `starts` set to `part`."""
        offset = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return self.graph.place(self, part, offset, self.strides)

    def flip(self, axis: int) -> Value:
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    # Arithmetic

    def apply(self, op: str, *others: Value | float) -> Value:
        """The pointwise operator of this name."""
        return self.graph.pointwise(op, self, *others)

    def where(self, if_true: Value | float, if_false: Value | float) -> Value:
        """Chooses by this bool value."""
        return self.apply("where", if_true, if_false)

    def plus_product(self, left: Value, right: Value) -> Value:
        """Fused where the processor can, so only for a product that is not an operator's own result."""
        return self.apply("addcmul", left, right) if self.dtype in FLOATS else self + left * right

    def eq(self, other: Value | float) -> Value:
        return self.apply("eq", other)

    def ne(self, other: Value | float) -> Value:
        return self.apply("ne", other)

    def exp(self) -> Value:
        return self.apply("exp")

    def log(self) -> Value:
        return self.apply("log")

    def sqrt(self) -> Value:
        return self.apply("sqrt")

    def sigmoid(self) -> Value:
        return self.apply("sigmoid")

    def tanh(self) -> Value:
        return self.apply("tanh")

    def is_nan(self) -> Value:
        return self.ne(self)

    def sum(self, axes: Iterable[int]) -> Value:
        return self.graph.reduce("sum", self, axes)

    def max(self, axes: Iterable[int]) -> Value:
        return self.graph.reduce("max", self, axes)

    def min(self, axes: Iterable[int]) -> Value:
        return self.graph.reduce("min", self, axes)

    def mean(self, axes: Sequence[int]) -> Value:
        count = math.prod(self.shape[axis] for axis in axes)
        return self if count == 1 else self.sum(axes) / count

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.graph.pointwise("sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.graph.pointwise("div", other, self)

    def __matmul__(self, other: Value) -> Value:
        """Broadcasts the leading axes."""
        _require("matmul", self.dtype, FLOATS & {other.dtype})
        batch = broadcast_shape(self.shape[:-2], other.shape[:-2])
        operands = [x.expand(batch + x.shape[-2:]) for x in (self, other)]
        return self.graph.append("matmul", self.dtype, (*batch, self.shape[-2], other.shape[-1]), operands)

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __abs__(self) -> Value:
        return self.apply("abs")

    def __lt__(self, other: Value | float) -> Value:
        return self.apply("lt", other)

    def __le__(self, other: Value | float) -> Value:
        return self.apply("le", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.graph.pointwise("lt", other, self)

    def __ge__(self, other: Value | float) -> Value:
        return self.graph.pointwise("le", other, self)

    def __and__(self, other: Value) -> Value:
        return self.apply("bitwise_and", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("bitwise_or", other)

    def __xor__(self, other: Value) -> Value:
        return self.apply("bitwise_xor", other)

    def __invert__(self) -> Value:
        return self.apply("bitwise_not")

    # Derivatives

    def detach(self) -> Value:
        return self.graph.marker("detach", self)

    def with_slope(self, argument: Value, slope: Value) -> Value:
        """Marks this as a pointwise function, or a reduction, of `argument` alone."""
        return self.graph.marker("with_slope", self, argument, slope)

    def with_gate(self, argument: Value, follows: Value) -> Value:
        """Marks this as following `argument` where `follows` holds, and as flat elsewhere."""
        return self.graph.marker("with_gate", self, argument, follows)

    def with_slopes(self, *pairs: tuple[Value, Value]) -> Value:
        """Marks this as a pointwise function of several (argument, slope)."""
        first, *rest = (self.with_slope(argument, slope) for argument, slope in pairs)
        return self.differentiated_as(sum(rest, first))

    def differentiated_as(self, stand_in: Value) -> Value:
        """Marks this as having the derivative of `stand_in`, whose own value is not needed."""
        if not self.dtype.is_floating_point:
            return self
        return self.with_gate(stand_in, self.graph.const(True, torch.bool))

    def flat_in(self, argument: Value) -> Value:
        """Marks this as giving `argument` a gradient of zeros, which is not the same as none."""
        if not self.dtype.is_floating_point:
            return self
        return self.with_gate(argument, self.graph.const(False, torch.bool))
