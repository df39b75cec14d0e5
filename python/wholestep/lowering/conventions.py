"""Where eager's results differ between versions of torch. Each is found by asking the installed one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholestep.torch_internals import plain_torch


def _slope(function: Callable[[Tensor, Tensor], Any], at: float) -> float:
    """Of `function(x, 1)`. The node is called by hand, since a process that starts the engine cannot fork."""
    with plain_torch(), torch.inference_mode(False), torch.enable_grad():
        x, one = (torch.tensor(number, dtype=torch.float32, device="cpu") for number in (at, 1))
        found = function(x.requires_grad_(), one).grad_fn(one)
        return float((found[0] if isinstance(found, tuple) else found).detach())


def _foreach_mul_rounds() -> bool:
    """Whether the CPU's in-place form rounds its number to a half type, unlike `mul_`."""
    with plain_torch():
        x = torch.tensor([3], dtype=torch.bfloat16, device="cpu")
        torch.ops.aten._foreach_mul_([x], 1.0035)
        return x.item() == 3


def _softshrink_rounds() -> bool:
    """Whether it rounds its limit to a half type."""
    with plain_torch():
        return F.softshrink(torch.ones(1, dtype=torch.bfloat16, device="cpu"), 0.9999).item() == 0


SOFTSHRINK_ROUNDS = _softshrink_rounds()
FOREACH_MUL_ROUNDS = _foreach_mul_rounds()
CLAMP_IS_FLAT_AT_NUMBERS = _slope(lambda x, _: x.clamp_min(1), 1) == 0
CLAMP_SHARES_TIES = _slope(torch.clamp_min, 1) == 0.5
FMAX_SHARES_TIES = _slope(torch.fmax, 1) == 0.5
FMAX_PASSES_TO_NAN = _slope(torch.fmax, float("nan")) == 1
LOGIT_LOSS_AVOIDS_CANCELLING = _slope(F.binary_cross_entropy_with_logits, 30) != 0
