"""The base class that gives every model Kubernetes's spelling on the wire."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


def _describe_fields(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Copies attribute docstrings into a schema. Pydantic's own option would read the source at each import."""
    [definition] = ast.parse(inspect.getsource(model)).body
    for statements in pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                schema["properties"][model.model_fields[name].alias]["description"] = text


class Model(BaseModel):
    """A model whose keys are in camel case. It ignores unknown keys, so that a release can read what a later one wrote.

    Store or send it only through `to_dict` or `to_json`. They use the aliases, some of which keep a stored key whose
    field has been renamed.
    """

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, json_schema_extra=_describe_fields, allow_inf_nan=False
    )

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def to_json(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)
