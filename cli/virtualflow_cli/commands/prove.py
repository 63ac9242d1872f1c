"""Show on one GPU, with PyTorch, that the bits stay equal, that audits, replay and NCCL work, and what a step costs."""

import contextlib
import importlib.util
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from virtualflow_cli.errors import INTERRUPTED, UserError
from virtualflow_cli.proof.processes import SCRIPTS, Failed, Processes
from virtualflow_cli.proof.results import Machine, Results, Row
from virtualflow_cli.proof.schedule import CHECKS, Check, Schedule

SECONDS_TO_END = 15
"""This much of the time is kept for starting this command, and for ending what still runs."""
_TOPICS = list(dict.fromkeys(check.topic for check in CHECKS))


@click.command(help=__doc__)
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="a folder for the table and the logs")
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(dict.fromkeys([*_TOPICS, *(check.key for check in CHECKS)]))),
    metavar="CHECK",
    help=f"run only this, which may be repeated: {', '.join(_TOPICS)}, or one part such as bits-float32-compiled",
)
@click.option("--minutes", type=click.IntRange(1, 1440), default=10, metavar="N", help="the time limit (default 10)")
def command(output: Path, only: tuple[str, ...], minutes: int) -> int:
    deadline = time.monotonic() + 60 * minutes - SECONDS_TO_END
    if not importlib.util.find_spec("torch"):
        raise UserError("These checks use PyTorch, and this environment has none. Install 'virtualflow[torch]'.")
    output.mkdir(parents=True, exist_ok=True)
    if (output / "table.md").exists():
        raise UserError(f"{output} has the results of an earlier run. Give another folder, or remove that one.")
    with tempfile.TemporaryDirectory(prefix="virtualflow-prove-") as work, _stopping() as stop:
        machine = _describe(Processes(Path(work, "machine"), (deadline - time.monotonic()) / 2, None, stop))
        print(f"Checking on {machine.device}, for at most {minutes} minute(s).", flush=True)
        results = Results(output, machine, [name for check in CHECKS for name in check.rows])
        Schedule(machine, results, Path(work), deadline, stop).run(_choose(only, results))
    print(f"\n{results.table()}\nThe table and the logs are in {output}.")
    return INTERRUPTED if stop.is_set() else int(any(row.verdict == "FAILED" for row in results.rows.values()))


def _describe(processes: Processes) -> Machine:
    with processes:
        try:
            return Machine(**processes.finish(processes.script("the look at the devices", SCRIPTS / "machine.py")))
        except Failed as failure:
            raise UserError(f"No check can run, because {failure}") from None


def _choose(only: Sequence[str], results: Results) -> list[Check]:
    chosen = [check for check in CHECKS if not only or check.key in only or check.topic in only]
    for name in (name for check in CHECKS if check not in chosen for name in check.rows):
        results.add(Row(name, "not run", "--only left it out"))
    return chosen


@contextlib.contextmanager
def _stopping() -> Iterator[threading.Event]:
    """Yields an event that Ctrl-C and SIGTERM set, so that every check ends its own processes."""
    stop = threading.Event()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
