"""Hands the core the Python objects that src/capture/torch/host.h names."""

from __future__ import annotations

import logging
import operator
import os

import torch
from torch import Tensor

from wholestep import _core, compiled, ir, replay
from wholestep import torch_internals as internals
from wholestep.backends import cuda, onednn, running
from wholestep.capture import (
    autograd,
    calls,
    causes,
    checkpoint_storage,
    extensions,
    fast_paths,
    forking,
    learn,
    modes,
    optimizers,
    reports,
    signals,
    threads,
)
from wholestep.checking import first_run
from wholestep.distributed import collectives, wrappers
from wholestep.explaining import kernels, progress

_log = logging.getLogger("wholestep")


def _choose_onednn() -> None:
    if (path := onednn.find()) is None:
        _log.info("oneDNN 3 was not found, so all products are generated")
    elif not os.path.isfile(path):
        _log.warning("all products are generated, since there is no oneDNN at %s", path)
    else:
        _core.choose_onednn(path)


def install() -> None:
    singletons = type(None), bool, type(Ellipsis), torch.dtype, torch.layout, torch.memory_format
    placeholder_node = internals.derive_node_class(autograd.Wholestep)
    _core.unwind_iteratively(placeholder_node)
    _core.bind(
        internals.FOR_CAPTURE
        | replay.FOR_CAPTURE
        | {
            "Tensor": Tensor,
            "Parameter": torch.nn.Parameter,
            "Generator": torch.Generator,
            "Device": torch.device,
            "singleton_types": singletons,
            "dtypes": tuple(ir.DTYPES),
            "empty_strided": torch.empty_strided,
            "plain_empty_strided": internals.plain_torch()(torch.empty_strided),
            "add": torch.add,
            "item": Tensor.item,
            "conversions": {
                Tensor.item: None,
                Tensor.__bool__: bool,
                Tensor.__float__: float,
                Tensor.__int__: int,
            },
            "number_operators": {name: getattr(operator, name) for name in "add sub mul eq ne lt le".split()},
            "copy_": Tensor.copy_,
            "fill_": Tensor.fill_,
            "detach": Tensor.detach,
            "untyped_storage": Tensor.untyped_storage,
            "is_neg": Tensor.is_neg,
            "is_inference": Tensor.is_inference,
            "is_inference_mode_enabled": torch.is_inference_mode_enabled,
            "is_unshared": internals.is_unshared,
            "is_private": checkpoint_storage.is_private,
            "align": checkpoint_storage.align,
            "may_be_frozen_leaf": internals.may_be_frozen_leaf,
            "is_grad_enabled": torch.is_grad_enabled,
            "get_default_dtype": torch.get_default_dtype,
            "get_num_threads": torch.get_num_threads,
            "default_generator": torch.default_generator,
            "true_tensor": reports.VALID,
            "setattr": setattr,
            "delitem": operator.delitem,
            "function_mode": modes.FUNCTION_MODE,
            "dispatch_mode": modes.DISPATCH_MODE,
            "remove_modes": modes.remove,
            "PlaceholderNode": placeholder_node,
            "apply_placeholder": internals.bare_apply(autograd.Wholestep),
            "id": id,
            "dropped_bytes": internals.dropped_bytes,
            "plain_gradient": autograd.plain_gradient,
            "twin_of": internals.twin_of,
            "is_batched": internals.is_batched,
            "batched_backward": autograd.batched_backward,
            "run_autograd": autograd.run_autograd,
            "record_collective": collectives.record_call,
            "classify": calls.classify,
            "settings_of": calls.SETTINGS,
            "learn": learn.learn,
            "private_copy": running.private_copy,
            "interpret": running.interpret,
            "evaluate": running.evaluate,
            "run_delegate": running.run_delegate,
            "validation_failure": reports.validation_failure,
            "locate": reports.locate,
            "locate_break": causes.locate_break,
            "refuse": reports.refuse,
            "report_build": reports.report_build,
            "announce_build": progress.announce_build,
            "kernel_ranges": kernels.profiler_ranges,
            "interrupt_threads": threads.interrupt_others,
            "start_waiting": threads.start_waiting,
            "stop_waiting": threads.stop_waiting,
            "wrap_signal_handlers": signals.wrap_handlers,
            "must_be_reproducible": compiled.must_be_reproducible,
            "obstacle": compiled.obstacle,
            "open_cuda": cuda.is_usable,
            "gpu_settings": cuda.settings,
            "gpu_workspace": cuda.workspace,
            "gpu_generators": cuda.generators,
            "GpuMemory": cuda.GpuMemory,
            "FirstRun": first_run.FirstRun,
            "OutOfMemoryError": torch.OutOfMemoryError,
            "synchronize": torch.cuda.synchronize,
            "orphans": compiled.CompiledFunction(Tensor.backward),
        }
    )
    optimizers.install()
    checkpoint_storage.install()
    wrappers.install()
    for module in (forking, threads, signals, extensions, fast_paths):
        module.install()
    _choose_onednn()
