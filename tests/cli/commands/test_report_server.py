"""`report --serve`, and its page in a real browser."""

import http.client
import os
import re
import shutil
import signal
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest

from testbed.local_job import CLI
from tests.cli.commands.test_status_and_report import HOSTILE
from tests.cli.in_process import call
from tests.operator.reconcile.world import World
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.report.server import ReportServer

BROWSER = shutil.which("google-chrome") or shutil.which("chromium")
QUIET = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", *["--no-sandbox"] * (os.geteuid() == 0)),
]


@pytest.fixture
def folder(tmp_path):
    folder = JobFolder(tmp_path / "run")
    with folder.running():
        folder.store.write(World().job)
    return folder


def get(url, host=None, path=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request("GET", path or f"/?{urlsplit(url).query}", headers={"Host": host} if host else {})
    with connection.getresponse() as answer:
        return answer.status, answer.read().decode()


@pytest.mark.skipif(not BROWSER, reason="needs chromium on PATH")
def test_the_page_follows_the_job_through_an_outage_and_says_when_it_is_out_of_date(tmp_path):
    later = World(2).run().job
    later.status.metrics = {HOSTILE: 2}
    answers = [World(2).job, World(2).job, None, later]

    def read_job():
        if answers and (job := answers.pop(0)):
            return job
        raise UserError(f"The job is away, with {len(answers)} answers left.")

    with ReportServer(read_job, None) as server:
        words = [f"--user-data-dir={tmp_path}", "--virtual-time-budget=30000", "--dump-dom", server.url]
        page = subprocess.run([BROWSER, *QUIET, *words], capture_output=True, text=True, timeout=120).stdout

    assert "<h1>job: Running</h1>" in page and "<svg" in page and "has not taken a step" not in page
    assert '<body data-trouble="This page is out of date. The job is away, with 0 answers left.">' in page
    assert "&lt;script&gt;alert(1)" in page and page.count("<script>") == 1


def test_the_command_serves_a_folder_as_it_is_now_and_only_to_localhost_with_the_token(folder):
    with subprocess.Popen([*CLI, "report", folder.path, "--serve"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            assert [each.laddr.ip for each in psutil.Process(server.pid).net_connections()] == ["127.0.0.1"]
            assert "step 0" in get(url)[1]
            job = folder.store.read()
            job.status.total_steps = 99
            folder.store.write(job)
            assert "step 0 of 99" in get(url, host="localhost:1234")[1]
            for host in ("example.org", "localhost.example.org", f"example.org:{urlsplit(url).port}"):
                assert get(url, host) == (403, "The report is served only under the name localhost.")
            token = urlsplit(url).query
            for path in ("/", "/?token=", f"/?{token[:-1]}", f"/job.json?{token}"):
                assert get(url, path=path) == (403, "Open the address that the command printed, with its token.")
            taken = call("report", folder.path, "--serve", "--port", urlsplit(url).port)
            assert taken.returncode == 2 and "cannot be used: Address already in use" in taken.stderr
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "Give either -o"),
        ("run --serve -o a.html", "Give either -o"),
        ("run -o a.html --port 80", "--port is for --serve"),
        ("run --serve --port 70000", "from 1 to 65535"),
        ("- --serve", "not standard input"),
        ("nothing --serve", "nothing"),
    ],
)
def test_bad_input_is_named(folder, words, message):
    result = call("report", *words.split(), cwd=folder.path.parent)
    assert result.returncode == 2 and message in result.stderr
