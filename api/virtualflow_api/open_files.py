"""The limit on open files, which bounds the connections of a worker, a local runner or the operator."""

import resource

MOST_OPEN_FILES = 1 << 20
"""A cap, since a hard limit can be a billion, and some child programs close every descriptor below the limit."""


def raise_open_file_limit() -> int:
    """Raises this process's soft limit on open files, often 1,024, as far as it may. Returns the limit in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return MOST_OPEN_FILES
    wanted = MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MOST_OPEN_FILES)
    while wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        except (ValueError, OSError):  # macOS has a ceiling of its own, below the hard limit that it reports.
            wanted //= 2
    return soft
