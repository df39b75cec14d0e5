"""Random steps that are called until they replay, while the Python state around them keeps changing.

python -m fuzz.warm FIRST_SEED COUNT
"""

import dataclasses
import random
import sys
import textwrap

import wholestep

from .compare import difference
from .generate import Writer, write
from .phrases import CHANGES, STATEMENTS
from .program import load

WARM_CALLS = 26
SETUP = """\
class Settings:
    gain, names = 1.0, ["a"]
    @property
    def twice(self):
        return 2 * self.gain
class Derived(Settings):
    def scaled(self, value, by=0.5):
        return value * by * self.gain
settings, table, stages, shift = Derived(), {"a": 0.5, "b": 2}, [torch.tanh], 0.25
alias = table
seeing = observe
def observe(*call, names):  # each run has classes of its own
    names = {k: v for k, v in names.items() if k.lower() not in ("settings", "derived")}
    return seeing(*call, names=names)"""
# Each makes the first argument depend on Python state.
READS = """\
x = x * settings.gain
x = x + settings.twice
x = settings.scaled(x)
x = x * sum(table[name] for name in settings.names if name in table)
x = x + max(table.values()) + len(table)
x = x - table.get("c", 1)
x = [x := stage(x) for stage in stages][-1] if stages else x
x = x + shift if state.flag else x - shift
x = x * (1 - state.scale) if state.scale < 0.6 else x
x = x + (alias is table)
alias["b"] = 3
state.last = x.detach()
x = x * getattr(settings, "extra", 1.0)""".splitlines()
PYTHON_CHANGES = """\
Settings.gain = {constant}
Derived.gain = {constant}
settings.gain = {constant}
settings.extra = {constant}
settings = Derived()
Settings.names.append("b")
Derived.scaled.__defaults__ = ({constant},)
table["a"] = {constant}
table["b"] = {constant}
table["c"] = {constant}
table = dict(table)
alias = dict(table)
alias = table
stages.append(torch.sin)
stages[:1] = [torch.cos]
shift = {constant}
shift = torch.tensor(0.5)
shift = state.scale
[t.sum().backward(retain_graph=True) for t in result or () if t.grad_fn]""".splitlines()


def source_of(seed, statements=4, calls=WARM_CALLS):
    chooser = random.Random(seed)
    features = chooser.sample(sorted(set(STATEMENTS) - {"halves", "extremes"}), 2)
    program = write(seed, features, chooser.randrange(1, statements + 1), 0, chooser.random() < 0.7, calls)
    blanks = Writer(seed, features)
    changes = []
    for call in range(5, calls - 1, 4):  # long enough apart for a new plan
        for phrases in chooser.choices([PYTHON_CHANGES, CHANGES], [3, 1], k=chooser.choice([1, 2])):
            changes.append(
                f"if call == {call}:\n" + textwrap.indent(blanks.fill(chooser.choice(phrases)), "    ")
            )
    program = dataclasses.replace(
        program,
        setup=(*program.setup, SETUP),
        body=(*chooser.sample(READS, 3), *program.body),
        returned=tuple(name if chooser.random() < 0.3 else f"{name}.detach()" for name in program.returned),
        before_calls=(*program.before_calls, *changes),
    )
    return str(program)


def check(seed):
    """The first difference from eager, and the compiled step."""
    source, steps = source_of(seed), []

    def jit(function):
        steps.append(wholestep.compile(function))
        return steps[-1]

    problem = difference(load(source), source, jit)
    return problem and f"{problem}\n{source}", steps[0]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = 0
    for seed in range(first, first + count):
        problem, step = check(seed)
        print(f"{seed}: {step._replays} replays", step._replay_refusal or "", problem or "", flush=True)
        failures += bool(problem)
    sys.exit(bool(failures))
