"""Rules on the source that import-linter cannot hold."""

import ast
import subprocess
import sys
import tomllib

import pytest

from tests.harness.manual import ROOT
from tests.harness.source import modules


def test_importing_the_whole_core_imports_no_framework():
    """import-linter follows neither the `__init__.py` that an import runs on its way, nor other packages' imports."""
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [core] = [each["source_modules"] for each in contracts if each["name"] == "The trainer's core knows no framework"]
    paths = (path.relative_to(ROOT / "trainer") for path in modules() if path.is_relative_to(ROOT / "trainer"))
    names = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths]
    names = [name for name in names if name.startswith(tuple(core))]
    script = f"import sys, {', '.join(names)}; print(*sys.modules)"

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)

    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert loaded >= set(core) and not loaded & {"tensorflow", "keras"}


@pytest.mark.parametrize(("folder", "above"), [("testbed", {"benchmarks", "tests"}), ("benchmarks", {"tests"})])
def test_tests_benchmarks_and_the_testbed_import_one_way(folder, above):
    imports = {
        (str(path.relative_to(ROOT)), (getattr(node, "module", None) or alias.name).split(".")[0])
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert imports and {(path, package) for path, package in imports if package in above} == set()
