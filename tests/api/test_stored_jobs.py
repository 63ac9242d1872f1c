"""Job objects that earlier releases stored. Each release's own reconcile and models wrote the files in stored_jobs/."""

import json
from pathlib import Path

import pytest

from virtualflow_api.job import Job
from virtualflow_operator.kube.crds.definitions import job_schema
from virtualflow_operator.reconcile.round import Round
from virtualflow_operator.reconcile.view import View

STORED = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("stored_jobs/*.json"))}


def leaves(value, path=()):
    """Yields every plain value and empty collection in a JSON document, with its path."""
    if isinstance(value, dict | list) and value:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize("name", ["0.2.0-resizing", "0.3.0-resizing", "0.3.0-tie-break"])
def test_a_stored_job_is_written_back_with_every_key_and_value(name):
    job = Job.model_validate(STORED[name])
    job.status = Round(job, 1, View(), job.status.start_time).status  # The reconcile works on a copy.

    for written in (job.to_dict(), json.loads(job.to_json())):
        found = dict(leaves(written))
        assert {path: found.get(path, "missing") for path, _ in leaves(STORED[name])} == dict(leaves(STORED[name]))
    assert job.spec.template_hash == job.status.ledger.template, "its workers would count as outdated"


@pytest.mark.parametrize("name", ["0.2.0-resizing", "0.3.0-resizing"])
def test_keys_that_have_other_names_in_the_code_are_read(name):
    status = Job.model_validate(STORED[name]).status
    assert (status.membership.leaver_ids, status.ledger.acting_chief, status.ledger.backoff_level) == ([0], 4, 1)


def test_a_stored_tie_break_is_read():
    assert Job.model_validate(STORED["0.3.0-tie-break"]).status.dispute.tie_break.members == [0, 1, 2]


@pytest.mark.parametrize("name", STORED)
def test_the_api_server_would_prune_no_stored_key(name):
    root = job_schema()
    for path, _ in leaves({part: STORED[name][part] for part in ("spec", "status")}):
        schema = root
        for key in path:
            if schema.get("x-kubernetes-preserve-unknown-fields") or "additionalProperties" in schema:
                break
            schema = schema["items"] if isinstance(key, int) else schema["properties"].get(key)
            assert schema, path
