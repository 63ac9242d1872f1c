"""Whether a group can use NCCL, from what its members say in their handshakes. All come to the same answer."""

from collections.abc import Collection, Mapping

Credentials = dict[str, str]
"""What a worker tells the others of its GPU, so that all can tell whether NCCL will work between them."""

MAX_FAILURES = 2
"""One failure may be an accident. The operator replaces a worker only after more broken groups than this."""


def obstacle(members: Mapping[int, Credentials | None]) -> str | None:
    """Returns why these workers cannot use NCCL, or None if they can."""
    holders: dict[str, int] = {}
    for worker, own in members.items():
        if own is None:
            return f"worker {worker} has no GPU"
        if "obstacle" in own:
            return f"worker {worker} {own['obstacle']}"
        if (first := holders.setdefault(own["uuid"], worker)) != worker:
            return f"workers {first} and {worker} share a GPU"
    versions = sorted({own["version"] for own in members.values() if own})
    return f"the workers have NCCL {' and '.join(versions)}" if len(versions) > 1 else None


def keeps_failing(failures: list[list[int]], members: Collection[int]) -> bool:
    """Takes the members of each group in which NCCL has failed. A failure does not count if one of them has gone."""
    return sum(set(group) <= set(members) for group in failures) >= MAX_FAILURES


def nvlink_neighbours(members: Mapping[int, Credentials | None]) -> tuple[int, int] | None:
    """Returns two workers whose GPUs have NVLink and are in one machine, if there are any."""
    holders: dict[str, int] = {}
    for worker, own in members.items():
        if own and "nvlink" in own and (first := holders.setdefault(own["nvlink"], worker)) != worker:
            return first, worker
    return None
