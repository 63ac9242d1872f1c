"""Makes the tests' processes start about a third sooner. Python runs this file when its folder is on PYTHONPATH.

Importing a framework makes millions of objects that live for good, and the collector would scan them again and again.
"""

import contextlib
import gc
import sys


class ImportWatcher:
    """Is asked about each import, and finds no module itself."""

    def find_spec(self, name, path, target=None):
        if name == "virtualflow.core.runtime":  # The framework has been imported, and the script has yet to begin.
            gc.freeze()
            gc.set_threshold(10_000)
        if name == "virtualflow_cli.local.controller":
            with contextlib.suppress(
                ImportError
            ):  # An earlier release has no warm processes, and a pod lacks the module.
                __import__("shared_starts").install()
        if name == "matplotlib" and is_being_imported("keras"):
            raise ModuleNotFoundError("Keras wants Matplotlib only for plots, which no test draws.", name=name)


def is_being_imported(name):
    return name in sys.modules and getattr(sys.modules[name].__spec__, "_initializing", False)


gc.set_threshold(200_000)
sys.meta_path.insert(0, ImportWatcher())
