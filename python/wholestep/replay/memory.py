"""Where each storage of a watched call came from, and so how a replay comes by its own."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, UntypedStorage

from wholestep.backends import cuda
from wholestep.backends.running import private_copy
from wholestep.capture.learn.arguments import is_dense
from wholestep.replay.rules import Refusal
from wholestep.replay.script import Script, Stage
from wholestep.torch_internals import empty_on_cpu

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


class Window(NamedTuple):
    """A tensor's place in memory."""

    storage: UntypedStorage
    address: int
    bytes: int  # from the first element to the end of the last
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fills_storage: bool

    @staticmethod
    def of(tensor: Tensor) -> Window:
        if tensor.is_conj():
            raise Refusal("a conjugate view comes from before the step, or outlives it")
        storage, shape, strides = tensor.untyped_storage(), tuple(tensor.shape), tensor.stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = (last + 1) * tensor.itemsize if all(shape) else 0
        fills = size == storage.nbytes() and is_dense(tensor)
        return Window(storage, tensor.data_ptr(), size, shape, strides, tensor.dtype, fills)

    @property
    def layout(self) -> Layout:
        return self.shape, self.strides, self.dtype


class Slot(NamedTuple):
    storage: UntypedStorage
    address: int
    bytes: int
    is_written: bool
    was_pending: bool


class Base(NamedTuple):
    """The tensor in a register, and where the watched call had it."""

    register: int
    address: int
    layout: Layout


@dataclass
class Cluster:
    """Old tensors whose memory overlaps."""

    start: int
    end: int
    members: list[tuple[int, Window]] = field(default_factory=list)
    is_used: bool = False
    is_written: bool = False


@dataclass
class Origin:
    """Of a storage that the step made for real. With none of the last three it was left unwritten."""

    storage: weakref.ref[UntypedStorage]
    address: int
    layout: Layout
    device: torch.device
    values: Tensor | None = None
    copied: Window | None = None
    draw: tuple[Callable[[torch.Generator], Tensor], torch.Generator] | None = None


class StateUse(NamedTuple):
    """The step got or set a generator's state, as a checkpoint does to draw the same numbers again."""

    generator: torch.Generator
    state: Tensor
    is_set: bool


class Origins:
    def __init__(self) -> None:
        self._by_storage: dict[int, Origin] = {}
        self.draws: list[Origin | StateUse] = []  # in order

    def add(self, tensor: Tensor, **how: Any) -> None:
        window = Window.of(tensor)
        origin = Origin(weakref.ref(window.storage), window.address, window.layout, tensor.device, **how)
        self._by_storage[id(window.storage)] = origin
        if origin.draw:
            self.draws.append(origin)

    def find(self, storage: UntypedStorage) -> Origin | None:
        origin = self._by_storage.get(id(storage))
        return origin if origin and origin.storage() is storage else None


def view_of(base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _empty_on(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Memory:
    """Gives a script the tensors that its program and results need."""

    def __init__(
        self, script: Script, old: dict[int, Window], origins: Origins, slots: list[Slot], read: list[Window]
    ) -> None:
        """Python itself has `read` some of the old tensors."""
        self._script, self._origins, self._slots = script, origins, slots
        self._old_storages = {id(window.storage) for window in old.values()}
        self._pending = {id(slot.storage) for slot in slots if slot.was_pending}
        self._written = {id(slot.storage) for slot in slots if slot.is_written}
        self._bases: dict[int, Base] = {}  # by storage
        self._drawn: dict[int, int] = {}  # by origin
        self._clusters: list[Cluster] = []
        for register, window in sorted(old.items(), key=lambda item: item[1].address):
            if not window.bytes:
                continue
            if not self._clusters or window.address >= self._clusters[-1].end:
                self._clusters.append(Cluster(window.address, window.address))
            self._clusters[-1].end = max(self._clusters[-1].end, window.address + window.bytes)
            self._clusters[-1].members.append((register, window))
        for slot in slots:
            if id(slot.storage) in self._old_storages:
                self._use_cluster(slot.address, slot.bytes).is_written |= bool(slot.is_written)
        for window in read:
            self._use_cluster(window.address, window.bytes)

    def draw(self, generators: Callable[[torch.Generator], int], may_be_undone: bool) -> None:
        script, saved = self._script, set()
        states: dict[int, int] = {}
        for use in self._origins.draws:
            advanced = use.generator if isinstance(use, StateUse) else cast(Any, use.draw)[1]
            holder = generator = generators(advanced)
            device = isinstance(use, Origin) and (getattr(cast(Any, use.draw)[0], "gpu", None) or use.device)
            if device and device.type == "cuda" and advanced is torch.default_generator:
                advanced = cuda.generators()[device.index]
                holder = script.constant(advanced)
            if may_be_undone and id(advanced) not in saved:
                saved.add(id(advanced))
                state = script.call(torch.Generator.get_state, holder, stage=Stage.PREPARE)
                script.call(torch.Generator.set_state, holder, state, stage=Stage.UNDO)
            if isinstance(use, Origin):
                self._drawn[id(use)] = script.make_tensor(cast(Any, use.draw)[0], generator)
            elif use.is_set:
                script.call(torch.Generator.set_state, generator, states[id(use.state)], stage=Stage.PREPARE)
            else:
                states[id(use.state)] = script.call(torch.Generator.get_state, generator, stage=Stage.PREPARE)

    def _cluster_at(self, address: int, size: int) -> Cluster | None:
        at = bisect.bisect_right(self._clusters, address, key=lambda cluster: cluster.start) - 1
        return self._clusters[at] if at >= 0 and address + size <= self._clusters[at].end else None

    def _use_cluster(self, address: int, size: int) -> Cluster:
        if not (cluster := self._cluster_at(address, size)):
            raise Refusal("the step reaches outside the tensors that it read")
        cluster.is_used = True
        return cluster

    def is_old(self, window: Window) -> bool:
        return id(window.storage) in self._old_storages

    def is_used(self, window: Window) -> bool:
        return bool((cluster := self._cluster_at(window.address, window.bytes)) and cluster.is_used)

    def is_written(self, window: Window) -> bool:
        return bool((cluster := self._cluster_at(window.address, window.bytes)) and cluster.is_written)

    def allocate(self, layout: Layout, device: torch.device) -> int:
        if device.type == "cuda":
            return self._script.make_tensor(_empty_on, *map(self._script.constant, (device, *layout)))
        return self._script.make_tensor(empty_on_cpu, *map(self._script.constant, layout))

    def _new_base(self, storage: UntypedStorage, wanted: Window | None) -> Base:
        """`wanted` is the first of the step's tensors on it, or None if only the program uses it."""
        script, origin = self._script, self._origins.find(storage)
        if storage.device.type not in ("cpu", "cuda"):
            raise Refusal("only tensors on the CPU or a GPU are followed")
        if origin and id(storage) not in self._pending:
            if origin.draw:
                return Base(self._drawn[id(origin)], origin.address, origin.layout)
            if origin.copied:
                source = self.tensor_at(origin.copied, Stage.PREPARE)
                return Base(script.make_tensor(private_copy, source), origin.address, origin.layout)
            if origin.values is not None:
                register = script.constant(origin.values)
                if wanted or id(storage) in self._written:
                    register = script.make_tensor(Tensor.clone, register)
                return Base(register, origin.address, origin.layout)
        elif id(storage) not in self._pending:
            raise Refusal("the step uses a tensor whose origin was not followed")
        dtype = wanted.dtype if wanted else torch.uint8
        flat = (storage.nbytes() // dtype.itemsize,), (1,), dtype
        layout = wanted.layout if wanted and wanted.fills_storage else flat
        return Base(self.allocate(layout, storage.device), storage.data_ptr(), layout)

    def _old_base(self, window: Window, wanted: int | None) -> Base:
        for register, old in self._use_cluster(window.address, window.bytes).members:
            is_inside = old.address <= window.address <= old.address + old.bytes - window.bytes
            is_alike = old.storage is window.storage and old.dtype == window.dtype
            if is_inside and is_alike and wanted in (None, register):
                return Base(register, old.address, old.layout)
        raise Refusal("the step views a tensor under another dtype, or reaches outside it")

    def tensor_at(self, window: Window, stage: Stage = Stage.FINISH, *, viewing: int | None = None) -> int:
        """A tensor object of its own with no history, or else a view of the old tensor in `viewing`."""
        script, key, as_view = self._script, id(window.storage), viewing is not None
        if not window.bytes:
            return self.allocate(window.layout, window.storage.device)
        if key in self._old_storages:
            base = self._old_base(window, viewing)
        elif key in self._bases:
            base = self._bases[key]
        else:
            base = self._bases[key] = self._new_base(window.storage, window)
            if (base.address, base.layout) == (window.address, window.layout):
                return base.register
        if base.layout[2] != window.dtype:
            raise Refusal("the step's results share memory under two dtypes")
        tensor = base.register if as_view else script.call(Tensor.detach, base.register, stage=stage)
        if not as_view and (base.address, base.layout) == (window.address, window.layout):
            return tensor
        place = window.shape, window.strides, (window.address - base.address) // window.dtype.itemsize
        tensor = script.call(view_of, tensor, *map(script.constant, place), stage=stage)
        return tensor if as_view else script.call(Tensor.detach, tensor, stage=stage)

    def storages(self) -> set[int]:
        """The ids of those that a replay has so far, whether or not it needs their values."""
        drawn = (origin.storage() for origin in self._origins.draws if isinstance(origin, Origin))
        return {*self._old_storages, *self._bases, *map(id, filter(None, drawn))}

    def _bind(self, slot: Slot, is_region: bool) -> tuple[int, int, tuple[int, ...] | None]:
        """A region reads a tensor, not its copy, and drops what only the watched tape needed."""
        key, origin = id(slot.storage), self._origins.find(slot.storage)
        if key in self._old_storages:
            cluster = self._use_cluster(slot.address, slot.bytes)
            return cluster.members[0][0], slot.address - cluster.start, None
        if is_region and origin and (source := origin.copied):
            same = Slot(source.storage, source.address, source.bytes, False, False)
            return *self._bind(same, True)[:2], None if source.strides == origin.layout[1] else source.strides
        if key not in self._bases:
            if is_region and slot.was_pending:
                return -1, 0, None
            self._bases[key] = self._new_base(slot.storage, None)
        return self._bases[key].register, slot.address - self._bases[key].address, None

    def bind_slots(self, is_region: bool) -> list[tuple[Any, ...]]:
        """As src/replay/plan/plan.c reads them. The results must have their tensors already."""
        bindings = []
        for slot in self._slots:
            register, offset, strides = self._bind(slot, is_region)
            device = slot.storage.device
            bindings.append(
                (
                    register,
                    offset,
                    device.index + 1 if device.type == "cuda" else 0,
                    slot.was_pending,
                    strides,
                )
            )
        return bindings

    def clusters(self) -> list[tuple[list[tuple[int, int]], int, bool]]:
        return [
            (
                [(register, old.address - one.start) for register, old in one.members],
                one.end - one.start,
                one.is_written,
            )
            for one in sorted(self._clusters, key=lambda one: one.members[0][0])  # not as they happen to lie
            if one.is_used
        ]
