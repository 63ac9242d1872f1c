"""Reads which libraries a script imports before it does anything that could change how they load.

Nothing is run. The reader follows the script from its first line, and into the script's own modules, and stops at the
first statement that it does not know to be harmless. So a process that takes the steps which it has found is in the
state in which a cold start would be at that statement, as far as any library can tell.
"""

import ast
import contextlib
import functools
import importlib.util
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

MAX_OWN_MODULES = 200
_INSTALLED = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}/|/(site|dist)-packages/")
_FLAGS = re.compile(r"-[uBO]+|-[WX].+")
_HARMLESS_CALL = re.compile(
    r"(bool|dict|float|int|len|list|print|range|set|str|tuple|pathlib\.Path|logging\.getLogger|json\.loads"
    r"|os\.(getenv|getpid|getcwd|environ\.get|path\.\w+)|time\.(time|monotonic|perf_counter|process_time)(_ns)?"
    r"|dataclasses\.(dataclass|field)|staticmethod|classmethod|property)"
    r"(\.(parent|resolve|with_name|exists|split|strip|lower))*"
)
_SETTINGS = re.compile("environb?|putenv|unsetenv|.*dotenv.*|.*_dynamo.*")
_IMPORTED_ON_FIRST_USE = {
    "virtualflow": ("(keras|tensorflow)", "virtualflow.backends.tensorflow.public"),
    "virtualflow.torch": ("torch", "torch._dynamo"),  # Making an optimizer imports it.
}
"""For each of our public modules: the framework that goes with it, and what any script that trains imports later."""


class Launch(NamedTuple):
    """A command that runs a script or a module on this very Python."""

    python: list[str]
    """The interpreter and its flags."""
    arguments: list[str]
    """The script, or `-m` and a module, and then the script's own arguments."""
    folder: str
    """The folder that Python puts first in `sys.path`."""

    @classmethod
    def of(cls, program: str, words: Sequence[str], directory: str) -> "Launch | None":
        """Returns None for any other command, such as a shell or the Python of another environment."""
        path, ours = Path(program), Path(sys.executable)
        first = next((index for index, word in enumerate(words) if not _FLAGS.fullmatch(word)), None)
        if path.parent != ours.parent or not path.samefile(ours) or first is None:
            return None
        python, arguments = [program, *words[:first]], list(words[first:])
        if arguments[0] == "-m" and len(arguments) > 1:
            return cls(python, arguments, os.path.realpath(directory))
        script = Path(directory, arguments[0])
        return cls(python, arguments, str(script.resolve().parent)) if script.suffix == ".py" else None


def read_preamble(launch: Launch, directory: str, environment: Mapping[str, str]) -> list[str]:
    """Returns the statements that may be run ahead of the script: imports of libraries, and changes to `environ`."""
    python_path = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    reader = _Reader([launch.folder, *(os.path.join(directory, folder) for folder in python_path)])
    with contextlib.suppress(_Unknown, RecursionError):
        if reader.has_startup_code():
            return []
        if launch.arguments[0] != "-m":
            reader.read(os.path.join(directory, launch.arguments[0]), "")
        elif reader.is_own(name := launch.arguments[1]):
            reader.follow(name, f"{name}.__main__")
    steps = reader.steps
    later = [
        f"import {module}"
        for ours, (framework, module) in _IMPORTED_ON_FIRST_USE.items()
        if f"import {ours}" in steps and imports_any(steps, framework)
    ]
    return steps + later if later and not reader.may_change_settings_later() else steps


def imports_any(steps: Sequence[str], packages: str) -> bool:
    """Returns whether a step imports from a package whose name matches this pattern."""
    return any(re.match(rf"(import|from) {packages}\b", step) for step in steps)


class _Unknown(Exception):
    """The reader cannot tell what the script does next."""


class _Reader:
    """Collects `steps` from the script's own modules, which are those that are not installed."""

    def __init__(self, folders: list[str]) -> None:
        self.steps: list[str] = []
        self.settings: set[tuple[str, int]] = set()
        """The file and line of each step that sets a variable."""
        self._folders = folders
        self._packages: dict[str, str] = {}
        """The package of each file that has been begun."""

    def read(self, path: str, package: str) -> None:
        if path in self._packages:
            return
        self._packages[path] = package
        names: dict[str, str] = {}
        for statement in _parse(path).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement, package, names)
            elif setting := _setting(statement, names):
                self.steps.append(setting)
                self.settings.add((path, statement.lineno))
            elif not _is_harmless(statement, names):
                raise _Unknown

    def follow(self, *modules: str) -> None:
        """Reads what importing these modules of the script's own would run."""
        for module in modules:
            for path, package in self._files(module):
                self.read(path, package)

    def is_own(self, module: str) -> bool:
        top = module.partition(".")[0]
        return _is_own(self._find(top), top)

    def has_startup_code(self) -> bool:
        """Returns whether Python runs code of the user's own as it starts, which must then run in each worker."""
        return any(PathFinder.find_spec(name, self._folders[1:]) for name in ("sitecustomize", "usercustomize"))

    def may_change_settings_later(self) -> bool:
        """Returns whether any of the script's code, beyond the steps, may change the environment or the compiler."""
        files = list(self._packages.items())
        try:
            for path, package in files:
                rest = [each for each in _parse(path).body if (path, each.lineno) not in self.settings]
                if len(files) > MAX_OWN_MODULES or any(map(_may_change_settings, rest)):
                    return True
                for node in ast.walk(_parse(path)):
                    for module in _modules(node, package):
                        with contextlib.suppress(_Unknown):  # It is not there, or not Python.
                            files += [file for file in self._files(module) if file not in files]
        except (_Unknown, RecursionError):
            return True
        return False

    def _import(self, statement: ast.Import | ast.ImportFrom, package: str, names: dict[str, str]) -> None:
        for alias, module in zip(statement.names, _modules(statement, package), strict=True):
            top = module.partition(".")[0]
            if isinstance(statement, ast.Import):
                names[alias.asname or top], step = module if alias.asname else top, f"import {module}"
            else:
                names[alias.asname or alias.name], step = module, f"from {statement.module} import {alias.name}"
            if self.is_own(top):
                self.follow(module)
            elif top != "__future__":
                self.steps.append(step)

    def _find(self, top: str) -> ModuleSpec:
        near = PathFinder.find_spec(top, self._folders)
        with contextlib.suppress(ImportError, ValueError):
            # A folder without `__init__.py` counts only if nothing else has its name.
            if spec := (near if near and near.origin else importlib.util.find_spec(top) or near):
                return spec
        raise _Unknown

    def _files(self, module: str) -> Iterator[tuple[str, str]]:
        """Yields the script's own files that an import of this name runs, each with its package."""
        top, *parts = module.split(".")
        name, spec = top, self._find(top) if self.is_own(top) else None
        while spec:
            inside = spec.submodule_search_locations
            if spec.origin:
                yield spec.origin, name.rpartition(".")[0] if inside is None else name
            spec = PathFinder.find_spec(parts[0], list(inside)) if parts and inside else None
            name = f"{name}.{parts.pop(0)}" if spec else name


def _is_own(spec: ModuleSpec, name: str) -> bool:
    if spec.origin in ("built-in", "frozen") or re.fullmatch("virtualflow(_api|_cli|_client|_operator)?", name):
        return False
    return not all(map(_INSTALLED.search, [spec.origin] if spec.origin else spec.submodule_search_locations or ()))


def _modules(node: ast.AST, package: str) -> list[str]:
    """Returns the full name of each thing that a node imports, which may be an attribute of a module."""
    if not isinstance(node, ast.ImportFrom):
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    try:
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        raise _Unknown from None
    return [f"{base}.{alias.name}" for alias in node.names]


def _parse(path: str) -> ast.Module:
    try:
        return _parse_source(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        raise _Unknown from None


@functools.lru_cache(MAX_OWN_MODULES)
def _parse_source(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # The worker shows them.
        return ast.parse(source)


def _full_name(node: ast.AST, names: Mapping[str, str]) -> str:
    """Returns a dotted name with its import resolved and its calls left out, or ? for any other expression."""
    match node:
        case ast.Name(name):
            return names.get(name, name)
        case ast.Attribute(value, attribute):
            return f"{_full_name(value, names)}.{attribute}"
        case ast.Call(function):
            return _full_name(function, names)
    return "?"


def _setting(statement: ast.stmt, names: Mapping[str, str]) -> str | None:
    """Returns the step for a statement that gives an environment variable a constant value."""
    match statement:
        case ast.Assign([ast.Subscript(target, ast.Constant(str(name)))], ast.Constant(str(value))):
            step = f"environ[{name!r}] = {value!r}"
        case ast.Expr(ast.Call(ast.Attribute(target, "setdefault"), [ast.Constant(name), ast.Constant(value)], [])):
            step = f"environ.setdefault({name!r}, {value!r})"
        case _:
            return None
    return step if _full_name(target, names) == "os.environ" else None


def _may_change_settings(node: ast.AST) -> bool:
    """Returns whether a node names the environment, other than to read a variable, or `torch.compile`'s settings."""
    match node:
        case ast.Attribute(ast.Attribute(_, "environ"), "get"):
            return False
        case ast.Subscript(ast.Attribute(_, "environ"), rest, ast.Load()) | ast.Compare(
            rest, [ast.In() | ast.NotIn()], [ast.Attribute(_, "environ")]
        ):
            return _may_change_settings(rest)
        case ast.Attribute(attr=name) | ast.alias(name) | ast.ImportFrom(str(name)) if _SETTINGS.fullmatch(name):
            return True
    return any(map(_may_change_settings, ast.iter_child_nodes(node)))


def _is_harmless(node: ast.AST, names: dict[str, str]) -> bool:
    """Returns whether running a node can do no more than bind names, which it then marks as unknown in `names`."""
    children, called = list(ast.iter_child_nodes(node)), []
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            children, called = [child for child in children if child not in node.body], [*node.decorator_list]
            names[node.name] = "?"
        case ast.ClassDef():
            called, names[node.name] = [*node.decorator_list], "?"
        case ast.Name(name, ast.Store()):
            names[name] = "?"
        case ast.Call(function):
            called = [function]
        case ast.Attribute() | ast.Subscript() | ast.Name():
            if not isinstance(node.ctx, ast.Load) or _full_name(node, names) == "sys.modules":
                return False
        case ast.stmt() if not isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr | ast.Pass):
            return False
    return all(_HARMLESS_CALL.fullmatch(_full_name(each, names)) for each in called) and all(
        _is_harmless(child, names) for child in children
    )
