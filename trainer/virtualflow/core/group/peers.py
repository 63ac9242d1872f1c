"""Asking other workers, and answering them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from virtualflow.core import codec
from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.comm.sockets import files_needed
from virtualflow.core.errors import FatalError
from virtualflow.core.group.catch_up_log import CatchUpLog
from virtualflow.core.group.output_sharing import OutputSharing
from virtualflow.core.host.host import Host
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol.journal import Journal, JournalPage
from virtualflow.core.protocol.message import OUR_ENVELOPE, Envelope, Message
from virtualflow.core.protocol.peer_messages import (
    POST_ANSWER,
    QUESTION,
    AskFiles,
    AskJournal,
    AskOverview,
    AskPiece,
    AskPost,
    AskSection,
    CallIsFinished,
    CallOverview,
    GroupIsInterrupted,
    Overview,
    PostAnswer,
    Posted,
    PostKey,
    Question,
    ScriptHasEnded,
)
from virtualflow.core.task import Interrupted
from virtualflow_api.messages import NOT_CONNECTED, PEERS_UNREACHABLE, Outcome, Peer, Port, StepTiming, Verdict

ASK_AGAIN_SECONDS = 10
"""A connection that breaks loses its messages. The operator notices that in a group, but not outside one."""
WARN_AT_ATTEMPT = 2
GIVE_UP_AT_ATTEMPT = 12
OUTPUT = "output checksum"


class Survey(NamedTuple):
    call: CallOverview | None
    """The call of the peer that is furthest on."""
    paces: list[StepTiming]


class Peers:
    def __init__(
        self,
        host: Host,
        machine: StateMachine,
        journal: Journal,
        reporter: Reporter,
        catch_up_log: CatchUpLog,
        output: OutputSharing,
        pace: Callable[[], StepTiming | None],
        allocate: Callable[[int], memoryview],
    ) -> None:
        self.call: Call | None = None
        """The call that this worker is in, unless the job has finished it."""
        self.answer_section: Callable[[AskSection], Message | None] = lambda question: None
        self._output = output
        self._clock = host.clock
        self._process = host.process
        self._open_files = host.open_files
        self._machine = machine
        self._journal = journal
        self._reporter = reporter
        self._pace = pace
        self._catch_up_log = catch_up_log
        self._posts: dict[PostKey, Tree] = {}
        self._rpc_server = host.open_rpc_server(self._answer, allocate)
        machine.listeners.append(self._rpc_server.refresh)
        catch_up_log.on_news = self._rpc_server.refresh

    def refresh(self) -> None:
        """Has the questions that wait looked at again."""
        self._rpc_server.refresh()

    def post(self, key: PostKey, value: Tree) -> None:
        self._posts[key] = value
        self._rpc_server.refresh()

    def withdraw_posts(self, keep: Callable[[PostKey], bool] = lambda key: False) -> None:
        self._posts = {key: value for key, value in self._posts.items() if keep(key)}
        self._rpc_server.refresh()

    def release_state(self) -> None:
        """After an exchange, every member has its copy."""
        if any(key.topic == "state" for key in self._posts):
            self.withdraw_posts(keep=lambda key: key.topic != "state")

    def fetch(self, peers: Sequence[Peer], key: PostKey, has: Iterable[str] = ()) -> list[Tree]:
        """Waits until each peer has posted `key`, and raises `Interrupted` if that cannot happen.

        If the reason is that a peer has finished the call, its record is then in the journal.
        """

        def check() -> None:
            if self._machine.life.is_interrupted(key.membership):
                raise Interrupted

        def ask(asked: Sequence[Peer], question: Question) -> list[Tree]:
            self._reporter.start_timer("waiting_seconds")
            answers = self.ask(asked, question, check, on_data=self._reporter.restart_wait)
            self._reporter.start_timer(None)
            return answers

        answers = [POST_ANSWER.validate_python(answer) for answer in ask(peers, AskPost(key=key, has=list(has)))]
        for peer, answer in zip(peers, answers, strict=True):
            if isinstance(answer, CallIsFinished):
                self._journal.merge_page(JournalPage.model_validate(ask([peer], AskJournal(since=key.call))[0]))
                raise Interrupted
            if isinstance(answer, ScriptHasEnded):
                raise FatalError(
                    f"This worker made vf call {key.call + 1}, but the script of worker {peer.id} ended without it. "
                    "All workers must make the same vf calls: do not put one under `if vf.is_chief()`.",
                    reason="CallMismatch",
                )
        values = [answer.value for answer in answers if isinstance(answer, Posted)]
        if len(values) < len(answers):
            raise Interrupted
        check()
        return values

    def survey(self) -> Survey | None:
        """For a worker outside the group: brings the journal up to date while the group trains on.

        Returns None if no peer holds the job's state.
        """
        self._machine.wait_until(lambda life: life.desired or life.abandoned)
        for attempt in itertools.count(1):
            everyone = self._machine.life.newest.peers
            with contextlib.suppress(Interrupted):
                survey = self._survey(everyone)
                break
            message = (
                f"Worker {self._machine.life.worker} gets no answer from the workers at "
                f"{', '.join(peer.address for peer in everyone[:8])}. Check that they can reach each other, on port "
                f"{Port.PEER_RPC}, and that none is stuck in a long call into C."
            )
            if attempt == WARN_AT_ATTEMPT:
                self._reporter.warn(PEERS_UNREACHABLE, message)
            if attempt == GIVE_UP_AT_ATTEMPT:
                self._process.exit(Outcome(verdict=Verdict.CRASHED, reason=PEERS_UNREACHABLE, message=message))
        self._reporter.withdraw(PEERS_UNREACHABLE)
        return survey

    def data_position(self, index: int) -> Tree:
        """Where the group is in this call, if it is in it and this worker is outside the group."""
        survey = None if self._machine.life.holds_state else self.survey()
        return survey.call.data_position if survey and survey.call and survey.call.index == index else None

    def _survey(self, everyone: list[Peer]) -> Survey | None:
        heard = self._clock.now()

        def hear() -> None:
            nonlocal heard
            heard = self._clock.now()

        def check() -> None:
            has_left = any(peer not in self._machine.life.newest.peers for peer in everyone)
            if has_left or self._clock.now() - heard > ASK_AGAIN_SECONDS:
                raise Interrupted

        def ask(asked: Sequence[Peer], question: Question) -> list[Tree]:
            return self.ask(asked, question, check, hear)

        if not (peers := [peer for peer in everyone if peer.id != self._machine.life.worker]):
            return None
        overviews = [Overview.model_validate(answer) for answer in ask(peers, AskOverview())]
        for overview in overviews:
            self._journal.merge_summary(overview.summary)
        peer, best = max(zip(peers, overviews, strict=True), key=lambda pair: (pair[1].holds, pair[1].finished))
        if best.finished > (since := len(self._journal.records)):
            self._journal.merge_page(JournalPage.model_validate(ask([peer], AskJournal(since=since))[0]))
        paces = [StepTiming.model_validate(overview.pace) for overview in overviews if overview.pace]
        return Survey(best.call, paces) if best.holds else None

    def ask(
        self, peers: Sequence[Peer], question: Question, check: Callable[[], None], on_data: Callable[[], None]
    ) -> list[Tree]:
        """Returns the peers' answers, once this worker has the output files that they had when they answered."""
        answers = self._ask(peers, question, check, on_data)
        for checksum, peer in {answer[OUTPUT]: peer for peer, answer in zip(peers, answers, strict=True)}.items():
            if checksum and checksum != self._output.checksum():
                self._output.fetch(partial(self._ask_one, peer, check, on_data))
        return answers

    def _ask_one(self, peer: Peer, check: Callable[[], None], on_data: Callable[[], None], question: Question) -> Tree:
        return self._ask([peer], question, check, on_data)[0]

    def _ask(
        self, peers: Sequence[Peer], question: Question, check: Callable[[], None], on_data: Callable[[], None]
    ) -> list[Tree]:
        """All talk between workers passes here, so this is where a peer is refused."""
        # Out of files, ZeroMQ aborts the process, or keeps trying to connect and says nothing.
        if (needed := files_needed(len(peers))) > self._open_files:
            self._refuse(
                "TooFewOpenFiles",
                f"Worker {self._machine.life.worker} needs {needed} open files to reach {len(peers)} other workers, "
                f"but its hard limit is {self._open_files}. Raise that limit (`ulimit -Hn`, or on a cluster "
                "LimitNOFILE of the nodes' container runtime), or use fewer workers.",
            )
        answers = self._rpc_server.ask(peers, question.to_wire(), check, on_data)
        for peer, answer in zip(peers, answers, strict=True):
            if (theirs := Envelope.model_validate(answer)) != OUR_ENVELOPE:
                self._refuse(
                    "ReleaseMismatch",
                    f"Worker {peer.id} runs VirtualFlow {theirs.release}, and worker {self._machine.life.worker} runs "
                    f"{OUR_ENVELOPE.release}. Workers of two releases cannot train together. To change the release, "
                    "suspend the job, give it the new image, and resume it.",
                )
        return answers

    def _refuse(self, reason: str, message: str) -> NoReturn:
        """A worker that has nothing to lose stops for good. One that holds the job's state waits for another group."""
        if not self._machine.life.holds_state:
            raise FatalError(message, reason)
        self._reporter.warn(NOT_CONNECTED, message)
        raise Interrupted(message)

    def _answer(self, asked: Tree) -> Tree:
        if Envelope.model_validate(asked) != OUR_ENVELOPE:
            return OUR_ENVELOPE.to_tree()
        answer: Message | None
        match QUESTION.validate_python(asked):
            case AskJournal(since=since):
                answer = self._journal.page(since)
            case AskOverview():
                answer = self._overview()
            case AskPost(key=key, has=has):
                answer = self._look_up(key, has)
            case AskSection() as section:
                answer = self.answer_section(section)
            case AskFiles() | AskPiece() as files:
                return self._output.answer(files).to_wire()
            case question:
                answer = self._catch_up_log.answer(question)
        return answer and answer.to_wire() | {OUTPUT: self._output.checksum()}

    def _overview(self) -> Overview:
        call, pace = self.call, self._pace()
        return Overview(
            holds=self._machine.life.holds_state,
            finished=len(self._journal.records),
            summary=self._journal.summary(),
            pace=pace.to_dict() if pace else None,
            call=CallOverview(
                index=call.index,
                fingerprint=call.fingerprint,
                data_position=call.data_position,
                iteration=call.iteration,
            )
            if call
            else None,
        )

    def _look_up(self, key: PostKey, has: list[str]) -> PostAnswer | None:
        # Read first: posts are withdrawn, and the script ends, after the call's record is written.
        posts, life, call = self._posts, self._machine.life, self.call
        if self._journal.has_finished(key.call):
            return CallIsFinished(finished=True)
        if key in posts:
            return Posted(value=codec.by_name(posts[key], set(has)) if has else posts[key])
        if life.has_ended:
            return ScriptHasEnded(ended=True)
        if life.donates_to(key.membership) and call and key.call > call.index:
            return Posted(value=None)  # A donor goes no further in the script.
        return GroupIsInterrupted(stale=True) if life.is_interrupted(key.membership) else None
