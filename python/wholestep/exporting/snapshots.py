"""Walks all that a step can reach, to name its tensors, see what a dry run changed, and undo that."""

from __future__ import annotations

import argparse
import collections
import functools
import gc
import heapq
import itertools
import operator
import os
import pickle
import random
import re
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wholestep import _core
from wholestep.capture.learn.arguments import is_representable
from wholestep.exporting import regions, trees
from wholestep.exporting.readings import Reading
from wholestep.torch_internals import MODULE_MEMBERS, hooks_of, set_version, storage_id, version

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_OPEN_RECORDS = types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList
_CLOSED_PACKAGES = sys.stdlib_module_names | {"numpy", "wholestep", "tqdm", "_pytest", "pluggy"}
_STREAMS = random.Random, numpy.random.RandomState, numpy.random.BitGenerator
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_MOST_NAMED_ATOMS = 64
_MOST_ARRAY_BYTES = 1 << 20
_ABSENT: Any = object()
# Whatever lies under a module is named first, and under an optimizer last, so a weight has its module's name.
_UNDER_MODULE, _ELSEWHERE, _UNDER_OPTIMIZER = range(3)

Children = Iterator[tuple[str, Any]]


def is_exportable(tensor: Tensor) -> bool:
    return is_representable(tensor) and not tensor.is_complex()


class StoredTensor(NamedTuple):
    """The one tensor that is saved for all those on a storage."""

    name: str
    tensor: Tensor


def escaped(name: str) -> str:
    """Percent-encodes the characters that a name in a saved graph cannot have."""
    return re.sub(r'["\\\x00-\x1f\ud800-\udfff]', lambda found: f"%{ord(found[0]):02X}", name)


def _package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


class Snapshot:
    def __init__(self, function: object, roots: Mapping[str, object]) -> None:
        self.facts: dict[str, object] = {}  # all but the elements of tensors, for comparing two snapshots
        self.tensors: dict[str, Tensor] = {}  # aliases, which keep each one's present layout
        self.names: dict[int, str] = {}  # by id
        self.gradients: dict[str, str] = {}  # from a gradient's name to its tensor's
        self.modules: dict[str, nn.Module] = {}  # the outermost
        self.optimizers: dict[str, Optimizer] = {}
        self.generators: list[torch.Generator] = []
        self.owned: set[int] = set()  # the tensors of modules and optimizers
        self._undo: list[Callable[[], object]] = []
        self._kept: list[object] = []  # so that no id is used twice
        self._labels: dict[int, int] = {}  # each parameter's number in its optimizer
        self._globals: set[tuple[int, str]] = set()
        self._own_package = _package_of(getattr(function, "__module__", None))
        streams = {
            "torch's generator": torch.default_generator,
            "the state of `random`": random.random.__self__,  # type: ignore[attr-defined]
            "the state of `numpy.random`": numpy.random.normal.__self__,  # type: ignore[attr-defined]
        }
        self._walk([*roots.items(), ("self", function), *streams.items()])
        self.stored = self._group_tensors()

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def first_change(self, later: Snapshot) -> str | None:
        for name in later.facts | self.facts:
            if self.facts.get(name, _ABSENT) != later.facts.get(name, _ABSENT):
                return name
        return None

    def _walk(self, roots: list[tuple[str, object]]) -> None:
        waiting: list[tuple[int, int, str, object, bool]] = []
        order, uses = itertools.count(), collections.Counter[str]()

        def add(name: str, value: object, rank: int) -> None:
            while isinstance(value, types.MethodType | _core.Step):
                if isinstance(value, types.MethodType):
                    add(name, value.__func__, rank)
                value = value.__self__ if isinstance(value, types.MethodType) else value._function
            if isinstance(value, types.FunctionType | functools.partial):
                name += "()"
            uses[name] += 1  # two functions may have variables of one name
            is_inner = rank == _UNDER_MODULE
            if isinstance(value, nn.Module | Optimizer):
                rank = _UNDER_MODULE if isinstance(value, nn.Module) else _UNDER_OPTIMIZER
            name = name if uses[name] == 1 else f"{name}#{uses[name]}"
            heapq.heappush(waiting, (rank, next(order), name, value, is_inner))

        for name, value in roots:
            add(escaped(name), value, _ELSEWHERE)
        while waiting:
            rank, _, name, value, is_inner = heapq.heappop(waiting)
            if trees.is_value(value) or isinstance(value, numpy.generic):
                self.facts[name] = repr(value)
            elif id(value) in self.names:
                self.facts[name] = "is", self.names[id(value)]
            else:
                self.names[id(value)], self.facts[name] = name, type(value)
                self._kept.append(value)
                if isinstance(value, nn.Module) and not is_inner:
                    self.modules[name] = value
                for child_name, child in self._open(name, value):
                    add(escaped(child_name), child, rank)

    def _open(self, name: str, value: Any) -> Children:
        if isinstance(value, Tensor):
            yield from self._open_tensor(name, value)
        elif isinstance(value, dict | list | tuple | set | collections.deque):
            yield from self._open_container(name, value)
        elif isinstance(value, types.FunctionType):
            self.facts[name] = value.__code__
            yield from self._open_function(name, value)
        elif isinstance(value, functools.partial):
            yield from (("self", value.func), ("args", value.args), *value.keywords.items())
        elif isinstance(value, Reading):
            self.facts[name] = object()  # it is new in each call
        elif isinstance(value, types.GeneratorType):  # it cannot be rewound, but its progress shows
            self.facts[name] = value.gi_frame and (value.gi_frame.f_lasti, _core.loop_counts(value))
            yield from ((name, held) for held in gc.get_referents(value))
        elif isinstance(value, weakref.ref):
            yield name, value()
        elif isinstance(value, staticmethod | classmethod | property):
            yield name, value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, type | types.ModuleType):
            self.facts[name] = value
            yield from self._open_namespace(name, value)
        elif isinstance(value, types.BuiltinFunctionType):
            self.facts[name] = value.__qualname__
            yield f"{name}.__self__", value.__self__
        elif not self._note_hidden_state(name, value):
            yield from self._open_object(name, value)

    # Containers

    def _open_container(self, name: str, container: Any) -> Children:
        items = dict(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple):
            self._undo.append(functools.partial(_refill, container, items))
        values = items.values() if isinstance(items, dict) else items
        if isinstance(container, set):
            self.facts[name] = set(items)
        elif len(items) > _MOST_NAMED_ATOMS and _ATOMS.issuperset(map(type, values)):
            self.facts[name] = items
        else:
            for at, (key, item) in enumerate(items.items() if isinstance(items, dict) else enumerate(items)):
                yield f"{name}.{key if trees.is_value(key) else self._labels.get(id(key), at)}", item

    def _open_object(self, name: str, value: Any) -> Children:
        if _package_of(type(value).__module__) in _CLOSED_PACKAGES and not isinstance(
            value, (nn.Module, *_OPEN_RECORDS)
        ):
            return
        if isinstance(value, Optimizer):
            self.optimizers[name] = value
            parameters = [x for group in value.param_groups for x in group["params"]]
            self._labels |= {id(parameter): at for at, parameter in enumerate(parameters)}
            self.owned.update(map(id, parameters))
        for path, item in self._open_container(name, getattr(value, "__dict__", ())):
            if isinstance(value, nn.Module) and path.removeprefix(f"{name}.") in MODULE_MEMBERS:
                self.owned.update(map(id, item.values()))
                yield from self._open_container(name, item)
            else:
                yield path, item
        for kind in type(value).__mro__:
            if "__slots__" in vars(kind):
                slots = [key for key, x in vars(kind).items() if isinstance(x, types.MemberDescriptorType)]
                yield from ((f"{name}.{key}", self._attribute(value, key)) for key in slots)
        yield type(value).__name__, type(value)

    def _attribute(self, owner: object, key: str) -> object:
        value = _get(owner, key)
        self._undo.append(functools.partial(_put, owner, key, value))
        return value

    # Code

    def _is_the_users(self, module: object) -> bool:
        package = _package_of(module)
        if package in _CLOSED_PACKAGES or package == "torch":
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._own_package or not path.startswith(_INSTALLED)

    def _open_function(self, name: str, function: types.FunctionType) -> Children:
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield key, self._attribute(cell, "cell_contents")
        yield from ((f"{name}.defaults", function.__defaults__), (f"{name}.kw", function.__kwdefaults__))
        yield from self._open_container(name, vars(function))
        scope = function.__globals__
        codes = [function.__code__] if self._is_the_users(scope.get("__name__")) else []
        for code in codes:
            codes += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
            for key in code.co_names:
                if (id(scope), key) not in self._globals:
                    self._globals.add((id(scope), key))
                    value = scope.get(key, _ABSENT)
                    self._undo.append(functools.partial(_put_global, scope, key, value))
                    if value is not _ABSENT:
                        yield key, value

    def _open_namespace(self, name: str, space: type | types.ModuleType) -> Children:
        if not self._is_the_users(space.__module__ if isinstance(space, type) else space.__name__):
            return
        items = dict(vars(space))
        self._undo.append(functools.partial(_refill_namespace, space, items))
        for key, item in items.items():
            if not key.startswith("__") or isinstance(item, types.FunctionType):
                yield f"{name}.{key}", item
        yield from ((base.__name__, base) for base in getattr(space, "__bases__", ()))

    # State that C holds

    def _note_hidden_state(self, name: str, value: Any) -> bool:
        if isinstance(value, numpy.random.Generator):
            value = value.bit_generator
        if isinstance(value, torch.Generator):
            self.generators.append(value)
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, _STREAMS) and not isinstance(value, random.SystemRandom):
            state: Any = value.__getstate__()
            self.facts[name] = pickle.dumps(state)
            self._undo.append(functools.partial(value.__setstate__, state))  # type: ignore[union-attr]
        elif isinstance(value, numpy.ndarray) and value.nbytes <= _MOST_ARRAY_BYTES:
            self.facts[name] = value.tobytes()
            self._undo.append(functools.partial(_refill_array, value, value.copy()))
        elif isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            self.facts[name] = repr(value), operator.length_hint(value)
        else:
            return False
        return True

    def _open_tensor(self, name: str, tensor: Tensor) -> Children:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet: call its lazy module once before exporting")
        if type(tensor) not in (Tensor, nn.Parameter) or not is_exportable(alias := tensor.data):
            return
        self.tensors[name] = alias
        self.facts[name] = tensor.dtype, tensor.shape, tensor.requires_grad
        count = None if tensor.is_inference() else version(tensor)
        self._undo.append(
            functools.partial(_reset_tensor, tensor, alias, tensor.is_leaf, tensor.requires_grad, count)
        )
        if tensor.is_leaf:
            self.gradients[f"{name}.grad"] = name
            yield f"{name}.grad", self._attribute(tensor, "grad")
        yield from self._open_container(name, vars(tensor))
        if not (hooks := hooks_of(tensor)):
            self._undo.append(functools.partial(_remove_hooks, tensor))
        yield from ((f"{name}.<hooks>", registered) for registered in hooks)

    def _group_tensors(self) -> dict[int, StoredTensor]:
        sharing = collections.defaultdict[int, dict[str, Tensor]](dict)
        for name, tensor in self.tensors.items():
            sharing[storage_id(tensor)][name] = tensor
        stored = {}
        for storage, group in sharing.items():
            first, dtype = next((name, x.dtype) for name, x in group.items())
            whole = regions.cover([x for x in group.values() if x.dtype == dtype])
            name = next((name for name, x in group.items() if x is whole), f"{first}.<storage>")
            stored[storage] = StoredTensor(name, whole)
            for alias, tensor in group.items():
                self.facts[alias] = self.facts[alias], name, regions.window_in(whole, tensor)
        return stored


def _get(owner: object, key: str) -> object:
    try:
        return getattr(owner, key)
    except (AttributeError, ValueError):  # an empty slot or cell
        return _ABSENT


def _put(owner: object, key: str, value: object) -> None:
    if _get(owner, key) is value:
        return
    if value is _ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)


def _put_global(scope: dict[str, object], key: str, value: object) -> None:
    if value is _ABSENT:
        scope.pop(key, None)
    else:
        scope[key] = value


def _refill(container: Any, items: Any) -> None:
    same = len(container) == len(items) and all(map(operator.is_, container, items))
    if not same or (
        isinstance(items, dict) and any(map(operator.is_not, container.values(), items.values()))
    ):
        container.clear()
        if isinstance(items, dict):
            for key, item in items.items():
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


def _refill_array(array: Any, old: Any) -> None:
    if array.tobytes() != old.tobytes():
        array[...] = old


def _remove_hooks(tensor: Tensor) -> None:
    for hooks in hooks_of(tensor):
        hooks.clear()


def _refill_namespace(space: object, items: dict[str, object]) -> None:
    for key in vars(space).keys() | items.keys():
        if vars(space).get(key, _ABSENT) is not (old := items.get(key, _ABSENT)):
            _put(space, key, old)


def _reset_tensor(
    tensor: Tensor, alias: Tensor, was_leaf: bool, required_grad: bool, count: int | None
) -> None:
    if was_leaf and not tensor.is_leaf:
        tensor.detach_()
    if storage_id(tensor) != storage_id(alias) or regions.layout_of(tensor) != regions.layout_of(alias):
        tensor.data = alias
    if tensor.requires_grad != required_grad:
        tensor.requires_grad_(required_grad)
    if count is not None:
        set_version(tensor, count)
