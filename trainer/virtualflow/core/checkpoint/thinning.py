"""Choosing which of a job's older files to keep."""

from collections.abc import Mapping


def thinned(steps: Mapping[str, int], most: int, now: int) -> list[str]:
    """Returns up to `most` names, chosen so that the gaps between their steps grow with their age at step `now`."""
    kept = sorted(steps, key=steps.__getitem__)
    while len(kept) > max(0, most):
        marks = [0, *(steps[name] for name in kept), now]
        costs = [(marks[index + 2] - marks[index]) / max(1, now - marks[index + 1]) for index in range(len(kept))]
        del kept[costs.index(min(costs))]
    return kept
