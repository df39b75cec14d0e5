"""How Python calls an exported step. It is the last line of the saved graph."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from wholestep.exporting import trees
from wholestep.exporting.trees import Held, TensorRef

FIRST_CALL = "<first call>"  # a stored bool, where the first call differs from the rest

_OMITTED = object()
_KINDS: Any = type(inspect.Parameter.KEYWORD_ONLY)


def default_for(argument: str) -> str:
    """The stored tensor that stands in for an omitted argument."""
    return f"<default {argument}>"


@dataclasses.dataclass
class Interface:
    name: str
    parameters: dict[str, str]  # each one's kind
    optional: list[str]  # those whose default is what the step was exported with
    arguments: dict[str, Any]  # a tree for each parameter
    result: Any
    state: dict[str, Any]  # a tree, for `state_dict`
    late: list[str]  # stored tensors that eager makes in its first call
    hyperparameters: dict[str, Any]  # a TensorRef, or a number that is built in
    failures: list[tuple[str, str]]  # the exception and message of each check

    def __post_init__(self) -> None:
        self._signature = inspect.Signature(
            [
                inspect.Parameter(
                    name, _KINDS[kind], default=inspect.Parameter.empty if "VAR" in kind else _OMITTED
                )
                for name, kind in self.parameters.items()
            ]
        )

    def to_json(self) -> str:
        return json.dumps(trees.encode(self), separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> Interface:
        return Interface(**vars(trees.decode(json.loads(text))))

    def bind(self, args: Any, kwargs: Any, stored: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the caller gave for each of the graph's arguments."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        found: dict[str, Any] = {}
        for name, given in bound.arguments.items():
            if given is not _OMITTED:
                _match(name, self.arguments[name], given, found)
            elif name in self.optional:
                refs = trees.leaves_of(TensorRef, self.arguments[name])
                found |= {ref.name: stored[default_for(ref.name)] for ref in refs}
            else:
                raise TypeError(f"missing the argument {name!r}, which the step was exported with")
        return found


def _kind_of(node: object) -> str:
    return "record" if trees.is_record(node) else "sequence" if isinstance(node, list | tuple) else "dict"


def _match(path: str, expected: Any, given: Any, found: dict[str, Any]) -> None:
    if isinstance(expected, TensorRef):
        found[expected.name] = given
    elif (wanted := trees.children(expected)) is None:
        _match_fixed(path, expected, given)
    elif (items := trees.children(given)) is None or _kind_of(given) != _kind_of(expected):
        raise TypeError(f"{path} must be a {_kind_of(expected)}, not {type(given).__name__}")
    else:
        for key in items | wanted:
            inner = trees.path_to(path, expected, key)
            if key not in wanted:
                raise TypeError(f"got the unexpected argument {inner}")
            if key not in items:
                raise TypeError(f"missing the argument {inner}")
            _match(inner, wanted[key], items[key], found)


def _match_fixed(path: str, expected: Any, given: Any) -> None:
    wanted = expected.description if isinstance(expected, Held) else trees.describe(expected)
    if not wanted.startswith("the "):
        if trees.describe(given) != wanted:
            raise ValueError(
                f"{path} was exported as {wanted}, and cannot be {trees.describe(given)}: "
                "only tensors may differ between calls"
            )
    elif given is not None and given is not expected.original:
        # After `load` there is no original, so any module or optimizer of its class will do.
        is_same_class = isinstance(given, nn.Module | Optimizer) and trees.describe(given) == wanted
        if expected.original is not None or not is_same_class:
            raise ValueError(
                f"the step has its own copy of {path}: pass {wanted} it was exported with, or None"
            )
