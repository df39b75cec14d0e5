"""Draws dropout's masks in the core, if that gives what this build of torch would draw."""

import functools

import torch
from torch import Tensor

from wholestep import _core

_FEWEST_ELEMENTS = 1024  # that repay copying the generator's state


@functools.cache
def _is_eagers(dtype: torch.dtype) -> bool:
    """Some builds give the work to MKL, which has a stream of its own."""
    ours, eagers = (torch.Generator().manual_seed(1) for _ in range(2))
    for shape in (3, 401), (70, 1000):
        mask, wanted = (torch.empty(shape, dtype=dtype, device="cpu").t() for _ in range(2))
        torch.empty(1, device="cpu", dtype=torch.float32).uniform_(generator=ours)
        torch.empty(1, device="cpu", dtype=torch.float32).uniform_(generator=eagers)
        if not (
            _core.draw_mask(mask, 0.7, ours) and torch.equal(mask, wanted.bernoulli_(0.7, generator=eagers))
        ):
            return False
    return torch.equal(ours.get_state(), eagers.get_state())


def draw(mask: Tensor, chance: float, generator: torch.Generator) -> bool:
    """False if PyTorch must."""
    is_worthwhile = mask.numel() >= _FEWEST_ELEMENTS and mask.is_cpu and _is_eagers(mask.dtype)
    return is_worthwhile and _core.draw_mask(mask, chance, generator)
