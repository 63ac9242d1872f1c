"""Check this environment's devices, NCCL and equal bits, and print a report. Exits 0 if all is well."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click

from virtualflow_api import __version__
from virtualflow_api.status import Phase
from virtualflow_cli import frameworks, options
from virtualflow_cli.formatting import notable_conditions, printable
from virtualflow_cli.local import controller
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.job_spec import job_of_command, revised

VIRTUAL_NODES = 4
TIMEOUT_SECONDS = 600
SCRIPTS = Path(__file__).parents[1] / "doctor"
"""A framework runs only in these scripts' processes, so that a crash of it is just one more finding."""


class Finding(NamedTuple):
    """One line of the doctor's report."""

    verdict: Literal["ok", "FAILED", "skipped"]
    name: str
    detail: str


class Crashed(Exception):
    """One of the doctor's scripts failed, or did not end in time."""


@click.command(help=__doc__)
@options.framework("the one to check (default: each that is installed)")
def command(framework: str | None) -> int:
    chosen = frameworks.installed(framework)
    print(f"virtualflow doctor: {__version__}, Python {platform.python_version()}, {platform.platform()}", flush=True)
    failed = []
    for each in chosen:
        whose = f" with {each.title}" * (len(chosen) > 1)
        if whose:
            print(f"{each.title}:", flush=True)
        with tempfile.TemporaryDirectory(prefix="virtualflow-doctor-") as folder:
            for finding in _examine(each, Path(folder)):
                detail = finding.detail.strip().replace("\n", "\n" + " " * 10)
                print(printable(f"{f'[{finding.verdict}]':<10}{finding.name}: {detail}"), flush=True)
                failed += [finding.name + whose] * (finding.verdict == "FAILED")
    print(f"Failed: {', '.join(failed)}." if failed else "All is well.")
    return int(bool(failed))


def _examine(framework: frameworks.Framework, folder: Path) -> Iterator[Finding]:
    probe, train = (SCRIPTS / f"{framework.module}_{name}.py" for name in ("probe", "train"))
    try:
        seen = _run(probe, folder)
    except Crashed as error:
        yield Finding("FAILED", framework.title, str(error))
        return
    for name, value in seen["settings"].items():
        print(printable(f"  {name}: {value}"))
    findings = [Finding(*finding) for finding in seen["findings"]]
    yield from findings
    if any(finding.name == "devices" and finding.verdict == "FAILED" for finding in findings):
        return
    gpus: list[str] = seen["gpus"]
    try:
        runs = {"one device": _run(train, folder, *gpus[:1])}
        if len(gpus) > 1:
            runs[f"{len(gpus)} GPUs in one worker"] = _run(train, folder)
    except Crashed as error:
        yield Finding("FAILED", "training", str(error))
        return
    losses = runs["one device"]["losses"]
    computes = not any(f.name.startswith("arithmetic") and f.verdict == "FAILED" for f in findings)
    sound = computes and 0 < losses[-1] < losses[0]
    said = f"the loss went from {losses[0]:.4g} to {losses[-1]:.4g}{'' if computes else ', by wrong arithmetic'}"
    yield Finding("ok" if sound else "FAILED", "training", said)
    digests = {name: run["digest"] for name, run in runs.items()}
    yield from _examine_job(train, folder, len(gpus), digests)
    told = "".join(f"\n{digest[:16]} on {name}" for name, digest in digests.items())
    if len(set(digests.values())) > 1:
        yield Finding("FAILED", "equal bits", f"the weights differ{told}")
    elif sound and len(digests) > 1:
        yield Finding("ok", "equal bits", f"the weights are the same{told}")
    else:
        yield Finding("skipped", "equal bits", "a failure above leaves nothing to compare")


def _examine_job(script: Path, folder: Path, gpus: int, digests: dict[str, str]) -> Iterator[Finding]:
    """Trains as a job of several workers, yields the findings, and adds the job's digest to `digests`."""
    workers, run = min(max(gpus, 2), VIRTUAL_NODES), JobFolder(folder / "job")
    job = job_of_command([sys.executable, str(script), os.devnull, str(run.path)], run.path)
    limits = {"backoff_limit": 0, "active_deadline_seconds": TIMEOUT_SECONDS, "silence_seconds": 60}
    job.spec = revised(job.spec, virtual_nodes=VIRTUAL_NODES, replicas=workers, **limits)
    job = controller.run(job, run, "tensorflow" if gpus > 1 else "zeromq", echo=False)
    status, name = job.status, "NCCL between processes" if gpus > 1 else "exchange between processes"
    if not status.finished:
        raise KeyboardInterrupt
    notes = "".join(f"\n{c.type}: {c.message}" for c in notable_conditions(job) if c.type != "Complete")
    if status.phase != Phase.SUCCEEDED or status.replicas != workers or not status.digest:
        yield Finding("FAILED", name, f"{status.replicas} of {workers} workers trained together{notes}")
        return
    digests[f"{workers} workers"] = status.digest
    right = gpus < 2 or status.engine == "nccl"
    yield Finding("ok" if right else "FAILED", name, f"{workers} workers trained over {status.engine}{notes}")
    if gpus < 2:
        yield Finding(
            "skipped", "NCCL between processes", f"it needs two GPUs, and there {'is 1' if gpus else 'are none'}"
        )


def _run(script: Path, folder: Path, only_gpu: str | None = None) -> Any:
    """Runs one of the doctor's scripts, and returns the JSON that it wrote."""
    result = folder / "result.json"
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": only_gpu} if only_gpu else {})
    command = [sys.executable, str(script), str(result)]
    try:
        done = subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise Crashed(f"it did not end within {TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise Crashed(f"exit code {done.returncode}\n" + "\n".join(done.stderr.splitlines()[-12:]))
    return json.loads(result.read_bytes())
