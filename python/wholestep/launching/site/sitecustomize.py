"""Python imports this before the script of `python -m wholestep run`.

It undoes its own arrival, and has a block of `auto` begin once torch has been imported. Until then the script
may set torch's environment, as it could without us.
"""

import atexit
import gc
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _TorchWatcher:
    def __init__(self, page: str | None) -> None:
        self._page, self._process = page, os.getpid()
        self._is_looking = False
        self._script: Any = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        loader: Any = spec and spec.loader

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            collects = gc.isenabled()
            gc.disable()  # imports make no garbage, and not looking for any saves what ours costs
            try:
                loader.exec_module(module)
                sys.meta_path.remove(self)
                self._script = importlib.import_module("wholestep.launching.script").Script(self._page)
            finally:
                if collects:
                    gc.enable()

        if loader:
            loader.exec_module = exec_module
        return spec

    def finish(self) -> None:
        if os.getpid() != self._process:
            return
        if self._script:
            self._script.finish()
        elif self._page:
            with open(self._page, "w", encoding="utf-8") as page:
                page.write("<!doctype html>\n<title>wholestep</title>\nThe script did not import torch.\n")


def _start() -> None:
    path, page = json.loads(os.environ.pop("WHOLESTEP_RUN"))
    if path is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = path
    sys.path.remove(os.path.dirname(__file__))
    watcher = _TorchWatcher(page)
    sys.meta_path.insert(0, watcher)
    atexit.register(watcher.finish)
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this hid
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


_start()
