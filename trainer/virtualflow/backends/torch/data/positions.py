"""Where a `vf` call is in the loaders that it reads."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, Protocol

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.core.codec import Tree
from virtualflow.core.data.cursor import DataCursor, SkippedCalls
from virtualflow.core.data.source import Moment
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group

_ROLE = "loader"


class LoaderSource(Protocol):
    """The batches of one loader, by pass and index."""

    remembers: bool
    """Whether a pass may depend on earlier ones, through state in the script's sampler or dataset."""
    replays: bool
    """Whether it reads all of a pass's earlier batches to get to one."""

    def read(self, pass_index: int, index: int, nodes: range) -> Batch | None:
        """Returns a batch, or None past the end of the pass. The rows of `nodes` are loaded ahead."""

    def complete(self, group: Group | None) -> None:
        """Waits for the rows that were asked for of the batch just read. It may make an exchange."""

    def read_whole(self, pass_index: int, index: int, is_wanted: Callable[[int], bool]) -> Batch | None:
        """Like `read`, but loads ahead all rows of those batches whose index is wanted."""

    def ends_after(self, index: int) -> bool: ...

    def close(self) -> None: ...


class Loader(Protocol):
    """What `Positions` needs of a `vf.DataLoader`."""

    virtual_nodes: int
    origin: str | None
    """Where the script made it, or None if that was within a `vf` call, where a newcomer may not have."""

    def open(self, stream: Stream) -> LoaderSource: ...


class _Hidden:
    """The `SourceState` of a source that cannot save its state, so that the cursor replays its earlier passes."""

    needs_first_pass = False
    shared: Set[int] = frozenset()

    def expect_passes(self, passes: int) -> None:
        pass

    def save_position(self, moment: Moment) -> Tree:
        return {"obstacle": "it keeps its state to itself"}

    def go_to(self, position: Tree) -> bool:
        return False


@dataclass
class _Open:
    loader: Loader
    source: LoaderSource
    cursor: DataCursor
    agreement: int = 0
    """That of the batch that was read last."""


class Positions:
    """A part of the training state. A loader is known by its role, which must be the same on every worker.

    Another loader may take over a role, as when the script makes one in each epoch. It goes on with the next pass.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._open: dict[str, _Open] = {}
        self._loaded: dict[str, Tree] = {}
        """The positions that no cursor has taken up yet, because the script has not come to their loaders."""
        self._last: dict[str, Tree] = {}
        """The agreement of each role's last consumed batch."""

    def save(self) -> Tree:
        saved = {role: self._position(role) for role in self._open} | self._loaded
        return {role: saved[role] for role in sorted(saved)}

    def load(self, saved: Tree) -> None:
        self._loaded = dict(saved)
        for role in self._open.keys() - saved.keys():
            self._open.pop(role).source.close()

    def read(self, role: str, loader: Loader, group: Group | None) -> Batch | None:
        """Returns the batch at the present position without moving past it, or None if the loader has no more.

        It loads the rows of this worker's nodes, or of all if there is no group, and may make one exchange.
        """
        opened = self._take_up(role, loader)
        nodes = group.nodes if group else range(loader.virtual_nodes)
        batch: Any = opened.cursor.read(_ROLE, nodes)
        if batch is None:
            opened.cursor.restart(_ROLE)
            return None
        opened.source.complete(group)
        opened.agreement = batch.agreement
        return batch

    def consume(self, role: str) -> bool:
        """Moves past the batch just read. If that was the last of its pass, it returns true and starts a new one."""
        opened = self._open[role]
        self._last[role] = opened.agreement
        return opened.cursor.consume(_ROLE)

    def restart(self, role: str) -> None:
        """Moves to the start of a new pass, unless nothing has been consumed of the present one."""
        if position := self._loaded.get(role):
            self._loaded[role] = position | {"restarts": True}
        elif role in self._open:
            self._open[role].cursor.restart(_ROLE)

    def close(self) -> None:
        """Ends the loaders' processes. The positions stay."""
        self._loaded = self.save()
        while self._open:
            self._open.popitem()[1].source.close()

    def _position(self, role: str) -> Tree:
        opened = self._open[role]
        return {"origin": opened.loader.origin, "cursor": opened.cursor.save("iteration"), "last": self._last.get(role)}

    def _take_up(self, role: str, loader: Loader) -> _Open:
        position, opened = self._loaded.pop(role, None), self._open.get(role)
        is_new = position is not None and not opened
        if not opened or opened.loader is not loader:
            if opened:
                position = position or self._position(role)
                opened.source.close()
            source: Any = loader.open(self._stream.at(role))
            source.state = _Hidden() if source.remembers and loader.origin else None
            # Replaying a sampler loads nothing, and an iterable dataset's source gives the warning itself.
            cursor = DataCursor({_ROLE: source}, SkippedCalls(), lambda reason, message: None)
            opened = self._open[role] = _Open(loader, source, cursor)
        if position:
            is_same = position["origin"] == loader.origin
            opened.cursor.load(position["cursor"] if is_same else position["cursor"] | {"ended": ()})
            opened.cursor.arrive()
            self._last[role] = position["last"]
            if position.get("restarts"):
                opened.cursor.restart(_ROLE)
            if is_new and opened.source.replays:
                _check_replay(opened, position["last"])
        return opened


def _check_replay(opened: _Open, agreement: int) -> None:
    """Compares the batch before the position with what the job had there. No fingerprint covers such data's values."""
    pass_index, index = opened.cursor.position(_ROLE)
    if index and not ((batch := opened.source.read(pass_index, index - 1, range(0))) and batch.agreement == agreement):
        raise FatalError(
            f"The iterable dataset's batch {index} of pass {pass_index + 1} is not the one that the job has read. "
            "Its data has changed, or it does not repeat itself. Put the data back, sort file lists and seed every "
            "shuffle, or start afresh with resume: Never.",
            "DataMismatch",
        )
