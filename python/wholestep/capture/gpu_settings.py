"""cuBLAS and cuDNN read their settings when a graph runs, so it must run before a step changes one."""

from collections.abc import Callable
from typing import Any

import torch

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture.reasons import Reason


def _change(setter: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.cuda.is_initialized():
        return setter(*args, **kwargs)
    return _core.call_outside_graph(Reason.GPU_SETTING, setter, args, kwargs)


def install() -> None:
    for setter in internals.GPU_SETTERS:
        _core.intercept(setter, _change, None)
