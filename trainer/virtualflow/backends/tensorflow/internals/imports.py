"""Notices that the script has imported a module, for which Python has no hook."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast


def when_imported(name: str, listener: Callable[[ModuleType], None]) -> None:
    """Calls `listener` with a top-level module once that has been imported from `sys.path`, or now if it has been."""

    class ImportWatcher:
        """A finder that lets the usual one find the module, and calls the listener once the module has run."""

        def find_spec(self, wanted: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
            spec: Any = importlib.machinery.PathFinder.find_spec(wanted, path) if wanted == name else None
            if not (spec and spec.loader):
                return None
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                listener(module)

            spec.loader.exec_module = exec_module
            return cast(importlib.machinery.ModuleSpec, spec)

    if name in sys.modules:
        listener(sys.modules[name])
    else:
        sys.meta_path.insert(0, ImportWatcher())
