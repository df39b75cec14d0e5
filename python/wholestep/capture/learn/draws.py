"""Draws from a distribution that tensors describe, as a plain draw and then arithmetic, with no break.

These are the steps that eager takes, so they use the same numbers of the same stream.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholestep.capture.learn.arguments import tensors_in
from wholestep.ir import FLOATS
from wholestep.torch_internals import Operator, operator_name

Require = Callable[[Tensor, str], None]  # makes the graph raise a RuntimeError unless all elements are true
Generator = torch.Generator | None


def _normal(
    require: Require, out: Tensor, mean: Tensor | float, std: Tensor | float = 1, generator: Generator = None
) -> Tensor:
    if not isinstance(std, Tensor):
        return out.normal_(0, std, generator=generator) + mean
    require(std >= 0, "normal expects all elements of std >= 0.0")
    return out.normal_(generator=generator) * std + mean


def _bernoulli(require: Require, out: Tensor, chance: Tensor, generator: Generator = None) -> Tensor:
    require((chance >= 0) & (chance <= 1), "bernoulli expects all probabilities to be between 0 and 1")
    return (out.uniform_(generator=generator) < chance).to(out.dtype)


def _choice(
    require: Require,
    _: Tensor,
    weights: Tensor,
    count: int,
    replaces: bool = False,
    generator: Generator = None,
) -> Tensor:
    problem = "probability tensor contains either `inf`, `nan` or element < 0"
    require((weights >= 0) & (weights < math.inf), problem)
    require(weights.sum(-1) != 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    return (weights / torch.empty_like(weights).exponential_(generator=generator)).argmax(-1, keepdim=True)


def in_steps(operator: Operator, args: Any, kwargs: Any) -> Callable[..., Tensor] | None:
    """This call's function, if any. It takes a `Require`, a tensor like the result, and the arguments."""
    name, tensors = operator_name(operator)[1], tensors_in(args)
    if not tensors or tensors_in(kwargs) or tensors[0].dtype not in FLOATS:
        return None
    if not all(x.numel() and (x.dtype, x.device) == (tensors[0].dtype, tensors[0].device) for x in tensors):
        return None
    if name == "multinomial":
        return _choice if args[1] == 1 else None
    if name == "bernoulli":  # a GPU has a kernel of its own for it
        return _bernoulli if len(args) == 1 and tensors[0].is_cpu else None
    return _normal if name == "normal" else None
