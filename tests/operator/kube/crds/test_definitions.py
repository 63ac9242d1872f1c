from pathlib import Path

import pytest

from virtualflow_operator.kube.crds import definitions

ROOT = Path(__file__).parents[4]


def fields(schema, path):
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field.get("items", field), f"{path}.{name}")


@pytest.mark.parametrize("folder", ["crds", "charts/virtualflow/crds"])
def test_the_committed_definition_is_current(folder):
    assert {file.name: file.read_text() for file in (ROOT / folder).iterdir()} == definitions.render(), (
        "run `make crds`"
    )


@pytest.mark.parametrize("resource", [definitions.job_schema, definitions.pool_schema])
@pytest.mark.parametrize("part", ["spec", "status"])
def test_every_field_has_a_description(resource, part):
    schema = resource()["properties"][part]
    assert [path for path, field in fields(schema, part) if not field.get("description")] == []


@pytest.mark.parametrize("resource", [definitions.job_schema, definitions.pool_schema])
def test_the_api_server_adds_nothing_to_a_status(resource):
    schema = resource()["properties"]["status"]
    assert [path for path, field in fields(schema, "status") if "default" in field] == []
