"""Why a graph breaks or a call runs eagerly. src/capture/session/reasons.h has the table."""

import types

from wholestep import _core

_ROWS = [row.split("\t") for row in _core.REASONS.splitlines()]
Reason = types.SimpleNamespace(**{name: number for number, (name, _, _) in enumerate(_ROWS, 1)})


class Text(str):
    """A break's reason, which knows what the user can do about it."""

    advice = ""


def has_cause(reason: int) -> bool:
    return "{cause}" in _ROWS[reason - 1][1]


def text_of(reason: int, call: str = "", cause: str = "") -> Text:
    _, pattern, advice = _ROWS[reason - 1]
    text = Text(pattern.format(call, cause=cause))
    text.advice = advice
    return text
