"""The effects of a plan, as calls on registers. src/replay/plan/plan.c reads them."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple


class Stage(enum.IntEnum):
    PREPARE = 0  # before the program, changing nothing but generators
    RECYCLE = 1  # once the program is sure to succeed
    FINISH = 2  # after it
    UNDO = 3  # if it fails


class Effect(NamedTuple):
    target: int
    function: Callable[..., Any] | None  # None packs a tuple
    operands: tuple[int, ...]
    locates: bool


class Script:
    def __init__(self, guards: int) -> None:
        self.count = guards  # of registers
        self.constants: dict[int, object] = {}
        self.stages: tuple[list[Effect], ...] = tuple([] for _ in Stage)

    def _register(self) -> int:
        self.count += 1
        return self.count - 1

    def constant(self, value: object) -> int:
        self.constants[register := self._register()] = value
        return register

    def call(self, function: Callable[..., Any] | None, *operands: int, stage: Stage = Stage.FINISH) -> int:
        self.stages[stage].append(Effect(self._register(), function, operands, False))
        return self.count - 1

    def make_tensor(self, function: Callable[..., Any], *operands: int) -> int:
        """One that the program will use."""
        self.stages[Stage.PREPARE].append(Effect(self._register(), function, operands, True))
        return self.count - 1

    def operands(self) -> set[int]:
        return {operand for effects in self.stages for effect in effects for operand in effect.operands}
