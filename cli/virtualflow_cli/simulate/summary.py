"""Computes the figures by which a simulation is judged. JCT is a job's completion time, counted from its arrival."""

import statistics
from collections.abc import Sequence
from typing import Any

from virtualflow_cli.simulate.simulated_job import JobRun


def summarize(runs: Sequence[JobRun], gpus: int) -> dict[str, Any]:
    """Returns the figures by name, with all times in seconds."""
    makespan = max(run.grants[-1][0] for run in runs) - min(run.job.arrival_seconds for run in runs)
    by_priority: dict[float, list[float]] = {}
    for run in runs:
        by_priority.setdefault(run.job.priority, []).append(run.jct)
    return {
        "jobs": len(runs),
        "makespan": makespan,
        "median_jct": statistics.median(run.jct for run in runs),
        "mean_jct": statistics.fmean(run.jct for run in runs),
        "max_jct": max(run.jct for run in runs),
        "median_queueing": statistics.median(run.queueing for run in runs),
        "utilization": min(1.0, sum(run.gpu_seconds for run in runs) / (gpus * makespan)),
        "resizes": sum(len(run.grants) - 2 for run in runs),
        "mean_jct_by_priority": {f"{key:.10g}": statistics.fmean(by_priority[key]) for key in sorted(by_priority)},
    }
