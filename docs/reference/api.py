"""Prints docs/reference/api.md, from the models, the public functions, the commands' flags and the metrics."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import virtualflow as vf
import virtualflow_client
from virtualflow_cli.main import virtualflow
from virtualflow_operator.kube.crds import definitions
from virtualflow_operator.kube.metrics import series

Rows = Iterator[tuple[str, ...]]
INTERNAL = ("status.ledger", "status.membership", "status.history", "spec.template")


def table(titles: tuple[str, ...], rows: Rows) -> str:
    def cell(text: str) -> str:
        return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (titles, ("---",) * len(titles), *rows))


def fields(schema: dict[str, Any], path: str) -> Rows:
    for name, field in schema.get("properties", {}).items():
        kind = " or ".join(field.get("enum", [field.get("type", "object")]))
        if "minimum" in field and path.startswith("spec"):
            most = field.get("maximum", 2**31)
            kind += f", from {field['minimum']:.10g}" + (f" to {most:.10g}" if most < 2**31 - 1 else "")
        default = json.dumps(field["default"]) if "default" in field else ""
        required = name in schema.get("required", []) and path.startswith("spec")
        yield f"`{path}.{name}`", kind, "required" if required else default, field["description"]
        if f"{path}.{name}" not in INTERNAL:
            yield from fields(field.get("items", field), f"{path}.{name}{'[]' * ('items' in field)}")


def resource(schema: dict[str, Any]) -> Iterator[str]:
    yield table(("Field", "Type", "Default", "Meaning"), fields(schema["properties"]["spec"], "spec"))
    status = fields(schema["properties"]["status"], "status")
    yield table(("Field", "Type", "Meaning"), ((name, kind, meaning) for name, kind, _, meaning in status))


def entry(title: str, name: str, thing: Any) -> str:
    parameters = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"{title}`{name}{bare}`\n\n{inspect.getdoc(thing)}"


def functions() -> Iterator[str]:
    yield "For Keras, after `import virtualflow as vf`."
    for name in vf.__all__:
        yield entry(f"### vf.{name}\n\n", f"vf.{name}", getattr(vf, name))


def definition(module: str, name: str) -> ast.FunctionDef | ast.ClassDef:
    """Finds a name's definition through the imports in the source, since PyTorch need not be installed here."""
    path = Path(vf.__file__).parents[1].joinpath(*module.split("."))
    source = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())
    for node in reversed(source.body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
    imports = (node for node in ast.walk(source) if isinstance(node, ast.ImportFrom))
    return next(definition(node.module, a.name) for node in imports for a in node.names if (a.asname or a.name) == name)


def torch_functions() -> Iterator[str]:
    yield "After `import virtualflow.torch as vf`. [PyTorch](../guides/pytorch.md) shows them in use."
    source = ast.parse(Path(vf.__file__).with_name("torch.py").read_text())
    [names] = [
        node.value for node in source.body if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    ]
    for name in ast.literal_eval(names):
        function = found = definition("virtualflow.torch", name)
        if isinstance(found, ast.ClassDef):
            [function] = [node for node in found.body if getattr(node, "name", "") == "__init__"]
            del function.args.args[0]
        for node in ast.walk(function.args):
            if isinstance(node, ast.arg):
                node.annotation = None
        arguments = re.sub(r"=_\w+", "=...", ast.unparse(function.args))
        yield f"### virtualflow.torch.{name}\n\n`vf.{name}({arguments})`\n\n{ast.get_docstring(found)}"


def client() -> Iterator[str]:
    yield entry("In `virtualflow_client`.\n\n", "Cluster", virtualflow_client.Cluster)
    for owner, kind in (("cluster", virtualflow_client.Cluster), ("job", virtualflow_client.RemoteJob)):
        for name, method in vars(kind).items():
            if not name.startswith("_"):
                yield entry("", f"{owner}.{name}", method)


def commands() -> Iterator[str]:
    context = click.Context(virtualflow)
    for name in virtualflow.list_commands(context):
        command = virtualflow.get_command(context, name)
        yield f"### virtualflow {name}\n\n{command.help}"
        if command.params:
            yield table(("Argument", "Meaning"), map(argument, command.params))


def argument(parameter: click.Option | click.Argument) -> tuple[str, ...]:
    if isinstance(parameter, click.Argument):
        return f"`{parameter.human_readable_name}`", parameter.help
    value = "" if parameter.is_flag else parameter.metavar or ",".join(parameter.type.choices)
    words = f"{', '.join(parameter.opts)} {value}".strip()
    return f"`{words}`", f"{parameter.help}{' (required)' * parameter.required}"


def metric_rows() -> Rows:
    for family in series.build_registry(series.StateCollector(list, list)).collect():
        if family.name.startswith("virtualflow_"):
            yield f"`{family.name}{'_total' * (family.type == 'counter')}`", family.type, family.documentation


def render() -> str:
    parts = [
        "# Reference\n\nGenerated by `make reference`.",
        *("## VirtualFlowJob", *resource(definitions.job_schema())),
        *("## VirtualFlowPool", *resource(definitions.pool_schema())),
        *("## Python", *functions()),
        *("## Python for PyTorch", *torch_functions()),
        *("## The Python client", *client()),
        *("## The command", *commands()),
        "## Metrics",
        "A job's metrics have the labels `namespace` and `name`, and a pool's `pool` and `state`.",
        table(("Metric", "Type", "Meaning"), metric_rows()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(render(), end="")
