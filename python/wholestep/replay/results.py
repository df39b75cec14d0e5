"""Writes the effects that make again whatever outlives a watched call."""

import collections
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholestep.capture import sparse
from wholestep.replay.allowed import is_constant
from wholestep.replay.history import History
from wholestep.replay.memory import Memory, Window, view_of
from wholestep.replay.rules import Refusal
from wholestep.replay.script import Script
from wholestep.torch_internals import base_of, hooks_of

_IMMUTABLE_CLASS = 1 << 8
_REBUILT = (object, list, dict, collections.OrderedDict, types.SimpleNamespace)

# A number that the program gives: a function, and the element that it reads or else its operands.
# None stands for the id of a new object.
Computation = tuple[Callable[..., float], Window | list[object]] | None


def setter(name: str) -> Callable[..., None]:
    return vars(Tensor.__base__)[name].__set__


def item_setter(container: object) -> Callable[..., None]:
    kinds = collections.OrderedDict, dict, list
    return next(kind for kind in kinds if issubclass(type(container), kind)).__setitem__


class Results:
    def __init__(
        self,
        script: Script,
        memory: Memory,
        registers: dict[int, int],
        computed: dict[int, Computation],
        history: Callable[..., History],
    ) -> None:
        self._script, self._memory, self._computed = script, memory, computed
        self._registers = dict(registers)  # by the address of an object
        self._old = registers
        # A cycle would keep the watched call's results until the next collection.
        this = weakref.proxy(self)
        self.history = history(script, memory, lambda value: this.build(value), registers)
        self._built: list[object] = []  # keeps those addresses from being used again
        self.last_calls: list[tuple[Any, ...]] = []  # functions and their operands

    def build(self, value: Any) -> int:
        """The register that will hold a replay's counterpart of `value`."""
        if id(value) not in self._registers:
            self._built.append(value)
            self._registers[id(value)] = self._make(value)
        return self._registers[id(value)]

    def _make(self, value: Any) -> int:
        script, kind = self._script, type(value)
        if id(value) in self._computed:
            if not (computation := self._computed[id(value)]):
                raise Refusal("the id of a new object outlives the step")
            function, source = computation
            if isinstance(source, Window):
                return script.call(function, self._memory.tensor_at(source))
            return script.call(function, *map(self.build, source))
        if is_constant(value) or (issubclass(kind, type) and value.__flags__ & _IMMUTABLE_CLASS):
            return script.constant(value)
        if kind is Tensor:
            return self._tensor(value)
        base = next(owner for owner in kind.__mro__ if owner.__flags__ & _IMMUTABLE_CLASS)
        if issubclass(kind, tuple):
            register = script.call(None, *map(self.build, tuple.__iter__(value)))
            if kind is torch.Size or hasattr(kind, "n_sequence_fields"):
                return script.call(kind, register)
            if kind is not tuple:
                register = script.call(tuple.__new__, self.build(kind), register)
        elif base in _REBUILT:
            register = script.call(kind) if kind is base else script.call(base.__new__, self.build(kind))
        else:
            raise Refusal(f"a new {kind.__name__} outlives the step")
        self._registers[id(value)] = register  # its contents may lead back to it
        self._fill(register, value, base)
        return register

    def _fill(self, register: int, value: Any, base: Any) -> None:
        script = self._script
        for item in list.__iter__(value) if base is list else ():
            script.call(list.append, register, self.build(item))
        for key, item in base.items(value) if issubclass(base, dict) else ():
            script.call(item_setter(value), register, self.build(key), self.build(item))
        for owner in type(value).__mro__:
            for slot in vars(owner).values() if "__slots__" in vars(owner) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, slot.__name__):
                    script.call(slot.__set__, register, self.build(slot.__get__(value)))
        self._fill_attributes(register, value)

    def _fill_attributes(self, register: int, value: object) -> None:
        attributes = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
        if attributes:
            own = self._script.call(object.__getattribute__, register, self.build("__dict__"))
            self._registers.setdefault(id(attributes), own)
            self._fill(own, attributes, dict)

    def _without_history(self, tensor: Tensor) -> int:
        """A view stays one, since a later write to its base may give both a history."""
        base, window = None if tensor.requires_grad else base_of(tensor), Window.of(tensor)
        if base is None or id(base) in self._old or not window.bytes or self._memory.is_old(window):
            return self._memory.tensor_at(
                window, viewing=self._old.get(id(base)) if base is not None else None
            )
        place = window.shape, window.strides, (window.address - base.data_ptr()) // tensor.itemsize
        if base.dtype != tensor.dtype:
            raise Refusal("the step's results share memory under two dtypes")
        return self._script.call(view_of, self.build(base), *map(self._script.constant, place))

    def _tensor(self, tensor: Tensor) -> int:
        script, base = self._script, base_of(tensor)
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.retains_grad or hooks_of(tensor):
            raise Refusal("a result is not on the CPU or a GPU, retains its gradient, or has a hook")
        if tensor.is_sparse and not tensor.requires_grad:
            parts = (
                self._memory.tensor_at(Window.of(part(tensor))) for part in sparse.parts_of(tensor) or ()
            )
            form = tuple(tensor.shape), tensor.is_coalesced()
            register = self._registers[id(tensor)] = script.call(
                sparse.joined, *parts, *map(script.constant, form)
            )
        elif tensor.grad_fn is not None:
            register = self._registers[id(tensor)] = self.history.tensor(tensor)
        elif base is not None and base.requires_grad:
            raise Refusal("a view that was made without grad outlives the step; detach it")
        else:
            register = self._registers[id(tensor)] = self._without_history(tensor)
            if tensor.requires_grad:
                script.call(setter("requires_grad"), register, self.build(True))
            if tensor.grad is not None:
                self.last_calls.append((setter("grad"), register, self.build(tensor.grad)))
        self._fill_attributes(register, tensor)
        return register
