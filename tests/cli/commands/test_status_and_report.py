"""`status` and `report`, of jobs as kubectl prints them and of folders."""

import io
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.operator.reconcile.world import KILLED, World
from virtualflow_api.history import History, Mark, Sample, Shares, to_lines
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.main import main

HOSTILE = "</text></svg><script>alert(1)</script>$\\oops$\x1b[31m"
AS_TEXT = HOSTILE.replace("\x1b", " ")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], set()
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links.update(value[0] for name, value in attributes if name.endswith(("href", "src")))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def job():
    world = World(2).run()
    world.pods[0].exit = type(KILLED)(1, f"Traceback\n{HOSTILE}")
    job = world.run().job
    sample = Sample(step=40, time=0, metrics={"loss": 1e308, "val_loss": -1e308, HOSTILE: 2}, speed=3)
    job.status.history = History.pack([*job.status.history.unpack(), sample], 0)
    job.status.metrics, job.status.total_steps, job.status.seconds_left = {HOSTILE: 2}, 100, 3725
    job.status.workers[0].virtual_nodes, job.status.workers[1].virtual_nodes = 5, 3
    return job


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_status_shows_a_cluster_jobs_mapping_and_time_left(job, pipe, capsys, encoding):
    pipe(json.dumps({"kind": "List", "items": [job.to_dict()]}).encode(encoding))
    assert main(["status", "-"]) == 0
    shown = capsys.readouterr().out
    assert "job-1: virtual nodes 0-4, chief\n  job-2: virtual nodes 5-7\n" in shown
    assert "about 1 h 2 min left" in shown and AS_TEXT in shown


def test_status_follows_kubectls_watch_until_the_job_ends(job, pipe, capsys):
    states = [job.to_dict() for _ in range(4)]
    states[2]["status"]["phase"] = "Succeeded"
    pipe("".join(json.dumps(state, indent=4) + "\n" for state in states).encode())
    assert main(["status", "-", "--watch"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("job:")] == [
        "Running,",
        "Succeeded,",
    ]


@pytest.mark.filterwarnings("error::UserWarning")  # Such as that the layout has collapsed.
def test_a_report_stands_alone_and_keeps_users_text_as_text(job, pipe, tmp_path):
    pipe(job.to_json().encode())
    assert main(["report", "-", "-o", str(tmp_path / "job.html")]) == 0
    page = Page(tmp_path / "job.html")
    assert "svg" in page.tags and "script" not in page.tags and page.links <= {"#"}
    assert AS_TEXT in page.texts and f"job-0 exited with code 1: {AS_TEXT}" in page.texts
    assert {"Examples a second", "validation", "Thinned, as the job's status keeps it."} <= set(page.texts)


def test_a_report_of_100_000_steps_stays_small_and_survives_a_torn_line(job, tmp_path):
    folder = JobFolder(tmp_path)
    with folder.running():
        folder.store.write(job.model_copy(deep=True))
    line = Sample(step=0, time=0, metrics={"loss": 0}).to_json().replace(":0,", ":%d,", 1).replace(":0.0}", ":%d}")
    (folder.history / "worker-0.jsonl").write_text("\n".join(line % (n, n % 7) for n in range(100_001)) + '\n{"ki')
    entries = [Shares(step=0, time=0, workers=[0], counts=[8]), Mark(kind="checkpoint", step=9, time=0)]
    (folder.history / "job.jsonl").write_bytes(to_lines(entries))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "job.html")]) == 0
    assert "100,000" in Page(tmp_path / "job.html").texts and (tmp_path / "job.html").stat().st_size < 200_000
    assert main(["status", str(tmp_path), "--watch"]) == 0, "no controller is running, so it must not wait"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"kind: VirtualFlowJob", "is not JSON"),
        (b'{"kind": "List", "items": []}', "holds 0 objects"),
        (b"[1]", "holds 0 objects"),
        (b'{"kind": "VirtualFlowJob"}', "metadata: Field required"),
    ],
)
@pytest.mark.parametrize("words", ["status -", "status - --watch", "report - -o kept.html"])
def test_bad_input_is_named_and_costs_no_file(pipe, capsys, tmp_path, monkeypatch, words, data, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept.html").write_text("earlier")
    pipe(data)
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err and (tmp_path / "kept.html").read_text() == "earlier"


def test_status_imports_nothing_heavy():
    heavy = "{'numpy', 'aiohttp', 'matplotlib', 'kubernetes', 'tensorflow'}"
    code = f"import sys, virtualflow_cli.main, virtualflow_cli.commands.status; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
