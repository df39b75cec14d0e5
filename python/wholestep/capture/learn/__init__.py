"""Learns what a call does, by making it once on scratch tensors that are laid out like its arguments.

That gives eager's own operators, result layouts, aliasing and saved tensors, so a composite function needs no
code here. A call that raises on scratch data is not learned: the real call then raises, or works, by itself.
"""

import contextlib
import functools
import logging
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholestep import _core, ir
from wholestep.backends import cuda
from wholestep.capture.calls import name_of
from wholestep.capture.learn import padding, recurrent, template
from wholestep.capture.learn.arguments import Scratch, map_leaves, tensors_in
from wholestep.capture.learn.eager_nodes import noting_saved
from wholestep.capture.learn.effects import Layout
from wholestep.capture.learn.resizing import Resizable
from wholestep.capture.learn.trace import NeedsValues, Resizes, Trace, Untraceable
from wholestep.torch_internals import schema, without_autocast

_log = logging.getLogger("wholestep")

# A handling that was found by trying the call comes with its lesson, since it may hold at other sizes.
Recipe = _core.Template | int | tuple[int, Callable[[], object]] | Callable[..., bool]

# These read an integer tensor's elements without an operator, where no mode can see it.
_READ_INTEGERS = frozenset(
    "tensor_split lstm gru rnn_tanh rnn_relu ctc_loss _pack_padded_sequence _pad_packed_sequence".split()
)


failures: dict[str, str] = {}  # by a function's name, why it was last found to break the graph


def _opaque(function: Any, cause: object) -> int:
    failures[name_of(function)] = str(cause).partition("\n")[0]
    return _core.OPAQUE


def learn(
    function: Any, args: Any, kwargs: Any, data_leaves: tuple[int, ...], is_operator: bool, tracks_grad: bool
) -> Recipe:
    kwargs = kwargs or {}
    if not is_operator and _reads_integers_unseen(function, args, kwargs):
        return _opaque(function, "it reads the elements of its integer argument to find its shapes")
    failure: Exception | None = None
    lesson = None
    with torch.inference_mode(False), torch.set_grad_enabled(bool(tracks_grad)), without_autocast():
        for fill in (0, 1):  # an index must be in range, and a divisor must not be zero
            try:
                scratch = Scratch(args, kwargs, data_leaves, tracks_grad, fill)
                lesson = Lesson(function, scratch, data_leaves, is_operator)
                return _recipe(function, scratch, lesson)
            except (Untraceable, ir.Unsupported, ir.NeedsValue) as error:
                failure = error.with_traceback(None)
                break
            except Exception as error:
                failure, lesson = error.with_traceback(None), None
                if isinstance(error, torch.OutOfMemoryError):
                    cuda.release_workspaces()
    _log.debug("%s has no template: %r", name_of(function), failure)
    if data_leaves:
        return _with(lesson, _core.PER_VALUE)
    if not is_operator:
        return _with(lesson, _core.GENERAL)
    if isinstance(failure, Resizes):
        _opaque(function, "its argument out must grow into new memory")
        return functools.partial(_resize, failure.argument, failure.layout)
    if isinstance(failure, NeedsValues) and not schema(function).is_mutable:
        return _with(lesson, _core.READ)
    return _opaque(
        function, "what it writes depends on values" if isinstance(failure, NeedsValues) else failure
    )


class _StandIn(Resizable):
    """For the tensor with this number, or else for a generator on this device."""

    def __init__(self, place: int | torch.device) -> None:
        self.place = place


class Lesson(Resizable):
    """Learns a call again, with none of its tensors. A resized copy learns it at other sizes."""

    def __init__(
        self, function: Any, scratch: Scratch, data_leaves: tuple[int, ...], is_operator: bool
    ) -> None:
        tensors = {id(tensor): tensor for tensor in scratch.tensors}
        numbers = {key: number for number, key in enumerate(tensors)}

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                return _StandIn(leaf.device)
            return _StandIn(numbers[id(leaf)]) if isinstance(leaf, Tensor) else leaf

        self.function, self.data_leaves = function, data_leaves
        self.is_operator, self.tracks_grad = is_operator, torch.is_grad_enabled()
        self.tensors = [
            (Layout.of(tensor), tensor.requires_grad, tensor.is_conj()) for tensor in tensors.values()
        ]
        self.tree = map_leaves(stand_in, (scratch.args, scratch.kwargs))

    def __call__(self) -> Recipe:
        def real(leaf: Any) -> Any:
            if not isinstance(leaf, _StandIn):
                return leaf
            return tensors[leaf.place] if isinstance(leaf.place, int) else torch.Generator(leaf.place)

        with torch.inference_mode(False):
            try:
                tensors = [
                    (layout.empty().conj().detach() if is_conjugate else layout.empty()).requires_grad_(
                        is_tracked
                    )
                    for layout, is_tracked, is_conjugate in self.tensors
                ]
            except RuntimeError:  # no tensor has these sizes, or there is no memory for one
                return _core.GENERAL
            args, kwargs = map_leaves(real, self.tree)
            return learn(self.function, args, kwargs, self.data_leaves, self.is_operator, self.tracks_grad)


def _with(lesson: Lesson | None, handling: int) -> Recipe:
    return (handling, lesson) if lesson else handling


def _reads_integers_unseen(function: Any, args: Any, kwargs: Any) -> bool:
    if name_of(function) == "ctc_loss" and padding.has_padded_form(*args[:4]):
        return False  # beneath a dispatch mode, it leaves them to its operator
    lists = isinstance(function, types.FunctionType) and "tolist" in function.__code__.co_names
    reads = lists or name_of(function) in _READ_INTEGERS
    reads = reads and not recurrent.layers_of(function, args, kwargs)  # capture/packing.py has checked those
    return reads and any(not tensor.is_floating_point() for tensor in tensors_in((args, kwargs)))


def may_read_unseen(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether a call that is not learned could read a tensor's elements where no mode sees it."""
    indexes = name_of(function) in ("__getitem__", "__setitem__")
    return (indexes and _lists_a_tensor(args)) or _reads_integers_unseen(function, args, kwargs)


def _resize(argument: int, layout: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Declines to move memory that other tensors, and so the graph, may be using."""
    out = tensors_in((args, kwargs))[argument]
    needed = (int(out.storage_offset()) + math.prod(layout.shape)) * out.element_size()
    if 0 < out.untyped_storage().nbytes() < needed:
        return False
    out.resize_(layout.shape).as_strided_(layout.shape, layout.strides)
    return True


def _recipe(function: Any, scratch: Scratch, lesson: Lesson) -> Recipe:
    is_operator = lesson.is_operator
    trace = Trace(scratch, delegates=is_operator)
    if function is torch.nn.functional.one_hot:
        function = functools.partial(_one_hot, trace)
    # An operator saves nothing, and torch.func would refuse the hooks.
    with contextlib.ExitStack() as stack:
        saved = [] if is_operator else stack.enter_context(noting_saved())
        if is_operator:
            result = trace.run(function, scratch.args, scratch.kwargs)
        elif tracer := recurrent.tracer_of(function, scratch.args, scratch.kwargs):
            result = tracer(trace)
        else:
            with trace:
                result = function(*scratch.args, **scratch.kwargs)
    if trace.has_constants and _lists_a_tensor(scratch.args):
        return _opaque(function, "it may read the tensors in its list argument as numbers")
    if not trace.operators and not scratch.numbers and not _has_new_history(result, scratch):
        gives_value = not tensors_in(result) and not isinstance(result, tuple | list | str)
        return _core.SERIALISE if gives_value and scratch.tensors else _with(lesson, _core.DIRECT)
    if trace.failure:
        raise trace.failure
    if len(trace.found_numbers) != len(scratch.numbers):
        raise Untraceable("a number did not reach an operator unchanged")
    try:
        return template.build(trace, scratch, result, saved, lesson, is_operator=is_operator)
    except NotImplementedError as error:
        raise Untraceable(str(error)) from None
    except ValueError as error:
        _log.warning(
            "the native form of %s is malformed, so PyTorch will run it: %s", name_of(function), error
        )
        raise Untraceable(str(error)) from None


def _lists_a_tensor(tree: Any) -> bool:
    return any(
        bool(tensors_in(item))
        if isinstance(item, list)
        else isinstance(item, tuple) and _lists_a_tensor(item)
        for item in tree
    )


def _has_new_history(result: Any, scratch: Scratch) -> bool:
    arguments = set(map(id, scratch.tensors))
    return any(tensor.grad_fn is not None and id(tensor) not in arguments for tensor in tensors_in(result))


def _one_hot(trace: Trace, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Eager's reads its input only to check the range, which the graph can do."""
    if tensor.dtype != torch.int64 or type(num_classes) is not int or num_classes < 1:
        raise NeedsValues("one_hot")
    failure = ir.Failure(RuntimeError, "Class values must be non-negative and smaller than num_classes.")
    trace.graph.check(trace.read(tensor), 0, num_classes, failure)
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long().contiguous()
