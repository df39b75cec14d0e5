"""Finds the tensors that a step can reach, and names each as the step's own code would.

Unlike export's walk, it must give two builds the same names, so it leaves out classes and Python modules,
which they share, and hooks, which torch numbers across the whole process.
"""

import collections
import functools
import gc
import os
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_DEEPEST = 64
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_LEADS_EVERYWHERE = frozenset({"logging", "threading", "unittest", "_pytest", "pluggy", "multiprocessing"})
_NUMBERS = bool, int, float
_ENDS = str, bytes, type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType
_MODULE_PLUMBING = frozenset(vars(nn.Module()))

Children = Iterator[tuple[str, object]]


class Variable(NamedTuple):
    value: Any  # a tensor, a generator or a number
    owner: Any = None  # the dict that holds it, if one does
    key: object = None


class _Search:
    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.names: dict[int, str] = {}  # of all that has been met, by id
        self.optimizers: list[tuple[str, Optimizer]] = []
        self._kept: list[object] = []  # so that no id is used twice

    def walk(self, roots: Iterable[tuple[str, object]], *, with_numbers: bool = False) -> None:
        """Breadth first, so that a tensor's first name is its shortest, unless a module has one for it."""
        waiting = collections.deque((name, Variable(value), 0) for name, value in roots)
        while waiting:
            name, variable, depth = waiting.popleft()
            if isinstance(value := variable.value, _NUMBERS) or value is None:
                if with_numbers and value is not None:
                    self._add(name, variable)
                continue
            is_new = id(value) not in self.names
            self.names.setdefault(id(value), name)
            self._kept.append(value)
            if isinstance(value, Tensor | torch.Generator):
                self._add(name, variable)
            elif with_numbers and type(value).__module__ == "numpy" and hasattr(value, "tolist"):
                waiting.append((name, Variable(value.tolist()), depth + 1))
            elif not is_new or depth > _DEEPEST:
                continue
            elif isinstance(value, Optimizer):
                self.optimizers.append((name, value))
            elif isinstance(value, Mapping):
                for at, (key, item) in enumerate(list(value.items())):
                    waiting.append((f"{name}[{self._key(key, at)}]", Variable(item, value, key), depth + 1))
            else:
                children = [(path, Variable(child), depth + 1) for path, child in _children(name, value)]
                if isinstance(value, nn.Module):
                    waiting.extendleft(reversed(children))
                else:
                    waiting += children

    def _key(self, key: object, position: int) -> str:
        return repr(key) if isinstance(key, str | int) else self.names.get(id(key), f"key {position}")

    def _add(self, name: str, variable: Variable) -> None:
        while name in self.variables:  # two functions may have variables of one name
            name += "'"
        self.variables[name] = variable
        value = variable.value
        if isinstance(value, Tensor) and (value.is_leaf or value.retains_grad) and value.grad is not None:
            self.variables[f"{name}.grad"] = Variable(value.grad)


def _used_by(function: types.FunctionType) -> Children:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name, value) for value in gc.get_referents(cell))  # none, if it is empty
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    codes = [] if code.co_filename.startswith(_LIBRARIES) else [code]
    for inner in codes:
        codes += (constant for constant in inner.co_consts if isinstance(constant, types.CodeType))
        yield from (
            (name, function.__globals__[name]) for name in inner.co_names if name in function.__globals__
        )


def _children(name: str, value: Any) -> Children:
    package = (type(value).__module__ or "").partition(".")[0]
    if isinstance(value, _ENDS) or package in _LEADS_EVERYWHERE:
        return
    if isinstance(value, nn.Module):
        own = [(key, item) for key, item in vars(value).items() if key not in _MODULE_PLUMBING]
        members = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
        yield from ((f"{name}.{key}", item) for key, item in (*members, *value.named_children(), *own))
    elif package == "wholestep":
        yield name, getattr(value, "_function", None)
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value)
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
    elif isinstance(value, list | tuple | collections.deque):
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
    elif hasattr(value, "__dict__"):
        yield from ((f"{name}.{key}", item) for key, item in vars(value).items())
    elif not isinstance(value, set | frozenset):  # whose order is that of addresses
        yield from ((f"{name}.<{at}>", item) for at, item in enumerate(gc.get_referents(value)))


def find_variables(step: object, arguments: object, result: object) -> dict[str, Variable]:
    """Results first, then gradients, then the rest. Numbers count only in results and optimizers."""
    search = _Search()
    search.walk([("result", result)], with_numbers=True)
    results = set(search.variables)
    search.walk([("step", step), ("batch", arguments)])
    for name, optimizer in search.optimizers:  # last, so that a parameter has its module's name
        groups = optimizer.param_groups
        search.walk((f"{name}.param_groups[{at}]['params']", x["params"]) for at, x in enumerate(groups))
        search.walk([(f"{name}.state", optimizer.state), (f"{name}.param_groups", groups)], with_numbers=True)
        search.walk((f"{name}.{key}", item) for key, item in vars(optimizer).items() if key[:1] != "_")
    order = sorted(search.variables, key=lambda name: (name not in results, not name.endswith(".grad")))
    return {name: search.variables[name] for name in order}
