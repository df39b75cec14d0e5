"""Records one call of a step without running its graph. src/module/observer.h has the core's side."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from wholestep import ir
from wholestep.api_types import Break, GraphBreakError
from wholestep.capture import reports
from wholestep.capture.learn.effects import Draw
from wholestep.capture.reasons import Reason
from wholestep.compiled import CompiledFunction
from wholestep.explaining.observing import Observer
from wholestep.exporting import readings, trees
from wholestep.exporting.draws import Distribution, distribution_of
from wholestep.exporting.readings import Reading
from wholestep.torch_internals import plain_torch, storage_id

_NEEDS_VALUE = "{} needs a value that can differ from call to call"
_EMPTIES = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty}
_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep
_UNKNOWN = object()


def refusal(found: Break) -> GraphBreakError:
    return GraphBreakError(f"the step cannot be exported: {found}")


class DryRun(Observer):
    def __init__(self, generators: Sequence[torch.Generator], earlier: DryRun | None) -> None:
        super().__init__()
        # By storage. Earlier calls only pretended to write to the stale ones, which they keep alive here.
        self.written: dict[int, Tensor] = {}
        self.stale: dict[int, Tensor] = earlier.stale | earlier.written if earlier else {}
        self.nodes: list[ir.Node] = []
        self.scalars: dict[int, float] = {}
        self.windows: dict[int, Tensor] = {}  # by INPUT and OUTPUT slot
        self.failures: list[ir.Failure] = []
        self.draws: list[tuple[Distribution, Tensor]] = []
        self.result: Any = None
        self._states = {generator: _state_of(generator) for generator in generators}  # after its latest draw
        self._drawn: dict[tuple[bytes, Distribution, ir.Shape], Tensor] = {}
        self._reads: set[Break] = set()
        self._takes_reading = False
        self._refusal: GraphBreakError | None = None

    def record(self, call: Callable[[], Any], home: tuple[str, int]) -> None:
        """`home` is the file and line to blame for what has none of its own."""

        def call_in_mode() -> Any:
            with _Mode(self):
                return call()

        step = CompiledFunction(call_in_mode, fullgraph=True)
        step._observer, step._is_dry_run = self, True
        try:
            self.result = step()
        finally:
            if self._refusal:  # even if the step caught it
                raise self._refusal from None
        for name, *place in step._delegated or ():
            self.refuse(Break(f"{name} has no native form", *place))  # type: ignore[arg-type]
        returned = [x for x in trees.leaves("", self.result).values() if isinstance(x, Reading)]
        for read in sorted(self._reads.difference(*(reading.sources for reading in returned))):
            self.refuse(read)
        if any(_state_of(generator) != state for generator, state in self._states.items()):
            self.refuse(Break("it seeds or rewinds a random generator", *home))

    def take_reading(self, tensor: Tensor) -> Any:
        self._takes_reading = True
        try:
            if (known := tensor.item()) is not _UNKNOWN:
                return known
        finally:
            self._takes_reading = False
        frames = reports.library_frames(sys._getframe())
        is_optimizers = any(frame.f_code.co_filename.startswith(_OPTIMIZERS) for frame in frames)
        sources = frozenset(() if is_optimizers else [reports.locate(_NEEDS_VALUE, Tensor.item)])
        self._reads |= sources
        return Reading(tensor.detach().reshape(()).clone(), sources, self.refuse)

    # The core calls the rest.

    def refuse(self, found: Break) -> NoReturn:
        self._refusal = self._refusal or refusal(found if found.filename else reports.locate(found.reason))
        raise self._refusal

    def refuse_break(self, reason: int, found: Break) -> NoReturn:
        is_distributed = reason == Reason.REST_IS_EAGER
        self.refuse(
            found._replace(reason="a distributed model needs its other ranks") if is_distributed else found
        )

    def read(self, function: Any, args: Any) -> object:
        if not self._takes_reading:
            self.refuse(reports.locate(_NEEDS_VALUE, function))
        return _UNKNOWN

    def draw(self, draw: Draw, generator: torch.Generator) -> Tensor:
        """A draw is new if it continues its generator's stream. Checkpointing rewinds that, to repeat one."""
        with plain_torch():
            state, drawn = _state_of(generator), draw(generator)
            if (distribution := distribution_of(draw, drawn)) is None:
                self.refuse(reports.locate("this form of {} has no native generator", draw.operator))
            key = state, distribution, drawn.stride()
            if key in self._drawn and self._drawn[key].shape == drawn.shape:
                return self._drawn[key]
            if state != self._states.get(generator):
                self.refuse(
                    reports.locate("{} draws from a generator that the step has seeded", draw.operator)
                )
            self._states[generator] = _state_of(generator)
            if drawn.numel():
                self._drawn[key] = drawn
                self.draws.append((distribution, drawn))
            return drawn

    def take_graph(self, contents: Any, storages: Any, failures: list[ir.Failure]) -> None:
        self.nodes, _, self.scalars, _ = contents
        self.failures = [failure.spelled_out() for failure in failures]
        with plain_torch():
            for op, dtype, shape, _, attrs in self.nodes:
                if op not in ("input", "output"):
                    continue
                storage, address = storages[attrs[0]]
                if storage.device.type != "cpu":
                    self.refuse(reports.locate("a tensor is on a GPU, and export is for the CPU"))
                window = self.windows[attrs[0]] = torch.empty(0, dtype=ir.TORCH_DTYPES[dtype])
                offset = (address - storage.data_ptr()) // window.itemsize
                window.set_(storage, offset, shape, attrs[len(attrs) - len(shape) :])
                if op == "output":
                    self.written[storage_id(window)] = window
                if op == "output" and attrs[1] == ir.FRESH and dtype in ("i64", "bool"):
                    window.data.fill_(dtype == "bool")  # the next call's checks would look at unwritten bytes


class _Mode(TorchFunctionMode):
    """Lies over capture's mode."""

    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run = dry_run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.item:
            return self._dry_run.take_reading(args[0])
        if Reading in types:
            return readings.call_with_tensors(function, args, kwargs)
        result = function(*args, **kwargs)
        if function in _EMPTIES:  # so that no stale bytes become constants
            result.data.zero_()
        return result


def _state_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()
