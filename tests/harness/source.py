"""The product's source, parsed."""

import ast
import functools

from tests.harness.manual import ROOT


@functools.cache
def modules():
    """Each file's syntax tree, by its path."""
    paths = (path for folder in ("api", "trainer", "operator", "cli") for path in (ROOT / folder).rglob("*.py"))
    return {path: ast.parse(path.read_text()) for path in sorted(paths)}
