"""What to do about a finding. A break's usual advice comes with its reason."""

import sysconfig

from wholestep.api_types import Break

DELEGATED = "It stays in the graph, but nothing fuses with it. docs/operators.md lists the native operators."
FAILED_BUILD = "Run python -m wholestep doctor."
STORED_GRADIENTS = (
    "If nothing reads .grad afterwards, call zero_grad() after step(), and they need not be stored."
)
_NO_REPLAY = "The calls around this line can still be skipped: keep tensor work in functions of its own."
_IN_A_LIBRARY = "This line is a library's. Look for an argument or a setting with which it is not reached."
_IN_AN_ASSERT = "Assert this after the step's last tensor operation, or run Python with -O."
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


def _is_installed(filename: str) -> bool:
    return filename.startswith(_INSTALLED) or "site-packages" in filename or "dist-packages" in filename


def for_break(place: Break, source: str) -> str:
    usual = getattr(place.reason, "advice", "")
    if usual.startswith("Nothing") or place.reason.startswith(("ran eagerly", "the step runs eagerly")):
        return usual
    return (
        _IN_A_LIBRARY
        if _is_installed(place.filename)
        else _IN_AN_ASSERT
        if source.startswith("assert ")
        else usual
    )


def for_refusal(place: Break, source: str) -> str:
    return _IN_A_LIBRARY if _is_installed(place.filename) else _NO_REPLAY
