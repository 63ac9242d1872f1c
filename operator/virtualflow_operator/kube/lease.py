"""Which of the operator's replicas acts: the one that holds the Lease.

The kubernetes package's election cannot serve. Its `LeaseLock` fails to create a Lease, it goes by the wall clock,
and a leader whose request hangs leads on.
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
"""The leader acts for this long after it sent its last renewal, and so stops well before that."""
RETRY_SECONDS = 1
REQUEST_SECONDS = 5


class Leadership:
    def __init__(self, configuration: Any, namespace: str, name: str, pod: str | None = None) -> None:
        self._client = Client(configuration)  # Its own, so that a renewal queues behind no other request.
        self._namespace, self._name, self._path = namespace, name, LEASES.path(namespace, name)
        self._identity = f"{pod or socket.gethostname()}_{secrets.token_hex(4)}"
        self._until = -math.inf
        self._seen: tuple[Object, float] = {}, 0
        """The Lease's spec, and since when it has been that. Other machines' clocks are never read."""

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
        """Returns when the Lease may be another's."""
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
        """Returns False if it is another's. The resource version lets only one of two claims through."""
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
