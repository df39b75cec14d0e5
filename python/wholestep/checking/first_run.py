"""Checks a GPU program before it is trusted.

PyTorch runs the graph for real. The program then runs from the same state, kernel by kernel and as a CUDA
graph, and must store the same values up to rounding. Both states wait in host memory, and PyTorch's is put
back if the program fails.

Kernel by kernel, the delegated operators give their real results again, and must be given the same operands.
In a graph, those that it can hold really run, and it must match a run that calls them one by one. The others,
some of which are collectives, run only for real.
"""

from __future__ import annotations

import array
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from wholestep import _core, ir
from wholestep.backends import cuda, cuda_delegates, interpreter, running
from wholestep.capture import reports
from wholestep.checking import rounding
from wholestep.torch_internals import plain_torch, plain_torch_for_modes

_INTEGER_POISON = 113
_FAILS_A_CHECK = "it fails a check that PyTorch passes"

Values = dict[int, Tensor]  # by node, on the host


def _kept(tensor: Tensor) -> Tensor:
    try:
        return tensor.to("cpu", copy=True)
    except torch.OutOfMemoryError:  # one with gaps or repeats is first copied on the GPU
        storage = tensor.untyped_storage().cpu()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )


class _Once:
    """Calls a delegate for real once, and then gives the same results. It keeps its latest operands."""

    def __init__(self, real: running.Delegate) -> None:
        self.real, self.operator = real, getattr(real, "operator", None)
        self.operands: list[Tensor] = []
        self.results: list[Tensor] | None = None

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        self.operands = list(map(_kept, operands))
        if self.results is not None:
            return self.results
        results = self.real(operands)
        self.results = list(map(_kept, results))
        return results


class FirstRun:
    """A call of it stands in for `running.interpret`. If that succeeds, `conclude` follows."""

    def __init__(self, program: _core.Program) -> None:
        self._program = program

    def __call__(
        self,
        nodes: list[ir.Node],
        memories: Mapping[int, running.Bytes],
        scalars: Mapping[int, float],
        delegates: Mapping[int, running.Delegate],
    ) -> tuple[int, Exception | None] | None:
        self._nodes, self._scalars = nodes, scalars
        self._delegates = {slot: _Once(delegate) for slot, delegate in delegates.items()}
        self._outputs = {id: node[4] for id, node in enumerate(nodes) if node[0] == "output" and all(node[2])}
        with plain_torch():
            self._buffers = running.buffers_of(nodes, memories)
            self._bytes = {
                id: running.tensor_on(memories[slot], "u8", (memories[slot].nbytes,), (1,))
                for id, (slot, *_) in self._outputs.items()
            }
            self._before = {id: _kept(x) for id, x in self._bytes.items() if self._outputs[id][1] != ir.FRESH}
        return running.interpret(nodes, memories, scalars, self._delegates)

    def conclude(self) -> None:
        if not _core.begin_trial(self._program):
            return
        problem: str | None = "its check was interrupted"
        try:
            with plain_torch_for_modes():
                problem = self._find_problem()
        except Exception as error:
            problem = f"its check raised {type(error).__name__}: {error}"
        finally:
            slow = cuda.Report(*_core.report_on_gpu(self._program)).capture_failure
            _core.end_trial(self._program, not problem)
        if problem:
            _warn(f"PyTorch will run this step, because its CUDA code cannot be trusted: {problem}")
        elif slow:
            _warn(f"this step launches its kernels one by one, because {slow}")

    def _find_problem(self) -> str | None:
        after = {id: _kept(x) for id, x in self._bytes.items()}
        try:
            wanted = {id: self._shown(id, x) for id, x in after.items()} | self._operands(self._delegates)
            if found := self._try(self._delegates, wanted):
                return f"launched kernel by kernel, {found}"
            if not _core.describe_sizes(self._program) and (found := self._try_as_graph(wanted)):
                return f"launched as a CUDA graph, {found}"
            # Another rank may be running this program already, so the step must have its bits.
            if self._launch(self._delegates):
                after.clear()
            return None
        finally:
            for id, values in after.items():
                self._bytes[id].copy_(values)

    def _try(self, delegates: Mapping[int, running.Delegate], wanted: Values) -> str | None:
        return self._compare(delegates, wanted) if self._launch(delegates) else _FAILS_A_CHECK

    def _try_as_graph(self, wanted: Values) -> str | None:
        delegates = {
            slot: x.real if cuda_delegates.can_be_captured(x.real) else x
            for slot, x in self._delegates.items()
        }
        if not self._launch(delegates):  # so that its addresses have settled
            return _FAILS_A_CHECK
        if delegates != self._delegates:
            wanted = {id: self._stored(id) for id in self._outputs} | self._operands(delegates)
        return self._try(delegates, wanted)

    def _shown(self, id: int, raw: Tensor) -> Tensor:
        """An output's elements, in a copy of its bytes."""
        like = self._buffers[self._outputs[id][0]]
        return raw.view(like.dtype).as_strided(like.shape, like.stride())

    def _stored(self, id: int) -> Tensor:
        return self._shown(id, _kept(self._bytes[id]))

    def _operands(self, delegates: Mapping[int, running.Delegate]) -> Values:
        return {
            id: value
            for op, _, _, operands, attrs in self._nodes
            if op == "delegate" and isinstance(call := delegates[attrs[0]], _Once)
            for id, value in zip(operands, call.operands, strict=True)
        }

    def _start_again(self) -> None:
        for id in self._outputs.keys() - self._before.keys():
            fresh = self._buffers[self._outputs[id][0]]
            fresh.fill_(math.nan if fresh.is_floating_point() else _INTEGER_POISON)
        for id, values in self._before.items():
            self._bytes[id].copy_(values)

    def _launch(self, delegates: Mapping[int, running.Delegate]) -> bool:
        self._start_again()
        buffers, scalars = self._buffers, self._scalars
        addresses = [buffers[slot].data_ptr() if slot in buffers else 0 for slot in range(max(buffers) + 1)]
        numbers = [scalars.get(slot, 0) for slot in range(max(scalars, default=0) + 1)]
        packed = array.array("Q", addresses).tobytes(), array.array("d", numbers).tobytes()
        return _core.run_trial(self._program, *packed, tuple(delegates[slot] for slot in sorted(delegates)))

    def _compare(self, delegates: Mapping[int, running.Delegate], wanted: Values) -> str | None:
        """What is outside a tight tolerance is computed again, to see how far rounding moves it."""
        given, suspects = self._operands(delegates), {}
        for id in sorted(wanted):
            got = given[id] if id in given else self._stored(id)
            if rounding.difference(wanted[id], got, self._old(id)):
                suspects[id] = got

        def recompute() -> Values:
            self._start_again()
            values = interpreter.values_of(
                self._nodes,
                suspects,
                self._buffers,
                self._scalars,
                lambda slot, operands: delegates[slot](operands),
                repeatable=running.operators_among(delegates),
            )
            return {id: _kept(values[id]) for id in suspects}

        reference = rounding.Reference(recompute, wanted)
        for id, got in suspects.items():
            if found := reference.difference(id, got, self._old(id)):
                _, dtype, shape, _, _ = self._nodes[id]
                return f"its {dtype}{list(shape)} differs from PyTorch's.\n{found}"
        return None

    def _old(self, id: int) -> Tensor | None:
        return self._shown(id, self._before[id]) if id in self._before and self._outputs[id][1] >= 0 else None


def _warn(reason: str) -> None:
    reports.warn(reports.locate("")._replace(reason=reason))
