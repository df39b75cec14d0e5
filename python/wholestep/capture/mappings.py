"""The process's memory mappings."""

import os
from pathlib import Path
from typing import NamedTuple


class Mapping(NamedTuple):
    addresses: range
    permissions: str
    path: str  # empty unless it maps a file


def read() -> list[Mapping]:
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")
    except OSError:
        return []
    found = []
    for span, permissions, _, _, inode, *path in (line.split(maxsplit=5) for line in lines if line):
        addresses = range(*(int(bound, 16) for bound in span.split("-")))
        found.append(Mapping(addresses, permissions, "" if inode == "0" else "".join(path)))
    return found
