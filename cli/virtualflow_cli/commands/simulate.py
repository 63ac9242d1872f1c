"""Replay a trace of jobs through a pool's policy."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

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


@click.command(help=__doc__)
@click.argument("source", metavar="TRACE.csv", help="a table with one job on each line, or - for standard input")
@click.option(
    "--gpus", "pool", required=True, metavar="N", help="the pool's capacity, or that of each type: v100=4,p100=8"
)
@click.option("--speeds", type=Path, metavar="TABLE.csv", help="how fast each model is on each type")
@click.option("--no-mixing", is_flag=True, help="give each job one type at a time")
@click.option(
    "--policy", type=click.Choice(sorted(POLICIES)), default="efficient", help="the pool's policy (default efficient)"
)
@click.option(
    "--grow-seconds", default=10.0, metavar="S", help="how long a new worker holds its GPU before it helps (default 10)"
)
@click.option("--json", "as_json", is_flag=True, help="print the figures as JSON")
@click.option("--plot", type=Path, metavar="FILE", help="draw the allocations, as .png, .svg or .pdf")
def command(
    source: str,
    pool: str,
    speeds: Path | None,
    no_mixing: bool,
    policy: str,
    grow_seconds: float,
    as_json: bool,
    plot: Path | None,
) -> int:
    types = _types(pool)
    gpus = sum(types.values())
    _check_flags(types, speeds, no_mixing, policy, grow_seconds, plot)
    with _reading(source):
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        trace = read_trace(data, with_models=len(types) > 1)
    supply, speeds_of = Supply(gpus, grow_seconds), None
    if speeds:
        with _reading(speeds):
            table = SpeedTable(speeds.read_bytes(), list(types))
            speeds_of = {job: table.of(job) for job in trace}.__getitem__
        supply = Supply(gpus, grow_seconds, types, table.usual, mixing=not no_mixing)
    with _reading(source):
        runs = replay(trace, POLICIES[policy], supply, speeds_of=speeds_of)
    figures, title = summarize(runs, gpus), f"{len(runs)} jobs on {gpus} GPUs, {policy}"
    print(json.dumps(figures, indent=2) if as_json else "\n".join([title, *_describe(figures)]))
    if plot:
        from virtualflow_cli.simulate import timeline  # Matplotlib is slow to import.

        timeline.plot(runs, gpus, title, plot)
    return 0


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    """Turns an error in reading a file into a `UserError` that starts with the file's name."""
    try:
        yield
    except (TableError, NeverFits) as error:
        raise UserError(f"{name}: {error}") from None
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}") from None


def _types(gpus: str) -> dict[str, int]:
    """Returns the number of GPUs of each type that --gpus names. A plain number is one type with no name."""
    parts = [part.rpartition("=")[::2] for part in gpus.split(",")]
    with contextlib.suppress(ValueError):
        types = {name.strip(): int(count) for name, count in parts}
        keys = set(map(key_of, types))
        if len(keys) == len(parts) and (len(keys) == 1 or all(keys)) and all(1 <= n < 2**31 for n in types.values()):
            return types
    raise UserError(f"--gpus is {gpus}. Give the size of the pool, 1 or more, or of each type once: v100=4,p100=8.")


def _check_flags(
    types: dict[str, int], speeds: Path | None, no_mixing: bool, policy: str, grow_seconds: float, plot: Path | None
) -> None:
    if len(types) > 1 and not speeds:
        raise UserError("--gpus names several types. Give --speeds, a table with a column for each.")
    if len(types) == 1 and (speeds or no_mixing):
        raise UserError("--speeds and --no-mixing need several types. Name them, as in --gpus v100=4,p100=8.")
    if no_mixing and policy != "efficient":
        raise UserError(f"--no-mixing needs the policy efficient, because {policy} only counts GPUs.")
    if not 0 <= grow_seconds <= MAX_SECONDS:
        raise UserError(f"--grow-seconds is {grow_seconds}. Give a number of seconds, 0 or more.")
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise UserError(f"--plot is {plot}. End its name with one of {', '.join(PLOT_SUFFIXES)}.")
    if plot and not plot.parent.is_dir():
        raise UserError(f"--plot is {plot}, but there is no folder {plot.parent}.")


def _describe(figures: dict[str, Any]) -> Iterator[str]:
    keys = ("makespan", "median_jct", "mean_jct", "max_jct", "median_queueing")
    times = {key.replace("_", " ").replace("jct", "JCT"): figures[key] for key in keys}
    if 1 < len(by_priority := figures["mean_jct_by_priority"]) <= MAX_PRIORITIES_SHOWN:
        times |= {f"mean JCT, priority {priority}": seconds for priority, seconds in by_priority.items()}
    for label, seconds in times.items():
        yield f"{label:<24}{seconds:>12,.0f} s"
    yield f"{'utilization':<24}{100 * figures['utilization']:>12.1f} %"
    yield f"{'resizes':<24}{figures['resizes']:>12,}"
