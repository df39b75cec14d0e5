"""Turns a function into a saved graph and its initial state, from three dry runs of it.

The first may create state. The second must leave the Python objects as it found them, and the third must
record what the second did. That is the evidence that all later calls would too.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from wholestep import _core, ir
from wholestep.api_types import Break
from wholestep.explaining.progress import name_of_step
from wholestep.exporting import joining, settings, trees
from wholestep.exporting.draws import Distribution
from wholestep.exporting.dry_run import DryRun, refusal
from wholestep.exporting.interface import Interface, default_for
from wholestep.exporting.joining import Call, JointGraph, Key, Outputs, Unexportable
from wholestep.exporting.readings import Reading
from wholestep.exporting.snapshots import Snapshot, escaped, is_exportable
from wholestep.exporting.state_dicts import StateDicts
from wholestep.exporting.trees import Held, TensorRef

_CALLS = 3
_SEED = 8_191_524_287  # no step would choose this seed, so one that seeds a generator is noticed


class _Example:
    """The function that is being exported, with its example arguments."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function = function
        body = function.forward if isinstance(function, nn.Module) else function
        code = getattr(inspect.unwrap(body), "__code__", None)
        self.definition = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
        self.signature = inspect.signature(body)
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self.arguments = bound.arguments
        leaves = self._leaves(self.arguments)
        for path, leaf in leaves.items():
            if isinstance(leaf, numpy.ndarray):
                raise TypeError(f"{path} is a NumPy array, and only tensors may differ between calls")
        self.roots = {
            path: x for path, x in leaves.items() if not isinstance(x, Tensor) and not trees.is_value(x)
        }
        owned = self.snapshot().owned  # these belong to the state, even if they are passed
        self.roots |= {path: x for path, x in leaves.items() if id(x) in owned and isinstance(x, Tensor)}
        self.tensors = {
            path: x for path, x in leaves.items() if isinstance(x, Tensor) and path not in self.roots
        }
        for path, tensor in self.tensors.items():
            if not is_exportable(tensor.detach()):
                raise TypeError(
                    f"{path} must be a plain strided CPU tensor of a real dtype, with up to 8 axes"
                )
        self.start = self.snapshot()
        self._latest: DryRun | None = None

    def snapshot(self) -> Snapshot:
        return Snapshot(self.function, self.roots)

    def _leaves(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {path: x for name, tree in arguments.items() for path, x in trees.leaves(name, tree).items()}

    def map_arguments(self, change: Callable[[str, Any], Any]) -> dict[str, Any]:
        return {name: trees.map_tree(change, name, tree) for name, tree in self.arguments.items()}

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            for number, generator in enumerate(self.start.generators):
                generator.manual_seed(_SEED + number)
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            self.start.restore()
            self._latest = None

    def dry_run(self) -> tuple[DryRun, dict[str, Tensor], dict[Key, Tensor]]:
        """Also gives `Call`'s `given` and `ends`. The arguments are copied, so that none shares memory."""
        copies = {
            path: x.detach().clone().requires_grad_(x.requires_grad) for path, x in self.tensors.items()
        }
        given = {escaped(path): tensor.data for path, tensor in copies.items()}
        bound = self.signature.bind_partial()
        bound.arguments.update(self.map_arguments(copies.get))
        passed = self._leaves(bound.arguments)
        dry_run = DryRun(self.start.generators, self._latest)
        self._latest = dry_run
        dry_run.record(functools.partial(self.function, *bound.args, **bound.kwargs), self.definition)
        for path, leaf in self._leaves(bound.arguments).items():
            if path not in passed or leaf is not passed[path]:
                raise Unexportable(f"it assigns to {path}, in a container that the caller passes")
        ends = {("argument", escaped(path)): tensor.data for path, tensor in copies.items()}
        for (_, name), tensor in ends.items():
            if (tensor.dtype, tensor.shape) != (given[name].dtype, given[name].shape):
                raise Unexportable(f"it changes the shape or dtype of its argument {name}")
        dry_run.result = trees.map_tree(functools.partial(_take_result, ends), "result", dry_run.result)
        return dry_run, given, ends

    def dry_runs_after(self, change: Callable[[], None]) -> list[DryRun]:
        with self.undoing():
            change()
            return [self.dry_run()[0] for _ in range(_CALLS)]

    def is_default(self, name: str) -> bool:
        default, given = self.signature.parameters[name].default, self.arguments[name]
        values = trees.is_value(given) and trees.is_value(default)
        return given is default or (values and trees.describe(given) == trees.describe(default))

    def stand_in(self, path: str, leaf: object) -> object:
        if path in self.tensors:
            return TensorRef(escaped(path))
        return trees.plain(leaf) if trees.is_json(trees.plain(leaf)) else Held(trees.describe(leaf), leaf)


def _take_result(ends: dict[Key, Tensor], path: str, leaf: object) -> object:
    tensor = leaf.tensor if isinstance(leaf, Reading) else leaf
    if isinstance(tensor, Tensor) and is_exportable(tensor.data):
        ends["result", escaped(path)] = tensor.data
        return TensorRef(escaped(path), is_number=tensor is not leaf)
    if not trees.is_json(trees.plain(leaf)):
        raise Unexportable(f"{path} is a {type(leaf).__name__}, and not a plain tensor, a number or a string")
    return trees.plain(leaf)


def assemble(
    function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[bytes, dict[str, Tensor], Interface]:
    """The graph's file, a copy of the state, and the interface with the user's own classes in it."""
    example = _Example(function, args, kwargs)
    try:
        return _assemble(example)
    except Unexportable as error:
        raise refusal(Break(str(error), *example.definition)) from None


def _assemble(example: _Example) -> tuple[bytes, dict[str, Tensor], Interface]:
    calls: list[Call] = []
    with example.undoing():
        for _ in range(_CALLS):
            before = calls[-1].after if calls else example.start
            dry_run, given, ends = example.dry_run()
            calls.append(Call(before, dry_run, example.snapshot(), given, ends))
            if len(calls) > 1 and (name := before.first_change(calls[-1].after)):
                raise Unexportable(
                    f"{name} changes from call to call, and an exported step runs no Python. "
                    "Keep it in a tensor, or change it outside the step"
                )
        state_dicts = StateDicts(dry_run, calls[-1].after)
    dry_runs = [call.dry_run for call in calls]
    settable, uses = settings.find_uses(state_dicts.settings, dry_runs, example.dry_runs_after)

    graph = JointGraph()
    graph.initial |= calls[0].carried_over()
    stored = dict(calls[-1].after.stored.values())
    late = {("state", name) for name in stored if name not in graph.initial}
    first, later, third = (joining.translate(graph, *pair) for pair in zip(calls, uses, strict=True))
    draws = [[distribution for distribution, _ in dry_run.draws] for dry_run in dry_runs]
    results = [repr(trees.encode(dry_run.result)) for dry_run in dry_runs]
    if (later, draws[1], results[1]) != (third, draws[2], results[2]):
        raise Unexportable("its calls differ, through a Python counter, iterator, clock or random number")
    if (draws[0], results[0]) != (draws[1], results[1]):
        raise Unexportable("its first call draws or returns other things than the next: export it after one")
    gradients = calls[-1].after.gradients.items()
    unused = {("state", name) for name, of in gradients if ("state", of) in later.written or of not in stored}
    joining.drop_gradients(graph, [first, later], unused)
    outputs = joining.merge(graph, first, later, late)

    live = graph.cone([*outputs.written.values(), *(id for id, _ in outputs.checks)])
    used = {name for role, name in (*graph.keys_in(live), *outputs.written) if role == "state"}
    layout = state_dicts.state_layout(used, settable)
    used |= {x.name for x in trees.leaves_of(TensorRef, layout)} - settable
    state = {x: graph.initial[x] if x in graph.initial else torch.zeros_like(stored[x]) for x in used}
    state |= {name: torch.tensor(state_dicts.settings[name].value, dtype=torch.float64) for name in settable}
    optional = list(filter(example.is_default, example.arguments))
    for name in optional:
        defaults = example.tensors.keys() & trees.leaves(name, example.arguments[name])
        state |= {default_for(escaped(path)): example.tensors[path].data for path in defaults}
    interface = Interface(
        name_of_step(example.function),
        {name: parameter.kind.name for name, parameter in example.signature.parameters.items()},
        optional,
        example.map_arguments(example.stand_in),
        dry_runs[1].result,
        layout,
        sorted(name for _, name in late if name in state),
        state_dicts.hyperparameters(settable),
        [(kind.__name__, message) for kind, message, _ in outputs.checks.values()],
    )
    tensors: dict[Key, Tensor | Distribution] = {
        **calls[1].ends,
        **{("draw", str(number)): distribution for number, distribution in enumerate(draws[1])},
        **{("setting" if name in settable else "state", name): state[name] for name in sorted(state)},
    }
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    return _write(graph, outputs, live, tensors, interface), copies, interface


def _write(
    graph: JointGraph,
    outputs: Outputs,
    live: list[int],
    tensors: Mapping[Key, Tensor | Distribution],
    interface: Interface,
) -> bytes:
    declared: list[Any] = []
    for key, tensor in tensors.items():
        role, name = key
        if isinstance(tensor, Distribution):
            declared.append((role, tensor.name, ir.DTYPES[tensor.dtype], (tensor.count,), tensor.parameters))
        else:
            role = "updated" if role == "argument" and key in outputs.written else role
            declared.append((role, name, ir.DTYPES[tensor.dtype], tuple(tensor.shape), (0, 0)))
    numbers = {key: number for number, key in enumerate(tensors)}
    saved, inputs = ir.Graph(), dict[Key, ir.Value]()
    renamed: dict[int, ir.Value] = {}

    def input_of(key: Key, like: ir.Value) -> ir.Value:
        if key not in inputs:
            inputs[key] = saved.input(numbers[key], like.dtype, like.shape)
        return inputs[key]

    for id in live:
        (op, _, shape, operands, attrs), value = graph.nodes[id], graph.value(id)
        if op == "input":
            renamed[id] = input_of(graph.keys[attrs[0]], value)
        else:
            renamed[id] = saved.append(op, value.dtype, shape, [renamed[x] for x in operands], attrs)
    for id, attrs in outputs.checks:
        saved.append("check", torch.bool, (), [renamed[id]], attrs)
    for key, id in outputs.written.items():
        value = renamed[id]
        overwrites = ir.FRESH if key[0] == "result" else input_of(key, value).id
        attrs = len(numbers) + numbers[key], overwrites, *value.strides
        saved.append("output", value.dtype, value.shape, [value], attrs)
    return _core.write_graph(tuple(declared), saved.nodes, interface.to_json())
