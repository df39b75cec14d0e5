"""The folder that holds a saved step."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from wholestep import _core
from wholestep.exporting.regions import bytes_of

GRAPH, STATE = "graph.txt", "state.safetensors"
_HEADER_START = b"/* A step exported by wholestep."


def _checksum(tensors: Iterable[Tensor]) -> str:
    """src/export/project/storage.in computes the same."""
    return str(sum(zlib.crc32(bytes_of(tensor)) for tensor in tensors) % 2**32)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _holds_a_step(folder: Path) -> bool:
    return (folder / GRAPH).is_file() and read_graph(folder).startswith(b"wholestep graph ")


def _sources_in(folder: Path) -> set[str]:
    """The C files of an export, known by their include guard, so that a user's renamed copy is not one."""
    texts = {path.stem: path.read_bytes() for path in folder.glob("*.h") if path.is_file()}
    return {
        name + suffix
        for name, text in texts.items()
        if text.startswith(_HEADER_START) and os.fsencode(f"#define {name.upper()}_H") in text
        for suffix in (".h", ".c")
    }


def write(
    folder: str | os.PathLike[str], graph: bytes, state: dict[str, Tensor], project: Mapping[str, bytes]
) -> None:
    """Builds it alongside, then swaps it in. Other files in an earlier export are moved to the new one."""
    import safetensors.torch

    target = Path(folder).expanduser().resolve()
    if target.exists() and any(target.iterdir()) and not _holds_a_step(target):
        raise FileExistsError(f"{folder} is not empty, and holds no saved step")
    if Path.cwd() == target:
        raise ValueError(f"{folder} is the working directory, which cannot be swapped for a new one")
    target.parent.mkdir(parents=True, exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=".wholestep-", dir=target.parent))
    draft = workspace / target.name
    try:
        draft.mkdir()
        for name, contents in {GRAPH: graph, **project}.items():
            (draft / name).write_bytes(contents)
        safetensors.torch.save_file(state, draft / STATE, {"checksum": _checksum(state.values())})
        shutil.copymode(draft / GRAPH, draft / STATE)
        for path in (*draft.iterdir(), draft):
            _sync(path)
    except BaseException:
        shutil.rmtree(workspace)
        raise
    try:
        _swap(draft, target)
    except OSError:  # after an interrupt, the workspace might hold the user's files
        shutil.rmtree(workspace)
        raise
    outdated = _sources_in(draft)
    for path in list(draft.glob("*")):
        if path.name not in outdated and not os.path.lexists(target / path.name):
            path.rename(target / path.name)
    _sync(target.parent)
    shutil.rmtree(workspace)


def _swap(draft: Path, target: Path) -> None:
    if target.exists():
        shutil.copymode(target, draft)
        _core.exchange(bytes(draft), bytes(target))
    else:
        draft.rename(target)


def _file(folder: str | os.PathLike[str], name: str) -> Path:
    path = Path(folder, name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no saved step: there is no file {path}")
    return path


def read_graph(folder: str | os.PathLike[str]) -> bytes:
    """As it was saved, whatever an editor did to its start, its end and its line ends."""
    with _file(folder, GRAPH).open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(_core.MOST_FILE_BYTES + 1)  # enough for the reader to refuse it
    return f"{text.rstrip()}\n".encode(errors="surrogateescape")


def read_state(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    import safetensors

    try:
        with safetensors.safe_open(_file(folder, STATE), "pt") as file:
            checksum = (file.metadata() or {}).get("checksum")
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated, or is not safetensors ({error})") from None
    if checksum is not None and checksum != _checksum(state.values()):
        raise ValueError("it has been edited or damaged: its checksum does not match")
    return state
