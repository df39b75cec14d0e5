"""Losses."""

import torch

from wholestep.ir import Failure, Value
from wholestep.lowering import conventions
from wholestep.lowering.activations import log1p_exp, log_sigmoid
from wholestep.lowering.arithmetic import constant_power
from wholestep.lowering.table import Call, Scalar, as_float32, known, rule, widened

_NONE, _MEAN, _SUM = range(3)
_LEAST_LOGARITHM = -100
_LEAST_VARIANCE = as_float32(1e-12)


def _reduced(losses: Value, reduction: int, weight: Value | None = None) -> Value:
    if weight is not None:
        losses *= weight.cast(losses.dtype)
    if reduction == _NONE:
        return losses
    return losses.mean(range(losses.rank)) if reduction == _MEAN else losses.sum(range(losses.rank))


@rule("mse_loss")
def mse_loss(call: Call, x: Value, target: Value, reduction: int) -> Value:
    x, target = call.floats(x, target)
    return _reduced(constant_power(x - target, 2), reduction)


@rule("mse_loss_backward")
def mse_loss_backward(call: Call, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    grad, x, target = call.floats(grad, x, target)
    return (
        (x - target) * (call.graph.ratio(2, max(x.elements, 1), x.dtype) if reduction == _MEAN else 2) * grad
    )


def _huber(error: Value, delta: Value) -> Value:
    size = abs(error)
    losses = (size < delta).where(size * size * 0.5, delta * (size - delta * 0.5))
    return losses.with_slope(error, (size >= delta).where(delta * error.apply("sign"), error))


@rule("huber_loss")
def huber_loss(call: Call, x: Value, target: Value, reduction: int, delta: Scalar) -> Value:
    x, target = call.floats(x, target)
    return _reduced(_huber(x - target, x.scalar(known(delta))), reduction)


@rule("smooth_l1_loss")
def smooth_l1_loss(call: Call, x: Value, target: Value, reduction: int, beta: Scalar) -> Value:
    x, target = call.floats(x, target)
    if known(beta) == 0:
        return _reduced(abs(x - target), reduction)
    width = x.scalar(beta)
    return _reduced(_huber(x - target, width) / width, reduction)


@rule("soft_margin_loss")
def soft_margin_loss(call: Call, x: Value, target: Value, reduction: int) -> Value:
    x, target = call.floats(x, target)
    return _reduced(log1p_exp(-x * target.detach()), reduction)


@rule("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    x, target = call.floats(x, target.reshape(x.shape))
    for name, value in (("input", x), ("target", target)):
        failure = Failure(RuntimeError, f"all elements of {name} should be between 0 and 1")
        call.graph.check((value >= 0) & (value <= 1), 1, 2, failure)
    log_yes, log_no = x.log(), (-x).apply("log1p")
    losses = (target - 1) * log_no.apply("maximum", _LEAST_LOGARITHM)
    losses -= target * log_yes.apply("maximum", _LEAST_LOGARITHM)
    slope = (x - target) / ((1 - x) * x).apply("maximum", _LEAST_VARIANCE)
    return _reduced(losses.with_slopes((x, slope), (target, log_no - log_yes)), reduction, weight)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    call: Call, x: Value, target: Value, weight: Value | None, positive_weight: Value | None, reduction: int
) -> Value:
    x, target = call.floats(x, target)
    log_yes = log_sigmoid(x)
    if positive_weight is None:
        losses, boosted = (1 - target) * x - log_yes, target
        slope, target_slope = x.sigmoid() - target, -x
    else:
        boost = positive_weight.cast(x.dtype)
        emphasis = (boost - 1) * target + 1
        losses, boosted = (1 - target) * x - emphasis * log_yes, boost * target
        slope, target_slope = emphasis * x.sigmoid() - boosted, (1 - boost) * log_yes - x
    if conventions.LOGIT_LOSS_AVOIDS_CANCELLING:
        slope = (1 - target) * x.sigmoid() - boosted * (-x).sigmoid()
    return _reduced(losses.with_slopes((x, slope), (target, target_slope)), reduction, weight)


def _targeted(x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[Value, Value, int]:
    """A mask of the elements of `x` that count, the weight of each example, and the axis of classes.

    Unlike a gather, a mask fuses with the softmax before it, and with that softmax's gradient.
    """
    axis = min(1, x.rank - 1)
    classes = x.shape[axis]
    target = target.cast(torch.int64).reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    x.graph.check(target, 0, classes, Failure(IndexError, "Target is out of bounds."), ignored)
    counts = target.ne(ignored)
    narrowest = torch.int32 if classes <= torch.iinfo(torch.int32).max else torch.int64
    hits = x.positions(axis).cast(narrowest).eq(counts.where(target, -1).cast(narrowest))
    if weight is None:
        return hits, counts.cast(x.dtype), axis
    weights = x.graph.gather(weight.cast(x.dtype).reshape([classes]), 0, target.reshape([target.elements]))
    return hits, counts.where(weights.reshape(target.shape), 0).detach(), axis


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    x = widened(x)
    hits, weights, axis = _targeted(x, target, weight, ignored)
    losses = 0 - hits.where(x, 0).sum([axis])
    if weight is not None:
        losses *= weights
    if reduction == _NONE and x.rank > 1:
        return losses, call.graph.const(0, x.dtype)
    total, total_weight = losses.sum(range(x.rank)), weights.sum(range(x.rank))
    return total / total_weight if reduction == _MEAN else total, total_weight


@rule("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    call: Call,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total_weight: Value,
) -> Value:
    hits, weights, _ = _targeted(widened(x), target, weight, ignored)
    grad = widened(grad).reshape(weights.shape if reduction == _NONE else ())
    if reduction == _MEAN:
        grad /= widened(total_weight).detach()
    return hits.where(-(grad * weights), 0)
