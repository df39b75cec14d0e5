"""What `item()` gives during a dry run: a number that is not known yet."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from wholestep.api_types import Break
from wholestep.capture.learn.arguments import map_leaves, tensors_in
from wholestep.exporting import trees

# The keyword by which each of these scales its second operand.
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def _arithmetic(function: Callable[..., Tensor], *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Reading, *others: Any) -> Any:
        if not all(isinstance(other, Reading | int | float) for other in others):
            return NotImplemented
        operands = [x.tensor if isinstance(x, Reading) else x for x in (self, *others)]
        is_real = function in (operator.truediv, operator.pow) or any(
            x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in operands
        )
        dtype = torch.float64 if is_real else torch.int64
        operands = [x.to(dtype) if isinstance(x, Tensor) else x for x in operands]
        sources = self.sources.union(*(other.sources for other in others if isinstance(other, Reading)))
        return Reading(function(*operands[:: -1 if is_reflected else 1]), sources, self.refuse)

    return method


class Reading:
    """Arithmetic on it is recorded. Anything that needs its value is refused."""

    def __init__(
        self, tensor: Tensor, sources: frozenset[Break], refuse: Callable[[Break], NoReturn]
    ) -> None:
        self.tensor = tensor
        self.sources = sources  # the reads behind it, other than those of torch's optimizers
        self.refuse = refuse

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, is_reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, is_reflected=True)
    __neg__, __abs__ = _arithmetic(operator.neg), _arithmetic(operator.abs)

    def needs_value(self, *_: object) -> NoReturn:
        self.refuse(min(self.sources) if self.sources else OPTIMIZER_READ)

    __bool__ = __int__ = __index__ = __float__ = __complex__ = __round__ = __floor__ = __ceil__ = needs_value
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __str__ = __format__ = needs_value
    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = __trunc__ = needs_value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Having this makes torch's argument parser accept a reading, and pass it to the dry run's mode."""
        trees.leaves_of(Reading, (args, kwargs))[0].needs_value()


OPTIMIZER_READ = Break("the optimizer needs the value of its step count in Python", "", 0)


def call_with_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes an optimizer's call with a tensor for each reading, such as a step size made from its count."""
    readings, tensors = trees.leaves_of(Reading, (args, kwargs)), tensors_in((args, kwargs))
    for reading in readings:
        if reading.sources or not tensors or "foreach" in function.__name__:
            reading.needs_value()
    args, kwargs = map_leaves(
        lambda leaf: leaf.tensor.to(tensors[0].dtype) if isinstance(leaf, Reading) else leaf, (args, kwargs)
    )
    factor = _FACTORS.get(function.__name__.removesuffix("_"), "")
    if isinstance(kwargs.get(factor), Tensor):
        args = (args[0], args[1] * kwargs.pop(factor), *args[2:])
    return function(*args, **kwargs)
