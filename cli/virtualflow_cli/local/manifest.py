"""Reads a job's manifest, and refuses what the API server would refuse."""

import difflib
import json
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kubernetes.client.models import V1ObjectMeta, V1PodTemplateSpec
from pydantic import BaseModel, ValidationError

from virtualflow_api.job import KIND, Job, JobSpec, trainer_container
from virtualflow_cli import kubectl_yaml
from virtualflow_cli.errors import UserError, explain

MAX_BYTES = 1 << 20


def read_manifest(name: str) -> Job:
    """Reads the one VirtualFlowJob in a YAML or JSON file, or on standard input if `name` is -."""
    try:
        return _to_job(_only_job(kubectl_yaml.load_all(_read_bytes(name))))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except RecursionError:
        raise UserError(f"{name}: it is nested more than {kubectl_yaml.MAX_DEPTH} deep.") from None
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}") from None


def _read_bytes(name: str) -> bytes:
    with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UserError(f"a manifest may have {MAX_BYTES} bytes at most. Keep data out of it.")
    return data


def _only_job(documents: list[Any]) -> dict[str, Any]:
    objects = [document for document in documents if isinstance(document, dict)]
    objects += [
        item for o in objects if isinstance(o.get("items"), list) for item in o["items"] if isinstance(item, dict)
    ]
    jobs = [candidate for candidate in objects if candidate.get("kind") == KIND]
    if len(jobs) != 1:
        kinds = ", ".join(str(candidate.get("kind", "an object with no kind")) for candidate in objects[:10])
        raise UserError(f"it must hold one object of kind {KIND}, but holds: {kinds or 'nothing'}.")
    return jobs[0]


class _Manifest(BaseModel):
    apiVersion: str
    kind: str
    metadata: V1ObjectMeta
    spec: JobSpec
    status: Any


def _to_job(document: dict[str, Any]) -> Job:
    spec, metadata = document.get("spec"), document.get("metadata")
    problems = list(_misfits(document, _Manifest, ""))
    if isinstance(spec, dict):
        problems += _misfits(spec.get("template"), V1PodTemplateSpec, "spec.template.")
    if problems:
        raise UserError("\n".join(problems[:10]))
    # What a cluster has added to the object belongs to that run.
    if isinstance(metadata, dict):
        metadata = {key: metadata[key] for key in ("name", "namespace") if key in metadata}
    document = {**document, "metadata": metadata, "status": {}}
    try:
        job = Job.model_validate_json(json.dumps(_without_nulls(document)), strict=True)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    except TypeError as error:
        raise UserError(f"a value is not plain data: {error}") from None
    _check_launch_fields(trainer_container(job.spec.template))
    return job


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _misfits(value: Any, annotation: Any, path: str) -> Iterator[str]:
    """Yields a message for each field in `value` that the model in `annotation` does not have."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and isinstance(value, dict):
        fields = {f.serialization_alias or f.alias or name: f for name, f in annotation.model_fields.items()}
        for key, item in value.items():
            if key in fields:
                yield from _misfits(item, fields[key].annotation, f"{path}{key}.")
            else:
                close = difflib.get_close_matches(str(key), fields, 1)
                yield f"unknown field {path}{key}. " + (f"Did you mean {close[0]}?" if close else "Remove it.")
    elif typing.get_origin(annotation) is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _misfits(item, typing.get_args(annotation)[0], f"{path[:-1]}[{index}].")
    elif typing.get_origin(annotation) not in (dict, list):
        for option in typing.get_args(annotation):
            yield from _misfits(value, option, path)


def _check_launch_fields(container: dict[str, Any]) -> None:
    """Checks the types of the fields from which a local worker is started."""
    variables = container.get("env", [])
    if not isinstance(variables, list) or not all(isinstance(v, dict) and "name" in v for v in variables):
        raise UserError("the trainer's env must be a list of objects, each with a name.")
    texts = {name: container.get(name, []) for name in ("command", "args")}
    texts["workingDir"] = [container.get("workingDir", "")]
    for variable in variables:  # A name may be given twice.
        texts.setdefault(f"env {variable['name']}", []).extend([variable["name"], variable.get("value", "")])
    for name, words in texts.items():
        if not isinstance(words, list):
            raise UserError(f"the trainer's {name} must be a list, such as [python, train.py].")
        for word in words:
            if not isinstance(word, str):
                raise UserError(f"the trainer's {name} has {word!r}, which is not text. Put it in quotes.")
            if "\0" in word:
                raise UserError(f"the trainer's {name} has a NUL character, which no process can be given. Remove it.")
