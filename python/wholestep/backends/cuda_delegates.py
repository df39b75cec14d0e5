"""Runs the delegated operators of a GPU program, and captures them into its CUDA graph.

PyTorch makes that graph, since its allocator and generators must know of it. Its operators and the program's
own launches go to one stream meanwhile, in order. src/capture/execute/cuda.c calls a `Delegation`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from wholestep import torch_internals as internals
from wholestep.backends import cuda, running

_capture_lock = threading.Lock()  # a GPU's programs all capture on one stream
_failed_graphs: list[torch.cuda.CUDAGraph] = []  # the allocator may still point at these


class _Capture(threading.local):
    delegation: Delegation | None = None


_capture = _Capture()


def can_be_captured(delegate: object) -> bool:
    return bool(getattr(delegate, "can_be_captured", False))


def _descriptions(delegates: Sequence[Any]) -> list[str]:
    return [delegate.description() for delegate in delegates]


@contextlib.contextmanager
def as_default(generator: torch.Generator) -> Iterator[None]:
    default = cuda.generators()[generator.device.index]
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)


def in_whole_blocks(count: int) -> int:
    """A GPU's generator moves on by four numbers at a time."""
    return count + -count % 4


def _move_to(generator: torch.Generator, place: Tensor) -> torch.Generator:
    seed, offset = place.tolist()
    generator.manual_seed(seed).set_offset(offset)
    return generator


@contextlib.contextmanager
def drawing_from(place: Tensor, count: int, device: torch.device) -> Iterator[None]:
    """For an operator that draws `count` numbers, from the seed and offset that a host tensor holds."""
    if _capture.delegation:
        with as_default(_capture.delegation.generator_for(place)):
            yield
        return
    with as_default(generator := _move_to(torch.Generator(device), place)):
        yield
    if generator.get_offset() != place[1].item() + in_whole_blocks(count):
        raise RuntimeError("wholestep set aside the wrong count of random numbers for an operator")


def for_capture(tensor: Tensor) -> Tensor:
    """An operand on the host, or while a graph is captured, the copy that each run uploads."""
    return _capture.delegation.uploaded_copy(tensor) if _capture.delegation else tensor


class Delegation:
    """The delegates of one program. Those of a later run may be others, as long as the graph is the same."""

    def __init__(self, device: torch.device, delegates: tuple[Any, ...]) -> None:
        self.capturable = bytes(map(can_be_captured, delegates))
        self._device = device
        self._captured: tuple[Any, ...] | None = (
            None  # those of the latest run, unless one cannot be captured
        )
        self._settings: object = None
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by stretch
        self._draws: dict[int, list[tuple[torch.Generator, Tensor]]] = {}  # by stretch, with their places

    def bind(self, delegates: tuple[Any, ...], workspace: cuda.Workspace, uploaded: memoryview) -> bool:
        """Comes before each run. Says whether a graph of the last run's delegates would do for these."""
        new, settings = tuple(itertools.compress(delegates, self.capturable)), cuda.library_settings()
        old, is_same = self._captured, settings == self._settings
        self._settings, self._workspace, self._uploaded = settings, workspace, uploaded
        if new == old:
            return is_same
        self._captured = new if all(map(can_be_captured, new)) else None
        return is_same and bool(old and self._captured) and _descriptions(new) == _descriptions(old or ())

    def run(self, delegate: Any, operands: list[running.Memory], results: list[running.Memory]) -> None:
        try:
            for number in getattr(delegate, "host_operands", ()):
                operands[number] = self._on_host(operands[number])
            running.run_delegate(delegate, operands, results)
        except Exception as error:
            self._failure = f"{getattr(delegate, '__name__', delegate)} raised {error!r}"
            raise

    def _on_host(self, operand: running.Memory) -> running.Memory:
        """What the host has uploaded need not be fetched back."""
        memory: Any = operand[0]
        if 0 <= (start := memory.address - self._workspace.address) < self._uploaded.nbytes:
            return self._uploaded[start : start + memory.nbytes], *operand[1:]
        if _capture.delegation:
            raise RuntimeError("the host would have to wait for an operand")
        return operand

    def uploaded_copy(self, tensor: Tensor) -> Tensor:
        start = tensor.data_ptr() - torch.frombuffer(self._uploaded, dtype=torch.uint8).data_ptr()
        memory = cuda.GpuMemory(self._workspace.address + start, tensor.nbytes, self._device)
        return memory.tensor(tensor.dtype, tensor.shape, tensor.stride())

    def generator_for(self, place: Tensor) -> torch.Generator:
        """It moves to `place` only at each launch, so a graph that kept its numbers would fail its check."""
        self._draws[self._stretch].append((generator := self._spare_generators.pop(), place))
        return generator

    def begin(self, stretch: int, stream: int) -> None:
        self._stretch, self._draws[stretch], self._failure = stretch, [], ""
        others = list(self._workspace.graphs)
        self._pool = others[0].pool() if others else torch.cuda.graph_pool_handle()
        with contextlib.ExitStack() as stack, internals.plain_torch(), torch.inference_mode(False):
            stack.enter_context(_capture_lock)
            self._graph = torch.cuda.CUDAGraph()
            self._spare_generators = [torch.Generator(self._device) for x in self._captured or () if x.draws]
            if not internals.REGISTERS_GENERATORS_LAZILY:
                for generator in self._spare_generators:
                    self._graph.register_generator_state(generator)
            stack.enter_context(torch.cuda.device(self._device))
            stack.enter_context(torch.cuda.stream(_external_stream(stream, self._device)))
            # PyTorch ties the default generator to the graph, and a failure would leave it unusable.
            with as_default(torch.Generator(self._device)):
                self._graph.capture_begin(self._pool, capture_error_mode="relaxed")
            self._capturing, _capture.delegation = stack.pop_all(), self

    def end(self) -> None:
        _capture.delegation, graph = None, vars(self).pop("_graph")
        with self._capturing, internals.plain_torch():
            try:
                graph.capture_end()
            except RuntimeError as error:
                _failed_graphs.append(graph)
                internals.stop_allocating_to_pool(self._device, self._pool)
                self._failure = self._failure or str(error)
        if self._failure:
            raise RuntimeError(self._failure)
        self._graphs[self._stretch] = graph
        self._workspace.graphs.add(graph)

    def launch(self, stretch: int) -> None:
        with internals.plain_torch():
            for generator, place in self._draws[stretch]:
                _move_to(generator, place)
            self._graphs[stretch].replay()


@functools.cache
def _external_stream(handle: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device)
