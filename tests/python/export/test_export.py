"""Exported steps against eager: state, arguments, hyperparameters, draws and refusals."""

import collections
import copy
import dataclasses
import inspect
import itertools
import random
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from workloads import supervised

import wholestep

pytestmark = pytest.mark.filterwarnings("ignore:wholestep. PyTorch will run")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """What these tests probe is capture. test_export_files.py runs the generated code."""
    monkeypatch.setenv("CC", "/nonexistent")
    torch.manual_seed(0)


def batch():
    return torch.randn(6, 4), torch.randint(3, (6,))


def classifier(*middle):
    return nn.Sequential(nn.Linear(4, 5, bias=not middle), *middle, nn.Tanh(), nn.Linear(5, 3))


def assert_follows(step, batch=batch, steps=4):
    """The exported step goes first, so eager agrees only if it was left alone."""
    batches = [batch() for _ in range(steps)]
    exported = wholestep.export(step, *batches[0])
    results = []
    for function in (exported, step):
        torch.manual_seed(1)
        results.append([copy.deepcopy(function(*arguments)) for arguments in copy.deepcopy(batches)])
    assert_close(*results, rtol=1e-4, atol=1e-5)
    return exported


def assert_same_state(state, model, optimizer):
    assert_close(state["model"], model.state_dict(), rtol=1e-4, atol=1e-5)
    assert_close(state["optimizer"]["state"], optimizer.state_dict()["state"], rtol=1e-4, atol=1e-5)
    assert state["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]


class OwnAdam(optim.Adam):
    pass


OPTIMIZERS = {
    "adam": lambda p: optim.Adam(p, 0.05, amsgrad=True, weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, torch.tensor(0.05)),
    "sgd": lambda p: optim.SGD(p, 0.1),
    "dampened": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    "adadelta": optim.Adadelta,
    "adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.1),
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "subclass": lambda p: OwnAdam(p, 0.05),
}


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_fresh_and_in_mid_training(name, earlier_steps):
    model = classifier(nn.BatchNorm1d(5), nn.Dropout(0.2))
    optimizer = OPTIMIZERS[name](model.parameters())
    step = supervised(model, optimizer)
    for _ in range(earlier_steps):
        step(*batch())
    assert_same_state(assert_follows(step).state_dict(), model, optimizer)


@pytest.mark.parametrize("exported_steps", [0, 2])
@pytest.mark.parametrize("name", ["adam", "dampened"])
def test_pytorch_resumes_from_the_state_dict(name, exported_steps):
    model = classifier()
    optimizer = OPTIMIZERS[name](model.parameters())
    step, arguments = supervised(model, optimizer), batch()
    exported = wholestep.export(step, *arguments)
    for _ in range(exported_steps):
        exported(*arguments)
    state = exported.state_dict()
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert_close([step(*arguments) for _ in range(3)], [exported(*arguments) for _ in range(3)])


@pytest.mark.parametrize("is_refused", [False, True])
def test_exporting_changes_nothing(is_refused):
    model = classifier(nn.BatchNorm1d(5), nn.Dropout()).eval()
    optimizer, history = optim.Adam(model.parameters()), []
    train, (x, y) = supervised(model, optimizer), batch()
    model[-1].bias.grad = gradient = torch.ones(3)
    pending = model[-1].weight.square().sum()

    def step(x, y):
        model.train()
        model[0].weight.data = model[0].weight.data * 2
        x.mul_(2)
        loss = train(x, y)
        if is_refused:
            history.append((loss, random.random(), numpy.random.rand()))

    def picture():
        streams = torch.get_rng_state(), random.getstate()[1], numpy.random.get_state()[1:3]
        return copy.deepcopy((model.state_dict(), x, streams))

    before = picture()
    if is_refused:
        with pytest.raises(wholestep.GraphBreakError):
            wholestep.export(step, x, y)
    else:
        wholestep.export(step, x, y)(x.clone(), y)
        torch.set_rng_state(before[2][0])
    assert_close(picture(), before, rtol=0, atol=0)
    assert not optimizer.state and not model.training and not history
    assert model[-1].bias.grad is gradient and model[-1].weight.grad is None
    pending.backward()  # its saved weight has the version that it had


def test_tied_permuted_and_flat_parameters():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model.to(memory_format=torch.channels_last)
    model[4].weight = model[2].weight
    model[2].bias.data, model[4].bias.data = torch.randn(7)[1:].chunk(2)
    optimizer = optim.Adam(model.parameters(), 0.05)
    exported = assert_follows(supervised(model, optimizer), lambda: (torch.randn(6, 2, 2, 2), batch()[1]))
    assert_same_state(exported.state_dict(), model, optimizer)


class Recurrent:
    """Its state is rebound, starts as None or a number, and is a slice of a temporary."""

    def __init__(self):
        self.cell, self.hidden, self.total, self.ring = nn.Linear(4, 8), None, 0, torch.zeros(3, 4)
        self.optimizer = optim.SGD(self.cell.parameters(), 0.1)

    def step(self, x, y):
        out = self.cell(x if self.hidden is None else x + self.hidden).tanh()
        loss = F.cross_entropy(out, y)
        loss.backward()  # gradients pile up
        self.optimizer.step()
        self.hidden, self.total = out.detach()[:, ::2], self.total + loss.detach()
        self.ring[:, 1] += x[:3, 0]
        parts = torch.empty(2, 4)
        parts[0], parts[1] = self.ring[1], self.hidden[0]
        return self.total, parts


def test_state_that_is_rebound_or_made_by_the_first_call():
    trainer = Recurrent()
    state = assert_follows(trainer.step).state_dict()
    assert_close(state["self.hidden"], trainer.hidden)
    assert_close(state["self.cell"], trainer.cell.state_dict())


def test_optimizers_that_only_hooks_can_reach():
    model = classifier()
    for parameter in model.parameters():
        optimizer = optim.Adam([parameter], 0.05)
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())
    assert_follows(lambda x, y: F.cross_entropy(model(x), y).backward() or model(x).detach())


@pytest.mark.parametrize("make", [optim.RAdam, lambda p: optim.Adagrad(p, foreach=True)])
def test_an_optimizer_that_needs_its_count_in_python_is_refused(make):
    model = classifier()
    with pytest.raises(wholestep.GraphBreakError, match=r"workloads.py:\d+: the optimizer needs the value"):
        wholestep.export(supervised(model, make(model.parameters())), *batch())


def test_a_step_that_only_computes_gradients_keeps_them():
    weight = torch.randn(4, requires_grad=True)

    def step(x):
        weight.grad = None
        (x @ weight).square().sum().backward()

    exported = wholestep.export(step, x := torch.randn(2, 4))
    assert exported(x) is step(x) is None
    assert_close(exported.state_dict()["weight.grad"], weight.grad)


def test_a_module_and_a_compiled_step():
    model = classifier()
    assert_follows(model.requires_grad_(False), lambda: batch()[:1])
    model = classifier()
    assert_follows(wholestep.compile(supervised(model, optim.Adam(model.parameters()))), steps=1)


def test_numbers_that_are_read_last_are_returned():
    model = classifier()
    train = supervised(model, optim.SGD(model.parameters(), 0.1))

    def step(x, y):
        correct = (model(x).argmax(1) == y).sum()
        return train(x, y).item() * len(x), correct.item(), 1 - correct.item() / 6, (correct > 1).item()

    results = assert_follows(step)(*batch())
    assert list(map(type, results)) == [float, int, float, bool]


# Arguments

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    pair: Pair
    extras: dict
    label: str = "box"


ONES = torch.ones(2)


def everything(a, /, b, *rest, box, scale=2, weight=ONES, mode=torch.float32, **kwargs):
    total = a + 2 * b + 3 * rest[1] + 4 * box.pair.right + 5 * box.extras[7][0] + scale * weight
    total = total + 6 * kwargs["self"] + 7 * kwargs["function"] + 8 * kwargs["a"]
    return {"box": Box(Pair(total.to(mode), [rest[0], None]), {(1, 2): 0.5}), "top": total.max(0)}


def arguments_for_everything():
    t = iter(torch.randn(10, 2))
    keywords = {"box": Box(Pair(next(t), next(t)), {7: [next(t)], "empty": torch.ones(0)})}
    return [next(t) for _ in range(4)], keywords | {"self": next(t), "function": next(t), "a": next(t)}


def test_arguments_and_results_keep_their_places(tmp_path):
    args, kwargs = arguments_for_everything()
    exported = wholestep.export(everything, *args, **kwargs)
    exported.save(tmp_path)
    args, kwargs = arguments_for_everything()
    for step, extra in itertools.product([exported, wholestep.load(tmp_path)], [{}, {"weight": args[0]}]):
        result = step(*args, **extra, scale=2, **dict(reversed(kwargs.items())))
        expected = everything(*args, **extra, **kwargs)
        assert type(result["box"]) is (Box if step is exported else types.SimpleNamespace)
        assert_close(result["box"].pair.left, expected["box"].pair.left)
        assert_close(result["box"].pair.right, [args[2], None])
        assert result["box"].extras == {(1, 2): 0.5} and result["box"].label == "box"
        assert result["top"].indices == expected["top"].indices


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"self": torch.ones(3)}, ValueError, r"kwargs\['self'\] must have shape \[2\], not \[3\]"),
        ({"weight": torch.ones(2).double()}, TypeError, "weight must have dtype torch.float32"),
        ({"weight": [1.0, 1.0]}, TypeError, "weight must be a tensor, not list"),
        ({"weight": torch.ones(2, device="meta")}, TypeError, "weight must be a strided tensor on the CPU"),
        ({"other": 1}, TypeError, r"unexpected argument kwargs\['other'\]"),
        ({"b": 1}, TypeError, "multiple values for argument 'b'"),
        ({"scale": 3}, ValueError, "scale was exported as 2, and cannot be 3"),
        ({"mode": torch.float64}, ValueError, "mode was exported as torch.float32"),
        ({"box": {}}, TypeError, "box must be a record, not dict"),
        (
            {"box": Box(Pair(ONES, ONES), {7: [ONES]})},
            TypeError,
            r"missing the argument box.extras\['empty'\]",
        ),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    args, kwargs = arguments_for_everything()
    exported = wholestep.export(everything, *args, **kwargs)
    with pytest.raises(error, match=message):
        exported(*args, **kwargs | change)


def test_an_array_is_not_taken_for_a_constant():
    with pytest.raises(TypeError, match="rows is a NumPy array"):
        wholestep.export(lambda rows: ONES[rows], numpy.arange(2))


def test_an_argument_exported_without_its_default_is_required():
    exported = wholestep.export(lambda x, scale=1: x * scale, ONES, scale=3)
    assert_close(exported(ONES, 3), ONES * 3)
    with pytest.raises(TypeError, match="missing the argument 'scale'"):
        exported(ONES)


def test_examples_may_overlap_and_arguments_may_be_written():
    def step(total, x):
        total += x
        return total * x

    exported = wholestep.export(step, ONES, ONES)
    table = torch.arange(6.0).view(2, 3)
    assert_close(exported(table[:, 0], torch.tensor([1.0, 2.0])), torch.tensor([1.0, 10.0]))
    assert table.tolist() == [[1, 1, 2], [5, 4, 5]] and ONES.tolist() == [1, 1]
    with pytest.raises(ValueError, match="writes to total, so that must not share memory with x"):
        exported(table[0, :2], table[0, 1:])


def test_a_model_optimizer_and_parameter_that_are_passed_are_state(tmp_path):
    def attack(model, image, optimizer, target):
        optimizer.zero_grad()
        F.cross_entropy(model(image), target).backward()
        optimizer.step()

    (image, target), model = batch(), classifier().requires_grad_(False)
    optimizer = optim.Adam([image.requires_grad_()], 0.1)
    exported = wholestep.export(attack, model, image, optimizer, target)
    exported(model, image, optimizer, target)
    with pytest.raises(ValueError, match="its own copy of model"):
        exported(classifier(), image, optimizer, target)
    exported.save(tmp_path)
    loaded = wholestep.load(tmp_path)
    loaded(model, None, None, target)
    for _ in range(2):
        attack(model, image, optimizer, target)
    assert_close(loaded.state_dict()["image"], image.detach())


def test_a_failed_check_raises_as_eager_does_and_changes_nothing():
    model = classifier()
    exported = wholestep.export(supervised(model, optim.SGD(model.parameters(), 0.1, momentum=0.9)), *batch())
    with pytest.raises(IndexError, match="out of bounds"):
        exported(batch()[0], torch.full([6], 3))
    assert_close(exported.state_dict()["model"], model.state_dict())

    density = assert_follows(lambda x: torch.distributions.Normal(0, x).log_prob(x), lambda: [torch.rand(2)])
    with pytest.raises(ValueError, match="parameter scale of Normal"):
        density(-ONES)


# Hyperparameters


def test_hyperparameters_can_be_set():
    model = classifier()
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    optimizer = optim.AdamW(groups, lr=0.01, eps=0.01, weight_decay=0.01)
    step, arguments = supervised(model, optimizer), batch()
    exported = wholestep.export(step, *arguments)
    exported.set(lr=0.1, betas=(0.5, 0.6), **{"optimizer.param_groups.1.weight_decay": 0.7})
    for group in optimizer.param_groups:
        group.update(lr=0.1, betas=(0.5, 0.6))
    optimizer.param_groups[1]["weight_decay"] = 0.7
    assert exported.hyperparameters["optimizer.param_groups.0.eps"] == 0.01
    assert_close([exported(*arguments) for _ in range(3)], [step(*arguments) for _ in range(3)])
    assert_same_state(exported.state_dict(), model, optimizer)
    with pytest.raises(ValueError, match="rate is not a hyperparameter"):
        exported.set(lr=5, rate=1)
    assert exported.hyperparameters["optimizer.param_groups.0.lr"] == 0.1
    assert "setting optimizer.param_groups.0.lr: f64[]" in str(exported) and "matmul(" in str(exported)


@pytest.mark.parametrize("use", [lambda lr: 1 - lr, torch.tensor])
def test_a_hyperparameter_that_python_computes_with_cannot_be_set(use):
    model = classifier()
    optimizer = optim.Adam(model.parameters())
    train = supervised(model, optimizer)
    exported = wholestep.export(lambda x, y: train(x, y) * use(optimizer.param_groups[0]["lr"]), *batch())
    exported.set(eps=0.1)
    for name in ("lr", "weight_decay"):
        with pytest.raises(ValueError, match=f"{name} is built into the graph"):
            exported.set(**{name: 0.1})


# Draws


def test_draws_follow_eagers_stream():
    def step(x):
        fills = torch.empty(3).cauchy_(1, 2), torch.empty(3).exponential_(2), torch.empty(3).log_normal_()
        integers = torch.randint(3, 9, [4]), torch.randperm(5), torch.empty(4).geometric_(0.3)
        return F.dropout(x.t(), 0.3), torch.randn(20), torch.rand_like(x.double()), fills, integers

    assert_follows(step, lambda: batch()[:1])


def test_checkpointing_repeats_its_draw():
    model = classifier(nn.Dropout())
    forward = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
    assert_follows(supervised(forward, optim.SGD(model.parameters(), 0.5)))


# Refusals


def reads(x):
    if x.sum() > 0:  # refused
        return x


def branches_on_a_number(x):
    return x if x.sum().item() > 0 else -x  # refused


def drops_a_number(x):
    x.sum().item()  # refused
    return x


def computes_with_a_number(x):
    return x * x.sum().item()  # refused


def branches_on_state(x):
    return x if ONES.bool().all() else -x  # refused


def catches(x):
    try:
        return x.numpy()  # refused
    except RuntimeError:
        return x


def has_a_dynamic_shape(x):
    return x[x > 0]  # refused


def delegates(x):
    return torch.linalg.inv(x.diag())  # refused


def seeds(x):
    torch.manual_seed(0)
    return torch.rand_like(x)  # refused


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (reads, "__bool__ needs a value"),
        (branches_on_a_number, "item needs a value"),
        (drops_a_number, "item needs a value"),
        (computes_with_a_number, "item needs a value"),
        (branches_on_state, "__bool__ needs a value"),
        (catches, "numpy hands out"),
        (has_a_dynamic_shape, "needs a value"),
        (delegates, "linalg_inv.* has no native form"),
        (seeds, "a generator that the step has seeded"),
    ],
)
def test_a_break_or_delegate_is_refused_with_its_line(step, reason):
    lines, first = inspect.getsourcelines(step)
    line = first + next(at for at, text in enumerate(lines) if "# refused" in text)
    with pytest.raises(wholestep.GraphBreakError, match=f"test_export.py:{line}: .*{reason}"):
        wholestep.export(step, torch.ones(2))


CALLS = 0


class Counting:
    __slots__ = ("calls",)
    shared = 0

    def count(self):
        global CALLS
        CALLS += 1


def test_python_state_that_changes_is_refused_by_name():
    model, counter, losses, total = classifier(), Counting(), [], 0.0
    optimizer, counter.calls = optim.SGD(model.parameters(), 0.1), 0
    scheduler, ticks, array = optim.lr_scheduler.StepLR(optimizer, 100), itertools.count(), numpy.zeros(1)
    train, rng = supervised(model, optimizer), numpy.random.default_rng(0)

    schedule = (gain for gain in [1.0] * 100)

    def add_up(loss):
        nonlocal total
        total += (number := loss.item())
        return number

    effects = {
        r"scheduler\.(last_epoch|_step_count)": lambda _: scheduler.step(),
        "CALLS": lambda _: counter.count(),
        r"counter\.calls": lambda _: setattr(counter, "calls", counter.calls + 1),
        r"Counting\.shared": lambda _: setattr(Counting, "shared", Counting.shared + 1),
        r"losses\.1": lambda loss: losses.append(loss),
        "total": add_up,
        "ticks": lambda _: next(ticks) > 100,
        "schedule#?\\d*": lambda _: next(schedule),
        "array": lambda _: array.fill(array[0] + 1),
        "rng": lambda _: float(rng.random()) > 2,
        "`random`": lambda _: random.random() > 2,
    }
    for name, effect in effects.items():
        with pytest.raises(wholestep.GraphBreakError, match=f"{name} changes from call to call"):
            wholestep.export(lambda x, y, effect=effect: effect(train(x, y)), *batch())
    assert (scheduler.last_epoch, CALLS, counter.calls, Counting.shared, losses, total) == (0, 0, 0, 0, [], 0)
    assert array[0] == 0 and rng.random() == numpy.random.default_rng(0).random()


def test_state_that_export_cannot_see_is_refused():
    hidden = map(torch.tensor, itertools.count())
    with pytest.raises(wholestep.GraphBreakError, match="its calls differ"):
        wholestep.export(lambda x: x * next(hidden), ONES)
    kept = itertools.repeat(torch.zeros(2))
    with pytest.raises(wholestep.GraphBreakError, match="a place that export cannot see"):
        wholestep.export(lambda x: next(kept).add_(x), ONES)
    with pytest.raises(wholestep.GraphBreakError, match=r"assigns to state\['total'\]"):
        wholestep.export(lambda state: state.update(total=state["total"] + 1), {"total": ONES})


def test_an_exported_step_is_refused_inside_a_compiled_one():
    exported = wholestep.export(lambda x: x + 1, ONES)
    with pytest.raises(RuntimeError, match="cannot be called inside"):
        wholestep.compile(lambda x: exported(x * 2))(ONES)
