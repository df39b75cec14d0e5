"""Calls of every native operator: PyTorch's own samples, edge values, and the overloads that those miss.

WHOLESTEP_FUZZ=1 takes every sample, where a normal run takes a few of each operator's.
"""

import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.testing._internal import common_methods_invocations as pytorch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.eager import EXHAUSTIVE

aten = torch.ops.aten

FAMILIES = {
    "arithmetic": """add sub rsub __rsub__ mul div __rdiv__ floor_divide remainder __rmod__ fmod addcmul
        addcdiv lerp neg abs sign sgn pow __rpow__ square maximum minimum fmax fmin clamp clamp_min clamp_max
        nan_to_num floor ceil trunc round frac""",
    "functions": """sqrt rsqrt reciprocal exp expm1 exp2 log log1p log2 log10 sin cos tan tanh sigmoid erf
        sinh cosh asinh acosh atanh logit xlogy special.xlog1py logaddexp lgamma digamma asin acos
        atan atan2""",
    "masks": """eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or
        logical_xor logical_not isnan isinf isfinite isposinf isneginf where masked_fill tril triu
        bitwise_left_shift bitwise_right_shift""",
    "products": """mm bmm addmm baddbmm addbmm mv addmv dot vdot matmul outer einsum cross nn.linear""",
    "activations": """nn.relu nn.relu6 nn.threshold nn.leaky_relu nn.prelu nn.elu nn.selu nn.celu nn.gelu
        nn.silu nn.softplus nn.mish nn.logsigmoid nn.glu nn.hardtanh nn.hardsigmoid nn.hardswish nn.hardshrink
        nn.softshrink nn.softsign""",
    "reductions": """sum nansum mean count_nonzero trace cumsum cumprod prod any all amax amin max min argmax
        argmin aminmax logsumexp var std var_mean std_mean linalg.vector_norm dist sort topk nn.normalize""",
    "losses": """softmax log_softmax _softmax_backward_data torch.ops.aten._safe_softmax.default nn.mse_loss
        nn.l1_loss nn.huber_loss nn.smooth_l1_loss nn.soft_margin_loss nn.binary_cross_entropy nn.kl_div
        nn.binary_cross_entropy_with_logits nn.nll_loss nn.cross_entropy nn.cosine_similarity
        nn.pairwise_distance cdist""",
    "creation": """zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor
        eye arange linspace clone double long bool fill zero_""",
    "joins": """cat stack repeat flip roll constant_pad_nd nn.pad diagonal_copy diag_embed slice_scatter
        select_scatter nn.pixel_shuffle nn.pixel_unshuffle nn.channel_shuffle nn.upsample_nearest
        nn.upsample_bilinear nn.interpolate nn.unfold""",
    "indexing": """gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill
        index_put __getitem__ take_along_dim nn.embedding nn.embedding_bag""",
    "convolution": """nn.conv1d nn.conv2d nn.conv_transpose1d nn.conv_transpose2d nn.max_pool1d nn.max_pool2d
        nn.avg_pool1d nn.avg_pool2d nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d
        nn.adaptive_max_pool1d nn.adaptive_max_pool2d""",
    "volumes": """nn.conv3d nn.conv_transpose3d nn.max_pool3d nn.avg_pool3d nn.adaptive_avg_pool3d
        nn.adaptive_max_pool3d""",
    "complex": """complex polar conj conj_physical resolve_conj real imag angle view_as_real view_as_complex
        fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.rfft2 fft.irfft2 fft.fftshift""",
    "normalization": """nn.layer_norm nn.group_norm nn.batch_norm nn.instance_norm nn.rms_norm
        _native_batch_norm_legit""",
}
_NO_NATIVE_FORM = {"area", "bicubic", "nearest-exact", "prod", "decimals_0", "decimals_3"}
_NO_NATIVE_FORM |= {"decimals_neg_3", "replicate_negative"}


@dataclass
class Sample:
    name: str
    function: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)
    orders: int = 2  # of the derivatives that eager has
    in_place: Callable | None = None

    def __repr__(self):
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (self.args, self.kwargs))
        return f"{self.name}{shown}"

    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(x)]


def _few(samples, count):
    """Seeded, and from among those with elements, but for one."""
    if EXHAUSTIVE:
        return samples
    random.Random(0).shuffle(samples)
    full = [sample for sample in samples if all(x.numel() for x in sample.tensors())]
    return full[:count] + [sample for sample in samples if not any(sample is x for x in full)][:1]


def pytorch_samples(family, dtype, count):
    names = {name.replace("nn.", "nn.functional.") for name in FAMILIES[family].split()}
    infos = [info for info in pytorch.op_db if info.name in names]
    assert {info.name for info in infos} == names
    for info in infos:
        if dtype not in info.supported_dtypes("cpu") or info.variant_test_name in _NO_NATIVE_FORM:
            continue
        orders = 0
        if (
            (dtype.is_floating_point or dtype.is_complex)
            and info.supports_autograd
            and dtype in info.supported_backward_dtypes("cpu")
        ):
            orders = 2 if info.supports_gradgrad else 1
        torch.manual_seed(0)
        samples = [
            Sample(info.full_name, info.op, (x.input, *x.args), x.kwargs, orders, info.inplace_variant)
            for x in info.sample_inputs_func(info, "cpu", dtype, orders > 0)
            # Normalising one or two elements magnifies eager's own rounding by up to 1 / sqrt(eps).
            if family != "normalization" or x.input.numel() not in (1, 2)
        ]
        yield from _few(samples, count)


def foreach_samples(dtype):
    def tensors():
        return [torch.rand(shape, dtype=dtype).add(0.5).requires_grad_() for shape in ((3, 2), (), (5,))]

    torch.manual_seed(0)
    unary = """abs ceil clone cos cosh erf exp expm1 floor frac lgamma log log10 log1p log2 max neg norm
        reciprocal round rsqrt sigmoid asin acos atan sign sin sinh sqrt tan tanh trunc zero"""
    binary = "add sub mul div pow clamp_min clamp_max maximum minimum"
    calls = [(name, tensors()) for name in unary.split()]
    calls += [(name, tensors(), y) for name in binary.split() for y in (tensors(), 0.75, [1, 0.5, 2.5])]
    calls += [(name, tensors(), torch.tensor(0.3)) for name in ("mul", "div")]
    for name in ("addcmul", "addcdiv", "lerp"):
        calls += [
            (name, tensors(), tensors(), *([] if name == "lerp" else [tensors()]), w)
            for w in (0.1, [1, 0.7, 0])
        ]
    calls += [("copy", tensors(), tensors()), ("pow", 0.9, tensors()), ("norm", tensors(), math.inf)]
    for name, *args in calls:
        if not hasattr(aten, f"_foreach_{name}"):  # in an older torch
            continue
        in_place = getattr(torch, f"_foreach_{name}_", None) if isinstance(args[0], list) else None
        function = getattr(torch, f"_foreach_{name}", None) or getattr(aten, f"_foreach_{name}")
        orders = 0 if name in ("copy", "zero", "max", "addcdiv") else 1  # eager has none, or a faulty one
        yield Sample(f"_foreach_{name}", function, tuple(args), {}, orders, in_place)


def _random(*shape, dtype):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def _unscale(grads, found, inverse):
    grads, found = [grad.clone() for grad in grads], found.clone()
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, inverse)
    return grads, found


def _update_scale(scale, streak, found):
    streak = streak.clone()
    return torch._amp_update_scale_(scale.clone(), streak, found, 2.0, 0.5, 3), streak


def _recurrent(kind, **options):
    layer = kind(3, 4, **options)
    names = [name for name, _ in layer.named_parameters()]

    def run(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)

    weights = [weight.detach().requires_grad_() for weight in layer.parameters()]
    return Sample(
        f"{kind.__name__}{options}", run, (_random(3, 2, 3, dtype=torch.float32), *weights), orders=1
    )


def other_samples(dtype):
    """What PyTorch's samples leave out."""
    torch.manual_seed(0)
    x = partial(_random, dtype=dtype)
    big = torch.tensor([2**63 - 1, -(2**63) + 1, 2**53 + 1, -(2**60) - 7, 0, 5, -5])
    divisors = torch.tensor([1, -1, 3, -7, 2**40 + 1, -(2**62) - 1, 2**63 - 1])[:, None]
    rows, mask, bits = torch.tensor([2, -1, 0]), torch.tensor([True, False, True]), torch.arange(6)
    shifts = torch.bitwise_left_shift, torch.bitwise_right_shift, operator.lshift, operator.rshift
    counts, patterns = torch.tensor([0, 1, 7, 8, 31, 63, 64, -1])[:, None], torch.arange(1 << 16).short()
    attention, padding = F.scaled_dot_product_attention, torch.tensor([mask.tolist(), [False] * 3])
    calls = [
        *((op, big, divisors) for op in (torch.floor_divide, torch.remainder, torch.fmod)),
        (partial(torch.div, rounding_mode="trunc"), big, divisors),
        (partial(aten.div.Scalar_mode, rounding_mode="floor"), big, -3),
        *((op.Scalar, bits, 5) for op in (aten.floor_divide, aten.fmod, aten.remainder, aten.rsub, aten.add)),
        *((op.Scalar, bits, 3) for op in (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.sub)),
        *((op.Scalar_Tensor, 3, bits + 1) for op in (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)),
        *((op.Scalar, bits, 3) for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)),
        *(
            (op, *pair)
            for op in shifts
            for pair in ((big, counts), (big.int(), 16), (big.byte(), counts.byte()))
        ),
        *((op, -77, counts) for op in shifts[:2]),
        (lambda a: operator.irshift(operator.ilshift(a.clone(), 3), a % 9), big.short()),
        *(
            (lambda a, half=half: aten.view_copy(aten.view_copy(a, half).flip(0), torch.int16), patterns)
            for half in (torch.float16, torch.bfloat16)
        ),
        (lambda a: aten.view_copy(a, torch.bfloat16), patterns.view(torch.float16)),
        (lambda a: aten.view_copy(a, torch.int32) & -(1 << 16), x(3, 5).detach().float()),
        (aten.remainder.Scalar_Tensor, 7, bits + 1),
        (aten.native_dropout_backward, x(2, 3).detach(), mask.expand(2, 3), 1.25),
        (torch.gt, torch.tensor([1, 200], dtype=torch.uint8), 300),
        (torch.eq, torch.tensor([0.1, 0.2]).bfloat16(), 0.1),
        (aten.xlogy.Scalar_Self, 2.0, x(3).detach().abs().requires_grad_()),
        (aten.xlogy.Scalar_Other, x(3), 2.0),
        (torch._is_all_true, mask),
        (torch._is_any_true, mask),
        (partial(torch.any, dim=()), padding),
        (partial(torch.all, dim=(0, 1)), padding),
        (partial(torch.all, dim=1), padding),
        (torch.count_nonzero, bits),
        (torch.eye, 3),
        (torch.arange, 5),
        (torch.arange, 2, 5),
        (torch.prod, x(3, 3)),
        (torch.clamp_max, x(3), 0.5),
        (torch.pow, 2.0, x(3)),
        (lambda a, b: a.clone().fill_(b), x(3), x()),
        (lambda a, b: a.clone().copy_(b), x(2, 3), x(3)),
        (lambda a, b: a.masked_fill(mask, b), x(2, 3), x()),
        (lambda a: a[1, ::2], x(2, 5)),
        (lambda a: (a[rows, :, rows[:, None]], a[:, rows, rows]), x(3, 4, 3)),
        (lambda a, b: _assigned(a, (rows[1:], slice(None), rows[:2]), b), x(3, 4, 3), x(2, 1)),
        (lambda a: _assigned(a, (slice(None), mask), 0.5), x(2, 3)),
        (lambda a, b: _assigned(a, mask, b), x(3, 2), x(2)),
        (lambda a, b: aten._index_put_impl(a, [rows], b, True), x(3, 2), x(3, 2)),
        (lambda a: a.scatter(1, rows[:, None] % 3, 1.0), x(3, 3)),
        (lambda a: F.embedding(rows % 3, a, padding_idx=2), x(3, 2)),
        (lambda a: F.cross_entropy(a, rows % 3, label_smoothing=0.1, ignore_index=0), x(3, 3)),
        (lambda a: F.cross_entropy(a, (rows % 3).expand(2, 1, 3)), x(2, 3, 1, 3)),
        (lambda a: F.interpolate(a, scale_factor=3), x(1, 2, 3, 2, 2)),
        (lambda a: F.interpolate(a, scale_factor=2), x(1, 2, 3)),
        *(
            (partial(F.pad, pad=(1, 2) * n, mode=mode), x(1, 2, *[3] * n))
            for n in (1, 2, 3)
            for mode in ("reflect", "replicate")
        ),
        (torch._weight_norm, x(3, 4), x(3, 1)),
        (lambda a: F.embedding_bag(rows % 3, a.detach(), bits[:2], mode="sum"), x(3, 2)),
    ]
    first_order = [
        (partial(attention, is_causal=True), x(2, 2, 3, 4), x(2, 2, 5, 4), x(2, 2, 5, 4)),
        (partial(attention, attn_mask=padding, scale=0.3), x(1, 2, 2, 4), x(1, 2, 3, 4), x(1, 2, 3, 4)),
        (partial(attention, enable_gqa=True), x(1, 4, 3, 4), x(1, 2, 3, 4), x(1, 2, 3, 4)),
    ]
    one, streak = torch.ones(1), torch.tensor(2, dtype=torch.int32)
    no_derivative = [
        *(
            (_unscale, [torch.ones(2, 2), torch.tensor([1, worst])], one * 0, one / 4)
            for worst in (2.0, math.inf)
        ),
        *(
            (_update_scale, one * size, streak - less, one * found)
            for size, less, found in ((4, 0, 0), (4, 1, 0), (4, 0, 1), (3e38, 0, 0))
        ),
    ]
    for orders, group in ((2, calls), (1, first_order), (0, no_derivative)):
        for number, (function, *args) in enumerate(group):
            yield Sample(f"call {number} of order {orders}", function, tuple(args), orders=orders)
    if dtype == torch.float32:
        yield _recurrent(torch.nn.LSTM, num_layers=2, bidirectional=True)
        yield _recurrent(torch.nn.LSTM, bias=False, batch_first=True)
        yield _recurrent(torch.nn.GRU)


def complex_samples(dtype):
    """What PyTorch's complex samples leave out: numbers, mixed operands, lazy conjugates and zeros."""
    torch.manual_seed(0)
    z, x = partial(_random, dtype=dtype), partial(_random, dtype=dtype.to_real())
    rows, zeros = torch.tensor([2, 0]), torch.tensor([0, 1j, -2, 3e30 + 4e30j], dtype=dtype)
    overloads = aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.eq, aten.ne
    calls = [
        *((op.Scalar, z(3), number) for op in overloads for number in (2, 0.5 - 2j)),
        *((op, z(2, 3), x(3)) for op in (torch.add, torch.mul, torch.div)),
        (torch.div, x(3), z(3)),
        (lambda a, b: (a.conj() * b, a.mH @ b, a.conj().imag, (a.conj() + 1).conj()), z(3, 3), z(3, 3)),
        (lambda a, b: torch.einsum("bix,iox->box", a, b), z(2, 3, 4), z(3, 2, 4)),
        (lambda a, b: _assigned(a, rows, b), z(3, 2), z(2)),
        (lambda a, b: _assigned(a, (slice(None), 1), b.conj()), z(3, 2), z(3)),
        (lambda a, b: a.clone().fill_(b), z(3), z()),
        (lambda a, b: a.clone().copy_(b), z(2, 3), x(3)),
        (lambda a, b: a.masked_fill(b.real > 0, b), z(2, 3), z()),
        (lambda a: a.scatter(1, rows[:, None], 1j), z(3, 3)),
        (lambda a: (a.sum(), a.mean(), a.norm(), aten.norm.ScalarOpt_dim(a, 1, [0]), a**2), z(3, 3)),
        (lambda a: a[1] * 2, z(3, 2)),
        (lambda a: (a.clone().zero_(), a.clone().fill_(2 - 1j)), z(3)),
        (lambda a, b: a.clone().conj().mul_(b.conj()) * 1, z(3), z(3)),
    ]
    for number, (function, *args) in enumerate(calls):
        yield Sample(f"complex call {number}", function, tuple(args))
    for op in (torch.abs, torch.angle, torch.sgn):
        yield Sample(op.__name__, op, (zeros[:3].clone().requires_grad_(),), orders=1)
    for op, *args in (
        (lambda a, b: aten._index_put_impl(a, [rows], b, True), z(3), z(2)),
        (lambda a, b: (a.slice_scatter(b[None], 0, 1, 2), a.select_scatter(b, 0, 2)), z(3, 2), z(2)),
    ):
        yield Sample("without a derivative", op, tuple(x.detach() for x in args), orders=0)
    yield Sample("extremes", lambda a: (a.abs(), (a + 1) / (a + 2), a.isnan()), (zeros,), orders=0)
    for name in ("add", "sub", "mul", "div"):
        yield Sample(name, getattr(torch, f"_foreach_{name}"), ([z(2), z(3, 1)], [z(2), z(3, 1)]), orders=1)
    for name in ("neg", "norm"):
        yield Sample(name, getattr(torch, f"_foreach_{name}"), ([z(2), z(3, 1)],), orders=1)


_EDGES = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1,
    -1,
    2,
    -2.5,
    3,
    -3,
    6,
    8,
    25,
    -25,
    1e-6,
    1000,
    math.inf,
    -math.inf,
    math.nan,
]


@cache
def _pointwise_functions():
    names = {
        name.replace("nn.", "nn.functional.")
        for family in ("arithmetic", "functions", "activations")
        for name in FAMILIES[family].split()
    }
    infos = [
        info for info in pytorch.op_db if info.name in names and info.variant_test_name not in _NO_NATIVE_FORM
    ]
    unary = {info.name: info.op for info in infos if isinstance(info, pytorch.UnaryUfuncInfo)}
    binary = {info.name: info.op for info in infos if isinstance(info, pytorch.BinaryUfuncInfo)}
    del unary["nn.functional.prelu"], binary["floor_divide"]
    unary["nn.functional.threshold"] = partial(F.threshold, threshold=0.5, value=2.0)
    unary |= {f"pow {power}": partial(torch.pow, exponent=power) for power in (0, 1, 2, 3, -1, -2)}
    unary |= {f"pow {power}": lambda x, power=power: x.abs() ** power for power in (0.5, -0.5, 1.5)}
    unary |= {
        f"{name} between poles": lambda x, name=name: getattr(x + 0.25, name)()
        for name in ("lgamma", "digamma")
    }
    unary |= {"gelu": F.gelu, "gelu tanh": partial(F.gelu, approximate="tanh"), "leaky_relu": F.leaky_relu}
    unary |= {"hardswish": F.hardswish, "clamp": partial(torch.clamp, min=-1, max=2)}
    unary |= {"clamp from": partial(torch.clamp, min=1), "clamp to": partial(torch.clamp, max=1)}
    binary |= {"clamp": lambda x, y: x.clamp(y, torch.ones_like(y))}
    binary |= {"clamp above": lambda x, y: x.clamp(torch.ones_like(y), y)}
    for name in ("maximum", "minimum", "clamp_min", "clamp_max"):
        foreach = getattr(torch, f"_foreach_{name}")
        unary[f"foreach {name}"] = lambda x, foreach=foreach: foreach([x], 1)[0]
        binary[f"foreach {name}"] = lambda x, y, foreach=foreach: foreach([x], [y])[0]
    binary |= {
        loss.__name__: partial(loss, reduction="none")
        for loss in (F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)
    }
    return unary, binary


def edge_samples(dtype):
    """Ties, kinks, NaN and infinity."""
    edges = torch.tensor(_EDGES, dtype=dtype)
    # Whole vectors only: at NaN, some of eager's kernels disagree with their own scalar tails.
    edges, pairs = edges.repeat(4)[:64], torch.cartesian_prod(edges, edges).repeat(2, 1)[:384]
    unary, binary = _pointwise_functions()
    for name, function in unary.items():
        # In float32, eager's GELU of infinity is NaN or not, depending on the size of the tensor.
        points = edges.nan_to_num(math.nan, 9, -9) if (name, dtype) == ("gelu", torch.float32) else edges
        orders = {"nn.functional.hardsigmoid": 1, "lgamma": 1, "digamma": 0}.get(name, 2)
        yield Sample(name, function, (points.clone().requires_grad_(),), orders=orders)
    for name, function in binary.items():
        yield Sample(name, function, tuple(pairs[:, side].clone().requires_grad_() for side in (0, 1)))
    over_rows = [
        torch.amax,
        torch.amin,
        torch.max,
        torch.min,
        torch.argmax,
        torch.argmin,
        torch.aminmax,
        torch.sort,
    ]
    over_rows += [torch.logsumexp, torch.softmax, torch.log_softmax, aten._safe_softmax, torch.var, torch.std]
    reductions = {function.__name__: partial(function, dim=1) for function in over_rows}
    reductions |= {
        f"norm {order}": partial(torch.linalg.vector_norm, ord=order, dim=1) for order in (1, 2, 3, math.inf)
    }
    lacking = {info.name for info in pytorch.op_db if not info.supports_autograd} & {"aminmax"}  # in 2.11
    for name, function in reductions.items():
        yield Sample(name, function, (pairs.clone().requires_grad_(name not in lacking),))
    for function in (torch.max, torch.min, torch.aminmax, torch.prod):
        for row in ([1, 2, 2, 1], [0, 3, 0, 2], [math.nan, 1, math.nan]):
            yield Sample(
                f"{function.__name__} of {row}",
                function,
                (torch.tensor(row, dtype=dtype, requires_grad=function.__name__ not in lacking),),
            )
    shares = torch.tensor([0, 0.25, 1], dtype=dtype)
    shares = torch.cartesian_prod(shares, shares)
    yield Sample(
        "binary_cross_entropy",
        partial(F.binary_cross_entropy, reduction="none"),
        tuple(shares[:, side].clone().requires_grad_() for side in (0, 1)),
        orders=1,
    )
    masked = torch.tensor([[0, -math.inf, 1], [-math.inf, 2, 2]], dtype=dtype, requires_grad=True)
    yield Sample("masked cross_entropy", F.cross_entropy, (masked, torch.tensor([0, 1])))
    yield Sample("ignored cross_entropy", F.cross_entropy, (masked, torch.tensor([-100, -100])), orders=1)


def extreme_samples():
    """Rows of equal, tied, huge, tiny and far-off elements, in float32."""
    torch.manual_seed(0)
    x = torch.randn(3, 38)
    rows = {
        "equal": torch.rand(3, 1).add(0.2).expand(3, 38),
        "tied": x.round(),
        "huge": x * 1e18,
        "tiny": x * 1e-25,
        "masked": x.masked_fill(torch.arange(38) >= torch.tensor([[38], [5], [0]]), -1e9),
    }
    along_rows = [
        torch.amax,
        torch.sum,
        torch.mean,
        torch.cumsum,
        torch.logsumexp,
        torch.softmax,
        torch.log_softmax,
    ]
    functions = {function.__name__: partial(function, dim=1) for function in along_rows}
    functions |= {
        "norm": partial(torch.norm, dim=1),
        "scaled softmax": lambda x: (x * (1 / 0.07)).softmax(1),
        "scaled less its least": lambda x: x * 1.7 - (x * 1.7).amin(1, keepdim=True),
        "whole quotient": lambda x: x.div(x.flip(1), rounding_mode="trunc"),
    }
    # Eager's own gradients of these are noise for equal elements, or overflow.
    undifferentiated = {
        function.__name__: partial(function, dim=1)
        for function in (torch.var_mean, torch.std_mean, torch.cumprod)
    }
    undifferentiated["layer_norm"] = partial(F.layer_norm, normalized_shape=(38,), eps=1e-12)
    undifferentiated["instance_norm"] = lambda x: F.batch_norm(x[None], None, None, training=True, eps=1e-3)
    for kind, values in rows.items():
        for orders, group in ((1, functions), (0, undifferentiated)):
            for name, function in group.items():
                if (name, kind) == ("instance_norm", "masked"):
                    continue  # eager scales before it centres, and is off by hundreds
                yield Sample(
                    f"{name} of {kind} rows", function, (values.clone().requires_grad_(),), orders=orders
                )
    for kind in ("tied", "huge", "tiny"):
        yield Sample(
            f"std of {kind} rows", partial(torch.std, dim=1), (rows[kind].clone().requires_grad_(),), orders=1
        )
