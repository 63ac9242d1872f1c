"""Disturbs a local job at random, then compares its digest with that of an undisturbed run.

    python -m benchmarks.chaos --events 200 --backend numpy

In the first half any worker may be hit, or all at once. In the second half the oldest is spared, so that one process
lives through many changes of the group and shows whether they leak.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from testbed.local_job import NUMPY_SCRIPT, SCRIPT, LocalJob
from testbed.reference import plain_digest

KINDS = ["kill"] * 4 + ["resize"] * 4 + ["terminate", "freeze", "stutter", "restart", "restart"]
SCRIPTS = {"tensorflow": SCRIPT, "numpy": NUMPY_SCRIPT}
MOST_WORKERS = 3
SAMPLE_EVENTS = 15


@dataclass
class Findings:
    """Collects what one chaos run did and observed."""

    events: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[int, int, float]] = field(default_factory=list)
    """Whenever the spared worker is alone again, this gets its groups so far, open descriptors and resident MB."""
    pauses: list[float] = field(default_factory=list)
    digest: str | None = None
    steps: int = 0
    workers: int = 0


def disturb(job: LocalJob, kind: str, spare: bool, chance: random.Random) -> bool:
    """Applies one disturbance of this kind, and returns whether there was a worker to apply it to."""
    if kind == "resize":
        now = job.folder.store.read().spec.replicas
        job.folder.store.patch(replicas=chance.choice([size for size in range(1, MOST_WORKERS + 1) if size != now]))
        return True
    if kind == "restart":
        job.kill_controller()
        time.sleep(chance.uniform(0, 1))
        job.start(job.folder.store.read().spec.replicas)
        return True
    members = list(job.pids.values())
    # A worker is watched for silence only once it has answered, so only members are frozen.
    pool = members if kind == "freeze" or chance.random() < 0.8 else job.all_pids()
    pool = [pid for pid in pool if not (spare and pid == job.pids.get(job.chief))]
    hit = False
    for pid in chance.sample(pool, min(len(pool), chance.choice([1, 1, 1, 2]))):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, {"kill": signal.SIGKILL, "terminate": signal.SIGTERM}.get(kind, signal.SIGSTOP))
            hit = True
            if kind == "stutter":
                time.sleep(chance.uniform(0.1, 1))
                os.kill(pid, signal.SIGCONT)
    return hit


def run(job: LocalJob, events: int, seed: int, always_spare: bool = False) -> Findings:
    """Runs a job under random disturbances. It raises TimeoutError if the job ever stops making progress."""
    chance, findings, seen = random.Random(seed), Findings(), set()
    first_spared = 0 if always_spare else events // 2
    job.start(2).wait_training(2)

    def settle() -> None:
        for resize in job.wait_training(job.folder.store.read().spec.replicas, steps=12).resizes:
            if resize.reason == "WorkerLost" and 0 < resize.to < resize.from_ and repr(resize) not in seen:
                seen.add(repr(resize))
                findings.pauses.append(resize.pause_seconds)

    def sample() -> None:
        job.folder.store.patch(replicas=1)
        settle()
        spared = psutil.Process(job.pids[job.chief])
        findings.samples.append((job.status.membership.number, spared.num_fds(), spared.memory_info().rss / 1e6))

    while (done := findings.events.total()) < events:
        spare = done >= first_spared
        if spare and len(findings.samples) <= (done - first_spared) // SAMPLE_EVENTS:
            sample()
        kind = chance.choice(KINDS)
        if disturb(job, kind, spare, chance):
            findings.events[kind] += 1
            # Often the next event comes while the job is still recovering from this one.
            time.sleep(chance.uniform(0, 1))
            if chance.random() < 0.5:
                settle()
    sample()
    status = job.finish()
    findings.digest, findings.steps, findings.workers = status.digest, status.step, status.ledger.next_worker
    return findings


def make_job(path: Path, script: str) -> LocalJob:
    checkpoint = {"claimName": "local", "everySeconds": 5}
    return LocalJob(path, script=script, checkpoint=checkpoint, silenceSeconds=5, backoffLimit=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=200)
    parser.add_argument("--backend", choices=SCRIPTS, default="tensorflow")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--always-spare", action="store_true", help="spare the oldest in the first half too")
    arguments = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="virtualflow-chaos-"))
    print(f"Logs are in {directory}.", flush=True)

    job = make_job(directory, SCRIPTS[arguments.backend])
    try:
        findings = run(job, arguments.events, arguments.seed, arguments.always_spare)
    finally:
        job.destroy()
    plain = plain_digest(findings.steps, script=job.script)

    print(f"{arguments.backend}: {dict(findings.events)}, {findings.workers} workers, {findings.steps} steps")
    if findings.pauses:
        print(f"pause after a loss, with the silence of freezes: median {statistics.median(findings.pauses):.2f} s")
    for groups, descriptors, megabytes in findings.samples:
        print(f"spared worker after membership {groups}: {descriptors} descriptors, {megabytes:.0f} MB")
    print(f"undisturbed: {plain}\ndisturbed:   {findings.digest}")
    return int(plain != findings.digest)


if __name__ == "__main__":
    sys.exit(main())
