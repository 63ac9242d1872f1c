"""Leader election among the operator's replicas: only the one that holds the Lease acts.

The kubernetes package's own election is not used. Its `LeaseLock` fails to create a Lease, it relies on the wall clock,
and a leader whose request hangs goes on leading.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
import time
from datetime import UTC, datetime
from typing import Any

from virtualflow_operator.kube.client import LEASES, Client, Object, Rejected, Unavailable

log = logging.getLogger(__name__)

LEASE_SECONDS = 15
"""A candidate takes over when it has seen no renewal for this long."""
TERM_SECONDS = 11
"""The leader acts for this long after it sent its last renewal, so it stops well before another takes over."""
RETRY_SECONDS = 1
REQUEST_SECONDS = 5


class Leadership:
    """One replica's claim to the Lease. Call `acquire`, then `keep`, and `release` at the end."""

    def __init__(self, configuration: Any, namespace: str, name: str, pod: str | None = None) -> None:
        self._client = Client(configuration)  # Renewals must not queue behind other requests.
        self._namespace, self._name, self._path = namespace, name, LEASES.path(namespace, name)
        self._identity = f"{pod or socket.gethostname()}_{secrets.token_hex(4)}"
        self._until = -math.inf
        self._seen: tuple[Object, float] = {}, 0
        """The Lease's spec, and the local time at which it last changed. Other machines' clocks are never read."""

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._until

    def fence(self) -> None:
        """Keeps a process that stood still from acting in the moment before it learns that it has been replaced."""
        if not self.is_held:
            raise Unavailable("this replica does not lead")

    async def acquire(self) -> None:
        log.info("waiting for the Lease %s/%s, as %s", self._namespace, self._name, self._identity)
        await self._try()
        while not self.is_held:
            await asyncio.sleep(RETRY_SECONDS)
            await self._try()
        log.info("leading")

    async def keep(self) -> None:
        """Renews the Lease, and returns when another replica may have taken it."""
        while self.is_held:
            await self._try()
            await asyncio.sleep(2 * RETRY_SECONDS)

    async def release(self) -> None:
        """Lets the next replica take over at once. Call it when nothing acts any more."""
        was_held, self._until = self.is_held, -math.inf
        with contextlib.suppress(TimeoutError, Rejected, Unavailable):
            async with asyncio.timeout(REQUEST_SECONDS):
                lease = await self._client.find(self._path) if was_held else None
                if lease and lease["spec"].pop("holderIdentity", None) == self._identity:
                    await self._client.request("PUT", self._path, lease)
        await self._client.aclose()

    async def _try(self) -> None:
        sent = time.monotonic()
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                self._until = sent + TERM_SECONDS if await self._claim() else -math.inf
        except (TimeoutError, Rejected, Unavailable) as error:
            if getattr(error, "code", None) != 409:  # Another replica was quicker, as the next look will show.
                log.warning("cannot reach the Lease: %r", error)

    async def _claim(self) -> bool:
        """Takes or renews the Lease, or returns False if another holds it. Of two racing claims, only one succeeds."""
        lease = await self._client.find(self._path)
        spec: Object = lease.get("spec", {}) if lease else {}
        if spec != self._seen[0]:
            self._seen = spec, time.monotonic()
        holder, now = spec.get("holderIdentity"), f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        if holder != self._identity:
            if holder and time.monotonic() - self._seen[1] < LEASE_SECONDS:
                return False
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec = spec | {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        if lease:
            await self._client.request("PUT", self._path, lease | {"spec": spec})
        else:
            new = {"metadata": {"name": self._name}, "spec": spec}
            await self._client.request("POST", LEASES.path(self._namespace), new)
        return True
