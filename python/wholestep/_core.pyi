from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NoReturn, Self

from torch import Generator, Tensor
from torch.optim import Optimizer

from wholestep.api_types import Break
from wholestep.explaining.observing import Notes, Observer
from wholestep.ir import Node, Shape

METADATA: int
DIRECT: int
LEARN: int
ARITHMETIC: int
FOREACH: int
GET_ITEM: int
SET_ITEM: int
SEQUENCE: int
PER_VALUE: int
GENERAL: int
READ: int
EXPOSE: int
SERIALISE: int
OPAQUE: int
ALIASED: int
LITERAL: int
COLLECTIVE: int
BACKWARD: int
AUTOGRAD: int
SET_GRAD: int
HOOK: int
GRAD_FN: int
VALIDATE: int
# Names, between spaces.
KINDS: str
KNOWS_PYTHON: int
ACTIONS: str
CHECKS: str
OPTIMIZERS: list[str]
REASONS: str  # lines of name, text and advice, between tabs

class Program:
    notes: Notes | None
    runs: int

class Step:
    _observer: Observer
    _is_dry_run: bool
    _disabled: bool
    _calls_to_observe: int
    _replays_whole: bool
    _replays_regions: bool
    _replay_refusal: Break | None
    _watches: int
    _compiles_at_once: bool
    _programs: list[Program]
    _function: Callable[..., Any]
    _fullgraph: bool
    _calls: int
    _replays: int
    _compiles: int
    _graphs: int
    _breaks: list[Break] | None
    _delegated: list[Break] | None
    _interpret_only: bool
    _ran_eagerly: bool
    _prefers_eager: bool
    _is_cold: bool
    _is_nominal: bool
    _compile_seconds: float
    _call_seconds: float
    _program_seconds: float
    _eager_seconds: float
    _recorded_seconds: float
    def __new__(
        cls, function: Callable[..., Any], fullgraph: bool = ..., interpret_only: bool = ...
    ) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _list_regions(self) -> tuple[list[Break], list[Break]]:
        """Those that the latest call replayed, and why other calls are not regions."""

class Template:
    def __new__(
        cls,
        nodes: list[Node],
        sources: Sequence[tuple[Any, ...]],
        outputs: Sequence[tuple[Any, ...]],
        scalars: Sequence[tuple[float, int]],
        fallibles: tuple[object, ...],
        returns: tuple[int | None, ...] | int | None,
        container: type,
        is_view: bool,
        frees: bool,
        saved_intermediates: tuple[int, ...] | None,
        elementwise: bool,
        eager_nodes: object,
        lesson: object,
        /,
    ) -> Self: ...

class Mode: ...

class Bounds:
    step: Step
    begin_caller: CodeType
    begin_callee: object
    line: int
    backwards: int
    end_caller: CodeType
    end_callee: object
    endings: int
    ends_with_call: bool
    calls: int
    late_calls: int
    parameter: Tensor | None
    misses: int
    calls_to_time: int
    earning_seconds: float
    is_trusted: bool
    eager_seconds: float
    eager_calls: int
    compiled_seconds: float
    compiled_calls: int

def draw_mask(mask: Tensor, chance: float, generator: Generator, /) -> bool: ...
def set_finder(finder: object | None, /) -> None: ...
def end_iteration() -> None: ...
def await_beginning(bounds: Bounds, leads: list[CodeType], /) -> None: ...
def begin_survey(survey: Callable[..., bool], /) -> int:
    """Gives the number of iterations so far."""

def sense_backward(engine: Callable[..., Any], /) -> Callable[..., Any]: ...
def sense_modules(call: Callable[..., Any], is_on: bool, /) -> None: ...

class SavedGraph:
    def __new__(cls, text: bytes, /) -> Self: ...
    def tensors(self) -> list[_SavedTensor]: ...
    def nodes(self) -> list[Node]: ...
    def interface(self) -> str: ...
    def dump(self) -> str: ...
    def compile(self, threads: int, /) -> bytes | None: ...
    def run(self, tensors: tuple[Any, ...], threads: int, /) -> bool: ...
    def project(self, name: str, threads: int, /) -> tuple[bytes, bytes, bytes, bytes]: ...

_SavedTensor = tuple[str, str, str, tuple[int, ...], tuple[int, ...]]  # role, name, dtype, shape, parameters
MOST_FILE_BYTES: int

def write_graph(tensors: tuple[_SavedTensor, ...], nodes: list[Node], interface: str, /) -> bytes: ...
def exchange(first: bytes, second: bytes, /) -> None: ...  # two paths, in one step
def loop_counts(generator: object, /) -> list[int]: ...
def processors() -> int: ...
def mappings() -> list[tuple[int, int, bool, bool, str]]: ...
def supports(device: int, op: str, /) -> bool: ...
def is_recording() -> bool: ...
def may_fail() -> bool: ...
def choose_onednn(path: str, /) -> None: ...
def open_nvidia(driver: bytes, nvrtc: bytes, blas: bytes, blas_lt: bytes, /) -> None: ...
def begin_trial(program: Program, /) -> bool:
    """False if the program is busy. Otherwise `end_trial` must follow, which keeps or drops its code."""

def run_trial(
    program: Program, addresses: bytes, scalars: bytes, delegates: tuple[object, ...], /
) -> bool: ...
def end_trial(program: Program, passed: bool, /) -> None: ...
def report_on_gpu(program: Program, /) -> tuple[int, int, int, int, int, str]: ...
def open_onednn(path: str, /) -> str: ...
def unwind_iteratively(cls: type, /) -> None: ...
def placeholder_forward(*args: Any) -> Any: ...
def placeholder_backward(*args: Any) -> Any: ...
def repeat_backward(*args: Any) -> Any: ...
def walk(
    outputs: tuple[Any, ...],
    gradients: tuple[Any, ...],
    keep_graph: bool,
    create_graph: bool,
    inputs: tuple[Any, ...],
    accumulate: bool,
    /,
) -> Any: ...
def differentiate(
    nodes: list[Node], output: int, cotangent: int, inputs: tuple[int, ...], /
) -> tuple[list[Node], tuple[int, ...]]:
    """The nodes with the reverse pass appended, and each input's gradient or -1."""

def update(optimizer: Optimizer, row: int, after_closure: bool, /) -> bool: ...
def communicate(
    function: Callable[..., Any], sent: list[list[Tensor]], received: list[list[Tensor]], /
) -> None:
    """Records a collective. Each inner list reaches `function`, or comes from it, as one flat tensor.

    The caller has hidden our modes.
    """

def is_plain(tensor: Tensor, /) -> bool: ...
def match_other_ranks() -> None: ...
def reductions(make: Callable[[], object] | None, /) -> Any:
    """Those of the step being recorded, made if need be."""

def leave_backward_to_engine() -> None: ...
def forbid_replay(reason: str | None, /) -> None:
    """None is for a cause that will pass."""

def break_graph(reason: int, /) -> None: ...
def stop_recording(found: Break, /) -> None: ...
def active_step() -> Step: ...
def zero_grad(optimizer: Optimizer, /) -> bool: ...
def recycle(leaf: Tensor, old_gradient: Tensor, shape: Any, strides: Any, dtype: Any, /) -> Tensor: ...
def describe_entry(
    entry: object, /
) -> tuple[tuple[Tensor | None, ...], tuple[tuple[int, int], ...], object, int]: ...
def retape(held: tuple[Any, ...], outputs: tuple[Any, ...], entry: object, /, *inputs: Tensor) -> Any: ...
def find_entry(node: object, number: int, /) -> tuple[object, int] | None: ...
def describe_sources(entry: object, /) -> tuple[list[tuple[Any, ...]], Any]: ...
def fuse(body: Template, calls: list[Any], inputs: int, tensors: int, eager_nodes: object, /) -> Template: ...
def tape_fused(template: Template, outputs: tuple[Tensor, ...], /, *tensors: Tensor) -> None: ...
def record_view(function: Any, keywords: dict[str, Any], args: tuple[Any, ...], /) -> Any: ...
def journal_grad(tensor: Tensor, /) -> None: ...
def journal_generator(generator: object, /) -> None: ...
def is_watching() -> bool: ...
def follow_callbacks(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
def as_method(function: Callable[..., Any], /) -> object: ...
def skip_check(name: str | None, /) -> None:
    """Lets every guard of one of the CHECKS pass, to show that tests notice."""

def describe_sizes(program: Program, /) -> tuple[list[str | None], Shape, Shape] | None:
    """If they vary: the shape of each node with a number that does, and each symbol's least and greatest."""

def nodes_of(program: Program, /) -> list[Node]: ...
def describe_schedule(program: Program, threads: int, /) -> tuple[Any, ...] | None:
    """The fields of `kernels.Schedule`, or None if the program could not be built."""

def run_alone(nodes: list[Node], addresses: bytes, scalars: bytes, threads: int, /) -> None:
    """Compiles a graph that has no DELEGATE, and runs it once on arrays of pointers and doubles."""

def find_compiler() -> str: ...
def visit_cache(clears: bool, /) -> tuple[str, int, int, int]:
    """The folder, and its entries, bytes and limit before any clearing."""

def set_paused(paused: bool, /) -> bool:
    """While paused, this thread's compiled steps only call their functions. Returns the old setting."""

def call_outside_graph(
    reason: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> Any: ...
def await_graph(tensors: list[Tensor] | None, /) -> None:
    """Returns once another thread's graph does not use these tensors, or with None any."""

def exclude_recorder(function: Callable[[], Any], /) -> Any: ...
def is_another_recording() -> bool: ...
def set_thread_waits(waits: bool, /) -> None: ...
def forget_other_threads() -> None: ...
def interrupt_threads(function: Callable[[], None], /) -> None: ...
def interrupt_frame(function: Callable[[], None], frame: FrameType, /) -> None: ...
def put_off_signal(handler: Callable[[], None], /) -> bool: ...
def keep_signal_action(number: int, function: Callable[[], object], /) -> None: ...
def intercept(
    function: Any, handler: Callable[..., Any], callers: tuple[CodeType, ...] | None, /
) -> None: ...
def intercept_set_state(method: Any, handler: Callable[..., Any], /) -> None: ...
def intercept_dlpack(handler: Callable[[Tensor], object], /) -> object: ...
def address_of(function: Any, /) -> int: ...
def operators() -> list[tuple[str, str, int, list[str], bool, bool]]:
    """The rows of src/ir/ops.h: name, kind, operands, accepted dtypes, gives bool, and rounds."""

# The tables of Python objects that the core calls. Each must be whole. `torchs` are torch's own objects.
_Test = Callable[[Any], bool]
_Action = Callable[[], None]

def bind_torch(**torchs: object) -> None: ...
def bind_builtins(**builtins: object) -> None: ...
def bind_storages(
    *,
    is_private: _Test,
    is_unshared: _Test,
    may_be_frozen_leaf: _Test,
    dropped_bytes: Callable[[list[Any]], int],
    align: Callable[..., object],
    private_copy: Callable[..., object],
) -> None: ...
def bind_modes(
    *, function_mode: Mode, dispatch_mode: Mode, remove_modes: _Action, **torchs: object
) -> None: ...
def bind_learning(
    *,
    classify: Callable[[Any, bool], int],
    settings_of: Mapping[Any, Any],
    learn: Callable[..., object],
    Resizable: type,
    same_leaves: Callable[[list[object], list[object]], bool],
    record_collective: Callable[..., object],
    may_read_unseen: Callable[..., bool],
    replacement_of: Callable[..., object],
    is_followed: Callable[..., bool],
    validation_failure: Callable[[bool], object],
    true_tensor: Tensor,
    lengths_in: Callable[..., Tensor | None],
    plan_sequence: Callable[..., tuple[Any, ...] | None],
) -> None: ...
def bind_autograd(
    *,
    PlaceholderNode: type,
    apply_placeholder: Callable[..., Any],
    run_autograd: Callable[..., Any],
    plain_gradient: Callable[..., Tensor],
    twin_of: Callable[..., Any],
    is_batched: _Test,
    batched_backward: Callable[..., Any],
    wanted_inputs: Callable[[Any], list[bool]],
    **torchs: object,
) -> None: ...
def bind_reports(
    *, locate: Callable[..., Break], locate_break: Callable[..., Break], refuse: Callable[[Break], NoReturn]
) -> None: ...
def bind_running(**callbacks: Callable[..., object]) -> None: ...
def bind_gpu(**callbacks: Callable[..., object]) -> None: ...
def bind_step(
    *,
    obstacle: Callable[[Any], Break | None],
    must_be_reproducible: Callable[[], bool],
    announce_build: Callable[[Any], object],
    report_build: Callable[[Any, bool, bytes], None],
    orphans: Step,  # runs what is recorded outside any call, such as a late backward
    interrupt_threads: Callable[..., None],
    start_waiting: _Action,
    stop_waiting: _Action,
    wrap_signal_handlers: Callable[[], bool],
    unwrap_signal_handlers: _Action,
) -> None: ...
def bind_replay(
    *,
    Recording: type,
    kind_of: Callable[..., object],
    rule_of: Callable[..., object],
    decode: Callable[[CodeType], object],
    locate_refusal: Callable[[Any, str, tuple[CodeType, int] | None], Break],
    locate_region: Callable[[Any, object], Break],
    watch_errors: tuple[type[Exception], ...],
    **tables: object,
) -> None: ...
def start() -> None: ...
