"""The processor that this process runs on."""

import functools
import math
import os
import platform
from pathlib import Path

_VECTOR_FLAGS = ("avx", "amx", "fma", "sse", "asimd", "sve", "bf16", "i8mm")


def cores() -> int:
    """Returns how many cores this process may keep busy, given its affinity and its container's CPU limit."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(count, math.ceil(quota / period))
    return count


@functools.cache
def describe() -> str:
    """Returns the kind of processor and its vector instructions, by which a framework chooses its kernels."""
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.machine()} {platform.processor()}"
    info = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = sorted(
        flag for flag in info.get("flags", info.get("Features", "")).split() if flag.startswith(_VECTOR_FLAGS)
    )
    kind = [info[name] for name in ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part") if name in info]
    return " ".join([platform.machine(), *kind, *flags])
