"""Follows the tensors of one watched call, and at its end writes the effects of its plan.

src/replay calls each public method, with our modes hidden. None may hold a new tensor before the
graph has run, since that would make the graph store it.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture.autograd import nodes_behind
from wholestep.capture.calls import classify, name_of
from wholestep.capture.learn.arguments import tensors_in
from wholestep.capture.reports import VALID
from wholestep.distributed.collectives import Collective
from wholestep.replay.fusing import Findings, FusedHistory, Survey
from wholestep.replay.history import UNFOLLOWED_HISTORY, History, edge_of, note_results
from wholestep.replay.memory import Memory, Origins, Slot, StateUse, Window
from wholestep.replay.results import Computation, Results, item_setter, setter
from wholestep.replay.rules import Refusal
from wholestep.replay.script import Effect, Script, Stage

# What a tensor's guard settles. Its address, offset, version and base are not among them.
_METADATA = frozenset(
    """size dim ndimension ndim shape numel nelement stride element_size itemsize nbytes __len__ dim_order
    dtype device get_device layout result_type requires_grad requires_grad_ is_leaf grad _grad grad_fn
    names has_names is_contiguous is_floating_point is_complex is_signed is_conj is_same_size is_cpu
    is_cuda is_xpu is_mps is_meta is_xla is_sparse is_sparse_csr is_nested is_quantized is_mkldnn
    sparse_dim dense_dim is_coalesced _set_grad_enabled""".split()
)
_RECORDED = {_core.DIRECT, _core.LEARN, _core.ARITHMETIC, _core.FOREACH, _core.LITERAL, _core.VALIDATE}
_RECORDED |= {_core.GET_ITEM, _core.SET_ITEM, _core.SEQUENCE}
_BACKWARD = _core.BACKWARD, _core.AUTOGRAD
_LITERALS = frozenset({"tensor", "as_tensor", "asarray", "lift_fresh"})
_PRINTING = frozenset({"__repr__", "__str__", "__format__"})  # which also read the print options
_WORTH_RECYCLING = 64 * 1024


class _Old(NamedTuple):
    """A tensor from before the call, as it was then."""

    tensor: Tensor
    register: int
    window: Window
    requires_grad: bool
    grad_fn: object
    version: int | None


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else internals.version(tensor)


@functools.lru_cache(maxsize=4096)
def _vet(function: Any) -> tuple[str, int]:
    name, handling = name_of(function), classify(function, False)
    is_known = handling in (*_RECORDED, *_BACKWARD, _core.READ, _core.COLLECTIVE) or name in _METADATA
    is_known |= function in internals.NUMBER_FUNCTIONS or name == "register_hook"
    if not is_known or handling == _core.OPAQUE or name.startswith("as_strided"):
        raise Refusal(f"the step uses {name}, which is not followed")
    return name, handling


class Recording:
    def __init__(self, is_region: bool) -> None:
        self._is_region = is_region
        self._body: _core.Template | None = None
        self._read: list[Window] = []  # by Python
        self._obstacle = ""  # to giving its results a history that backward has yet to go through
        self._runs_backward = self._uses_data = False
        self._old: dict[int, _Old] = {}  # by address
        self._old_nodes: set[object] = set()
        self._rebound: set[int] = set()
        self._origins = Origins()
        self._computed: dict[int, Computation] = {}
        self._slots: list[Slot] | None = None
        self._may_fail = self._has_checks = False
        self._collectives: list[Collective] = []

    def meet(self, tensor: Tensor, register: int) -> None:
        node = tensor.grad_fn
        self._old[id(tensor)] = _Old(
            tensor, register, Window.of(tensor), tensor.requires_grad, node, _version(tensor)
        )
        self._old_nodes |= {node} - {None}

    def get(self, descriptor: Any, owner: object) -> object:
        if isinstance(owner, Tensor) and not owner.is_leaf:
            raise Refusal("the step uses the gradient of a tensor that is not a leaf")
        return descriptor.__get__(owner)

    def before(self, function: Any, args: Any, kwargs: Any) -> object:
        """The tensors whose `.grad` a call uses and the leaves that it reaches; or the hook that it adds."""
        if internals.is_profiler_operator(function):
            return None
        name, handling = _vet(function)
        if name == "grad_fn" and id(args[0]) in self._old and args[0].grad_fn:
            raise Refusal("the step looks at a graph that was made before it")
        if name == "data" and function.__name__ == "__set__":
            self._rebound.add(id(args[0]))
        if name == "data" and self._is_region:
            self._obstacle = "it uses .data, and its results have a history"
            self._uses_data = True
        if name == "register_hook":
            if id(args[0]) in self._old:
                raise Refusal("the step adds a hook to a tensor that was made before it")
            self.add_hook()
            return (*args, *(kwargs or {}).values())[1]
        if handling not in _BACKWARD:
            return [args[0]] if name in ("grad", "_grad") else [], []
        self._runs_backward = True
        given = tensors_in((args, kwargs))
        nodes = nodes_behind((root.grad_fn for root in tensors_in(args[0])), self._old_nodes)
        if nodes & self._old_nodes or any(tensor.grad_fn in self._old_nodes for tensor in given):
            raise Refusal("backward reaches a graph that was made before the step")
        leaves = [tensor for tensor in given if tensor.requires_grad and tensor.is_leaf]
        if function is torch.autograd.grad:
            return [], leaves
        leaves += [node.variable for node in nodes if isinstance(node, internals.AccumulateGrad)]
        leaves.sort(key=lambda leaf: self._old[id(leaf)].register if id(leaf) in self._old else -1)
        return leaves, leaves

    def add_hook(self) -> None:
        self._obstacle = "the step adds a hook to a graph that outlives it"

    def add_saving_hooks(self, pack: Any) -> None:
        """It runs inside PyTorch's calls, unfollowed. A checkpoint's touches only new objects."""
        code = getattr(inspect.unwrap(pack), "__code__", None)
        if not code or code.co_filename != torch.utils.checkpoint.__file__:
            raise Refusal("the step sets hooks for saved tensors")

    def take_id(self, address: int) -> None:
        self._computed[id(address)] = None

    def get_state(self, generator: torch.Generator, state: Tensor) -> None:
        self._origins.draws.append(StateUse(generator, state, is_set=False))

    def set_state(self, generator: torch.Generator, state: Tensor) -> None:
        if not any(isinstance(use, StateUse) and use.state is state for use in self._origins.draws):
            raise Refusal("the step sets a generator to a state that it did not get itself")
        self._origins.draws.append(StateUse(generator, state, is_set=True))

    def read(self, tensor: Tensor) -> None:
        self._read.append(Window.of(tensor))

    def after(self, function: Any, args: Any, kwargs: Any, result: object, assumed: int) -> bool:
        """Whether the result is a number that the program computed. `assumed` counts guarded tensors."""
        if internals.is_profiler_operator(function) or _vet(function)[1] != _core.READ:
            note_results(function, args, kwargs, result)
            return False
        is_settled = assumed == len(tensors_in((args, kwargs))) and name_of(function) not in _PRINTING
        if args[0] is VALID or is_settled:
            return False
        if self._slots is None or name_of(function) not in ("item", "__float__") or type(result) is bool:
            raise Refusal(f"{name_of(function)} gives Python a tensor's value")
        self._computed[id(result)] = function, Window.of(args[0])
        return True

    def unrecorded(self, function: Any, only_reads: bool) -> None:
        if not only_reads:
            raise Refusal(f"{name_of(function)} runs outside the graph")

    def made(self, function: Any, args: Any, result: object) -> None:
        """For a call that touches no element of its arguments."""
        name = name_of(function)
        if not isinstance(result, Tensor):
            return
        if name.removeprefix("new_").startswith("empty"):
            self._origins.add(result)
        elif name in _LITERALS and (name == "lift_fresh" or not tensors_in(args)):
            # One with no elements may yet be resized, as an `out=` argument.
            with internals.plain_torch():
                result = torch.func.debug_unwrap(result)  # a transform wraps what is made under it
                self._origins.add(result, values=result.detach().clone() if result.numel() else None)

    def input(self, tensor: Tensor, source: Any, generator: torch.Generator | None) -> None:
        if source is tensor:
            self._origins.add(tensor, values=tensor)
        elif generator is None:
            self._origins.add(tensor, copied=Window.of(source))
        else:
            self._origins.add(tensor, draw=(source, generator))

    def compute(self, result: float, computation: tuple[Callable[..., float], list[object]]) -> None:
        self._computed[id(result)] = computation

    def run(
        self,
        body: _core.Template,
        slots: list[tuple[Any, ...]],
        delegates: list[object],
        has_checks: int,
        may_fail: int,
    ) -> None:
        self._body = body
        self._collectives = [delegate for delegate in delegates if isinstance(delegate, Collective)]
        if 0 < len(self._collectives) < len(delegates):
            raise Refusal("a delegated operator could fail after the step has communicated")
        self._slots = [Slot(*slot) for slot in slots]
        self._has_checks, self._may_fail = bool(has_checks), bool(may_fail)

    def _results(
        self, registers: dict[int, int], guards: int, history: Callable[..., History]
    ) -> tuple[Script, Memory, Results]:
        assert self._slots is not None
        script, windows = Script(guards), {old.register: old.window for old in self._old.values()}
        memory = Memory(script, windows, self._origins, self._slots, self._read)
        edges = {edge_of(old.tensor): old.register for old in self._old.values() if old.grad_fn}
        results = Results(script, memory, registers, self._computed, functools.partial(history, old=edges))

        def generator_register(generator: torch.Generator) -> int:
            is_default = generator is torch.default_generator and id(generator) not in registers
            register = script.constant(generator) if is_default else results.build(generator)
            if self._is_region:
                script.call(_core.journal_generator, register, stage=Stage.PREPARE)
            return register

        memory.draw(generator_register, self._has_checks or self._may_fail or self._is_region)
        return script, memory, results

    def _history_of_region(
        self, outliving: list[object], registers: dict[int, int], guards: int
    ) -> Callable[..., History]:
        """Which calls are fused depends on all the tensors that outlive them, so a first pass finds those."""
        _, memory, results = self._results(registers, guards, Survey)
        for value in outliving:
            results.build(value)
        assert isinstance(results.history, Survey) and self._body
        found = Findings(self._body, results.history.edges, memory.storages(), self._runs_backward)
        return functools.partial(FusedHistory, found=found)

    def finish(
        self,
        result: object,
        writes: list[tuple[Any, ...]],
        registers: dict[int, int],
        guards: int,
        has_broken: int,
    ) -> tuple[Any, ...]:
        outliving = [result, *(part for write in writes for part in write[:3] if not _is_field(part))]
        history = self._history_of_region(outliving, registers, guards) if self._is_region else History
        script, memory, results = self._results(registers, guards, history)
        for collective in self._collectives:
            script.call(collective.rewind, stage=Stage.PREPARE)
            script.call(collective.bequeath_failure, stage=Stage.UNDO)
        self._mark_old_tensors(script, memory)
        returned = results.build(result)
        rebindings = [
            (setter("data"), old.register, memory.tensor_at(window))
            for old in self._old.values()
            if (window := Window.of(old.tensor)) != old.window or id(old.tensor) in self._rebound
        ]
        stores = [_store(results, *write[:3]) for write in writes]
        if results.history.is_rebuilt and (rebindings or self._collectives or self._obstacle):
            raise Refusal(self._obstacle or UNFOLLOWED_HISTORY)
        if results.history.is_rebuilt and has_broken:
            raise Refusal("it reads a value, and its results have a history")
        if self._uses_data and any(
            effect.function is Tensor.detach for effect in script.stages[Stage.FINISH]
        ):
            raise Refusal("it uses .data, and its results share memory")  # they would share a version too
        results.history.restore_order()
        slots = memory.bind_slots(self._is_region)
        for owner, *_ in writes if self._is_region else ():
            if isinstance(owner, Tensor):
                script.call(_core.journal_grad, results.build(owner))
        for function, *operands in rebindings + results.last_calls + stores:
            script.call(function, *operands)
        if not (self._may_fail or self._is_region):
            self._recycle(script, memory, results, writes, script.operands() | {returned})
        parts = script.count, script.constants, script.stages, slots, memory.clusters()
        return *parts, returned, results.history.is_rebuilt and not self._is_region

    def _mark_old_tensors(self, script: Script, memory: Memory) -> None:
        """Their versions and flags come first, since a history that is built again reads them."""
        written = []
        for old in self._old.values():
            tensor = old.tensor
            if tensor.grad_fn is not old.grad_fn:
                raise Refusal("the step changes the history of a tensor that outlives it")
            if tensor.requires_grad != old.requires_grad:
                script.call(setter("requires_grad"), old.register, script.constant(tensor.requires_grad))
            # An inference tensor has no version, but one that takes its place may.
            if memory.is_written(old.window) if old.version is None else _version(tensor) != old.version:
                written.append(old.register)
        if written:
            script.call(internals.increment_version, script.call(None, *written))

    def _recycle(
        self,
        script: Script,
        memory: Memory,
        results: Results,
        writes: list[tuple[Any, ...]],
        needed: set[int],
    ) -> None:
        """Lets a large gradient take the memory of the one that it replaces, if nothing else holds that."""
        prepare = script.stages[Stage.PREPARE]
        allocations = {
            effect.target: effect for effect in prepare if effect.function is internals.empty_on_cpu
        }
        for leaf, _, new, replaced in writes:
            old = self._old.get(id(replaced))
            if not (
                old
                and id(leaf) in self._old
                and isinstance(new, Tensor)
                and results.build(new) in allocations
            ):
                continue
            is_free = old.register not in needed and not memory.is_used(old.window)
            is_like_leaf = self._old[id(leaf)].window.layout == Window.of(new).layout
            if is_free and is_like_leaf and old.window.bytes >= _WORTH_RECYCLING:
                effect = allocations.pop(results.build(new))
                needed.add(old.register)
                operands = results.build(leaf), old.register, *effect.operands
                script.stages[Stage.RECYCLE].append(Effect(effect.target, _core.recycle, operands, True))
        recycled = {effect.target for effect in script.stages[Stage.RECYCLE]}
        prepare[:] = [effect for effect in prepare if effect.target not in recycled]


def _is_field(key: object) -> bool:
    return isinstance(key, types.MemberDescriptorType | types.GetSetDescriptorType)


def _store(results: Results, owner: object, key: Any, value: object) -> tuple[Any, ...]:
    target, stored = results.build(owner), results.build(value)
    if issubclass(type(owner), list) and key is None:
        return list.append, target, stored
    return (
        (key.__set__, target, stored)
        if _is_field(key)
        else (item_setter(owner), target, results.build(key), stored)
    )
