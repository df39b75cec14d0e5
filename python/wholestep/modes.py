"""Our two modes, as the classes that torch expects on its stacks. src/capture/modes.c has their methods."""

from torch.overrides import TorchFunctionMode

from wholestep import _core
from wholestep import torch_internals as internals


class FunctionMode(_core.Mode, TorchFunctionMode):
    pass


class DispatchMode(_core.Mode, internals.DispatchMode):
    pass


FUNCTION_MODE, DISPATCH_MODE = FunctionMode(), DispatchMode()


def remove() -> None:
    internals.remove_modes(FUNCTION_MODE, DISPATCH_MODE)


def others_are_active() -> bool:
    """For use outside any step. Ctrl-C in torch's Python can leave ours behind, where it passes calls on."""
    if not (internals.function_mode_count() or internals.dispatch_mode_count()):
        return False
    remove()
    return bool(internals.function_mode_count() or internals.dispatch_mode_count())
