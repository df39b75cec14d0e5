"""The allow-lists of C classes, C functions and trusted Python. Whatever is missing means no replay."""

import abc
import builtins
import collections
import contextlib
import contextvars
import functools
import importlib
import itertools
import math
import operator
import sys
import threading
import types
import typing
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.distributed import wrappers
from wholestep.replay.rules import Action, Kind, Operator, Probe, Refusal, Rule, uses

_OrderedDict, _defaultdict = collections.OrderedDict, collections.defaultdict
_CACHE = type(functools.cache(print))
_GENERIC: Any = typing.Generic  # which some Pythons write in C


def _named(owner: object, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


def _iterators() -> Iterator[type]:
    mappings = {0: 0}, _OrderedDict({0: 0})
    views = [view for mapping in mappings for view in (mapping.keys(), mapping.values(), mapping.items())]
    sequences: list[Any] = [[], (), "", "\u00e9", b"", range(0), *mappings, *views]
    yield from map(type, [*views, *map(iter, sequences), *map(reversed, sequences), iter(set())])
    yield from (
        enumerate,
        zip,
        map,
        filter,
        types.MappingProxyType,
        collections.deque,
        type(iter(collections.deque())),
    )
    yield from (kind for kind in vars(itertools).values() if isinstance(kind, type))


_NUMBERS_AND_TEXT = int, bool, float, complex, str, bytes, range
_DESCRIPTORS = (
    *_named(types, "MethodDescriptorType WrapperDescriptorType ClassMethodDescriptorType"),
    *_named(types, "GetSetDescriptorType MemberDescriptorType"),
    type(vars(Rule)["action"]),
)
_GROUPS = _named(torch.distributed, "ProcessGroup") if torch.distributed.is_available() else []
_KINDS: dict[type, int] = {
    **dict.fromkeys((*_NUMBERS_AND_TEXT, *_DESCRIPTORS), Kind.VALUE),
    **dict.fromkeys(_named(types, "NoneType EllipsisType NotImplementedType CodeType UnionType"), Kind.VALUE),
    **dict.fromkeys(_named(torch, "dtype device layout memory_format finfo iinfo"), Kind.VALUE),
    **dict.fromkeys((object, _GENERIC, types.ModuleType, types.CellType, torch.Generator), Kind.PLAIN),
    **dict.fromkeys((dict, _OrderedDict, _defaultdict), Kind.DICT),
    **dict.fromkeys((set, frozenset), Kind.SET),
    **dict.fromkeys(_iterators(), Kind.ITERATOR),
    **dict.fromkeys((types.GeneratorType, types.TracebackType, types.GenericAlias, super), Kind.TRANSIENT),
    **dict.fromkeys(
        (*_GROUPS, *_named(getattr(torch.distributed, "ReduceOp", None), "RedOpType")), Kind.VALUE
    ),
    float: Kind.NUMBER,
    list: Kind.LIST,
    slice: Kind.SLICE,
    types.SimpleNamespace: Kind.NAMESPACE,
    types.FunctionType: Kind.FUNCTION,
    types.MethodType: Kind.METHOD,
    types.MethodWrapperType: Kind.BUILTIN,
    functools.partial: Kind.PARTIAL,
    _core.Step: Kind.STEP,
    _CACHE: Kind.PLAIN,
    threading.local: Kind.PLAIN,
    _core.Mode: Kind.PLAIN,
    weakref.ref: Kind.REFERENCE,
    contextvars.ContextVar: Kind.VALUE,
    contextvars.Token: Kind.TRANSIENT,
    internals.FunctionContext: Kind.CONTEXT,
    **dict.fromkeys(weakref.ProxyTypes, Kind.PROXY),
}
_KINDS_OF_SUBCLASSES = {
    type: Kind.CLASS,
    tuple: Kind.TUPLE,
    BaseException: Kind.TRANSIENT,
    types.BuiltinFunctionType: Kind.BUILTIN,
}
# The watcher follows the first three whatever they are, and no instance calls the rest.
_FOLLOWED = frozenset(
    """__call__ __getattr__ __setattr__
    __class__ __class_getitem__ __init_subclass__ __orig_class__ __objclass__ __wrapped__""".split()
)


def _numpy(names: str) -> list[Any]:
    return _named(sys.modules.get("numpy"), names)


def _calls_unseen(kind: type, base: type) -> bool:
    """Whether a special method of this Python class is a C function, other than that of a base."""
    for owner in kind.__mro__:
        for name, method in vars(owner).items() if owner not in base.__mro__ else ():
            if (
                not (isinstance(name, str) and name.startswith("__") and name.endswith("__"))
                or name in _FOLLOWED
            ):
                continue
            function = method.__func__ if isinstance(method, staticmethod | classmethod) else method
            is_inherited = any(function is vars(other).get(name) for other in base.__mro__)
            is_text = name in ("__str__", "__repr__") and isinstance(function, types.WrapperDescriptorType)
            if callable(function) and not (
                isinstance(function, types.FunctionType) or is_inherited or is_text
            ):
                return True
    return False


_kinds_by_version: dict[int, int] = {}


def _kind_of_base(base: type) -> int:
    if base in _numpy("float64"):
        return Kind.NUMBER
    if base in _numpy("ufunc"):
        return Kind.VALUE
    inherited = (kind for owner, kind in _KINDS_OF_SUBCLASSES.items() if issubclass(base, owner))
    return _KINDS[base] if base in _KINDS else next(inherited, Kind.FOREIGN)


def kind_of(kind: type, base: type, version: int) -> int:
    """The kind of a class's instances. `base` is its nearest base in C, and `version` changes with it."""
    if version not in _kinds_by_version:
        if len(_kinds_by_version) > 4096:
            _kinds_by_version.clear()
        found = _kind_of_base(base)
        if kind is not base and (found == Kind.NUMBER or _calls_unseen(kind, base)):
            found = Kind.FOREIGN
        _kinds_by_version[version] = Kind.MEMBER if found == Kind.VALUE and kind is not base else found
    return _kinds_by_version[version]


def is_constant(value: object) -> bool:
    """Whether every call's result may hold this very object."""
    return not issubclass(type(value), type) and _kind_of_base(type(value)) in (Kind.VALUE, Kind.NUMBER)


# The descriptors by which the watcher looks inside objects.
MEMBERS = {
    name: vars(owner)[name.rpartition(".")[2]]
    for owner, names in {
        slice: "start stop step",
        types.MethodType: "__func__ __self__",
        super: "super.__self__ __thisclass__",
        functools.partial: "func args keywords",
        _defaultdict: "default_factory",
        _core.Step: "_function",
    }.items()
    for name in names.split()
}
CLASS_ATTRIBUTES = frozenset("__name__ __qualname__ __module__ __doc__ __mro__ __bases__ __base__".split())
CONTEXT_ATTRIBUTES = frozenset(
    """saved_tensors needs_input_grad to_save saved_for_forward dirty_tensors non_differentiable
    materialize_grads""".split()
)
SIZE_READERS = frozenset(
    [
        *_named(torch.Tensor, "size numel nelement stride __len__"),
        *(getter.__get__ for getter in _named(torch.Tensor, "shape nbytes")),
        torch.numel,
    ]
)
_UNSET = ("unset",)


def read_variable(variable: contextvars.ContextVar[object]) -> tuple[object, ...]:
    """Its value, and what `get()` gives, which may be its default."""
    try:
        return variable.get(_UNSET), variable.get()
    except LookupError:
        return ()


def _each(rule: Rule, *groups: Iterable[Any]) -> dict[Any, Rule]:
    return dict.fromkeys(itertools.chain(*groups), rule)


def _public(module: object) -> list[Any]:
    return [value for name, value in vars(module).items() if callable(value) and not name.startswith("_")]


_DICT = {
    **_each(Rule(Action.GET_ITEM), ["get", "__getitem__"]),
    **_each(uses("o"), ["keys", "values", "items", "copy", "__iter__", "__reversed__"]),
    **_each(uses("up"), ["update", "__init__"]),
    **_each(uses("mw-"), ["pop", "popitem", "clear", "__delitem__", "move_to_end"]),
    "setdefault": uses("uw-"),
    "__setitem__": Rule(Action.SET_ITEM),
    "__contains__": Rule(Action.CONTAINS),
    "__len__": uses("n"),
    "__new__": uses("-"),
    "fromkeys": uses("-w-"),
}
_SEQUENCE = {
    **_each(uses("w"), ["index", "count", "__contains__", "__eq__", "__hash__", "numel"]),
    **_each(uses("o"), ["copy", "__iter__", "__reversed__", "__add__", "__new__"]),
    "__getitem__": Rule(Action.GET_ITEM),
    "__len__": uses("n"),
}
_SET = {
    **_each(
        uses("w"), "union intersection difference issubset issuperset isdisjoint copy __contains__".split()
    ),
    **_each(uses("uw"), "add update discard remove difference_update".split()),
}
_ATTRIBUTES = {
    "__getattribute__": Rule(Action.GET_PLAINLY),
    "__setattr__": Rule(Action.SET_PLAINLY),
    "__delattr__": uses("mw"),
    **_each(uses("-"), ["__init__", "__new__"]),
}
_NODE = {"name": uses("m"), **_each(Rule(Action.ADD_HOOK, b"m-"), ["register_hook", "register_prehook"])}
# A method's first operand is its object. One that a class lacks is looked up under its bases.
_METHODS: dict[type, dict[str, Rule]] = {
    object: _ATTRIBUTES | _each(uses("-"), ["__eq__", "__ne__"]) | {"__reduce_ex__": Rule(Action.REDUCE)},
    type: {
        "__call__": Rule(Action.CONSTRUCT),
        "__getattribute__": Rule(Action.GET_PLAINLY),
        **_each(uses("-"), ["__instancecheck__", "__subclasscheck__"]),
    },
    dict: _DICT,
    _OrderedDict: _DICT,
    _defaultdict: {"__init__": uses("mcp")},
    tuple: _SEQUENCE,
    torch.Size: _SEQUENCE,
    list: _SEQUENCE
    | _each(uses("mw-"), ["insert", "pop", "reverse", "clear"])
    | _each(uses("mc"), ["sort"])
    | {
        "append": uses("a-"),
        "extend": uses("ao"),
        "__init__": uses("mo"),
        "__setitem__": Rule(Action.SET_ITEM),
    },
    set: _SET,
    frozenset: _SET,
    types.MappingProxyType: _each(uses("mw-"), ["keys", "values", "items", "get"]),
    torch.Generator: {"get_state": Rule(Action.GET_STATE), "set_state": Rule(Action.SET_STATE)},
    collections.deque: _each(uses("m-"), ["append", "appendleft", "pop", "popleft", "clear"]),
    contextvars.ContextVar: _each(Rule(Action.USE_VARIABLE), ["get", "set", "reset"]),
    slice: {"indices": uses("w")},
    property: {"__init__": uses("m-")},
    types.GenericAlias: {"__new__": uses("-")},
    types.FunctionType: {"__get__": uses("-")},
    types.GeneratorType: _each(Rule(Action.RESUME, b"o-"), ["send", "throw", "close", "__next__"]),
}

_FUNCTIONS: dict[Any, Rule] = {
    **_each(
        uses("-"),
        [callable, object, _GENERIC, property, super, slice, types.MethodType, weakref.ref, weakref.proxy],
    ),
    **_each(uses("-w"), [isinstance, issubclass]),
    **_each(uses("n"), [len, bool, operator.not_, operator.truth]),
    **_each(
        uses("o"),
        [list, tuple, enumerate, zip, reversed, collections.deque],
        _named(itertools, "islice pairwise zip_longest"),
    ),
    **_each(uses("p"), [dict, _OrderedDict, types.SimpleNamespace]),
    **_each(uses("w"), _named(builtins, "abs all any divmod pow round sum complex range set frozenset")),
    **_each(
        uses("w"),
        _public(math),
        _named(operator, "add sub mul truediv floordiv neg eq ne lt le gt ge index and_ or_"),
    ),
    **{
        f: Rule(Action.OPERATE, extra=Operator(f, harmless=0))
        for f in _named(math, "sqrt exp log pow sin cos")
    },
    **_each(uses("w"), _named(itertools, "chain count cycle repeat product combinations permutations")),
    **{f: Rule(Action.OPERATE, extra=Operator(f, harmless=0)) for f in (int, float, math.ceil, math.floor)},
    **_each(uses("w"), _named(torch, "device finfo iinfo")),
    torch.Size: uses("s"),
    **_each(Rule(Action.CHOOSE, extra=Operator(operator.lt, compares=True)), [min, max]),
    **_each(uses("c"), [map, filter, sorted, functools.reduce, itertools.accumulate]),
    **_each(uses("t"), [str, repr, format, hash, ord, chr]),
    **_each(Rule(Action.GET), [getattr, hasattr]),
    functools.partial: uses("w-"),  # which takes another apart
    **_each(uses("-", ((sys.exception,),)), [sys.exc_info, sys.exception]),
    id: Rule(Action.TAKE_ID),
    internals.push_saved_tensor_hooks: Rule(Action.ADD_SAVING_HOOKS),
    sys.getrecursionlimit: uses("-", ((sys.getrecursionlimit,),)),
    types.MappingProxyType: uses("o"),
    type: uses("-!"),
    iter: uses("o!"),
    next: Rule(Action.RESUME, b"o-"),
    vars: Rule(Action.VARS),
    delattr: uses("mw"),
    setattr: Rule(Action.SET_ATTRIBUTE),
    _defaultdict: uses("cp"),
    itertools.chain.from_iterable: uses("w"),
    _core.is_recording: uses("-"),
    **_each(
        uses("w"),
        (getattr(method, "__func__", method) for kind in _GROUPS for method in _named(kind, "size rank")),
    ),
    **_each(Rule(Action.OPTIMIZE), [_core.update, _core.zero_grad]),
    **{function: uses(letters, probes) for function, (letters, probes) in internals.UNDISPATCHED.items()},
}

_importing: Any = importlib.import_module("importlib._bootstrap")
_TYPING_CACHE = type(typing.ClassVar).__getitem__.__code__


def _typing_subscripts() -> Iterator[types.FunctionType]:
    for kind in vars(typing).values():
        for method in vars(kind).values() if isinstance(kind, type) else [kind]:
            function = method.__func__ if isinstance(method, classmethod) else method
            if isinstance(function, types.FunctionType) and function.__code__ is _TYPING_CACHE:
                yield function


# Python that is not followed, with its code. It reads only its arguments and these settings, and changes
# nothing. Trust goes to the function, since all that one decorator wraps share the wrapper's code.
TRUSTED: dict[types.FunctionType, tuple[types.CodeType, tuple[Probe, ...]]] = {
    function: (function.__code__, probes)
    for probes, functions in {
        ((abc.get_cache_token,),): [abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__],
        (): [
            torch.overrides.handle_torch_function,
            torch.Tensor.__hash__,
            *internals.UNFOLLOWED,
            *_typing_subscripts(),
            *wrappers.UNFOLLOWED,
            *_named(torch.autograd.profiler.record_function, "__init__ __enter__ __exit__"),
            *_named(contextlib, "_lookup_special"),
            *_named(_importing, "_handle_fromlist _lock_unlock_module"),
            _importing.ModuleSpec.parent.fget,
        ],
    }.items()
    for function in functions
}


# The code by which a weak container drops a dead entry. A replay leaves that to happen by itself.
WEAK_CALLBACKS = frozenset(
    code
    for kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
    for code in kind.__init__.__code__.co_consts
    if isinstance(code, types.CodeType)
)


def _rule_of_class(kind: type, base: type) -> Rule | None:
    rule = uses("-") if issubclass(base, BaseException) else _FUNCTIONS.get(base)
    takes_arguments = kind.__new__ if issubclass(base, tuple | int | str) else kind.__init__  # type: ignore[misc]
    return uses("-") if rule and isinstance(takes_arguments, types.FunctionType) else rule


def _owner_of(function: Any) -> type | None:
    """The class that defines this method."""
    if hasattr(function, "__objclass__"):
        return function.__objclass__
    self = function.__self__
    if self is None or isinstance(self, types.ModuleType):
        return None
    classes = [*self.__mro__, *type(self).__mro__] if isinstance(self, type) else type(self).__mro__
    in_c = (*_DESCRIPTORS, types.BuiltinFunctionType)
    return next((kind for kind in classes if isinstance(vars(kind).get(function.__name__), in_c)), None)


def _rule_of_c_function(function: Any) -> Rule | None:
    if isinstance(function, tuple(_numpy("ufunc"))):
        return uses("t")
    if isinstance(function, _CACHE):
        return Rule(Action.READ_CACHE) if isinstance(function.__wrapped__, types.FunctionType) else None
    if not isinstance(function, (*_DESCRIPTORS[:3], types.BuiltinFunctionType, types.MethodWrapperType)):
        return None
    if function in _FUNCTIONS:
        return _FUNCTIONS[function]
    owner, name = _owner_of(function), cast(Any, function).__name__
    if internals.is_dispatched(function, owner):
        return Rule(Action.TORCH)
    if owner in (internals.FunctionContext, torch.autograd.Function) and name == "apply":
        parts = (getattr(cast(Any, function).__self__, part, None) for part in ("forward", "backward"))
        return uses("r") if all(isinstance(part, types.FunctionType) for part in parts) else None
    if owner and issubclass(owner, torch.autograd.graph.Node | internals.FunctionContext) and name in _NODE:
        return _NODE[name]
    if owner is not None and name in _ATTRIBUTES and name != "__init__" and owner not in _METHODS:
        return _ATTRIBUTES[name] if _kind_of_base(owner) != Kind.FOREIGN and name != "__new__" else None
    if owner in _NUMBERS_AND_TEXT:
        return uses("t")
    if owner is not None and issubclass(owner, BaseException) and name == "__init__":
        return uses("m-")
    if name == "__getattribute__" and owner in _METHODS:
        return _ATTRIBUTES[name]
    return _METHODS.get(owner, {}).get(name) if owner else None


def rule_of(function: Any, base: type | None = None) -> Rule:
    """For a callable that is not Python's. If it is a class, `base` is its nearest base in C."""
    if rule := _rule_of_class(function, base) if base else _rule_of_c_function(function):
        return rule
    is_named = isinstance(function, (type, *_DESCRIPTORS, types.BuiltinFunctionType, types.MethodWrapperType))
    name = function.__qualname__ if is_named else f"a {type(function).__name__}"
    name = name.rpartition(".")[2] if name.startswith("pybind11") else name
    raise Refusal(f"the step calls {name}, whose effects are not followed")
