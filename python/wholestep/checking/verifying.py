"""`WHOLESTEP_VERIFY=1`: compares a program's first run with PyTorch's own kernels running the same graph."""

from __future__ import annotations

import array
import textwrap
from collections.abc import Sequence

import torch
from torch import Tensor

from wholestep import _core, ir
from wholestep.api_types import VerifyError
from wholestep.backends import interpreter, running
from wholestep.checking import rounding
from wholestep.explaining.observing import Reply, Run
from wholestep.torch_internals import without_autocast

_MOST_PROBES = 2000
_COMPUTES_NOTHING = frozenset(
    {"input", "scalar", "const", "view", "result", "output", "delegate", *ir.MARKERS}
)


def _reference(run: Run, inputs: dict[int, Tensor], ids: Sequence[int]) -> rounding.Reference:
    """PyTorch's values for some nodes of a graph, from a copy of its inputs."""
    return rounding.Reference(
        lambda: interpreter.values_of(
            run.nodes, ids, inputs, run.scalars, lambda slot, operands: run.delegates[slot](operands)
        )
    )


def verify(run: Run) -> Reply | None:
    """The observer's verifier. Its reply raises `VerifyError`."""
    with torch.no_grad():
        buffers = running.buffers_of(run.nodes, run.memories)
        if any(buffer.is_cuda for buffer in buffers.values()):
            return None  # first_run.py checks each of those anyway
        inputs = {attrs[0]: buffers[attrs[0]].clone() for op, _, _, _, attrs in run.nodes if op == "input"}

    def compare(succeeded: bool) -> None:
        with torch.no_grad(), without_autocast():
            message = _find_fault(run, inputs, buffers) if succeeded else None
        buffers.clear()  # their memory is about to be freed, and a traceback would keep them
        if message:
            raise VerifyError(message)

    return compare


def _find_fault(run: Run, inputs: dict[int, Tensor], buffers: dict[int, Tensor]) -> str | None:
    outputs = [id for id, node in enumerate(run.nodes) if node[0] == "output"]
    reference = _reference(run, inputs, outputs)
    for id in sorted(outputs, key=lambda id: run.nodes[id][3]):
        _, _, _, (value,), (slot, overwritten, *_) = run.nodes[id]
        before = inputs[run.nodes[overwritten][4][0]] if overwritten >= 0 else None
        if found := reference.difference(id, buffers[slot], before):
            culprit, found = _first_wrong_node(run, inputs, value) or (value, found)
            op, dtype, shape, _, _ = run.nodes[culprit]
            return (
                f"{run.origins.of(culprit) or 'an operator'} differs from PyTorch, in its {op} of "
                f"{dtype}{list(shape)}\n{textwrap.indent(found, '  ')}\n"
                "This is a fault in wholestep or the C compiler. WHOLESTEP_DISABLE=1 runs every step eagerly."
            )
    return None


def _ancestors(nodes: Sequence[ir.Node], last: int) -> list[int]:
    """They stop at a delegate's results."""
    found = {last}
    for id in range(last, -1, -1):
        if id in found and nodes[id][0] != "result":
            found.update(nodes[id][3])
    return sorted(found)


def _first_wrong_node(run: Run, inputs: dict[int, Tensor], last: int) -> tuple[int, str] | None:
    """Compiles what led to a wrong value again, storing each value. A fault of fusion may then not show."""
    ids = _ancestors(run.nodes, last)
    probes = [id for id in ids if run.nodes[id][0] not in _COMPUTES_NOTHING]
    probes = probes[:: len(probes) // _MOST_PROBES + 1]
    sources = [id for id in ids if run.nodes[id][0] in ("input", "result")]
    reference = _reference(run, inputs, probes + sources)
    renamed = {id: number for number, id in enumerate(ids)}
    nodes: list[ir.Node] = []
    tensors: list[Tensor] = []
    for id in ids:
        op, dtype, shape, operands, attrs = run.nodes[id]
        if op in ("input", "result"):
            op, operands, attrs = "input", (), (len(tensors), *ir.row_major(shape))
            tensors.append(reference.values[id].contiguous())
        nodes.append((op, dtype, shape, tuple(renamed[operand] for operand in operands), attrs))
    for id in probes:
        _, dtype, shape, _, _ = run.nodes[id]
        nodes.append(("output", dtype, shape, (renamed[id],), (len(tensors), ir.FRESH, *ir.row_major(shape))))
        tensors.append(torch.empty(shape, dtype=ir.TORCH_DTYPES[dtype], device="cpu"))
    addresses = array.array("Q", (tensor.data_ptr() for tensor in tensors))
    scalars = array.array("d", (run.scalars.get(slot, 0) for slot in range(max(run.scalars, default=0) + 1)))
    _core.run_alone(nodes, addresses.tobytes(), scalars.tobytes(), torch.get_num_threads())
    for id, got in zip(probes, tensors[len(sources) :], strict=True):
        if found := reference.difference(id, got):
            return id, found
    return None
