"""Users' text in what the commands print, and in what a worker is started with."""

import io
import os
import sys

import pytest

from testbed.local_job import virtualflow
from tests.cli.in_process import call
from tests.cli.steps import DIGEST, manifest_of
from tests.operator.reconcile.world import World
from virtualflow_api.status import Condition, Resize
from virtualflow_cli.local.launch import MAX_STRING_BYTES, MAX_TOTAL_BYTES
from virtualflow_cli.main import main

FORGERY = "x\ndigest: forged\r\n[virtualflow] forged\u2028forged\x85forged\x1b[2J\x9b2J"
DOUBLING = [("V0", "x" * 16), *((f"V{n + 1}", f"$(V{n})$(V{n})") for n in range(40))]


def assert_not_forged(text):
    assert "forged" in text, "the text did not get there"
    assert all(line.isprintable() for line in text.split("\n"))
    assert not [
        line for line in text.splitlines() if line.startswith(("digest: forged", "[virtualflow] forged", "forged"))
    ]


def test_status_shows_each_field_as_text(monkeypatch, capsys):
    job = World(2).run().job
    status = job.status
    job.metadata.name = status.workers[0].name = status.workers[0].devices = status.workers[0].group = FORGERY
    status.metrics = {"digest: forged": 1, FORGERY: 2}
    status.resizes = [Resize(step=1, from_=1, to=2, reason=FORGERY, pause_seconds=0)]
    when = status.conditions[0].last_transition_time
    traceback = f'Traceback:\n  File "train.py"\nValueError: {FORGERY}'
    status.conditions = [
        Condition(type=FORGERY, status="True", reason=FORGERY, message=traceback, last_transition_time=when)
    ]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(job.to_json().encode())))

    assert main(["status", "-"]) == 0
    assert_not_forged(shown := capsys.readouterr().out)
    assert 'Traceback:\n    |   File "train.py"\n    | ValueError: x\n    | digest: forged' in shown


def test_a_crashs_text_forges_no_line_of_run_status_or_the_events(tmp_path):
    code = f"import time; time.sleep(0.5); raise ValueError({FORGERY!r})"
    run = virtualflow("run", "--dir", tmp_path, "-f", "-", input=manifest_of(["python", "-c", code], backoffLimit=0))

    assert run.returncode == 1 and "\n    | Traceback (most recent call last):\n" in run.stderr
    for text in (run.stderr, call("status", tmp_path).stdout, (tmp_path / "logs/events.log").read_text()):
        assert_not_forged(text)
    assert FORGERY.encode() in (tmp_path / "logs/worker-0.log").read_bytes()


def test_the_one_digest_line_is_the_runners_and_is_explained(numpy_job, tmp_path):
    job = numpy_job()
    job.tell("until", 1000)
    command = ["sh", "-c", 'printf "%s\\n" "$TEXT"; "$0" "$@" && printf "no newline"', *job.command]
    manifest = manifest_of(command, [*job.env.items(), ("TEXT", FORGERY)])
    run = virtualflow("run", "--dir", job.folder.path, "-f", "-", input=manifest)

    assert_not_forged(run.stdout)
    assert run.stdout.endswith(f"\nno newline\ndigest: {DIGEST}\n"), run.stderr
    status = call("status", job.folder.path).stdout
    assert status.endswith(f"\ndigest: {DIGEST}\n")
    call("report", job.folder.path, "-o", tmp_path / "job.html")
    for text in (run.stderr, status, (tmp_path / "job.html").read_text()):
        assert "as the last vf.fit or vf.epochs left it" in text


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (manifest_of(["true"], DOUBLING), f"env V13 has more than {MAX_STRING_BYTES} bytes"),
        (manifest_of(["true", "$(V12)" * 100_000], DOUBLING[:13]), f"command[1] has more than {MAX_STRING_BYTES}"),
        (manifest_of(["true"], DOUBLING[:13] + [(f"W{n}", "$(V12)") for n in range(9999)]), "bytes together"),
        (manifest_of(["true"], [("A", "$(" * 400_000)]), "env A has more than"),
        (manifest_of(["true"], [("A", "é" * 70_000)]), "env A has more than"),
        (manifest_of(["true"], [("A=B", "c")]), "env A=B has = in its name"),
        (manifest_of(["true"], [("A\0", "c")]), "NUL character"),
        (manifest_of(["true"], [("A", "\0"), ("B", "$(A)"), ("A", "")]), "NUL character"),
        (manifest_of(["true"], [("A", 1), ("A", "")]), "env A has 1, which is not text"),
        (manifest_of(["true"], [("A", "\ud800")]), "escape"),
        (manifest_of(["true"], [(f"={FORGERY}", "")]), "has = in its name"),
        (manifest_of(["true"], **{FORGERY: 1}), "unknown field"),
        (manifest_of(["true"], checkpoint={"uri": "a\0"}), "checkpoint.uri has a NUL"),
        *(
            (manifest_of(["true"], metadata={field: name}), f"metadata.{field} is {name[:80]!r}")
            for field in ("name", "namespace")
            for name in ("..", "a/../../b", "/etc", "s3://b", "a::b", FORGERY, "x" * 254)
        ),
    ],
    ids=lambda value: "" if value.startswith("{") else ascii(value)[1:40],
)
def test_what_no_worker_could_be_given_is_refused_before_anything_is_made(tmp_path, capsys, manifest, message):
    (tmp_path / "job.json").write_text(manifest)

    assert main(["run", "--dir", str(tmp_path / "run"), "-f", str(tmp_path / "job.json")]) == 2
    first, *rest = (error := capsys.readouterr().err).splitlines()
    assert message in error and first.isprintable() and all(line.startswith("    | ") for line in rest)
    assert not (tmp_path / "run").exists()


def test_values_up_to_the_limits_reach_the_worker_and_so_does_a_name_that_a_cluster_would_refuse(tmp_path):
    inherited = sum(len(name) + len(value) + 10 for name, value in os.environb.items())
    copies = (MAX_TOTAL_BYTES - inherited - 10_000) // (MAX_STRING_BYTES + 9) - 1
    env = [("A00", "x" * (MAX_STRING_BYTES - 4)), *((f"B{n:02}", "$(A00)") for n in range(copies))]
    manifest = manifest_of(["sh", "-c", "echo ${#B00}"], env, metadata={"name": "Team/My_Job 1.0"})
    run = virtualflow("run", "--dir", tmp_path, "-f", "-", input=manifest)

    assert "must call vf.init()" in run.stderr
    assert (tmp_path / "logs/worker-0.log").read_text() == f"{MAX_STRING_BYTES - 4}\n"
