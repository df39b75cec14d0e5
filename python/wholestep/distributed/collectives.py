"""The functions behind collective nodes. Each gets and gives flat tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wholestep import _core
from wholestep.torch_internals import is_coalescing_collectives

IN_PLACE = frozenset({dist.all_reduce, dist.broadcast} if dist.is_available() else ())
_failed_replay = threading.local()


class Collective:
    """Communicates once in a call, even if the graph fails and this rank runs it again to find out where."""

    def __init__(self, function: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
        self.__name__ = function.__name__
        self._function = function
        self._outcome: list[Tensor] | Exception | None = vars(_failed_replay).pop("error", None)

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        if self._outcome is None:
            try:
                self._outcome = self._function(operands)
            except Exception as error:
                self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def rewind(self) -> None:
        """Comes before each replay."""
        self._outcome = None

    def bequeath_failure(self) -> None:
        """A replay that fails is run again in Python, whose first collective must then raise this at once."""
        if isinstance(self._outcome, Exception):
            _failed_replay.error = self._outcome


def start_all_reduce(group: Any, tensors: list[Tensor], scale: float) -> Callable[[list[Tensor]], None]:
    """Records the start of a sum of `tensors * scale`. The result records the wait, given its targets."""
    message: Any = None  # a copy, since the program reuses its memory while the group's threads are at work
    work: Any = None

    def start_all_reduce(operands: Sequence[Tensor]) -> list[Tensor]:
        nonlocal message, work
        message = torch.mul(operands[0], scale, out=message)
        work = group.allreduce([message])
        return []

    def wait_for_all_reduce(_: Sequence[Tensor]) -> list[Tensor]:
        work.wait()
        return [message]

    _core.communicate(Collective(start_all_reduce), [tensors], [])
    return lambda targets: _core.communicate(Collective(wait_for_all_reduce), [], [targets])


def record_in_place(
    name: str, tensors: Sequence[Tensor], collective: Callable[[list[Tensor]], object]
) -> None:
    """Records a blocking call that overwrites its tensors, and bumps no version."""
    shapes = [tensor.shape for tensor in tensors]

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        messages = [operand.clone() for operand in operands]
        collective([message.view(shape) for message, shape in zip(messages, shapes, strict=True)])
        return messages

    run.__name__ = name
    messages = [[tensor] for tensor in tensors]
    _core.communicate(Collective(run), messages, messages)


def record_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bool:
    """Whether this call of one of `IN_PLACE` could be recorded. torch gives all but the tensor by keyword."""
    options = kwargs or {}
    if len(args) != 1 or options.get("async_op") or is_coalescing_collectives():
        return False
    if not (_core.is_plain(args[0]) and args[0].is_contiguous()):
        return False
    record_in_place(function.__name__, args, lambda tensors: function(tensors[0], **options))
    return True
