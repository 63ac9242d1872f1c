"""Who runs chief-only code, so that it runs at least once although chiefs come and go.

A stretch of the script belongs to whoever was chief when the call before it ended. If that worker is lost before the
stretch ends, the others are past it already. So the operator names a newcomer to stand in as it runs the script.
"""

from virtualflow.protocol.journal import Journal
from virtualflow.protocol.lifecycle import Lifecycle


class ChiefDuty:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._decided: dict[int, bool] = {}

    def has_decided(self, stretch: int) -> bool:
        return stretch in self._decided

    def is_chief(self, stretch: int, life: Lifecycle) -> bool:
        """The answer does not change within a stretch."""
        if stretch not in self._decided:
            self._decided = {stretch: self._is_ours(stretch, life)}
            if not self._decided[stretch]:
                self._journal.note(skipped=[stretch])
        return self._decided[stretch]

    def ends_as_chief(self, stretch: int, life: Lifecycle) -> bool:
        return self._decided[stretch] if stretch in self._decided else self._is_ours(stretch, life)

    def completes_job(self, last: int, life: Lifecycle) -> bool:
        """Asked when the script has ended with stretch `last`."""
        if self._journal.owed - {last}:
            return False
        return self.is_chief(last, life) or (last in self._journal.performed and _stands_in(life))

    def _is_ours(self, stretch: int, life: Lifecycle) -> bool:
        if stretch in self._journal.performed:
            return False
        chief = self._journal.records[stretch - 1].chief if stretch else None
        present = [peer.id for peer in life.newest.peers]
        return chief == life.worker or (chief not in present and _stands_in(life))


def _stands_in(life: Lifecycle) -> bool:
    return life.orders is not None and life.orders.stand_in == life.worker
