"""The table of rules, and what a rule is given.

A rule takes a `Call`, then its operator's arguments in schema order, with defaults filled in. It does not get
`out` tensors, nor the options that only describe the result (`dtype`, `layout`, `memory_format`...). It
returns a value or a sequence of them, which the caller casts, and reshapes or broadcasts, to eager's results.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Container, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import torch

from wholestep.ir import FLOATS, HALVES, Graph, Number, Shape, Unsupported, Value
from wholestep.lowering.complex_values import Complex

Scalar = float | Number
Operand = Value | Scalar
Rule = Callable[..., Value | Sequence[Value | None]]
AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[str, Rule] = {}


class Result(NamedTuple):
    """A tensor that eager returned."""

    dtype: torch.dtype
    shape: Shape


def rule(names: str) -> Callable[[AnyRule], AnyRule]:
    """Enters a rule for each functional overload named, which also serves its in-place and `out` forms.

    A name that starts with `_foreach_` stands for all of its overloads, and gets one list item at a time.
    """

    def enter(function: AnyRule) -> AnyRule:
        for name in names.split():
            assert name not in RULES, f"{name} has two rules"
            RULES[name] = function
        return function

    return enter


class Call:
    """One valid call of an operator."""

    def __init__(
        self, graph: Graph, results: Sequence[Result | None], *, on_gpu: bool = False, in_place: bool = False
    ) -> None:
        self.graph = graph
        self.results = results
        self.on_gpu = on_gpu
        self.in_place = in_place
        self.writes: list[tuple[Value, Value]] = []

    def result(self, number: int = 0) -> Result:
        result = self.results[number]
        assert result is not None
        return result

    @property
    def dtype(self) -> torch.dtype:
        return self.result().dtype

    @property
    def shape(self) -> Shape:
        return self.result().shape

    def write(self, argument: Value, value: Value) -> None:
        self.writes.append((argument, fitted(value, Result(argument.dtype, argument.shape))))

    def promote(self, *operands: Operand, unrounded: Container[int] = ()) -> list[Value]:
        """The operands in the dtype that eager computes a pointwise operator in.

        Each is first rounded to a half type that it meets, but for a single number at a place in `unrounded`.
        """
        return self._computable(operands, common_dtype(*operands), unrounded)

    def floats(self, *operands: Operand, unrounded: Container[int] = ()) -> list[Value]:
        """As `promote`, for an operator that turns integers into floats."""
        common = common_dtype(*operands)
        return self._computable(
            operands, common if common.is_floating_point else torch.get_default_dtype(), unrounded
        )

    def _computable(
        self, operands: Sequence[Operand], common: torch.dtype, unrounded: Container[int]
    ) -> list[Value]:
        dtype = computed_in(common)
        if dtype != common and self.dtype not in (common, torch.bool):
            raise Unsupported(f"a {common} result is stored as {self.dtype}")
        values = []
        for place, x in enumerate(operands):
            is_spared = place in unrounded and (not isinstance(x, Value) or x.elements == 1)
            value = as_value(self.graph, x, dtype)
            is_exact = is_spared or (isinstance(x, Value) and x.dtype == common)
            values.append(value if is_exact else rounded(value, common))
        return values


def fitted(value: Value, result: Result) -> Value:
    """A new `Value` object, so that each tensor of a call can be told by identity."""
    value = (
        Complex.of(value.graph, value, result.dtype) if result.dtype.is_complex else value.cast(result.dtype)
    )
    shape = tuple(result.shape)
    value = value.reshape(shape) if value.elements == torch.Size(shape).numel() else value.expand(shape)
    return value if isinstance(value, Complex) else Value(value.graph, value.id, value.dtype, value.shape)


def as_value(graph: Graph, operand: Operand, dtype: torch.dtype) -> Value:
    return operand.cast(dtype) if isinstance(operand, Value) else graph.scalar(operand, dtype)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """The dtype that does a storage type's arithmetic."""
    return torch.float32 if dtype in HALVES else torch.int32 if dtype == torch.bool else dtype


def widened(value: Value) -> Value:
    return value.cast(computed_in(value.dtype))


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """A float32 value as a half type would hold it. Other dtypes change nothing."""
    return value.cast(dtype).cast(value.dtype) if dtype in HALVES else value


def widened_float(value: Value) -> Value:
    value = widened(value)
    if value.dtype not in FLOATS:
        raise Unsupported(f"there is no native form for {value.dtype}")
    return value


def _number_dtype(number: Scalar) -> torch.dtype:
    kind = number.kind if isinstance(number, Number) else type(number)
    if kind is complex:
        return torch.get_default_dtype().to_complex()
    if issubclass(kind, int):
        return torch.bool if kind is bool else torch.int64
    return torch.get_default_dtype()


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def common_dtype(*operands: Operand) -> torch.dtype:
    """Eager's promotion: 0-d tensors, then numbers, count only if they are of a higher category."""
    tensors = [x for x in operands if isinstance(x, Value)]
    tiers = (
        [x.dtype for x in tensors if x.rank],
        [x.dtype for x in tensors if not x.rank],
        [_number_dtype(x) for x in operands if not isinstance(x, Value)],
    )
    found = [reduce(torch.promote_types, tier) for tier in tiers if tier]
    common = max(found, key=_category)
    if common.is_complex:  # it takes the precision of the first floats
        return next(x for x in found if _category(x) >= 2).to_complex()
    return common


def scaled(value: Value, factor: Scalar, held_in: torch.dtype | None = None) -> Value:
    """Skips only the default, an int 1: a float must not change the graph by passing through 1.0."""
    if isinstance(factor, int) and factor == 1:
        return value
    return value * rounded(value.scalar(factor), held_in or value.dtype)


def known(number: Scalar) -> float:
    """For a number that decides a shape, a formula, or whether eager raises."""
    return float(number) if isinstance(number, Number) else number


def as_float32(number: float) -> float:
    """For a constant that eager holds in float32 whatever the dtype."""
    return array("f", [number])[0]


def axis_of(value: Value, dim: int) -> int:
    return dim % max(value.rank, 1)


def axes_of(value: Value, dims: int | Sequence[int] | None) -> list[int]:
    """No dims means all of them."""
    if isinstance(dims, int):
        dims = [dims]
    if not dims or not value.rank:
        return list(range(value.rank))
    return sorted(dim % value.rank for dim in dims)


def at_least_1d(value: Value) -> Value:
    return value if value.rank else value.reshape((1,))


def along(vector: Value, axis: int, rank: int) -> Value:
    """A value's elements laid along one axis, to broadcast along the others."""
    return vector.reshape([vector.elements if other == axis else 1 for other in range(rank)])
