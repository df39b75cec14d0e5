"""Follows a few eager turns of a loop, from one backward pass to the next at the same place."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from wholestep import _core, compiled
from wholestep import torch_internals as internals
from wholestep.capture import autograd, calls
from wholestep.finding import bounds
from wholestep.finding.events import Event, Kind, Place, place_of, stack_of

TURNS = 2  # of which the shorter is the rule: the other may have logged, or ended an epoch
_MOST_TURNS = 34  # while it waits for gradients to be used
_FEW_EVENTS, _MOST_EVENTS = 2000, 50_000  # in a turn
_MOST_ITEMS = 256  # of an argument that is a list
_PAUSE_SECONDS = 0.002

_GET_GRAD = vars(Tensor.__base__)["grad"].__get__
_SHAPED_BY_VALUES = frozenset("nonzero argwhere masked_select unique unique_consecutive bincount".split())
_READS = _core.READ, _core.EXPOSE, _core.SERIALISE


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    groups = (value[:_MOST_ITEMS] if issubclass(type(value), list | tuple) else (value,) for value in values)
    return [item for group in groups for item in group if issubclass(type(item), Tensor)]


def _oldest_node_behind(outputs: Any) -> int:
    with internals.hidden_from_function_modes():
        nodes = autograd.nodes_behind(output.grad_fn for output in _tensors_among([outputs]))
    return min(map(internals.number_of_node, nodes), default=0)


def _needs_values(function: Any, args: Any) -> bool:
    """For the shape of its result."""
    name = calls.name_of(function)
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in _tensors_among(args[1:]))
    return name in _SHAPED_BY_VALUES or (name == "where" and len(args) == 1)


class Survey:
    """The core calls it after each PyTorch call outside the known steps, until it answers False."""

    def __init__(
        self, frame: FrameType, usual_seconds: float, conclude: Callable[[bounds.Shape], None]
    ) -> None:
        self._place: Place = place_of(frame)
        self._conclude = conclude
        self._reads_clock = not compiled.must_be_reproducible()
        self._patience = 0.25 + 20 * usual_seconds  # for one turn, after which the loop is taken to be over
        self._deadline = time.perf_counter() + self._patience
        self._related: set[int] = set()  # tensors, by address
        self._events: list[Event] = []
        self._kept = len(stack_of(frame))
        self._turns: list[bounds.Shape | None] = []
        self._parameter: Tensor | None = None  # the smallest whose gradient has been used
        self._iterations = _core.begin_survey(self)

    def __call__(
        self, function: Any, args: Any, kwargs: Any, result: Any, kept: int, iterations: int, waited: float
    ) -> bool:
        self._kept = min(self._kept, kept)
        with internals.hidden_from_function_modes():
            kind = self._kind_of(function, args, kwargs or {}, result)
        if kind is None:
            return True
        frame = sys._getframe(1)
        stack = stack_of(frame)
        is_backward = kind in (Kind.BACKWARD, Kind.NESTED_BACKWARD)
        place = place_of(frame) if is_backward else None
        node = _oldest_node_behind(args[0]) if is_backward else internals.next_node_number() - 1
        follows_step, self._iterations = iterations != self._iterations, iterations
        follows_pause = self._reads_clock and waited > _PAUSE_SECONDS
        kept, self._kept = min(self._kept, len(stack)), len(stack)
        self._events.append(
            Event(
                kind, function, stack, kept, torch.is_grad_enabled(), follows_pause, follows_step, place, node
            )
        )
        if place == self._place:
            return self._end_turn()
        is_late = (
            self._reads_clock and len(self._events) > _FEW_EVENTS and time.perf_counter() > self._deadline
        )
        return len(self._events) < _MOST_EVENTS and not is_late

    def _kind_of(self, function: Any, args: Any, kwargs: Any, result: Any) -> Kind | None:
        if function is internals.set_grad_enabled:
            return Kind.SETS_GRAD_MODE
        if function == _GET_GRAD and result is not None:
            self._related.add(id(result))
            if args[0].is_leaf and (self._parameter is None or args[0].numel() < self._parameter.numel()):
                self._parameter = args[0]
            return Kind.GETS_GRAD
        if (handling := calls.handling_of(function, False)) == _core.METADATA:
            return None
        given, made = _tensors_among(itertools.chain(args, kwargs.values())), _tensors_among([result])
        is_backward = handling in (_core.BACKWARD, _core.AUTOGRAD)
        if not is_backward and not any(x.requires_grad or id(x) in self._related for x in given):
            self._related.difference_update(map(id, made))
            return Kind.UNRELATED
        self._related.update(map(id, made))
        if is_backward:
            return Kind.NESTED_BACKWARD if kwargs.get("create_graph") else Kind.BACKWARD
        if handling in _READS or _needs_values(function, args):
            return Kind.READ
        is_differentiable = torch.is_grad_enabled() and any(not x.is_leaf for x in made)
        return Kind.DIFFERENTIABLE if is_differentiable else Kind.RELATED

    def _end_turn(self) -> bool:
        self._turns.append(bounds.find_shape(self._events))
        self._events = []
        self._deadline = time.perf_counter() + self._patience
        shapes = list(filter(None, self._turns))
        whole = [shape for shape in shapes if shape.uses_gradients]
        if len(self._turns) < (TURNS if whole or not shapes else _MOST_TURNS):
            return True
        if shapes:
            best = min(whole or shapes, key=lambda shape: (shape.turn_length, -shape.late_calls))
            accumulates = 0 < len(whole) < len(shapes)
            self._conclude(best._replace(parameter=self._parameter if accumulates else None))
        return False
