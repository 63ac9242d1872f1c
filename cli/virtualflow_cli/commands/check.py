"""Say whether a script keeps its bits through a join and a takeover. Exits 0 if so."""

import tempfile
from collections.abc import Container
from pathlib import Path

import click

from virtualflow.core.worker.probe import Observation
from virtualflow_cli import options
from virtualflow_cli.check.short_runs import ScriptRunner, ShortRun
from virtualflow_cli.errors import UserError

UNSAFE = 1
MAX_ALSO = 4
CURES = (
    "Keep a callback's state in its attributes, as plain values and arrays. Give anything else state_dict() and "
    "load_state_dict(), and pass it to vf.track(), or in the `state` of vf.epochs."
)


@click.command(help=__doc__)
@click.option("--virtual-nodes", type=int, metavar="V", help="slices of each batch (default: the script's, or else 2)")
@click.option("--epochs", default=4, metavar="N", help="the most epochs to run of each call that trains (default 4)")
@click.option("--steps", default=3, metavar="N", help="the most steps to run of each epoch (default 3)")
@click.option("--in-place", is_flag=True, help="run in this folder, not in a copy of it")
@options.script("the command that runs the script")
def command(virtual_nodes: int | None, epochs: int, steps: int, in_place: bool, script: tuple[str, ...]) -> int:
    if not script:
        raise UserError("Give the command that runs the script: virtualflow check -- python train.py")
    if min(epochs, steps) < 1:
        raise UserError("--epochs and --steps must be at least 1.")
    with tempfile.TemporaryDirectory(prefix="virtualflow-check-") as directory:
        return _check(ScriptRunner(script, Path(directory, "check"), virtual_nodes, epochs, steps, in_place))


def _check(runner: ScriptRunner) -> int:
    print("Running the script briefly, undisturbed.", flush=True)
    steady = runner.run_undisturbed()
    if not (takeovers := _takeovers(steady.observations)):
        raise UserError("The script took no step in vf.fit, vf.train or vf.epochs, so there is nothing to check.")
    calls = " and ".join(str(call + 1) for call, _ in takeovers)
    print(f"Running it again. In vf call {calls}, a new worker joins and takes over.", flush=True)
    elastic = runner.run(takeovers)
    for warning in dict.fromkeys(steady.warnings + elastic.warnings):
        print(f"warning: {warning}")

    varying: dict[str, Observation] = {}
    if _differences(steady, elastic):
        print("Something differs. Running it undisturbed once more, to see what differs anyway.", flush=True)
        varying = _differences(steady, runner.run_undisturbed())
    if any(name.startswith(("the weight", "the optimizer")) for name in varying):
        print(f"NOT SAFE: even two undisturbed runs end with other weights. {_first(varying)}")
        print("Look for unseeded random generators, the clock, and the order of files or of a set of strings.")
        return UNSAFE
    if differences := _differences(steady, elastic, varying):
        print(f"NOT SAFE to run elastic. {_first(differences)}\n{CURES}")
        return UNSAFE
    if failure := elastic.failure or _shortfall(steady, elastic, len(takeovers)):
        print(f"NOT SAFE to run elastic. With a worker joining: {failure}")
        return UNSAFE
    if varying:
        print(f"Not compared, because it differs in every run: {', '.join(varying)}.")
    print(f"Safe to run elastic: all state was the same, bit for bit, for {steady.observations[-1].step} steps.")
    return 0


def _takeovers(observations: list[Observation]) -> list[tuple[int, int]]:
    """Chooses the calls and iterations at which a new worker takes over.

    One is past the middle of the first call that trains. The other is past the middle of the last, which comes after
    all the code between them.
    """
    # A call's last observation is of its end, and the worker that leaves needs an iteration to do so.
    iterations = {seen.call: seen.iteration - 1 for seen in observations if seen.trains and seen.iteration > 2}
    return (
        [(call, max(1, iterations[call] * 2 // 3)) for call in sorted({min(iterations), max(iterations)})]
        if iterations
        else []
    )


def _differences(steady: ShortRun, other: ShortRun, ignored: Container[str] = ()) -> dict[str, Observation]:
    """Returns the observation in which each named state first differs, the earliest first."""
    expected = {(seen.call, seen.iteration): seen.hashes for seen in steady.observations}
    found: dict[str, Observation] = {}
    for seen in other.observations:
        hashes = expected.get((seen.call, seen.iteration), seen.hashes)
        for name in hashes | seen.hashes:
            if hashes.get(name) != seen.hashes.get(name) and name not in ignored:
                found.setdefault(name, seen)
    return found


def _first(differences: dict[str, Observation]) -> str:
    """Returns a sentence that names the earliest difference, and a few that follow it."""
    (name, seen), *later = differences.items()
    also = f" Then: {', '.join(name for name, _ in later[:MAX_ALSO])}." if later else ""
    return f"The first state that differs is {name}, at step {seen.step}, in vf call {seen.call + 1}.{also}"


def _shortfall(steady: ShortRun, elastic: ShortRun, takeovers: int) -> str | None:
    """Returns why the elastic run proves nothing although no state differed, or None if it went as planned."""
    positions = [{(seen.call, seen.iteration) for seen in run.observations} for run in (steady, elastic)]
    if positions[0] != positions[1]:
        return "the script made other vf calls, or took another number of steps."
    return None if elastic.observations[-1].worker == takeovers else "no new worker took over."
