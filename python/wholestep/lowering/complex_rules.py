"""Operators on complex values. A call that has any complex operand or result takes its rule from here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from wholestep.ir import Number, Unsupported, Value
from wholestep.lowering.complex_values import Complex
from wholestep.lowering.table import RULES, AnyRule, Call, Result, Rule, common_dtype, fitted, known

COMPLEX_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def enter(function: AnyRule) -> AnyRule:
        COMPLEX_RULES.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def _promoted(call: Call, *operands: Any) -> list[Complex]:
    dtype = common_dtype(*operands)
    return [Complex.of(call.graph, x, dtype if dtype.is_complex else call.dtype) for x in operands]


# Operators that move or add elements, and so act on each part alone


def _part_by_part(entry: str, places: Sequence[int]) -> Rule:
    """The arguments at these places hold elements: as a tensor, a list of tensors or a number."""

    def lower(call: Call, *arguments: Any) -> Complex:
        if not call.dtype.is_complex:
            raise Unsupported(f"{entry} of complex values gives real ones")
        result = Result(call.dtype.to_real(), call.shape)

        def part_of(argument: Any, name: str) -> Any:
            if isinstance(argument, list | tuple):
                return [part_of(item, name) for item in argument]
            if isinstance(argument, Value):
                return getattr(Complex.of(call.graph, argument, call.dtype), name)
            return (
                (argument if name == "real" else 0)
                if isinstance(argument, Number)
                else getattr(argument, name)
            )

        def part(name: str) -> Value:
            given = [part_of(x, name) if at in places else x for at, x in enumerate(arguments)]
            if any(isinstance(x, complex) for x in given):
                raise Unsupported(f"{entry} with a complex factor")
            value = RULES[entry](
                Call(call.graph, [result], on_gpu=call.on_gpu, in_place=call.in_place), *given
            )
            assert isinstance(value, Value)
            return fitted(value, result)

        return Complex(part("real"), part("imag"))

    return lower


_OF_THE_FIRST = """clone zero neg _foreach_neg cat stack repeat flip roll tril triu diagonal_copy diag_embed
    diagonal_backward slice_backward select_backward gather index_select index.Tensor scalar_tensor sum
    sum.dim_IntList mean mean.dim trace cumsum"""

for _places, _entries in {
    (): "zeros zeros_like new_zeros",
    (0,): _OF_THE_FIRST,
    (1,): "full full_like",
    (2,): "new_full",
    (0, 1): "fill.Scalar fill.Tensor slice_scatter select_scatter",
    (1, 2): "where.self",
    (0, 2): "constant_pad_nd masked_fill.Scalar masked_fill.Tensor index_put _index_put_impl",
    (0, 3): "scatter.src scatter.value scatter_add index_add index_copy",
}.items():
    COMPLEX_RULES.update({entry: _part_by_part(entry, _places) for entry in _entries.split()})


@_rule("ones ones_like new_ones")
def ones(call: Call, *_: object) -> Value:
    return Complex.of(call.graph, 1, call.dtype)


@_rule("_to_copy")
def to_copy(call: Call, x: Value) -> Value:
    return x


@_rule("copy")
def copy(call: Call, x: Value, source: Value) -> Value:
    return source


@_rule("complex")
def from_parts(call: Call, real: Value, imag: Value) -> Value:
    return Complex(real, imag)


@_rule("polar")
def polar(call: Call, size: Value, angle: Value) -> Value:
    """Eager's slope along the size is the result's own direction: the opposite, for a negative size."""
    size = size.with_slope(size, size.apply("sign"))
    return Complex(size * angle.apply("cos"), size * angle.apply("sin"))


@_rule("_conj_physical conj_physical")
def conjugate(call: Call, x: Complex) -> Value:
    return x.conjugate()


# Arithmetic


def _scaled(call: Call, x: Complex, factor: Any) -> Complex:
    return x if type(factor) is int and factor == 1 else x.times(Complex.of(call.graph, factor, x.dtype))


@_rule("add.Tensor add.Scalar _foreach_add")
def add(call: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    x, y = _promoted(call, x, y)
    return x.plus(_scaled(call, y, alpha))


@_rule("sub.Tensor sub.Scalar _foreach_sub")
def subtract(call: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    x, y = _promoted(call, x, y)
    return x.minus(_scaled(call, y, alpha))


@_rule("rsub.Tensor rsub.Scalar")
def subtract_from(call: Call, x: Any, y: Any, alpha: Any) -> Value:
    return subtract(call, y, x, alpha)


@_rule("mul.Tensor mul.Scalar _foreach_mul")
def multiply(call: Call, x: Any, y: Any) -> Value:
    x, y = _promoted(call, x, y)
    return x.times(y)


@_rule("div.Tensor div.Scalar _foreach_div")
def divide(call: Call, x: Any, y: Any) -> Value:
    x, y = _promoted(call, x, y)
    return x.over(y)


@_rule("reciprocal")
def reciprocal(call: Call, x: Complex) -> Value:
    return Complex.of(call.graph, 1, x.dtype).over(x)


@_rule("addcmul")
def addcmul(call: Call, x: Value, left: Value, right: Value, factor: Any) -> Value:
    base, a, b = _promoted(call, x, left, right)
    return base.plus(_scaled(call, a, factor).times(b))


@_rule("pow.Tensor_Scalar")
def power(call: Call, x: Value, exponent: Any) -> Value:
    if not isinstance(x, Complex) or isinstance(exponent, complex) or known(exponent) not in (1, 2, 3):
        raise Unsupported("a complex power other than the first three")
    return functools.reduce(Complex.times, [x] * int(known(exponent)))


@_rule("abs")
def modulus(call: Call, x: Complex) -> Value:
    return x.modulus()


@_rule("angle")
def angle(call: Call, x: Complex) -> Value:
    return x.angle()


@_rule("sgn")
def direction(call: Call, x: Complex) -> Value:
    size = x.modulus()
    return x.each(lambda part: size.eq(0).where(0, part / size.eq(0).where(1, size)))


@_rule("exp")
def exp(call: Call, x: Complex) -> Value:
    size = x.real.exp()
    return Complex(size * x.imag.apply("cos"), size * x.imag.apply("sin"))


@_rule("log")
def log(call: Call, x: Complex) -> Value:
    return Complex(x.modulus().log(), x.angle())


@_rule("eq.Tensor eq.Scalar")
def equal(call: Call, x: Any, y: Any) -> Value:
    x, y = _promoted(call, x, y)
    return x.real.eq(y.real) & x.imag.eq(y.imag)


@_rule("ne.Tensor ne.Scalar")
def unequal(call: Call, x: Any, y: Any) -> Value:
    return ~equal(call, x, y)


@_rule("isnan")
def is_nan(call: Call, x: Complex) -> Value:
    return x.real.is_nan() | x.imag.is_nan()


# Products and norms


@_rule("mm bmm")
def matmul(call: Call, left: Complex, right: Complex) -> Complex:
    return left.times(right, Value.__matmul__)


@_rule("addmm baddbmm")
def addmm(call: Call, x: Complex, left: Complex, right: Complex, beta: Any, alpha: Any) -> Value:
    if beta == 0 or alpha == 0:
        raise Unsupported("a factor of zero, which hides its term's NaNs")
    return _scaled(call, matmul(call, left, right), alpha).plus(_scaled(call, x, beta))


@_rule("mv")
def mv(call: Call, matrix: Complex, vector: Complex) -> Value:
    return matmul(call, matrix, vector.reshape((*vector.shape, 1)))


@_rule("dot")
def dot(call: Call, x: Complex, y: Complex) -> Value:
    return x.times(y).each(lambda part: part.sum([0]))


@_rule("vdot")
def vdot(call: Call, x: Complex, y: Complex) -> Value:
    return dot(call, x.conjugate(), y)


def _of_the_modulus(entry: str) -> None:
    @_rule(entry)
    def norm(call: Call, x: Complex, *options: Any) -> Any:
        return RULES[entry](call, x.modulus(), *options)


for _entry in ("linalg_vector_norm", "norm.ScalarOpt_dim", "_foreach_norm"):
    _of_the_modulus(_entry)
