#!/usr/bin/env python3
"""Time single convolutions and products on one thread, compiled and in eager PyTorch, in GFLOP/s.

Eager's convolutions are oneDNN's, and both sides get images with channels last. A rate counts the
multiplications of the plain sums, so Winograd's method can exceed the processor's peak.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import wholestep

# Images, channels in and out, height and width, and stride, of 3 x 3 layers.
LAYERS = [
    (8, 512, 512, 7, 1),
    (4, 64, 64, 56, 1),
    (16, 16, 32, 32, 2),
    (16, 16, 16, 32, 1),
    (1, 16, 32, 14, 1),
    (16, 3, 16, 32, 1),
    (32, 1, 16, 28, 1),
]
# Batch, inputs and outputs of x @ w.T.
PRODUCTS = [(64, 32, 64), (8, 2048, 1024), (32, 784, 256), (256, 128, 512), (1024, 1024, 1024)]
ROUNDS = 30


def rates(operation: Callable[[], torch.Tensor], multiply_adds: int) -> str:
    """The best of several calls, taken in turns."""
    sides = [wholestep.compile(lambda: operation(), fullgraph=True), operation]
    best = [float("inf")] * 2
    for _ in range(ROUNDS):
        for number, side in enumerate(sides):
            began = time.perf_counter()
            side()
            best[number] = min(best[number], time.perf_counter() - began)
    return " / ".join(f"{2e-9 * multiply_adds / seconds:3.0f}" for seconds in best)


def time_layer(images: int, inputs: int, outputs: int, size: int, stride: int) -> str:
    x = torch.randn(images, inputs, size, size).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(outputs, inputs, 3, 3).contiguous(memory_format=torch.channels_last)
    forward = partial(F.conv2d, x, weight, None, stride, 1)
    y = forward()

    def gradient(number: int) -> torch.Tensor:
        wanted = [number == 0, number == 1, False]
        options = [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(y, x, weight, None, *options, wanted)[number]

    operations = [forward, partial(gradient, 0), partial(gradient, 1)]
    return " | ".join(rates(operation, y.numel() * inputs * 9) for operation in operations)


def main() -> None:
    torch.set_num_threads(1)
    print("wholestep / eager: forward | input's gradient | weight's gradient")
    for layer in LAYERS:
        print(f"{layer!s:24}{time_layer(*layer)}", flush=True)
    for shape in PRODUCTS:
        x, weight = torch.randn(shape[:2]), torch.randn(shape[:0:-1])
        print(f"{shape!s:24}{rates(partial(F.linear, x, weight), x.numel() * shape[2])}", flush=True)


if __name__ == "__main__":
    main()
