"""Calls inside a step that logs are replayed, and their results behave as eager's do."""

import collections
import contextlib
import contextvars
import copy
import functools
import gc
import inspect
import logging
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conformance.harness import raised, state
from support.eager import assert_agrees
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholestep

CALLS = 7


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")  # regions need no compiler


def mlp(*extra):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *extra, nn.Linear(6, 3))


def names(step):
    return [region.reason for region in wholestep.stats(step).regions]


def test_a_region_that_returns_a_slice_of_an_older_view():
    def body(jit):
        model = mlp()

        def halve(hidden):
            hidden = hidden[2:][::2]
            return hidden, hidden.sin().mean()

        @jit
        def step(x):
            hidden = model(x).logsumexp(1, keepdim=True).exp().t()
            print(end="")
            hidden, loss = halve(hidden.t())
            print(end="")
            (loss + hidden.sum()).backward()

        return [(step(torch.randn(8, 4)), state(model)) for _ in range(CALLS)]

    assert_agrees(body)


class Branches(nn.Module):
    """Gives a result, one that it came from, a view of it, and one that shares only the input with them."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.apart = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(4, 6)

    def forward(self, x):
        hidden = self.first(x).sigmoid()
        out = (self.second(hidden).relu() + hidden.detach()) * hidden
        return out, hidden, out.t()[1:], self.apart(x).tanh() + self.apart(x.flip(0)).exp()


def hooked(out, hidden, *_):
    hidden.register_hook(lambda gradient: gradient * 3)
    hidden.retain_grad()
    out.sum().backward()
    return hidden.grad


def penalty(out, hidden, view, apart, model, x):
    (slope,) = torch.autograd.grad(out.square().sum() + apart.sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope


def written(tensor, loss):
    with torch.no_grad():
        tensor.mul_(2)
    return raised(loss.backward)


def spoiled_elsewhere(out, hidden, view, apart, model, x):
    with torch.no_grad():
        model.first.weight.mul_(1.01)
    return torch.autograd.grad(out.sum(), model.second.bias)


def data_written(out, hidden, view, apart, model, x):
    model.second.weight.data.mul_(-1)
    model.first.bias.data.add_(1)
    out.sum().backward()


def in_place_on_a_view(out, hidden, view, *_):
    view.mul_(2)
    out.sum().backward()
    return view._base is out


USES = {
    "backward": lambda out, *_: out.sum().backward(),
    "a gradient at an earlier result": lambda out, hidden, *_: torch.autograd.grad(out.sum(), hidden),
    "a hook on an earlier result": hooked,
    "results that share nothing": lambda out, _, __, apart, *rest: (
        out.sum().backward(),
        apart.sum().backward(),
    ),
    "results that share something": lambda out, hidden, *_: (
        out.sum().backward(),
        raised(hidden.sum().backward),
    ),
    "a kept graph": lambda out, *_: (out.sum().backward(retain_graph=True), out.mean().backward()),
    "some inputs": lambda out, _, __, ___, model, x: out.sum().backward(inputs=[model.second.weight]),
    "a second derivative": penalty,
    "a write to a saved weight": lambda out, _, __, ___, model, x: written(model.second.weight, out.sum()),
    "a write to a saved result": lambda out, hidden, *_: written(hidden, out.sum()),
    "a write to a bias": lambda out, _, __, ___, model, x: written(model.first.bias, out.sum()),
    "a write that backward does not reach": spoiled_elsewhere,
    "a write through data": data_written,
    "a write to a view": in_place_on_a_view,
}


@pytest.mark.parametrize("breaks", [False, True], ids=["one graph", "a break"])
@pytest.mark.parametrize("use", USES)
def test_the_history_of_results(use, breaks):
    def body(jit):
        model = Branches()

        @jit
        def step(x):
            time.time()
            results = model(x)
            if breaks:
                results[0].sum().item()
            return USES[use](*results, model, x)

        seen = []
        for _ in range(CALLS):
            model.zero_grad()
            x = torch.randn(5, 4, requires_grad=True)
            seen.append((step(x), copy.deepcopy([p.grad for p in (x, *model.parameters())])))
        return seen

    assert "Branches" in names(assert_agrees(body).step)


def test_branches_of_one_result_can_be_differentiated_in_turn():
    def body(jit):
        a, b = (torch.randn(3, requires_grad=True) for _ in range(2))

        def both():
            return a.exp().sum() + b.sin().sum()

        @jit
        def step():
            time.time()
            loss = both()
            return torch.autograd.grad(loss, a), torch.autograd.grad(loss, b)

        return [step() for _ in range(CALLS)]

    assert names(assert_agrees(body).step) == ["both"]


def test_backward_after_the_step_and_the_strides_of_gradients():
    def body(jit):
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout(0.5))

        @jit
        def step(x):
            time.time()
            out = model(x)
            (gradient,) = torch.autograd.grad(out.square().sum(), x, retain_graph=True)
            return out, gradient.stride()

        seen = []
        for _ in range(CALLS):
            out, strides = step(
                torch.randn(2, 2, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
            )
            out.square().sum().backward()
            seen.append((out.detach(), strides, copy.deepcopy(model[1].weight.grad)))
        return seen, model.state_dict()

    assert names(assert_agrees(body).step) == ["Sequential"]


class Loud(nn.Module):
    def forward(self, x):
        print("passing")
        return x * 2


def test_the_blocks_of_a_model_that_prints_replay_and_explain_says_so(capsys):
    def body(jit):
        model = nn.Sequential(mlp(), Loud(), nn.Sequential(nn.Linear(3, 3), nn.Tanh()), Loud())
        step = jit(lambda x: model(x).sum().backward())
        return [step(torch.randn(2, 4)) for _ in range(CALLS)], [p.grad for p in model.parameters()]

    step = assert_agrees(body).step
    assert capsys.readouterr().out == "passing\n" * 4 * CALLS
    assert names(step) == ["Sequential"]
    (refusal,) = wholestep.stats(step).refusals
    assert ("print" in refusal.reason, refusal.lineno) == (True, Loud.forward.__code__.co_firstlineno + 1)
    text = wholestep.explain(step)
    assert "Calls whose Python is skipped" in text
    assert text.count("the step calls print") == 1


def test_an_error_in_a_region_is_raised_at_its_line_and_loses_nothing():
    def body(jit):
        table, counts = nn.Embedding(5, 2), torch.zeros(())

        def look_up(rows):
            counts.add_(torch.rand(()))
            found = table(rows + 0)
            counts.add_(1)
            return found.sum()

        step = jit(lambda rows: (time.time(), raised(lambda: look_up(rows)))[1])
        return [(step(torch.tensor([1, 7 if call == 5 else 2])), counts.clone()) for call in range(CALLS)]

    assert names(assert_agrees(body).step)


def test_numpy_memory_is_read_when_the_region_is_called():
    def body(jit):
        model, buffer = mlp(), np.zeros((2, 8), np.float32)

        @jit
        def step(value):
            buffer[:] = value
            out = model(torch.from_numpy(buffer)[:, ::2])
            buffer[:] = -1
            return out.detach()

        return [step(call / 4) for call in range(CALLS)]

    assert names(assert_agrees(body).step) == ["Sequential"]


def test_a_region_may_hold_backward_and_the_update_and_end_by_reading_the_loss():
    def body(jit):
        model, log = mlp(nn.Dropout(0.2)), collections.deque()
        optimizer = torch.optim.Adam(model.parameters())

        def train(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        step = jit(lambda x: log.append(train(x * 2)))
        for _ in range(CALLS):
            step(torch.randn(3, 4))
        return torch.tensor(log), state(model, optimizer)

    assert names(assert_agrees(body).step) == ["train"]


def test_a_test_of_a_mask_is_guarded_even_while_the_mask_is_pending():
    def attend(x, mask):
        return x.exp() if mask.all() else (x * mask).sin()

    def body(jit):
        step = jit(lambda x, tokens: (time.time(), attend(x, tokens != 0))[1])
        return [step(torch.randn(3), torch.tensor([1, 2, call % 3])) for call in range(12)]

    assert names(assert_agrees(body).step) == ["attend"]


def test_lbfgs_runs_eagerly_around_its_closure():
    def body(jit):
        model, x = mlp().double(), torch.randn(8, 4).double()
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=12)

        @jit
        def step():
            def closure():
                optimizer.zero_grad()
                loss = (model(x) - 1).square().mean()
                loss.backward()
                return loss

            return optimizer.step(closure).detach()

        return [step() for _ in range(5)]

    step = assert_agrees(body, 1e-3).step
    assert "closure" in names(step)


def test_deep_recursion_needs_no_more_stack_than_it_does_eagerly():
    def descend(depth):
        return descend(depth - 1) if depth else torch.ones(2) * 2

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(300_000)
    try:
        assert wholestep.compile(lambda: descend(200_000))().tolist() == [2, 2]
    finally:
        sys.setrecursionlimit(limit)


def collect():
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # torch fills it with new strings


def test_regions_keep_nothing_alive_and_leak_nothing(monkeypatch):
    monkeypatch.delenv("WHOLESTEP_INTERPRET")
    model, x = mlp(), torch.randn(2, 4)
    step = wholestep.compile(lambda model: (time.time(), model(x).sum().backward()), fullgraph=True)
    for _ in range(20):
        step(model)
    watched = x, model[0].weight
    collect()
    before = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(220):
        step(model)
    collect()
    assert list(map(sys.getrefcount, watched)) == before[0]
    assert sys.getallocatedblocks() < before[1] + 200
    assert names(step) == ["Sequential"]
    weight = weakref.ref(model[0].weight)
    del model, watched
    assert weight() is None


# What libraries do inside their models. Each row is a reading, and a change to what it read.
VARIABLE = contextvars.ContextVar("gain", default=1)
LOCAL = threading.local()
LOG = logging.getLogger("a library")


class Holder:
    gain = 2


@functools.lru_cache
def cached(holder, *, extra):
    return holder.gain + extra


@contextlib.contextmanager
def setting(value):
    token = VARIABLE.set(value)
    try:
        yield VARIABLE.get()
    finally:
        VARIABLE.reset(token)


def stacked(holder):
    with contextlib.ExitStack() as stack:
        return stack.enter_context(setting(holder.gain)) + VARIABLE.get()


IDIOMS = {
    "a context variable": ("VARIABLE.get()", "VARIABLE.set(5)"),
    "an exit stack": ("stacked(holder) + VARIABLE.get()", "holder.gain = 3"),
    "a cache": ("cached(holder, extra=1)", "holder.gain = 7; cached.cache_clear()"),
    "a thread's own state": ("getattr(LOCAL, 'gain', 1)", "LOCAL.gain = 6"),
    "a proxy": ("proxy.gain", "holder.gain = 4"),
    "a generic alias": ("len(str(holder.gain)) + (list[int] is not None)", "holder.gain = 40"),
    "a logger's level": ("1 + LOG.isEnabledFor(logging.INFO)", "LOG.setLevel(logging.INFO)"),
    "a copy": ("copy.deepcopy(holder).gain", "holder.gain = 9"),
    "a signature": (
        "len(inspect.signature(holder.method).parameters)",
        "holder.method = setting.__wrapped__",
    ),
    "the larger of many": ("max(1, holder.gain, min([3, holder.gain]))", "holder.gain = 8"),
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_replays_and_follows_its_state(idiom):
    reading, change = IDIOMS[idiom]

    def body(jit):
        holder = Holder()
        holder.method = stacked if "signature" not in reading else written
        scope = globals() | {"holder": holder, "proxy": weakref.proxy(holder), "inspect": inspect}
        exec(f"def part(x): return (x * ({reading})).sin()", scope)
        step = jit(lambda x: (time.time(), scope["part"](x))[1])
        LOG.setLevel(logging.ERROR)
        vars(LOCAL).clear()
        seen = [step(torch.ones(2)) for _ in range(4)]
        exec(change, scope)
        return seen + [step(torch.ones(2)) for _ in range(5)]

    step = assert_agrees(lambda jit: contextvars.Context().run(body, jit)).step
    assert names(step) == ["part"], wholestep.stats(step).refusals


def test_a_sentinel_keeps_its_identity():
    missing = object()
    variable = contextvars.ContextVar("unset", default=missing)

    def part(x):
        return x.sin().cos(), missing, variable.get()

    step = wholestep.compile(lambda x: (time.time(), part(x))[1])
    assert all(step(torch.ones(2))[1:] == (missing, missing) for _ in range(CALLS))
    assert names(step) == ["part"]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.gain = gain
        context.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.gain * gradient * context.saved_tensors[0].cos(), None


def with_hooks(model, settings):
    model[0].weight.register_hook(lambda gradient: gradient * settings["gain"])
    model[0].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.clamp_(-0.1, 0.1) is None or None)
    model[1].register_forward_hook(lambda module, given, out: out * settings["gain"])
    return model


def with_a_hook_inside(model, settings, x):
    out = model(x)
    out.register_hook(lambda gradient: gradient * settings["gain"])
    return out


def with_a_backward_hook(model, settings):
    model[-1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * settings["gain"],))
    return model


IN_BACKWARD = {
    "hooks": with_hooks,
    "a hook on an activation": lambda model, settings: functools.partial(with_a_hook_inside, model, settings),
    "a module's backward hook": with_a_backward_hook,
    "a custom Function": lambda model, settings: lambda x: Reversal.apply(model(x), settings["gain"]),
    "a checkpoint": lambda model, settings: (
        lambda x: checkpoint(model, x, use_reentrant=False) * settings["gain"]
    ),
    "a reentrant checkpoint": lambda model, settings: (
        lambda x: checkpoint(model[1:], model[0](x), use_reentrant=True) * settings["gain"]
    ),
}


@pytest.mark.parametrize("kind", IN_BACKWARD)
def test_python_that_runs_during_backward_replays(kind):
    def body(jit):
        model, settings = mlp(nn.Dropout(0.3)), {"gain": 0.5}
        forward, optimizer = IN_BACKWARD[kind](model, settings), torch.optim.SGD(model.parameters(), lr=0.1)

        def train(x, y):
            optimizer.zero_grad()
            F.cross_entropy(forward(x), y).backward()
            optimizer.step()

        step = jit(lambda x, y: (time.time(), train(x, y))[1])
        for call in range(10):
            settings["gain"] = 0.5 + call / 8
            step(torch.randn(5, 4), torch.randint(3, (5,)))
        return state(model, optimizer)

    step = assert_agrees(body).step
    assert names(step) == ["train"], wholestep.stats(step).refusals


def test_a_write_through_data_and_a_break_after_a_norm():
    def body(jit):
        x, model = torch.randn(3, 4, requires_grad=True), nn.Sequential(nn.LayerNorm(4), nn.Tanh())

        @jit
        def step():
            loss = model(x).sum()
            x.data.mul_(0.5)
            loss.item()
            return torch.autograd.grad(loss, x)

        return [step() for _ in range(CALLS)]

    assert names(assert_agrees(body).step) == ["Sequential"]


def test_a_mask_that_is_known_selects_without_a_break():
    def body(jit):
        model = mlp()

        @jit
        def step(labels):
            picked = model(torch.ones(4, 4))[F.one_hot(labels, 3).bool() & (labels > 0)[:, None]]
            picked.sum().backward()
            return picked.detach()

        return [step(torch.tensor([0, 1, call % 3, 2])) for call in range(CALLS)], model[0].weight.grad

    assert wholestep.stats(assert_agrees(body).step).breaks == ()


def test_a_result_from_data_has_a_version_of_its_own():
    def body(jit):
        weight = torch.ones(3, requires_grad=True)

        def part():
            return weight.data, torch.ones(3).neg()

        @jit
        def step():
            time.time()
            loss = weight.square().sum()
            part()[0].mul_(0.9)
            return torch.autograd.grad(loss, weight)

        return [step() for _ in range(CALLS)]

    assert_agrees(body)


def test_a_region_reads_counters_after_the_watch_of_its_step_has_failed():
    def body(jit):
        model = mlp()
        optimizer = torch.optim.NAdam(model.parameters())

        @jit
        def step(x):
            time.time()
            model(x).sum().backward()
            optimizer.step()

        return [step(torch.randn(2, 4)) for _ in range(CALLS)], state(model, optimizer)

    assert len(names(assert_agrees(body).step)) == 2


def test_a_view_gets_the_history_that_its_base_is_given_later():
    def body(jit):
        weight = torch.ones(3, requires_grad=True)

        def part(x):
            base = x.exp()
            return base, base[0]

        @jit
        def step(x):
            time.time()
            base, view = part(x)
            base.mul_(weight)
            return torch.autograd.grad(view.sum(), weight)

        return [step(torch.randn(2, 3)) for _ in range(CALLS)]

    assert names(assert_agrees(body).step) == ["part"]
