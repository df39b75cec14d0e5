/* Every reason for a break, or for a call that runs eagerly, with what the user can do about it. Python reads
 * the table as `_core.REASONS`. In a text, {} stands for the call's name and {cause} for what Python finds
 * out. */
#pragma once

/* clang-format off */
#define WS_REASONS(X) /* name, text, advice */ \
    X(NEEDS_VALUE, "{} needs a value that the step computes", \
      "Read it after the step's last tensor operation, or return the tensor. " \
      "Branch with torch.where, and select by multiplying by a mask.") \
    X(EXPOSES_MEMORY, "{} hands out a tensor's memory", \
      "Move this out of the step, or after its last tensor operation.") \
    X(SERIALISES, "{} needs the values of tensors", \
      "Copy and save outside the step. Join tensors with torch.stack.") \
    X(UNRECORDABLE, "{} cannot be recorded, because {cause}", \
      "Use dense, plain tensors and PyTorch's own operators here, or move the call out of the step.") \
    X(ALIASED_MEMORY, "{} uses memory that the step has written through a view whose dtype has another " \
      "size, or through DLPack", "View it as a dtype of the same size, and use shifts and masks.") \
    X(UNSEEN_CALLER, "{} was called from outside Python", \
      "Call the Python function, not its TorchScript or C++ form.") \
    X(EXTENSION, "{} is C code that reads tensors directly", \
      "Call it after the step's last tensor operation, or outside the step.") \
    X(GPU_SETTING, "{} changes how the GPU computes what follows", "Set it once, outside the step.") \
    X(LATE_STATE, "optimizer state must be created for a tensor that has a pending mutation", \
      "Nothing: it happens only while the optimizer has no state.") \
    X(SHARED_WRITE, "a write to memory that is shared with NumPy, a file or another process", \
      "Clone that tensor once, before training.") \
    X(BAD_INDEX, "an index is out of range", "Correct the index: eager raises here too.") \
    X(FAILED_CHECK, "a check of values fails", "Correct the values: eager raises here too.") \
    X(TOO_MANY_PIECES, "one storage was used in too many pieces", \
      "Work on the whole tensor, not on one slice at a time.") \
    X(TOO_MANY_NODES, "the graph reached its size limit", WS_COMPILE_THE_BODY) \
    X(TOO_MUCH_DROPPED, "the graph holds too many tensors that the step has dropped", WS_COMPILE_THE_BODY) \
    X(FORK, "the process forks", WS_COMPILE_THE_BODY) \
    X(SIGNAL, "a signal's handler runs", "Nothing: it happens only when a signal comes.") \
    X(OTHER_THREAD, "another thread needs a tensor that the step is using", \
      "Hand tensors to other threads last, or do their work on this one.") \
    X(STORAGE_MOVES, "a storage is moved to shared memory", "Share it before training.") \
    X(ALIASED_MESSAGE, "a collective's tensor was written through another dtype or storage", \
      "Write to that tensor through the same view that the collective was given.") \
    X(CHECK_NEEDS_RANKS, "a check of values needs what other ranks send", \
      "Check the tensor before it is sent.") \
    X(UNUSED_PARAMETER, "whether an unused parameter gets a gradient depends on the other ranks", \
      "Drop find_unused_parameters, or use zero_grad(set_to_none=False).") \
    X(REST_IS_EAGER, "the rest of the step runs eagerly, because {cause}", "See docs/distributed.md.") \
    X(TOO_MANY_BREAKS, "the rest of the call ran eagerly, since it breaks too often to gain", \
      "Remove the other breaks. An optimizer that tests its own progress has many.") \
    X(EAGER_CONTEXT, "the step runs eagerly, because {cause}", "Call the step outside that context.") \
    X(EAGER_SHARDED, "the step runs eagerly, because FSDP is in use", "See docs/distributed.md.") \
    X(EAGER_BUSY, "ran eagerly, since another thread is recording a step", \
      "Call compiled steps from one thread.") \
    X(EAGER_DISABLED, "ran eagerly, since WHOLESTEP_DISABLE is 1", "Unset it.") \
    X(EAGER_UNREPEATED, "ran eagerly, since its graph does not repeat often enough to repay compiling", \
      "Remove what is listed under Recompiles.") \
    X(EAGER_FASTER, "ran eagerly, since that is faster than recording it", \
      "Remove its breaks and delegated operators. It is tried again now and then.") \
    X(EAGER_TRIAL, "ran eagerly, since it is being timed against recording", \
      "Nothing: a few calls run eagerly now and then, and the faster way stays.")

#define WS_COMPILE_THE_BODY "Compile the body of the step's loop, and leave the loop outside."

#define WS_REASON_NAME(name, text, advice) WS_##name,
typedef enum { WS_NO_REASON, WS_REASONS(WS_REASON_NAME) } ws_reason;
/* clang-format on */
