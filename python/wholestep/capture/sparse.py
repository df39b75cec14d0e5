"""Tensors without memory of their own: sparse ones, whose parts are dense tensors, and meta or zero tensors.

The graph holds only the parts. So an operator on a sparse tensor is either made for real, if it merely wraps
or unwraps them, or is replaced here by dense operators on them, which are recorded. Any other is a break.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture.calls import classify, name_of
from wholestep.capture.learn.arguments import is_representable, tensors_in

Replacement = Callable[..., Any]

_PARTS = {
    torch.sparse_coo: (internals.sparse_indices, internals.sparse_values),
    torch.sparse_csr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_csc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
}
_WRAPPING = frozenset(
    """_sparse_coo_tensor_with_dims_and_tensors _indices _values indices values crow_indices col_indices
    ccol_indices row_indices detach _nnz sparse_dim dense_dim is_coalesced _coalesced_""".split()
)
# These functions reach a sparse tensor's parts only through operators.
_FOLLOWED = _WRAPPING | frozenset(
    """mm matmul __matmul__ addmm _sparse_mm _sparse_addmm spmm dsmm add add_ sub sub_ __add__ __iadd__
    __sub__ __isub__ mul __mul__ __rmul__ div __truediv__ neg __neg__ clone t to_dense""".split()
)


def parts_of(tensor: Tensor) -> tuple[Callable[[Tensor], Tensor], ...] | None:
    """The functions that give its dense parts, or None if it is of another kind."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return None
    if tensor.is_meta or internals.is_zero_tensor(tensor):
        return ()
    return _PARTS.get(tensor.layout)


def form_of(tensor: Tensor) -> str:
    """All that is known of such a tensor, apart from its parts."""
    is_coalesced = tensor.is_sparse and tensor.is_coalesced()
    return (
        f"{tensor.layout} {tensor.device} {tensor.dtype} {tensor.shape} {tensor.requires_grad} {is_coalesced}"
    )


def joined(indices: Tensor, values: Tensor, shape: tuple[int, ...], is_coalesced: bool = False) -> Tensor:
    """A sparse tensor on these very parts, which it does not read."""
    return internals.wrap_sparse(indices, values, shape, is_coalesced)


def _parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, as of a coordinate list."""
    if tensor.is_sparse:
        return internals.sparse_indices(tensor), internals.sparse_values(tensor)
    starts, places, values = (part(tensor) for part in _PARTS[tensor.layout])
    indices = [_runs(starts[:-1], len(places)), places.long()]
    return torch.stack(indices if tensor.layout == torch.sparse_csr else indices[::-1]), values


def _runs(starts: Tensor, count: int) -> Tensor:
    """For each of `count` places, the number of the run that it lies in."""
    starts = starts.long()
    return starts.new_zeros(count + 1).index_add_(0, starts, torch.ones_like(starts))[:-1].cumsum(0) - 1


def _is_dense(argument: object) -> bool:
    return isinstance(argument, Tensor) and is_representable(argument.detach())


def _is_list(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument.is_sparse and argument.sparse_dim() > 0


def _is_matrix(argument: Any) -> bool:
    return bool(parts_of(argument)) and argument.dim() == 2 and not argument.dense_dim()


def _add_to_dense(dense: Tensor, sparse: Tensor, alpha: Any = 1) -> Tensor:
    indices, values = _parts(sparse)
    values = values.to(dense.dtype)
    if len(indices) == 1:
        return dense.index_add_(0, indices[0], values * alpha)
    return dense.index_put_(tuple(indices), values * alpha, accumulate=True)


def _add(x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    if not x.is_sparse:
        return _add_to_dense(x.clone(), y, alpha)
    (indices, values), (more_indices, more_values) = _parts(x), _parts(y)
    return joined(torch.cat([indices, more_indices], 1), torch.cat([values, more_values * alpha]), x.shape)


def _on_values(operator: Replacement) -> Replacement:
    def replacement(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        indices, values = _parts(x)
        return joined(indices.clone(), operator(values, *args, **kwargs), x.shape, x.is_coalesced())

    return replacement


def _transposed(x: Tensor) -> Tensor:
    indices, values = _parts(x)
    return joined(indices.flip(0), values.clone(), x.shape[::-1])


def _times_dense(matrix: Tensor, dense: Tensor) -> Tensor:
    (rows, columns), values = _parts(matrix)
    terms = dense.index_select(0, columns) * values.unsqueeze(1)
    return dense.new_zeros(len(matrix), dense.shape[1]).index_add_(0, rows, terms)


def _added_product(x: Tensor, matrix: Tensor, dense: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = _times_dense(matrix, dense) * alpha
    return product + x * beta if beta != 0 else product


def _bag_gradient(
    grad: Tensor, indices: Tensor, offsets: Tensor, count: int, is_mean: bool, weights: Tensor | None
) -> Tensor:
    bags = _runs(offsets[: len(grad)], len(indices))
    if is_mean:
        grad = grad / grad.new_zeros(len(grad)).index_add_(0, bags, grad.new_ones(len(bags))).unsqueeze(1)
    rows = grad.index_select(0, bags)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    return joined(indices.long().unsqueeze(0), rows, (count, grad.shape[1]))


def _for_bags(args: Any) -> Replacement | None:
    grad, indices, offsets, _, _, _, count, by_frequency, mode, is_sparse, weights, *padding = args
    if not is_sparse or by_frequency or mode == 2 or any(x >= 0 for x in padding) or not len(indices):
        return None
    return lambda *_: _bag_gradient(grad, indices, offsets, count, mode == 1, weights)


def _for_sums(name: str, x: Any, y: Any) -> Replacement | None:
    """Eager merges two coalesced lists, into a number of entries that depends on their values."""
    if not (_is_list(y) and isinstance(x, Tensor) and (x.shape, x.dtype) == (y.shape, y.dtype)):
        return None
    adding: Replacement | None
    if name.endswith("_"):
        adding = _add_to_dense if _is_dense(x) else None
    else:
        are_lists = (
            _is_list(x) and x.sparse_dim() == y.sparse_dim() and not (x.is_coalesced() and y.is_coalesced())
        )
        adding = _add if _is_dense(x) or are_lists else None
    if adding and name.startswith("sub"):
        return lambda x, y, alpha=1: adding(x, y, -alpha)
    return adding


def replacement_of(operator: internals.Operator, args: Any, kwargs: Any) -> Replacement | bool:
    """A function of the operator's arguments; or True if the call touches no element, and else False."""
    name, tensors = name_of(operator), tensors_in((args, kwargs))
    first = args[0] if args else None
    if _stays_on_meta(operator, tensors, kwargs):
        return True
    handling = classify(operator, True)
    if handling == _core.OPAQUE or name in _WRAPPING:
        return bool(handling != _core.OPAQUE)
    if not any(map(parts_of, tensors)):
        return (name == "_embedding_bag_backward" and _for_bags(args)) or bool(handling == _core.DIRECT)
    if "out" in kwargs or not all(
        x.dtype.is_floating_point and (parts_of(x) or _is_dense(x)) for x in tensors
    ):
        return False
    if name in ("add", "add_", "sub", "sub_"):
        return _for_sums(name, *args[:2]) or False
    if name in ("mm", "addmm", "_sparse_addmm"):
        matrix, dense = args[-2:]
        suits = (
            _is_matrix(matrix) and dense.dim() == 2 and len(tensors_in(args)) == 1 + sum(map(_is_dense, args))
        )
        if (
            suits
            and matrix.shape[1] == len(dense)
            and len({x.dtype for x in tensors}) == 1
            and _is_dense(dense)
        ):
            return _times_dense if name == "mm" else _added_product
    if len(tensors) > 1 or not _is_list(first):
        return name in ("t", "transpose") and not tensors[0].is_sparse  # a compressed matrix has a true view
    if name in ("clone", "neg", "mul") and all(x is None for x in kwargs.values()):
        return _on_values(operator)
    if name == "_to_dense" and len(args) == 1 and not kwargs.get("dtype"):
        return lambda x, **_: _add_to_dense(torch.zeros(x.shape, dtype=x.dtype, device=x.device), x)
    return _transposed if name == "t" and _is_matrix(first) else False


def _stays_on_meta(operator: internals.Operator, tensors: list[Tensor], kwargs: Any) -> bool:
    """Forward-mode differentiation works out the shapes of its zeros there."""
    namespace, name = internals.operator_name(operator)
    if kwargs.get("device") is not None:
        return name in ("to", "_to_copy") and kwargs["device"].type == "meta"
    return namespace in ("aten", "prims") and bool(tensors) and all(tensor.is_meta for tensor in tensors)


def is_followed(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether a function that was given such a tensor can be left to reach its operators."""
    if name_of(function) not in _FOLLOWED or classify(function, False) == _core.OPAQUE:
        return False
    tensors = tensors_in((args, kwargs))
    return any(map(parts_of, tensors)) and all(parts_of(x) or _is_dense(x) for x in tensors)
