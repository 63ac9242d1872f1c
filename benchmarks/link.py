"""Turns loopback into a slow link, in a network namespace of this process's own. It needs root and iproute2.

`tc tbf` limits the rate. Both directions share its queue, so it gets twice a direction's rate. For a delay, packets go
through a TUN device, and this module hands each back later, since not every kernel has `netem`.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

LINKS = {
    "loopback": (0, 0),
    "half a step": (0.5, 0),
    "a whole step": (1, 0),
    "half a step, 3 ms": (0.5, 0.003),
    "four steps": (4, 0),
}
"""The wire's time as a share of a step, and the delay."""

_INSIDE = "VIRTUALFLOW_BENCHMARK_NAMESPACE"
_DEVICE = "delayed"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 65000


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
        _run("ip link set lo up")

    def shape(self, bytes_per_second: float | None, delay_seconds: float = 0) -> None:
        """Sets the rate and the delay of each direction, also for connections that are already open."""
        if delay_seconds and not hasattr(self, "_tunnel"):
            self._open_tunnel()
        if bool(delay_seconds) != bool(self._delay):
            _run(f"ip rule {'add' if delay_seconds else 'del'} priority 1 iif lo ipproto tcp lookup 100")
        self._delay = delay_seconds
        for device in ("lo", _DEVICE) if hasattr(self, "_tunnel") else ("lo",):
            subprocess.run(["tc", "qdisc", "del", "dev", device, "root"], capture_output=True)
        if bytes_per_second:
            device = _DEVICE if delay_seconds else "lo"
            _run(f"tc qdisc add dev {device} root tbf rate {round(16 * bytes_per_second)}bit burst 256kb latency 400ms")

    def _open_tunnel(self) -> None:
        self._tunnel = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self._tunnel, _TUNSETIFF, struct.pack("16sH", _DEVICE.encode(), _TUN_WITHOUT_HEADER))
        for setting, value in {"route_localnet": 1, "accept_local": 1, "rp_filter": 0}.items():
            for device in ("all", _DEVICE):
                Path("/proc/sys/net/ipv4/conf", device, setting).write_text(str(value))
        _run(
            f"ip link set {_DEVICE} mtu {_MTU} up",
            f"ip link set lo mtu {_MTU}",
            f"ip route add default dev {_DEVICE} src 127.0.0.1 table 100",
            "ip rule add priority 2 lookup local",
            "ip rule del priority 0",
        )
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self) -> None:
        held: deque[tuple[float, bytes]] = deque()
        while True:
            if select.select([self._tunnel], [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
                held.append((time.monotonic() + self._delay, os.read(self._tunnel, _MTU)))
            while held and held[0][0] <= time.monotonic():
                os.write(self._tunnel, held.popleft()[1])
