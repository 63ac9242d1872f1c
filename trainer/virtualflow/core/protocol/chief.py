"""Who runs chief-only code, so that it runs at least once although chiefs come and go.

A script section belongs to whoever was chief when the call before it ended. If that worker is lost before the section
ends, the others are past it already. So the operator names a newcomer as acting chief while it runs the script.
"""

from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.lifecycle import Lifecycle


class ChiefDuty:
    """Decides whether this worker runs the chief-only code of each script section."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._decided: dict[int, bool] = {}

    def has_decided(self, script_section: int) -> bool:
        return script_section in self._decided

    def is_chief(self, script_section: int, life: Lifecycle) -> bool:
        """Whether this worker is the section's chief. The answer does not change within a section."""
        if script_section not in self._decided:
            self._decided = {script_section: self._is_ours(script_section, life)}
            if not self._decided[script_section]:
                self._journal.note(skipped=[script_section])
        return self._decided[script_section]

    def ends_as_chief(self, script_section: int, life: Lifecycle) -> bool:
        return self._decided[script_section] if script_section in self._decided else self._is_ours(script_section, life)

    def completes_job(self, last: int, life: Lifecycle) -> bool:
        """Whether the job is complete, given that this worker's script has ended with the section `last`."""
        if self._journal.owed - {last}:
            return False
        return self.is_chief(last, life) or (last in self._journal.performed and _is_acting_chief(life))

    def _is_ours(self, script_section: int, life: Lifecycle) -> bool:
        if script_section in self._journal.performed:
            return False
        chief = self._journal.records[script_section - 1].chief if script_section else None
        present = [peer.id for peer in life.newest.peers]
        return chief == life.worker or (chief not in present and _is_acting_chief(life))


def _is_acting_chief(life: Lifecycle) -> bool:
    return life.desired is not None and life.desired.acting_chief == life.worker
