"""The operators that PyTorch runs for a graph: random draws before it, and delegated operators within it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep.capture.learn import masks
from wholestep.capture.learn.arguments import map_leaves, tensors_in
from wholestep.capture.learn.fallible import can_fail
from wholestep.capture.learn.resizing import Resizable
from wholestep.torch_internals import Operator, operator_name, schema

# What these draw depends on no tensor's values.
_FILLS = frozenset("bernoulli_ normal_ uniform_ exponential_ random_ cauchy_ log_normal_ geometric_".split())
_LIKES = frozenset({"rand_like", "randn_like", "randint_like"})
_FACTORIES = frozenset({"rand", "randn", "randint", "randperm", "normal"})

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
        once = tuple(slice(None if stride else 1) for stride in self.strides)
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

    def __call__(self, generator: torch.Generator) -> Tensor:
        args: Any = (self.like.empty(), *self.args) if self.like else self.args
        if self.operator is _BERNOULLI and len(args) == 2 and masks.draw(args[0], args[1], generator):
            return args[0]
        kwargs = self.kwargs | {"generator": generator} if self.takes_generator else self.kwargs
        return tensors_in(self.operator(*args, **kwargs))[-1]  # of dropout's two, the mask


class _Operand(Resizable):
    def __init__(self, number: int) -> None:
        self.number = number


class Delegate(Resizable):
    """Runs an operator on a DELEGATE's operands. Its results are its new tensors, then those it writes to."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        self.operator = operator
        self.__name__ = str(operator)
        self.can_fail = can_fail(operator, tensors_in((args, kwargs)))
        self.operands = list({id(tensor): tensor for tensor in tensors_in((args, kwargs))}.values())
        numbers = {id(tensor): number for number, tensor in enumerate(self.operands)}
        self.written = sorted({numbers[id(tensor)] for tensor in written_tensors(operator, args, kwargs)})
        self.results = [tensor for tensor in tensors_in(result) if id(tensor) not in numbers]
        self.results += [self.operands[number] for number in self.written]
        self._tree = map_leaves(
            lambda leaf: _Operand(numbers[id(leaf)]) if isinstance(leaf, Tensor) else leaf, (args, kwargs)
        )
        self._layouts = [Layout.of(tensor).compacted() for tensor in self.operands]
        self._default_dtype = torch.get_default_dtype()
        self._expected = [(tensor.shape, tensor.dtype) for tensor in self.results]

    def forget_scratch(self) -> None:
        del self.operands, self.results

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        given = list(self._laid_out(operands))
        args, kwargs = map_leaves(
            lambda leaf: given[leaf.number] if isinstance(leaf, _Operand) else leaf, self._tree
        )
        ids = set(map(id, given))
        results = [tensor for tensor in tensors_in(self._run(args, kwargs)) if id(tensor) not in ids]
        results += [given[number] for number in self.written]
        if [(tensor.shape, tensor.dtype) for tensor in results] != self._expected:
            raise RuntimeError(
                f"wholestep cannot run {self.operator}: the shapes of its results depend on values"
            )
        return results

    def _run(self, args: Any, kwargs: Any) -> Any:
        """The step may have changed the default dtype since it made the call."""
        if (current := torch.get_default_dtype()) == self._default_dtype:
            return self.operator(*args, **kwargs)
        try:
            torch.set_default_dtype(self._default_dtype)
            return self.operator(*args, **kwargs)
        finally:
            torch.set_default_dtype(current)

    def _laid_out(self, operands: Sequence[Tensor]) -> Iterator[Tensor]:
        """As eager had them, since some operators insist. What the operator writes to is always a copy."""
        for number, (operand, layout) in enumerate(zip(operands, self._layouts, strict=True)):
            operand = operand.to(layout.device)  # a graph on a GPU holds every value there
            if operand.stride() != layout.strides or number in self.written:
                yield layout.holding(operand)
            else:
                yield operand.detach()
