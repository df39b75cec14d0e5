"""Writes the effects that give a replay's results their autograd history.

A result that backward has already been through gets one node, which leads to its leaves and raises as eager's
graph would. For any other the graph is built again: a placeholder for each recorded call, and a real call for
each view.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep import _core
from wholestep.capture.autograd import nodes_behind
from wholestep.capture.learn.arguments import tensors_in
from wholestep.replay.memory import Layout, Memory, Window
from wholestep.replay.rules import Refusal
from wholestep.replay.script import Script
from wholestep.torch_internals import AccumulateGrad, bare_apply, base_of, is_released, order_nodes, turn_of

Edge = tuple[Any, int]  # a node, and one of its outputs
End = Edge | Tensor  # a leaf stands for itself
UNFOLLOWED_HISTORY = "a tensor that outlives the step has a history that is not followed; detach it"


class Wholestep(torch.autograd.Function):
    """The history of a result that backward has already been through."""

    @staticmethod
    def forward(ctx: Any, hidden: tuple[Tensor], *ends: Tensor) -> Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time, but what it saved has been freed. "
            "Pass retain_graph=True to the first call of backward() or autograd.grad()."
        )


@functools.cache
def _anchor(requires_grad: bool) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty((), requires_grad=requires_grad, device="cpu")


def _spend_with_grad_enabled(hidden: tuple[Tensor], *ends: Tensor) -> None:
    with torch.enable_grad():
        Wholestep.apply(hidden, *ends)


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class View(NamedTuple):
    function: Any
    args: tuple[Any, ...]  # after the source
    kwargs: dict[str, Any]
    source: End
    position: int | None  # among the call's results

    def __call__(self, source: Tensor) -> Any:
        return self.function(source, *self.args, **self.kwargs)


class _Output(NamedTuple):
    """Kept in a node's metadata, which unlike a table of ours lets the node die."""

    tensor: weakref.ref[Tensor]
    layout: Layout
    device: torch.device
    view: View | None
    ends: tuple[End, ...]  # of a view: where each tensor of its call led


def _end_of(tensor: Tensor) -> End:
    return tensor if tensor.is_leaf and tensor.requires_grad else edge_of(tensor)


def note_results(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    """For each call of PyTorch's that a watched step makes."""
    for index, tensor in enumerate(result if isinstance(result, tuple | list) else [result]):
        node: Any = (
            tensor.grad_fn if isinstance(tensor, Tensor) and (tensor.is_cpu or tensor.is_cuda) else None
        )
        if node is None or (_Output, tensor.output_nr) in node.metadata:
            continue
        view, given = None, tensors_in((args, kwargs))
        ends = () if hasattr(node, "entry") else tuple(map(_end_of, given))
        if (
            base_of(tensor) is not None
            and len(given) == 1
            and ends
            and args
            and given[0] is args[0] is not tensor
        ):
            view = View(function, args[1:], kwargs or {}, ends[0], None if tensor is result else index)
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        node.metadata[_Output, tensor.output_nr] = _Output(
            weakref.ref(tensor), layout, tensor.device, view, ends
        )


class History:
    def __init__(
        self,
        script: Script,
        memory: Memory,
        build: Callable[[Any], int],
        old_objects: Container[int],
        old: dict[Edge, int],
    ) -> None:
        """`old` has the registers of the tensors whose history began before the step."""
        self._old_objects = old_objects
        self._turns: dict[int, int] = {}  # for a register of each node, when the engine would run it
        self._script, self._memory, self._build = script, memory, build
        self._registers = dict(old)
        self._old_nodes = {node for node, _ in old}
        self._spent: set[object] = set()
        self._views: dict[object, int] = {}
        self.is_rebuilt = False

    def _is_spent(self, node: Any) -> bool:
        """Whether backward from here would raise before it reached any leaf."""
        seen, waiting = set(), [node]
        while waiting:
            if isinstance(node := waiting.pop(), AccumulateGrad) or node in self._old_nodes:
                return False
            if node is not None and node not in seen and node not in self._spent:
                seen.add(node)
                waiting += [] if is_released(node) else [following for following, _ in node.next_functions]
        self._spent |= seen
        return True

    def _spend(self, node: Any, register: int) -> int:
        """With edges to the leaves, a backward that needs them raises here, before it gives them anything."""
        script, behind = self._script, nodes_behind([node], self._old_nodes)
        leaves = [each.variable for each in behind if isinstance(each, AccumulateGrad)]
        ends = [
            self._build(leaf)
            for leaf in leaves
            if leaf.requires_grad and leaf.is_leaf and (id(leaf) in self._old_objects or type(leaf) is Tensor)
        ]
        spend = bare_apply(Wholestep) if torch.is_grad_enabled() else _spend_with_grad_enabled
        script.call(spend, script.call(None, register), *ends or [script.constant(_anchor(True))])
        self._turns[register] = max(map(turn_of, filter(is_released, behind - self._old_nodes)), default=0)
        return register

    def restore_order(self) -> None:
        """The engine runs newer nodes first. That decides which leaves get a gradient before one raises."""
        registers = sorted(self._turns, key=self._turns.__getitem__)
        if self._spent and self.is_rebuilt and registers != list(self._turns):
            self._script.call(order_nodes, *registers)

    def tensor(self, tensor: Tensor) -> int:
        """For a new tensor that has a `grad_fn`."""
        if self._is_spent(tensor.grad_fn):
            if edge_of(tensor) not in self._registers:
                self._registers[edge_of(tensor)] = self._spend(
                    tensor.grad_fn, self._memory.tensor_at(Window.of(tensor))
                )
        elif self._output(edge_of(tensor)).tensor() is not tensor or not torch.is_grad_enabled():
            raise Refusal(UNFOLLOWED_HISTORY)
        base = base_of(tensor)
        if base is not None and not self._is_spent(tensor.grad_fn):
            self._build(base)  # which must be what the view is taken of
        return self._carrier(edge_of(tensor))

    def _output(self, edge: Edge) -> _Output:
        if (found := edge[0].metadata.get((_Output, edge[1]))) is None:
            raise Refusal(UNFOLLOWED_HISTORY)
        return found

    def _without_history(self, edge: Edge, saved: Tensor | None = None) -> int:
        """The output itself if it lives, and otherwise a stand-in that nothing reads."""
        output = self._output(edge)
        tensor = output.tensor()
        if tensor is None or edge_of(tensor) != edge:
            tensor = saved
        if tensor is None:
            return self._memory.allocate(output.layout, output.device)
        return self._memory.tensor_at(Window.of(tensor))

    def _carrier(self, edge: Edge) -> int:
        """The register of a tensor that leads to this edge."""
        node = edge[0]
        if node is None:
            return self._script.constant(_anchor(False))
        if isinstance(node, AccumulateGrad):
            return self._leaf(node.variable)
        if edge in self._registers:
            return self._registers[edge]
        self.is_rebuilt = True
        if node in self._old_nodes:
            raise Refusal(UNFOLLOWED_HISTORY)
        if self._is_spent(node):
            self._registers[edge] = self._spend(node, self._without_history(edge))
        elif hasattr(node, "entry"):
            self._placeholder(node)
        elif view := self._output(edge).view:
            self._registers[edge] = self._view(node, view)
        else:
            raise Refusal(UNFOLLOWED_HISTORY)
        return self._registers[edge]

    def _leaf(self, leaf: Tensor) -> int:
        if not (leaf.requires_grad and leaf.is_leaf):
            raise Refusal(UNFOLLOWED_HISTORY)
        return self._build(leaf)

    def _carrier_of(self, end: End) -> int:
        return self._leaf(end) if isinstance(end, Tensor) else self._carrier(end)

    def _make_views(self, view: View, source: int) -> int:
        return self._script.call(view._replace(source=(None, 0)), source)  # type: ignore[arg-type]

    def _view(self, node: Any, view: View) -> int:
        script = self._script
        if node not in self._views:
            self._views[node] = self._make_views(view, self._carrier_of(view.source))
        made = self._views[node]
        return (
            made
            if view.position is None
            else script.call(operator.getitem, made, script.constant(view.position))
        )

    def _placeholder(self, node: Any) -> None:
        script = self._script
        held, roles, entry, is_stale = _core.describe_entry(node.entry)
        if is_stale:
            raise Refusal(UNFOLLOWED_HISTORY)
        inputs = [self._carrier(edge) for edge in node.next_functions]
        sources = script.call(None, *map(self._build, held))
        saved, outputs = iter(node.saved_tensors), []
        edges: dict[Edge, int] = {}
        for is_differentiable, is_saved in roles:
            kept = next(saved) if is_saved else None
            if is_differentiable:
                edge = node, len(edges)
                outputs.append(edges.setdefault(edge, self._without_history(edge, kept)))
            else:
                outputs.append(self._build(kept))
        script.call(_core.retape, sources, script.call(None, *outputs), script.constant(entry), *inputs)
        self._registers |= edges
        self._turns[edges[node, 0]] = turn_of(node)
