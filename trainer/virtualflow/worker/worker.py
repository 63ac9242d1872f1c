"""A script running as one of a job's workers, from `vf.init()` to its exit."""

import socket
import threading
import time
import weakref
from pathlib import Path
from typing import NoReturn

from virtualflow.checkpoint.output import Output
from virtualflow.checkpoint.store import Store
from virtualflow.engines.choice import Engines
from virtualflow.engines.collectives import CollectiveEngine
from virtualflow.engines.nccl import CONNECT_SECONDS, NcclEngine
from virtualflow.engines.zeromq import ZeroMQEngine
from virtualflow.errors import FatalError
from virtualflow.logs import log
from virtualflow.protocol import fingerprint
from virtualflow.protocol.chief import Chiefdom
from virtualflow.protocol.journal import Journal, Record
from virtualflow.step.lanes import Lanes
from virtualflow.task import Task, Tree
from virtualflow.worker.agent import Agent
from virtualflow.worker.call import Call
from virtualflow.worker.checkpoint_writer import Writer
from virtualflow.worker.elastic import Abandoned, ElasticLoop
from virtualflow.worker.formation import Formation
from virtualflow.worker.history import HistoryFile
from virtualflow.worker.link import OperatorLink
from virtualflow.worker.peers import Overtaken, Peers
from virtualflow.worker.process import Process, outcome_of
from virtualflow.worker.resumption import Resumption, make_checkpoint
from virtualflow.worker.sockets import Sockets
from virtualflow_api.messages import MAX_NAME, NOT_CONNECTED, Outcome, Port, Progress, State, Verdict, WorkerConfig

OPERATOR_PATIENCE_SECONDS = 5
FLUSH_SECONDS = 120
SLOW_CONNECT_SECONDS = 30


class Worker:
    def __init__(self, config: WorkerConfig, token: str, key: str) -> None:
        """From here on errors reach the job's status. Call `start` once TensorFlow is configured."""
        self.config = config
        self.link = OperatorLink(config.id)
        self._token = token
        self._process = Process(config.outcome_path)
        self._process.catch_exceptions()
        self._sockets = Sockets(config.listen, key)
        self._output: Output | None = None

    def start(self, lanes: Lanes, devices: str) -> None:
        config, link = self.config, self.link
        link.update(devices=devices[:MAX_NAME])
        self._engines = self._make_engines(lanes.has_gpus)
        self._calls = 0
        self._script = fingerprint.of_script()
        self._subjects: dict[int, weakref.ref[object]] = {}
        self._failure: BaseException | None = None
        self._finished = False
        self._store = Store(config.storage, config.id) if config.storage else None
        self._writer = Writer(self._store, link, self._upload_output) if self._store else None
        self._journal = journal = Journal()
        self._peers = peers = Peers(config.id, self._sockets, journal, link)
        self._resumption = Resumption(self._store, journal, link)
        self._chiefdom = Chiefdom(config.id, journal, link)
        formation = Formation(config.virtual_nodes, peers, self._engines, lanes, journal, self._resumption, link)
        self._loop = ElasticLoop(formation, peers, journal, link, self._writer, HistoryFile(config.history, config.id))
        link.progress, link.pace = self._progress, self._loop.pace
        link.listeners.append(self._obey)
        self._process.listen(self._on_sigterm, self._on_script_end)
        Agent(config.listen, Port.AGENT, self._token, link)
        if config.abandoned_seconds:
            threading.Thread(target=self._watch_operator, args=[config.abandoned_seconds], daemon=True).start()

    def open_output(self) -> Path | None:
        self._output = Output(self._store) if self._store else None
        return self._output.path if self._output else None

    def is_chief(self) -> bool:
        if self._peers.call:
            return bool(self._loop.seat and self._loop.seat.is_chief)
        if not self._chiefdom.has_decided(self._calls):
            self._catch_up()
            if self._chiefdom.is_chief(self._calls) and self._output:
                self._output.download()  # What an earlier chief wrote.
        return self._chiefdom.is_chief(self._calls)

    def run(self, task: Task) -> Tree:
        if self._failure:
            raise FatalError("An earlier vf call raised an error, so this worker cannot go on.") from self._failure
        index, records = self._calls, self._journal.records
        overview = self._catch_up() if index == len(records) else None
        if self._chiefdom.ends_as_chief(index):
            self._upload_output()
            self._chiefdom.mark_performed(index)
        call = Call(index, task, self._script, self._journal.progress)
        subject = self._subject(call)
        saved = None if overview or self._peers.holds_state else self._resumption.state_for(call)
        bookmark, saved = saved and saved.get("bookmark"), None
        if index == len(self._journal.records):
            self._peers.call = call
            try:
                if overview and overview["call"] and overview["call"]["index"] == index:
                    call.must_match(overview["call"]["fingerprint"])
                task.prepare(lambda: self._peers.bookmark(index) or bookmark)
                return self._take_part(call, subject)
            except Overtaken:
                self.link.start(None)
            finally:
                self._peers.call = None
                self._peers.withdraw()
        record = self._journal.records[index]
        call.must_match(record.fingerprint)
        if record.parts:
            call.load({"tick": 0, "parts": record.parts})
        self._calls += 1
        return record.result

    def _take_part(self, call: Call, subject: int | None) -> Tree:
        try:
            result = self._loop.run(call)
        except Abandoned:
            self._leave()
        except Overtaken:
            raise
        except BaseException as error:
            self._failure = error
            raise
        seat = self._loop.seat
        assert seat
        call.observe()
        parts = None if subject is None else call.save()["parts"]
        self._journal.append(
            Record(call.fingerprint, result, call.progress.to_dict(), subject, parts, seat.membership.chief)
        )
        self._calls += 1
        if seat.is_chief and self._writer and (parts or self._writer.due):
            self._writer.submit(make_checkpoint(self._journal))
        return result

    def _catch_up(self) -> Tree:
        """Learns what the job has done, from its workers or else its checkpoint. Returns a holder's overview."""
        if self._peers.holds_state:
            return None
        overview = self._peers.survey()
        if overview is None:
            self._resumption.refresh()
        return overview

    def _subject(self, call: Call) -> int | None:
        if (subject := call.task.subject) is None:
            return None
        first = next((index for index, known in self._subjects.items() if known() is subject), call.index)
        self._subjects[first] = weakref.ref(subject)
        return first

    def _progress(self) -> Progress:
        call = self._peers.call
        return call.progress if call else self._journal.progress

    def _upload_output(self) -> None:
        if self._output:
            self._output.upload()

    def _make_engines(self, has_gpus: bool) -> Engines:
        if self.config.engine == "zeromq":
            return Engines(ZeroMQEngine(self.config.id, Port.ENGINE, self._sockets))

        def on_hang() -> None:
            self._process.exit(Outcome(verdict=Verdict.LEFT, message="An aborted exchange did not return."))

        port = Port.ENGINE if self.config.listen == "*" else _free_port()
        nccl = NcclEngine(self._on_connecting, on_hang) if has_gpus else None
        return Engines(CollectiveEngine(self.config.id, port, on_hang), nccl)

    def _on_connecting(self, seconds: float) -> None:
        # NCCL may take longer than the operator lets a group wait, so it has a limit of its own.
        self.link.start("waiting_seconds")
        if seconds > SLOW_CONNECT_SECONDS:
            self.link.warn(
                NOT_CONNECTED,
                f"NCCL has been connecting for over {SLOW_CONNECT_SECONDS} s, and is given {CONNECT_SECONDS}. Check "
                "that workers reach each other on all ports. With NCCL_DEBUG=INFO their logs show what it tries.",
            )

    def _obey(self) -> None:
        link = self.link
        if number := link.membership.number if link.abandoned else link.membership.interrupts:
            self._engines.abort(number)
        dismissed = link.orders and self.config.id in link.orders.dismissed
        if dismissed or (link.abandoned and not self._is_needed()):
            threading.Thread(target=self._leave, daemon=True).start()

    def _is_needed(self) -> bool:
        return self._peers.holds_state and not self._finished

    def _on_sigterm(self) -> None:
        if not self._is_needed():
            self._leave()
        log("handing over, after SIGTERM")
        self.link.update(leaving=True)
        if not self.link.wait_until(
            lambda: self.config.id in self.link.membership.donor_ids, OPERATOR_PATIENCE_SECONDS
        ):
            self.link.abandon()

    def _watch_operator(self, seconds: float) -> None:
        # Counted in rounds, so that time in which this process stood still, as on a sleeping laptop, does not count.
        quiet, heard = 0, self.link.heard
        while quiet < seconds:
            time.sleep(1)
            quiet, heard = quiet + 1 if self.link.heard == heard else 0, self.link.heard
        log(f"stopping, after {seconds:.0f} s without a word from the operator")
        self.link.abandon()

    def _leave(self) -> NoReturn:
        if self._writer:
            self._writer.flush(FLUSH_SECONDS)
        self._process.exit(Outcome(verdict=Verdict.LEFT))

    def _on_script_end(self, exit_code: object) -> None:
        if self._failure:
            self._process.record(outcome_of(self._failure))
            return
        if not exit_code:
            self._peers.announce_end()
        if self.is_chief():
            self._upload_output()
        if self._chiefdom.completes_job(self._calls):
            if self._writer and self._journal.records:
                self._writer.ensure(make_checkpoint(self._journal))
            self._process.record(Outcome(verdict=Verdict.COMPLETED, progress=self._journal.progress))
        elif exit_code:
            self._process.record(
                Outcome(verdict=Verdict.CRASHED, message=f"The script called sys.exit({exit_code!r}).")
            )
        else:
            self._hold_final_state()

    def _hold_final_state(self) -> NoReturn:
        """Should the chief die before its script ends, its stand-in gets the final state from here."""
        if self.is_chief():
            self._chiefdom.mark_performed(self._calls)
        if self._writer:
            self._writer.flush()
        self._finished = True
        self.link.start(None)
        self.link.update(state=State.FINISHED)
        self.link.wait_until(lambda: self.link.abandoned)
        self._leave()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
