"""Compiles the C sources and the vector prelude for macOS on Apple silicon, with the headers that Zig ships.

Nothing is linked or run. The extension is compiled against the headers of this Python.
"""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COMPILER = [
    sys.executable,
    "-m",
    "ziglang",
    "cc",
    "-target",
    "aarch64-macos",
    "-std=gnu11",
    "-Wall",
    "-Werror",
]


def main() -> int:
    sources = [
        *Path("src").rglob("*.c"),
        *map(Path("src/kernels/cpu/prelude").joinpath, ("doubles.h", "narrow.h")),
    ]
    options = ["-Isrc", "-isystem", sysconfig.get_path("include"), "-O0", "-g0", "-c", "-xc"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile(source: Path) -> int:
            return subprocess.call([*COMPILER, *options, source, "-o", Path(folder, "_".join(source.parts))])

        return any(list(pool.map(compile, sources)))


if __name__ == "__main__":
    sys.exit(main())
