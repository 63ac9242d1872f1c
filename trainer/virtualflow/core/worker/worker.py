"""A script running as one of a job's workers: this puts the worker's parts together, and is what a back end calls."""

import os
from functools import partial
from pathlib import Path

from virtualflow.core.audit.auditor import Auditor
from virtualflow.core.audit.step_recorder import StepRecorder
from virtualflow.core.audit.tie_break import Recomputer
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import Resumption
from virtualflow.core.checkpoint.store import Store
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.codec import Tree
from virtualflow.core.comm.connector import Connector
from virtualflow.core.errors import FatalError
from virtualflow.core.executor import Executor
from virtualflow.core.group.catch_up_client import CatchUpClient
from virtualflow.core.group.catch_up_log import CatchUpLog
from virtualflow.core.group.output_sharing import OutputSharing
from virtualflow.core.group.peer_client import PeerClient
from virtualflow.core.group.peer_poll import PeerPoll
from virtualflow.core.group.peer_server import PeerServer
from virtualflow.core.group.posts import Posts
from virtualflow.core.group.program_sharing import ProgramSharing
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.group.spare_memory import SpareMemory
from virtualflow.core.host.host import Host
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.open_call import OpenCall, run_to_end
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.output.output_copy import OutputCopy
from virtualflow.core.protocol import events
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.lifecycle import Lifecycle
from virtualflow.core.storage.retry import StorageRetry
from virtualflow.core.task import Task
from virtualflow.core.worker.chase import GroupChase
from virtualflow.core.worker.chief_sections import ChiefSections
from virtualflow.core.worker.effects import Effects
from virtualflow.core.worker.elastic_loop import ElasticLoop
from virtualflow.core.worker.ending import Ending, leave
from virtualflow.core.worker.formation import Formation
from virtualflow.core.worker.history import HistoryFile
from virtualflow.core.worker.last_writes import LastWrites
from virtualflow.core.worker.missed_result import MissedResult
from virtualflow.core.worker.operator_link import OperatorLink
from virtualflow.core.worker.probe import Probe
from virtualflow.core.worker.redo import Redo
from virtualflow.core.worker.script_calls import ScriptCalls
from virtualflow.core.worker.standby import Standby
from virtualflow_api.bounds import MAX_NAME
from virtualflow_api.messages import (
    CONFIG_VARIABLE,
    KEY_VARIABLE,
    PROTOCOL,
    Progress,
    WorkerConfig,
)


class ElasticWorker:
    """One worker, from `vf.init()` to its exit.

    Once it is made, errors reach the job's status. A back end then configures its framework, calls `start`, and makes
    each of the script's calls through `run` or `open`.
    """

    def __init__(self, config: WorkerConfig, host: Host, probe: Probe | None = None) -> None:
        self.config = config
        self.host = host
        self.probe = probe
        self.reporter = Reporter(config.id, host.clock)
        life = Lifecycle(config.id, config.storage is not None)
        self.machine = StateMachine(life, host.clock, lambda effect: self._effects.carry_out(effect))
        self._retrying = StorageRetry(config.storage.folder if config.storage else "", host.clock, self.reporter)
        self._journal = Journal()

    @classmethod
    def from_environment(cls) -> "ElasticWorker | None":
        """Returns None outside a job."""
        # These are taken out of the environment, so that the script's own child processes do not pose as this worker.
        text, key = (os.environ.pop(name, "") for name in (CONFIG_VARIABLE, KEY_VARIABLE))
        if not text:
            return None
        config = WorkerConfig.model_validate_json(text)
        host = Host(config, key)
        if config.protocol != PROTOCOL:
            raise FatalError(
                f"The worker speaks protocol {PROTOCOL}, and the operator {config.protocol}. "
                "Upgrade the older of the two.",
                "ProtocolMismatch",
            )
        return cls(config, host, Probe.from_environment())

    def start(self, executor: Executor) -> None:
        """Puts the worker together, and opens it to the operator and to other workers."""
        config, host, machine, journal, reporter = self.config, self.host, self.machine, self._journal, self.reporter
        clock = host.clock
        reporter.update(devices=executor.backend.devices.description[:MAX_NAME])
        connector = Connector(config, executor.backend, host.mesh_sockets, reporter, host.process.exit)

        auditor = Auditor(config, executor, journal, reporter)
        store = self._retrying(partial(Store, config.storage, config.id, auditor.pins)) if config.storage else None
        recorder = StepRecorder(config, store, executor.backend.numerics, clock)
        copy = OutputCopy(
            partial(self._make_output_folder, store),
            lambda: machine.life.newest.number,
            is_shared=bool(store and store.folder.local),
        )
        self.output = output = JobOutput(store, copy, journal, reporter, is_audited=bool(config.audit_steps))
        writer = CheckpointWriter(store, clock, reporter, journal, output) if store else None
        last_writes = LastWrites(host, machine, journal, reporter, output, writer)
        resumption = Resumption(store, journal, reporter, self._retrying, output)

        sharing = OutputSharing(copy, may_be_shared=store is None)
        server = PeerServer(host, machine, sharing, executor.allocate)
        peers = PeerClient(host, server.rpc, machine, reporter, sharing)
        posts = Posts(server, peers, machine, journal, reporter, self._current_call)
        self.programs = ProgramSharing(executor.backend, machine, server, peers)
        poll = PeerPoll(server, peers, machine, journal, reporter, self._current_call, lambda: loop.step_timing())

        solo_group = partial(SoloGroup, config.virtual_nodes, executor, clock)
        spare_memory = SpareMemory(executor, clock, connector.touch_buffers)
        catch_up_log = CatchUpLog(executor, clock, posts, spare_memory)
        standby = Standby(clock, machine, poll, journal)
        formation = Formation(
            virtual_nodes=config.virtual_nodes,
            executor=executor,
            connector=connector,
            clock=clock,
            machine=machine,
            posts=posts,
            journal=journal,
            resumption=resumption,
            reporter=reporter,
            catch_up_log=catch_up_log,
            catch_up_client=CatchUpClient(
                executor, clock, machine, peers, poll, posts, reporter, solo_group, spare_memory
            ),
            auditor=auditor,
            solo_group=solo_group,
        )
        loop: ElasticLoop = ElasticLoop(
            clock=clock,
            machine=machine,
            formation=formation,
            standby=standby,
            posts=posts,
            journal=journal,
            reporter=reporter,
            writer=writer,
            history=HistoryFile(config.history, config.id),
            probe=self.probe,
            recomputer=Recomputer(config.virtual_nodes, executor, auditor, clock, machine, posts, reporter, writer),
            recorder=recorder,
            sections=ChiefSections(clock, machine, server, peers, output, reporter),
            redo=Redo(machine, server, posts, formation),
            missed_result=MissedResult(machine, server, peers, executor, reporter),
        )

        leave_job = partial(leave, host, writer, recorder)
        self._effects: Effects = Effects(clock, machine, reporter, connector, posts, catch_up_log, standby, leave_job)
        self._calls: ScriptCalls = ScriptCalls(
            host=host,
            machine=machine,
            journal=journal,
            reporter=reporter,
            resumption=resumption,
            output=output,
            recorder=recorder,
            posts=posts,
            poll=poll,
            chase=GroupChase(clock, machine, poll, journal, reporter),
            loop=loop,
            retrying=self._retrying,
            leave=leave_job,
        )
        ending = Ending(host, machine, journal, self._calls, output, recorder, writer, last_writes)
        host.process.listen(lambda: machine.handle(events.Terminated()), ending.on_script_end)
        link = OperatorLink(host, machine, reporter, self._calls, loop, recorder, writer)
        host.open_agent(link)
        if seconds := config.abandoned_seconds:
            clock.start_thread("operator-watch", partial(link.watch, seconds))

    def run(self, task: Task) -> Tree:
        """Makes a call whose iterations are the task's `advance`, and returns its result."""
        return run_to_end(task, self._calls.iterations(task, can_rewind=True))

    def open(self, task: Task) -> OpenCall:
        """Opens a call whose iterations are the body of the script's own loop."""
        return OpenCall(self._calls.iterations(task, can_rewind=False))

    def is_chief(self) -> bool:
        """Whether this worker should run chief-only code here. Within a call, the answer may wait for the chief."""
        return self._calls.is_chief()

    def is_done_with(self, model: object) -> bool:
        """Whether the job is past the next call, and past the script's last use of this model."""
        return self._calls.is_done_with(model)

    def checks_data(self, reads_weights: bool) -> bool:
        """Whether the next call's fingerprint is to cover the values of its data."""
        return self._calls.checks_data(reads_weights)

    def open_output(self) -> Path:
        return self._retrying(self.output.open)

    @property
    def progress(self) -> Progress:
        return self._calls.progress

    def _current_call(self) -> Call | None:
        return self._calls.current

    def _make_output_folder(self, store: Store | None) -> Path:
        if not (store and store.folder.local):
            return self.host.make_output_folder(has_storage=store is not None)
        (path := store.folder.local / "output").mkdir(parents=True, exist_ok=True)
        return path
