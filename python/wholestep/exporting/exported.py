"""An exported step, as Python calls it."""

import itertools
import math
import os
import re
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep import _core, ir
from wholestep.backends import interpreter
from wholestep.exporting import draws, folders, regions, trees
from wholestep.exporting.interface import FIRST_CALL, Interface, default_for
from wholestep.exporting.trees import TensorRef
from wholestep.torch_internals import plain_torch

_EXCEPTIONS: dict[str, type[Exception]] = {"IndexError": IndexError, "ValueError": ValueError}
_MOST_ELEMENTS = 2**31


class Declared(NamedTuple):
    role: str
    name: str
    dtype: torch.dtype
    shape: ir.Shape
    parameters: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.role} {self.name}: {ir.DTYPES[self.dtype]}{list(self.shape)}"

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")

    def require(self, given: object) -> Tensor:
        if not isinstance(given, Tensor):
            raise TypeError(f"{self.name} must be a tensor, not {type(given).__name__}")
        if given.dtype != self.dtype:
            raise TypeError(f"{self.name} must have dtype {self.dtype}, not {given.dtype}")
        if not given.is_cpu or given.layout != torch.strided or given.is_nested:
            raise TypeError(f"{self.name} must be a strided tensor on the CPU")
        if given.shape != self.shape:
            raise ValueError(f"{self.name} must have shape {list(self.shape)}, not {list(given.shape)}")
        return given


class ExportedStep:
    """A step with its own copy of the state. `wholestep.export` and `wholestep.load` make one."""

    def __init__(self, text: bytes, interface: Interface | None = None) -> None:
        self._text, self._graph = text, _core.SavedGraph(text)
        self._declared = [
            Declared(role, name, ir.TORCH_DTYPES[dtype], shape, parameters)
            for role, name, dtype, shape, parameters in self._graph.tensors()
        ]
        self._arguments, self._updated = self._named("argument", "updated"), self._named("updated")
        self._results, self._wanted = self._named("result"), self._named("state", "setting")
        self._draws = [tensor for tensor in self._declared if tensor.role == "draw"]
        grouped = [*self._arguments.values(), *self._results.values(), *self._draws, *self._wanted.values()]
        if len(grouped) != len(self._declared):
            raise ValueError("two of its arguments or results have one name")
        places = {id(tensor): at for at, tensor in enumerate(grouped)}
        self._order = [places[id(tensor)] for tensor in self._declared]
        try:
            self._interface = interface or Interface.from_json(self._graph.interface())
            self._check_interface()
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"its Python interface is malformed ({error!r:.200})") from None
        self._stored: dict[str, Tensor] = {}
        self._is_compiled: bool | None = None  # until the first call
        self._lock = threading.Lock()

    def _named(self, *roles: str) -> dict[str, Declared]:
        return {tensor.name: tensor for tensor in self._declared if tensor.role in roles}

    def _check_interface(self) -> None:
        interface = self._interface
        if sorted(x.name for x in trees.leaves_of(TensorRef, interface.arguments)) != sorted(self._arguments):
            raise ValueError("its arguments are not the graph's")
        if interface.arguments.keys() != interface.parameters.keys():
            raise ValueError("its arguments are not its parameters")
        optional = trees.leaves_of(TensorRef, [interface.arguments[name] for name in interface.optional])
        names = [default_for(x.name) for x in optional] + list(interface.late)
        kept = [dict(interface.state), dict(interface.hyperparameters), list(map(TensorRef, names))]
        for tree, tensors in ((interface.result, self._results), (kept, self._wanted)):
            for ref in trees.leaves_of(TensorRef, tree):
                shape = tensors[ref.name].shape
                if ref.window:
                    whole = torch.empty(shape, device="meta")
                    part = whole.as_strided(*ref.window)
                    if part.numel() and not regions.contains(whole, part):
                        raise ValueError(f"a window lies outside {ref.name}")
                    shape = ref.window[0]
                if math.prod(shape) >= _MOST_ELEMENTS or (ref.is_number and math.prod(shape) != 1):
                    raise ValueError(f"{ref.name} has the wrong size")
        self._failures = [
            ir.Failure(_EXCEPTIONS.get(kind, RuntimeError), x) for kind, x in interface.failures
        ]

    def _take_state(self, state: Mapping[str, Tensor]) -> None:
        for name, declared in self._wanted.items():
            if name not in state:
                raise ValueError(f"it lacks {name}")
            try:
                self._stored[name] = declared.require(state[name])
            except TypeError as error:
                raise ValueError(error) from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _core.is_recording():
            raise RuntimeError("an exported step cannot be called inside a step that is compiled or exported")
        given = self._interface.bind(args, kwargs, self._stored)
        with self._lock, plain_torch():
            taken = {name: self._take(declared, given[name]) for name, declared in self._arguments.items()}
            _require_apart(self._updated, given)
            results = {name: declared.empty() for name, declared in self._results.items()}
            drawn = [draws.fill(x.empty(), x.name, x.parameters) for x in self._draws]
            tensors = [*taken.values(), *results.values(), *drawn, *self._stored.values()]
            self._run(tuple([tensors[at] for at in self._order]))
            for name in self._updated:
                given[name].copy_(taken[name])
            return trees.map_tree(lambda _, leaf: _resolve(leaf, results), "", self._interface.result)

    @staticmethod
    def _take(declared: Declared, given: object) -> Tensor:
        tensor = declared.require(given)
        is_usable = declared.role == "argument" and type(tensor) is Tensor and tensor.is_contiguous()
        return tensor if is_usable and not tensor.is_neg() else declared.empty().copy_(tensor)

    def _run(self, tensors: tuple[Tensor, ...]) -> None:
        threads = torch.get_num_threads()
        if self._is_compiled is None:
            failure = self._graph.compile(threads)
            self._is_compiled = failure is None
            if failure:
                message = (
                    f"wholestep: PyTorch will run this step, which cannot be compiled: {os.fsdecode(failure)}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        if self._is_compiled and self._graph.run(tensors, threads):
            return
        nodes = self._graph.nodes()
        try:  # only the interpreter can say which check fails first
            interpreter.run(nodes, tensors * 2, (), lambda *_: ())
        except interpreter.NodeFailed as failed:
            number = sum(node[0] == "check" for node in nodes[: failed.node_id])
            kind, message, _ = [
                *self._failures[number:],
                ir.Failure(RuntimeError, "a value is out of range"),
            ][0]
            raise kind(message) from None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state: each module's and optimizer's `state_dict`, and any other tensor, by name."""
        with self._lock, plain_torch():
            state = trees.map_tree(
                lambda _, leaf: _resolve(leaf, self._stored, copies=True), "", self._interface.state
            )
            if FIRST_CALL in self._stored and self._stored[FIRST_CALL].any():
                _drop_late(state, self._interface.state, set(self._interface.late))
        return dict(state)

    @property
    def hyperparameters(self) -> dict[str, float]:
        """Those that `set` can change, by their full names."""
        return {name: _resolve(ref, self._stored) for name, ref in self._settable().items()}

    def _settable(self) -> dict[str, TensorRef]:
        refs = self._interface.hyperparameters.items()
        return {name: TensorRef(x.name, True, x.window) for name, x in refs if isinstance(x, TensorRef)}

    def set(self, /, **values: float | Sequence[float]) -> None:
        """Changes hyperparameters. A short name, as in `set(lr=0.01)`, applies to every parameter group."""
        changes, settable = dict[str, float](), self._settable()
        for key, value in values.items():
            parts = (
                {f"{key}.{at}": x for at, x in enumerate(value)}
                if isinstance(value, tuple | list)
                else {key: value}
            )
            for part, number in parts.items():
                pattern = re.compile(rf"(.*\.param_groups\.\d+\.)?{re.escape(part)}")
                names = list(filter(pattern.fullmatch, self._interface.hyperparameters))
                if not names or not settable.keys() >= set(names):
                    problem = "is built into the graph" if names else "is not a hyperparameter"
                    raise ValueError(f"{part} {problem}. These can be set: {', '.join(settable) or 'none'}")
                changes |= dict.fromkeys(names, float(number))  # type: ignore[arg-type]
        with self._lock, plain_torch(), torch.inference_mode():  # which may write to every kind of tensor
            for name, number in changes.items():
                _window(settable[name], self._stored).fill_(number)

    def save(self, folder: str | os.PathLike[str], name: str = "step") -> None:
        """Writes the graph, the state and a C project whose identifiers start with `name`."""
        header, source, example, build = self._graph.project(name, torch.get_num_threads())
        files = {f"{name}.h": header, f"{name}.c": source, "example.c": example, "CMakeLists.txt": build}
        with self._lock, plain_torch():
            folders.write(folder, self._text, self._stored, files)

    def __repr__(self) -> str:
        return f"<exported {self._interface.name}>"

    def __str__(self) -> str:
        lines = [f"{number}: {tensor}" for number, tensor in enumerate(self._declared)]
        return "\n".join([repr(self), *lines, self._graph.dump().rstrip()])


def _window(ref: TensorRef, tensors: Mapping[str, Tensor]) -> Tensor:
    return tensors[ref.name].as_strided(*ref.window) if ref.window else tensors[ref.name]


def _resolve(leaf: object, tensors: Mapping[str, Tensor], *, copies: bool = False) -> Any:
    if not isinstance(leaf, TensorRef):
        return leaf
    tensor = _window(leaf, tensors)
    return tensor.item() if leaf.is_number else tensor.clone() if copies else tensor


def _drop_late(state: Any, layout: Any, late: set[str]) -> None:
    """Leaves out what eager would not have made yet, and the dicts that this empties."""
    for key, item in layout.items():
        if isinstance(item, dict):
            _drop_late(state[key], item, late)
        is_emptied = isinstance(key, int) and isinstance(item, dict) and not state[key]
        if is_emptied or (isinstance(item, TensorRef) and item.name in late):
            del state[key]


def _require_apart(updated: Iterable[str], given: Mapping[str, Tensor]) -> None:
    """The graph would not see a write to one argument through another."""
    for name, other in itertools.product(updated, given):
        a, b = given[name], given[other]
        shares = (
            name != other and b.numel() and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        )
        if shares and (a.dtype != b.dtype or regions.overlap(regions.span_of(a), regions.span_of(b))):
            raise ValueError(f"the step writes to {name}, so that must not share memory with {other}")
