"""`export` and `load`. docs/export.md says what they promise, and assembly.py how a step is captured."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from wholestep import _core
from wholestep.exporting import assembly, folders
from wholestep.exporting.exported import ExportedStep
from wholestep.torch_internals import plain_torch


def export(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ExportedStep:
    """Captures `function(*args, **kwargs)`, with a copy of the state that it uses, and changes nothing.

    Raises `GraphBreakError` if the step is not one native graph that is the same for every call.
    """
    if not callable(function):
        raise TypeError(f"wholestep.export takes a callable, not {type(function).__name__}")
    if _core.is_recording():
        raise RuntimeError("wholestep.export cannot be called inside a step that is compiled or exported")
    text, state, interface = assembly.assemble(function, args, kwargs)
    try:
        step = ExportedStep(text, interface)
    except ValueError as error:
        raise ValueError(f"the step's graph is beyond the format's limits: {error}") from None
    step._take_state(state)
    return step


@contextlib.contextmanager
def _reading(folder: str | os.PathLike[str], name: str) -> Iterator[None]:
    try:
        with plain_torch():
            yield
    except ValueError as error:
        raise ValueError(f"cannot load {os.path.join(folder, name)}: {error}") from None


def load(folder: str | os.PathLike[str]) -> ExportedStep:
    """Reads what `save` wrote. It checks the graph and the state, and looks at no other file."""
    with _reading(folder, folders.GRAPH):
        step = ExportedStep(folders.read_graph(folder))
    with _reading(folder, folders.STATE):
        step._take_state(folders.read_state(folder))
    return step
