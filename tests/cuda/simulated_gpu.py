"""Importing this, before torch, gives the process two GPUs: torch/gpu.cpp over the doubles of doubles/.

simulated_gpu.py SCRIPT [ARGUMENT ...]    runs a script on them
"""

import contextlib
import ctypes
import importlib.util
import os
import runpy
import sys
import types
from pathlib import Path

assert "torch" not in sys.modules
BUILD = Path(__file__).parents[2] / os.environ.get("WHOLESTEP_DOUBLES", "build/cuda")
os.environ["WHOLESTEP_CACHE_DIR"] = str(BUILD / "cache")  # its images are of no use to a real driver
_DOUBLES = str(BUILD / "tests/cuda/libcuda_doubles.so")
for _real in Path(importlib.util.find_spec("torch").origin).parent.glob("lib/libtorch_cuda.so"):
    ctypes.CDLL(_real)  # first, so that what it registers is replaced
_backend, _library = ctypes.CDLL(BUILD / "tests/cuda/libtorch_gpu.so"), ctypes.CDLL(_DOUBLES)

import torch  # noqa: E402


class _Doubles:
    """The counters and switches of doubles.h."""

    def __getattr__(self, name):
        if name.endswith(("kernels", "gemms", "assertions")):  # counted as they run
            _library.doubles_finish()
        return ctypes.c_int64.in_dll(_library, f"doubles_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_int64.in_dll(_library, f"doubles_{name}").value = value


doubles = _Doubles()
_ALLOCATING = "aten::empty.memory_format", "aten::empty_strided"
_MEMORY = 16 << 30


def _take_over_operators():
    """None may use a real CUDA kernel, nor a generic one if it has the CPU's."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    generic = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or name in _ALLOCATING:
            continue
        on_host = has_kernel(name, "CPU")
        if (torch.version.cuda and has_kernel(name, "CUDA")) or (
            on_host and any(has_kernel(name, key) for key in generic)
        ):
            _backend.torch_gpu_take_over(name.encode(), on_host)
    for name in "copy_", "convolution", "convolution_backward":
        _backend.torch_gpu_take_over(name.encode(), True)


class _Device:
    def __init__(self, device):
        self.idx = torch.cuda._get_device_index(device, optional=True)

    def __enter__(self):
        self._previous = _backend.torch_gpu_exchange(self.idx)

    def __exit__(self, *_):
        _backend.torch_gpu_exchange(self._previous)


def _synchronize(device=None):
    _library.doubles_finish()
    doubles.synchronizations += 1


class _Stream:
    def __init__(self, stream_ptr=None, device=None):
        self.cuda_stream = id(self) if stream_ptr is None else stream_ptr

    def wait_stream(self, stream):
        """The doubles have one queue."""


@contextlib.contextmanager
def _stream(stream):
    previous, doubles.stream = doubles.stream, stream.cuda_stream
    try:
        yield
    finally:
        doubles.stream = previous


def _is_capturing():
    return bool(_library.doubles_is_capturing() & 1)


class _Graph:
    """With the rules of torch's own, of this version."""

    _is_lazy = torch.__version__ >= "2.14"
    _delete = _backend.torch_gpu_delete_graph
    _backend.torch_gpu_new_graph.restype = ctypes.c_void_p

    def __init__(self):
        self._graph = ctypes.c_void_p(_backend.torch_gpu_new_graph(self._is_lazy))

    def __del__(self):
        self._delete(self._graph)

    def _register(self, generator):
        assert not _is_capturing()
        _backend.torch_gpu_register_generator(self._graph, ctypes.c_void_p(generator._cdata))

    def register_generator_state(self, generator):
        assert not self._is_lazy, "it would warn"
        self._register(generator)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert capture_error_mode != "global", "it would forbid other threads to allocate"
        if doubles.no_capture or not doubles.stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._register(torch.cuda.default_generators[torch.cuda.current_device()])
        self._pool = pool
        _backend.torch_gpu_begin_capture(self._graph)

    def capture_end(self):
        if not _backend.torch_gpu_end_capture(self._graph) & 1:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def pool(self):
        return self._pool

    def replay(self):
        _backend.torch_gpu_launch_graph(self._graph)


def _limit_memory(fraction, device=None):
    doubles.memory_limit = 0 if fraction == 1 else round(fraction * _MEMORY)


def _stand_in_for_torch_cuda():
    generators = torch.Generator("cuda:0"), torch.Generator("cuda:1")
    for index, generator in enumerate(generators):
        _backend.torch_gpu_set_generator(index, ctypes.c_void_p(generator._cdata))
    private = {
        "_cuda_getCurrentRawStream": lambda index: doubles.stream,
        "_cuda_getDevice": lambda: _backend.torch_gpu_exchange(-1),
        "_cuda_isCurrentStreamCapturing": _is_capturing,
        "_cuda_endAllocateToPool": lambda index, pool: None,
    }
    assert not torch.version.cuda or private.keys() <= vars(torch._C).keys()
    vars(torch._C).update(private)
    torch.version.cuda = torch.version.cuda or "13.0"
    torch.cuda._initialized = True
    public = {
        "default_generators": generators,
        "device": _Device,
        "synchronize": _synchronize,
        "is_available": lambda: True,
        "get_device_properties": lambda device=None: types.SimpleNamespace(major=8, minor=0),
        "is_current_stream_capturing": _is_capturing,
        "CUDAGraph": _Graph,
        "graph_pool_handle": object,
        "Stream": _Stream,
        "ExternalStream": _Stream,
        "stream": _stream,
        "current_stream": lambda device=None: _Stream(doubles.stream),
        "set_sync_debug_mode": lambda mode: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (_MEMORY - doubles.allocated_bytes, _MEMORY),
        "memory_reserved": lambda device=None: doubles.allocated_bytes,
        "get_per_process_memory_fraction": lambda device=None: doubles.memory_limit / _MEMORY or 1.0,
        "max_memory_allocated": lambda device=None: doubles.peak_bytes,
        "max_memory_reserved": lambda device=None: doubles.peak_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(
            doubles, "peak_bytes", doubles.allocated_bytes
        ),
        "set_per_process_memory_fraction": _limit_memory,
        "device_count": lambda: len(generators),
        "get_device_name": lambda device=None: "A simulated GPU",
        "get_device_capability": lambda device=None: (8, 0),
    }
    assert public.keys() <= vars(torch.cuda).keys()
    vars(torch.cuda).update(public)
    torch.cuda.random.__dict__.update(device_count=torch.cuda.device_count)


_take_over_operators()
_backend.torch_gpu_choose_attention()
_stand_in_for_torch_cuda()

import cuda_attention  # noqa: E402, F401
import cuda_operators  # noqa: E402, F401

from wholestep.backends import cuda  # noqa: E402

find_libraries, cuda.libraries = cuda.libraries, lambda: [_DOUBLES] * 4

if __name__ == "__main__":
    sys.argv.pop(0)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(str(Path(sys.argv[0]).resolve()), run_name="__main__")
