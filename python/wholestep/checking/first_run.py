"""Checks a GPU program before it is trusted with the user's tensors.

PyTorch runs the graph for real. The program then runs twice on a copy of what the inputs were, once kernel by
kernel and once as CUDA graphs, and must store the same values up to rounding. Delegated operators run only
for real, since some are collectives: the trials get their results back, and must give them the same operands.
What is kept for this waits in host memory.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wholestep import _core, ir
from wholestep.backends import cuda, interpreter, running
from wholestep.capture import reports
from wholestep.checking import rounding
from wholestep.torch_internals import plain_torch, plain_torch_for_modes

_ALIGNMENT = 512  # a copy keeps the original's, since the code depends on it
_POISON = 0xFF  # NaNs, in what the program must fill


class _Call(NamedTuple):
    operands: list[Tensor]
    results: list[Tensor]


def _kept(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in tensors]


class _Region:
    """A range of bytes that the graph writes to, with all the slots that overlap it."""

    def __init__(self, slots: dict[int, Tensor], *, is_read: bool) -> None:
        """`slots` has the bytes of each, from the lowest address up."""
        first = next(iter(slots.values()))
        self.device, self.start = first.device, first.data_ptr() // _ALIGNMENT * _ALIGNMENT
        self.spans = {slot: (x.data_ptr() - self.start, len(x)) for slot, x in slots.items()}
        self.size = max(offset + size for offset, size in self.spans.values())
        self._before = dict(zip(slots, _kept(list(slots.values())), strict=True)) if is_read else {}

    def restore(self, copy: Tensor) -> None:
        copy.fill_(_POISON)
        for slot, values in self._before.items():
            copy.narrow(0, *self.spans[slot]).copy_(values)


def _written_regions(nodes: Sequence[ir.Node], memories: Mapping[int, running.Bytes]) -> Iterator[_Region]:
    kinds = {attrs[0]: op for op, _, _, _, attrs in nodes if op in ("input", "output")}
    raw = {slot: running.tensor_on(x, "u8", (x.nbytes,), (1,)) for slot, x in memories.items() if x.nbytes}
    groups: list[dict[int, Tensor]] = []
    end = 0
    for slot, bytes_ in sorted(raw.items(), key=lambda item: item[1].data_ptr()):
        if bytes_.data_ptr() >= end:
            groups.append({})
        groups[-1][slot] = bytes_
        end = max(end, bytes_.data_ptr() + len(bytes_))
    for group in groups:
        if "output" in (found := {kinds[slot] for slot in group}):
            yield _Region(group, is_read="input" in found)


class FirstRun:
    """A call of it stands in for `running.interpret`. If that succeeds, `conclude` follows."""

    def __init__(self, program: _core.Program) -> None:
        self._program = program
        self._calls: dict[int, _Call] = {}
        self._regions: list[_Region] = []

    def __call__(
        self,
        nodes: list[ir.Node],
        memories: Mapping[int, running.Bytes],
        scalars: Mapping[int, float],
        delegates: Mapping[int, running.Delegate],
    ) -> tuple[int, Exception | None] | None:
        self._nodes, self._memories, self._scalars = nodes, memories, scalars
        with plain_torch():
            self._regions = list(_written_regions(nodes, memories))
        watched = {slot: functools.partial(self._watch, slot, call) for slot, call in delegates.items()}
        return running.interpret(nodes, memories, scalars, watched)

    def _watch(self, slot: int, delegate: running.Delegate, operands: Sequence[Tensor]) -> list[Tensor]:
        given = _kept(operands)
        results = delegate(operands)
        self._calls[slot] = _Call(given, _kept(results))
        return results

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
        real = running.buffers_of(self._nodes, self._memories)
        copies = [torch.empty(x.size, dtype=torch.uint8, device=x.device) for x in self._regions]
        scratch = dict(real)
        for region, copy in zip(self._regions, copies, strict=True):
            for slot, span in region.spans.items():
                like = real[slot]
                scratch[slot] = copy.narrow(0, *span).view(like.dtype).as_strided(like.shape, like.stride())

        def start_again() -> None:
            for region, copy in zip(self._regions, copies, strict=True):
                region.restore(copy)

        start_again()
        outputs = {id: node[4] for id, node in enumerate(self._nodes) if node[0] == "output"}
        written = {slot for region in self._regions for slot in region.spans}
        inputs = {node[4][0] for node in self._nodes if node[0] == "input"}
        before = {
            slot: _kept([x])[0] if slot in written else x for slot, x in scratch.items() if slot in inputs
        }
        wanted = {id: real[attrs[0]] for id, attrs in outputs.items()} | self._operands(self._calls)
        reference = rounding.Reference(lambda: self._recompute(before, real, list(wanted)), wanted)
        for launched in ("kernel by kernel", "as a CUDA graph"):
            if (got := self._try(scratch)) is None:
                return f"launched {launched}, it fails a check that PyTorch passes"
            got |= {id: scratch[attrs[0]] for id, attrs in outputs.items()}
            for id in sorted(wanted):
                replaced = outputs[id][1] if id in outputs else ir.FRESH
                old = before[self._nodes[replaced][4][0]] if replaced >= 0 else None
                if found := reference.difference(id, got[id], old):
                    _, dtype, shape, _, _ = self._nodes[id]
                    return f"launched {launched}, its {dtype}{list(shape)} differs from PyTorch's.\n{found}"
            start_again()
        return None

    def _operands(self, calls: Mapping[int, _Call]) -> dict[int, Tensor]:
        return {
            id: value
            for op, _, _, operands, attrs in self._nodes
            if op == "delegate"
            for id, value in zip(operands, calls[attrs[0]].operands, strict=True)
        }

    def _recompute(
        self, before: dict[int, Tensor], real: dict[int, Tensor], ids: list[int]
    ) -> dict[int, Tensor]:
        values = interpreter.values_of(
            self._nodes, ids, real | before, self._scalars, lambda slot, _: self._calls[slot].results
        )
        return {id: values[id].cpu() for id in ids}

    def _try(self, scratch: dict[int, Tensor]) -> dict[int, Tensor] | None:
        """What the delegates were given, by node."""
        calls: dict[int, _Call] = {}

        def answer(slot: int, operands: list[running.Memory], results: list[running.Memory]) -> None:
            calls[slot] = _Call(_kept([running.tensor_on(*operand) for operand in operands]), [])
            for memory, value in zip(results, self._calls[slot].results, strict=True):
                running.tensor_on(*memory).copy_(value)

        addresses = [scratch[slot].data_ptr() if slot in scratch else 0 for slot in range(max(scratch) + 1)]
        scalars = [self._scalars.get(slot, 0) for slot in range(max(self._scalars, default=0) + 1)]
        packed = array.array("Q", addresses).tobytes(), array.array("d", scalars).tobytes()
        return self._operands(calls) if _core.run_trial(self._program, *packed, answer) else None


def _warn(reason: str) -> None:
    reports.warn(reports.locate("")._replace(reason=reason))
