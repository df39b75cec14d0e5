"""Finds oneDNN 3, which the core opens at run time."""

import importlib.metadata
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_SONAME = "libdnnl.so.3"
_WHEEL = "onednn-cpu-gomp"


def find() -> str | None:
    """The library's path: `WHOLESTEP_ONEDNN`, else the wheel's, else the system's.

    The variable is returned unchecked, so that a wrong path is reported instead of passed over. Setting it
    to nothing turns oneDNN off.
    """
    if (chosen := os.environ.get("WHOLESTEP_ONEDNN")) is not None:
        return chosen or None
    return next((os.path.abspath(path) for path in _candidates() if os.path.isfile(path)), None)


def _candidates() -> Iterator[Path]:
    # The wheel installs outside site-packages, where only its own list of files leads.
    for wheel in importlib.metadata.distributions(name=_WHEEL):
        yield from (Path(str(file.locate())) for file in wheel.files or () if file.name == _SONAME)
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    for prefix in (sys.prefix, "/usr/local", "/usr"):
        folders += [f"{prefix}/lib/{multiarch}", f"{prefix}/lib64", f"{prefix}/lib"]
    # A relative folder would load code from the working folder, which may be anybody's.
    yield from (Path(folder, _SONAME) for folder in folders if os.path.isabs(folder))
