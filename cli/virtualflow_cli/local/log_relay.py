"""A program that appends its input to a worker's log: `python log_relay.py LOG TAIL_BYTES`.

A worker that wrote to the log itself would get an exception from `print` once the disk is full. This drops what does
not fit, and marks the gap when there is room again. It is a process of its own because workers outlive
`virtualflow run`, and it imports little because each worker has one. If the end of the input did not fit, its last
bytes go to standard output.
"""

import contextlib
import os
import signal
import sys


def relay(path: str, tail_bytes: int) -> bytes:
    """Appends standard input to the log until it ends. Returns its last bytes if those could not be written."""
    lost, tail = 0, b""
    while data := os.read(0, 1 << 16):
        gap = f"\n({lost} bytes of output could not be written here)\n".encode() if lost else b""
        if written := max(0, _append(path, gap + data) - len(gap)):
            lost = 0
        lost += len(data) - written
        tail = (tail + data)[-tail_bytes:]
    return tail if lost else b""


def _append(path: str, data: bytes) -> int:
    try:
        with open(path, "ab", buffering=0) as log:
            return log.write(data)
    except OSError:
        return 0


if __name__ == "__main__":
    # When all of a user's processes are told to end, the worker still prints while it writes its checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    unwritten = relay(sys.argv[1], int(sys.argv[2]))
    with contextlib.suppress(OSError):
        os.write(1, unwritten)
