"""Values that a worker publishes for others to fetch. This is the one way in which a call's state travels.

A forming group, a group of mixed numerics, a newcomer that catches up and a tie-break all use `publish_state` and
`fetch_state`. So each of them is spared the frozen arrays that it has already, and can fetch from several workers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from virtualflow.core import codec
from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.group.peer_client import PeerClient, Wait
from virtualflow.core.group.peer_server import PeerServer
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol.journal import Journal, JournalPage
from virtualflow.core.protocol.peer_messages import (
    POST_ANSWER,
    AskJournal,
    AskPost,
    AskState,
    CallIsFinished,
    CallState,
    GroupIsInterrupted,
    PostAnswer,
    Posted,
    PostKey,
    Question,
    ScriptHasEnded,
    Topic,
)
from virtualflow.core.protocol.state_copy import from_shares, share_of
from virtualflow.core.task import Interrupted
from virtualflow_api.messages import Peer


@dataclass
class Posts:
    """What this worker has published, and its way to what others have. Any thread may publish and withdraw."""

    server: PeerServer
    peers: PeerClient
    machine: StateMachine
    journal: Journal
    reporter: Reporter
    current_call: Callable[[], Call | None]

    def __post_init__(self) -> None:
        self._posts: dict[PostKey, Posted] = {}
        self.server.route(AskPost, lambda question: self._look_up(question.key))
        self.server.route(AskState, self._answer_state)

    def publish(self, key: PostKey, value: Tree) -> None:
        self._posts[key] = Posted(value=value)
        self.server.refresh()

    def publish_state(self, key: PostKey, state: CallState) -> None:
        self.publish(key, state.to_tree())

    def withdraw(self, topic: Topic) -> None:
        for key in [key for key in list(self._posts) if key.topic == topic]:
            self._posts.pop(key, None)
            self.server.refresh()

    def withdraw_all(self) -> None:
        """Spares the snapshot of the catch-up log, which outlasts a change of the group."""
        for key in [key for key in list(self._posts) if key.topic != "snapshot"]:
            self._posts.pop(key, None)
        self.server.refresh()

    def fetch(self, peers: Sequence[Peer], key: PostKey, wait: Wait | None = None) -> list[Tree]:
        """Waits until each peer has published `key`, and raises `Interrupted` if that cannot happen.

        If the reason is that a peer has finished the call, its record is then in the journal. With no `wait`, this
        waits for as long as the group of the key's membership is not interrupted.
        """
        return self._fetch(peers, AskPost(key=key), wait)

    def fetch_state(self, call: Call, sources: Sequence[Peer], key: PostKey, wait: Wait | None = None) -> CallState:
        """Fetches a state that all the sources have published, a share from each. It fails as `fetch` does.

        The call is not changed, so a transfer that breaks off leaves its old state whole.
        """
        question = AskState(key=key, holders=[source.id for source in sources], has=list(call.frozen))
        if (state := from_shares(self._fetch(sources, question, wait))) is None:
            raise Interrupted("the members' states are laid out differently")
        return CallState.model_validate(state)

    def ask_group(self, peers: Sequence[Peer], question: Question, membership: int) -> list[Tree]:
        """Asks with no timeout, until that membership's group is interrupted. The operator sees how long this waits."""

        def is_interrupted() -> bool:
            return self.machine.life.is_interrupted(membership)

        self.reporter.start_timer("waiting_seconds")
        answers = self.peers.ask(peers, question, Wait(unless=is_interrupted, on_data=self.reporter.restart_wait))
        self.reporter.start_timer(None)
        return answers

    def _fetch(self, peers: Sequence[Peer], question: AskPost | AskState, wait: Wait | None) -> list[Tree]:
        key = question.key

        def ask(asked: Sequence[Peer], what: Question) -> list[Tree]:
            return self.peers.ask(asked, what, wait) if wait else self.ask_group(asked, what, key.membership)

        answers = [POST_ANSWER.validate_python(answer) for answer in ask(peers, question)]
        for peer, answer in zip(peers, answers, strict=True):
            if isinstance(answer, CallIsFinished):
                self.journal.merge_page(JournalPage.model_validate(ask([peer], AskJournal(since=key.call))[0]))
                raise Interrupted
            if isinstance(answer, ScriptHasEnded):
                raise FatalError(
                    f"This worker made vf call {key.call + 1}, but the script of worker {peer.id} ended without it. "
                    "All workers must make the same vf calls: do not put one under `if vf.is_chief()`.",
                    reason="CallMismatch",
                )
        values = [answer.value for answer in answers if isinstance(answer, Posted)]
        if len(values) < len(answers) or (not wait and self.machine.life.is_interrupted(key.membership)):
            raise Interrupted
        return values

    def _answer_state(self, question: AskState) -> PostAnswer | None:
        answer, holders = self._look_up(question.key), question.holders
        if not isinstance(answer, Posted):
            return answer
        state = codec.by_name(answer.value, set(question.has))
        return Posted(value=share_of(state, holders.index(self.machine.life.worker), len(holders)))

    def _look_up(self, key: PostKey) -> PostAnswer | None:
        # These are read first, since posts are withdrawn, and the script ends, after the call's record is written.
        life, call, post = self.machine.life, self.current_call(), self._posts.get(key)
        if self.journal.has_finished(key.call):
            return CallIsFinished(finished=True)
        if post:
            return post
        if life.has_ended:
            return ScriptHasEnded(ended=True)
        if life.hands_over_to(key.membership) and call and key.call > call.index:
            return Posted(value=None)  # A leaving worker goes no further in the script.
        return GroupIsInterrupted(stale=True) if life.is_interrupted(key.membership) else None
