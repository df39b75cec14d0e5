"""Random Python that reads and writes a small heap of shared objects, around one tensor operation.

    python -m fuzz.heap FIRST_SEED COUNT

Every step has the same graph, so a program costs milliseconds. Values are few, so that guards often pass.
"""

import collections
import functools
import random
import sys

import torch

import wholestep

CALLS = 40
SETUP = """\
class Base:
    n = 1
    def get(self, extra=0.5):
        return self.n + extra
class Plain(Base):
    @property
    def twice(self):
        return self.n * 2
class Slots:
    __slots__ = ("n", "box")
half, large = 0.5, 1000
a, b, s = Plain(), Plain(), Slots()
d, e = {"n": 1, "m": half}, collections.OrderedDict(n=half, m=2)
f = collections.defaultdict(int)
l, m, t = [1, half, large], [2, 2], (1, half)
a.box, b.box, s.box, s.n = l, m, l, 2
call, tags = functools.partial(a.get, 1), {"n"}
def cells():
    n = 1
    def read():
        return n
    def write(value):
        nonlocal n
        n = value
    return read, write
read, write = cells()
"""
OBJECTS, DICTS, LISTS = ["a", "b"], ["d", "e", "vars(b)"], ["l", "m", "a.box", "s.box"]
CONSTANTS = ["1", "2", "True", "0.5", "1.0", "-0.0", "1000", "half", "large"]
READS = """\
{constant} | {object}.n | {object}.twice | {object}.get() | {object}.get({number}) | s.n | call()
read() | Base.n | {dict}.get({key}, {number}) | d[{key}] | f[{key}] | len({dict}) | ({key} in {dict})
({key} in tags) | t[1] | sum(d.values()) | next(iter(e.values())) | ord(next(iter(d))) | max(e.values())
(d == e) | sum(f.values()) | {list}[0] | {list}[-1] | len({list}) | sum({list})
min(x * 2 for x in {list}) | sorted({list})[0] | [*t][0] | ({list} == {list}) | ({list} is {list})
({object} is {object}) | ({number} in {list}) | {list}[1:][0] | ({number} + {number})
({number} % {number}) | ({number} // {number})
({number} * {number}) | ({number} / {number}) | -{number} | ({number} < {number})
({number} if {number} else {number}) | ({number} or {number}) | abs({number}) | len(str({number}))
getattr({object}, {key}, {number}) | isinstance({number}, float) | dict(d, n={number})[{key}]
(t + t)[3]"""
WRITES = """\
{object}.n = {number} | s.n = {number} | {dict}[{key}] = {number} | {list}[0] = {number}
write({number}) | {list}[-1] = {number} | {object}.box = {list} | s.box = [{number}, 1]
d.setdefault({key}, {number}) | e.update(d) | d.update(m={number}) | half = {number} | large = {number}
l, m = m, l | a = b | tags.add({key}) | t = ({number}, {number}) | setattr({object}, {key}, {number})
f[{key}] = {number} | d = dict(e) | {object}.n += 1 | f[{key}] += 1 | {list}[0] += 1 | write(read() + 1)"""
CHANGES = """\
Base.n = {constant} | Plain.n = {constant} | {dict}.pop({key}, 0) | e.move_to_end({key}) | f.clear()
b = Plain() | {list}.reverse() | {list}.append({constant}) | l = [1, 2] | m = l
e = collections.OrderedDict(d) | tags.clear() | Base.get.__defaults__ = ({constant},)
call = functools.partial(b.get, {constant}) | read, write = cells()"""


def phrases(text):
    return text.replace("\n", " | ").split(" | ")


class Blanks:
    def __init__(self, seed):
        self.random, self.depth = random.Random(seed), 0

    def __getitem__(self, blank):
        if blank == "number":
            return self.say(phrases(READS) if self.depth < 3 else CONSTANTS)
        tables = {"constant": CONSTANTS, "object": OBJECTS, "dict": DICTS, "list": LISTS}
        return self.random.choice(tables.get(blank, ['"n"', '"m"', '"k"']))

    def say(self, phrases):
        self.depth += 1
        line = self.random.choice(phrases).format_map(self)
        self.depth -= 1
        return line


def write_program(seed, tensor_lines=False):
    """The step, and what runs before each call. With `tensor_lines`, any run of its lines can be a region."""
    blanks = Blanks(seed)
    lines = [blanks.say(phrases(WRITES)) for _ in range(blanks.random.randrange(4))]
    lines += [f"out.append({blanks['number']})" for _ in range(2)]
    blanks.random.shuffle(lines)
    if tensor_lines:
        lines = [each for line in lines for each in ("X.neg().neg()", line)]
    body = [
        "global half, large, l, m, a, t, d",
        "out = []",
        *lines,
        f"return X * float({blanks['number']}), out",
    ]
    changes = [
        blanks.say(phrases(blanks.random.choice([WRITES, CHANGES]))) if call > 4 and call % 3 == 0 else ""
        for call in range(CALLS)
    ]
    return "def step():\n" + "".join(f"    {line}\n" for line in body), changes


def _picture(value, seen):
    """With the types of numbers, the order of keys, and which containers are shared."""
    if isinstance(value, int | float | str):
        return repr(value)
    if not isinstance(value, tuple) and seen.setdefault(id(value), len(seen)) != len(seen) - 1:
        return seen[id(value)]
    seen[object()] = None
    if isinstance(value, list | tuple | set):
        return [_picture(item, seen) for item in (sorted(value) if isinstance(value, set) else value)]
    slots = {name: getattr(value, name) for name in getattr(value, "__slots__", ())}
    items = value if isinstance(value, dict) else slots or vars(value)
    return [(key, _picture(item, seen)) for key, item in items.items()]


def _observe(source, changes, jit):
    names = {"collections": collections, "functools": functools, "X": torch.ones(4)}
    exec(SETUP + source, names)
    step, seen = jit(names["step"]), []
    for change in changes:
        for action in (functools.partial(exec, change, names), step):
            try:
                result = action()
                seen.append(result and (f"{result[0][0].item():.4}", _picture(result[1], {})))
            except Exception as error:
                seen.append(type(error))
        seen.append(
            _picture([names["read"](), *map(names.get, "a b s d e f l m t half large tags".split())], {})
        )
    return seen


def compare(source, changes, jit):
    """The first difference from eager, or None."""
    want, got = _observe(source, changes, lambda step: step), _observe(source, changes, jit)
    for at, (one, other) in enumerate(zip(want, got, strict=True)):
        if one != other:
            made = [change for change in changes[: at // 3 + 1] if change]
            return f"after {made}\n{source}eager {one}\ngot   {other}"
    return None


def check(seed):
    """The first difference from eager, and the compiled step."""
    steps = []
    problem = compare(*write_program(seed), lambda step: steps.append(wholestep.compile(step)) or steps[0])
    return problem and f"seed {seed}: {problem}", steps[0]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    problems, replays = [], 0
    for seed in range(first, first + count):
        problem, step = check(seed)
        problems += [problem] if problem else []
        replays += step._replays
    print(*problems, f"{len(problems)} of {count} programs differ; {replays} calls were replayed", sep="\n")
    sys.exit(bool(problems))
