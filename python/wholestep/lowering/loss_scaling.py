"""The two operators of `torch.amp.GradScaler`."""

import math
from collections.abc import Sequence

import torch

from wholestep.ir import Value
from wholestep.lowering.table import Call, Scalar, rule, widened


@rule("_amp_foreach_non_finite_check_and_unscale_")
def unscale(call: Call, grads: Sequence[Value], found: Value, inverse_scale: Value) -> tuple[()]:
    flag = found
    for grad in grads:
        wide = widened(grad)
        if grad.elements:
            finite = (abs(wide) < math.inf).cast(torch.int32).min(range(grad.rank))
            flag = finite.reshape(()).eq(0).where(1, flag)
        call.write(grad, wide * inverse_scale.reshape(()).cast(wide.dtype))
    call.write(found, flag)
    return ()


@rule("_amp_update_scale_")
def update_scale(
    call: Call, scale: Value, streak: Value, found: Value, growth: Scalar, backoff: Scalar, interval: int
) -> Value:
    overflowed, longer = found.reshape(()).ne(0), streak.reshape(()) + 1
    is_due = longer.eq(interval)
    wide = scale.cast(torch.float64)
    grown, shrunk = ((wide * wide.scalar(factor)).cast(scale.dtype) for factor in (growth, backoff))
    updated = overflowed.where(shrunk, (is_due & (abs(grown) < math.inf)).where(grown, scale))
    call.write(scale, updated)
    call.write(streak, (overflowed | is_due).where(0, longer))
    return updated
