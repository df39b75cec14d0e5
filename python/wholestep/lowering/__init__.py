"""The table from ATen operators to the IR. Each family's module enters its rules when it is imported."""

from wholestep.lowering import (  # noqa: F401
    activations,
    arithmetic,
    backward,
    convolution,
    creation,
    functions,
    gamma,
    indexing,
    joins,
    loss_scaling,
    losses,
    masks,
    normalization,
    ordering,
    products,
    recurrent,
    reductions,
    resampling,
    softmax,
    volumes,
)
from wholestep.lowering.forms import Lowered, is_native, lower, operand, stored
from wholestep.lowering.table import Result

__all__ = ["Lowered", "Result", "is_native", "lower", "operand", "stored"]
