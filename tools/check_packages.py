"""Builds the source distribution and a repaired wheel in dist/, and runs the demo with each.

Each is installed outside the checkout. Their dependencies are those of the Python that runs this.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = "build", "auditwheel", "patchelf"


def python(*arguments: str | Path, within: Path, packages: Path) -> None:
    environment = os.environ | {
        "PYTHONPATH": str(packages),
        "PATH": f"{packages / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    subprocess.run([sys.executable, *arguments], cwd=within, env=environment, check=True)


def main() -> None:
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tools, built = folder / "tools", folder / "built"
        python("-m", "pip", "install", "--quiet", "--target", tools, *TOOLS, within=folder, packages=tools)
        python("-m", "build", "--outdir", built, ROOT, within=folder, packages=tools)
        python("-m", "auditwheel", "repair", "-w", dist, *built.glob("*.whl"), within=folder, packages=tools)
        shutil.move(next(built.glob("*.tar.gz")), dist)
        demo = shutil.copy(ROOT / "examples/digits_attack.py", folder)
        for package in dist.iterdir():
            target = folder / package.suffix[1:]
            is_installed = f"import wholestep; assert wholestep.__file__.startswith({str(target)!r})"
            install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, package
            for arguments in (install, ("-c", is_installed), ("-m", "wholestep", "doctor"), (demo,)):
                python(*arguments, within=folder, packages=target)
            print(f"{package.name} works")


if __name__ == "__main__":
    main()
