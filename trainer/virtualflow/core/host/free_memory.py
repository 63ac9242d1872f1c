"""How much more memory this process can take before the kernel kills something."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""What cgroups v2 and v1 call the limit, the use, and the part of that which is idle page cache, by controller."""


def free_bytes() -> int:
    """Returns the least of what the machine has available and what each limit on this process leaves."""
    return min([psutil.virtual_memory().available, *_left_by_limits()])


def _left_by_limits() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        (limit, used, idle), own = _FILES[controller], Path(path.lstrip("/"))
        # A container may see its own cgroup at the top, and not at its path.
        for folder in (CGROUPS / controller / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield left + _count(folder, idle)


def _count(folder: Path, name: str) -> int:
    with contextlib.suppress(OSError, ValueError):  # A sandbox may keep no such counts.
        words = (folder / "memory.stat").read_text().split()
        return int(words[words.index(name) + 1])
    return 0
