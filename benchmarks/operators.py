#!/usr/bin/env python3
"""Time every native operator alone, compiled, beside eager PyTorch: `operators.py [PART_OF_A_NAME...]`.

An operator gets about 260,000 elements. A whole run ends with the rules that no call here reached.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from timing import best_seconds
from torch.utils._python_dispatch import TorchDispatchMode

import wholestep
from wholestep.lowering.table import RULES

Call = tuple[str, Callable[[], object]]
ROWS, COLUMNS, ROUNDS = 512, 512, 40

FUNCTIONS = """sqrt rsqrt reciprocal exp expm1 exp2 log log1p log2 log10 logit sin cos tan asin acos atan sinh
    cosh tanh asinh atanh sigmoid erf lgamma digamma"""
UNARY = """neg abs sign sgn floor ceil trunc round frac nan_to_num isnan isinf isposinf isneginf logical_not
    tril triu clone trace zeros_like ones_like diagonal_copy"""
BINARY = """add sub rsub mul div maximum minimum fmax fmin clamp_min clamp_max eq ne lt le gt ge logical_and
    logical_or logical_xor dist mm"""
BINARY_FUNCTIONS = "pow remainder fmod floor_divide atan2 logaddexp xlogy"
BITWISE = "and or xor left_shift right_shift"
ACTIVATIONS = """relu leaky_relu elu celu gelu silu mish softplus logsigmoid glu hardtanh hardsigmoid
    hardswish hardshrink softshrink"""
LOSSES = """mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits"""
OF_ALL = "sum mean prod max min any all count_nonzero"
ALONG_AXIS = f"""{OF_ALL} nansum amax amin argmax argmin aminmax logsumexp var std var_mean std_mean norm
    cumsum cumprod softmax log_softmax sort"""


def pointwise() -> Iterator[Call]:
    for dtype in (torch.float32, torch.float64):
        x, y = torch.rand(2, ROWS, COLUMNS, dtype=dtype).mul(0.98).add(0.01)
        yield from ((f"{name} {dtype}", partial(getattr(torch, name), x)) for name in FUNCTIONS.split())
        for name in BINARY_FUNCTIONS.split():
            yield f"{name} {dtype}", partial(getattr(torch, name), x * 9, y)
        yield f"acosh {dtype}", partial(torch.acosh, x + 1)
        yield f"xlog1py {dtype}", partial(torch.special.xlog1py, x, y)
    x, y, z = torch.randn(3, ROWS, COLUMNS)
    yield from ((name, partial(getattr(torch, name), x)) for name in UNARY.split())
    yield from ((name, partial(getattr(torch, name), x, y)) for name in BINARY.split())
    yield from ((name, partial(getattr(F, name), x)) for name in ACTIVATIONS.split())
    yield from ((name, partial(getattr(F, name), x.sigmoid(), y.sigmoid())) for name in LOSSES.split())
    for name in ("addcmul", "addcdiv", "lerp", "clamp", "addmm"):
        yield name, partial(getattr(torch, name), x, y, z)
    yield "where", partial(torch.where, x > 0, y, z)
    yield "masked_fill", partial(torch.masked_fill, x, y > 0, 1)
    yield "threshold", partial(F.threshold, x, 0.1, 2)
    yield "prelu", partial(F.prelu, x, y[0])
    yield "to", partial(x.to, torch.float64)
    i, j = torch.randint(1, 50, (2, ROWS, COLUMNS))
    yield from ((name, partial(getattr(torch, f"bitwise_{name}"), i, j)) for name in BITWISE.split())
    yield "not", partial(torch.bitwise_not, i)
    for name in ("mul", "remainder", "floor_divide"):
        yield f"{name} {i.dtype}", partial(getattr(torch, name), i * 1000, j)
    u, v = torch.randn(2, ROWS, COLUMNS, dtype=torch.complex64)
    yield from ((f"{name} {u.dtype}", partial(getattr(torch, name), u, v)) for name in ("mul", "div", "mm"))
    yield from ((f"{name} {u.dtype}", partial(getattr(torch, name), u)) for name in ("abs", "exp", "sum"))


def reductions() -> Iterator[Call]:
    x = torch.randn(ROWS, COLUMNS).mul(0.01).add(1)
    yield from ((name, partial(getattr(torch, name), x)) for name in OF_ALL.split())
    for axis in (0, 1):
        for name in ALONG_AXIS.split():
            yield f"{name} along {axis}", partial(getattr(torch, name), x, dim=axis)
        yield f"topk along {axis}", partial(torch.topk, x, 8, axis)
    yield "cross_entropy", partial(F.cross_entropy, x, torch.randint(COLUMNS, (ROWS,)))
    yield "cdist", partial(torch.cdist, x[:24], x[24:48])
    yield "dot", partial(torch.dot, x.view(-1), x.view(-1))
    yield "mv", partial(torch.mv, x, x[0])
    yield "addmv", partial(torch.addmv, x[1], x, x[0])
    yield "cross", partial(torch.linalg.cross, *torch.randn(2, 1 << 16, 3))
    stacked = x.view(-1, 64, 64)
    yield "bmm", partial(torch.bmm, stacked, stacked)
    yield "baddbmm", partial(torch.baddbmm, stacked, stacked, stacked)
    yield "addbmm", partial(torch.addbmm, stacked[0], stacked, stacked)
    yield "attention", partial(F.scaled_dot_product_attention, *[x.view(4, 8, 128, 64)] * 3)


def movements() -> Iterator[Call]:
    x, y = torch.randn(2, ROWS, COLUMNS)
    rows, index = torch.randperm(ROWS), torch.randint(COLUMNS, (ROWS, COLUMNS))
    yield from ((name, partial(getattr(torch, name), [x, y], 1)) for name in ("cat", "stack"))
    yield from ((name, partial(getattr(torch, name), x, [1])) for name in ("flip", "roll"))
    yield "repeat", partial(x.repeat, 2, 2)
    yield "diag_embed", partial(torch.diag_embed, x[0])
    yield "slice_scatter", partial(torch.slice_scatter, x, y[:100], 0, 0, 100)
    yield "select_scatter", partial(torch.select_scatter, x, y[0], 0, 3)
    yield "gather", partial(torch.gather, x, 1, index)
    yield from ((name, partial(getattr(x, name), 1, index, y)) for name in ("scatter", "scatter_add"))
    yield "scatter_reduce", partial(x.scatter_reduce, 1, index, y, "amax")
    yield "index", partial(x.__getitem__, rows)
    yield "index_put", partial(x.index_put, [rows], y)
    yield "index_select", partial(x.index_select, 0, rows)
    yield "index_fill", partial(x.index_fill, 0, rows[:100], 1)
    yield from ((name, partial(getattr(x, name), 0, rows, y)) for name in ("index_add", "index_copy"))
    yield "embedding", partial(F.embedding, rows, x)
    yield "embedding_bag", partial(F.embedding_bag, rows.view(-1, 8), x)
    yield "full", partial(torch.full, x.shape, 2.0)
    yield "eye", partial(torch.eye, ROWS)
    yield "arange", partial(torch.arange, x.numel())
    yield "linspace", partial(torch.linspace, 0, 1, x.numel())


def layers() -> Iterator[Call]:
    for sizes, linear in (([1024], "linear"), ([32, 32], "bilinear"), ([4, 16, 16], "trilinear")):
        x, rank = torch.randn(16, 16, *sizes), len(sizes)
        weight = torch.randn(16, 16, *[3] * rank)
        for name in (f"conv{rank}d", f"conv_transpose{rank}d"):
            yield name, partial(getattr(F, name), x, weight, padding=1)
        for name in ("max", "avg", "adaptive_max", "adaptive_avg"):
            yield f"{name}_pool{rank}d", partial(getattr(F, f"{name}_pool{rank}d"), x, 2)
        for mode in ("constant", "reflect", "replicate"):
            yield f"pad{rank}d {mode}", partial(F.pad, x, [1, 1] * rank, mode)
        for mode in ("nearest", linear):
            yield f"interpolate{rank}d {mode}", partial(F.interpolate, x, scale_factor=2, mode=mode)
    x = torch.randn(16, 16, 32, 32)
    for name in ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "unfold", "group_norm"):
        yield name, partial(getattr(F, name), x, 2)
    yield "fold", partial(F.fold, F.unfold(x, 2), (32, 32), 2)
    yield "batch_norm", partial(F.batch_norm, x, None, None, training=True)
    yield "layer_norm", partial(F.layer_norm, x, [32, 32])
    yield "weight_norm", partial(torch._weight_norm, x, x[:, :1, :1, :1].clone())
    for kind in (torch.nn.LSTM, torch.nn.GRU):
        yield kind.__name__, partial(kind(128, 128), x.view(64, 32, 128))


class Reached(TorchDispatchMode):
    """Notes the names of the operators that eager runs."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


def main() -> None:
    torch.set_grad_enabled(False)
    wanted, reached, ratios = sys.argv[1:], Reached(), {}
    print(f"{'':32}{'ours, µs':>10}{'eager':>10}{'ratio':>8}")
    for name, call in (*pointwise(), *reductions(), *movements(), *layers()):
        if wanted and not any(part in name for part in wanted):
            continue
        with reached:
            call()
        ours, eager = best_seconds(
            [wholestep.compile(lambda call=call: call(), fullgraph=True), call], ROUNDS
        )
        ratios[name] = eager / ours
        print(f"{name:32}{ours * 1e6:10.1f}{eager * 1e6:10.1f}{eager / ours:8.2f}", flush=True)
    slower = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items() if ratio < 0.9)
    print(f"Geometric mean of {len(ratios)}: {geometric_mean(ratios.values()):.2f}")
    print(f"Below 0.9: {slower or 'none'}")
    if not wanted:
        forward = {name.split(".")[0] for name in RULES if "_foreach_" not in name and "backward" not in name}
        print("Not reached:", *sorted(forward - reached.names))


if __name__ == "__main__":
    main()
