"""tools/layers.py, which `make lint` runs."""

import runpy
from pathlib import Path

import pytest

faults = runpy.run_path(str(Path(__file__).parents[3] / "tools" / "layers.py"))["faults"]
CIRCLE = {f"ir/m{i}.c": f'#include "ir/m{(i + 1) % 5}.h"' for i in range(5)}


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"capture/flush/a.c": '#include "replay/replay.h"'}, "replay is not beneath capture/flush"),
        ({"optim/a.c": '#include "autograd/b.h"'}, "autograd is not beneath optim"),
        ({"runtime/a.h": "#include <Python.h>"}, "includes Python.h"),
        ({"elsewhere/a.c": ""}, "is in no layer"),
        (CIRCLE, "5 modules include each other"),
    ],
)
def test_a_fault_is_named(tmp_path, files, fault):
    for name, text in {"module/fine.c": '#include "ir/m0.h"', **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (found,) = faults(tmp_path)
    assert fault in found
