"""A random program as text, and the search for a shorter one that still fails."""

import copy
import dataclasses
import re
import textwrap
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Reverse(torch.autograd.Function):
    """A custom function whose derivative is not its forward's."""

    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].cos()


def gradients(*args, **kwargs):
    """Copies, since the strides and aliasing of what `autograd.grad` returns are a known difference."""
    found = torch.autograd.grad(*args, **kwargs)
    return [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in found]


GLOBALS = {"copy": copy, "types": types, "torch": torch, "F": F, "nn": nn}
GLOBALS |= {function.__name__: function for function in (checkpoint, Reverse, gradients)}


@dataclasses.dataclass(frozen=True)
class Program:
    setup: tuple[str, ...]
    body: tuple[str, ...]
    returned: tuple[str, ...]
    before_calls: tuple[str, ...]
    calls: int

    def __str__(self):
        step = [*self.body, f"return [{', '.join(self.returned)}]"]
        loop = [*self.before_calls, "result = observe(step, x, y, names=locals())"]
        whole = [
            *self.setup,
            _block("def plain_step(x, y):", step),
            "step, result = jit(plain_step), None",
            _block(f"for call in range({self.calls}):", loop),
        ]
        return _block("def program(jit, observe):", whole) + "\n"

    def function(self):
        return load(str(self))

    def simplifications(self):
        for field in ("before_calls", "returned", "body", "setup"):
            lines = getattr(self, field)
            if len(lines) > 3:
                yield dataclasses.replace(self, **{field: lines[: len(lines) // 2]})
            for at in reversed(range(len(lines))):
                yield dataclasses.replace(self, **{field: lines[:at] + lines[at + 1 :]})
        for at, line in enumerate(self.body):
            made, *used = re.findall(r"\b(?:v\d+|w\d|x|y|buffer)\b", line) or [""]
            for name in dict.fromkeys(used) if made.startswith("v") else ():
                rest = _renamed(self.body[:at] + self.body[at + 1 :], made, name)
                yield dataclasses.replace(self, body=rest, returned=_renamed(self.returned, made, name))


def load(source):
    names = dict(GLOBALS)
    exec(compile(source, "<random program>", "exec"), names)
    return names["program"]


def shrink(program, still_fails):
    skipped = 0
    while True:
        candidates = list(program.simplifications())
        # Resuming where the last success was saves trying the same candidates first each time.
        for at in [*range(skipped, len(candidates)), *range(min(skipped, len(candidates)))]:
            if still_fails(candidates[at]):
                program, skipped = candidates[at], at
                break
        else:
            return program


def _renamed(lines, old, new):
    return tuple(re.sub(rf"\b{old}\b", new, line) for line in lines)


def _block(head, lines):
    return head + "\n" + textwrap.indent("\n".join(lines), "    ")
