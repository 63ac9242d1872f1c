import importlib
import sys

from virtualflow.backends.tensorflow.internals import imports


def test_a_listener_hears_of_a_module_once_it_has_run_whichever_comes_first(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    heard = []
    imports.when_imported("imported_late", lambda module: heard.append(module.VALUE))
    assert heard == []

    importlib.import_module("imported_late")
    imports.when_imported("imported_late", lambda module: heard.append(-module.VALUE))
    assert heard == [3, -3]
