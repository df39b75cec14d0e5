"""Each scenario warms a step up, changes what it depends on, and must still agree with eager."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import itertools
import math
import operator
import random
import types
import weakref

import numpy as np
import pytest
import torch
from conformance.harness import raised, state
from support.eager import assert_agrees, run_both_ways
from support.replaying import WARM, X, learner, warm
from torch import nn

import wholestep
from wholestep import _core

GAIN = 2
SCENARIOS = {}


def scenario(body):
    SCENARIOS[body.__name__] = body
    return body


def around(step, *changes, args=()):
    seen = [warm(step, *args)]
    for change in changes:
        change()
        seen.append(warm(step, *args))
    return seen


# Reads that reach a value through C code. Each row is what is read, the reading, and the change.
class Level(enum.IntEnum):
    LOW = 1
    HIGH = 3


class Metric(float):
    pass


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __get__(self, instance, owner):
        return self.factor

    def __call__(self, value=1):
        return self.factor * value

    def __iter__(self):
        yield [self.factor]


Pair = collections.namedtuple("Pair", "first second")
READS = {
    "sum of a list": ("[1.0, 2.0]", "sum(s)", "s[1] = 5.0"),
    "sum of values": ("{'a': 1.0}", "sum(s.values())", "s['a'] = 5.0"),
    "sum of a generator": ("[1.0, 2.0]", "sum(v for v in s)", "s[1] = 5.0"),
    "lists from a generator": ("[[1], [2]]", "len(sum((v for v in s), []))", "s[1].append(0)"),
    "truth of what is yielded": ("[[], []]", "1 + any(v for v in s)", "s[1].append(0)"),
    "unpacked values": ("{'a': [1], 'b': [2]}", "sum(next(zip(*s.values())))", "s['b'][0] = 7"),
    "a key function": ("[[1], [2, 3]]", "max(s, key=len)[0]", "s[0] += [0, 0]"),
    "what a mapped function returns": ("[1.0]", "max(map(lambda i: s[i], [0]))", "s[0] = 4.0"),
    "the larger of two floats": ("[0.5, 0.25]", "max(s[0], s[1] * 3)", "s[0] = 4.0"),
    "the smaller of two equals": ("[2.0, 2.0]", "len(str(min(s[0], 2)))", "s[0] = 2.5"),
    "a chain": ("[[1], [2]]", "sum(itertools.chain.from_iterable(s))", "s[0][0] = 9"),
    "nested equality": ("{'a': [1, (2, [3])]}", "1 + (s == {'a': [1, (2, [3])]})", "s['a'][1][1][0] = 0"),
    "a negative index": ("[1, 2]", "s[-1]", "s.append(5)"),
    "a slice of a list": ("[1, 2, 3]", "sum(s[1:])", "s[2] = 8"),
    "a tuple key": ("{(1, 2): 3}", "s.get((1, 2), 7)", "s.clear()"),
    "an integer key": ("{1: 3}", "s[1]", "s[1] = 4"),
    "the order of keys": ("{'a': 1, 'b': 2}", "s['a'] + s['b'] + ord(next(iter(s)))", "s['a'] = s.pop('a')"),
    "an ordered dict": ("collections.OrderedDict(a=1, b=2)", "next(iter(s.values()))", "s.move_to_end('a')"),
    "a set": ("{'a'}", "1 + ('b' in s)", "s.clear(); s.add('b')"),
    "text": ("['1']", "float(f'{s[0]}.5') + len('%s' % s)", "s[0] = '22'"),
    "one, then true": ("[1]", "len(str(s[0]))", "s[0] = True"),
    "one, then a float": ("[1]", "len(str(s[0]))", "s[0] = 1.0"),
    "the sign of zero": ("[0.0]", "math.copysign(2, s[0])", "s[0] = -0.0"),
    "a comparison": ("[0.5]", "2 if s[0] * 2 > 1.5 else 3", "s[0] = 0.9"),
    "one float in two places": ("[0.25] * 2", "s[0] - 3 * s[1]", "s[1] = 4.0"),
    "a large integer": ("[1000]", "s[0] + 1", "s[0] = 2000"),
    "a large integer becomes small": ("[1000]", "1 + (s[0] - 1 > 500)", "s[0] = 2"),
    "a large count": (
        "[1000]",
        "len([0] * s[0]) + len(list(itertools.islice(range(9999), s[0])))",
        "s[0] = 2000",
    ),
    "a large bound": ("(k := [1000], range(k[0]))", "(s[0][0] - s[1].stop) * 0.5 + 1", "k[0] = 2000"),
    "an enum": ("[Level.LOW]", "s[0] + s[0].value", "s[0] = Level.HIGH"),
    "a cache": ("functools.lru_cache(lambda: random.random())", "s()", "s.cache_clear()"),
    "a tensor's value": ("torch.ones(())", "s.item()", "s.add_(1)"),
    "a test of a mask": ("torch.ones(3).long()", "1 + bool((s > 0).all())", "s[1] = 0"),
    "an address": ("[Scale(1)]", "1 + (id(s[0]) == 0)", "pass"),
    "a namespace": ("types.SimpleNamespace(a=1)", "1 + (s == types.SimpleNamespace(a=1))", "s.a = 2"),
    "an absent attribute": ("Scale(1)", "getattr(s, 'extra', 2)", "s.extra = 5"),
    "vars": ("Scale(1)", "len(vars(s))", "s.extra = 5"),
    "a dict with attributes": ("Attributes(a=1)", "s.a", "s['a'] = 4"),
    "a descriptor": ("type('C', (), {'a': Scale(2)})()", "s.a", "vars(type(s))['a'].factor = 3"),
    "a list in a class": ("type('C', (), {'a': [2]})()", "s.a[0]", "s.a[0] = 3"),
    "a class itself": ("type('C', (), {'a': 2})", "s.a", "s.a = 3"),
    "another class": (
        "Scale(2)",
        "s.factor",
        "s.__class__ = type('C', (Scale,), {'factor': property(bool)})",
    ),
    "an abstract class": ("abc.ABCMeta('C', (), {})", "1 + isinstance(X, s)", "s.register(torch.Tensor)"),
    "a bound method": ("[Scale(2).__call__]", "s[0]()", "s[0].__self__.factor = 3"),
    "a bound builtin": ("[{'a': 1}.get]", "s[0]('a')", "s[0].__self__['a'] = 3"),
    "a partial": ("functools.partial(Scale(2), value=1)", "s()", "s.keywords['value'] = 4"),
    "a partial of a partial": (
        "functools.partial(max, 1)",
        "functools.partial(s, 2)()",
        "s = functools.partial(max, 3)",
    ),
    "a partial of a builtin": ("functools.partial(sum, [1])", "s()", "s.args[0].append(2)"),
    "an iterable": ("Scale(2)", "min(s)[0]", "s.factor = 3"),
    "a named tuple": ("[Pair(1, [2])]", "s[0].second[0]", "s[0] = Pair(1, [3])"),
    "a weak reference": (
        "(k := [Scale(2)], weakref.ref(k[0]))",
        "s[1]().factor if s[1]() else 7",
        "k.clear()",
    ),
    "new code": ("lambda: 2", "s()", "s.__code__ = (lambda: 3).__code__"),
    "a shadowed builtin": ("[1]", "len(s)", "len = lambda _: 5"),
    "two objects become one": ("[Scale(1), Scale(1)]", "1 + (s[0] is s[1])", "s[1] = s[0]"),
    "one object becomes two": ("[Scale(1)] * 2", "1 + (s[0] is s[1])", "s[1] = Scale(1)"),
    "a longer list": ("[1]", "len(s)", "s.append(1)"),
    "an attribute of a tensor": ("torch.ones(1)", "getattr(s, 'gain', 2)", "s.gain = 3"),
    "the shape of a tensor": ("torch.ones(2, 3)", "s.size(0)", "s.t_()"),
    "a NumPy scalar": ("[np.float64(4)]", "float(np.sqrt(s[0]) * s[0])", "s[0] = np.float64(9)"),
}
# The same, for reads that no guard can follow.
UNFOLLOWED = {
    "an array": ("np.ones(2)", "float(s[0])", "s[0] = 4"),
    "an iterator": ("itertools.count(1)", "next(s) // 7 + 1", "pass"),
    "a deque": ("collections.deque([1])", "s[0]", "s[0] = 2"),
    "a getter in C": (
        "type('C', (Scale,), {'a': property(operator.attrgetter('factor'))})(1)",
        "s.a",
        "s.factor = 2",
    ),
    "a special method in C": ("type('C', (), {'__len__': (k := [1]).__len__})()", "len(s)", "k.append(1)"),
    "a builtin as a callback": ("Scale(1)", "sum(map(getattr, [s], ['factor']))", "s.factor = 2"),
    "a field in a format": ("Scale(1)", "int('{0.factor}'.format(s))", "s.factor = 2"),
    "a part of a tensor": ("torch.ones(2)", "s[0].item()", "s.add_(1)"),
    "a tensor's version": ("torch.ones(())", "1 + s._version", "s.add_(1)"),
    "a tensor's offset": ("[X[1:2]]", "s[0].storage_offset()", "s[0] = X[2:3]"),
    "the address of a new object": ("None", "1 + id([]) // 16 % 1", "pass"),
    "a list that is popped": ("[3, 2, 2, 2, 2, 2, 2, 2]", "s.pop()", "pass"),
}


def reading(made, read, change):
    def body(jit):
        names = globals() | {"np": np} | {x.__name__: x for x in (abc, itertools, math, operator, random)}
        exec(f"s = {made}\ndef step():\n    return X * float({read})", names)
        return around(jit(names["step"]), lambda: exec(change, names))

    return body


SCENARIOS |= {name: reading(*row) for name, row in READS.items()}


@scenario
def a_float_is_also_a_constant_of_the_code(jit):
    step = jit(lambda gain: (X * gain + 0.5, 0.5, (0.5, 1)))
    return warm(step, 0.5), warm(step, 0.75)


@scenario
def the_step_writes_to_every_kind_of_place(jit):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        last: object = None

    slotted, plain, table, row, log, latest = Slotted(), Scale(1), collections.OrderedDict(), [0, 0], [], None

    @jit
    def step(x):
        nonlocal latest
        global GAIN
        latest = slotted.last = plain.last = row[1] = table["last"] = y = x * 2
        GAIN = 2
        table.setdefault("first", y)
        log.append(y)

    seen = []
    for call in range(14):
        if call == 7:
            table.clear()
            del plain.last
        globals()["GAIN"] = 3
        step(X + call)
        places = latest, slotted.last, plain.last, row[1], table["last"], log[-1]
        seen.append((latest, [y is latest for y in places], dict(table), GAIN))
    return seen, log


@scenario
def a_buffer_is_assigned_to(jit):
    module = nn.Module()
    module.register_buffer("average", torch.zeros(4))

    @jit
    def step(x):
        module.average = 0.5 * module.average + x

    return warm(step, X, calls=WARM + 2), state(module)


@scenario
def a_set_starts_to_change(jit):
    names = {"a"}
    step = jit(lambda: (names.add("a"), X * 2))
    return around(step, names.clear, lambda: names.symmetric_difference_update("ab")), sorted(names)


@scenario
def a_distribution_has_lazy_properties(jit):
    step = jit(lambda x: torch.distributions.Categorical(logits=x).entropy())
    return warm(step, X), raised(step, X * torch.nan)


@scenario
def new_keys_keep_their_order(jit):
    @jit
    def step(table):
        table.get("b")
        table["a"], table["b"] = X * 2, 1
        table["counts"]["new"].append(X * 3)
        return table

    return [step({"counts": collections.defaultdict(list)}) for _ in range(WARM + 1)]


@scenario
def results_are_made_anew_with_their_sharing(jit):
    @dataclasses.dataclass
    class Output:
        values: object
        extras: dict

    @jit
    def step(x):
        items = [x * 2, torch.tensor([1, 2])]
        items.append(items)
        return Output(items[0], {"items": items, "top": x.max(0), "shape": x.shape, "pair": Pair(x, None)})

    outputs = warm(step, X, calls=WARM + 2)
    for output in outputs:
        output.extras["items"][1].add_(1)
        assert output.extras["items"].pop() is output.extras["items"]
        assert output.values is output.extras["items"][0]
    return [(vars(output), output.extras["top"].indices) for output in outputs]


@scenario
def a_loss_is_read_and_accumulated(jit):
    _, _, train = learner()
    meter = types.SimpleNamespace(total=0.0, losses=[])

    @jit
    def step(x):
        loss = train(x).item()
        meter.total += loss * len(x)
        meter.losses.append(loss)
        return {"mean": -loss / 4}

    return warm(step, X, calls=8), vars(meter)


@scenario
def tensors_start_to_overlap(jit):
    step = jit(lambda a, b: a.mul_(2) + b)
    flat = torch.arange(12.0)
    return (
        warm(step, flat[:4], flat[4:8]),
        warm(step, flat[:4], flat[2:6]),
        warm(step, flat[:4], flat[1:5]),
        flat,
    )


@scenario
def a_size_passes_the_end_of_a_slice(jit):
    step = jit(lambda x: x[:45].tanh() * 1.25)
    return [step(torch.ones(n)) for n in (10, 40, 17, 22, 31, 12, 29, 35, 20, 13, 38, 24, 60)]


@scenario
def a_result_views_one_of_two_aliases(jit):
    step = jit(lambda a, b: (X * 2, b[1:]))
    return warm(step, X, X.detach()), warm(step, X, X + 1)


@scenario
def data_is_rebound_to_what_it_already_was(jit):
    target = torch.zeros(4)

    @jit
    def step(source):
        target.data = source
        return X * 2

    return [(warm(step, source), target.clone()) for source in (X + 1, X + 2)]


@scenario
def an_argument_is_transposed_in_place(jit):
    step = jit(lambda x: x.t_() * 2)
    inputs = [torch.arange(6.0).view(2, 3) for _ in range(WARM + 1)]
    return list(map(step, inputs)), inputs


@scenario
def the_strides_change(jit):
    step, square = jit(lambda x: x * 2), X.view(2, 2)
    return warm(step, square), warm(step, square.t())


@scenario
def an_argument_becomes_a_negated_view(jit):
    step, z = jit(lambda x: x * 2), torch.complex(X, X)
    return [step(z.imag) for _ in range(WARM)], [step(z.conj().imag) for _ in range(WARM)]


@scenario
def the_grad_mode_changes(jit):
    step = jit(lambda: X * (2 if torch.is_grad_enabled() else 3))
    seen = warm(step)
    with torch.no_grad():
        return seen, warm(step)


@scenario
def autocast_is_entered_in_the_step(jit):
    @jit
    def step(x):
        with torch.autocast("cpu"):
            return x @ x

    seen = warm(step, X.view(2, 2))
    torch.set_autocast_dtype("cpu", torch.float16)
    try:
        return seen, warm(step, X.view(2, 2))
    finally:
        torch.set_autocast_dtype("cpu", torch.bfloat16)


@scenario
def a_leaf_is_hooked(jit):
    weight, _, train = learner()
    return around(jit(train), lambda: weight.register_hook(torch.neg), args=[X]), state(weight)


@scenario
def an_accumulator_is_hooked(jit):
    weight, _, train = learner()
    nodes = []

    def hook():
        nodes.append(weight.view_as(weight).grad_fn.next_functions[0][0])
        nodes[0].register_prehook(lambda gradients: (-gradients[0],))

    return around(jit(train), hook, args=[X]), state(weight)


@scenario
def weight_decay_is_switched_on_and_off(jit):
    weight, optimizer, train = learner(weight_decay=0.0)
    changes = [functools.partial(optimizer.param_groups[0].update, weight_decay=x) for x in (0.5, 0.25, 0.0)]
    return around(jit(train), *changes, args=[X]), state(weight)


@scenario
def a_spent_result_refuses_a_second_backward(jit):
    losses = warm(jit(learner()[2]), X, calls=WARM + 1)
    return losses, [raised(loss.backward) for loss in losses]


@scenario
def results_can_be_differentiated_later(jit):
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Dropout(), nn.Tanh())

    @jit
    def step(x, gain):
        left, right = model(x.t()).chunk(2, dim=1)
        return left * gain, right[1:], left.max(0), x[0]

    seen, leaf = [], X.view(2, 2).clone().requires_grad_()
    for gain in [2.0] * (WARM + 1) + [3.0] * 2:
        scaled, rows, top, first = step(leaf * 2, gain)
        (slope,) = torch.autograd.grad(scaled.sum(), leaf, create_graph=True)
        (slope.square().sum() + rows.sum() + top.values.sum() + first.sum()).backward()
        seen.append((scaled, rows, top, state(model, leaf), raised(scaled.sum().backward)))
    return seen


@scenario
def a_result_notices_that_what_it_saved_has_changed(jit):
    weight = X.clone().requires_grad_()
    step = jit(lambda x: (x * weight).exp())
    outputs = warm(step, x := X / 4, calls=WARM + 3)
    outputs[-1].detach().add_(1)
    seen = [raised(output.sum().backward) for output in outputs[-2:]]
    x.add_(1)
    return seen, raised(outputs[-3].sum().backward), state(weight)


@scenario
def a_large_gradient_is_reused_only_if_nothing_holds_it(jit):
    weight, _, train = learner(size=2**15)
    step, kept = jit(train), []
    for keep in [lambda _: None] * WARM + [
        lambda g: g,
        torch.detach,
        lambda g: g[:9],
        torch.Tensor.numpy,
    ] * 2:
        step(torch.randn(2**15))
        kept.append(keep(weight.grad))
    return kept


@scenario
def a_failed_check_leaves_gradients_and_generator_as_eager_does(jit):
    table = nn.Embedding(2**12, 8)

    @jit
    def step(rows):
        looked_up = table(rows)
        table.zero_grad()
        (looked_up * torch.rand(8)).sum().backward()

    warm(step, torch.tensor([1, 2]), calls=WARM + 1)
    return raised(step, torch.tensor([1, 2**12])), state(table)


@scenario
def a_generator_is_replaced(jit):
    step = jit(lambda generator: X * torch.rand(4, generator=generator))
    return [warm(step, torch.Generator().manual_seed(seed)) for seed in (1, 2)]


@scenario
def arithmetic_on_a_float_starts_to_raise(jit):
    step = jit(lambda divisor: X * (1 / divisor))
    return warm(step, 2.0), raised(step, 0.0), raised(step, 1e-300), step(4.0)


@scenario
def python_uses_most_of_its_syntax(jit):
    class Base:
        def apply(self, *values, scale=1):
            return sum(values) * scale

    class Derived(Base):
        def apply(self, *values, **options):
            return super().apply(*values, **options)

    @contextlib.contextmanager
    def doubled(values):
        try:
            yield [value * 2 for value in values]
        finally:
            values.clear()

    def parts(x):
        yield from x.split(2)

    options = {"scale": 2}

    @jit
    def step(x):
        import math as numbers

        first, *rest = parts(x)
        with doubled([first, *rest]) as values:
            try:
                shift = options["shift"]
            except KeyError:
                shift = numbers.pi
            named = {f"{i:02}": value for i, value in enumerate(values) if i in {0, 1}}
        while named and not (total := Derived().apply(*named.values(), **options)).requires_grad:
            return -total + shift
        return None

    return around(step, lambda: options.update(scale=3), args=[X])


@scenario
def a_second_backward_stops_where_eager_does(jit):
    weight, earlier, later = (torch.ones(4, requires_grad=True) for _ in range(3))

    @jit
    def step(x):
        before = earlier * x
        loss = (weight * x).square().sum()
        loss.backward()
        return later * x, loss, before

    after, loss, before = warm(step, X, calls=12)[-1]
    outcomes = raised(lambda: (loss + weight.sum()).backward(inputs=[weight]))
    outcomes = outcomes, raised((before.sum() + loss + after.sum() + weight.sum()).backward)
    return outcomes, weight.grad, earlier.grad, later.grad


@scenario
def counters_are_read_midway(jit):
    count, product, turns = torch.zeros(()), torch.ones((), dtype=torch.float64), torch.tensor(0)

    @jit
    def step(x, rate):
        count.add_(1)
        turns.add_(1)
        product.mul_(rate ** count.item())
        return x * math.sqrt(float(product)) + (math.cos(count.item()) if turns > 6 else 0.5)

    seen = [step(X, 0.9 + call / 100) for call in range(12)]
    count.fill_(2)
    turns.zero_()
    return seen, warm(step, X, 0.8), raised(step, X, -0.5), count, product


@scenario
def a_view_is_taken_of_a_weights_alias(jit):
    weight, _, train = learner()
    alias = weight.detach()
    views = warm(jit(lambda x: (train(x), alias[1:])[1]), X, calls=6)
    return [(view.requires_grad, view._base is alias) for view in views], views


@scenario
def right_answers_are_counted(jit):
    meter = types.SimpleNamespace(right=1000, seen=2000)

    @jit
    def step(x):
        hits = (x > 0).sum()
        right = hits.item()
        meter.right += right
        meter.seen += len(x)
        return right, float(hits), meter.right / meter.seen, 2

    seen = [step(torch.randn(4)) for _ in range(12)]
    meter.right, meter.seen = 0, -4
    return seen, raised(step, X), [step(torch.randn(4)) for _ in range(4)], vars(meter)


@pytest.mark.parametrize("name", ["Adagrad", "Adamax", "NAdam", "RAdam"])
def test_optimizers_that_read_their_step_count_replay(name):
    def body(jit):
        weight, optimizer, step = learner(getattr(torch.optim, name), weight_decay=0.1)
        halve = functools.partial(optimizer.param_groups[0].update, lr=0.005)
        return around(jit(step), halve, *[lambda: None] * 5, args=[X]), state(weight, optimizer)

    step = assert_agrees(body).step
    assert step._replays > 20


def test_no_result_waits_for_the_collector():
    _, _, train = learner()
    step = wholestep.compile(lambda x: Scale(train(x)))
    gc.disable()
    try:
        results = [weakref.ref(step(X)) for _ in range(WARM + 2)]
        assert [result() for result in results] == [None] * len(results)
    finally:
        gc.enable()
    assert step._replays


def test_a_home_made_bias_correction_replays():
    def body(jit):
        schedule = types.SimpleNamespace(steps=1000)

        @jit
        def step(x):
            schedule.steps += 1
            return x * math.sqrt(1 - 0.999**schedule.steps)

        return warm(step, X, calls=12)

    step = assert_agrees(body).step
    assert step._replays > 8


@pytest.mark.parametrize("name", SCENARIOS)
def test_replays_and_agrees(name):
    steps = assert_agrees(SCENARIOS[name]).steps
    assert all(step._replays for step in steps), [step._replay_refusal for step in steps]


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_refuses_and_agrees(name):
    step = assert_agrees(reading(*UNFOLLOWED[name])).step
    assert not step._replays
    assert step._replay_refusal[1:] == ("<string>", 3)


@pytest.mark.parametrize(
    "use",
    [
        math.exp,
        lambda loss: math.fsum([loss]),
        lambda loss: sum(map(float, [loss, loss])),
        lambda loss: sum(map(torch.Tensor.item, [loss, loss])),
        lambda loss: sorted([2 * loss, loss], key=float)[0],
        lambda loss: Metric(loss).real,
    ],
)
def test_a_value_that_c_code_reads_is_never_stale(use):
    def body(jit):
        step = jit(lambda x: use(x.sin().sum()))
        return [step(torch.randn(4)) for _ in range(12)]

    assert_agrees(body)


NEEDED_BY = {
    "PRESENT": "the order of keys",
    "ABSENT": "an absent attribute",
    "EQUAL": "one, then true",
    "SAME": "one object becomes two",
    "SAME_NUMBER": "one float in two places",
    "TYPE": "another class",
    "CLASS": "a class itself",
    "TENSOR": "the_strides_change",
    "UNHOOKED": "a_leaf_is_hooked",
    "LENGTH": "a longer list",
    "AMBIENT": "the_grad_mode_changes",
    "DISTINCT": "two objects become one",
    "OVERLAP": "tensors_start_to_overlap",
    "ASSUMED": "a test of a mask",
    "IN_DOMAIN": "a_size_passes_the_end_of_a_slice",
}


@pytest.mark.skipif(not hasattr(_core, "skip_check"), reason="needs a build with WHOLESTEP_TEST_HOOKS")
@pytest.mark.parametrize("check", _core.CHECKS.split())
def test_each_kind_of_guard_is_needed(check):
    _core.skip_check(check)
    try:
        assert run_both_ways(SCENARIOS[NEEDED_BY[check]]).difference()
    finally:
        _core.skip_check(None)
