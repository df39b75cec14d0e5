"""Nests of containers, and their form in JSON. Decoding never imports or calls what the JSON names."""

import collections
import copy
import dataclasses
import enum
import numbers
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import nn

_VALUES = enum.Enum, torch.dtype, torch.device, bytes, complex, range, slice
_Leaf = TypeVar("_Leaf")


@dataclasses.dataclass(frozen=True)
class TensorRef:
    """Stands for one of the graph's tensors."""

    name: str
    is_number: bool = False  # for its `item()`
    window: tuple[Any, Any, int] | None = None  # for this `as_strided` of it


@dataclasses.dataclass(frozen=True)
class Held:
    """Stands for an object that was built into the step."""

    description: str
    original: object = dataclasses.field(default=None, compare=False)  # None once it has been saved


def is_value(leaf: object) -> bool:
    """Whether `describe` says all there is to it."""
    return leaf is None or isinstance(leaf, (str, numbers.Real, *_VALUES))


def describe(leaf: object) -> str:
    return repr(plain(leaf)) if is_value(leaf) else f"the {type(leaf).__name__}"


def plain(leaf: object) -> Any:
    """Python's own number for one of NumPy's."""
    if isinstance(leaf, bool | enum.Enum) or not isinstance(leaf, numbers.Real):
        return leaf
    return int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf)


def is_json(leaf: object) -> bool:
    return leaf is None or type(leaf) in (bool, int, float, str)


def is_record(node: object) -> bool:
    if isinstance(node, TensorRef | Held | nn.Module | type | MutableMapping):
        return False
    return isinstance(node, SimpleNamespace) or dataclasses.is_dataclass(node)


def children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, MutableMapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if not is_record(node):
        return None
    names = vars(node) if isinstance(node, SimpleNamespace) else [x.name for x in dataclasses.fields(node)]
    return {name: getattr(node, name) for name in names if hasattr(node, name)}


def path_to(path: str, node: Any, key: Any) -> str:
    if isinstance(node, tuple) and key < len(getattr(node, "__match_args__", ())):
        return f"{path}.{node.__match_args__[key]}"  # type: ignore[attr-defined]
    return f"{path}.{key}" if is_record(node) else f"{path}[{key!r}]"


def map_tree(change: Callable[[str, Any], Any], path: str, node: Any) -> Any:
    """A copy in the same types of container, with `change(path, leaf)` for each leaf."""
    if (items := children(node)) is None:
        return change(path, node)
    items = {key: map_tree(change, path_to(path, node, key), item) for key, item in items.items()}
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(list(items.values()))
    result = copy.copy(node)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # it may be frozen
    return result


def leaves(path: str, node: Any) -> dict[str, Any]:
    if (items := children(node)) is None:
        return {path: node}
    nested = (leaves(path_to(path, node, key), item) for key, item in items.items())
    return {name: leaf for part in nested for name, leaf in part.items()}


def leaves_of(kind: type[_Leaf], node: Any) -> list[_Leaf]:
    return [leaf for leaf in leaves("", node).values() if isinstance(leaf, kind)]


def encode(node: Any) -> Any:
    if is_json(node):
        return node
    if isinstance(node, TensorRef):
        return {"number" if node.is_number else "tensor": [node.name, *(node.window or ())]}
    if isinstance(node, Held):
        return {"held": node.description}
    if (items := children(node)) is None:
        raise TypeError(f"an exported step cannot have a {type(node).__name__} as a key")
    values = [encode(item) for item in items.values()]
    if isinstance(node, list):
        return values
    if isinstance(node, tuple) and len(names := getattr(node, "__match_args__", ())) == len(node) > 0:
        return {"namedtuple": list(zip(names, values, strict=True))}
    if isinstance(node, tuple):
        return {"tuple": values}
    return {"record" if is_record(node) else "dict": list(zip(map(encode, items), values, strict=True))}


def decode(form: Any) -> Any:
    match form:
        case list():
            return [decode(item) for item in form]
        case {"tensor": [str(name)]}:
            return TensorRef(name)
        case {"tensor": [str(name), list(shape), list(strides), int(offset)]}:
            return TensorRef(name, window=(tuple(shape), tuple(strides), offset))
        case {"number": [str(name)]}:
            return TensorRef(name, is_number=True)
        case {"held": str(description)}:
            return Held(description)
        case {"tuple": list(items)}:
            return tuple(decode(items))
        case {"dict": list(pairs)}:
            return dict(decode(pairs))
        case {"record": list(pairs)} if not any(key.startswith("__") for key, _ in pairs):
            return SimpleNamespace(**dict(decode(pairs)))
        case {"namedtuple": list(pairs)}:
            fields = dict(decode(pairs))
            return collections.namedtuple("Result", fields, rename=True)(*fields.values())
        case dict():
            raise ValueError("it has an unknown kind of container")
    return form
