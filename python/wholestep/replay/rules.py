"""The terms in which the allow-lists speak to the watcher. src/replay/watch/watch.h explains each."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from wholestep import _core

if TYPE_CHECKING:
    Kind: Any
    Action: Any
else:
    Kind = enum.IntEnum("Kind", _core.KINDS, start=0)
    Action = enum.IntEnum("Action", _core.ACTIONS, start=0)

Probe = tuple[Any, ...]  # a C function that reports a setting, and its arguments


class Refusal(Exception):
    """The step cannot be replayed, for this reason."""


class Rule(NamedTuple):
    action: int
    uses: bytes = b"-"
    extra: object = None  # probes for USE, an operator for OPERATE, a reason for REFUSE


class Operator(NamedTuple):
    of_numbers: Callable[..., Any] | None
    compares: bool = False
    harmless: int = 2  # how many of the first operands cannot make it raise
    in_place: bool = False


def uses(letters: str, probes: tuple[Probe, ...] | None = None) -> Rule:
    return Rule(Action.USE, letters.encode(), probes)
