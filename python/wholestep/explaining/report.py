"""What an explanation says. The text and the page are two ways to set it out."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from wholestep.explaining.kernels import Schedule


class Finding(NamedTuple):
    place: str  # file:line, or nothing
    cause: str
    source: str = ""  # the user's line
    advice: str = ""


class Cost(NamedTuple):
    seconds: float
    share: float  # of the graph's time
    operators: str
    place: str  # of the first of them
    phase: str


class Graph(NamedTuple):
    title: str
    facts: list[tuple[str, str]]
    library_calls: list[Finding]
    optimizers: list[Finding]
    costs: list[Cost]  # the greatest first
    schedule: Schedule | None


class Report(NamedTuple):
    name: str
    facts: list[tuple[str, str]]
    sections: dict[str, list[Finding]]
    graphs: list[Graph]
    steps: tuple[Report, ...] = ()  # of a block of `auto`


def printable(text: str) -> str:
    """A user's name or line, with nothing left that a terminal would obey or an encoder refuse."""
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    power = next((power for power in range(len(units)) if amount < 999.5 * 1000**power), len(units) - 1)
    return f"{amount / 1000**power:.3g} {units[power]}"


def size(count: int) -> str:
    return _scaled(count, ("bytes", "kB", "MB", "GB", "TB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))
