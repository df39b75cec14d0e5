"""Recurrent layers and packed sequences against eager. tests/c/test_recurrent.c has the kernels' edges."""

import functools
import random
import time
import warnings

import pytest
import torch
from conformance.harness import raised, state
from support.eager import agrees, assert_agrees, run_both_ways
from support.schedules import built, loops_of
from support.steps import adam, descend, leaf
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import wholestep
from wholestep.backends import interpreter

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.3}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")


def results_of(layer, x, lengths=None, states=None, **padding):
    """The outputs, then the final states."""
    if lengths is not None:
        x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    if states is not None and not isinstance(layer, nn.LSTM):
        states = states[0]
    y, ends = layer(x, states)
    if lengths is not None:
        y = rnn.pad_packed_sequence(y, layer.batch_first, **padding)[0]
    return y, *(ends if isinstance(ends, tuple) else [ends])


def score(results):
    return sum(x.sin().sum() for x in results)


def gradients_of(layer, x, lengths=None, states=None):
    results = results_of(layer, x, lengths, states)
    wanted = [x, *layer.parameters(), *(states or ())[: len(results) - 1]]
    gradients = torch.autograd.grad(score(results), wanted)
    return [y.detach() for y in results], gradients, [y.stride() for y in (*results, *gradients)]


def lengths_up_to(steps, batch):
    return torch.randint(1, steps, (batch,)).index_fill(0, torch.tensor(1), steps)


def assert_one_native_graph(step):
    stats = wholestep.stats(step)
    assert (stats.graphs, stats.breaks, stats.delegated) == (1, (), ())


@each_kind
@pytest.mark.parametrize(
    ("options", "shape", "lengths"),
    [
        ({}, (4, 3, 5), None),
        ({}, (4, 5), None),
        ({}, (1, 3, 5), None),
        ({"bias": False, "dtype": torch.float64, "bidirectional": True}, (3, 1, 5), None),
        ({"num_layers": 3, "dropout": 1}, (2, 2, 5), None),
        (DEEP, (3, 4, 5), None),
        (DEEP, (4, 6, 5), [2, 5, 1, 2]),
        ({"dtype": torch.float64}, (3, 2, 5), [3, 3]),
        ({"bias": False}, (2, 3, 5), [1, 1, 1]),
    ],
)
def test_values_gradients_and_strides(interpreted, kind, options, shape, lengths):
    def body(jit):
        layer, step, dtype = kind(5, 6, **options), jit(gradients_of), options.get("dtype")
        x = leaf(*shape, dtype=dtype)
        like = results_of(layer, x)[1]
        states = leaf(*like.shape, dtype=dtype), leaf(*like.shape, dtype=dtype)
        return [step(layer, x, lengths, given) for given in (None, states)]

    assert_one_native_graph(assert_agrees(body).step)


def test_compiled_training_and_evaluation():
    def body(jit):
        layers = nn.LSTM(5, 19, **DEEP), nn.GRU(5, 19, batch_first=True)
        optimizer = adam(*layers)

        @jit
        def step(x, lengths):
            with torch.no_grad():
                seen = [results_of(layer.eval(), x) for layer in layers]
            loss = sum(score(results_of(layer.train(), x, lengths)) for layer in layers)
            return descend(optimizer, loss), seen

        lengths = [6, 1, 3], [2, 6, 2], [3, 6, 1], [1, 3, 6]
        return [step(torch.randn(3, 6, 5), torch.tensor(x)) for x in lengths], state(*layers)

    step = assert_agrees(body, 1e-4).step
    assert_one_native_graph(step)
    assert wholestep.stats(step).compiles == 1


def test_a_step_replays_exports_and_is_explained(tmp_path):
    def build():
        torch.manual_seed(0)
        layer = nn.LSTM(5, 6, bidirectional=True)
        optimizer = adam(layer)
        return lambda x: descend(optimizer, score(results_of(layer, x)))

    x, eager = torch.randn(7, 3, 5), build()
    expected = [eager(x) for _ in range(4)]
    step = built(build(), x)
    assert_close(step(x), expected[3])
    assert wholestep.stats(step).replays
    assert sum(loop.kind == "recurrent" for loop in loops_of(step)) == 4
    wholestep.export(build(), x).save(tmp_path)
    loaded = wholestep.load(tmp_path)
    assert_close([loaded(x) for _ in range(4)], expected)


@each_kind
@pytest.mark.parametrize("is_packed", [False, True])
def test_every_size_gives_the_same_nodes(interpreted, monkeypatch, kind, is_packed):
    def run(nodes, *rest, real=interpreter.run):
        forms.append([(op, dtype, operands) for op, dtype, _, operands, _ in nodes])
        real(nodes, *rest)

    monkeypatch.setattr(interpreter, "run", run)
    layer, forms = kind(5, 6, **DEEP), []
    for batch, steps in (2, 2), (3, 7), (6, 6), (40, 5):
        step = wholestep.compile(gradients_of, fullgraph=True)
        step(layer, leaf(batch, steps, 5), lengths_up_to(steps, batch) if is_packed else None)
    assert forms == [forms[0]] * 4


def test_changing_lengths_share_a_program():
    def body(jit):
        dense, packed = nn.LSTM(5, 6, bidirectional=True), nn.GRU(5, 6, bidirectional=True)
        step = jit(lambda x, lengths: (gradients_of(dense, x)[:2], gradients_of(packed, x, lengths)[:2]))
        seen = []
        for _ in range(40):
            steps, batch = random.randint(2, 12), random.randint(2, 9)
            seen.append(step(leaf(steps, batch, 5), lengths_up_to(steps, batch)))
        return seen

    runs = run_both_ways(body, functools.partial(wholestep.compile, fullgraph=True))
    assert runs.difference(1e-4) is None
    assert 1 <= wholestep.stats(runs.step).compiles <= 2


@each_kind
@pytest.mark.parametrize("lengths", [None, [2, 3, 1]])
def test_second_derivatives(interpreted, kind, lengths):
    def body(jit):
        layer = kind(3, 3, bidirectional=True)
        layer.weight_hh_l0 = layer.weight_ih_l0

        @jit
        def step(x):
            (slope,) = torch.autograd.grad(score(results_of(layer, x, lengths)), x, create_graph=True)
            slope.square().sum().backward()
            return slope.detach()

        x = leaf(3, 3, 3)
        return step(x), state(x, layer)

    assert_agrees(body)


@each_kind
@pytest.mark.parametrize("used", [0, 1, -1])
def test_one_result_alone_after_a_break(interpreted, kind, used):
    def body(jit):
        layer = kind(3, 4, 2, dropout=0.5)
        layer.bias_hh_l0.requires_grad_(False)

        @jit
        def step(x):
            loss = score([results_of(layer, x)[used][-1]])
            (loss * loss.item()).backward()

        step(torch.randn(4, 2, 3))
        return state(layer)

    assert_agrees(body)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_layer_inside_a_region(interpreted, create_graph):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.LSTM(3, 4, bidirectional=True), nn.Linear(8, 2)

        def forward(self, x):
            y, (_, c) = self.layer(x.tanh())
            return self.head(y).sin().sum() + c.sum()

    def body(jit):
        model = Reader()
        optimizer = adam(model)

        @jit
        def step(x):
            loss = model(x) * random.random()
            if create_graph:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            return descend(optimizer, loss), time.time() > 0

        return [step(leaf(4, 2, 3)) for _ in range(8)], state(model)

    assert wholestep.stats(assert_agrees(body).step).regions


@agrees(breaks=0)
def test_lengths_are_data_in_every_call(jit):
    layer, table = nn.GRU(3, 4, batch_first=True), nn.Embedding(5, 3)

    @jit
    def step(tokens):
        x, lengths = table(tokens), (tokens != 0).sum(1)
        results = results_of(layer, x, lengths, padding_value=-2, total_length=7)
        packed = rnn.pack_padded_sequence(tokens, lengths, True, False)
        return (
            results,
            torch.autograd.grad(score(results), table.weight),
            rnn.pad_packed_sequence(packed, False, 9),
        )

    def tokens():
        lengths = torch.tensor([5, 2, 2, 3] * 10)[torch.randperm(40)]
        return torch.randint(1, 5, (40, 5)) * (torch.arange(5) < lengths[:, None])

    return [step(tokens()) for _ in range(6)]


@agrees(breaks=0)
def test_a_sequence_that_was_packed_outside(jit):
    layer = nn.LSTM(3, 4)
    step = jit(lambda packed: descend(adam(layer), layer(packed)[0].data.sum()))
    batches = [[4, 1, 1], [4, 1, 1], [4, 1, 1], [4, 3, 1], [4, 2, 2], [4, 3, 1], [4, 2, 2]]
    return [step(rnn.pack_sequence([torch.randn(n, 3) for n in lengths])) for lengths in batches], state(
        layer
    )


@agrees(breaks=1)
def test_computed_lengths_are_one_break(jit):
    layer = nn.LSTM(3, 4)
    step = jit(lambda x: gradients_of(layer, x, (x @ x.mT).sum((0, 2)).clamp(1, 4).long()))
    return step(leaf(4, 2, 3))


@agrees()
def test_bad_calls_raise_as_in_eager(jit):
    layer, x = nn.GRU(3, 4), torch.randn(4, 3, 3)
    pack = jit(lambda lengths, **options: rnn.pack_padded_sequence(x * 2, lengths, **options)[:2])
    run = jit(lambda counts: layer(rnn.PackedSequence(x[:, 0] * 2, counts))[1])
    pad = jit(lambda counts: rnn.pad_packed_sequence(rnn.PackedSequence(x[:, 0] * 2, counts)))
    dense = jit(lambda x, h: layer(x * 2, h))
    lengths = [3, 2, 0], [3, 2, -1], [1, 2, 3], [3, 2], [3, 2, 2, 1], [[3, 2, 1]], [], [9, 2, 1]
    counts = [1, 3], [3, 3], [2, 1], [5, -1], [2, 2, 0]
    return (
        [raised(pack, torch.tensor(bad), enforce_sorted=flag) for bad in lengths for flag in (True, False)],
        [raised(step, torch.tensor(bad)) for step in (run, pad) for bad in counts],
        [raised(dense, *args) for args in ((x[:0], None), (x.double(), None), (x, torch.zeros(1, 2, 4)))],
        [step(torch.tensor([2, 1, 1])) for step in (pack, run, pad)],
        dense(x, None),
    )


@each_kind
def test_what_eager_saves_must_not_change(interpreted, kind):
    def body(jit):
        layer = kind(3, 4)

        @jit
        def step(x, changed):
            y = layer(x)[0]
            with torch.no_grad():
                (x, y, layer.weight_hh_l0, layer.bias_hh_l0)[changed].add_(1)
            return torch.autograd.grad(y.sum(), list(layer.parameters()))

        return [raised(step, torch.randn(3, 2, 3), changed) for changed in range(4)]

    assert_agrees(body)


@pytest.mark.parametrize("lengths", [None, [3, 1]])
@pytest.mark.parametrize("form", ["projection", "half", "autocast", "checkpoint", "inference"])
def test_other_forms_keep_working(interpreted, form, lengths):
    def body(jit):
        dtype = torch.bfloat16 if form == "half" else torch.float32
        layer = (nn.LSTM(3, 4, proj_size=2) if form == "projection" else nn.GRU(3, 4)).to(dtype)

        @jit
        def step(x):
            if form == "checkpoint":
                results = checkpoint(results_of, layer, x, lengths, use_reentrant=False)
            else:
                with (
                    torch.autocast("cpu", enabled=form == "autocast"),
                    torch.inference_mode(form == "inference"),
                ):
                    results = results_of(layer, x, lengths)
            if form != "inference":
                score(results).backward()
            return results

        return step(leaf(3, 2, 3, dtype=dtype)), state(layer)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LSTM with projections")
        assert_agrees(body, 0.05 if form in ("half", "autocast") else None)
