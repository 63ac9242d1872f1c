"""One history: a job and its faults from one seed, and what must hold at its end."""

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from greenlet import getcurrent

from testbed.numpy_training import backend, script
from testbed.simulation.cluster import NODE_TIMEOUT_SECONDS, Cluster
from testbed.simulation.disk import Disk
from testbed.simulation.faults import Faults
from testbed.simulation.host import SimulatedHost
from testbed.simulation.network import Network
from testbed.simulation.operator_process import ApiUnavailable, Operator
from testbed.simulation.schedule import Schedule, draw_kinds
from testbed.simulation.world import EPOCH, World
from testbed.simulation.wrong_results import WrongResults
from virtualflow.core.checkpoint import format, journal_files
from virtualflow.core.codec import Tree
from virtualflow.core.comm import exchange
from virtualflow.core.output import job_output
from virtualflow.core.worker.worker import ElasticWorker
from virtualflow_api.job import AuditSpec, CheckpointSpec, Job, JobSpec, Metadata
from virtualflow_api.messages import WorkerConfig
from virtualflow_api.status import Phase
from virtualflow_operator.control.storage import storage_under
from virtualflow_operator.reconcile.failures import START_SECONDS

DEADLINE_SECONDS = 900
"""The time that a job has after its last fault. An undisturbed one takes under a minute. This is less than
`stepDeadlineSeconds`, which would end a hang and so hide it."""
CLEAN_UP_SECONDS = NODE_TIMEOUT_SECONDS + 150
STEP_SECONDS = 0.8
"""The time that a step takes on one worker."""

RECOVERIES = {"result fetched": "another member's result", "step finished alone": "alone, since the next group"}
"""Ways in which a script's own loop gets past a broken exchange, and the words by which a worker's log shows them."""

undisturbed = functools.cache(script.undisturbed)
undisturbed_output = functools.cache(script.undisturbed_output)


@dataclass(frozen=True)
class Result:
    """What happened in a history, and what was wrong with it."""

    seed: int
    violations: list[str]
    trace: list[str]
    counts: Counter[str]
    """How often each fault fired, what faults did to messages, requests and files, and the stages entered."""
    seconds: float
    """The simulated time that it took."""


class History:
    """One simulated run of a job. `kinds` limits its faults to those named."""

    def __init__(self, seed: int, kinds: Sequence[str] = ()) -> None:
        self._seed = seed
        self._world = world = World(seed)
        self._network, self._disk = Network(world), Disk(world)
        kinds = sorted(kinds) or draw_kinds(world.chance)
        self._cluster = Cluster(world, self._network, self._draw_job(kinds), self._run_worker)
        self._wrong = WrongResults(world, self._cluster)
        self._operator = Operator(world, self._cluster)
        faults = Faults(world, self._cluster, self._network, self._disk, self._operator, self._wrong)
        self._schedule = Schedule(faults, kinds)
        self._expected = undisturbed(self._cluster.job.spec.virtual_nodes)
        self._saved: dict[str, Tree] = {}
        self._stages: Counter[str] = Counter()

    def run(self) -> Result:
        world = self._world
        world.loop.set_exception_handler(lambda loop, context: world.violate(f"the event loop caught {context}"))
        # So small a vector would always go whole to every member. In some histories it takes a large one's routes.
        gather_elements = 0 if self._seed % 4 == 3 else exchange.GATHER_ELEMENTS
        # Likewise, the output files would always fit into a checkpoint.
        kept_bytes = 0 if self._seed % 3 == 2 else job_output.KEPT_BYTES
        with (
            mock.patch.object(job_output, "KEPT_BYTES", kept_bytes),
            mock.patch.object(journal_files, "CALLS_PER_FILE", 1 + self._seed % 2),  # The script makes few calls.
            mock.patch.object(exchange, "GATHER_ELEMENTS", gather_elements),
            TemporaryDirectory() as folder,
            _logs_in_trace(world),
            asyncio.Runner(loop_factory=lambda: world.loop) as runner,
        ):
            world.folder = Path(folder)
            runner.run(self._play())
            violations, trace = world.violations[:], world.trace[:]
            self._operator.stop()
            for host in self._cluster.hosts.values():
                host.clock.kill()
                host.clock.unwind()
        recoveries = Counter(name for line in trace for name, words in RECOVERIES.items() if words in line)
        mishaps = recoveries + self._network.mishaps + self._disk.mishaps + self._operator.mishaps + self._wrong.mishaps
        return Result(self._seed, violations, trace, self._schedule.fired + mishaps + self._stages, world.loop.time())

    def _draw_job(self, kinds: Sequence[str]) -> Job:
        """Draws a job that the faults can harm. Wrong results are pointless unless workers check each other."""
        chance, goes_wrong = self._world.chance, any(kind.startswith("compute_wrongly") for kind in kinds)
        virtual_nodes = chance.choice([3, 4, 6, 8])
        checkpoint = CheckpointSpec(uri="simulated://store", every_seconds=chance.choice([1, 5, 300]), keep=2)
        audit = AuditSpec(every_steps=chance.choice([1, 4, 100]), trust_passed_audits=chance.random() < 0.3)
        if "compute_wrongly_at_times" in kinds and chance.random() < 0.8:
            # That fault shows only if an audit passes and a checkpoint is stored while the worker is sound.
            audit.every_steps, checkpoint.every_seconds = chance.choice([2, 3]), 1
        spec = JobSpec(
            replicas=min(virtual_nodes, chance.choice([2, 2, 3, 4] if goes_wrong else [1, 2, 3, 4])),
            virtual_nodes=virtual_nodes,
            checkpoint=checkpoint if chance.random() < 0.8 else None,
            audit=audit if goes_wrong or chance.random() < 0.3 else None,
            silence_seconds=chance.choice([4, 15]),
            backoff_limit=1000,  # Kills count as crashes, and a history may have any number.
            template={"spec": {"containers": [{"name": "trainer"}]}},
        )
        self._world.note(f"job: {spec.model_dump_json(exclude_defaults=True, exclude={'template'})}")
        return Job(metadata=Metadata(name="job", uid="uid", creation_timestamp=EPOCH), spec=spec)

    def _run_worker(self, host: SimulatedHost) -> None:
        world, job = self._world, self._cluster.job
        storage = storage_under(job.spec.checkpoint.uri, job) if job.spec.checkpoint else None
        nodes = job.spec.virtual_nodes
        config = WorkerConfig(id=host.id, virtual_nodes=nodes, engine="zeromq", storage=storage, outcome_path="")
        config.audit_steps = job.spec.audit.every_steps if job.spec.audit else None
        worker = ElasticWorker(config, host)
        stage = worker.machine.life.stage

        def on_change() -> None:
            nonlocal stage
            if stage != worker.machine.life.stage:
                stage = worker.machine.life.stage
                self._stages[f"stage {stage.name}"] += 1
                world.note(f"worker {host.id} enters {stage.name}")
                host.clock.point("stage")

        def work() -> None:
            self._schedule.reach(worker.progress.step)
            host.clock.point("line")
            host.clock.sleep(STEP_SECONDS / nodes * host.slowdown * world.chance.uniform(0.9, 1.1))

        def save(name: str, content: Tree) -> None:
            host.clock.point("chief")
            world.note(f"worker {host.id} saves '{name}' as chief")
            self._saved[name] = content
            if content != self._expected[name] and not self._wrong.may_be_missed:
                world.violate(f"chief-only code saved '{name}' with other weights than an undisturbed run")

        worker.machine.listeners.append(on_change)
        host.clock.sleep(world.chance.uniform(0.1, 2))  # The script imports its libraries.
        backend.start(worker, catches_up=world.chance.random() < 0.7)
        script.train(
            worker,
            nodes,
            work,
            save,
            lambda gradient: self._wrong.device(host, worker.machine.life, gradient),
            worker.open_output,
            owns_loop=self._seed % 2 == 1,
        )

    async def _play(self) -> None:
        world, cluster = self._world, self._cluster
        self._operator.start()
        self._schedule.reach(0)
        while not (cluster.job.status.finished or world.violations or self._schedule.calm_seconds > self._deadline):
            await asyncio.sleep(1)
        if not world.violations:
            self._check_result()
        end = world.loop.time() + CLEAN_UP_SECONDS
        while not world.violations and (left := [pod.id for pod in cluster.pods.values() if not pod.exit]):
            await asyncio.sleep(1)
            if world.loop.time() > end:
                world.violate(f"workers {left} are left over")

    @property
    def _deadline(self) -> int:
        """A worker that hangs at its start is replaced only after a long wait, since a script may load data then."""
        return DEADLINE_SECONDS + (START_SECONDS if self._cluster.hung else 0)

    def _check_result(self) -> None:
        status, violate = self._cluster.job.status, self._world.violate
        if status.phase != Phase.SUCCEEDED:
            conditions = "; ".join(f"{c.type}={c.status}: {c.message}" for c in status.conditions)
            late = "" if status.finished else f"{self._deadline} s after its last fault, "
            return violate(f"{late}the job is {status.phase} at step {status.step}. {conditions}")
        is_right = status.digest == self._expected["final"]["digest"]
        if status.step != script.STEPS or not (is_right or self._wrong.may_be_missed):
            violate(f"the job ended at step {status.step}, and with another digest than an undisturbed run")
        if missing := [name for name in self._expected if name not in self._saved]:
            violate(f"the job succeeded, but no chief has saved {missing}")
        elif set(self._saved["final"]["uses"]) != {sum(script.EPOCHS)}:
            violate("examples were not used once in each epoch")
        files, expected = (
            script.without_repeats(self._output()),
            undisturbed_output(self._cluster.job.spec.virtual_nodes),
        )
        if files != expected and not self._wrong.may_be_missed:
            names = sorted(name for name in files | expected if files.get(name) != expected.get(name))
            violate(f"the job succeeded, but these files are not those of an undisturbed run: {names}")

    def _output(self) -> dict[str, bytes]:
        job, hosts = self._cluster.job, self._cluster.hosts.values()
        if job.spec.checkpoint:
            top = f"{storage_under('store', job).folder}/output/"
            return {name.removeprefix(top): data for name, data in self._disk.files.items() if name.startswith(top)}
        completed = (host for host in hosts if host.process.outcome and host.process.outcome.verdict == "Completed")
        folders, further = next((host.kept for host in completed if host.kept), ({}, {}))
        if [format.read(file.getvalue())["step"] for file in further.values()] != [script.STEPS]:
            self._world.violate("the job succeeded, but its keeper lacks its last checkpoint")
        return folders.get("output", {})


@contextlib.contextmanager
def _logs_in_trace(world: World) -> Iterator[None]:
    """An error that the product logs and survives is a violation too, unless a fault raised it."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not record.exc_info:
                owner = getattr(getcurrent(), "owner", None)
                world.note(f"{f'worker {owner.worker}' if owner else 'operator'}: {record.getMessage()}")
            elif not isinstance(record.exc_info[1], ApiUnavailable):
                world.violate(self.format(record))

    loggers = [logging.getLogger(name) for name in ("virtualflow", "virtualflow_operator")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [Handler()], False
    try:
        yield
    finally:
        for logger, settings in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = settings
