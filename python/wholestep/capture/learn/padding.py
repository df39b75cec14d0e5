"""Operators whose results have shapes that depend on values, but can be padded to shapes that do not."""

from __future__ import annotations

from typing import Any

import torch

from wholestep.torch_internals import Operator


def is_padded(operator: Operator, args: Any) -> bool:
    return operator is torch.ops.aten._ctc_loss.Tensor and has_padded_form(*args[:4])


def has_padded_form(*arguments: object) -> bool:
    """Whether `ctc_loss` is given its lengths as tensors, and a row of targets for each sequence."""
    ranks = [x.dim() for x in arguments if isinstance(x, torch.Tensor) and x.is_cpu]
    return ranks == [3, 2, 1, 1]


def padded(operator: Operator, args: Any, result: Any) -> Any:
    """The table that `ctc_loss` keeps for its backward has room for the longest target of this batch only."""
    if not is_padded(operator, args):
        return result
    loss, table = result
    return loss, torch.constant_pad_nd(table, [0, 2 * args[1].shape[1] + 1 - table.shape[2]], -torch.inf)
