"""`virtualflow simulate`: replays a trace of jobs through the policies that the operator runs."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from virtualflow_cli.errors import UserError
from virtualflow_cli.simulate.csv_table import TableError, key_of
from virtualflow_cli.simulate.simulator import NeverFits, replay
from virtualflow_cli.simulate.speed_table import SpeedTable
from virtualflow_cli.simulate.summary import summarize
from virtualflow_cli.simulate.trace import MAX_SECONDS, read_trace
from virtualflow_operator.scheduling.claim import Supply
from virtualflow_operator.scheduling.policies import POLICIES

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_PRIORITIES_SHOWN = 10


def main(arguments: Namespace) -> int:
    types = _types(arguments.gpus)
    gpus = sum(types.values())
    _check(arguments, types)
    with _reading(arguments.trace):
        data = sys.stdin.buffer.read() if arguments.trace == "-" else Path(arguments.trace).read_bytes()
        trace = read_trace(data, with_models=len(types) > 1)
    supply, speeds_of = Supply(gpus, arguments.grow_seconds), None
    if len(types) > 1:
        with _reading(arguments.speeds):
            table = SpeedTable(arguments.speeds.read_bytes(), list(types))
            speeds_of = {job: table.of(job) for job in trace}.__getitem__
        supply = Supply(gpus, arguments.grow_seconds, types, table.usual, mixing=not arguments.no_mixing)
    with _reading(arguments.trace):
        runs = replay(trace, POLICIES[arguments.policy], supply, speeds_of=speeds_of)
    figures, title = summarize(runs, gpus), f"{len(runs)} jobs on {gpus} GPUs, {arguments.policy}"
    print(json.dumps(figures, indent=2) if arguments.json else "\n".join([title, *_describe(figures)]))
    if arguments.plot:
        from virtualflow_cli.simulate.timeline import plot  # Matplotlib is slow to import.

        plot(runs, gpus, title, arguments.plot)
    return 0


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (TableError, NeverFits) as error:
        raise UserError(f"{name}: {error}") from None
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}") from None


def _types(gpus: str) -> dict[str, int]:
    """A plain number is one type with no name."""
    parts = [part.rpartition("=")[::2] for part in gpus.split(",")]
    with contextlib.suppress(ValueError):
        types = {name.strip(): int(count) for name, count in parts}
        keys = set(map(key_of, types))
        if len(keys) == len(parts) and (len(keys) == 1 or all(keys)) and all(1 <= n < 2**31 for n in types.values()):
            return types
    raise UserError(f"--gpus is {gpus}. Give the size of the pool, 1 or more, or of each type once: v100=4,p100=8.")


def _check(arguments: Namespace, types: dict[str, int]) -> None:
    if len(types) > 1 and not arguments.speeds:
        raise UserError("--gpus names several types. Give --speeds, a table with a column for each.")
    if len(types) == 1 and (arguments.speeds or arguments.no_mixing):
        raise UserError("--speeds and --no-mixing need several types. Name them, as in --gpus v100=4,p100=8.")
    if arguments.no_mixing and arguments.policy != "efficient":
        raise UserError(f"--no-mixing needs the policy efficient, because {arguments.policy} only counts GPUs.")
    if not 0 <= arguments.grow_seconds <= MAX_SECONDS:
        raise UserError(f"--grow-seconds is {arguments.grow_seconds}. Give a number of seconds, 0 or more.")
    if arguments.plot and arguments.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise UserError(f"--plot is {arguments.plot}. End its name with one of {', '.join(PLOT_SUFFIXES)}.")
    if arguments.plot and not arguments.plot.parent.is_dir():
        raise UserError(f"--plot is {arguments.plot}, but there is no folder {arguments.plot.parent}.")


def _describe(figures: dict[str, Any]) -> Iterator[str]:
    keys = ("makespan", "median_jct", "mean_jct", "max_jct", "median_queueing")
    times = {key.replace("_", " ").replace("jct", "JCT"): figures[key] for key in keys}
    if 1 < len(by_priority := figures["mean_jct_by_priority"]) <= MAX_PRIORITIES_SHOWN:
        times |= {f"mean JCT, priority {priority}": seconds for priority, seconds in by_priority.items()}
    for label, seconds in times.items():
        yield f"{label:<24}{seconds:>12,.0f} s"
    yield f"{'utilization':<24}{100 * figures['utilization']:>12.1f} %"
    yield f"{'resizes':<24}{figures['resizes']:>12,}"
