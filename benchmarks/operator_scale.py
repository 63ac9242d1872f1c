"""Measures the operator with 100 and then 1,000 jobs of four workers, on a real API server with stand-in workers.

    python -m benchmarks.operator_scale --kubeconfig FILE [--jobs 100 1000] [--pool] [--large 1024] [--against COMMIT]

Give it a test cluster with no other operator; a control plane is enough. It runs the operator as a process of its own,
and no pod is ever scheduled. With --against, that commit's operator takes turns with this one, on the same jobs.
"""

import argparse
import asyncio
import compileall
import contextlib
import gc
import json
import os
import random
import re
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import psutil

from benchmarks.events import events
from benchmarks.stand_ins import StandIns
from testbed.cluster.jobs import manifest
from testbed.cluster.kubectl import ROOT, Kubectl
from testbed.cluster.pools import Pool, gpus
from virtualflow_api.open_files import raise_open_file_limit
from virtualflow_operator.kube.client import JOBS, Client, Object, load_configuration

Figures = dict[str, float]

OURS = "this tree"
WORKERS = 4
SUBMITTERS = 4
RESIZES_PER_SECOND = 4
IDLE_SECONDS = 65  # This is longer than the time between the operator's resyncs.
PATIENCE_SECONDS = 900
WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:pods|secrets|events|networkpolicies|poddisruptionbudgets|virtualflow\w+)".*'
    r'verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)$',
    re.MULTILINE,
)


async def until(check: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not check():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited too long for {what}")
        await asyncio.sleep(0.25)


def read_job(job: Object) -> tuple[bool, int]:
    """Returns whether the job runs at the size that it asks for, and how often it lost a worker or regrouped."""
    status = job.get("status", {})
    answered = status.get("observedGeneration") == job["metadata"]["generation"] and not status["otherWorkers"]
    settled = answered and status["phase"] == "Running" and status["replicas"] == job["spec"]["replicas"]
    return settled, sum(resize["reason"] != "Scaled" for resize in status.get("resizes", []))


class Bench:
    """Runs operators in turn on the same jobs, and measures them.

    `trees` maps each operator's name to its source. This tree's operator starts the jobs.
    """

    def __init__(
        self, kubectl: Kubectl, command: list[str], trees: dict[str, Path], arguments: argparse.Namespace, key: bytes
    ):
        self._kubectl, self._command, self._trees = kubectl, command, trees
        self._window, self._pool, self._rounds = arguments.window, arguments.pool, arguments.rounds
        self._client = Client(load_configuration(kubectl.kubeconfig))
        self._stand_ins = StandIns(self._client, kubectl.kubeconfig, kubectl.namespace, key)
        self._jobs: dict[str, tuple[bool, int]] = {}
        self._following = asyncio.create_task(self._follow_jobs())
        self._count = 0
        self._operator: psutil.Popen | None = None

    async def measure(self, jobs: int) -> dict[str, Figures]:
        figures, added = {}, jobs - self._count
        self._restart(OURS)
        async with self._spending() as spent:
            await asyncio.gather(*(self._submit(range(self._count + i, jobs, SUBMITTERS)) for i in range(SUBMITTERS)))
            self._count = jobs
            await self._settle()
        figures["start: ms for each job"] = 1000 * spent["seconds"] / added
        figures["start: CPU ms for each job"] = 1000 * spent["cpu"] / added
        figures["start: writes for each job, with the stand-ins' 5"] = spent["writes"] / added
        figures["start: peak MB"] = self._peak_megabytes()
        self._stand_ins.train(True)  # A job's first steps cause more writes, which must not fall into one turn.
        await asyncio.sleep(20)
        self._stand_ins.train(False)
        await self._until_writes_stop()
        return await self._take_turns(figures, "job-0", WORKERS, self._idle_and_resize)

    async def measure_one(self, workers: int) -> dict[str, Figures]:
        """Measures one large job, which loses a worker and gets it back five times while it trains."""
        name, self._count = f"large-{workers}", 1
        spec = {"replicas": workers, "virtualNodes": workers, "silenceSeconds": 15, "checkpoint": {"claimName": "none"}}
        self._restart(OURS)
        async with self._spending() as spent:
            job = manifest(name, gpus(1), {"schedulerName": "none"}, **spec)
            await self._client.request("POST", JOBS.path(self._kubectl.namespace), job)
            await self._settle()
        await asyncio.sleep(workers / 40)  # This gives its pods time to be marked ready.
        figures = {"start: s": spent["seconds"], "start: CPU s": spent["cpu"], "start: peak MB": self._peak_megabytes()}
        results = await self._take_turns(figures, name, workers, lambda: self._shrink_and_grow(name, workers))
        await self._client.request("DELETE", JOBS.path(self._kubectl.namespace, name), {"propagationPolicy": "Orphan"})
        await until(lambda: not self._jobs, "the job to go")
        return results

    async def close(self) -> None:
        self._operator.kill()
        self._following.cancel()
        await self._stand_ins.close()
        await self._client.aclose()

    async def _take_turns(
        self, start: Figures, job: str, workers: int, work: Callable[[], Awaitable[Figures]]
    ) -> dict[str, Figures]:
        """Restarts and measures each operator in turn, and returns each one's medians over its turns."""
        turns = defaultdict(list)
        for name in list(self._trees) * self._rounds:
            self._restart(name)
            figures = {"restart: s until a resize is acted on": await self._scale(job, workers - 1, workers)}
            await self._settle()
            await self._scale(job, workers, workers)
            await self._settle()
            figures |= await work()
            await self._settle()
            figures["peak MB"] = self._peak_megabytes()
            figures["workers wrongly taken for lost"] = sum(troubles for _, troubles in self._jobs.values())
            print(json.dumps({"operator": name} | figures), file=sys.stderr)
            turns[name].append(figures)
        results = {name: {key: statistics.median(f[key] for f in turns[name]) for key in figures} for name in turns}
        return results | {OURS: start | results[OURS]}

    async def _until_writes_stop(self) -> None:
        """Waits for status writes to end. They have a limited rate, so they go on after training has stopped."""
        spent = {"writes": 1}
        while spent["writes"]:
            async with self._spending() as spent:
                await asyncio.sleep(3)

    async def _idle_and_resize(self) -> Figures:
        figures = {}
        await self._until_writes_stop()
        async with self._spending() as spent:
            await asyncio.sleep(IDLE_SECONDS)
        figures["idle: cores"], figures["idle: writes"] = spent["cpu"] / spent["seconds"], spent["writes"]

        self._stand_ins.train(True)
        async with self._spending() as spent:
            delays = await self._resize()
        self._stand_ins.train(False)
        figures["training and resizing: cores"] = spent["cpu"] / spent["seconds"]
        figures["training and resizing: writes a second"] = spent["writes"] / spent["seconds"]
        figures["resizes"], figures["resize acted on: median s"] = len(delays), statistics.median(delays)
        figures["resize acted on: p99 s"] = statistics.quantiles(delays, n=100, method="inclusive")[-1]
        figures["resize acted on: most s"] = max(delays)
        return figures

    async def _shrink_and_grow(self, name: str, workers: int) -> Figures:
        self._stand_ins.train(True)
        figures, delays = {}, defaultdict(list)
        async with self._spending() as spent:
            for kind in ("shrink", "grow") * 5:
                started = time.monotonic()
                delays[f"{kind} acted on"].append(await self._scale(name, workers - (kind == "shrink"), workers))
                await self._settle()
                delays[f"{kind} complete"].append(time.monotonic() - started)
        self._stand_ins.train(False)
        for what, seconds in delays.items():
            figures |= {f"{what}: median s": statistics.median(seconds), f"{what}: most s": max(seconds)}
        return figures | {"resizing: cores": spent["cpu"] / spent["seconds"]}

    def _restart(self, name: str) -> None:
        if self._operator:
            self._operator.kill()
            self._operator.wait()
        path = os.pathsep.join(str(self._trees[name] / folder) for folder in ("api", "operator"))
        self._operator = psutil.Popen(self._command, env=os.environ | {"PYTHONPATH": path})

    async def _follow_jobs(self) -> None:
        async for event in events(self._kubectl.kubeconfig, self._kubectl.namespace, JOBS.plural):
            self._jobs[name := event["object"]["metadata"]["name"]] = read_job(event["object"])
            if event["type"] == "DELETED":
                del self._jobs[name]

    async def _submit(self, indexes: range) -> None:
        pool = {"pool": self._pool} if self._pool else {}
        for index in indexes:
            spec = {"replicas": WORKERS, "silenceSeconds": 15, "checkpoint": {"claimName": "none"}} | pool
            job = manifest(f"job-{index}", gpus(1), {"schedulerName": "none"}, **spec)
            await self._client.request("POST", JOBS.path(self._kubectl.namespace), job)

    async def _settle(self) -> None:
        await asyncio.sleep(0.5)
        await until(lambda: sum(settled for settled, _ in self._jobs.values()) == self._count, "the jobs")

    async def _resize(self) -> list[float]:
        """Takes a worker from some jobs, and then gives it back, at a steady rate."""
        chosen = random.Random(0).sample(
            range(self._count), min(self._count, int(self._window * RESIZES_PER_SECOND / 2))
        )
        scalings: list[asyncio.Task[float]] = []

        async def scale(index: int, replicas: int, earlier: list[asyncio.Task[float]]) -> float:
            await asyncio.gather(*earlier)  # A change that is undone before it was seen is never acted on.
            return await self._scale(f"job-{index}", replicas)

        for replicas in (WORKERS - 1, WORKERS):
            for place, index in enumerate(chosen):
                scalings.append(asyncio.create_task(scale(index, replicas, scalings[place : place + 1])))
                await asyncio.sleep(self._window / 2 / len(chosen))
        delays = await asyncio.gather(*scalings)
        print("Delays, in order:", *(f"{delay:.1f}" for delay in delays), file=sys.stderr)
        return delays

    async def _scale(self, name: str, replicas: int, full: int = WORKERS) -> float:
        """Scales a job, and returns the seconds until the new pod is seen or a worker has the smaller membership."""
        started, path = time.monotonic(), f"{JOBS.path(self._kubectl.namespace, name)}/scale"
        acted = self._stand_ins.expect(name, None if replicas == full else replicas)
        await self._client.request("PATCH", path, {"spec": {"replicas": replicas}}, "application/merge-patch+json")
        return await asyncio.wait_for(acted, PATIENCE_SECONDS) - started

    @contextlib.asynccontextmanager
    async def _spending(self) -> AsyncIterator[dict[str, float]]:
        """Fills in the time, the operator's processor time, and the writes that the API server counted."""

        async def totals() -> dict[str, float]:
            metrics = await asyncio.to_thread(self._kubectl, "get", "--raw", "/metrics")
            writes = sum(map(float, WRITES.findall(metrics)))
            return {"seconds": time.monotonic(), "cpu": sum(self._operator.cpu_times()[:2]), "writes": writes}

        before, spent = await totals(), {}
        yield spent
        spent.update({key: value - before[key] for key, value in (await totals()).items()})

    def _peak_megabytes(self) -> float:
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self._operator.pid}/status").read_text())[1]) * 1024 / 1e6


async def run(arguments: argparse.Namespace, kubectl: Kubectl, key: Path, trees: dict[str, Path]) -> None:
    flags = [f"--key-file={key}", f"--kubeconfig={kubectl.kubeconfig}", "--network-policy-from=default"]
    command = [sys.executable, "-m", "virtualflow_operator", *flags, "--disruption-budgets", "--log-level=warning"]
    sizes, measure = (arguments.large, Bench.measure_one) if arguments.large else (arguments.jobs, Bench.measure)
    bench = Bench(kubectl, command, trees, arguments, key.read_bytes())
    try:
        for size in sorted(sizes):
            results = await measure(bench, size)
            print(f"\n| size {size} |", " | ".join(trees), "| ratio |" if arguments.against else "|")
            for name, ours in results[OURS].items():
                theirs = results.get(arguments.against, {}).get(name)
                beside = "" if theirs is None else f" {theirs:.3g} | {f'{ours / theirs:.2f}' if theirs else ''} |"
                print(f"| {name} | {ours:.3g} |{beside}", flush=True)
    finally:
        await bench.close()


def unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit, "api", "operator"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kubeconfig", required=True)
    parser.add_argument("--jobs", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--window", type=float, default=75, help="seconds of training and resizing (default 75)")
    parser.add_argument("--pool", action="store_true", help="put all jobs in one pool that has room for them")
    parser.add_argument("--large", type=int, nargs="+", help="in place of many jobs, one with so many workers")
    parser.add_argument("--against", metavar="COMMIT", help="also measure that commit's operator, of the same protocol")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each operator (default 1)")
    arguments = parser.parse_args()
    raise_open_file_limit()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # A pause of this process would be a pause of every worker.
    kubectl = Kubectl(arguments.kubeconfig, f"vf-scale-{secrets.token_hex(3)}")
    kubectl("apply", "--server-side", "--force-conflicts", "-f", "crds")
    kubectl("wait", "--for=condition=Established", "-f", "crds")
    kubectl("create", "namespace", kubectl.namespace)
    with contextlib.ExitStack() as stack:
        stack.callback(kubectl, "delete", "namespace", kubectl.namespace, "--wait=false")
        kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")
        key = Path(stack.enter_context(tempfile.TemporaryDirectory()), "key")
        key.write_text(secrets.token_hex())
        trees = {OURS: ROOT} | ({arguments.against: unpack(arguments.against, key.parent)} if arguments.against else {})
        for tree in trees.values():  # The source is compiled ahead, as in the image, so restarts skip that.
            for folder in ("api", "operator"):
                compileall.compile_dir(tree / folder, quiet=1)
        capacity = WORKERS * max(arguments.jobs)
        if arguments.pool:
            arguments.pool = stack.enter_context(Pool(kubectl, capacity=capacity, policy="fair")).name
        asyncio.run(run(arguments, kubectl, key, trees))


if __name__ == "__main__":
    main()
