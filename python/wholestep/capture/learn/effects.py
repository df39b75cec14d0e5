"""What an operator does besides giving results: it may write to its arguments, or draw random numbers."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep.capture.learn import masks
from wholestep.capture.learn.arguments import tensors_in
from wholestep.capture.learn.resizing import Resizable
from wholestep.ir import unrepeated
from wholestep.torch_internals import Operator, operator_name, schema

# What these draw depends on no tensor's values.
_FILLS = frozenset("bernoulli_ normal_ uniform_ exponential_ random_ cauchy_ log_normal_ geometric_".split())
_LIKES = frozenset({"rand_like", "randn_like", "randint_like"})
_FACTORIES = frozenset({"rand", "randn", "randint", "randperm", "normal", "reserve"})

# These write to their running statistics, although their schemas do not say so.
_UPDATES_STATISTICS = frozenset(
    "native_batch_norm cudnn_batch_norm batch_norm_update_stats batch_norm_gather_stats "
    "batch_norm_gather_stats_with_counts".split()
)

_BERNOULLI = torch.ops.aten.bernoulli_.float

_ALIGNMENT = 16  # in elements: the most that an operator asks of a stride


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def compacted(self) -> Layout:
        """Without overlaps or long gaps. The axes keep their order, their alignment and any broadcasting."""
        if 0 in self.shape:
            return self
        strides, span = list(self.strides), 1
        for stride, size, axis in sorted(zip(self.strides, self.shape, itertools.count())):
            if stride and size > 1:
                strides[axis] = span + (stride - span) % _ALIGNMENT
                span = strides[axis] * size
        return self._replace(strides=tuple(strides))

    def holding(self, values: Tensor) -> Tensor:
        tensor = self.empty()
        once = unrepeated(self.strides)
        tensor[once].copy_(values[once])
        return tensor


def is_random(operator: Operator) -> bool:
    """Attention carries the tag for its dropout, which the CPU's fused form does not accept."""
    return (
        torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator_name(operator)[1]
    )


def is_draw(operator: Operator, args: Any, kwargs: Any) -> bool:
    name, count = operator_name(operator)[1], len(tensors_in((args, kwargs)))
    if name == "native_dropout":
        return count == 1 and named_arguments(operator, args, kwargs)["train"] is not False
    if name == "bernoulli" and count == 1:  # with `p`, the tensor gives only a layout
        return "p" in named_arguments(operator, args, kwargs)
    return name in _FACTORIES if not count else count == 1 and name in _FILLS | _LIKES and "out" not in kwargs


def named_arguments(operator: Operator, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in schema(operator).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written_tensors(operator: Operator, args: Any, kwargs: Any) -> list[Tensor]:
    declared, given = schema(operator).arguments, named_arguments(operator, args, kwargs)
    names = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
    if operator_name(operator)[1] in _UPDATES_STATISTICS and given.get("training", True):
        names += ["running_mean", "running_var"]
    return tensors_in([given.get(name) for name in names])


class Draw(Resizable):
    """Makes the draw that eager makes, from the same stream."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any) -> None:
        self.operator = operator
        self.like = Layout.of(args[0]) if args and isinstance(args[0], Tensor) else None
        self.args = args[1:] if self.like else args
        self.takes_generator = kwargs.get("generator") is not None
        self.kwargs = {name: None if name == "generator" else value for name, value in kwargs.items()}

    @property
    def gpu(self) -> torch.device | None:
        """The GPU whose numbers it sets aside, if it only does that."""
        return self.args[0] if operator_name(self.operator)[1] == "reserve" else None

    def __call__(self, generator: torch.Generator) -> Tensor:
        args: Any = (self.like.empty(), *self.args) if self.like else self.args
        if self.operator is _BERNOULLI and len(args) == 2 and masks.draw(args[0], args[1], generator):
            return args[0]
        kwargs = self.kwargs | {"generator": generator} if self.takes_generator else self.kwargs
        return tensors_in(self.operator(*args, **kwargs))[-1]  # of dropout's two, the mask
