"""Tells a rounding difference from a fault.

No fixed tolerance can: Adam turns the noise on a zero gradient into a whole update, and `sign` flips near
zero. So where a result is outside a tight tolerance, PyTorch computes it again with its rounding errors
exaggerated, and each element may then differ by a few times what that moved it.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep.backends import cuda
from wholestep.backends.interpreter import NodeFailed
from wholestep.ir import HALVES, POINTWISE
from wholestep.torch_internals import DispatchMode, Operator, operator_name, schema

MOST_JITTERED_RUNS = 8

_RTOL = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_JITTER = {torch.float64: 2**-47, torch.float32: 2**-18, torch.float16: 2**-9, torch.bfloat16: 2**-6}
_TF32_JITTER = 2**-9
_LAST_PLACES = 2
_MARGIN = 4
_SAMPLED_ELEMENTS = 4093

# A sum's error is that of summing slightly different terms. Other functions err by a share of their result.
# Operators that round nothing stay exact, since `x == x.max()` and the like depend on it.
_SUMS = re.compile(
    r"mm$|mv$|matmul|dot|linear$|conv|sum|mean|avg|norm(_|$)|softmax|attention|rnn|_loss|^var|^std"
)
_ROUNDED_PRIMITIVES = "|".join(name for name, row in POINTWISE.items() if row.rounds)
_ROUNDS = re.compile(rf"^({_ROUNDED_PRIMITIVES}|[gs]?[ei]lu|softplus)(_backward)?$")


class Jitter(DispatchMode):
    """Exaggerates rounding errors. Runs 0 and 1 err in opposite directions, as do 2 and 3, and so on."""

    def __init__(self, run: int) -> None:
        super().__init__()
        self._generator_on = functools.cache(lambda device: torch.Generator(device).manual_seed(run // 2))
        self._sign = -1 if run % 2 else 1

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = "" if schema(func).is_mutable else operator_name(func)[1]
        if _SUMS.search(name):
            # Later vectors are left alone, since batch norm writes to its own.
            args = [
                self._shaken(x, 0, _jitter_of(x, is_product=name.endswith("mm")))
                if _is_roundable(x) and (not at or x.dim() > 1)
                else x
                for at, x in enumerate(args)
            ]
        if name == "_to_copy" and _is_roundable(args[0]) and (dtype := (kwargs or {}).get("dtype")) in HALVES:
            args = [
                self._shaken(args[0], 0, torch.finfo(dtype).eps / 2),
                *args[1:],
            ]  # it may round the other way
        result = func(*args, **(kwargs or {}))
        # Only towards zero, so that a sigmoid stays below 1.
        return (
            self._shaken(result, -1, _JITTER[result.dtype])
            if _ROUNDS.match(name) and _is_roundable(result)
            else result
        )

    def _shaken(self, tensor: Tensor, bias: int, size: float) -> Tensor:
        device = tensor.device if tensor.is_cuda else torch.device("cpu")
        noise = torch.rand(
            tensor.shape, generator=self._generator_on(device), dtype=torch.float32, device=device
        )
        noise = ((2 * noise - 1) * self._sign + bias).to(tensor.device, torch.float64)
        return torch.empty_like(tensor).copy_(tensor * (1 + size * noise))


def _jitter_of(tensor: Tensor, *, is_product: bool) -> float:
    in_tf32 = is_product and tensor.is_cuda and tensor.dtype == torch.float32 and cuda.uses_tf32()
    return _TF32_JITTER if in_tf32 else _JITTER[tensor.dtype]


def _is_roundable(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _JITTER and value.layout == torch.strided


class Tolerance(NamedTuple):
    """With neither, a tensor is allowed a small share of how much it changed, and its last two places."""

    rtol: float | None = None
    atol: float | None = None


def _sample(sizes: Tensor) -> Tensor:
    return sizes.flatten()[:: sizes.numel() // _SAMPLED_ELEMENTS | 1]


def _typical(sizes: Tensor) -> float:
    return _sample(sizes).median().item() if sizes.numel() else 0.0


def _typical_if_moved(change: Tensor) -> float:
    sample = _sample(change)
    return _typical(sample if sample.all() else change[change > 0])


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.double()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    gap = (_widened(a) - _widened(b) if a.is_floating_point() else (a.long() - b.long()).double()).abs_()
    if not gap.sum().isnan():
        return gap
    return gap.nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _allowance(
    want: Tensor, before: Tensor | None, tolerance: Tolerance, jittered: Sequence[Tensor]
) -> Tensor:
    """For each element."""
    size = _widened(want).abs().nan_to_num_(0, 0)
    usual = chosen = size.new_zeros(()).expand_as(size)
    if want.is_floating_point():
        change = size if before is None else _distance(want, before).nan_to_num(0, 0)
        limits = torch.finfo(want.dtype)
        usual = _RTOL.get(want.dtype, limits.eps) * (change + _typical_if_moved(change))
        chosen = usual = usual + _LAST_PLACES * limits.eps * size + limits.tiny
        if tolerance != Tolerance():
            chosen = (tolerance.atol or 0) + (tolerance.rtol or 0) * size
    if not jittered:
        return chosen
    moved = torch.stack([_distance(want, other) for other in jittered]).amax(0)
    moved = _MARGIN * moved.clamp(min=_typical(moved))  # where all is noise, some is small by chance
    return torch.where(moved > usual, moved.maximum(chosen), chosen)


def comparable(tensor: Tensor) -> Tensor:
    """The same values as a dense real tensor on the CPU. It may share the original's memory."""
    tensor = tensor.detach().to_dense().cpu()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def difference(
    want: Tensor,
    got: Tensor,
    before: Tensor | None = None,
    jittered: Sequence[Tensor] = (),
    tolerance: Tolerance = Tolerance(),  # noqa: B008
) -> str | None:
    """How `got` differs from `want` by more than rounding explains, if it does. All are `comparable`.

    `before` is what the tensor held before the step, and `jittered` what it held after each `Jitter` run.
    """
    if torch.equal(want, got):
        return None
    gap, allowed = _distance(want, got), _allowance(want, before, tolerance, jittered)
    if not (wrong := gap > allowed).any():
        return None
    at = tuple(int(i) for i in torch.unravel_index(gap.masked_fill(~wrong, 0).argmax(), want.shape))
    lines = [
        f"{int(wrong.sum()):,} of {want.numel():,} elements differ, by up to {gap[at].item():.3g}"
        f" where {allowed[at].item():.3g} is allowed",
        f"{f'at {list(at)}: ' if at else ''}compiled {got[at].item():.9g}, eager {want[at].item():.9g}",
    ]
    if before is not None and (change := _distance(want, before)[at].item()):
        lines.append(
            f"that is {gap[at].item() / change:.1%} of this step's change, from {before[at].item():.9g}"
        )
    return "\n".join(lines)


class Reference:
    """PyTorch's values for some nodes of a graph. `compute` gives them, and again under `Jitter`."""

    def __init__(
        self, compute: Callable[[], dict[int, Tensor]], values: dict[int, Tensor] | None = None
    ) -> None:
        self._compute = compute
        self.values = compute() if values is None else values
        self._jittered: list[dict[int, Tensor]] = []

    def difference(self, id: int, got: Tensor, before: Tensor | None = None) -> str | None:
        while found := difference(self.values[id], got, before, [x[id] for x in self._jittered]):
            if len(self._jittered) == MOST_JITTERED_RUNS:
                break
            with Jitter(len(self._jittered)):
                try:
                    self._jittered.append(self._compute())
                except NodeFailed:
                    self._jittered.append(self.values)
        return found
