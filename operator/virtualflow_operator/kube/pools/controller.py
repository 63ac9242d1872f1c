"""Keeps every pool's plan and status up to date."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from pydantic import ValidationError

from virtualflow_api.pool import Pool, PoolStatus
from virtualflow_operator.kube.caches import Cache, Caches
from virtualflow_operator.kube.claims import DeviceTracker
from virtualflow_operator.kube.client import POOLS, Object, Rejected, Unavailable
from virtualflow_operator.kube.jobs.cache import JobCache
from virtualflow_operator.kube.nodes.usage import NodeTracker
from virtualflow_operator.kube.pools.state import Allocation, PoolState

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.1
RETRY_SECONDS = 2.0
REST = 10
"""After planning, the controller rests this many times as long, so a large pool cannot take all our time."""


class PoolController:
    """Plans each pool again when its jobs, pods, nodes or spec change, and writes its status."""

    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self._states: dict[str, PoolState] = {}
        self._pools: Cache[Pool | str] | None = None
        self._nodes: NodeTracker | None = None
        self._devices: DeviceTracker | None = None
        self._planning: asyncio.Task[None] | None = None

    def allocation_of(self, cache: JobCache) -> Allocation | None:
        """Returns the allocation of a job, or of the pods that it left behind, or None outside a pool."""
        if cache.pool is None:
            return None
        state = self._state(cache.pool)
        if cache not in state.allocations:
            state.allocations[cache] = allocation = Allocation(state, cache)

            def changed() -> None:
                state.recount(allocation)
                state.stale = True

            cache.report_changes_to(changed)
            changed()
        return state.allocations[cache]

    def release(self, cache: JobCache) -> None:
        """Drops the allocation of a cache that has no job and no pods left."""
        if state := self._states.get(cache.pool or ""):
            state.allocations.pop(cache, None)

    def start(self, served: bool) -> None:
        """Starts planning, after the first full listing. Only an operator for all namespaces can serve pools."""
        if served:
            self._pools = Cache(self._caches, POOLS, _read_pool, self._outdate_all)
        self._planning = asyncio.create_task(self._keep_planning())

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        own = [task for task in (self._planning, self._pools and self._pools.task) if task]
        return own + (self._nodes.tasks if self._nodes else []) + (self._devices.tasks if self._devices else [])

    @property
    def known(self) -> list[Pool]:
        found = (self._pools.items or {}).values() if self._pools else []
        return [pool for pool in found if isinstance(pool, Pool)]

    def _state(self, name: str) -> PoolState:
        if name not in self._states:
            self._states[name] = PoolState(name)
        return self._states[name]

    def _outdate_all(self) -> None:
        for state in self._states.values():
            state.stale = True

    async def _keep_planning(self) -> None:
        while True:
            spent = 0.0
            if self._pools is None or self._pools.items is not None:
                found = list((self._pools.items or {}).values()) if self._pools else []
                pools = {pool.metadata.name: pool for pool in self.known}
                self._follow_nodes(any(pool.spec.capacity is None for pool in pools.values()))
                if not self._devices and any(pool.spec.claimed_class for pool in pools.values()):
                    self._devices = DeviceTracker(self._caches, self._outdate_all)
                for name in (pools.keys() | self._states.keys()) - {name for name in found if isinstance(name, str)}:
                    spent += await self._revise(self._state(name), pools.get(name))
            await asyncio.sleep(max(LOOK_SECONDS, REST * spent))

    def _follow_nodes(self, wanted: bool) -> None:
        if wanted and not self._nodes:
            self._nodes = NodeTracker(self._caches, self._outdate_all)
        elif self._nodes and not wanted:
            self._nodes.close()
            self._nodes = None

    async def _revise(self, state: PoolState, pool: Pool | None) -> float:
        """Plans one pool if that is due, and returns the processor time that it took."""
        started, now = time.thread_time(), datetime.now(UTC)
        if not (pool or state.allocations):
            del self._states[state.name]
            return 0
        if not state.stale and (state.review is None or now.timestamp() < state.review):
            return 0
        if self._devices and not self._devices.is_listed:
            return 0
        nodes, state.devices = None, self._devices
        if pool and pool.spec.capacity is None:
            assert self._nodes
            if (nodes := self._nodes.of_pool(state.name, pool.spec, self._devices)) is None:
                return 0
        try:
            status = state.plan(pool, nodes, now)
            spent = time.thread_time() - started
            if pool and status and status != pool.status:
                await self._write(state.name, status)
        except Exception as error:
            unforeseen = not isinstance(error, Rejected | Unavailable)
            log.warning("pool %s is not up to date: %s", state.name, error, exc_info=unforeseen)
            state.stale, state.review = False, time.time() + RETRY_SECONDS
            return 0
        return spent

    async def _write(self, name: str, status: PoolStatus) -> None:
        patch = [{"op": "add", "path": "/status", "value": status.to_dict()}]  # Merging would keep a type that is gone.
        path = f"{POOLS.path(None, name)}/status"
        await self._caches.client.request("PATCH", path, patch, "application/json-patch+json")


def _read_pool(resource: Object) -> Pool | str:
    """A pool that cannot be read is kept by name, so that it stays as it was and is not taken for deleted."""
    with contextlib.suppress(ValidationError):
        return Pool.model_validate(resource)
    log.warning("pool %s cannot be read. Apply this release's CRDs.", resource["metadata"]["name"])
    return str(resource["metadata"]["name"])
