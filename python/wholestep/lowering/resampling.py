"""Nearest and linear upsampling, one axis at a time."""

from collections.abc import Iterator, Sequence

import torch

from wholestep.ir import Unsupported, Value, resized
from wholestep.lowering.table import Call, Scalar, known, rule, widened_float

_LARGEST_EXACT_FACTOR = 32  # beyond it, eager's float32 positions may round down into the sample before


def _resized_axes(
    x: Value, sizes: Sequence[int], scales: Sequence[Scalar | None]
) -> Iterator[tuple[int, int, tuple[float, float]]]:
    """Each axis, its new size, and how far apart the new samples lie in the old ones, as a fraction."""
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        spacing = (1, known(scale)) if scale is not None and known(scale) > 0 else (x.shape[axis], size)
        if size == x.shape[axis] and spacing[0] != spacing[1]:
            raise Unsupported("eager's kernels disagree on a scale that leaves the size unchanged")
        if size != x.shape[axis]:
            yield axis, size, spacing


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def upsample_nearest(call: Call, x: Value, sizes: Sequence[int], *scales: Scalar | None) -> Value:
    graph = call.graph
    for axis, size, fraction in _resized_axes(x, sizes, scales):
        old, spacing = x.shape[axis], fraction[0] / fraction[1]
        if size == 2 * old and spacing != 0.5:
            raise Unsupported("eager's kernels disagree on a scale that happens to double the size")
        if size % old == 0 and size // old <= _LARGEST_EXACT_FACTOR and spacing == old / size:
            repeated = x.unsqueeze(axis + 1)
            x = repeated.expand(resized(repeated.shape, axis + 1, size // old)).reshape(
                resized(x.shape, axis, size)
            )
        elif x.dtype == torch.float64 and (old % size or spacing != old / size):
            raise Unsupported("eager's float64 kernels disagree on how a position is rounded")
        else:
            positions = graph.iota(size, axis, x.rank).cast(torch.float32) * graph.ratio(
                *fraction, torch.float32
            )
            x = graph.gather(x, axis, positions.cast(torch.int64).apply("minimum", old - 1))
    return x


@rule("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
def upsample_linear(
    call: Call, x: Value, sizes: Sequence[int], align_corners: bool, *scales: Scalar | None
) -> Value:
    graph, x = call.graph, widened_float(x)
    for axis, size, spacing in reversed(list(_resized_axes(x, sizes, scales))):
        last = x.shape[axis] - 1
        steps = graph.iota(size, axis, x.rank).cast(x.dtype)
        if align_corners:
            positions = steps * (graph.ratio(last, size - 1, x.dtype) if size > 1 else 0)
        else:
            positions = ((steps + 0.5) * graph.ratio(*spacing, x.dtype) - 0.5).apply("maximum", 0)
        below = positions.cast(torch.int64).apply("minimum", last)
        above = (below + 1).apply("minimum", last)
        share = (positions - below.cast(x.dtype)).apply("minimum", 1)
        x = graph.gather(x, axis, below) * (1 - share) + graph.gather(x, axis, above) * share
    return x
