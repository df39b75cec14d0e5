"""Joins the dry runs' graphs into one over named tensors. Equal values share a node, so ids compare them."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wholestep import ir
from wholestep.backends import interpreter
from wholestep.exporting import regions
from wholestep.exporting.dry_run import DryRun
from wholestep.exporting.interface import FIRST_CALL
from wholestep.exporting.regions import Piece
from wholestep.exporting.settings import Uses
from wholestep.exporting.snapshots import Snapshot
from wholestep.torch_internals import storage_id

Key = tuple[str, str]  # a role and a name
Check = tuple[int, tuple[int, ...]]  # the operand and the attrs


class Unexportable(Exception):
    """A refusal that no one line of the step is to blame for."""


class Call(NamedTuple):
    before: Snapshot
    dry_run: DryRun
    after: Snapshot
    given: dict[str, Tensor]  # the arguments, as they were laid out on entry
    ends: dict[Key, Tensor]  # the arguments as the call left them, and its results

    def carried_over(self) -> dict[str, Tensor]:
        """The state on entry that the call leaves under the same name, dtype and shape."""
        forms = {(name, tensor.dtype, tensor.shape) for name, tensor in self.after.stored.values()}
        return {name: x for name, x in self.before.stored.values() if (name, x.dtype, x.shape) in forms}


class Outputs(NamedTuple):
    written: dict[Key, int]
    checks: dict[Check, ir.Failure]


class JointGraph(ir.Graph):
    """An INPUT's only attr is its place in `keys`."""

    def __init__(self) -> None:
        super().__init__()
        self.keys: list[Key] = []
        self.sources: dict[Key, ir.Value] = {}
        self.initial: dict[str, Tensor] = {}  # the state before any call. These are not copies
        self._values: dict[ir.Node, ir.Value] = {}
        self._constants: dict[tuple[object, ...], str] = {}

    def append(
        self,
        op: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        operands: Iterable[ir.Value] = (),
        attrs: Iterable[int] = (),
    ) -> ir.Value:
        value = super().append(op, dtype, shape, operands, attrs)
        known = self._values.setdefault(self.nodes[-1], value)
        if known is not value:
            self.nodes.pop()
        return known

    def value(self, id: int) -> ir.Value:
        return self._values[self.nodes[id]]

    def copy(self, node: ir.Node, renamed: Sequence[ir.Value] | Mapping[int, ir.Value]) -> ir.Value:
        op, dtype, shape, operands, attrs = node
        return self.append(op, ir.TORCH_DTYPES[dtype], shape, [renamed[id] for id in operands], attrs)

    def source(self, key: Key, dtype: torch.dtype, shape: Sequence[int]) -> ir.Value:
        if key not in self.sources:
            self.sources[key] = self.append("input", dtype, shape, (), [len(self.keys)])
            self.keys.append(key)
        return self.sources[key]

    def constant(self, tensor: Tensor) -> ir.Value:
        digest = hashlib.sha256(regions.bytes_of(tensor)).digest()
        name = self._constants.setdefault(
            (tensor.dtype, tensor.shape, digest), f"<constant {len(self._constants)}>"
        )
        self.initial.setdefault(name, tensor)
        return self.source(("state", name), tensor.dtype, tensor.shape)

    def cone(self, roots: Iterable[int]) -> list[int]:
        """These nodes and all that they need, in order."""
        return interpreter.needed_by(self.nodes, roots)

    def keys_in(self, ids: Iterable[int]) -> list[Key]:
        return [self.keys[self.nodes[id][4][0]] for id in ids if self.nodes[id][0] == "input"]


def translate(graph: JointGraph, call: Call, settings: Uses) -> Outputs:
    dry_run = call.dry_run
    kept = call.carried_over()
    arguments = {storage_id(tensor): (name, tensor) for name, tensor in call.given.items()}
    draws = {storage_id(drawn): at for at, (_, drawn) in enumerate(dry_run.draws)}
    writes = collections.defaultdict[int, list[Piece]](list)

    def on_entry(window: Tensor) -> Piece:
        storage = storage_id(window)
        if storage in arguments:
            name, whole = arguments[storage]
            return Piece(whole, graph.source(("argument", name), whole.dtype, whole.shape))
        if storage in draws:
            distribution, drawn = dry_run.draws[draws[storage]]
            key = "draw", str(draws[storage])
            value = graph.source(key, distribution.dtype, [distribution.count]).cast(drawn.dtype)
            return Piece(drawn.as_strided([drawn.numel()], [1]), value)
        if storage in call.before.stored:
            name, whole = call.before.stored[storage]
            if name in kept:
                return Piece(whole, graph.source(("state", name), whole.dtype, whole.shape))
        if storage in dry_run.stale:
            raise Unexportable("it keeps a tensor between calls in a place that export cannot see")
        return Piece(window, graph.constant(window))

    def value_of(window: Tensor, written: Sequence[Piece]) -> ir.Value:
        if not window.numel():
            return graph.full(window.shape, 0, window.dtype)
        pieces = list(written)
        if not regions.is_covered(window, written):
            pieces.insert(0, on_entry(window))
            if not regions.contains(pieces[0].window, window):
                raise Unexportable("it reads memory that lies outside the tensors that export can see")
        if any(piece.window.dtype != window.dtype for piece in pieces):
            raise Unexportable("it uses one tensor's memory under two dtypes")
        return regions.read(graph, window, pieces)

    outputs, failures = Outputs({}, {}), iter(dry_run.failures)
    renamed: dict[int, ir.Value] = {}
    for id, node in enumerate(dry_run.nodes):
        op, _, _, operands, attrs = node
        if op == "input":
            renamed[id] = value_of(dry_run.windows[attrs[0]], ())
        elif op == "output":
            window = dry_run.windows[attrs[0]]
            writes[storage_id(window)].append(Piece(window, renamed[operands[0]]))
        elif op == "check":
            outputs.checks.setdefault((renamed[operands[0]].id, attrs), next(failures))
        elif op == "scalar" and attrs[0] in settings:
            name, sign = settings[attrs[0]]
            setting = graph.source(("setting", name), torch.float64, ())
            renamed[id] = setting if sign > 0 else -setting
        elif op == "scalar":
            renamed[id] = graph.const(dry_run.scalars[attrs[0]], torch.float64)
        else:
            renamed[id] = renamed[operands[0]] if op in ir.MARKERS else graph.copy(node, renamed)

    before = {at: (name, regions.layout_of(x)) for at, (name, x) in call.before.stored.items()}
    ends = call.ends | {
        ("state", name): tensor
        for storage, (name, tensor) in call.after.stored.items()
        if storage in writes or before.get(storage) != (name, regions.layout_of(tensor))
    }
    for key, tensor in ends.items():
        value = value_of(tensor, writes.get(storage_id(tensor), ()))
        if key[0] == "result" or (tensor.numel() and value is not graph.sources.get(key)):
            outputs.written[key] = value.id
    return outputs


def drop_gradients(graph: JointGraph, calls: Sequence[Outputs], unwanted: set[Key]) -> None:
    """Drops the writes to each `unwanted` tensor that no check or remaining write reads."""
    while True:
        roots = [id for call in calls for key, id in call.written.items() if key not in unwanted]
        needed = set(graph.keys_in(graph.cone(roots + [id for call in calls for id, _ in call.checks])))
        if not needed & unwanted:
            break
        unwanted = unwanted - needed
    for call in calls:
        for key in unwanted:
            call.written.pop(key, None)


def merge(graph: JointGraph, first: Outputs, later: Outputs, late: set[Key]) -> Outputs:
    """One graph for the first call and the rest. The `late` tensors do not exist until the first has run.

    Most often the first call equals a later one that starts from suitable values of them, such as zeros for
    Adam's moments. Wherever the two still differ, the graph computes both and a stored flag chooses.
    """
    for key in first.written.keys() | later.written.keys():
        like = graph.value((first.written | later.written)[key])
        for call in (first, later):
            if key not in call.written:
                call.written[key] = graph.source(key, like.dtype, like.shape).id
    starts = _find_starts(graph, [(later.written[key], id) for key, id in first.written.items()], late)
    as_first: dict[int, ir.Value] = {}
    for id in graph.cone([*later.written.values(), *(id for id, _ in later.checks)]):
        as_first[id] = graph.value(starts[id]) if id in starts else graph.copy(graph.nodes[id], as_first)
    tensors = {at: graph.initial[key[1]] for at, key in enumerate(graph.keys) if key[1] in graph.initial}
    for id, start in starts.items():
        graph.initial[graph.keys_in([id])[0][1]] = interpreter.evaluate(graph.nodes, tensors, (), start)

    def choose(at_first: ir.Value, afterwards: ir.Value) -> int:
        flag, dtype = graph.source(("state", FIRST_CALL), torch.bool, ()), afterwards.dtype
        wide = torch.float32 if dtype in ir.HALVES else dtype
        return flag.where(at_first.cast(wide), afterwards.cast(wide)).cast(dtype).id

    merged = Outputs({}, {})
    for key, id in later.written.items():
        wanted = graph.value(first.written[key])
        if (wanted.dtype, wanted.shape) != (as_first[id].dtype, as_first[id].shape):
            raise Unexportable(f"{key[1]} has another shape or dtype in its first call")
        merged.written[key] = id if as_first[id] is wanted else choose(wanted, graph.value(id))
    shared = {check: (as_first[check[0]].id, check[1]) for check in later.checks}
    covered = set(shared.values())
    for (id, attrs), failure in (later.checks | first.checks).items():
        checked, ignored = graph.value(id).cast(torch.int64), graph.const(attrs[2], torch.int64)
        if (id, attrs) in shared:
            is_in_both = shared[id, attrs] in first.checks
            merged.checks[id if is_in_both else choose(ignored, checked), attrs] = failure
        if (id, attrs) in first.checks and (id, attrs) not in covered:
            merged.checks[choose(checked, ignored), attrs] = failure
    if ("state", FIRST_CALL) in graph.sources:
        graph.initial[FIRST_CALL] = torch.tensor(True)
        merged.written["state", FIRST_CALL] = graph.const(False, torch.bool).id
    return merged


def _find_starts(graph: JointGraph, pairs: list[tuple[int, int]], late: set[Key]) -> dict[int, int]:
    """Matches a later call's nodes with the first's. Gives the first's node in place of each late tensor."""
    is_known: list[bool] = []  # for each node, whether it can be computed before any call
    for op, _, _, operands, attrs in graph.nodes:
        key = graph.keys[attrs[0]] if op == "input" else None
        is_known.append(
            key[0] == "state" and key not in late if key else all(is_known[id] for id in operands)
        )
    starts: dict[int, int] = {}
    seen = set(pairs)
    for later, first in pairs:
        a, b = graph.nodes[later], graph.nodes[first]
        if later == first or a[1:3] != b[1:3]:
            continue
        if a[0] == "input" and graph.keys[a[4][0]] in late and is_known[first]:
            starts.setdefault(later, first)
        elif a[0] == b[0] and a[4] == b[4] and len(seen) < 4 * len(is_known):
            pairs += (fresh := [pair for pair in zip(a[3], b[3], strict=False) if pair not in seen])
            seen.update(fresh)
    return starts
