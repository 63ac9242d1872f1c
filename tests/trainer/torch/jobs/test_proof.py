"""`virtualflow prove` on the CPU. tests/gpu has its check of NCCL."""

import json
import sys
import threading
import time

import pytest
import torch

from testbed.local_job import is_running, virtualflow
from virtualflow_cli.proof.results import Machine, Results, Row
from virtualflow_cli.proof.schedule import Check, Schedule
from virtualflow_cli.proof.scripts.models import Gpt, ResNet


@pytest.mark.slow
def test_without_a_gpu_the_chosen_checks_run_on_the_cpu_and_the_table_says_so(tmp_path):
    only = [word for check in ("bits-float32", "audit", "nccl", "speed-gpt") for word in ("--only", check)]
    done = virtualflow("prove", "-o", tmp_path, "--minutes", 30, *only)
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = {row["check"]: row["verdict"] for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    assert {check: verdict for check, verdict in verdicts.items() if verdict != "not run"} == {
        "Equal bits, float32": "passed",
        "Audit": "passed",
        "Replay": "passed",
        "Step time, GPT-2, V = 1": "measured",
        "Step time, GPT-2, V = 8": "measured",
    }
    table = (tmp_path / "table.md").read_text()
    assert table in done.stdout and "show nothing about GPUs" in table and "it needs a GPU" in table
    assert "in a group of 4" in (tmp_path / "bits.log").read_text()
    assert "results of an earlier run" in virtualflow("prove", "-o", tmp_path).stderr


def test_a_check_that_hangs_or_crashes_costs_only_its_own_rows(tmp_path):
    pids = []

    def check(key, code, share=1):
        def run(processes, machine):
            yield Row(f"{key}, first", "passed", "")
            pids.append((process := processes.start("the script", [sys.executable, "-c", code])).child.pid)
            processes.finish(process)
            yield Row(key, "passed", "")

        return Check(key, [f"{key}, first", key], run, share)

    checks = [check("hang", "import time; time.sleep(600)", 0.001), check("crash", "1 / 0"), check("speed", "pass")]
    machine = Machine("the CPU", [], 0, {})
    results = Results(tmp_path, machine, [name for each in checks for name in each.rows])
    Schedule(machine, results, tmp_path / "work", time.monotonic() + 300, threading.Event()).run(checks)

    failed = {name: row.detail for name, row in results.rows.items() if row.verdict != "passed"}
    assert failed.keys() == {"hang", "crash"} and "ran out while waiting for the script" in failed["hang"]
    assert "ZeroDivisionError" in failed["crash"] and "Traceback" in (tmp_path / "crash.log").read_text()
    assert len(pids) == 3 and not any(map(is_running, pids))


def test_the_timed_models_have_the_sizes_of_resnet_50_and_gpt_2():
    with torch.device("meta"):
        sizes = [sum(parameter.numel() for parameter in model.parameters()) for model in (ResNet(), Gpt())]
    assert sizes == [25_557_032, 124_439_808]
