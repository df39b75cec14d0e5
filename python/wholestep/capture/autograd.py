"""The placeholder node, and the backward calls that take options. The core's backward.h has the rest."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.distributed import wrappers
from wholestep.torch_internals import (
    AccumulateGrad,
    body_of,
    has_plain_bytes,
    hidden_from_function_modes,
    run_engine,
)


class Wholestep(torch.autograd.Function):
    """Stands in PyTorch's graph for one recorded call. Its name is what a tensor's `grad_fn` shows."""

    forward = staticmethod(_core.placeholder_forward)
    backward: Any = staticmethod(_core.placeholder_backward)


def plain_gradient(gradient: Tensor) -> Tensor:
    """For what the engine may hand a placeholder: a subclass, a sparse gradient or an unstored zero."""
    gradient = gradient.to_dense() if gradient.layout != torch.strided else gradient
    return gradient.as_subclass(Tensor) if has_plain_bytes(gradient) else gradient.clone()


def batched_backward(node: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """A placeholder cannot read vmap's tensors, so it goes through their rows."""
    with hidden_from_function_modes(), internals.outside_vmap(gradients) as (size, unbatch, batch):
        stacks = [x if x is None else unbatch(x) for x in gradients]
        rows = [
            _core.repeat_backward(node, *(x if x is None else x[row] for x in stacks)) for row in range(size)
        ]
        results = [None if parts[0] is None else torch.stack(parts) for parts in zip(*rows, strict=True)]
    return tuple(x if x is None else batch(x) for x in results)


def wanted_inputs(node: Any) -> list[bool]:
    """During a backward: whether the engine will use the gradient for each of the node's edges."""
    return [
        following is not None and internals.engine_will_run(following) for following, _ in node.next_functions
    ]


def nodes_behind(nodes: Iterable[Any], boundary: Iterable[Any] = ()) -> set[Any]:
    """These autograd nodes and all that they lead to, as far as the boundary and including it."""
    found, ends = set(nodes) - {None}, set(boundary)
    waiting = list(found)
    while waiting:
        if (node := waiting.pop()) not in ends:
            following = {next_node for next_node, _ in node.next_functions} - found - {None}
            waiting += following
            found |= following
    return found


def _journal_grads(outputs: tuple[Any, ...]) -> None:
    """The engine sets `.grad` where no mode sees it. An assignment here puts the old one in the journal."""
    with hidden_from_function_modes():
        roots = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    leaves = [node.variable for node in nodes_behind(roots) if isinstance(node, AccumulateGrad)]
    for leaf in leaves + [output for output, root in zip(outputs, roots, strict=True) if root is None]:
        leaf.grad = leaf.grad


_run_watched_engine = functools.partial(_core.follow_callbacks, internals.run_bare_engine)


def _run_backward(
    outputs: tuple[Any, ...],
    gradients: tuple[Any, ...],
    keep_graph: bool,
    create_graph: bool,
    inputs: tuple[Any, ...],
    allow_unreachable: bool,
    accumulate_grad: bool,
    **options: Any,
) -> Any:
    """Newer versions of torch have `options`, which are the engine's to honour if any is on."""
    call = tuple(outputs), tuple(gradients), keep_graph, create_graph, tuple(inputs)
    with torch.enable_grad() if create_graph and not torch.is_grad_enabled() else contextlib.nullcontext():
        results = NotImplemented if any(options.values()) else _core.walk(*call, accumulate_grad)
    if results is NotImplemented:
        if accumulate_grad and _core.may_fail():
            _journal_grads(outputs)
        reduces = accumulate_grad and wrappers.prepare_for_engine()
        with torch.autograd.set_multithreading_enabled(False):  # a GPU's own thread would not be recorded
            run = _run_watched_engine if _core.is_watching() else run_engine
            results = run(
                *call, allow_unreachable=allow_unreachable, accumulate_grad=accumulate_grad, **options
            )
        if reduces and _core.is_recording():
            _core.match_other_ranks()
        return results
    if not allow_unreachable and any(result is None for result in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. "
            "Set allow_unused=True if this is the desired behavior."
        )
    return results


_BODIES = {
    function: body_of(function, _run_backward)
    for function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}


def run_autograd(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """Runs torch's own checks and defaults, with our modes still on."""
    if kwargs and kwargs.get("is_grads_batched"):
        return _grad_for_each(_BODIES[function], args, kwargs)
    return _BODIES[function](*args, **(kwargs or {}))


def _grad_for_each(grad: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor | None, ...]:
    """Eager runs the engine under vmap, whose tensors a placeholder cannot read."""
    batches = kwargs["grad_outputs"]
    rows = list(zip(*([batches] if isinstance(batches, Tensor) else batches), strict=True))
    results = []
    for number, row in enumerate(rows, 1):
        keep = kwargs["retain_graph"] if number == len(rows) else True
        results.append(
            grad(*args, **kwargs | {"grad_outputs": row, "retain_graph": keep, "is_grads_batched": False})
        )
    return tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*results, strict=True))
