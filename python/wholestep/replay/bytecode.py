"""The allow-list of instructions, and the decoding of a function's code into a rule for each.

Names from every supported Python stand side by side.
"""

import contextlib
import dis
import functools
import itertools
import operator
import sys
from types import CodeType
from typing import Any, NamedTuple

from wholestep.capture.reports import LIBRARIES
from wholestep.replay.rules import Action, Operator, Rule, uses

_LIBRARIES = (*LIBRARIES, "<frozen ", contextlib.__file__, functools.__file__)

# These only move references, between the stack, the locals and containers that are being built.
_MOVES = frozenset(
    """NOP RESUME CACHE EXTENDED_ARG POP_TOP PUSH_NULL COPY SWAP KW_NAMES END_FOR END_SEND
    LOAD_CONST LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST LOAD_CLOSURE STORE_FAST
    STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST DELETE_FAST MAKE_CELL COPY_FREE_VARS SET_FUNCTION_ATTRIBUTE
    BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP LIST_APPEND LIST_TO_TUPLE
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    RETURN_VALUE RETURN_CONST RETURN_GENERATOR YIELD_VALUE CLEANUP_THROW LOAD_ASSERTION_ERROR
    PUSH_EXC_INFO POP_EXCEPT RERAISE WITH_EXCEPT_START
    NOT_TAKEN POP_ITER LOAD_COMMON_CONSTANT LOAD_SMALL_INT LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW
    INTRINSIC_LIST_TO_TUPLE INTRINSIC_STOPITERATION_ERROR""".split()
)
# How the rest read the top of the stack, from its deepest operand up.
_USES = {
    name: letters
    for letters, names in {
        "n": "POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP UNARY_NOT TO_BOOL",
        "o": """GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_UPDATE DICT_MERGE
            BEFORE_WITH LOAD_SPECIAL""",
        "w": "SET_ADD SET_UPDATE UNARY_INVERT UNARY_POSITIVE INTRINSIC_UNARY_POSITIVE",
        "t": "FORMAT_SIMPLE CONVERT_VALUE",
        "tt": "FORMAT_WITH_SPEC",
        "k-": "MAP_ADD",
        "-w": "CHECK_EXC_MATCH",
        "m": "DELETE_ATTR",
        "mw": "DELETE_SUBSCR",
        "oww": "BINARY_SLICE",
        "omww": "STORE_SLICE",
    }.items()
    for name in names.split()
}
_NAME, _CELL = object(), object()  # among the operands, what the instruction itself carries
_ITERATOR = 2 if sys.version_info >= (3, 15) else 1  # places on the stack: it may be a sequence and a count
# Operands count down from the top of the stack, which is 1.
_ACTIONS: dict[str, tuple[Rule, tuple[object, ...]]] = {
    "LOAD_GLOBAL": (Rule(Action.GET_GLOBAL), (_NAME,)),
    "STORE_GLOBAL": (Rule(Action.SET_GLOBAL), (_NAME,)),
    "LOAD_DEREF": (Rule(Action.GET_CELL), (_CELL,)),
    "STORE_DEREF": (Rule(Action.SET_CELL), (_CELL,)),
    "DELETE_DEREF": (uses("m"), (_CELL,)),
    "LOAD_ATTR": (Rule(Action.GET), (1, _NAME)),
    "LOAD_METHOD": (Rule(Action.GET), (1, _NAME)),
    "IMPORT_FROM": (Rule(Action.GET), (1, _NAME)),
    "LOAD_SUPER_ATTR": (Rule(Action.GET_SUPER), (3, 2, 1, _NAME)),
    "STORE_ATTR": (Rule(Action.SET_ATTRIBUTE), (1, _NAME)),
    "BINARY_SUBSCR": (Rule(Action.GET_ITEM), (2, 1)),
    "STORE_SUBSCR": (Rule(Action.SET_ITEM), (2, 1, 3)),
    "CONTAINS_OP": (Rule(Action.CONTAINS), (1, 2)),
    "IS_OP": (Rule(Action.IDENTIFY), (2, 1)),
    "FOR_ITER": (Rule(Action.RESUME, b"o"), (_ITERATOR,)),
    "SEND": (Rule(Action.RESUME, b"o"), (_ITERATOR + 1,)),
    "MAKE_FUNCTION": (Rule(Action.MAKE_FUNCTION), ()),
    "IMPORT_NAME": (Rule(Action.IMPORT), ()),
}
_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
_ENDS = frozenset(
    """RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT""".split()
)


class Row(NamedTuple):
    rule: Rule | None
    operands: tuple[object, ...]  # names, and indexes into the frame's locals and stack
    next: int  # the offset that must be reported next, unless it raises; or -1
    result: int  # the index of its result
    line: int
    is_handler: bool


def _top(count: int) -> tuple[int, ...]:
    return tuple(range(count, 0, -1))


def _name_of(instruction: dis.Instruction) -> str:
    if instruction.opname == "CALL_INTRINSIC_1":
        return instruction.argrepr
    if instruction.opname == "BINARY_OP" and instruction.argrepr == "[]":
        return "BINARY_SUBSCR"
    return instruction.opname.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")


def _operator(instruction: dis.Instruction) -> tuple[Operator, int] | None:
    if _name_of(instruction) == "BINARY_OP":
        symbol = instruction.argrepr.removesuffix("=")
        harmless = {"/": 1, "//": 1, "%": 1, "**": 0}.get(symbol, 2)
        return Operator(_ARITHMETIC.get(symbol), False, harmless, symbol != instruction.argrepr), 2
    if instruction.opname == "COMPARE_OP":
        return Operator(_COMPARISONS[instruction.argval], compares=True), 2
    return (Operator(operator.neg), 1) if instruction.opname == "UNARY_NEGATIVE" else None


def _rule(
    instruction: dis.Instruction, keywords: tuple[str, ...] | None
) -> tuple[Rule | None, tuple[object, ...]]:
    name, count = _name_of(instruction), instruction.arg or 0
    letters = _USES.get(name) or {
        "BUILD_SET": "w" * count,
        "BUILD_MAP": "k-" * count,
        "RAISE_VARARGS": "-" * count,
        "FORMAT_VALUE": "tt" if count & 4 else "t",
    }.get(name)
    if letters:
        return uses(letters), _top(len(letters))
    if name in _MOVES or letters is not None:
        return None, ()
    if found := _operator(instruction):
        return Rule(Action.OPERATE, extra=found[0]), _top(found[1])
    if name == "PRECALL":
        return Rule(Action.UNBIND), (count + 1,)
    if name == "CALL":
        return Rule(Action.CALL, extra=keywords), _top(count + 2)
    if name == "CALL_KW":
        return Rule(Action.CALL, extra=True), _top(count + 3)
    if name == "CALL_FUNCTION_EX":
        return Rule(Action.CALL_UNPACKED), _top(4 if sys.version_info >= (3, 14) else 3 + count % 2)
    refusal = Rule(Action.REFUSE, extra=f"the instruction {name} is not followed")
    return _ACTIONS.get(name, (refusal, ()))


def _stack_effect(instruction: dis.Instruction, jumps: bool) -> int:
    """`dis` charges a call's arguments to its PRECALL, and may leave out what a new generator is sent."""
    real = {"PRECALL": 0, "CALL": -1 - (instruction.arg or 0), "RETURN_GENERATOR": 1}
    found = real.get(instruction.opname)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps) if found is None else found


def _depths(instructions: list[dis.Instruction], handlers: dict[int, int]) -> dict[int, int]:
    """The depth of the stack before each instruction that can be reached."""
    following = {one.offset: (one, other.offset) for one, other in itertools.pairwise(instructions)}
    following[instructions[-1].offset] = instructions[-1], -1
    depths: dict[int, int] = {}
    waiting = [(0, 0), *handlers.items()]
    while waiting:
        offset, depth = waiting.pop()
        if offset in depths or offset < 0:
            continue
        depths[offset] = depth
        instruction, after = following[offset]
        if instruction.opcode in dis.hasjrel:
            waiting.append((instruction.argval, depth + _stack_effect(instruction, True)))
        if instruction.opname not in _ENDS:
            waiting.append((after, depth + _stack_effect(instruction, False)))
    return depths


@functools.lru_cache(maxsize=2048)
def _rows(code: CodeType) -> list[Row | None]:
    """By code unit. An EXTENDED_ARG has the row of its instruction, which is not always reported itself."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    handlers = {entry.target: entry.depth + 1 + entry.lasti for entry in bytecode.exception_entries}
    depths = _depths(instructions, handlers)
    stack = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    rows: list[Row | None] = [None] * (len(code.co_code) // 2)
    start, keywords = 0, None
    for instruction, after in itertools.zip_longest(instructions, instructions[1:]):
        if instruction.opname == "EXTENDED_ARG":
            continue
        if instruction.offset in depths:
            top = stack + depths[instruction.offset]
            rule, places = _rule(instruction, keywords)
            carried = {_NAME: instruction.argval, _CELL: instruction.arg}
            operands = tuple(top - x if isinstance(x, int) else carried[x] for x in places)
            falls_through = after and instruction.opcode not in dis.hasjrel and after.opname != "RESUME"
            row = Row(
                rule,
                operands,
                after.offset if falls_through else -1,
                top + _stack_effect(instruction, False) - 1,
                instruction.positions.lineno or code.co_firstlineno,
                start in handlers,
            )
            for offset in range(start, instruction.offset + 1, 2):
                rows[offset // 2] = row
        if instruction.opname != "PRECALL":
            keywords = code.co_consts[instruction.arg] if instruction.opname == "KW_NAMES" else None
        start = after.offset if after else 0
    return rows


def decode(code: CodeType) -> tuple[list[Row | None], bool]:
    """Its rows, and whether it is a library's."""
    return _rows(code), code.co_filename.startswith(_LIBRARIES)
