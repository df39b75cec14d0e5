"""New tensors, fills and copies."""

import torch

from wholestep.ir import Unsupported, Value
from wholestep.lowering.masks import choose
from wholestep.lowering.table import Call, Operand, Scalar, as_value, known, rule


@rule("zeros zeros_like new_zeros")
def zeros(call: Call, *shape_arguments: object) -> Value:
    return call.graph.const(0, call.dtype)


@rule("ones ones_like new_ones")
def ones(call: Call, *shape_arguments: object) -> Value:
    return call.graph.const(1, call.dtype)


@rule("scalar_tensor")
def scalar_tensor(call: Call, filling: Scalar) -> Value:
    return call.graph.scalar(filling, call.dtype)


@rule("full full_like")
def full(call: Call, shape: object, filling: Scalar) -> Value:
    return scalar_tensor(call, filling)


@rule("new_full")
def new_full(call: Call, like: Value, shape: object, filling: Scalar) -> Value:
    return scalar_tensor(call, filling)


@rule("eye eye.m")
def eye(call: Call, *sizes: int) -> Value:
    rows, columns = call.shape
    return call.graph.iota(rows, 0, 2).eq(call.graph.iota(columns, 1, 2))


@rule("arange.start arange.start_step")
def arange_between(call: Call, start: Scalar, end: Scalar, step: Scalar = 1) -> Value:
    start, _, step = map(known, (start, end, step))  # they decide the shape
    steps = call.graph.iota(call.shape[0])
    if call.dtype.is_floating_point:
        steps = steps.cast(torch.float64)
    elif isinstance(start, float) or isinstance(step, float):
        raise Unsupported("a range of integers with fractional steps")
    return steps if (start, step) == (0, 1) else steps * steps.scalar(step) + steps.scalar(start)


@rule("arange")
def arange(call: Call, end: Scalar) -> Value:
    return arange_between(call, 0, end)


@rule("linspace")
def linspace(call: Call, start: Scalar, end: Scalar, count: int) -> Value:
    if not call.dtype.is_floating_point:
        raise Unsupported("evenly spaced integers")
    first, last = (call.graph.scalar(x, call.dtype) for x in (start, end))
    if count < 2:
        return first
    step = (last - first) / (count - 1)
    steps = call.graph.iota(count)
    rising, falling = (
        first + step * steps.cast(call.dtype),
        last - step * (count - 1 - steps).cast(call.dtype),
    )
    return (2 * steps + 1 < count).where(rising, falling)


@rule("clone _to_copy _foreach_clone")
def clone(call: Call, x: Value) -> Value:
    return x


def _overwrite(target: Value, source: Value) -> Value:
    source = source.cast(target.dtype).expand(target.shape)
    if not target.dtype.is_floating_point:
        return source
    never = target.graph.const(False, torch.bool)
    return source.differentiated_as(choose(never, target, source))  # the target gets a gradient of zeros


@rule("copy _foreach_copy")
def copy(call: Call, target: Value, source: Value) -> Value:
    return _overwrite(target, source)


@rule("fill.Scalar fill.Tensor")
def fill(call: Call, target: Value, filling: Operand) -> Value:
    return _overwrite(target, as_value(call.graph, filling, target.dtype))


@rule("zero _foreach_zero")
def zero(call: Call, target: Value) -> Value:
    return target.filled(0).flat_in(target)
