"""Gives a region's results their autograd history, with few placeholders.

Python can take a gradient at any tensor that outlives the region, or hook it. So each such tensor needs a
node of its own, and so does a call whose gradient comes from two of those. Every other call is fused into the
one node that all its gradients come from. src/capture/tape/fused.h has the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from wholestep import _core, ir
from wholestep.capture.learn.eager_nodes import EagerNodes, Strides
from wholestep.replay.history import UNFOLLOWED_HISTORY, Edge, End, History, View
from wholestep.replay.memory import Window
from wholestep.replay.rules import Refusal
from wholestep.torch_internals import AccumulateGrad, turn_of

Link = tuple[int, int, int]  # as in fused.h


class Source(NamedTuple):
    differentiable: bool
    is_placeholder_input: bool
    aliased: bool
    saved: Tensor | None
    shape: ir.Shape


class Survey(History):
    """Only notes the edges of the tensors that outlive the region."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.edges: list[Edge] = []

    def _carrier(self, edge: Edge) -> int:
        if edge not in self._registers:
            self.edges.append(edge)
            output = self._output(edge)
            self._registers[edge] = 0 if output.view else self._without_history(edge)
        return self._registers[edge]


class Findings(NamedTuple):
    body: _core.Template
    edges: list[Edge]
    storages: set[int]  # whose tensors a replay has
    runs_backward: bool


@dataclass(eq=False)
class _Call:
    node: Any
    entry: Any
    sources: list[Source]
    eager_nodes: EagerNodes | None
    ends: list[End | None]  # by source
    edges: dict[int, Edge] = field(default_factory=dict)  # of those of its outputs that lead somewhere
    outlives: bool = False
    is_real_view: bool = False  # it is made again for real


class _Step(NamedTuple):
    eager_nodes: EagerNodes | None
    links: list[Link | None]
    shapes: list[ir.Shape]
    outputs: int


def _sum_strides(first: Strides | None, second: Strides, shape: ir.Shape) -> Strides:
    """As in src/capture/tape/strides.c."""
    for strides in filter(lambda x: x is not None, (first, second)):
        if not any(size > 1 and not step for size, step in zip(shape, strides or (), strict=True)):
            return strides or ()
    return second if first is None else ir.row_major(shape)


class FusedNodes:
    """Answers for a fused template what `EagerNodes` does for one call."""

    def __init__(self, steps: list[_Step], outputs: list[int], inputs: int) -> None:
        self._steps, self._outputs, self._inputs = steps, outputs, inputs
        self._strides: dict[tuple[Strides | None, ...], tuple[Strides | None, ...]] = {}

    def gradient_strides(self, given: tuple[Strides | None, ...]) -> tuple[Strides | None, ...]:
        if given not in self._strides:
            last = len(self._steps) - 1
            found = {(last, output): strides for output, strides in zip(self._outputs, given, strict=True)}
            for at, step in reversed(list(enumerate(self._steps))):
                cotangents = tuple(found.get((at, output)) for output in range(step.outputs))
                if all(strides is None for strides in cotangents):
                    continue
                answer = step.eager_nodes.gradient_strides(cotangents) if step.eager_nodes else ()
                for number, (link, shape) in enumerate(zip(step.links, step.shapes, strict=True)):
                    strides = answer[number] if number < len(answer) else None
                    if link:
                        strides = ir.row_major(shape) if strides is None else strides
                        found[link[:2]] = _sum_strides(found.get(link[:2]), strides, shape)
            self._strides[given] = tuple(found.get((-1, number)) for number in range(self._inputs))
        return self._strides[given]

    def passed_through(self, source: int, cotangents: Sequence[Tensor | None]) -> None:
        return None

    def checker(self, request: bytes) -> Callable[[Any, int, int], None]:
        """A second derivative reads the values that the first did, so a later write cannot spoil it."""
        return lambda node, source, changed: None


class FusedHistory(History):
    def __init__(self, *args: Any, found: Findings, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._found = found
        self._calls: dict[int, _Call] = {}  # by entry
        self._edges: dict[Edge, tuple[_Call, int] | None] = {}
        self._is_started = False
        self._find_calls(found.edges)
        for edge in found.edges:
            if known := self._edges[edge]:
                known[0].outlives, known[0].is_real_view = True, not hasattr(edge[0], "entry")
        self._ordered = sorted(self._calls.values(), key=lambda call: turn_of(call.node))
        self._groups = self._form_groups()

    def _find_calls(self, edges: Iterable[Edge]) -> None:
        waiting = list(edges)
        while waiting:
            node, number = edge = waiting.pop()
            if edge in self._edges:
                continue
            self._edges[edge] = None
            if edge in self._registers or (self._found.runs_backward and self._is_spent(node)):
                continue
            if node in self._old_nodes or not (found := _core.find_entry(node, number)):
                raise Refusal(UNFOLLOWED_HISTORY)
            if not (call := self._calls.get(id(found[0]))):
                call = self._calls[id(found[0])] = self._describe(edge, found[0])
                waiting += [end for end in call.ends if isinstance(end, tuple)]
            call.edges[found[1]] = edge
            self._edges[edge] = call, found[1]

    def _describe(self, edge: Edge, entry: Any) -> _Call:
        node, (fields, eager_nodes) = edge[0], _core.describe_sources(entry)
        sources = [Source(*source) for source in fields]
        if hasattr(node, "entry"):
            following = (
                x.variable if isinstance(x, AccumulateGrad) else (x, n) for x, n in node.next_functions
            )
            ends = [next(following) if source.is_placeholder_input else None for source in sources]
        else:
            ends = list(self._output(edge).ends)
        if len(ends) != len(sources) or _core.describe_entry(entry)[3]:
            raise Refusal(UNFOLLOWED_HISTORY)
        ends = [end if source.differentiable else None for end, source in zip(ends, sources, strict=True)]
        return _Call(node, entry, sources, eager_nodes, ends)

    def _producer(self, end: End | None) -> tuple[_Call, int] | None:
        return self._edges[end] if isinstance(end, tuple) else None

    def _form_groups(self) -> dict[_Call, list[_Call]]:
        """Each by its last call, and newest first."""
        groups: dict[_Call, list[_Call]] = {}
        consumers: dict[_Call, set[_Call]] = {}  # the groups that use each call
        for call in reversed(self._ordered):
            last = call if call.outlives or len(consumers[call]) > 1 else next(iter(consumers[call]))
            groups.setdefault(last, []).append(call)
            for producer, _ in filter(None, map(self._producer, call.ends)):
                consumers.setdefault(producer, set()).add(last)
                if call.is_real_view:
                    producer.outlives, producer.is_real_view = True, not hasattr(producer.node, "entry")
        return groups

    def _carrier(self, edge: Edge) -> int:
        if not self._is_started:  # oldest first, so that a long chain needs no deep recursion
            self._is_started = True
            for call in self._ordered:
                if call.is_real_view:
                    for own in call.edges.values():
                        super()._carrier(own)
                elif call in self._groups:
                    self._tape(call)
        return super()._carrier(edge)

    def _make_views(self, view: View, source: int) -> int:
        script = self._script
        args = script.call(None, source, *map(script.constant, view.args))
        return script.call(
            _core.record_view, script.constant(view.function), script.constant(view.kwargs), args
        )

    def _placeholder(self, node: Any) -> None:
        raise Refusal(UNFOLLOWED_HISTORY)

    def _outputs(self, call: _Call, differentiable: list[int]) -> list[int]:
        """One that does not outlive the region only carries gradients, so it needs no memory."""
        registers = []
        for position, output in enumerate(differentiable):
            edge = call.edges.get(output, (call.node, position))
            if edge in self._found.edges:
                register = self._without_history(edge)
            else:
                described = self._output(edge)
                shape, _, dtype = described.layout
                register = self._memory.allocate((shape, (0,) * len(shape), dtype), described.device)
            registers.append(self._registers.setdefault(edge, register))
        return registers

    def _tape(self, last: _Call) -> None:
        script, places = self._script, {call: at for at, call in enumerate(reversed(self._groups[last]))}
        inputs: dict[object, tuple[int, int]] = {}  # each with its place and its register
        tensors: dict[object, tuple[int, int]] = {}

        def place_of(tensor: Tensor | None, *role: bool) -> int:
            """A saved tensor that Python can reach is read, and checked for changes, when backward comes."""
            if tensor is None or id(tensor.untyped_storage()) not in self._found.storages:
                return -1
            is_old, window = id(tensor) in self._old_objects, Window.of(tensor)
            key = id(tensor) if is_old else window[1:], *role
            if key not in tensors:
                tensors[key] = len(tensors), self._build(tensor) if is_old else self._memory.tensor_at(window)
            return tensors[key][0]

        def link(end: End | None, source: Source) -> Link:
            tensor, producer = (
                place_of(source.saved, source.aliased, source.differentiable),
                self._producer(end),
            )
            if end is None:
                return -1, -1, tensor
            if producer and producer[0] in places:
                return places[producer[0]], producer[1], tensor
            key = id(end) if isinstance(end, Tensor) else end
            if key not in inputs:
                inputs[key] = len(inputs), self._carrier_of(end)
            return -1, inputs[key][0], tensor

        calls, steps = [], []
        for call in places:
            links = tuple(map(link, call.ends, call.sources))
            roles = _core.describe_entry(call.entry)[1]
            saved = iter(call.node.saved_tensors if hasattr(call.node, "entry") else ())
            calls.append(
                (call.entry, links, tuple(place_of(next(saved), False, True) if x else -1 for _, x in roles))
            )
            followed = [x if end is not None else None for x, end in zip(links, call.ends, strict=True)]
            steps.append(
                _Step(call.eager_nodes, followed, [source.shape for source in call.sources], len(roles))
            )
        differentiable = [output for output, role in enumerate(roles) if role[0]]
        nodes = FusedNodes(steps, differentiable, len(inputs))
        template = _core.fuse(self._found.body, calls, len(inputs), len(tensors), nodes)
        outputs = self._outputs(last, differentiable)
        given = [register for _, register in (*inputs.values(), *tensors.values())]
        script.call(_core.tape_fused, script.constant(template), script.call(None, *outputs), *given)
        self._turns[outputs[0]] = turn_of(last.node)
        self.is_rebuilt = True
