"""Comparisons, logic, and choosing by a mask."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import torch

from wholestep.ir import Failure, Value
from wholestep.lowering.table import Call, Operand, as_value, common_dtype, rule, widened

Binary = Callable[[Value, Value], Value]


def _in_common_dtype(call: Call, *operands: Operand) -> list[Value]:
    """Unlike arithmetic, these operators round a number to a half type that it meets."""
    dtype = common_dtype(*operands)
    return [as_value(call.graph, x, dtype) for x in operands]


def _comparison(name: str, compare: Binary) -> None:
    @rule(f"{name}.Tensor {name}.Scalar")
    def comparison(call: Call, x: Value, y: Operand) -> Value:
        return compare(*map(widened, _in_common_dtype(call, x, y)))


_comparison("eq", Value.eq)
_comparison("ne", Value.ne)
for _name in ("lt", "le", "gt", "ge"):
    _comparison(_name, getattr(operator, _name))


def _logic(name: str, combine: Binary) -> None:
    @rule(f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor")
    def bitwise(call: Call, x: Operand, y: Operand) -> Value:
        return combine(*_in_common_dtype(call, x, y))

    @rule(f"logical_{name}")
    def logical(call: Call, x: Value, y: Value) -> Value:
        return combine(truth(x), truth(y))


_logic("and", operator.and_)
_logic("or", operator.or_)
_logic("xor", operator.xor)


def _shift(side: str, method: str) -> None:
    name = f"bitwise_{side}_shift"

    @rule(f"{name}.Tensor {name}.Tensor_Scalar {name}.Scalar_Tensor {method}.Tensor {method}.Scalar")
    def shift(call: Call, x: Operand, count: Operand) -> Value:
        return call.graph.pointwise(name, *_in_common_dtype(call, x, count))


_shift("left", "__lshift__")
_shift("right", "__rshift__")


@rule("view_copy.dtype")
def reinterpret(call: Call, x: Value) -> Value:
    return call.graph.bitcast(x, call.dtype)


def truth(x: Value) -> Value:
    return x if x.dtype == torch.bool else widened(x).ne(0)


@rule("bitwise_not")
def bitwise_not(call: Call, x: Value) -> Value:
    return ~x


@rule("logical_not")
def logical_not(call: Call, x: Value) -> Value:
    return ~truth(x)


@rule("isnan")
def isnan(call: Call, x: Value) -> Value:
    return widened(x).is_nan()


def _equals_infinity(x: Value, infinity: float) -> Value:
    return x.eq(infinity) if x.dtype.is_floating_point else x.graph.const(False, torch.bool)


@rule("isinf")
def isinf(call: Call, x: Value) -> Value:
    return _equals_infinity(abs(widened(x)), math.inf)


@rule("isposinf")
def isposinf(call: Call, x: Value) -> Value:
    return _equals_infinity(widened(x), math.inf)


@rule("isneginf")
def isneginf(call: Call, x: Value) -> Value:
    return _equals_infinity(widened(x), -math.inf)


def choose(condition: Value, if_true: Value, if_false: Value) -> Value:
    """WHERE, for half types too."""
    dtype = if_false.dtype
    if dtype.is_floating_point:
        if_true, if_false = widened(if_true), widened(if_false)
    return condition.where(if_true, if_false).cast(dtype)


@rule("where.self")
def where(call: Call, condition: Value, if_true: Value, if_false: Value) -> Value:
    return choose(truth(condition), *_in_common_dtype(call, if_true, if_false))


def _require_fit(number: Value, dtype: torch.dtype) -> None:
    """Eager reads a 0-d tensor as it does a Python number, and refuses one that the dtype cannot hold."""
    if dtype == torch.bool or (torch.promote_types(number.dtype, dtype) == dtype and dtype != torch.float16):
        return
    wide = number.cast(torch.float64)
    if dtype.is_floating_point:
        fits = ~(abs(wide) > torch.finfo(dtype).max) | abs(wide).eq(math.inf)
    else:
        limits = torch.iinfo(dtype)
        wraps = dtype == torch.uint8 and not number.dtype.is_floating_point
        fits = (wide >= (-limits.max if wraps else limits.min)) & (wide <= limits.max)
    failure = Failure(RuntimeError, f"value cannot be converted to type {dtype} without overflow")
    number.graph.check(fits, 1, 2, failure)


@rule("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(call: Call, x: Value, mask: Value, filling: Operand) -> Value:
    if isinstance(filling, Value) and filling.dtype != x.dtype:
        _require_fit(filling, x.dtype)
    return choose(mask, as_value(call.graph, filling, x.dtype), x)


def _above_diagonal(x: Value, diagonal: int) -> Value:
    return x.positions(x.rank - 1) - x.positions(x.rank - 2) > diagonal


@rule("tril")
def tril(call: Call, x: Value, diagonal: int) -> Value:
    return choose(_above_diagonal(x, diagonal), call.graph.const(0, x.dtype), x)


@rule("triu")
def triu(call: Call, x: Value, diagonal: int) -> Value:
    return choose(_above_diagonal(x, diagonal - 1), x, call.graph.const(0, x.dtype))
