"""Sends the steps of the optimizers that have a native update, and zero_grad, to the core.

No mode sees these methods, so they are wrapped. Outside a compiled step a wrapper only calls through.
Any other optimizer, and these in a form that the core declines, is recorded operator by operator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from wholestep import _core
from wholestep.capture import row_updates
from wholestep.torch_internals import has_step_hooks

# Each class's row in src/capture/record/optimizer_table.c.
_ROWS = {
    getattr(torch.optim, name): at for at, names in enumerate(_core.OPTIMIZERS) for name in names.split()
}
_KINDS: tuple[Any, ...] = (*_ROWS, *row_updates.UPDATES)


def _fusing(eager: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(eager)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not _core.is_recording() or not _is_plain(self, args, kwargs):
            return eager(self, *args, **kwargs)
        closure, loss = args[0] if args else kwargs.get("closure"), None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if type(self) in row_updates.UPDATES:
            row_updates.step(self, eager)
        elif not _core.update(self, _ROWS[type(self)], closure is not None):
            eager(self)
        return loss

    return step


def _is_plain(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if type(optimizer) not in _KINDS or has_step_hooks(optimizer):
        return False
    if (args or kwargs) and len(args) + len(kwargs) > (1 if args else "closure" in kwargs):
        return False
    attributes = optimizer.__dict__  # GradScaler leaves these for a fused optimizer
    return attributes.get("grad_scale") is None and attributes.get("found_inf") is None


def install() -> None:
    """torch wraps a class's `step` when it makes the first instance, so ours is added at that moment."""
    steps = [kind.step for kind in _KINDS]
    add_hooks, eager_zero_grad = Optimizer.profile_hook_step, Optimizer.zero_grad

    @functools.wraps(add_hooks)
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        return _fusing(add_hooks(func)) if func in steps else add_hooks(func)

    @functools.wraps(eager_zero_grad)
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if is_dynamo_compiling() or not (set_to_none and _core.zero_grad(self)):
            eager_zero_grad(self, set_to_none)

    Optimizer.profile_hook_step = staticmethod(profile_hook_step)  # type: ignore[method-assign]
    Optimizer.zero_grad = zero_grad  # type: ignore[method-assign]
    for kind in _KINDS:
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = _fusing(kind.step)
