"""Random draws, as a distribution and two parameters. src/export/project/draws.in makes them in C."""

import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep import ir
from wholestep.capture.learn.effects import Draw
from wholestep.torch_internals import operator_name, schema

# Each real distribution, with the names and defaults of its operator's parameters.
_REALS: dict[str, dict[str, float]] = {
    "bernoulli": {"p": 0.5},
    "cauchy": {"median": 0, "sigma": 1},
    "exponential": {"lambd": 1},
    "geometric": {"p": 0.5},
    "log_normal": {"mean": 1, "std": 2},
    "normal": {"mean": 0, "std": 1},
    "uniform": {"from": 0, "to": 1},
}
_RENAMED = {"rand": "uniform", "randn": "normal", "randint": "integers", "random": "integers"}
_STORED_DTYPES = {torch.float32, torch.float64, torch.int64}


class Distribution(NamedTuple):
    name: str
    parameters: tuple[int, ...]  # as the graph's file has them
    dtype: torch.dtype
    count: int  # type: ignore[assignment]


def distribution_of(draw: Draw, drawn: Tensor) -> Distribution | None:
    """That of the drawn elements, in memory order. None if the format has no such distribution."""
    name = operator_name(draw.operator)[1].removesuffix("_like").removesuffix("_")
    name = _RENAMED.get(name, name)
    names = [argument.name for argument in schema(draw.operator).arguments if argument.name != "self"]
    given: dict[str, Any] = dict(zip(names, draw.args, strict=False)) | draw.kwargs
    dtype = drawn.dtype if drawn.dtype in _STORED_DTYPES else torch.float32
    if name in ("integers", "randperm"):
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
        if name == "randperm":
            return Distribution("permutation", (0, 0), torch.int64, drawn.numel())
        return None if high is None else Distribution(name, (low, high), torch.int64, drawn.numel())
    if name not in _REALS or (name == "uniform" and drawn.dtype in ir.HALVES):  # it could round up to its end
        return None
    first, second, *_ = *(given.get(key, default) for key, default in _REALS[name].items()), 0
    return Distribution(name, struct.unpack("2q", struct.pack("2d", first, second)), dtype, drawn.numel())


def fill(tensor: Tensor, name: str, parameters: tuple[int, ...]) -> Tensor:
    """Draws from torch's default generator, as eager does."""
    if name == "permutation":
        return tensor.copy_(torch.randperm(len(tensor), device="cpu"))
    if name == "integers":
        return tensor.random_(*parameters)
    getattr(tensor, f"{name}_")(*struct.unpack("2d", struct.pack("2q", *parameters))[: len(_REALS[name])])
    return tensor
