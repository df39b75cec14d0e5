"""What a survey keeps of each PyTorch call: what kind it was, and the frames that led to it."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from wholestep.capture import reports

_FRAMES_IN_A_PLACE = 4

Place = tuple[tuple[int, int], ...]  # of a backward pass: the innermost codes, by address, and their lines


class Frame(NamedTuple):
    code: CodeType
    offset: int

    @property
    def line(self) -> int:
        return next(line or 0 for start, end, line in self.code.co_lines() if start <= self.offset < end)

    @property
    def is_library(self) -> bool:
        return self.code.co_filename.startswith(reports.LIBRARIES)

    @property
    def is_plain(self) -> bool:
        """Whether it is a function's that runs from its call to its return."""
        resumable = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        return self.code.co_flags & (inspect.CO_OPTIMIZED | resumable) == inspect.CO_OPTIMIZED

    @property
    def iterates(self) -> bool:
        name = self.code.co_name
        return name == "__next__" or bool(self.code.co_flags & inspect.CO_GENERATOR and name != "<genexpr>")


class Kind(enum.Enum):
    UNRELATED = enum.auto()  # to any tensor that requires grad
    RELATED = enum.auto()
    DIFFERENTIABLE = enum.auto()
    BACKWARD = enum.auto()
    NESTED_BACKWARD = enum.auto()  # with create_graph, so that another must follow
    GETS_GRAD = enum.auto()
    READ = enum.auto()  # of a related value
    SETS_GRAD_MODE = enum.auto()


class Event(NamedTuple):
    kind: Kind
    function: Any
    stack: tuple[Frame, ...]  # the outermost first
    kept: int  # how many of those frames the event before had too
    tracks_grad: bool  # afterwards
    follows_pause: bool
    follows_step: bool  # an iteration of a step that has been found
    place: Place | None  # of a backward pass
    node: int  # the number of the latest autograd node, or of the oldest that a backward pass reaches

    @property
    def caller(self) -> int:
        """The index of the innermost frame that is not PyTorch's."""
        return max((at for at, frame in enumerate(self.stack) if not frame.is_library), default=0)

    def callee_of(self, at: int) -> Any:
        return self.stack[at + 1].code if at + 1 < len(self.stack) else self.function


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def stack_of(frame: FrameType) -> tuple[Frame, ...]:
    return tuple(Frame(outer.f_code, outer.f_lasti) for outer in frames_from(frame))[::-1]


def place_of(frame: FrameType) -> Place:
    own = (x for x in frames_from(frame) if not x.f_code.co_filename.startswith(reports.LIBRARIES))
    return tuple((id(x.f_code), x.f_lineno) for _, x in zip(range(_FRAMES_IN_A_PLACE), own, strict=False))
