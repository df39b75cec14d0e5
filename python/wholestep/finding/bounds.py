"""Works out where a step begins and ends, from one turn of its loop, for src/module/finding/bounds.h."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from wholestep import torch_internals as internals
from wholestep.finding.events import Event, Frame, Kind, Place

_MOST_UNRELATED = 32  # calls that a step takes in before its first differentiable one
_BACKWARDS = Kind.BACKWARD, Kind.NESTED_BACKWARD


class Shape(NamedTuple):
    """A callee is a code object, or a function of PyTorch's that is written in C."""

    callers: tuple[Frame, ...]  # the last of them begins the step
    begin_callee: Any
    end_caller: CodeType
    end_callee: Any
    endings: int
    ends_with_call: bool
    places: list[Place]  # of each backward pass
    calls: int
    late_calls: int
    uses_gradients: bool  # or else it only adds to them
    has_optimizer: bool
    turn_length: int
    parameter: torch.Tensor | None = None


def _loads_data(event: Event, kept: int) -> bool:
    return event.kind is Kind.UNRELATED and any(frame.iterates for frame in event.stack[kept:])


def _next_iteration(events: Sequence[Event], backward: int, is_inner: bool) -> int | None:
    """Where one begins after this backward pass, or None if the next pass belongs to the same one."""
    before, kept = events[backward].stack, len(events[backward].stack)
    for at in range(backward + 1, len(events)):
        event = events[at]
        kept = min(kept, event.kept)
        goes_round = not kept or event.stack[kept - 1].offset <= before[kept - 1].offset
        if goes_round or _loads_data(event, kept) or (is_inner and event.kind is Kind.DIFFERENTIABLE):
            return at
        if event.kind in _BACKWARDS:
            break
    return None


def _cuts(events: Sequence[Event], passes: collections.Counter[Place | None]) -> Iterator[int]:
    for at, event in enumerate(events):
        if event.follows_step:
            yield at
        if event.kind is Kind.BACKWARD and (cut := _next_iteration(events, at, passes[event.place] > 1)):
            yield cut


def _call_began(events: Sequence[Event], at: int, depth: int) -> int:
    """The first event of the call that frame `depth` is making at this one."""
    while at and events[at].kept > depth + 1:
        at -= 1
    return at


def _beginning(events: Sequence[Event], cut: int, first: int) -> int | None:
    """The outermost frame whose call holds the first differentiable event, but no loop or loading."""
    stack, loop = events[first].stack, max(min(event.kept for event in events[cut : first + 1]), 1) - 1
    for depth in range(loop, max(events[first].caller, loop) + 1):
        began = _call_began(events, first, depth)
        unrelated = [event for event in events[began:first] if event.kind is Kind.UNRELATED]
        if (
            all(frame.is_plain for frame in stack[depth + 1 : depth + 2])
            and events[began - 1].tracks_grad
            and len(unrelated) <= _MOST_UNRELATED
            and not any(_loads_data(event, depth + 1) for event in unrelated)
        ):
            return depth
    return None


def _is_in_optimizer(event: Event) -> bool:
    return any(frame.code is internals.OPTIMIZER_STEP for frame in event.stack)


def _last_event(events: Sequence[Event], backward: int, cut: int) -> int:
    """The update, and then whatever else follows from the step, until Python reads a value or pauses."""
    # A call that is still going on when the next iteration begins, as LBFGS's is, cannot end this one.
    tail = list(
        itertools.takewhile(
            lambda at: _call_began(events, cut, events[at].caller) > at, range(backward + 1, cut)
        )
    )
    updates = [at for at in tail if _is_in_optimizer(events[at])]
    last = (
        max(updates) if updates else next((at for at in tail if events[at].kind is Kind.GETS_GRAD), backward)
    )
    update = last
    for at in tail[last - backward :]:
        if events[at].kind is Kind.READ or events[at].follows_pause:
            break
        if events[at].kind in (Kind.RELATED, Kind.DIFFERENTIABLE):
            last = at
    return last if last > update or updates else backward


def _count_calls(events: Sequence[Event], like: Event) -> int:
    """How many calls these events belong to, of those that are made where this one's is."""

    def call_of(event: Event) -> tuple[int, Any]:
        callee = event.callee_of(event.caller)
        return id(event.stack[event.caller].code), id(callee) if isinstance(callee, CodeType) else callee

    wanted, count, is_open = call_of(like), 0, False
    for event in events:
        is_open &= event.kept > like.caller + 1
        if not is_open and call_of(event) == wanted:
            count, is_open = count + 1, True
    return count


def find_shape(turn: list[Event]) -> Shape | None:
    """`turn` ends with a backward pass, and began after the one before at that place."""
    events, anchor = turn * 3, 2 * len(turn) - 1
    cuts = set(_cuts(events, collections.Counter(event.place for event in turn)))
    start = max((cut for cut in cuts if cut <= anchor), default=None)
    stop = min((cut for cut in cuts if cut > anchor), default=None)
    if start is None or stop is None:
        return None
    backwards = [at for at in range(start, stop) if events[at].kind in _BACKWARDS]
    oldest = min(events[at].node for at in backwards)
    forward = (at for at in range(start, backwards[0]) if events[at].kind is Kind.DIFFERENTIABLE)
    first = next((at for at in forward if events[at].node >= oldest), None)
    if first is None or (depth := _beginning(events, start, first)) is None:
        return None
    backward = backwards[-1]
    last = _last_event(events, backward, stop)
    end, tail = events[last], events[backward + 1 : stop]
    return Shape(
        callers=events[first].stack[: depth + 1],
        begin_callee=events[first].callee_of(depth),
        end_caller=end.stack[end.caller].code,
        end_callee=end.callee_of(end.caller),
        endings=_count_calls(events[backward : last + 1], end) if last > backward else 0,
        ends_with_call=_call_began(events, last, depth) <= first,
        places=[events[at].place or () for at in backwards],
        calls=last - first,
        late_calls=last - backward,
        uses_gradients=events[backward].function is torch.autograd.grad
        or any(event.kind is Kind.GETS_GRAD for event in tail),
        has_optimizer=any(map(_is_in_optimizer, tail)),
        turn_length=len(turn),
    )
