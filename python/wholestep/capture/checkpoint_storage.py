"""Tells a checkpoint's memory from NumPy's. Neither can be resized, which is all that a storage tells.

Capture copies such memory to read it and breaks the graph to write it, unless it is found here to be private.
"""

import weakref

import torch
from torch import Tensor

from wholestep.capture import mappings
from wholestep.capture.learn.arguments import is_dense
from wholestep.torch_internals import base_of, has_storage_to_itself, plain_torch

# None for one that has been met once, and not looked up.
_is_loaded: weakref.WeakKeyDictionary[torch.UntypedStorage, bool | None] = weakref.WeakKeyDictionary()


def _note(storage: torch.UntypedStorage, location: str) -> None:
    _is_loaded[storage] = True


def install() -> None:
    """`torch.load` offers each storage to every package, until one gives something back."""
    torch.serialization.register_package(-1, lambda storage: None, _note)  # type: ignore[arg-type]


def _is_private_copy_of_a_file(address: int) -> bool:
    """As safetensors makes, and so `from_pretrained`."""
    return any(address in x.addresses and x.is_private for x in mappings.read())


def is_private(tensor: Tensor) -> bool:
    """Looking up is slow, so it is spared for a batch, which is met only once."""
    storage = tensor.untyped_storage()
    if _is_loaded.get(storage) is None:
        lasts = storage in _is_loaded or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        _is_loaded[storage] = _is_private_copy_of_a_file(storage.data_ptr()) if lasts else None
    return bool(_is_loaded[storage]) and not storage.is_shared() and has_storage_to_itself(tensor)


def align(tensor: Tensor) -> None:
    """A mapped file may start its weights at any byte. They are moved, unless something else is on them."""
    with plain_torch(), torch.inference_mode(tensor.is_inference()):
        if base_of(tensor) is None and is_dense(tensor) and is_private(tensor):
            tensor.data = tensor.detach().clone()
