"""What a worker needs from a framework, besides its tasks: running virtual nodes, and moving their sums."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from virtualflow.core.codec import Tree
from virtualflow.core.mapping import mapping
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow.core.task import Overlap, Summands
from virtualflow_api.messages import Membership

T = TypeVar("T")

Barrier = Callable[[Tree], list[Tree]]
"""Posts a value, waits for every member to post one, and returns them by rank."""

Offer = Callable[[int, dict[int, Any]], None]
"""Takes the index of one of a worker's blocks, and some of its vectors by their place. It raises nothing."""


class NodeRunner(Protocol):
    count: int
    """How many virtual nodes it runs side by side."""
    exact: bool
    """If false, sums may be added in any order."""

    def map(self, compute: Callable[[int], T], nodes: range) -> list[T]: ...

    def sums(
        self, compute: Callable[[int], Summands], nodes: range, virtual_nodes: int, offer: Offer | None = None
    ) -> list[Summands]:
        """The sum of each block of the tree that `nodes` hold whole. Any thread may `offer` parts of them sooner."""

    def finish(self) -> None:
        """Returns when the devices have done what they were given."""

    def to_tree(self, sums: Summands) -> Tree:
        """In the host's memory, for a newcomer that follows the group."""

    def from_tree(self, tree: Tree) -> Summands: ...

    def gpus(self) -> Sequence[str | None]:
        """The UUID of each device that runs virtual nodes by itself, or None for one that is no GPU."""

    def device_of(self, node: int, nodes: range) -> int:
        """Which of those runs this one of the nodes."""

    def on_device(self, device: int, work: Callable[[], T]) -> T: ...

    def is_finite(self, sums: Summands) -> bool:
        """At little cost, so it may look only at the part that holds the loss."""

    def idleness(self, nodes: range) -> str | None:
        """A warning, if these nodes leave devices idle."""


class Reducer(Protocol):
    """The exchange for one mapping. All members make the same calls. Each may raise `EngineError`."""

    block_count: int
    """How many partial sums this worker brings."""

    def check(self) -> None:
        """Proves that the members reach each other."""

    def offer(self, overlap: Overlap, block: int, vectors: dict[int, Any]) -> None:
        """Sets some vectors of the next `sum` on their way, if it can. Members need not offer the same."""

    def sum(
        self, partials: Sequence[Summands], words: Sequence[int], overlap: Overlap
    ) -> tuple[Summands, list[list[int]]]:
        """Returns the totals in the tree's order, and every member's words."""

    def share(self, data: bytearray, longest: int) -> list[bytes]:
        """Returns every member's bytes, perhaps padded."""


class Connection(Protocol):
    """This worker's end of a formed group."""

    @property
    def name(self) -> str:
        """Of the engine, for the job's status."""

    def reducer(self, mapping: mapping.Mapping, on_transfer: Callable[[], None]) -> Reducer: ...

    def zero(self) -> Summands:
        """The least that can be summed, for an exchange of words alone."""


class Connector(Protocol):
    def greeting(self) -> dict[str, Tree]:
        """The fields of this worker's hello that tell of its engines."""

    def connect(
        self, membership: Membership, rank: int, handshakes: Mapping[int, Handshake], meet: Barrier
    ) -> Connection:
        """Called by all members of a group of several. It may raise `EngineError`."""

    def release(self) -> None:
        """Frees what the last group held."""

    def abort(self, number: int) -> None:
        """From any thread: fails the present and future transfers of groups up to this number."""


@dataclass(frozen=True)
class Framework:
    runner: NodeRunner
    connector: Connector
    devices: str
    """For the job's status."""
    numerics: Callable[[], dict[str, str]]
    """Workers for which this is equal compute the same bits."""
    follow_bytes: int = 32 << 20
    """A newcomer copies a state of this size while the group trains on. For a smaller one, the group pauses."""
    allocate: Callable[[int], memoryview] = lambda size: memoryview(bytearray(size))
    """Gives so many bytes of host memory, into which a peer's answer is received."""
    likeness: Callable[[], str] = lambda: ""
    """What else must be equal besides `numerics`, for workers to get the same bits from the same files."""
