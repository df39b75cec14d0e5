"""Gives each function that replay allows every kind of operand that changes between calls.

python -m fuzz.operands [COUNT]
"""

import builtins
import copy
import functools
import itertools
import math
import operator
import random
import sys
import types
import warnings

import numpy as np
import torch
from conformance.harness import difference

import wholestep
from wholestep.replay import allowed

CALLS = 10
# By name, how the step comes by each.
OPERANDS = {
    "rate": "state.rate",
    "count": "state.count",
    "few": "state.few",
    "text": "state.text",
    "items": "state.items",
    "table": "state.table",
    "pair": "state.pair",
    "fresh": "[state.rate, 2.0, state.count]",
    "kept": "state.kept",
    "counter": "state.counter",
    "reading": "state.counter.item()",
    "whole": "state.whole",
    "loss": "y.sum()",
    "hits": "(y > 1).sum()",
    "losses": "[y.sum(), y[0]]",
    "computed": "y.sum().item()",
    "tally": "(y > 1).sum().item()",
    "total": "state.count + (y > 1).sum().item()",
    "results": "[y.sum().item(), 0.5]",
}
AFTER_THE_GRAPH = "loss", "hits", "losses", "computed", "tally", "total", "results"
EXPRESSIONS = """\
-a; +a; not a; a[b]; a[:b]; [*a]; {a: b}; {a, b}; (a, b) == (b, a); [a] < [b]; f'{a}'; f'{a:.3}'
'%s' % (a,); '%f' % a; '{}'.format(a); a if a > b else b; a.real; list(map(float, a)); sum(map(abs, a))
sorted(a, key=float); max(a, key=float); list(map(math.exp, a)); sum(x for x in a); np.exp(a); np.float64(a)
functools.reduce(operator.add, a); functools.partial(math.sqrt, a)(); math.sqrt(*[a]); float(*[a])
functools.partial(float, a)(); a.__float__(); a.__add__(b); a.is_integer(); a.index(b); a.count(b); a.get(b)
torch.tensor(a); torch.full((2,), a); torch.ones(2).pow(a); torch.arange(a); torch.ones(2).add(1, alpha=a)"""
FORMS = [f"a {symbol} b" for symbol in "+ - * / // % ** < <= == != in and or & <<".split()]
FORMS += EXPRESSIONS.replace("\n", "; ").split("; ")
ENDLESS = itertools.count, itertools.cycle, itertools.repeat
SLOW = math.factorial, math.perm, itertools.combinations, itertools.permutations
BY_ADDRESS = hash, object, super
MODULES = builtins, math, operator, itertools, functools
GLOBALS = {module.__name__: module for module in (*MODULES, torch)} | {"np": np}


def forms():
    yield from FORMS
    for module in MODULES:
        for name, function in sorted(vars(module).items()):
            is_allowed = callable(function) and function in allowed._FUNCTIONS
            if is_allowed and not name.startswith("_") and function not in (*ENDLESS, *SLOW, *BY_ADDRESS):
                yield from (f"{module.__name__}.{name}({arguments})" for arguments in ("a", "a, b"))


def sources():
    for form in forms():
        seconds = OPERANDS if "b" in compile(form, "", "eval").co_names else ["few"]
        for a, b in itertools.product(OPERANDS, seconds):
            lines = ["state.counter += 1", "state.whole += 1", "y = x * 0.25", f"a = {OPERANDS[a]}"]
            lines += [f"b = {OPERANDS[b]}", f"found = {form}"]
            lines += ["found = list(found) if hasattr(found, '__next__') else found"]
            if a not in AFTER_THE_GRAPH and b not in AFTER_THE_GRAPH:
                lines += ["y = y * found if type(found) is float else y"]
            yield "\n    ".join(["def step(x, state):", *lines, "return found, y"])


def outcomes(source, jit):
    names = dict(GLOBALS)
    exec(source, names)
    step, chance, seen = jit(names["step"]), random.Random(0), []
    state = types.SimpleNamespace(items=[0, 0], table={}, kept=torch.zeros(()))
    state.counter, state.whole = torch.zeros(()), torch.zeros((), dtype=torch.int64)
    for call in range(CALLS):
        x = torch.tensor([chance.randrange(-9, 30) for _ in range(2)], dtype=torch.float32)
        state.rate, state.count, state.few = chance.uniform(-1, 4), 300 + call, call // 7
        state.items[:], state.pair = [chance.random(), chance.random()], (chance.random(), state.count)
        state.table[0], state.text = chance.random(), str(call // 6)
        state.kept.fill_(chance.randrange(9))
        try:
            seen.append(copy.deepcopy(step(x, state)))
        except Exception as error:
            seen.append(type(error))
            if call == 0:
                break
    return seen, step


def check(source):
    """How it differs from eager, if it does, and whether it was replayed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        want, _ = outcomes(source, lambda step: step)
        if len(want) < CALLS or " at 0x" in str(want):
            return None, False
        got, step = outcomes(source, wholestep.compile)
    problem = repr(want) != repr(got) and difference(want, got)
    return f"{source}\n  {problem}" if problem else None, step._replays > 0


if __name__ == "__main__":
    chosen = list(sources())
    chosen = random.Random(0).sample(chosen, int(sys.argv[1])) if sys.argv[1:] else chosen
    failures = replayed = 0
    for problem, was_replayed in map(check, chosen):
        replayed += was_replayed
        failures += bool(problem)
        if problem:
            print(problem, flush=True)
    print(f"{len(chosen)} steps: {failures} failed, {replayed} replayed")
    sys.exit(bool(failures))
