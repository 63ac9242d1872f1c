"""The operator's one way to follow the API server: list a collection, watch it, and list again if the watch expires.

The kubernetes package's `SharedInformer` cannot serve. It takes a thread, lists without pages, keeps whole objects,
does not tell when a listing is complete, and reconnects without a pause while the API server fails.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from virtualflow_operator.kube.client import Client, Object, Rejected, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 2.0
MAX_RETRY_SECONDS = 30.0


class Informer(Generic[T]):
    """Holds what `read` makes of each object, by UID, until `task` is cancelled. None from `read` leaves it out.

    It calls `changed` when `items` has changed, `deleted` with each object whose deletion the watch tells of, and
    `listed` with the resource version of each complete listing. A deletion while no watch was open shows only as an
    absence from `items`. An exception in a callback ends `task`. An `optional` collection may be unknown to the
    API server, or forbidden, and is then empty.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        read: Callable[[Object], T | None],
        changed: Callable[[], None] = lambda: None,
        *,
        deleted: Callable[[Object], None] = lambda resource: None,
        listed: Callable[[int], None] = lambda version: None,
        optional: bool = False,
        **query: str,
    ) -> None:
        self.items: dict[str, T] | None = None
        """None until the first listing. Empty if the API server has no such collection."""
        self._client, self._path, self._query = client, path, query
        self._read, self._changed, self._deleted, self._listed = read, changed, deleted, listed
        self._optional = optional
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        version, interval = None, RETRY_SECONDS
        while True:
            started = time.monotonic()
            try:
                version = version or await self._list()
                events = self._client.watch(self._path, resourceVersion=version, **self._query)
                async with contextlib.aclosing(events):
                    async for event in events:
                        version = self._apply(event["type"], event["object"])
                interval = RETRY_SECONDS
            except Unavailable as error:
                log.warning("cannot follow %s: %s", self._path, error)
            except Rejected as error:
                version = None
                if error.code != 410:  # The watch is too old to carry on, which is routine.
                    level = logging.DEBUG if self._optional and error.code == 404 else logging.WARNING
                    log.log(level, "cannot follow %s: %s. Apply this release's CRDs and chart.", self._path, error)
                    interval = min(MAX_RETRY_SECONDS, 2 * interval)
                if error.code == 404 or (self._optional and error.code == 403):
                    self.items = {}
                    self._changed()
            except Exception:
                log.exception("stopped following %s", self._path)
                raise
            # A watch that ran for a while is followed by the next at once, so that no event waits.
            await asyncio.sleep(started + interval - time.monotonic())

    async def _list(self) -> str:
        items: dict[str, T] = {}
        async for page in self._client.pages(self._path, **self._query):
            items |= {o["metadata"]["uid"]: item for o in page["items"] if (item := self._read(o)) is not None}
        self.items, version = items, str(page["metadata"]["resourceVersion"])
        self._changed()
        self._listed(int(version))
        return version

    def _apply(self, kind: str, resource: Object) -> str:
        if kind != "BOOKMARK":
            assert self.items is not None
            uid, item = resource["metadata"]["uid"], None if kind == "DELETED" else self._read(resource)
            old = self.items.pop(uid, None)
            if item is not None:
                self.items[uid] = item
            if item != old:
                self._changed()
            if kind == "DELETED":
                self._deleted(resource)
        return str(resource["metadata"]["resourceVersion"])
