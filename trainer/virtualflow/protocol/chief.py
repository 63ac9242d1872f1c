"""Who runs chief-only code, so that it runs at least once although chiefs come and go.

A stretch of the script belongs to whoever was chief when the call before it ended. If that worker is lost before the
stretch ends, the others are past it already. So the operator names a newcomer to stand in as it runs the script.
"""

from virtualflow.protocol.journal import Journal
from virtualflow.worker.link import OperatorLink


class Chiefdom:
    def __init__(self, worker: int, journal: Journal, link: OperatorLink) -> None:
        self._worker = worker
        self._journal = journal
        self._link = link
        self._decided: dict[int, bool] = {}

    def has_decided(self, stretch: int) -> bool:
        return stretch in self._decided

    def is_chief(self, stretch: int) -> bool:
        """The answer does not change within a stretch."""
        if stretch not in self._decided:
            self._decided = {stretch: self._is_ours(stretch)}
            if not self._decided[stretch]:
                self._journal.merge({"skipped": [stretch]})
        return self._decided[stretch]

    def ends_as_chief(self, stretch: int) -> bool:
        return self._decided[stretch] if stretch in self._decided else self._is_ours(stretch)

    def mark_performed(self, stretch: int) -> None:
        self._journal.merge({"performed": [stretch]})

    def completes_job(self, last: int) -> bool:
        if self._journal.owed - {last}:
            return False
        return self.is_chief(last) or (last in self._journal.performed and self._stands_in)

    def _is_ours(self, stretch: int) -> bool:
        if stretch in self._journal.performed:
            return False
        chief = self._journal.records[stretch - 1].chief if stretch else None
        present = [peer.id for peer in self._link.membership.peers]
        return chief == self._worker or (chief not in present and self._stands_in)

    @property
    def _stands_in(self) -> bool:
        return self._link.orders is not None and self._link.orders.stand_in == self._worker
