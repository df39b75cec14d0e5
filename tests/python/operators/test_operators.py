"""Every native operator and its first and second derivatives, through `wholestep.compile`, against eager.

Many samples share one step, which is interpreted on its first call and compiled on its second.
"""

import dataclasses
import random
import re

import pytest
import torch
from support.eager import EXHAUSTIVE
from support.operator_samples import (
    FAMILIES,
    complex_samples,
    edge_samples,
    extreme_samples,
    foreach_samples,
    other_samples,
    pytorch_samples,
)
from support.shadow import TOLERANCES, assert_same
from torch.utils._pytree import tree_leaves, tree_map_only

import wholestep
from wholestep.capture.learn import crosscheck

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES_IN_A_STEP, MOST_CALLS = 40, 50


def weights_for(tensors):
    """Fixed, unequal weights. They come from native operators, so they do not break the graph."""
    plain = [(torch.arange(x.numel()) % 7 * 0.25 - 0.6).to(x.dtype).reshape(x.shape) for x in tensors]
    return [x * (0.5 + 1j) + 0.3 if x.is_complex() else x for x in plain]


def gradients(outputs, inputs, weights, **options):
    if not outputs:
        return [None] * len(inputs)
    return list(torch.autograd.grad(outputs, inputs, weights, allow_unused=True, **options))


def differentiate(sample):
    """The results, their gradients, and those gradients' own, to the inputs and to the incoming gradients."""
    results = [x for x in tree_leaves(sample.function(*sample.args, **sample.kwargs)) if torch.is_tensor(x)]
    inputs = [x for x in sample.tensors() if x.requires_grad]
    found = {"result": [x.detach() for x in results]}
    if sample.orders and inputs:
        outputs = [x for x in results if x.requires_grad]
        weights = [weight.requires_grad_() for weight in weights_for(outputs)]
        first = gradients(outputs, inputs, weights, create_graph=sample.orders > 1)
        found["gradient"] = [x if x is None else x.detach() for x in first]
        if sample.orders > 1:
            outputs, inputs = [x for x in first if x is not None and x.requires_grad], inputs + weights
            second = gradients(outputs, inputs, weights_for(outputs))
            found["second"] = [
                torch.zeros_like(x) if g is None else g for x, g in zip(inputs, second, strict=True)
            ]
    return found


def ordinary_rows(sample, found):
    """Where a second derivative means something: all else is finite, and nothing is tiny enough to cancel."""
    tensors = [
        x.detach().double() for x in sample.tensors() + found["result"] + found["gradient"] if x is not None
    ]
    rows = len(tensors[0])
    masks = [x.isfinite() for x in tensors] + [(x == 0) | (x.abs() > 1e-3) for x in sample.tensors()]
    return torch.stack([mask.reshape(rows, -1).all(1) for mask in masks if mask.numel() >= rows]).all(0)


def compare_whole(sample, kind, actual, expected, found):
    assert_same(actual, expected)


def compare_elements(sample, kind, actual, expected, found):
    if kind == "second":
        counts = expected.isfinite()
        if expected.dim():
            counts &= ordinary_rows(sample, found).reshape(-1, *[1] * (expected.dim() - 1))
        actual, expected = actual[counts], expected[counts]
    tolerance = TOLERANCES.get(expected.dtype, 0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


def compare_at_any_scale(sample, kind, actual, expected, found):
    """A result is measured against its own largest element, however small that is."""
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    is_noisy = kind == "gradient" or "instance_norm" in sample.name
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * max(scale, is_noisy), equal_nan=True)


def mismatches(sample, actual, expected, compare):
    for kind, wanted in expected.items():
        for number, (got, want) in enumerate(zip(actual[kind], wanted, strict=True)):
            try:
                assert (got is None) == (want is None), "only one of them is None"
                if want is not None:
                    compare(sample, kind, got, want, expected)
            except AssertionError as error:
                yield f"{kind} {number} of {sample}: {' '.join(str(error).split())}"


def differentiate_all(samples):
    return [differentiate(sample) for sample in samples]


def leaving_unchanged(function, samples):
    """Batch norm writes to its statistics."""
    tensors = [x for sample in samples for x in sample.tensors() if "batch_norm" in sample.name]
    before = [x.detach().clone() for x in tensors]
    found = function(samples)
    for x, old in zip(tensors, before, strict=True):
        x.data.copy_(old)
    return found


def check(samples, compare=compare_whole, *, compiled=True):
    """Returns what was delegated."""
    samples, failures, delegated = list(samples), [], set()
    earlier = set(crosscheck._verdicts)
    for start in range(0, len(samples), SAMPLES_IN_A_STEP):
        batch = samples[start : start + SAMPLES_IN_A_STEP]
        expected, step = leaving_unchanged(differentiate_all, batch), wholestep.compile(differentiate_all)
        step._replays_regions = False  # which would be looked for before anything is compiled
        for way in ("interpreted", "compiled")[: 1 + compiled]:
            found = leaving_unchanged(step, batch)
            for _ in range(MOST_CALLS if way == "compiled" else 0):  # some graphs must first earn their code
                if not wholestep.stats(step).compiles and not wholestep.stats(step).breaks:
                    found = leaving_unchanged(step, batch)
            for sample, actual, wanted in zip(batch, found, expected, strict=True):
                failures += [f"{way} {text}" for text in mismatches(sample, actual, wanted, compare)]
        stats = wholestep.stats(step)
        if any(x.numel() for found in expected for x in found["result"]):
            assert stats.graphs
            assert stats.compiles or not compiled or (EXHAUSTIVE and stats.breaks)
        delegated.update(stats.delegated)
    assert [call for call, agrees in crosscheck._verdicts.items() if not agrees and call not in earlier] == []
    assert not failures, "\n".join(failures)
    return delegated


DTYPES = [torch.float32, torch.int64]
if EXHAUSTIVE:
    DTYPES += [torch.float64, torch.int32, torch.uint8, torch.bool, torch.complex64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_pytorchs_samples_compiled(family, dtype):
    check(pytorch_samples(family, dtype, 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_pytorchs_samples_interpreted(family):
    check(pytorch_samples(family, torch.float64, 3), compiled=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_pytorchs_complex_samples(family):
    check(pytorch_samples(family, torch.complex128, 1), compiled=family in ("complex", "products"))


def on_lazy_conjugates(sample):
    def call(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, torch.conj, (args, kwargs))
        return sample.function(*args, **kwargs)

    return dataclasses.replace(sample, function=call)


@pytest.mark.parametrize("family", FAMILIES)
def test_pytorchs_complex_samples_as_lazy_conjugates(family):
    samples = pytorch_samples(family, torch.complex128, 1)
    check((on_lazy_conjugates(x) for x in samples if x.name != "view_as_real"), compiled=False)


def test_complex_numbers_conjugates_and_mixed_operands():
    assert check(complex_samples(torch.complex64)) == set()


@pytest.mark.parametrize("samples", [foreach_samples, other_samples])
def test_the_remaining_overloads(samples):
    assert check(samples(torch.float32)) == set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64][: 1 + EXHAUSTIVE], ids=str)
def test_ties_kinks_and_non_finite_values(dtype):
    assert check(edge_samples(dtype), compare_elements) == set()


def test_equal_rows_and_extreme_scales():
    assert check(extreme_samples(), compare_at_any_scale) == set()


# Sizes that change

LENGTHS = 23, 41, 30, 57, 36, 48, 27, 52, 33, 45, 64, 29


def stretched(sample, length):
    """With its first tensor's last size made `length` wherever it appears. None if eager then refuses it."""
    old = max(sample.tensors()[0].shape[-1:], default=0) if sample.tensors() else 0
    generator = torch.Generator().manual_seed(length)

    def stretch(x):
        values = x.detach()
        axes = [axis for axis, size in enumerate(x.shape) if size == old]
        if "conv" in sample.name:  # whose taps and channels cannot vary
            axes = [-1] * (x is sample.tensors()[0])
        for axis in axes:
            values = values.index_select(axis, torch.arange(length) % old)
        if x.is_floating_point():  # so that no two tie
            values = values * (1 - torch.rand(values.shape, generator=generator, dtype=x.dtype) / 16)
        return values.requires_grad_(x.requires_grad)

    if old < 2 or any(x.shape.count(old) > 2 or not x.numel() for x in sample.tensors()):
        return None
    args, kwargs = tree_map_only(torch.Tensor, stretch, (sample.args, sample.kwargs))
    longer = dataclasses.replace(sample, args=args, kwargs=kwargs, orders=min(sample.orders, 1))
    try:
        leaving_unchanged(differentiate_all, [longer])
    except (RuntimeError, IndexError, ValueError):
        return None
    return longer


def has_same_nodes(versions, monkeypatch):
    """Some graphs grow with a size, as that of `unbind` does, and stores to one place have no order."""
    if not all(versions) or re.search("scatter$|index_(copy|put)|put$", versions[0].name):
        return False
    with monkeypatch.context() as patch:
        patch.setenv("WHOLESTEP_INTERPRET", "1")
        step = wholestep.compile(differentiate_all)
    step._replays_regions = False
    forms = set()
    for sample in versions:
        leaving_unchanged(step, [sample])
        graphs = step._observer.interpreted.values()
        forms.add(tuple(node[0] for latest in graphs for node in latest[-1].nodes))
    return len(forms) == 1 and wholestep.stats(step).graphs == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_pytorchs_samples_as_their_sizes_change(family, monkeypatch):
    chosen = list(pytorch_samples(family, torch.float64, 1))
    chosen = chosen if EXHAUSTIVE else random.Random(0).sample(chosen, min(len(chosen), 12))
    stretches = ([stretched(sample, length) for length in LENGTHS] for sample in chosen)
    kept = [versions for versions in stretches if has_same_nodes(versions, monkeypatch)]
    for start in range(0, len(kept), SAMPLES_IN_A_STEP // 4):
        step, failures = wholestep.compile(differentiate_all, fullgraph=True), []
        step._replays_regions = False
        for batch in zip(*kept[start : start + SAMPLES_IN_A_STEP // 4], strict=True):
            expected = leaving_unchanged(differentiate_all, batch)
            for sample, actual, wanted in zip(batch, leaving_unchanged(step, batch), expected, strict=True):
                failures += mismatches(sample, actual, wanted, compare_whole)
        assert not failures, "\n".join(failures)
        assert 1 <= wholestep.stats(step).compiles <= 2, [sample.name for sample in batch]


@pytest.mark.parametrize("length", [5, 17, 70, 300, 2100])
def test_sorting_and_topk_break_ties_as_eager_does(length):
    torch.manual_seed(0)
    x = torch.randint(max(length // 8, 2), (6, length)).float()
    x[0, ::3], x[1, 1::2], x[2], x[3] = torch.nan, -0.0, x[2].sort().values, torch.arange(length) % 3
    counts = sorted({1, 2, length // 64, length // 64 + 1, length // 2, length} - {0})

    def order(x):
        top = [
            x.topk(k, 1, largest, is_sorted)
            for k in counts
            for largest in (True, False)
            for is_sorted in (True, False)
        ]
        return (
            top,
            x.sort(1),
            x.T.sort(0, descending=True),
            x.sort(stable=True),
            x.long().topk(2),
            x.argmax(1),
            x.argmin(1),
        )

    step = wholestep.compile(order, fullgraph=True)
    for _ in range(4):
        torch.testing.assert_close(step(x), order(x), rtol=0, atol=0, equal_nan=True)
    assert wholestep.stats(step).compiles and not wholestep.stats(step).delegated
