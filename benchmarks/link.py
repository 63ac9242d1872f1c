"""Turns loopback into a slow link, in a network namespace of this process's own. It needs root, iproute2 and iptables.

`tc tbf` limits the rate. Both directions share its queue, so it gets twice a direction's rate. Not every kernel has
`netem`, so for a delay the packets wait in a queue of netfilter's until this module lets them go. They stay in the
kernel meanwhile, since copying them would take much of the cores that the contenders need.
"""

import contextlib
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque

LINKS = {
    "loopback": (0, 0),
    "half a step": (0.5, 0),
    "a whole step": (1, 0),
    "half a step, 3 ms": (0.5, 0.003),
    "four steps": (4, 0),
}
"""The wire's time as a share of a step, and the delay."""
TICK_SECONDS = 0.0005
"""Delayed packets are let go together, so often. Each is early or late by up to this much."""

_INSIDE = "VIRTUALFLOW_BENCHMARK_NAMESPACE"
# These are from linux/netfilter/nfnetlink_queue.h.
_NETLINK_NETFILTER, _PACKET, _CONFIG, _VERDICT_BATCH = 12, 0x300, 0x302, 0x303
_VERDICT, _ACCEPT = 2, 1
_QUEUE_SETTINGS = {
    1: struct.pack(">BxH", 1, socket.AF_INET),  # It binds the queue,
    2: struct.pack(">IB3x", 0, 1),  # copies no packet,
    3: struct.pack(">I", 1 << 16),  # holds this many,
    4: struct.pack(">I", 4),  # and does not cut them into segments.
    5: struct.pack(">I", 4),
}


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


class Link:
    """Controls the rate and the delay of loopback, inside this process's network namespace."""

    def __init__(self) -> None:
        """Starts this program again, inside a new namespace, unless that has been done."""
        if not os.environ.get(_INSIDE):
            os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {_INSIDE: "1"})
        self._delay = 0.0
        _run(
            "ip link set lo up",
            # BBR, which some kernels have as their default, goes by the shortest round trip of the last ten seconds.
            "ip route replace local 127.0.0.1 dev lo table local congctl cubic",
            # A job's connections do not stand idle as a contender's do between its turns.
            "sysctl -q net.ipv4.tcp_slow_start_after_idle=0",
        )
        self._queue = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        self._queue.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        self._queue.setblocking(False)
        self._tell(_CONFIG, _QUEUE_SETTINGS)
        threading.Thread(target=self._let_packets_go, daemon=True).start()

    def shape(self, bytes_per_second: float | None, delay_seconds: float = 0) -> None:
        """Sets the rate and the delay of each direction, also for connections that are already open."""
        if bool(delay_seconds) != bool(self._delay):
            _run(f"iptables --{'append' if delay_seconds else 'delete'} INPUT --protocol tcp --jump NFQUEUE")
        self._delay = delay_seconds
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], capture_output=True)
        if bytes_per_second:
            _run(f"tc qdisc add dev lo root tbf rate {round(16 * bytes_per_second)}bit burst 256kb latency 400ms")

    def _tell(self, kind: int, attributes: dict[int, bytes]) -> None:
        body = b"".join(struct.pack("HH", 4 + len(value), key) + value for key, value in attributes.items())
        self._queue.send(struct.pack("IHH12x", 20 + len(body), kind, 1) + body)

    def _let_packets_go(self) -> None:
        held: deque[tuple[float, bytes]] = deque()  # Each item has a time, and the last packet that is due by then.
        while True:
            time.sleep(TICK_SECONDS) if held else select.select([self._queue], [], [])
            now, last, due = time.monotonic(), None, None
            with contextlib.suppress(BlockingIOError):
                while message := self._queue.recv(256):
                    last = message[24:28] if struct.unpack_from("4xH", message)[0] == _PACKET else last
            if last:
                held.append((now + self._delay - TICK_SECONDS, last))
            while held and held[0][0] <= now:
                _, due = held.popleft()
            if due:
                self._tell(_VERDICT_BATCH, {_VERDICT: struct.pack(">I", _ACCEPT) + due})
