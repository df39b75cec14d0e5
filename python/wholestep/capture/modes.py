"""Our two modes, as the classes that torch expects on its stacks. The core's modes.c has their methods."""

from torch.overrides import TorchFunctionMode

from wholestep import _core
from wholestep import torch_internals as internals


class FunctionMode(_core.Mode, TorchFunctionMode):
    pass


class WaitingMode(TorchFunctionMode):
    """The base of the one that threads.py gives to the threads that are not recording."""


class DispatchMode(_core.Mode, internals.DispatchMode):
    pass


FUNCTION_MODE, DISPATCH_MODE = FunctionMode(), DispatchMode()


def remove() -> None:
    internals.remove_modes(FUNCTION_MODE, DISPATCH_MODE)


def remove_dispatch_mode() -> None:
    internals.remove_modes(DISPATCH_MODE)


def are_visible() -> bool:
    """Not while torch or we are handling a call."""
    return internals.are_function_modes_enabled() and FUNCTION_MODE in internals.function_modes()


def are_all_ours() -> bool:
    return all(isinstance(mode, FunctionMode | WaitingMode) for mode in internals.function_modes())


def others_are_active() -> bool:
    """For use outside any step. Ctrl-C in torch's Python can leave ours behind, where it passes calls on."""
    if not (internals.function_mode_count() or internals.dispatch_mode_count()):
        return False
    remove()
    return bool(internals.dispatch_mode_count()) or not are_all_ours()
