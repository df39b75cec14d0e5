"""A complex value, as the rules for complex operators see it: two real values, with their arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from wholestep.ir import Graph, Number, Unsupported, Value


class Complex(Value):
    """It has a tensor's dtype and shape, but is no node. Only `paired` makes one of it."""

    __slots__ = ("imag", "real")

    def __init__(self, real: Value, imag: Value) -> None:
        shape = torch.broadcast_shapes(real.shape, imag.shape)
        if real.dtype not in (torch.float32, torch.float64) or imag.dtype != real.dtype:
            raise Unsupported(f"the IR has no complex {real.dtype}")
        super().__init__(real.graph, -1, real.dtype.to_complex(), tuple(shape))
        self.real, self.imag = real.expand(shape), imag.expand(shape)

    def __repr__(self) -> str:
        return f"Complex({self.real}, {self.imag})"

    @staticmethod
    def from_pairs(pairs: Value) -> Complex:
        shape, strides = pairs.shape[:-1], pairs.strides[:-1]
        return Complex(*(pairs.graph.view(pairs, shape, part, strides) for part in range(2)))

    @staticmethod
    def of(graph: Graph, operand: Value | complex | Number, dtype: torch.dtype) -> Complex:
        """A tensor or a number of any kind, in this complex dtype."""
        real = dtype.to_real()
        if isinstance(operand, Complex):
            return operand.each(lambda part: part.cast(real))
        if isinstance(operand, complex):
            return Complex(graph.scalar(operand.real, real), graph.scalar(operand.imag, real))
        value = operand.cast(real) if isinstance(operand, Value) else graph.scalar(operand, real)
        return Complex(value, graph.const(0, real))

    def paired(self) -> Value:
        """The back end hands a placed part straight to its readers, so most pairs are never interleaved."""
        pairs = self.graph.full((*self.shape, 2), 0, self.real.dtype)
        for place, part in enumerate((self.real, self.imag)):
            pairs = self.graph.place(pairs, part, place, pairs.strides[:-1])
        return pairs

    def each(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(change(self.real), change(self.imag))

    def cast(self, dtype: torch.dtype) -> Value:
        if dtype.is_complex:
            return Complex.of(self.graph, self, dtype)
        return self.real.ne(0) | self.imag.ne(0) if dtype == torch.bool else self.real.cast(dtype)

    def reshape(self, shape: Sequence[int]) -> Complex:
        return self.each(lambda part: part.reshape(shape))

    def expand(self, shape: Sequence[int]) -> Complex:
        return self.each(lambda part: part.expand(shape))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: Complex, product: Callable[[Value, Value], Value] = Value.__mul__) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))

    def over(self, other: Complex) -> Complex:
        """Scaled by the divisor's larger part, so that no square overflows. Zero divides each part."""
        is_wide = abs(other.real) >= abs(other.imag)
        large, small = is_wide.where(other.real, other.imag), is_wide.where(other.imag, other.real)
        a, b = is_wide.where(self.real, self.imag), is_wide.where(self.imag, self.real)
        is_zero = large.eq(0)
        ratio = small / is_zero.where(1, large)
        size = is_zero.where(0, large + small * ratio)
        imag = (b - a * ratio) / size
        return Complex((a + b * ratio) / size, is_wide.where(imag, -imag))

    def modulus(self) -> Value:
        """Its slope at zero is zero."""
        a, b = abs(self.real.detach()), abs(self.imag.detach())
        if a.dtype == torch.float32:
            wide = [part.cast(torch.float64) for part in (a, b)]
            size = (wide[0] * wide[0] + wide[1] * wide[1]).sqrt().cast(a.dtype)
        else:
            large = a.apply("maximum", b)
            ratio = a.apply("minimum", b) / large.eq(0).where(1, large)
            size = large * (1 + ratio * ratio).sqrt()
        size = (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, size)
        # The slopes are differentiated in turn, so their divisor has slopes too.
        divisor = size.eq(0).where(1, size)
        divisor = divisor.with_slopes((self.real, self.real / divisor), (self.imag, self.imag / divisor))
        return size.with_slopes(
            *((part, size.eq(0).where(0, part / divisor)) for part in (self.real, self.imag))
        )

    def angle(self) -> Value:
        square = self.real * self.real + self.imag * self.imag
        square = square.eq(0).where(math.inf, square)  # the origin has no gradient
        turn = self.imag.apply("atan2", self.real)
        return turn.with_slopes((self.imag, self.real / square), (self.real, -self.imag / square))


def conjugated_pairs(pairs: Value) -> Value:
    return Complex.from_pairs(pairs).conjugate().paired()
