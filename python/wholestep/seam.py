"""Hands the core the Python objects that it calls, a table for each subsystem. _core.pyi has their types."""

import logging
import operator
import os

import torch
from torch import Tensor

from wholestep import _core, compiled, ir, replay
from wholestep import torch_internals as internals
from wholestep.backends import cuda, cuda_delegates, onednn, running
from wholestep.capture import (
    autograd,
    calls,
    causes,
    checkpoint_storage,
    extensions,
    fast_paths,
    forking,
    gpu_attention,
    gpu_settings,
    learn,
    modes,
    optimizers,
    packing,
    reports,
    signals,
    sparse,
    threads,
)
from wholestep.capture.learn import delegates, resizing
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


def _bind_torch() -> None:
    methods = ("copy_", "fill_", "detach", "item", "untyped_storage", "is_neg", "is_conj", "is_inference")
    functions = (
        "add where empty_strided is_grad_enabled is_inference_mode_enabled get_default_dtype get_num_threads"
    )
    _core.bind_torch(
        **internals.TORCH_TABLE,
        **{name: getattr(Tensor, name) for name in methods},
        **{name: getattr(torch, name) for name in functions.split()},
        Tensor=Tensor,
        get_data=vars(Tensor.__base__)["data"].__get__,
        Parameter=torch.nn.Parameter,
        Generator=torch.Generator,
        Device=torch.device,
        dtypes=tuple(ir.DTYPES),
        complex_dtypes=(torch.complex64, torch.complex128),
        singleton_types=(type(None), bool, type(Ellipsis), torch.dtype, torch.layout, torch.memory_format),
        Size=torch.Size,
        default_generator=torch.default_generator,
        plain_empty_strided=internals.plain_torch()(torch.empty_strided),
    )
    _core.bind_builtins(
        setattr=setattr,
        delitem=operator.delitem,
        id=id,
        len=len,
        truth=operator.truth,
        conversions={Tensor.item: None, Tensor.__bool__: bool, Tensor.__float__: float, Tensor.__int__: int},
        number_operators={name: getattr(operator, name) for name in "add sub mul eq ne lt le".split()},
    )


def _bind_recording() -> None:
    _core.bind_storages(
        is_private=checkpoint_storage.is_private,
        is_unshared=internals.is_unshared,
        may_be_frozen_leaf=internals.may_be_frozen_leaf,
        dropped_bytes=internals.dropped_bytes,
        align=checkpoint_storage.align,
        private_copy=running.private_copy,
    )
    _core.bind_modes(
        **internals.MODES_TABLE,
        function_mode=modes.FUNCTION_MODE,
        dispatch_mode=modes.DISPATCH_MODE,
        remove_modes=modes.remove,
        remove_dispatch_mode=modes.remove_dispatch_mode,
    )
    _core.bind_learning(
        classify=calls.classify,
        settings_of=calls.SETTINGS,
        learn=learn.learn,
        replacement_of=lambda operator, args, kwargs: (
            gpu_attention.replacement_of(operator, args) or sparse.replacement_of(operator, args, kwargs)
        ),
        is_followed=sparse.is_followed,
        may_read_unseen=learn.may_read_unseen,
        Resizable=resizing.Resizable,
        same_leaves=resizing.same_leaves,
        record_collective=collectives.record_call,
        validation_failure=reports.validation_failure,
        true_tensor=reports.VALID,
        lengths_in=packing.lengths_in,
        plan_sequence=packing.plan_sequence,
    )
    placeholder_node = internals.derive_node_class(
        autograd.Wholestep, _core.as_method(_core.placeholder_backward)
    )
    _core.unwind_iteratively(placeholder_node)
    _core.bind_autograd(
        **internals.AUTOGRAD_TABLE,
        PlaceholderNode=placeholder_node,
        apply_placeholder=internals.bare_apply(autograd.Wholestep),
        run_autograd=autograd.run_autograd,
        plain_gradient=autograd.plain_gradient,
        twin_of=internals.twin_of,
        is_batched=internals.is_batched,
        batched_backward=autograd.batched_backward,
        wanted_inputs=autograd.wanted_inputs,
    )
    _core.bind_reports(locate=reports.locate, locate_break=causes.locate_break, refuse=reports.refuse)


def _bind_running() -> None:
    _core.bind_running(
        interpret=running.interpret,
        evaluate=running.evaluate,
        run_delegate=running.run_delegate,
        Operand=delegates.Operand,
        kernel_ranges=kernels.profiler_ranges,
    )
    _core.bind_gpu(
        **internals.GPU_TABLE,
        open_cuda=cuda.is_usable,
        synchronize=torch.cuda.synchronize,
        gpu_generators=cuda.generators,
        gpu_settings=cuda.settings,
        gpu_workspace=cuda.workspace,
        make_gpu_room=cuda.release_workspaces,
        is_gpu_half_full=cuda.is_half_full,
        GpuMemory=cuda.GpuMemory,
        GpuDelegation=cuda_delegates.Delegation,
        FirstRun=first_run.FirstRun,
        OutOfMemoryError=torch.OutOfMemoryError,
    )
    _core.bind_step(
        obstacle=compiled.obstacle,
        must_be_reproducible=compiled.must_be_reproducible,
        announce_build=progress.announce_build,
        report_build=reports.report_build,
        orphans=compiled.CompiledFunction(Tensor.backward),
        interrupt_threads=threads.interrupt_others,
        start_waiting=threads.start_waiting,
        stop_waiting=threads.stop_waiting,
        wrap_signal_handlers=signals.wrap_handlers,
        unwrap_signal_handlers=signals.unwrap_handlers,
    )


def install() -> None:
    _bind_torch()
    _bind_recording()
    _bind_running()
    replay.install()
    _core.start()
    for module in (
        optimizers,
        checkpoint_storage,
        wrappers,
        forking,
        threads,
        signals,
        extensions,
        gpu_attention,
        gpu_settings,
        fast_paths,
    ):
        module.install()
    _choose_onednn()
