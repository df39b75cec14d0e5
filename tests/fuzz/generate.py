"""Writes random programs. Each statement runs eagerly as it is written, so that the next one can fit it."""

import functools
import random
import re
import textwrap
import warnings

import torch
from hypothesis import strategies as st

from .phrases import ACCUMULATED_STEP, CHANGES, ERRORS, LAYOUTS, OPTIMIZERS, STATEMENTS
from .program import GLOBALS, Program

MAX_ELEMENTS = 50_000
WEIGHTS = ("w0", "w1", "w2")
RARE = ("halves", "extremes")
# A known difference: a write that autograd does not see, after a call whose intermediates eager saves.
UNSEEN_WRITE = re.compile(r"\.data\.mul_|\.data = |numpy\(\)\[")
SAVES_INTERMEDIATES = re.compile(r"max\(\)|amax|amin|norm|logsigmoid|logsumexp|prod")


def is_usable(value):
    try:
        return isinstance(value, torch.Tensor) and value.is_leaf in (True, False)
    except RuntimeError:  # autograd refuses some views once their base has been written
        return False


class Blanks:
    """The blanks of one phrase. Each is chosen when first read, and raises IndexError if nothing fits."""

    def __init__(self, writer):
        self.writer, self.random = writer, writer.random

    def __getitem__(self, blank):
        return getattr(self, blank)

    def _pick(self, fits=lambda name, tensor: True):
        names = [name for name, tensor in self.writer.tensors() if fits(name, tensor)]
        # Favouring the newest makes long chains.
        return self.random.choice(names[-3:] if self.random.random() < 0.5 else names)

    @property
    def _tensor(self):
        return self.writer.names[self.t]

    @functools.cached_property
    def new(self):
        return f"v{len(self.writer.body)}"

    @functools.cached_property
    def other(self):
        return f"v{100 + len(self.writer.body)}"

    @functools.cached_property
    def t(self):
        return self._pick()

    @functools.cached_property
    def u(self):
        """Broadcasts with `t`."""
        shape = self._tensor.shape[::-1]
        return self._pick(
            lambda _, u: all(a == b or 1 in (a, b) for a, b in zip(shape, u.shape[::-1], strict=False))
        )

    @functools.cached_property
    def source(self):
        """May be written into `t`. It is copied unless it is new, since a change may make arguments alias."""
        tensor = self.writer.names[self.u]
        is_apart = self.u.startswith("v") and not tensor._is_view()
        is_apart &= tensor.untyped_storage().data_ptr() != self._tensor.untyped_storage().data_ptr()
        return self.u if is_apart or self.u == self.t else f"{self.u}.clone()"

    @functools.cached_property
    def factor(self):
        size = self._tensor.shape[-1]
        return self._pick(lambda _, u: u.dim() and u.shape[-min(2, u.dim())] == size)

    @functools.cached_property
    def row(self):
        return self._pick(lambda _, t: t.dim() and t.shape[-1] == self.writer.sizes[1])

    @functools.cached_property
    def local(self):
        return self._pick(lambda name, _: name.startswith(("v", "x")))

    @functools.cached_property
    def leaf(self):
        return self._pick(lambda _, t: t.requires_grad and t.is_leaf)

    @functools.cached_property
    def graph(self):
        return self._pick(lambda _, t: not t.is_leaf)

    @functools.cached_property
    def whole(self):
        """Not a view: eager itself can crash when one is hooked after its base has changed."""
        return self._pick(lambda _, t: not t.is_leaf and not t._is_view())

    @functools.cached_property
    def earlier(self):
        return self._pick(lambda _, t: t.requires_grad)

    @functools.cached_property
    def weight(self):
        return self.random.choice(WEIGHTS)

    @functools.cached_property
    def dim(self):
        return self.random.choice(range(-self._tensor.dim(), self._tensor.dim()))

    @property
    def place(self):
        return self.random.choice(range(self._tensor.shape[self.dim]))

    @property
    def places(self):
        return ", ".join(
            str(self.random.choice(range(-len(self._tensor), len(self._tensor)))) for _ in range(3)
        )

    @property
    def order(self):
        return self.random.sample(range(self._tensor.dim()), self._tensor.dim())

    @property
    def flag(self):
        return self.random.random() < 0.5

    @property
    def small(self):
        return self.random.choice([0, 1, 2, 3])

    @property
    def constant(self):
        return self.random.choice([0, 1, 2, -1, 0.0, 1.0, 0.5, -0.75, 1.5, 0.1])

    @functools.cached_property
    def inexact(self):
        """A product with it must be rounded."""
        return self.random.choice([255, 1.7, 0.3, 1 / 0.07])

    @functools.cached_property
    def extreme(self):
        """Its square is beyond float32."""
        return self.random.choice([1e20, 1e-25])

    @property
    def number(self):
        return "state.scale" if self.random.random() < 0.3 else self.constant


class Writer:
    def __init__(self, seed, features):
        self.random, self.features = random.Random(seed), features
        self.names = dict(GLOBALS)
        self.body = []
        choices = [2, 3, 4, 5] * 3 + [1, 8, 16, 17, 35, 64, 70, 130]
        self.sizes = [self.random.choice(choices) for _ in range(3)]

    def tensors(self):
        return [(name, value) for name, value in self.names.items() if is_usable(value) and name != "index"]

    def fill(self, phrase):
        return phrase.format_map(Blanks(self))

    def run(self, lines):
        exec("\n".join(lines), self.names)
        return tuple(lines)

    def tensor(self, *shapes):
        return self.random.choice(LAYOUTS).format(shape=self.random.choice(shapes))

    def setup(self):
        a, b, c = self.sizes
        tied = ["w0", "nn.Parameter(w0.detach()[0])"] if self.random.random() < 0.2 else []
        w2 = self.random.choice(
            tied or [f"{self.tensor((b,), (a, 1), (c,), (1,))}.detach().requires_grad_()"]
        )
        buffer = "w0.detach()" if self.random.random() < 0.1 else self.tensor((a, b), (b,), (a, c))
        return self.run(
            [
                f"torch.set_default_dtype(torch.{self.random.choice(['float32', 'float64'])})",
                f"w0 = nn.Parameter({self.tensor((a, b), (b, b))})",
                f"w1 = nn.Parameter({self.tensor((b, c))})",
                f"w2 = {w2}",
                f"buffer = {buffer}",
                "index = torch.tensor([1, 0, 1])",
                f"layer = nn.Linear({b}, {c})",
                f"norm = nn.BatchNorm1d({b}, eps=0.1)",
                "parameters = list(dict.fromkeys([w0, w1, w2, *layer.parameters(), *norm.parameters()]))",
                "optimizer = torch.optim." + self.fill(self.random.choice(OPTIMIZERS)),
                "state = types.SimpleNamespace(scale=0.75, count=0, flag=True)",
                "state.carried, state.seen = torch.ones(2), torch.zeros(())",
                "log = []",
            ]
        )

    def arguments(self):
        a, b, c = self.sizes
        a = 0 if self.random.random() < 0.02 else a
        y = self.random.choice(["x", "x[0]"]) if a and self.random.random() < 0.15 else None
        return self.run(
            [f"x = {self.tensor((a, b), (a, b), (2, a, b))}", f"y = {y or self.tensor((a, b), (a, c), (b,))}"]
        )

    def say(self, phrase, may_fail=False):
        """Adds the phrase to the step if it fits, and returns whether it did."""
        try:
            line = self.fill(phrase)
        except (IndexError, TypeError):
            return False
        if UNSEEN_WRITE.search(line) and any(map(SAVES_INTERMEDIATES.search, self.body)):
            return False
        known = dict(self.names)
        try:
            self.run([line])
            fits = all(tensor.numel() <= MAX_ELEMENTS and tensor.dim() <= 5 for _, tensor in self.tensors())
        except Exception:
            fits = may_fail
            self.names.clear()
            self.names.update(known)
            if self.random.random() < 0.8:
                indented = textwrap.indent(line, "    ")
                line = f"try:\n{indented}\nexcept Exception as error:\n    log.append(type(error))"
        if fits:
            self.body.append(line)
        else:
            self.names.clear()
            self.names.update(known)
        return fits

    def statement(self):
        if "errors" in self.features and self.random.random() < 0.05:
            self.say(self.random.choice(ERRORS), may_fail=True)
            return
        phrases = STATEMENTS[self.random.choice([name for name in self.features if name in STATEMENTS])]
        for _ in range(4):
            if self.say(
                self.random.choice(phrases), "errors" in self.features and self.random.random() < 0.2
            ):
                return

    def train(self):
        terms = [name for name, tensor in self.tensors() if not tensor.is_leaf][-6:] or ["w0"]
        terms = self.random.sample(terms, min(len(terms), 3))
        ending = ["loss.backward()", "optimizer.step()"]
        if self.random.random() < 0.8:
            ending.insert(self.random.choice([0, 2]), "optimizer.zero_grad(set_to_none={flag})")
        if self.random.random() < 0.1:
            ending = ["(loss / 2).backward()\nstate.count += 1", ACCUMULATED_STEP]
        for phrase in ["loss = " + " + ".join(f"{term}.sin().mean()" for term in terms), *ending]:
            self.say(phrase, "errors" in self.features)

    def change(self, calls):
        line = self.fill(self.random.choice(CHANGES))
        return f"if call == {max(self.random.randrange(1, calls), self.random.randrange(calls))}:\n    {line}"


def write(seed, features, statements, changes, trains, calls=4):
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        writer = Writer(repr((seed, features, statements, changes, trains)), ["arithmetic", *features])
        try:
            setup, arguments = writer.setup(), writer.arguments()
            for _ in range(statements):
                writer.statement()
            if trains:
                writer.train()
                for _ in range(writer.random.choice([0, 0, 2])):
                    writer.statement()
        finally:
            torch.set_default_dtype(torch.float32)
    names = [name for name, _ in writer.tensors()]
    returned = dict.fromkeys([names[-1], *writer.random.sample(names, writer.random.choice([0, 1, 2, 4]))])
    before_calls = (*arguments, *(writer.change(calls) for _ in range(changes)))
    return Program(setup, tuple(writer.body), tuple(returned), before_calls, calls)


def programs(calls):
    """Each program has a few features, so that those few meet often."""
    features = [*(name for name in STATEMENTS for _ in range(1 if name in RARE else 3)), "errors", "errors"]
    return st.builds(
        write,
        seed=st.integers(0, 2**62),
        features=st.lists(st.sampled_from(features), min_size=2, max_size=7),
        statements=st.integers(3, 20),
        changes=st.integers(0, 3),
        trains=st.sampled_from([True, True, False]),
        calls=st.just(calls),
    )
