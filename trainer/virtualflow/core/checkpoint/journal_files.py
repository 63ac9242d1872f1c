"""The journal's older records, each stored once, so that a checkpoint does not grow with the calls before it.

All of a record is final once another follows it, except for the model's state, which a later call makes needless. So
those states stay in the checkpoint.
"""

from functools import partial

from virtualflow.core.checkpoint.archive import Archive, file_name
from virtualflow.core.codec import Tree

CALLS_PER_FILE = 16


class JournalFiles:
    """The files in the job's archive that hold the records of one worker's journal."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._names: dict[int, str] = {}
        """The file that begins with each call."""

    def put(self, checkpoint: Tree, checks_all: bool = False) -> Tree:
        """Writes the files that are missing or damaged, and returns the checkpoint with their names for their records.

        With `checks_all` it reads them all back, and not only those that `Upkeep` has a reason to doubt.
        """
        records = checkpoint["journal"]["records"]
        if not (firsts := range(0, len(records) - CALLS_PER_FILE, CALLS_PER_FILE)):
            return checkpoint

        def finals(first: int) -> Tree:
            return list(map(_final, records[first : first + CALLS_PER_FILE]))

        self._names |= {each: file_name(each, "journal", finals(each)) for each in firsts if each not in self._names}
        self._archive.ensure({self._names[first]: partial(finals, first) for first in firsts}, checks_all)
        since = firsts[-1] + CALLS_PER_FILE
        states = {
            call: {"parts": record["parts"], "archived": record["archived"]}
            for call, record in enumerate(records[:since])
            if record["parts"] is not None or "parts" in record["archived"]
        }
        rest = {"files": [self._names[first] for first in firsts], "states": states, "records": records[since:]}
        return checkpoint | {"journal": checkpoint["journal"] | rest | {"since": since}}


def whole_journal(journal: Tree, archive: Archive) -> Tree:
    """Returns a stored checkpoint's journal with all its records. It fails as `Archive.get` does."""
    filed = (record for name in journal.get("files", ()) for record in archive.get(name))
    older = [record | journal["states"].get(call, {}) for call, record in enumerate(filed)]
    return journal | {"since": 0, "records": older + journal["records"]}


def _final(record: Tree) -> Tree:
    """Leaves out the state, and the chief, which a job that resumes forgets. The rest is the same on every worker."""
    archived = {field: name for field, name in record["archived"].items() if field != "parts"}
    return record | {"parts": None, "archived": archived, "chief": None}
