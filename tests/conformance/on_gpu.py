"""Moves the cases to a GPU without changing them: what they and their modules create is created there.

`torch.set_default_device` would do that with a function mode, under which a step runs eagerly.
"""

import functools
import os
import sys
import warnings
from pathlib import Path

import models
import torch

_FACTORIES = (
    "arange as_tensor empty empty_strided eye full linspace logspace ones rand randint randn randperm tensor "
    "tril_indices triu_indices zeros"
).split()
_PLACED = str(Path(__file__).parent / "cases"), str(Path(__file__).parent / "models.py")
_HOST = models.device
_LIBRARIES = "torch.nn.modules.", "transformers."

# Eager has no one answer to these on a GPU: its multi-tensor kernel updates both entries at once.
RACING = {"optimizers.a_parameter_listed_twice_is_updated_twice"}
# Eager raises for these, which use NumPy, other processes or tensors that they leave on the host.
FOR_THE_CPU = {
    "aliasing.intermediates_stashed_on_self_are_real_tensors_afterwards",
    "aliasing.outputs_of_earlier_calls_stay_intact",
    "aliasing.tensors_share_memory_with_numpy_arrays",
    "changing.per_sample_gradients_from_hooks_are_clipped_and_noised",
    "changing.weights_lie_at_odd_addresses_as_in_a_mapped_checkpoint",
    "escapes.a_signal_handler_saves_the_gradients",
    "escapes.the_loss_is_sent_through_a_multiprocessing_queue",
}
if os.environ.get("WHOLESTEP_REAL_GPU") != "1":  # the simulated one lacks their operators
    FOR_THE_CPU |= {
        "applications.lstm_language_model_carries_its_hidden_state",
        "escapes.an_encoder_in_eval_mode_is_pooled_over_padded_rows",
        "optimizers.sparse_gradients_touch_only_the_rows_that_were_looked_up",
    }
else:  # eager fails an assertion on the device, which ends the process's use of CUDA
    FOR_THE_CPU |= {
        "errors.a_class_index_is_out_of_range_on_a_warm_call",
        "errors.an_embedding_index_is_out_of_range_on_a_warm_call",
        "escapes.a_failed_call_leaves_the_carried_state_alone",
        "escapes.logging_the_loss_does_not_swallow_an_earlier_error",
    }


def _placing(factory):
    @functools.wraps(factory)
    def placed(*args, **kwargs):
        caller = sys._getframe(1)
        ours = caller.f_code.co_filename.startswith(_PLACED) or caller.f_globals["__name__"].startswith(
            _LIBRARIES
        )
        if ours and kwargs.get("device") is None:
            kwargs["device"] = "cuda"
        return factory(*args, **kwargs)

    return placed


def move_cases():
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("device") is _HOST:
            module.device = torch.device("cuda")
    for name in _FACTORIES:
        setattr(torch, name, _placing(getattr(torch, name)))
    torch.backends.cudnn.allow_tf32 = False  # the cases' tolerances are float32's
    warnings.filterwarnings("error", "wholestep: (PyTorch will run|this step launches)")
