"""The step as a CUDA graph that is captured by hand, the way PyTorch's manual describes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributions import Distribution

WARM_UP_CALLS = 3


class HandCaptured:
    def __init__(self, step: Callable[..., Any], optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self.step, self.calls, self.graph = step, 0, torch.cuda.CUDAGraph()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if "capturable" in group:
                    group["capturable"] = True

    def __call__(self, *batch: torch.Tensor) -> torch.Tensor:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            return self.warm_up(batch)
        if self.calls == WARM_UP_CALLS + 1:
            self.capture(batch)
        for fixed, given in zip(self.batch, batch, strict=True):
            fixed.copy_(given)
        self.graph.replay()
        return self.loss

    def warm_up(self, batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = self.step(*batch)
        torch.cuda.current_stream().wait_stream(side)
        return loss

    def capture(self, batch: tuple[torch.Tensor, ...]) -> None:
        self.batch = [tensor.clone() for tensor in batch]
        Distribution.set_default_validate_args(False)  # validating reads values, which a capture forbids
        try:
            with torch.cuda.graph(self.graph):
                self.loss = self.step(*self.batch)
        finally:
            Distribution.set_default_validate_args(True)
