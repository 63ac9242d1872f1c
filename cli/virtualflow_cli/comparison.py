"""Finds the first step at which two runs part, and what differed."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from virtualflow.core.checkpoint.step_records import Block, StepNote, differ, other_data, other_variables
from virtualflow.core.errors import FatalError
from virtualflow.core.protocol.fingerprint import differences
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.stored_run import StoredRun

MAX_NAMED = 6
SIDES = "in A", "in B"


class Comparison(NamedTuple):
    """Whether two runs are the same, and what `virtualflow diff` says of them."""

    same: bool
    text: str


def compare(a: StoredRun, b: StoredRun) -> Comparison:
    try:
        same, lines = _compare_records(a, b) if a.steps.numbers() and b.steps.numbers() else _compare_ends(a, b)
    except FatalError as error:
        raise UserError(str(error)) from None
    return Comparison(same, printable("\n".join(lines)))


def _compare_records(a: StoredRun, b: StoredRun) -> tuple[bool, list[str]]:
    """Compares the runs step by step. Returns whether they are the same, and the lines that say so."""
    equal = compared = 0  # These are the last step that was the same, and the number of such steps.
    for number in sorted(set(a.steps.numbers()) & set(b.steps.numbers())):
        one, other = a.steps.read(number), b.steps.read(number)
        edges = _edges_that_differ(one, other)
        for step in sorted(one.records.keys() & other.records.keys() | edges.keys()):
            if step in edges or differ(one.records[step], other.records[step]):
                return False, list(_parting(step, equal, one, other, edges.get(step)))
            equal, compared = step, compared + 1
    ends = [
        max((s for number in run.steps.numbers()[-2:] for s in run.steps.read(number).records), default=0)
        for run in (a, b)
    ]
    if not compared:
        return _compare_ends(a, b)
    gaps = f" {equal - compared} earlier step(s) are not in both records." if compared < equal else ""
    if ends[0] != ends[1]:
        notes = [block.note_at(equal) for block in (one, other)]
        causes = _settings(*(note.fingerprint if note else {} for note in notes), {}, {})
        same = f"The runs are the same up to step {equal}. A has {ends[0]} step(s), and B {ends[1]}.{gaps}"
        return False, [same, *(f"  {cause}" for cause in causes)]
    return True, [f"The runs are the same, in {'' if gaps else 'all '}{compared} step(s).{gaps}"]


def _edges_that_differ(one: Block, other: Block) -> dict[int, tuple[StepNote, StepNote]]:
    """Returns, by step, the notes of a call's start or end in which the runs' variables differ.

    Those notes cover all variables. If one call ends at the step at which the next starts, the end is returned.
    """
    theirs = {(note.step, note.call, note.ends_call): note for note in other.notes if note.variables}
    edges: dict[int, tuple[StepNote, StepNote]] = {}
    for note in (note for note in one.notes if note.variables):
        their = theirs.get((note.step, note.call, note.ends_call))
        if their and _differing(note.variables, their.variables):
            edges.setdefault(note.step, (note, their))
    return edges


def _differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Returns the variables whose checksums differ. They are matched by position, since Keras numbers their names."""
    if len(ours) == len(theirs):
        return [name for (name, value), their in zip(ours.items(), theirs.values(), strict=True) if value != their]
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]


def _parting(step: int, equal: int, one: Block, other: Block, edge: tuple[StepNote, StepNote] | None) -> Iterator[str]:
    """Yields lines that say at which step the runs part, and what differed there."""
    notes = edge or (one.note_at(step), other.note_at(step))
    ours, theirs = one.records.get(step), other.records.get(step)
    causes = []
    if edge and edge[0].ends_call:
        yield f"The runs part at the end of vf call {edge[0].call + 1}, after step {step - 1}."
        ours = theirs = None
    elif equal == step - 1:
        yield f"The runs part at step {step}."
    else:
        yield f"The runs part between steps {equal + 1} and {step}. Those before the last are not in both records."
    a, b = (note.fingerprint if note else {} for note in notes)
    # Batches' checksums compare only if the virtual nodes are the same, and variables' only if the model is.
    if ours and theirs and other_data(ours, theirs) and a.get("virtual nodes") == b.get("virtual nodes"):
        causes.append("data: the batches differ.")
    if notes[0] and notes[1] and a.get("model") == b.get("model"):
        if edge:
            names, count = _differing(notes[0].variables, notes[1].variables), "variable(s)"
        else:
            places = other_variables(ours, theirs) if ours and theirs else []
            names = [name for place, name in enumerate(notes[0].watched) if place in places]
            count = f"of {len(notes[0].watched)} watched variables"
        if names:
            shown = ", ".join(names[:MAX_NAMED]) + ", ..." * (len(names) > MAX_NAMED)
            causes.append(f"variables: {len(names)} {count} differ{' before the step' * bool(ours)}: {shown}.")
    settings = _settings(a, b, *(note.numerics if note else {} for note in notes))
    yield from (f"  {cause}" for cause in causes + settings)
    if not causes:
        otherwise = "If nothing above explains it, replay" if settings else "Replay"
        yield f"  The step's results differ. {otherwise} it on each run, to see whether one was computed wrongly."
    if ours and theirs:
        for side, facts in zip(SIDES, (ours, theirs), strict=True):
            yield f"Step {step} {side}: loss {facts.loss:.9g}, gradient norm {facts.gradient_norm:.9g}"


def _settings(*pairs: Mapping[str, str]) -> list[str]:
    """Describes how the runs' settings and numerics differ. It takes two fingerprints, and then two numerics."""
    # Whether XLA is used follows from the other settings, so it is no cause of its own.
    settings = {name: value for name, value in pairs[0].items() if not name.startswith("XLA for")}
    found = {"settings": differences(settings, pairs[1], SIDES), "numerics": differences(pairs[2], pairs[3], SIDES)}
    return [f"{name}: {text}." for name, text in found.items() if text]


def _compare_ends(*runs: StoredRun) -> tuple[bool, list[str]]:
    """Compares only the final weights, for runs with no recorded step in common. Release 0.2.0 recorded none."""
    journals = [next((tree["journal"] for _, tree in run.checkpoints()), None) for run in runs]
    for run, journal in zip(runs, journals, strict=True):
        if not (journal and journal["records"]):
            raise UserError(f"The runs' records have no step in common, and {run} has finished no call.")
    one, other = (journal["records"][-1] for journal in journals if journal)
    if all(one["progress"].get(name) == other["progress"].get(name) for name in ("digest", "step")):
        return True, [
            f"The runs have the same weights after step {one['progress']['step']}. No step is in both records."
        ]
    numerics = [(journal["numerics"] or [{}])[-1] for journal in journals if journal]
    causes = _settings(one["fingerprint"], other["fingerprint"], *numerics)
    return False, ["The runs end differently, and no step is in both records.", *(f"  {cause}" for cause in causes)]
