"""Times contenders that are started once and then train in turn, so that a machine's drift affects them all alike."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.link import Link
from testbed.local_job import LocalJob, wait_for

ROOT = Path(__file__).parents[1]
HOPELESS = 1.5, 1.5, 1.15, 1.15, 1.05
"""After each round, a setting that takes this many times as long as another of its kind is dropped, unless it is the
first contender. The last number holds from then on."""


def spread(values: Sequence[float], scale: float = 1) -> str:
    """Formats the median of the values, followed by the least and the most."""
    middle, low, high = (scale * value for value in (statistics.median(values), min(values), max(values)))
    digits = 0 if abs(middle) >= 30 else 1 if abs(middle) >= 3 else 2
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


@dataclass(eq=False)
class Contender:
    """Runs one way of training a workload, in processes that train only during their turn."""

    kind: str
    """Contenders of one kind are settings of the same thing, of which the best counts."""
    flags: Sequence[object] = ()
    processes: int = 1
    engine: str | None = None
    """If this is set, the contender runs as a job on this engine."""
    program: Sequence[str] = (sys.executable, "-m", "benchmarks.contender")
    launches: bool = False
    """This is true if the program starts all the processes itself."""
    spec: dict[str, object] = field(default_factory=dict)
    setting: dict[str, object] = field(default_factory=dict)
    """The processes are told this at each turn."""
    host: "Contender | None" = None
    """If this is set, the contender takes its turns in that one's processes, which saves starting more."""
    results: list[dict[str, float]] = field(default_factory=list)
    """This holds each round's result, from the process that was slowest in that round."""

    def guest(self, kind: str, **setting: object) -> "Contender":
        return Contender(kind, self.flags, self.processes, setting=setting, host=self)

    def values(self, name: str = "step_seconds") -> list[float]:
        return [result[name] for result in self.results]

    @property
    def median(self) -> float:
        return statistics.median(self.values())

    @contextlib.contextmanager
    def running(self, workload: str, folder: Path) -> Iterator[None]:
        self.folder, self._turn = folder, 0
        command = [*self.program, str(folder), workload, *map(str, self.flags)]
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        env = {"PYTHONPATH": path, "PROCESSES": str(self.processes), "GLOO_SOCKET_IFNAME": "lo"}
        env["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # `vf.init` sets it, and it is as good for stock TensorFlow.
        with contextlib.ExitStack() as stack:
            if self.engine:
                nodes = self.flags[self.flags.index("--virtual-nodes") + 1]
                self.job = LocalJob(folder, command[1], command[2:], nodes, self.engine, env, **self.spec)
                stack.callback(self.job.destroy)
                self.started = [self.job.start(self.processes).controller]
                stack.callback(_signal, self.started, signal.SIGCONT)  # Stopped children would otherwise never end.
            else:
                log = stack.enter_context((folder / "output.log").open("ab"))
                options = {"env": os.environ | env, "stdout": log, "stderr": log}
                count = 1 if self.launches else self.processes
                self.started = [subprocess.Popen(command, **options) for _ in range(count)]
                for process in self.started:
                    stack.callback(process.wait)
                stack.callback(_signal, self.started, signal.SIGKILL)
            yield

    def take_turn(self) -> dict[str, float]:
        return (self.host or self)._take_turn(self.setting)

    def _take_turn(self, setting: dict[str, object]) -> dict[str, float]:
        self._turn += 1
        _signal(self.started, signal.SIGCONT)
        for path in self.folder.glob("bell.*"):
            with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as bell:
                bell.write(json.dumps(setting).encode())
        return self.await_result()

    def await_result(self) -> dict[str, float]:
        def look() -> list[Path] | None:
            if any(process.poll() is not None for process in self.started):
                logs = "\n".join(path.read_text(errors="replace")[-3000:] for path in self.folder.rglob("*.log"))
                raise RuntimeError(f"{self.kind} ended:\n{logs}")
            paths = list(self.folder.glob(f"result.{self._turn}.*"))
            return paths if len(paths) == self.processes else None

        results = [json.loads(path.read_text()) for path in wait_for(look, self.kind, 900)]
        if self.engine or self.launches:  # A controller, or Horovod's polling thread, would take the others' time.
            _signal(self.started, signal.SIGSTOP)
        return max(results, key=lambda result: result.get("step_seconds", 0))


def _signal(processes: Sequence[subprocess.Popen[bytes]], number: int) -> None:
    """Sends a signal to the processes and to all their descendants."""
    for parent in (psutil.Process(process.pid) for process in processes if process.poll() is None):
        for member in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


@contextlib.contextmanager
def started(workload: str, contenders: Sequence[Contender], warm_ups: int = 1) -> Iterator[None]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # Otherwise stopped contenders would stay behind.
    hosts = dict.fromkeys(contender.host or contender for contender in contenders)
    with contextlib.ExitStack() as stack:
        for host in hosts:
            stack.enter_context(host.running(workload, Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        for host in hosts:
            host.await_result()
        for contender in contenders:
            for _ in range(warm_ups):
                contender.take_turn()
        yield


def best_of_each_kind(contenders: Sequence[Contender]) -> dict[str, Contender]:
    """Returns the fastest of each kind, among those that have taken part in all rounds."""
    rounds = max((len(contender.results) for contender in contenders), default=0)
    lasting = [contender for contender in contenders if len(contender.results) == rounds]
    kinds = dict.fromkeys(contender.kind for contender in lasting)
    return {kind: min((c for c in lasting if c.kind == kind), key=lambda c: c.median) for kind in kinds}


def _run_round(contenders: Sequence[Contender]) -> list[Contender]:
    """Gives each a turn, and returns those that may yet be the best of their kind."""
    limit = HOPELESS[min(len(contenders[0].results), len(HOPELESS) - 1)]
    for contender in contenders:
        contender.results.append(contender.take_turn())
    best = best_of_each_kind(contenders)
    return [c for c in contenders if c is contenders[0] or c.median < limit * best[c.kind].median]


def race(workload: str, contenders: Sequence[Contender], rounds: int, warm_ups: int = 1) -> dict[str, Contender]:
    """Returns the fastest contender of each kind."""
    with started(workload, contenders, warm_ups):
        return run_rounds(contenders, rounds)


def run_rounds(contenders: Sequence[Contender], rounds: int) -> dict[str, Contender]:
    """Returns the fastest of each kind, among contenders that have been started."""
    for _ in range(rounds):
        contenders = _run_round(contenders)
    return best_of_each_kind(contenders)


def race_on_links(
    link: Link, workload: str, contenders: Sequence[Contender], links: dict[str, tuple], sent: float, rounds: int
) -> tuple[float, dict[str, list[list[dict[str, float]]]]]:
    """Returns the first contender's step on loopback, and for each link each contender's results.

    A link's rate is such that `sent` bytes need its share of that step.
    """
    results: dict[str, list[list[dict[str, float]]]] = {name: [[] for _ in contenders] for name in links}
    hopeful = dict.fromkeys(links, contenders)
    link.shape(None)
    with started(workload, contenders, warm_ups=2):
        step = statistics.median(contenders[0].take_turn()["step_seconds"] for _ in range(5))
        for _ in range(rounds):
            for name, (share, delay) in links.items():
                link.shape(share and sent / (share * step), delay)
                for contender, kept in zip(contenders, results[name], strict=True):
                    contender.results = kept
                hopeful[name] = _run_round(hopeful[name])
        link.shape(None)
    return step, results


def ratios(ours: Contender, theirs: Contender, name: str = "step_seconds") -> list[float]:
    return [left / right for left, right in zip(ours.values(name), theirs.values(name), strict=True)]


def comparison(ours: Contender, peer: Contender) -> str:
    """Formats our step over the peer's, with twice the standard error of the mean, and the same of processor time."""
    wall, busy = ratios(ours, peer), ratios(ours, peer, "cpu_seconds")
    error = f" ± {2 * statistics.stdev(wall) / len(wall) ** 0.5:.2f}" if len(wall) > 1 else ""
    setting = " ".join(f"{name}={value}" for name, value in peer.setting.items())
    return (
        f"{peer.kind} [{setting}] {1000 * peer.median:.0f}, ours over it {spread(wall)}{error}, "
        f"in processor time {statistics.median(busy):.2f}"
    )
