"""The `case` decorator, and the comparison of a compiled run with an eager one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

# Each level includes the ones before it. It is judged on the last call of every step function.
LEVELS = (
    "correct",  # same results as eager, however it is run
    "graph",  # at least one captured graph ran; breaks are allowed
    "whole",  # exactly one graph and no break, and the step has been compiled
    "native",  # and no operator was delegated to PyTorch
)
TOLERANCE = {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 4e-2}
DEFAULT_TOLERANCE = 2e-4


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    body: Callable[[Callable[..., Any]], Any]
    expect: str
    replay: bool
    max_compiles: int | None
    tolerance: float | None
    needs: tuple[str, ...]


CASES: list[Case] = []


def case(
    expect: str = "whole",
    *,
    replay: bool = False,
    max_compiles: int | None = None,
    tolerance: float | None = None,
    needs: tuple[str, ...] = (),
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `body(jit)`, which wraps its step in `jit`, runs it and returns what it observed.

    replay: some call must have skipped the step's Python.
    max_compiles: the most graphs that one step function may compile during the case.
    needs: modules without which the case is skipped.
    """
    assert expect in LEVELS

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        name = f"{body.__module__}.{body.__name__}"
        CASES.append(Case(name, body, expect, replay, max_compiles, tolerance, needs))
        return body

    return register


def raised(function: Callable[..., Any], *args: Any, **kwargs: Any) -> str | None:
    """The name of the exception that the call raises, or None."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
    return None


def state(*things: Any) -> list[Any]:
    """A copy of all that a user can see of these modules, optimizers and tensors."""

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        if isinstance(value, Mapping):
            return {key: copy(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [copy(item) for item in value]
        return value

    def view(thing: Any) -> Any:
        if isinstance(thing, torch.nn.Module):
            grads = {name: p.grad for name, p in thing.named_parameters()}
            return {"state": thing.state_dict(), "grads": grads}
        if isinstance(thing, torch.Tensor):
            return {"value": thing, "grad": thing.grad if thing.is_leaf else None}
        return thing.state_dict()

    return [copy(view(thing)) for thing in things]


def difference(want: Any, got: Any, tolerance: float | None = None, at: str = "result") -> str | None:
    """The first place where `got` differs from `want`, or None."""
    if isinstance(want, (np.ndarray, np.number)) and type(got) is type(want):
        want, got = torch.from_numpy(np.array(want)), torch.from_numpy(np.array(got))
    if isinstance(want, torch.Tensor):
        return _tensor_difference(want, got, tolerance, at)
    if type(want) is not type(got):
        return f"{at}: a {type(got).__name__}, eager has a {type(want).__name__}"
    if isinstance(want, float):
        want, got = torch.tensor([want, got], dtype=torch.float64)
        return _tensor_difference(want, got, tolerance or DEFAULT_TOLERANCE, at)
    if isinstance(want, Mapping):
        if list(want) != list(got):
            return f"{at}: keys {list(got)}, eager has {list(want)}"
        pairs = [(want[key], got[key], f"{at}[{key!r}]") for key in want]
    elif isinstance(want, Sequence) and not isinstance(want, (str, bytes)):
        if len(want) != len(got):
            return f"{at}: {len(got)} items, eager has {len(want)}"
        pairs = [(a, b, f"{at}[{i}]") for i, (a, b) in enumerate(zip(want, got, strict=True))]
    else:
        return None if want == got else f"{at}: {got!r}, eager has {want!r}"
    return next(filter(None, (difference(a, b, tolerance, where) for a, b, where in pairs)), None)


def _tensor_difference(want: torch.Tensor, got: Any, tolerance: float | None, at: str) -> str | None:
    if type(got) is not type(want):
        return f"{at}: a {type(got).__name__}, eager has a {type(want).__name__}"
    for field in ("dtype", "shape", "layout", "requires_grad"):
        if getattr(want, field) != getattr(got, field):
            return f"{at}: {field} {getattr(got, field)}, eager has {getattr(want, field)}"
    tolerance = tolerance or TOLERANCE.get(want.dtype, DEFAULT_TOLERANCE)
    want, got = want.detach().to_dense(), got.detach().to_dense()
    if want.is_complex():
        want, got = (torch.view_as_real(t.resolve_conj()) for t in (want, got))
    if not want.is_floating_point():
        return None if torch.equal(want, got) else f"{at}: values differ"
    want, got = want.double(), got.double()
    finite = want.isfinite()
    if not torch.allclose(want[~finite], got[~finite], equal_nan=True):
        return f"{at}: infinities or NaNs differ"
    # Errors count against the tensor's own scale, so that small tensors such as Adam's second moment
    # are checked too. Huge entries, such as a mask's -1e9, get a scale apart so they hide nothing.
    huge = want.abs() >= 1e4
    for part in (finite & huge, finite & ~huge):
        if part.any():
            error = (want[part] - got[part]).abs().max().item()
            allowed = tolerance * max(want[part].abs().max().item(), 1e-6)
            if not error <= allowed:
                return f"{at}: off by {error:.3g}, allowed {allowed:.3g}"
    return None
