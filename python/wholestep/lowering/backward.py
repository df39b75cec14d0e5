"""PyTorch's backward operators, as derivatives of the rules for their forward ones.

They are met where PyTorch's autograd made the node: under autocast, checkpointing and saved-tensor hooks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from wholestep import _core
from wholestep.ir import TORCH_DTYPES, Failure, Unsupported, Value
from wholestep.lowering.table import RULES, Call, Result, Scalar, fitted, rule, widened, widened_float


def _gradients(call: Call, forward: str, grad: Value, tensors: Sequence[Value], *rest: Any) -> list[Value]:
    """For the tensors that the forward operator's arguments begin with."""
    graph, grad = call.graph, widened_float(grad)
    tensors = [x.cast(grad.dtype) for x in tensors]
    tensors = [x.differentiated_as(x) for x in tensors]  # a node of its own, which no other argument follows
    result = Result(grad.dtype, grad.shape)
    values = RULES[forward](
        Call(graph, [result, result], on_gpu=call.on_gpu), *tensors, *rest
    )  # a second one is ignored
    output = values if isinstance(values, Value) else values[0]
    assert output is not None
    output = fitted(output, result)
    nodes, ids = _core.differentiate(graph.nodes, output.id, grad.id, tuple(x.id for x in tensors))
    graph.nodes += nodes[len(graph.nodes) :]
    return [
        x.filled(0) if id < 0 else Value(graph, id, TORCH_DTYPES[nodes[id][1]], x.shape)
        for x, id in zip(tensors, ids, strict=True)
    ]


def _taking_the_arguments(forward: str) -> None:
    @rule(f"{forward}_backward")
    def backward(call: Call, grad: Value, x: Value, *rest: Any) -> list[Value]:
        return _gradients(call, forward, grad, [x], *rest)


def _taking_the_sizes(forward: str) -> None:
    @rule(f"{forward}_backward")
    def backward(call: Call, grad: Value, sizes: object, input_sizes: object, *rest: Any) -> list[Value]:
        return _gradients(call, forward, grad, [call.graph.full(call.shape, 0, grad.dtype)], sizes, *rest)


for _name in ("hardsigmoid", "hardswish", "mish", "softplus", "glu", "avg_pool2d", "avg_pool3d"):
    _taking_the_arguments(_name)
for _name in ("binary_cross_entropy", "huber_loss", "smooth_l1_loss"):
    _taking_the_arguments(_name)
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _taking_the_arguments(f"reflection_pad{_rank}d")
    _taking_the_arguments(f"replication_pad{_rank}d")
    _taking_the_sizes(f"upsample_nearest{_rank}d")
    _taking_the_sizes(f"upsample_{_linear}{_rank}d")


@rule("elu_backward")
def elu_backward(
    call: Call, grad: Value, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: bool, x: Value
) -> list[Value]:
    if not is_result:
        return _gradients(call, "elu", grad, [x], alpha, scale, input_scale)
    grad, x = call.promote(grad, x)
    below = (x + x.scalar(alpha) * x.scalar(scale)) * x.scalar(input_scale)
    return [grad * (x <= 0).where(below, x.scalar(scale))]


@rule("log_sigmoid_backward")
def log_sigmoid_backward(call: Call, grad: Value, x: Value, buffer: Value) -> list[Value]:
    return _gradients(call, "log_sigmoid_forward", grad, [x])


@rule("_prelu_kernel_backward")
def prelu_backward(call: Call, grad: Value, x: Value, slope: Value) -> list[Value]:
    return _gradients(call, "_prelu_kernel", grad, [x, slope.expand(x.shape)])


@rule("diagonal_backward")
def diagonal_backward(call: Call, grad: Value, sizes: object, *place: int) -> Any:
    return RULES["diag_embed"](call, grad, *place)


@rule("col2im")
def col2im(call: Call, columns: Value, sizes: object, *window: Sequence[int]) -> list[Value]:
    return _gradients(call, "im2col", columns, [call.graph.full(call.shape, 0, columns.dtype)], *window)


@rule("convolution_backward")
def convolution_backward(
    call: Call, grad: Value, x: Value, weight: Value, bias_sizes: object, *options: Any
) -> list[Value]:
    to_bias = widened(grad).sum([0, *range(2, grad.rank)])
    return [*_gradients(call, "convolution", grad, [x, weight], None, *options[:-1]), to_bias]


@rule("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(call: Call, grad: Value, x: Value) -> list[Value]:
    return _gradients(call, "_adaptive_avg_pool2d", grad, [x], grad.shape[-2:])


@rule("_adaptive_avg_pool3d_backward")
def adaptive_avg_pool3d_backward(call: Call, grad: Value, x: Value) -> list[Value]:
    return _gradients(call, "_adaptive_avg_pool3d", grad, [x], grad.shape[-3:])


@rule("max_pool2d_with_indices_backward adaptive_max_pool2d_backward")
def max_pool_backward(call: Call, grad: Value, x: Value, *rest: Any, axes: int = 2) -> Value:
    if not x.elements:
        raise Unsupported("pooling no elements")
    planes, area = math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])
    places, grad = (value.reshape((planes, grad.elements // planes)) for value in (rest[-1], widened(grad)))
    call.graph.check(places, -1, area, Failure(RuntimeError, "a pooling index is out of range"))
    grad = (places < 0).where(0, grad)
    return call.graph.scatter(call.graph.full((planes, area), 0, grad.dtype), 1, places, grad, add=True)


@rule("max_pool3d_with_indices_backward adaptive_max_pool3d_backward")
def max_pool3d_backward(call: Call, grad: Value, x: Value, *rest: Any) -> Value:
    return max_pool_backward(call, grad, x, *rest, axes=3)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    call: Call, grad: Value, query: Value, key: Value, value: Value, result: Value, logs: Value, *options: Any
) -> list[Value]:
    return _gradients(
        call, "_scaled_dot_product_flash_attention_for_cpu", grad, [query, key, value], *options
    )
