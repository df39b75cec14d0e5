"""The programs of warm.py and heap.py, cut into functions, with Python that no replay can skip in between.

    python -m fuzz.regions tensors|heap FIRST_SEED COUNT

Regions need no compiler, so their graphs are interpreted.
"""

import ast
import os
import random
import sys
from unittest import mock

import wholestep

from . import heap, warm
from .compare import difference
from .program import load

# What runs between two regions of one call. `call` counts the step's calls.
TENSOR_INTERLUDES = """\
print(end="")
float(x.sum())
settings.gain = 1.5 if call % 5 == 4 else 1.0
table["a"] = 0.5 + call // 6
Settings.names[:] = ["a", "b"][: 1 + call // 8]
if call == 9: stages.append(torch.sin)
if call % 7 == 6: print(end=""); x = x + torch.rand(()); torch.randn(3)
if call == 10: w0.data.mul_(0.5)
if call == 8: w1.register_hook(lambda g: g * 2) if w1.requires_grad else None""".splitlines()


def _names(statements, context):
    found = (x for statement in statements for x in ast.walk(statement) if isinstance(x, ast.Name))
    return {x.id for x in found if isinstance(x.ctx, context)}


def _as_call(name, chunk, known, later, declared):
    """The definition of a function that does what the statements do, and the statement that calls it."""
    inner = [
        x
        for s in chunk
        for x in ast.walk(s)
        if isinstance(x, ast.comprehension | ast.Lambda | ast.FunctionDef)
    ]
    stored = _names(chunk, ast.Store) - _names([x.target for x in inner if hasattr(x, "target")], ast.Store)
    given = ", ".join(sorted((_names(chunk, ast.Load) | stored) & known))
    kept = "[" + ", ".join(sorted(stored & later - set(declared))) + "]"
    definition = ast.parse(f"def {name}({given}): return {kept}").body[0]
    definition.body[:0] = [ast.Global(declared)] * bool(declared) + chunk
    return definition, ast.parse(f"{kept} = {name}({given})").body[0]


def cut(source, name, chooser, interlude):
    """Moves runs of the function's statements into functions, which return only what is needed."""
    tree = ast.parse(source)
    owner = next(
        x for x in ast.walk(tree) if any(getattr(y, "name", "") == name for y in getattr(x, "body", ()))
    )
    step = next(x for x in owner.body if getattr(x, "name", "") == name)
    waiting, step.body = step.body, []
    declared = waiting[0].names if isinstance(waiting[0], ast.Global) else []
    known = {argument.arg for argument in step.args.args}
    while waiting:
        chunk = waiting[: min(chooser.randint(1, 6), len(waiting) - 1) or 1]
        del waiting[: len(chunk)]
        stays = ast.Return | ast.Global | ast.Nonlocal | ast.Delete | ast.FunctionDef
        if chooser.random() < 0.2 or any(isinstance(x, stays) for s in chunk for x in ast.walk(s)):
            step.body += chunk
        else:
            later = _names(waiting, ast.Load | ast.Store | ast.Del)
            definition, call = _as_call(f"part{len(waiting)}", chunk, known, later | {"x"}, declared)
            place = step.body if chooser.random() < 0.3 else None
            place.append(definition) if place is not None else owner.body.insert(
                owner.body.index(step), definition
            )
            step.body.append(call)
            chunk = [call]
        known |= _names([s for s in chunk if not isinstance(s, ast.Expr)], ast.Store) & _names(
            waiting, ast.Load | ast.Store
        )
        known -= {*declared, *_names(chunk, ast.Del), *_comprehended(chunk)}
        if waiting and chooser.random() < 0.6:
            step.body += ast.parse(interlude()).body
    return ast.unparse(ast.fix_missing_locations(tree)) + "\n"


def _comprehended(statements):
    loops = [x for s in statements for x in ast.walk(s) if isinstance(x, ast.comprehension)]
    return _names([loop.target for loop in loops], ast.Store)


class Compiler:
    """Counts the regions that its steps replay."""

    replayed = 0

    def __call__(self, function):
        with mock.patch.dict(os.environ, WHOLESTEP_INTERPRET="1"):
            step = wholestep.compile(function)

        def counting(*args):
            result = step(*args)
            self.replayed += len(wholestep.stats(step).regions)
            return result

        return counting


def check_tensors(seed):
    """The first difference from eager, and how many regions were replayed."""
    chooser, jit = random.Random(seed), Compiler()
    source = warm.source_of(seed, statements=12, calls=14)
    source = cut(source, "plain_step", chooser, lambda: chooser.choice(TENSOR_INTERLUDES))
    problem = difference(load(source), source, jit)
    return problem and f"seed {seed}: {problem}\n{source}", jit.replayed


def check_heap(seed):
    chooser, jit, blanks = random.Random(seed), Compiler(), heap.Blanks(seed)
    source, changes = heap.write_program(seed, tensor_lines=True)

    def interlude():
        return f"print(end=''); {blanks.say(heap.phrases(heap.WRITES))}"

    problem = heap.compare(cut(source, "step", chooser, interlude), changes[:16], jit)
    return problem and f"seed {seed}: {problem}", jit.replayed


if __name__ == "__main__":
    check = {"tensors": check_tensors, "heap": check_heap}[sys.argv[1]]
    first, count = map(int, sys.argv[2:])
    failures = replayed = 0
    for seed in range(first, first + count):
        problem, regions = check(seed)
        failures, replayed = failures + bool(problem), replayed + regions
        if problem:
            print(problem, flush=True)
    print(f"{failures} of {count} programs differ; {replayed} regions were replayed")
    sys.exit(bool(failures))
