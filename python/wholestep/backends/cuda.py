"""What src/capture/execute/cuda.c asks of PyTorch for NVIDIA GPUs: libraries, settings and memory."""

import ctypes
import functools
import importlib.util
import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from wholestep import _core
from wholestep import torch_internals as internals

# PyTorch's allocator gives a larger request a block of its own, so that the workspace pins no other memory.
_GRAIN = 2 << 20


class Report(NamedTuple):
    """Of one program. src/runtime/cuda/program.h explains the fields."""

    kernels: int
    products: int
    captures: int
    replays: int
    copied_slots: int
    capture_failure: str


class GpuMemory(NamedTuple):
    address: int
    nbytes: int
    device: torch.device

    def tensor(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        storage = internals.borrow_storage(self.address, self.device, self.nbytes)
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, shape, strides)

    def fill(self, byte: int) -> None:
        with internals.plain_torch():
            self.tensor(torch.uint8, [self.nbytes], [1]).fill_(byte)


def _in_wheels(pattern: str) -> list[Path]:
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations or () if package else ()
    return [path for folder in folders for path in sorted(Path(folder).glob(f"*/lib/{pattern}"))]


def libraries() -> list[str]:
    """The driver, NVRTC, cuBLAS and cuBLASLt: from NVIDIA's wheels, where torch takes them, or the system."""
    major = str(torch.version.cuda).partition(".")[0]
    for path in _in_wheels(f"libnvrtc-builtins.so.{major}.*"):
        ctypes.CDLL(str(path))  # NVRTC asks the loader for it by name
    names = [f"lib{name}.so.{major}" for name in ("nvrtc", "cublas", "cublasLt")]
    return ["libcuda.so.1", *(next(map(str, _in_wheels(name)), name) for name in names)]


@functools.cache
def _problem() -> str | None:
    if os.environ.get("WHOLESTEP_CUDA") == "0":
        return "WHOLESTEP_CUDA is 0"
    if not torch.version.cuda:
        return "this torch was built without CUDA"
    try:
        _core.open_nvidia(*map(os.fsencode, libraries()))
    except OSError as error:
        return str(error)
    return None


@functools.cache
def is_usable() -> bool:
    """Asked when a step first meets a tensor on a GPU."""
    if problem := _problem():
        warnings.warn(f"wholestep: PyTorch will run what is on a GPU, since {problem}", RuntimeWarning, 2)
    return not problem


def describe() -> str:
    """One line, for the doctor. It raises `OSError` if there is a GPU that cannot be used."""
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if problem := _problem():
        raise OSError(problem)
    name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    return f"{name} (sm_{major}{minor}), with NVRTC and cuBLAS for CUDA {torch.version.cuda}"


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


_blocks = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"  # CUDA too reads it only once


def settings() -> int:
    """What a program is specialised on. The core reads the first three bits; a replay needs the rest."""
    options = uses_tf32() | torch.are_deterministic_algorithms_enabled() << 1 | _blocks << 2
    return options | is_capturing() << 3 | torch.cuda.current_device() << 4


def is_capturing() -> bool:
    """Whether the user is capturing a CUDA graph of their own."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generators() -> tuple[torch.Generator, ...]:
    """The default of each GPU. There are none until torch first uses one."""
    return tuple(torch.cuda.default_generators)


def library_settings() -> tuple[object, ...]:
    """Those that choose PyTorch's kernels, which a CUDA graph then keeps."""
    return tuple([read() for read in internals.GPU_LIBRARY_SETTINGS])


class Workspace:
    """Shared by the programs of one thread and stream, which run in turn. It lives as long as any of them."""

    def __init__(self) -> None:
        self.memory: Tensor | None = None
        self.size = self.address = 0
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = (
            weakref.WeakSet()
        )  # PyTorch's, which share a pool


_workspaces: weakref.WeakValueDictionary[tuple[int, int, int], Workspace] = weakref.WeakValueDictionary()


def workspace(ordinal: int, stream: int, size: int) -> tuple[Workspace, int, Tensor | None]:
    """Its keeper, address and tensor. `stream` is the current one, to which the allocator ties the memory."""
    key = threading.get_ident(), ordinal, stream
    if (found := _workspaces.get(key)) is None:
        found = _workspaces[key] = Workspace()
    if found.size < size:
        found.memory, found.size = None, 0  # so that its block can be part of the new one
        with internals.plain_torch():
            found.memory = torch.empty(size + -size % _GRAIN, dtype=torch.uint8, device=f"cuda:{ordinal}")
            found.size, found.address = found.memory.numel(), found.memory.data_ptr()
    return found, found.address, found.memory


def release_workspaces() -> bool:
    """Gives this thread's back to PyTorch, until a program next runs. False if it had none."""
    held = [x for key, x in list(_workspaces.items()) if key[0] == threading.get_ident() and x.size]
    for each in held:
        each.memory, each.size = None, 0
    return bool(held)


def is_half_full() -> bool:
    allowed = torch.cuda.mem_get_info()[1] * torch.cuda.get_per_process_memory_fraction()
    return bool(2 * torch.cuda.max_memory_allocated() > allowed)
