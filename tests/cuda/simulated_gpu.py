"""Importing this, before torch, gives the process two GPUs: torch_gpu.cpp over the doubles of doubles/.

simulated_gpu.py SCRIPT [ARGUMENT ...]    runs a script on them
"""

import contextlib
import ctypes
import os
import runpy
import sys
from pathlib import Path

assert "torch" not in sys.modules
BUILD = Path(__file__).parents[2] / "build/cuda"
os.environ["WHOLESTEP_CACHE_DIR"] = str(BUILD / "cache")  # its images are of no use to a real driver
_DOUBLES = str(BUILD / "tests/cuda/libcuda_doubles.so")
_backend, _library = ctypes.CDLL(BUILD / "tests/cuda/libtorch_gpu.so"), ctypes.CDLL(_DOUBLES)

import torch  # noqa: E402


class _Doubles:
    """The counters and switches of doubles.h."""

    def __getattr__(self, name):
        return ctypes.c_int64.in_dll(_library, f"doubles_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_int64.in_dll(_library, f"doubles_{name}").value = value


doubles = _Doubles()


def _take_over_operators():
    """Those with a CPU kernel must not use their generic one, and these few must not look for CUDA's."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    generic = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    for name in names:
        if has_kernel(name, "CPU") and any(has_kernel(name, key) for key in generic) and "empty" not in name:
            _backend.torch_gpu_take_over(name.encode())
    for name in "copy_", "convolution", "convolution_backward":
        _backend.torch_gpu_take_over(name.encode())


@contextlib.contextmanager
def _device(device):
    previous = _backend.torch_gpu_exchange(torch.cuda._get_device_index(device, optional=True))
    try:
        yield
    finally:
        _backend.torch_gpu_exchange(previous)


def _synchronize(device=None):
    doubles.synchronizations += 1


def _stand_in_for_torch_cuda():
    generators = torch.Generator(), torch.Generator()
    for index, generator in enumerate(generators):
        _backend.torch_gpu_set_generator(index, ctypes.c_void_p(generator._cdata))
    torch.version.cuda = "13.0"
    torch._C._cuda_getCurrentRawStream = lambda index: doubles.stream
    torch._C._cuda_getDevice = lambda: _backend.torch_gpu_exchange(-1)
    torch._C._cuda_isCurrentStreamCapturing = lambda: False
    torch.cuda._initialized = True
    vars(torch.cuda).update(
        default_generators=generators,
        device=_device,
        synchronize=_synchronize,
        is_available=lambda: True,
        is_bf16_supported=lambda *args, **kwargs: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: len(generators),
        get_device_name=lambda device=None: "A simulated GPU",
        get_device_capability=lambda device=None: (8, 0),
    )
    torch.cuda.random.__dict__.update(device_count=torch.cuda.device_count)


_take_over_operators()
_stand_in_for_torch_cuda()

import cuda_operators  # noqa: E402, F401

from wholestep.backends import cuda  # noqa: E402

find_libraries, cuda.libraries = cuda.libraries, lambda: [_DOUBLES] * 4

if __name__ == "__main__":
    sys.argv.pop(0)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(str(Path(sys.argv[0]).resolve()), run_name="__main__")
