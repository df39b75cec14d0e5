"""Finds the rule for an overload, and applies it in that overload's form: in-place, `out` or `_foreach_`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from wholestep import torch_internals
from wholestep.ir import Graph, Unsupported, Value
from wholestep.lowering.complex_rules import COMPLEX_RULES
from wholestep.lowering.complex_values import Complex
from wholestep.lowering.table import RULES, Call, Result, Rule, fitted

_Start = Callable[[Sequence[Result | None]], Call]

_RESULT_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


class Lowered(NamedTuple):
    results: list[Value | None]  # None for an undefined tensor, or an auxiliary one that is not computed
    writes: list[tuple[Value, Value]]  # each mutated argument, and its new value


class Form(NamedTuple):
    entry: str  # in the table
    defaults: dict[str, Any]  # of every argument, in order
    passed: list[str]  # the arguments that the rule takes
    targets: list[str]  # the arguments that receive its results
    is_foreach: bool


def _passed(schema: Any) -> list[Any]:
    return [x for x in schema.arguments if not x.is_out and x.name not in _RESULT_OPTIONS]


def _signature(schema: Any) -> list[str]:
    return [str(argument.type) for argument in _passed(schema)]


def _entry(name: str, schema: Any) -> str | None:
    """The entry for the overload of `name` that takes the same arguments as `schema`."""
    if name.startswith("_foreach_"):
        has_out = any(argument.is_out for argument in schema.arguments)
        return name if name in RULES and not has_out else None
    for entry in RULES | COMPLEX_RULES:
        packet, _, overload = entry.partition(".")
        if packet == name:
            op = getattr(getattr(torch.ops.aten, name), overload or "default", None)
            if op is not None and _signature(torch_internals.schema(op)) == _signature(schema):
                return entry
    return None


@cache
def form_of(op: Any) -> Form | None:
    schema = torch_internals.schema(op)
    namespace, _, name = schema.name.partition("::")
    if namespace != "aten":
        return None
    targets = [argument.name for argument in schema.arguments if argument.is_out]
    entry = _entry(name, schema)
    if entry is None and name.endswith("_"):
        entry = _entry(f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_"), schema)
        targets = [schema.arguments[0].name]
    if entry is None:
        return None
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    passed = [argument.name for argument in _passed(schema)]
    return Form(entry, defaults, passed, targets, name.startswith("_foreach_"))


def is_native(op: Any) -> bool:
    """Whether some calls of this overload can be lowered."""
    return form_of(op) is not None


def operand(value: Value, dtype: torch.dtype) -> Value:
    """A new object, as `lower` takes for a tensor of this dtype. A complex tensor's value is its pairs."""
    return (
        Complex.from_pairs(value)
        if dtype.is_complex
        else Value(value.graph, value.id, value.dtype, value.shape)
    )


def stored(value: Value) -> Value:
    """The reverse of `operand`."""
    return value.paired() if isinstance(value, Complex) else value


def _is_complex(item: Any) -> bool:
    if isinstance(item, Value | Result):
        return item.dtype.is_complex
    return any(map(_is_complex, item)) if isinstance(item, list | tuple) else isinstance(item, complex)


def lower(
    graph: Graph,
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[Result | None],
    *,
    on_gpu: bool = False,
) -> Lowered:
    """Appends one ATen call to `graph`, or raises `Unsupported` or `NeedsValue` and may leave stray nodes.

    Tensors are `Value`s: the same object wherever the call has the same tensor, and else another object.
    `results` describes the tensors that eager returned, so the call is known to be valid.
    """
    form = form_of(op)
    if form is None:
        raise Unsupported(f"{op} has no native form")
    given = {**form.defaults, **dict(zip(form.defaults, args, strict=False)), **kwargs}
    if given.get("layout") not in (None, torch.strided) or given.get("pin_memory"):
        raise Unsupported("only plain dense tensors are native")
    if given.get("device") is not None and torch.device(given["device"]).type not in ("cpu", "cuda"):
        raise Unsupported("only tensors on the CPU or an NVIDIA GPU are native")
    arguments = [given[name] for name in form.passed]
    start = partial(Call, graph, on_gpu=on_gpu, in_place=bool(form.targets))
    targets = [given[name] for name in form.targets]
    rules = COMPLEX_RULES if _is_complex([arguments, targets, results]) else RULES
    if form.entry not in rules:
        raise Unsupported(f"{op} has no native form for these dtypes")
    if not form.is_foreach:
        lowered = _lower_one(start, rules[form.entry], arguments, results, targets)
    elif rules is RULES or all(
        _is_complex(x) for x in next(x for x in arguments if isinstance(x, list | tuple))
    ):
        lowered = _lower_each(start, rules[form.entry], arguments, results, in_place=bool(targets))
    else:
        raise Unsupported(f"{op} of both real and complex tensors")
    values = [x if x is None else stored(x) for x in lowered.results]
    return Lowered(values, [(target, stored(value)) for target, value in lowered.writes])


def _lower_one(
    start: _Start,
    rule: Rule,
    arguments: Sequence[Any],
    results: Sequence[Result | None],
    targets: list[Value],
) -> Lowered:
    if targets:
        if any(
            result and tuple(result.shape) != x.shape for result, x in zip(results, targets, strict=False)
        ):
            raise Unsupported("an `out` tensor is resized")
        results = [Result(target.dtype, target.shape) for target in targets]
    call = start(results)
    returned = rule(call, *arguments)
    values = [
        None if value is None or result is None else fitted(value, result)
        for value, result in zip(
            [returned] if isinstance(returned, Value) else returned, results, strict=True
        )
    ]
    for target, value in zip(targets, values, strict=False):
        if value is None:
            raise Unsupported("an auxiliary result is asked for")
        call.writes.append((target, value))
    return Lowered(values, call.writes)


def _lower_each(
    start: _Start, rule: Rule, arguments: Sequence[Any], results: Sequence[Result | None], *, in_place: bool
) -> Lowered:
    count = next(len(argument) for argument in arguments if isinstance(argument, list | tuple))
    values: list[Value | None] = []
    written: dict[Value, Value] = {}  # later items see what earlier ones wrote
    for number in range(count):
        items = [x[number] if isinstance(x, list | tuple) else x for x in arguments]
        current = [written.get(x, x) if isinstance(x, Value) else x for x in items]
        if in_place:
            written.update(_lower_one(start, rule, current, (), items[:1]).writes)
        else:
            values += _lower_one(start, rule, current, results[number : number + 1], []).results
    return Lowered(values, list(written.items()))
