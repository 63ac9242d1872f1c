"""The questions that workers ask each other, and their answers."""

import contextlib
from collections.abc import Callable, Sequence

from virtualflow.errors import FatalError
from virtualflow.protocol.journal import Journal
from virtualflow.task import Interrupted, Tree
from virtualflow.worker.board import Board, Question
from virtualflow.worker.call import Call
from virtualflow.worker.link import OperatorLink
from virtualflow.worker.sockets import Sockets
from virtualflow_api.messages import Peer

Key = tuple[str, int, int, int]
"""What is posted, the membership's number, the call, and a tick."""


class Overtaken(BaseException):
    """The job has finished the current call without this worker. Its record is now in the journal."""


class Peers:
    def __init__(self, worker: int, sockets: Sockets, journal: Journal, link: OperatorLink) -> None:
        self.worker = worker
        self.holds_state = False
        """This worker has been given the job's state, or has originated it."""
        self.call: Call | None = None
        self._journal = journal
        self._link = link
        self._posts: dict[Key, Tree] = {}
        self._donating = 0
        self._ended = False
        self._board = Board(sockets, self._answer)
        link.listeners.append(self._board.refresh)

    def post(self, key: Key, value: Tree) -> None:
        self._posts[key] = value
        self._board.refresh()

    def withdraw(self, keep: Callable[[Key], bool] = lambda key: False) -> None:
        self._posts = {key: value for key, value in self._posts.items() if keep(key)}
        self._board.refresh()

    def release_state(self) -> None:
        """After an exchange, every member has its copy."""
        if any(key[0] == "state" for key in self._posts):
            self.withdraw(keep=lambda key: key[0] != "state")

    def announce_donation(self, number: int) -> None:
        """A donor goes no further in the script, so members that are in a later call must not wait for it."""
        self._donating = number

    def announce_end(self) -> None:
        self._ended = True
        self._board.refresh()

    def fetch(self, peers: Sequence[Peer], key: Key) -> list[Tree]:
        """Waits until each peer has posted `key`. Raises `Interrupted` or `Overtaken` if that cannot happen."""
        _, number, call, _ = key

        def check() -> None:
            if self._link.interrupts(number):
                raise Interrupted

        def ask(asked: Sequence[Peer], question: Question) -> list[Tree]:
            self._link.start("waiting_seconds")
            answers = self._board.ask(asked, question, check, on_data=lambda: self._link.start("waiting_seconds"))
            self._link.start(None)
            return answers

        answers = ask(peers, {"about": "post", "key": key})
        for peer, answer in zip(peers, answers, strict=True):
            if "finished" in answer:
                self._journal.merge(ask([peer], {"about": "journal", "since": call})[0])
                raise Overtaken
            if "ended" in answer:
                raise FatalError(
                    f"This worker made vf call {call + 1}, but the script of worker {peer.id} ended without it. All "
                    "workers must make the same vf calls: do not put one under `if vf.is_chief()`.",
                    reason="CallMismatch",
                )
        if any("stale" in answer for answer in answers):
            raise Interrupted
        check()
        return [answer["value"] for answer in answers]

    def survey(self) -> Tree:
        """For a newcomer: brings the journal up to date while the group trains on.

        Returns the overview of the peer that is furthest on, with everyone's pace, or None if none of them holds the
        job's state.
        """
        while True:
            self._link.wait_until(lambda: self._link.orders or self._link.abandoned)
            with contextlib.suppress(Interrupted):
                return self._survey(self._link.membership.peers)

    def bookmark(self, index: int) -> Tree:
        """Where the group is in this call, if it is in it and this worker is outside the group."""
        overview = None if self.holds_state else self.survey()
        call = overview and overview["call"]
        return call["bookmark"] if call and call["index"] == index else None

    def _survey(self, everyone: list[Peer]) -> Tree:
        def check() -> None:
            if any(peer not in self._link.membership.peers for peer in everyone):
                raise Interrupted

        peers = [peer for peer in everyone if peer.id != self.worker]
        overviews = self._board.ask(peers, {"about": "overview"}, check, lambda: None)
        for overview in overviews:
            self._journal.merge(overview["summary"])
        if not peers:
            return None
        peer, best = max(zip(peers, overviews, strict=True), key=lambda pair: (pair[1]["holds"], pair[1]["finished"]))
        if best["finished"] > (since := len(self._journal.records)):
            self._journal.merge(self._board.ask([peer], {"about": "journal", "since": since}, check, lambda: None)[0])
        return best | {"paces": [overview["pace"] for overview in overviews]} if best["holds"] else None

    def _answer(self, question: Question) -> Tree:
        call = self.call
        if question["about"] == "journal":
            return self._journal.save(question["since"])
        if question["about"] == "overview":
            return {
                "holds": self.holds_state,
                "finished": len(self._journal.records),
                "summary": self._journal.summary(),
                "pace": (pace := self._link.pace()) and pace.to_dict(),
                "call": call and {"index": call.index, "fingerprint": call.fingerprint, "bookmark": call.bookmark},
            }
        key: Key = tuple(question["key"])
        _, number, index, _ = key
        posts = self._posts  # Read first: posts are withdrawn after the call's record is written.
        if index < len(self._journal.records):
            return {"finished": True}
        if key in posts:
            return {"value": posts[key]}
        if self._ended:
            return {"ended": True}
        if self._donating == number and call and index > call.index:
            return {"value": None}
        return {"stale": True} if self._link.interrupts(number) else None
