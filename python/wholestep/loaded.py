"""Tells a checkpoint's memory from NumPy's. Neither can be resized, which is all that a storage tells.

Capture copies such memory to read it and breaks the graph to write it, unless it is found here to be private.
"""

from __future__ import annotations

import weakref
from pathlib import Path

import torch
from torch import Tensor

from wholestep.torch_internals import has_storage_to_itself

# None for one that has been met once, and not looked up.
_is_loaded: weakref.WeakKeyDictionary[torch.UntypedStorage, bool | None] = weakref.WeakKeyDictionary()


def _note(storage: torch.UntypedStorage, location: str) -> None:
    _is_loaded[storage] = True


def install() -> None:
    """`torch.load` offers each storage to every package, until one gives something back."""
    torch.serialization.register_package(-1, lambda storage: None, _note)  # type: ignore[arg-type]


def _is_private_copy_of_a_file(address: int) -> bool:
    """As safetensors makes, and so `from_pretrained`."""
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return False
    for mapping in mappings:
        span, permissions, _, _, inode = mapping.split()[:5]
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def is_private(tensor: Tensor) -> bool:
    """Looking up is slow, so it is spared for a batch, which is met only once."""
    storage = tensor.untyped_storage()
    if _is_loaded.get(storage) is None:
        lasts = storage in _is_loaded or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        _is_loaded[storage] = _is_private_copy_of_a_file(storage.data_ptr()) if lasts else None
    return bool(_is_loaded[storage]) and not storage.is_shared() and has_storage_to_itself(tensor)
