"""Tells a mistake in the script, which no new worker would cure, from trouble that may pass.

It reads tracebacks as text, because a script that fails before `vf.init()` leaves nothing but the end of its log.
"""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from virtualflow_api.status import RepeatedError
from virtualflow_operator.reconcile.round import Round, is_finished
from virtualflow_operator.reconcile.view import Worker

TIMES = 2
MAX_SUMMARY = 300
MAX_NODES = 64

# Every client library has classes of its own for a lost connection, so a class that is not listed may pass. That goes
# for FileNotFoundError too, since the file's download may have failed.
_MISTAKES = {
    *("SyntaxError", "IndentationError", "TabError", "ModuleNotFoundError", "ImportError"),
    *("NameError", "UnboundLocalError", "AttributeError", "TypeError", "ValueError", "KeyError", "IndexError"),
    *("AssertionError", "ZeroDivisionError", "NotImplementedError", "RecursionError", "RuntimeError"),
    *("InvalidArgumentError", "OperatorNotAllowedInGraphError"),
}
# Libraries also report outages and broken hardware with those classes, and then only the words show it.
_OUTAGE = re.compile(
    r"\b(connect|disconnect|network|socket|download|fetch|https?\b|reach|unreach|unavailable|time ?out|timed out"
    r"|temporar|try again|retry|retries|errno (?!2\])|i/o|input/output|corrupt|truncated)",
    re.IGNORECASE,
)
_HARDWARE = re.compile(r"cuda|cudnn|cublas|nccl|gpu|driver|memory|allocate|signal|killed|unexpectedly", re.IGNORECASE)

_START = re.compile(r'^(Traceback \(most recent call last\):|  File ")', re.MULTILINE)
_FRAMES = re.compile(r'^  File ".*\n(?:  .*\n)*+', re.MULTILINE)
_EXCEPTION = re.compile(rf"({_FRAMES.pattern})(?:[\w<>]+\.)*(\w+)(:.*)?$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib/python3|/virtualflow/(core|backends)/|__autograph_generated|^<frozen"
)
_BAD_COMMAND = re.compile(r"(\S+\.py: error: |\S*python[\d.]*: (can't open file|No module named) ).*")


@dataclass(frozen=True)
class Raised:
    """The exception that has ended a worker."""

    summary: str
    """Its class, the start of its message and the script's line."""
    mistake: str | None
    """What two workers have in common if they raised it at the same place. It is None if the cause may pass."""


def read_error(text: str) -> Raised | None:
    """Returns the last exception in a traceback or the end of a log. A command line that Python refused counts too."""
    if _BAD_COMMAND.fullmatch(last := text.rstrip().rpartition("\n")[2][:MAX_SUMMARY]):
        return Raised(last, None if _OUTAGE.search(last) else last)
    if not (chain := _EXCEPTION.findall(text)):
        return None
    frames, kind, words = chain[-1]
    lines = _FRAME.findall(frames)
    own = [(path, line) for path, line in lines if not _LIBRARY.search(path)] or lines
    place = f" (at {PurePosixPath(own[-1][0]).name[:100]}:{own[-1][1]})" if own else ""
    # TensorFlow speaks of CUDA at every start, so for hardware only the traceback counts.
    may_pass = (
        any(name not in _MISTAKES for _, name, _ in chain)
        or _OUTAGE.search(_FRAMES.sub("", text))
        or _HARDWARE.search(_FRAMES.sub("", from_traceback_on(text)))
    )
    return Raised(f"{kind}{words}"[:MAX_SUMMARY].rstrip() + place, None if may_pass else kind + place)


def from_traceback_on(text: str) -> str:
    """Returns the text without what was printed before its first traceback."""
    return text[start.start() :] if (start := _START.search(text)) else text


def in_one_line(message: str) -> str:
    """Returns the first line of a message about a crash, followed by the cause with which the rest ends."""
    first, _, rest = message.partition("\n")
    error = read_error(rest)
    return " ".join([first, *([error.summary] if error else rest.splitlines()[-1:])])


def note_members(round: Round) -> None:
    if members := round.members:
        round.ledger.joined_template = members[-1].template


def is_repeated(round: Round, crashes: list[tuple[Worker, Raised | None]]) -> bool:
    """Records crashes, and returns whether every worker has now made the same mistake, and so has its replacement."""
    ledger, members = round.ledger, round.status.membership.member_ids
    for worker, error in crashes:
        mistake, known = error and error.mistake, ledger.repeated_error
        if not (known and known.mistake == mistake):
            # If the same script has joined the group before, then it is not what keeps this worker from joining.
            has_got_past = worker.template == ledger.joined_template and worker.id not in members
            known = ledger.repeated_error = RepeatedError(mistake=mistake) if mistake and not has_got_past else None
        if known:
            known.until = known.until or ledger.next_worker
            known.nodes = sorted({*known.nodes, *filter(None, [worker.node])})[:MAX_NODES]
    if not ((known := ledger.repeated_error) and known.until):
        return False
    # A worker that is still starting may be on a better node.
    if not any(w.id < known.until and not (w.unplaced or is_finished(w)) for w in round.active):
        known.times, known.until = known.times + 1, None
    return known.times >= TIMES
