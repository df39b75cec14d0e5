"""What to do about each cause of a break. docs/capture.md lists the causes."""

_BY_PHRASE = {
    "needs a value that the step computes": (
        "Read it after the step's last tensor operation, or return the tensor. "
        "Branch with torch.where, and select by multiplying by a mask."
    ),
    "hands out a tensor's memory": "Move this out of the step, or after its last tensor operation.",
    "needs the values of tensors": "Copy and save outside the step. Join tensors with torch.stack.",
    "a view whose dtype": "View it as a dtype of the same size, and use shifts and masks.",
    "cannot be recorded": (
        "Use dense, real, plain tensors and PyTorch's own operators here, or move the call out of the step."
    ),
    "reads tensors directly": "Call it after the step's last tensor operation, or outside the step.",
    "another thread needs": "Hand tensors to other threads last, or do their work on this one.",
    "another thread is recording": "Call compiled steps from one thread.",
    "handler runs": "Nothing: it happens only when a signal comes.",
    "moved to shared memory": "Share it before training.",
    "a check of values fails": "Correct the values: eager raises here too.",
    "breaks too often": "Remove the other breaks. An optimizer that tests its own progress has many.",
    "faster than recording": "Remove its breaks and delegated operators. It is tried again now and then.",
    "being timed": "Nothing: a few calls run eagerly now and then, and the faster way stays.",
    "a check of values needs": "Check the tensor before it is sent.",
    "was called from outside Python": "Call the Python function, not its TorchScript or C++ form.",
    "pending mutation": "Nothing: it happens only while the optimizer has no state.",
    "shared with NumPy": "Clone that tensor once, before training.",
    "out of range": "Correct the index: eager raises here too.",
    "too many pieces": "Work on the whole tensor, not on one slice at a time.",
    "forks": "Compile the body of the loop over the DataLoader, and leave the loop outside.",
    "size limit": "Compile the body of the step's loop, and leave the loop outside.",
    "has dropped": "Compile the body of the step's loop, and leave the loop outside.",
    "does not repeat": "Remove what is listed under Recompiles, or pad batches to a few sizes.",
    "WHOLESTEP_DISABLE": "Unset it.",
    "DistributedDataParallel": "See docs/distributed.md.",
    "other ranks": "Drop find_unused_parameters, or use zero_grad(set_to_none=False).",
    "a collective's": "Write to that tensor through the same view that the collective was given.",
    "is on a GPU": "Export the step on the CPU.",
    "FSDP": "See docs/distributed.md.",
    "runs eagerly, because": "Call the step outside that context.",
}

DELEGATED = "It stays in the graph, but nothing fuses with it. docs/operators.md lists the native operators."
FAILED_BUILD = "Run python -m wholestep doctor."
NO_REPLAY = "Only a very small step gains much from skipping its Python. See docs/replay.md."
STORED_GRADIENTS = (
    "If nothing reads .grad afterwards, call zero_grad() after step(), and they need not be stored."
)


def for_break(reason: str) -> str:
    return next((advice for phrase, advice in _BY_PHRASE.items() if phrase in reason), "See docs/capture.md.")
