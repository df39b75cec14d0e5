"""What to do about the findings that are not breaks. A break's advice comes with its reason."""

DELEGATED = "It stays in the graph, but nothing fuses with it. docs/operators.md lists the native operators."
FAILED_BUILD = "Run python -m wholestep doctor."
NO_REPLAY = "Only a very small step gains much from skipping its Python. See docs/replay.md."
STORED_GRADIENTS = (
    "If nothing reads .grad afterwards, call zero_grad() after step(), and they need not be stored."
)
