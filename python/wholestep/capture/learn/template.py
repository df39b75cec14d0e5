"""Makes a `_core.Template` from a finished trace. src/capture/tape/template.h explains the fields."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from wholestep import _core, ir
from wholestep.capture.autograd import nodes_behind
from wholestep.capture.learn import pairs
from wholestep.capture.learn.arguments import (
    Scratch,
    is_dense,
    is_representable,
    may_overlap_itself,
    tensors_in,
)
from wholestep.capture.learn.eager_nodes import EagerNodes
from wholestep.capture.learn.trace import Trace, Untraceable
from wholestep.torch_internals import saves_a_number, storage_id, version


class Placement(NamedTuple):
    strides: ir.Shape  # of a complex tensor's pairs
    device: int = 0  # as the core numbers it
    is_complex: bool = False

    @staticmethod
    def of(tensor: Tensor) -> "Placement":
        return Placement(
            pairs.strides_of(tensor.stride(), tensor.dtype), tensor.get_device() + 1, tensor.is_complex()
        )


class Source(NamedTuple):
    node: int
    placement: Placement
    differentiable: bool = False
    saved: bool = False
    aliased: bool = False
    own: object = None


class Output(NamedTuple):
    node: int
    placement: Placement
    argument: int
    differentiable: bool
    saved: bool
    bumps_version: bool


class _Builder:
    def __init__(self, trace: Trace, scratch: Scratch, saved: list[Tensor]) -> None:
        self.trace, self.scratch, self.saved = trace, scratch, saved
        self.saved_storages = set(map(storage_id, saved))
        self.arguments: dict[int, int] = {}
        for number, tensor in enumerate(scratch.tensors):
            self.arguments.setdefault(id(tensor), number)
        self.outputs: list[Output] = []
        self.output_tensors: list[Tensor] = []

    def add_output(self, tensor: Tensor, argument: int = -1) -> None:
        is_new = argument < 0
        differentiable = tensor.grad_fn is not (None if is_new else self.scratch.nodes[argument])
        saved = storage_id(tensor) in self.saved_storages and (is_new or differentiable)
        bumps = not is_new and version(tensor) != self.scratch.versions[argument]
        self.outputs.append(
            Output(
                self.trace.read(tensor).id,
                Placement.of(tensor),
                argument,
                differentiable,
                saved,
                bumps,
            )
        )
        self.output_tensors.append(tensor)

    def add_results(self, results: list[Tensor]) -> None:
        """Each must be able to stand for a tensor that has a storage to itself."""
        storages = set(map(storage_id, self.scratch.tensors))
        for tensor in results:
            if (
                storage_id(tensor) in storages
                or tensor.storage_offset()
                or tensor.is_conj()
                or not is_dense(tensor)
            ):
                raise Untraceable("a result is a view")
            if not is_representable(tensor) or (tensor.requires_grad and tensor.is_leaf):
                raise Untraceable("a result is a leaf, or of a kind that the graph cannot hold")
            storages.add(storage_id(tensor))
            self.add_output(tensor)

    def add_writes(self) -> None:
        for number in self.arguments.values():
            tensor = self.scratch.tensors[number]
            if self.trace.window(tensor).buffer.written:
                if may_overlap_itself(tensor):
                    raise Untraceable("it writes to a part of a tensor that overlaps itself")
                self.add_output(tensor, number)
            elif tensor.grad_fn is not self.scratch.nodes[number]:
                raise Untraceable("an argument's history changed without a write")

    def sources(self, reached: set[Any]) -> list[Source]:
        sources = []
        for number, tensor in enumerate(self.scratch.tensors):
            first = self.arguments[id(tensor)] == number
            saved = (
                first
                and storage_id(tensor) in self.saved_storages
                and not self.trace.window(tensor).buffer.written
            )
            aliased = saved and not any(tensor is other for other in self.saved)
            differentiable = first and self.scratch.nodes[number] in reached
            sources.append(
                Source(
                    self.trace.inputs[number].id,
                    Placement.of(tensor),
                    differentiable,
                    saved,
                    aliased,
                )
            )
        own_inputs = self.trace.inputs[len(sources) :]
        return sources + [
            Source(x.id, Placement(x.strides), own=own)
            for x, own in zip(own_inputs, self.trace.own_sources, strict=True)
        ]

    def saved_intermediates(self) -> tuple[int, ...] | None:
        """The nodes of what eager saves besides the arguments, as far as they have any."""
        storages = self.saved_storages - set(map(storage_id, self.scratch.tensors))
        buffers = [buffer for storage, buffer in self.trace.buffers.items() if storage in storages]
        return tuple(buffer.value.id for buffer in buffers if buffer.value is not None) if storages else None

    def eager_nodes(self, sources: list[Source]) -> EagerNodes:
        edges = [
            GradientEdge(node, 0) if node and source.differentiable else None
            for node, source in zip(self.scratch.nodes, sources, strict=False)
        ]
        outputs = [
            x if output.differentiable else None
            for x, output in zip(self.output_tensors, self.outputs, strict=True)
        ]
        origins = {storage_id(self.scratch.tensors[number]): number for number in self.arguments.values()}
        origins |= {storage_id(x): number for number, x in enumerate(self.output_tensors, len(sources))}
        return EagerNodes(edges, outputs, [origins.get(storage_id(tensor)) for tensor in self.saved])

    def index_of(self, item: Tensor | None) -> int | None:
        if item is None:
            return None
        if id(item) in self.arguments:
            return len(self.outputs) + self.arguments[id(item)]
        return next(number for number, tensor in enumerate(self.output_tensors) if tensor is item)


def build(
    trace: Trace, scratch: Scratch, result: Any, saved: list[Tensor], lesson: object, *, is_operator: bool
) -> _core.Template:
    is_sequence = isinstance(result, tuple | list)
    items = list(result) if is_sequence else [result]
    if not all(item is None or isinstance(item, Tensor) for item in items):
        raise Untraceable("a result is not a tensor")
    builder = _Builder(trace, scratch, saved)
    results = list({id(x): x for x in tensors_in(items) if id(x) not in builder.arguments}.values())
    is_view = not trace.operators
    if is_view:
        for tensor in results:
            builder.add_output(tensor)
    else:
        builder.add_results(results)
        builder.add_writes()
    if is_operator:  # autograd lies above, and does the bumping
        builder.outputs = [output._replace(bumps_version=False) for output in builder.outputs]
    tracked = [
        x for x, output in zip(builder.output_tensors, builder.outputs, strict=True) if output.differentiable
    ]
    if tracked and trace.writes_behind_autograd:
        raise Untraceable("a write that autograd does not see")
    reached = nodes_behind((x.grad_fn for x in tracked), scratch.nodes)
    if any(node.name().endswith("NotImplemented") for node in reached - set(scratch.nodes)):
        raise Untraceable("eager's backward raises")
    sources = builder.sources(reached)
    followed = [x for x, source in zip(scratch.tensors, sources, strict=False) if source.differentiable]
    if not is_view and not all(x.numel() for x in tracked + followed):
        raise Untraceable("the gradient of an empty tensor has eager's history only in eager's own nodes")
    scalars = [(0.0, x.position) if isinstance(x, ir.Number) else (x, -1) for x in trace.graph.scalars]
    return _core.Template(
        trace.graph.nodes,
        sources,
        builder.outputs,
        scalars,
        (trace.delegate,) if trace.delegate else tuple(trace.graph.checks),
        tuple(map(builder.index_of, items)) if is_sequence else builder.index_of(result),
        type(result),
        is_view,
        bool(saved) or any(map(saves_a_number, reached)),
        builder.saved_intermediates(),
        trace.operators == 1
        and sum(output.argument >= 0 for output in builder.outputs) == 1
        and trace.is_elementwise,
        builder.eager_nodes(sources) if tracked else None,
        lesson,
    )
