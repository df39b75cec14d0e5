#!/usr/bin/env python3
"""Time single convolutions and products on one thread, in GFLOP/s: compiled, by oneDNN's own primitives, and
in eager PyTorch.

All get images with channels last. A rate counts the multiplications of the plain sums, so Winograd's method
can exceed the processor's peak. A compiled float32 product is generated code, since no update follows it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onednn_peer
import torch
import torch.nn.functional as F
from timing import best_seconds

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
# Batch, inputs and outputs of a linear layer.
PRODUCTS = [
    (64, 32, 64),
    (8, 2048, 1024),
    (32, 784, 256),
    (256, 128, 512),
    (512, 768, 3072),
    (256, 2048, 2048),
]
ROUNDS = 30


def rates(operation: Callable[[], torch.Tensor], primitive: Callable[[], object], multiply_adds: int) -> str:
    """The best of several calls, taken in turns."""
    sides = [wholestep.compile(lambda: operation(), fullgraph=True), primitive, operation]
    best = best_seconds(sides, ROUNDS)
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
    pairs = zip(operations, onednn_peer.convolutions(x, weight, y, stride), strict=True)
    return " | ".join(rates(*pair, y.numel() * inputs * 9) for pair in pairs)


def time_linear(batch: int, inputs: int, outputs: int, dtype: torch.dtype) -> str:
    x, weight, y = (
        torch.randn(shape, dtype=dtype) for shape in [(batch, inputs), (outputs, inputs), (batch, outputs)]
    )
    pairs = [(x, weight.T), (y, weight), (y.T, x)]
    return " | ".join(
        rates(partial(torch.mm, *pair), onednn_peer.product(*pair), x.numel() * outputs) for pair in pairs
    )


def main() -> None:
    torch.set_num_threads(1)
    print("wholestep / oneDNN / eager: forward | input's gradient | weight's gradient")
    for layer in LAYERS:
        print(f"{layer!s:34}{time_layer(*layer)}", flush=True)
    for dtype in (torch.float32, torch.bfloat16):
        try:
            for shape in PRODUCTS:
                print(f"{dtype!s:15}{shape!s:19}{time_linear(*shape, dtype)}", flush=True)
        except NotImplementedError:
            print(f"oneDNN has no {dtype} product on this processor")


if __name__ == "__main__":
    main()
