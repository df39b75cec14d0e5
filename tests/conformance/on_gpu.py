"""Moves the cases to a GPU without changing them: what they and their modules create is created there.

`torch.set_default_device` would do that with a function mode, under which a step runs eagerly.
"""

import functools
import sys
import warnings
from pathlib import Path

import models
import torch

_FACTORIES = (
    "arange as_tensor empty empty_strided eye full linspace logspace ones rand randint randn randperm tensor "
    "tril_indices triu_indices zeros"
).split()
_PLACED = str(Path(__file__).parent / "cases"), str(Path(__file__).parent / "models.py")
_HOST = models.device
_LIBRARIES = "torch.nn.modules.", "transformers."

# Eager has no one answer to these on a GPU: its multi-tensor kernel updates both entries at once.
RACING = {"optimizers.a_parameter_listed_twice_is_updated_twice"}


def _placing(factory):
    @functools.wraps(factory)
    def placed(*args, **kwargs):
        caller = sys._getframe(1)
        ours = caller.f_code.co_filename.startswith(_PLACED) or caller.f_globals["__name__"].startswith(
            _LIBRARIES
        )
        if ours and kwargs.get("device") is None:
            kwargs["device"] = "cuda"
        return factory(*args, **kwargs)

    return placed


def move_cases():
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("device") is _HOST:
            module.device = torch.device("cuda")
    for name in _FACTORIES:
        setattr(torch, name, _placing(getattr(torch, name)))
    torch.backends.cudnn.allow_tf32 = False  # the cases' tolerances are float32's
    warnings.filterwarnings("error", "wholestep: (PyTorch will run|this step launches)")
