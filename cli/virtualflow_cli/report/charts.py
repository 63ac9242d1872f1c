"""Draws a job's run as one picture, whose panels share the axis of steps."""

import io
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from virtualflow_api.history import Mark, Spike
from virtualflow_api.job import Job
from virtualflow_cli.formatting import printable
from virtualflow_cli.report.history import RunHistory, Series

COLUMNS = 900
"""A longer series is drawn as the mean and the range of each of this many intervals."""
MAX_PANELS = 32
MAX_VALUE = 1e300
MARKS = {
    "resize": ("#444444", "|"),
    "crash": ("#d62728", "x"),
    "checkpoint": ("#2ca02c", "."),
    "spike": ("#ff7f0e", "^"),
    "audit": ("#9467bd", "D"),
}
STYLE: dict[Any, object] = {
    "text.parse_math": False,  # A metric's name may hold a dollar sign.
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 9,
}


def draw(job: Job, history: RunHistory) -> str:
    """Returns an `svg` element."""
    names = sorted({name.removeprefix("val_") for name in history.metrics}, key=lambda name: (name != "loss", name))
    names = names[:MAX_PANELS]
    heights = [1.0, 2.2, 1.4, *[1.7] * (len(names) + len(history.own))]
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(10.5, sum(heights) + 0.4), layout="constrained")
        events, mapping, speed, *panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        events.set_xlim(0, max(1, history.last_step))
        _draw_marks(events, [speed, *panels], history)
        _draw_mapping(mapping, job, history)
        speed.set_title("Examples a second")
        _draw_series(speed, history.speed, "C0")
        speed.set_ylim(bottom=0)
        for panel, name in zip(panels, names, strict=False):
            _draw_metric(panel, name, history)
        for panel, (name, series) in zip(panels[len(names) :], history.own.items(), strict=True):
            panel.set_title(f"Each step's own {name}")
            _draw_series(panel, series, "C0")
        last = [speed, *panels][-1]
        last.set_xlabel("step")
        last.xaxis.set(
            major_locator=MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True),
            major_formatter=StrMethodFormatter("{x:,.0f}"),
        )
        figure.savefig(
            picture := io.StringIO(),
            format="svg",
            metadata={"Creator": None, "Date": None, "Format": None, "Type": None},
        )
    return "<svg" + picture.getvalue().partition("<svg")[2]


def _draw_marks(events: Axes, others: Sequence[Axes], history: RunHistory) -> None:
    marks: list[Mark | Spike] = [*history.marks, *history.spikes.values()]
    for row, (kind, (color, marker)) in enumerate(MARKS.items()):
        steps = sorted({mark.step for mark in marks if mark.kind == kind})
        events.plot(steps, [row] * len(steps), marker, color=color, clip_on=False, in_layout=False, gid=f"{kind}-marks")
        # The marks cross the other panels too, unless so many lines would hide the curves.
        for panel in others if kind != "checkpoint" and len(steps) <= 60 else ():
            panel.vlines(steps, 0, 1, color, linewidth=0.6, alpha=0.4, transform=panel.get_xaxis_transform())
    events.set_yticks(range(len(MARKS)), list(MARKS))
    events.set_ylim(len(MARKS) - 0.5, -0.5)
    events.tick_params(length=0)
    events.spines[["left", "bottom"]].set_visible(False)


def _draw_mapping(panel: Axes, job: Job, history: RunHistory) -> None:
    nodes, width = job.spec.virtual_nodes, max(1, history.last_step)
    # A worker's box goes on for as long as it keeps the same nodes.
    boxes: list[list[int]] = []
    open_boxes: dict[tuple[int, ...], list[int]] = {}
    for shares, end in zip(history.mappings, [*(later.step for later in history.mappings[1:]), width], strict=False):
        runs = itertools.pairwise([0, *itertools.accumulate(shares.counts)])
        keys = [(worker, *run) for worker, run in zip(shares.workers, runs, strict=False)]
        boxes += (fresh := [[*key, shares.step, end] for key in keys if key not in open_boxes])
        open_boxes = {key: open_boxes[key] for key in keys if key in open_boxes} | {tuple(b[:3]): b for b in fresh}
        for box in open_boxes.values():
            box[4] = end
    shapes = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for _, y0, y1, x0, x1 in boxes]
    colors = [matplotlib.colormaps["Set3"](worker % 12) for worker, *_ in boxes]
    panel.add_collection(
        PolyCollection(
            shapes,
            facecolors=colors,
            edgecolors="white",
            linewidths=0.6 * (len(boxes) < 500),
            rasterized=len(boxes) > 5000,
        )
    )
    for worker, y0, y1, x0, x1 in boxes:
        if (x1 - x0) / width > 0.012 * len(str(worker)) and (y1 - y0) / nodes > 0.06:
            panel.text((x0 + x1) / 2, (y0 + y1) / 2, str(worker), ha="center", va="center_baseline")
    panel.set(title="Which worker held which virtual nodes", ylabel="virtual node", ylim=(nodes, 0))
    ticks = range(0, nodes, -(-nodes // 8))
    panel.set_yticks([tick + 0.5 for tick in ticks], map(str, ticks))


def _draw_metric(panel: Axes, name: str, history: RunHistory) -> None:
    panel.set_title(printable(name).replace("\n", " "))
    if name in history.metrics:
        _draw_series(panel, history.metrics[name], "C0")
    if f"val_{name}" in history.metrics:
        _draw_series(panel, history.metrics[f"val_{name}"], "C1")
        lines = [Line2D([], [], color=color) for color in ("C0", "C1")]
        panel.legend(
            lines,
            ["training", "validation"],
            loc="lower right",
            bbox_to_anchor=(1, 0.97),
            ncols=2,
            frameon=False,
            borderpad=0,
        )


def _draw_series(panel: Axes, series: Series, color: str) -> None:
    steps, values = series.by_step()
    values = values.clip(-MAX_VALUE, MAX_VALUE)
    if len(steps) > COLUMNS:
        starts = np.linspace(0, len(steps), COLUMNS, endpoint=False).astype(int)
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        steps, values = (np.add.reduceat(a, starts) / np.diff(starts, append=len(a)) for a in (steps, values))
        panel.fill_between(steps, low, high, color=color, alpha=0.25, linewidth=0)
    panel.plot(steps, values, color=color, linewidth=1.2, marker="." if len(steps) < 30 else "")
