"""Draws which job held how many GPUs at each time of a simulation, and how many jobs waited."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from virtualflow_cli.formatting import printable
from virtualflow_cli.simulate.simulated_job import JobRun

MAX_MOMENTS = 2000
MAX_NAMED = 20
MAX_NAME = 30
UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def plot(runs: Sequence[JobRun], gpus: int, title: str, path: Path) -> None:
    runs = sorted(runs, key=lambda run: run.job.arrival_seconds)
    moments = np.unique([time for run in runs for time in (run.job.arrival_seconds, *dict(run.grants))])
    if len(moments) > MAX_MOMENTS:
        moments = np.linspace(moments[0], moments[-1], MAX_MOMENTS)
    unit, seconds = next((unit for unit in UNITS if moments[-1] - moments[0] >= 3 * unit[1]), UNITS[-1])
    x = (moments - moments[0]) / seconds

    held, waiting, bands = np.zeros(len(x)), np.zeros(len(x)), []
    for run in runs:
        times, sizes = map(np.array, zip((run.job.arrival_seconds, 0), *run.grants, strict=True))
        first, last = np.searchsorted(moments, [times[0], times[-1]])
        own = sizes[np.searchsorted(times, moments[first:last], side="right") - 1]
        edges = np.repeat(x[first : last + 1], 2)[1:-1]
        bottom, top = np.repeat(held[first:last], 2), np.repeat(held[first:last] + own, 2)
        bands.append(np.column_stack([np.r_[edges, edges[::-1]], np.r_[bottom, top[::-1]]]))
        held[first:last] += own
        waiting[first:last] += own == 0

    colors = matplotlib.colormaps["tab20"](np.arange(len(runs)) * 7 % 20)
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    above.add_collection(PolyCollection(bands, facecolors=colors, linewidths=0))
    above.set(title=title, ylabel="GPUs held, by job", ylim=(0, gpus), xlim=(0, x[-1]))
    below.fill_between(x, waiting, step="post", color="gray", linewidth=0)
    below.set(xlabel=unit, ylabel="jobs waiting", ylim=(0, max(1, waiting.max())))
    for axes in (above, below):
        axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if len(runs) <= MAX_NAMED:
        names = [printable(run.job.name[:MAX_NAME]).replace("\n", " ") for run in runs]
        legend = figure.legend([Patch(color=c) for c in colors], [""] * len(runs), loc="outside right upper")
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, parse_math=False)  # As a label, a name with $ or a leading _ would be interpreted.
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=110)
