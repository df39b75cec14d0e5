"""The files that the process has mapped into its memory."""

from typing import NamedTuple

from wholestep import _core


class Mapping(NamedTuple):
    addresses: range
    is_code: bool
    is_private: bool
    path: str


def read() -> list[Mapping]:
    return [Mapping(range(*found[:2]), *found[2:]) for found in _core.mappings()]
