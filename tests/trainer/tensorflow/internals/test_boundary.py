"""Reads the source, to hold private names and patches inside the `internals` packages, and their lists complete."""

import ast
import functools
import re
from collections import defaultdict

import pytest

from tests.harness.manual import ROOT
from tests.harness.source import modules
from virtualflow.backends.tensorflow.internals import versions

CORE_INTERNALS = ROOT / "trainer/virtualflow/core/internals"
INTERNALS = ROOT / "trainer/virtualflow/backends/tensorflow/internals"
TORCH_INTERNALS = ROOT / "trainer/virtualflow/backends/torch/internals"
INTERPRETER = ROOT / "trainer/virtualflow/core/host/interpreter.py"
WARM_PROCESS = ROOT / "cli/virtualflow_cli/local/warm/server.py"  # It sets `sys` and `__main__` up as Python would.
PRIVATE_MODULE = re.compile(
    r"(keras\.(src|_(?!_version__)\w+)|tensorflow\.(python|compiler|core|_(?!_version__)\w+)|"
    r"virtualflow\.[\w.]+\.internals\.patching)\b"
)
# PyTorch's documented way to change these is to assign to them.
PUBLIC_SETTING = re.compile(r"torch\.(backends|utils\.deterministic)(\.[a-z]\w*)+$")
PRIVATE_NAME = re.compile(r"_[a-zA-Z]\w*")
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_make", "_fields"}
PUBLIC_IN_PYTHON = {"os._exit"}
# They name nothing in Python, so only their own tests can check them.
FUNCTION_ATTRIBUTES = {"_noinline", "_class", "_gradient_op_type", "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"}
LOOK_UPS = {"getattr", "hasattr", "setattr", "delattr", "replaced", "get", "pop", "setdefault"}


def imported(tree):
    """The full name of everything that a module imports, by the name that it has there."""
    names = {}
    for node in walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            names[alias.asname or alias.name] = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
    return names


def full_name(node, imports):
    """Of an import, or of an attribute of one. Otherwise the empty string."""
    if isinstance(node, ast.Attribute):
        return (owner := full_name(node.value, imports)) and f"{owner}.{node.attr}"
    return imports.get(node.id, "") if isinstance(node, ast.Name) else ""


def is_self(node):
    match node:
        case ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super"), args=[]):
            return True
    return False


@functools.cache
def walk(tree):
    return list(ast.walk(tree))


def set_on_self(tree):
    stores = (node for node in walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stores if is_self(node.value)}


def defined(tree):
    """The names that a module gives its own functions, classes, variables and attributes."""
    names = set_on_self(tree)
    for node in walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
    return names


def private_names(tree, inherited=frozenset()):
    """Those that a module uses and does not define. It may use the `inherited` ones on `self`."""
    imports, own = imported(tree), defined(tree) | NAMED_TUPLE_METHODS
    found = {name for name in imports.values() if PRIVATE_MODULE.match(name)}
    found |= {
        name for name in imports.values() if re.match(r"(keras|tensorflow|torch|transformers)\b.*\._[a-zA-Z]", name)
    }
    for node in walk(tree):
        names = []
        match node:
            case ast.Attribute(value=owner, attr=name):
                if PRIVATE_MODULE.match(full := full_name(node, imports)):
                    found.add(full)
                if full not in PUBLIC_IN_PYTHON and not (is_self(owner) and name in inherited):
                    names = [name]
            case ast.Subscript(slice=ast.Constant(value=str(name))):
                names = [name]
            case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=arguments):
                texts = [each.value for each in arguments if isinstance(getattr(each, "value", None), str)]
                found |= {text for text in texts if PRIVATE_MODULE.match(text)}
                names = texts if function in LOOK_UPS else []
        found |= {name for name in names if PRIVATE_NAME.fullmatch(name) and name not in own}
    return found


def patches(tree, own_attributes=frozenset()):
    """The code that writes into an import, gives another object a method, or goes around an object's `__setattr__`."""
    imports = imported(tree)
    functions = {node.name for node in walk(tree) if isinstance(node, ast.FunctionDef) and node.col_offset}
    functions -= {node.arg for node in walk(tree) if isinstance(node, ast.arg)}

    def is_namespace(node):
        return re.fullmatch(r"vars\(.+\)|.+\.__dict__", ast.unparse(node))

    def is_patch(node):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                return (full := full_name(node, imports)) and not PUBLIC_SETTING.match(full)
            case ast.Assign(targets=[ast.Attribute(attr=name)], value=value) if name not in own_attributes:
                return isinstance(value, ast.Lambda) or (isinstance(value, ast.Name) and value.id in functions)
            case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
                return is_namespace(owner)
            case ast.Call(func=ast.Attribute(value=owner, attr="update" | "setdefault" | "pop")):
                return is_namespace(owner)
            case ast.Call(
                func=ast.Name(id="setattr" | "delattr") | ast.Attribute(attr="__setattr__"), args=[owner, *_]
            ):
                return not is_self(owner)
            case ast.Call(func=function):
                return "mock" in full_name(function, imports).split(".")

    return {ast.unparse(node) for node in walk(tree) if is_patch(node)}


def test_no_private_name_and_no_patch_is_outside_internals():
    trees = {
        path: tree
        for path, tree in modules().items()
        if not {path, path.parent} & {INTERNALS, TORCH_INTERNALS, CORE_INTERNALS, INTERPRETER, WARM_PROCESS}
    }
    names, attributes = defaultdict(set), defaultdict(set)
    for path, tree in trees.items():
        names[path.parent] |= defined(tree)
        attributes[path.parent] |= set_on_self(tree)
    found = {
        path: private_names(tree, names[path.parent]) | patches(tree, attributes[path.parent])
        for path, tree in trees.items()
    }
    assert {str(path.relative_to(ROOT)): uses for path, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "code",
    [
        "from keras.src.utils import file_utils",
        "from keras import src",
        "import tensorflow.python.eager.context",
        "import tensorflow as tf; tf.__internal__.tracking",
        "import importlib; importlib.import_module('keras.src.backend')",
        "model._flatten_layers()",
        "self._loss_tracker",
        "getattr(loss, '_fn', None)",
        "vars(model)['_layers']",
        "from virtualflow.backends.tensorflow.internals.patching import replaced",
        "from virtualflow.backends.tensorflow.internals import patching",
        "import sys; sys.exit = print",
        "from keras import Model; Model.fit = fit",
        "import torch; torch.Tensor.backward = backward",
        "from torch.utils.data._utils import worker",
        "layer.call = lambda x: x",
        "def f():\n def call(): ...\n layer.call = call",
        "setattr(layer, name, call)",
        "object.__setattr__(layer, 'call', call)",
        "vars(layer)['call'] = call",
        "layer.__dict__.update(call=call)",
        "from unittest import mock; mock.patch('sys.exit')",
    ],
)
def test_the_scan_sees(code):
    assert private_names(ast.parse(code)) | patches(ast.parse(code))


def test_the_version_check_lists_exactly_the_private_names_that_internals_use():
    tables = versions.PRIVATE_NAMES | versions.PRIVATE_INSTANCE_ATTRIBUTES
    listed = {f"{owner}.{name}" for owner, names in tables.items() for name in names.split()}
    listed_attributes = {name for full in listed if PRIVATE_NAME.fullmatch(name := full.rpartition(".")[2])}
    used = set()
    for path, tree in modules().items():
        if path.parent == INTERNALS and path.name.startswith(("keras_", "tf_")):
            texts = (node.value for node in walk(tree) if isinstance(getattr(node, "value", None), str))
            used |= private_names(tree) | set(filter(PRIVATE_NAME.fullmatch, texts)) - FUNCTION_ATTRIBUTES
    in_modules = {name for name in used if name.startswith(("keras.", "tensorflow."))} - tables.keys()

    assert in_modules - listed == set()
    assert set(filter(PRIVATE_NAME.fullmatch, used)) == listed_attributes
    attributes = {node.attr for tree in modules().values() for node in walk(tree) if hasattr(node, "attr")}
    assert {name.rpartition(".")[2] for name in listed - in_modules} - listed_attributes - attributes == set()
