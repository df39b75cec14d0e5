"""Gives the memory of freed scratch tensors back to the system.

A template's small objects settle in the hole that its scratch tensors leave, and the next ones no longer fit
there. So a loop that learns a call for each row of a tensor would keep a copy of the tensor for each row.
"""

import ctypes

_BYTES_BETWEEN_TRIMS = 64 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it
_allocated = 0


def note_allocation(size: int) -> None:
    global _allocated
    _allocated += size
    if _trim and _allocated >= _BYTES_BETWEEN_TRIMS:
        _allocated = 0
        _trim(ctypes.c_size_t(0))
