"""The questions that workers ask each other, the answers, and the values that they publish."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from virtualflow.core.codec import Tree
from virtualflow.core.protocol.audit import AuditTerms
from virtualflow.core.protocol.journal import JournalSummary
from virtualflow.core.protocol.message import Message

OUTPUT_CHECKSUM = "output checksum"
"""The field in which every answer carries the checksum of its sender's output files."""

Topic = Literal["handshake", "formed", "evidence", "state", "update", "snapshot"]
"""What a post holds: a `Handshake`, a value for the engine's barrier, `Evidence`, or a `CallState`. That is the state
for members that are behind or for a tie-break, the chief's after an iteration, or the start of a catch-up log."""


class PostKey(NamedTuple):
    """The name under which a worker publishes a value."""

    topic: Topic
    membership: int
    """The number of the group that needs it. With 0 it belongs to no group, and nobody waits for it to appear."""
    call: int
    iteration: int = 0


class Section(NamedTuple):
    """The code that runs in an iteration after so many of its exchanges. Later sections compare higher."""

    call: int
    iteration: int
    exchanges: int


class Handshake(Message):
    """How far a worker is. It publishes this whenever a group forms or begins a call."""

    iteration: int
    """This is -1 if it does not hold the job's state."""
    checksum: str | None
    """A checksum of its state, where equal iterations do not prove equal states."""
    fingerprint: dict[str, str]
    numerics: dict[str, str]
    summary: JournalSummary
    port: int
    """The port on which the worker's engine listens."""
    nccl: dict[str, str] | None = None
    """What decides whether NCCL can work with it. None without a GPU."""
    nccl_failures: list[list[int]] | None = None
    """The members of each group with which it has tried NCCL, since NCCL last carried a result."""
    timing: list[int] | None = None
    """Its last `TimingSummary` in an earlier group, for the same work."""
    audit: AuditTerms | None = None


class CallState(Message):
    """The state of a call between two iterations."""

    iteration: int
    parts: dict[str, Tree]


class Evidence(Message):
    """What a tie-break starts from, besides the state."""

    exchanges: list[Tree]
    """The results of the iteration's exchanges before the one in dispute."""
    virtual_node: int | None
    section: Section | None = None
    """If the members have stopped within the body of the script's own loop, the section that ends at that exchange."""
    has_state: bool = True
    """Whether the state from before the iteration is published. Within a body, it is only if it was kept for this."""


class AskStatus(Message):
    """This is answered at once, with a `PeerStatus`."""

    about: Literal["status"] = "status"


class AskJournal(Message):
    """This is answered at once, with a `JournalPage`."""

    about: Literal["journal"] = "journal"
    since: int


class AskPost(Message):
    """This is answered with a `PostAnswer`, when the post is there or never will be."""

    about: Literal["post"] = "post"
    key: PostKey


class AskState(Message):
    """This is answered as an `AskPost` is, but the value is the worker's share of a published `CallState`."""

    about: Literal["state"] = "state"
    key: PostKey
    holders: list[int]
    """The workers among which the state is shared out."""
    has: list[str]
    """The frozen arrays of which the asker needs only the name."""


class AskRedo(Message):
    """Asks whether a member, too, has to redo the exchange that ends this section.

    The answer is a `Posted` with its `Handshake`, or with None once it is certain that it does not.
    """

    about: Literal["redo"] = "redo"
    membership: int
    section: Section


class AskResult(Message):
    """Asks whether a member has the result of the exchange that ends this section.

    The answer is a `Posted` with True or a `KeptResult`, or with None once it is certain to have none.
    """

    about: Literal["result"] = "result"
    membership: int
    section: Section
    wants_it: bool = False


class AskPrograms(Message):
    """This is answered at once, with a `Posted` that holds the compiled programs, or None if the worker differs."""

    about: Literal["programs"] = "programs"
    numerics: dict[str, str]
    likeness: str
    exact: bool


class AskSpareMemory(Message):
    """A newcomer will soon ask for a snapshot, whose large arrays have these sizes. This is answered at once."""

    about: Literal["spare-memory"] = "spare-memory"
    sizes: list[int]


class AskSnapshot(Message):
    """A newcomer starts to catch up. This is answered with the snapshot's iteration, once the member has one."""

    about: Literal["snapshot"] = "snapshot"
    newcomer: int
    call: int
    iteration: int
    """The earliest iteration at which to take the snapshot."""
    numerics: dict[str, str]


class AskExchanges(Message):
    """This is answered with `Exchanges`, once there is one. The member may then forget the earlier ones."""

    about: Literal["exchanges"] = "exchanges"
    newcomer: int
    since: tuple[int, int]
    """An iteration, and the index of an exchange in it."""


class AskSection(Message):
    """This is answered with a `SectionOutcome`, when the member has passed the section or never will."""

    about: Literal["section"] = "section"
    membership: int
    section: Section


class SectionOutcome(Message):
    """A member's word on whether a section's chief-only code has run."""

    performed: bool
    """Whether it knows that a chief has run the section."""
    has_backlog: bool = False
    """Whether that chief holds files for which its disk had no room."""


class AskFiles(Message):
    """This is answered at once, with a `FileList`."""

    about: Literal["files"] = "files"
    mark: str
    """The name of a file that the asker has just put into its own folder, or nothing."""


class FileList(Message):
    """The output files that a worker has."""

    files: Tree
    """The fields of each `FileVersion`, by the file's name."""
    is_shared: bool
    """Whether it has found the asker's mark."""


class AskPiece(Message):
    """This is answered at once, with a `Posted` that holds the bytes."""

    about: Literal["piece"] = "piece"
    name: Tree
    """A file's name need not be valid Unicode."""
    start: int
    size: int


class Exchanged(Message):
    """The result of one exchange: of a `sum` if it has words, and else of a `gather`."""

    iteration: int
    index: int
    size: int
    """The size of the group."""
    value: Tree
    words: list[list[int]] | None


class KeptResult(Message):
    """The result of a member's last exchange, for one that has missed it."""

    result: Exchanged
    superseded: bool
    """Whether that exchange showed that every member has been sent a newer membership."""


class Exchanges(Message):
    """The next results in a catch-up log, and how many `more` it has."""

    results: list[Exchanged]
    more: int


class NoCatchUpLog(Message):
    """A member cannot help the newcomer to catch up, or can no longer."""

    cause: str


class CallStatus(Message):
    """How far a worker is in its call."""

    index: int
    fingerprint: dict[str, str]
    data_position: Tree
    iteration: int


class PeerStatus(Message):
    """How far a worker is in the job."""

    holds: bool
    """Whether it holds the job's state."""
    finished: int
    """How many calls its journal has."""
    summary: JournalSummary
    timing: dict[str, float] | None
    """A `StepTiming`, as the operator gets it."""
    call: CallStatus | None


class Posted(Message):
    """The value that was asked for."""

    value: Tree
    """This is None from a leaving worker that is in an earlier call."""


class CallIsFinished(Message):
    """The post will never come, because the worker's journal has the call's record."""

    finished: Literal[True]


class ScriptHasEnded(Message):
    """The post will never come, because the worker's script has ended without that call."""

    ended: Literal[True]


class GroupIsInterrupted(Message):
    """The post will never come, because its group has been interrupted."""

    stale: Literal[True]


Question = (
    AskStatus
    | AskJournal
    | AskPost
    | AskPrograms
    | AskSpareMemory
    | AskSnapshot
    | AskState
    | AskRedo
    | AskResult
    | AskExchanges
    | AskSection
    | AskFiles
    | AskPiece
)
PostAnswer = Posted | CallIsFinished | ScriptHasEnded | GroupIsInterrupted

QUESTION: TypeAdapter[Question] = TypeAdapter(Annotated[Question, Field(discriminator="about")])
POST_ANSWER: TypeAdapter[PostAnswer] = TypeAdapter(PostAnswer)
CATCH_UP_ANSWER: TypeAdapter[Posted | Exchanges | NoCatchUpLog] = TypeAdapter(Posted | Exchanges | NoCatchUpLog)
