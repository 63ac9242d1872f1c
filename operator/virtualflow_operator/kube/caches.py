"""The operator's copies of the API server's collections. kopf's events update them, and full listings correct them.

The listings are needed because kopf does not say when it has listed a collection in full. And when it lists again after
an expired watch, it sends no event for what was deleted meanwhile. Its indexes are no help: they take quadratic time at
the start, and one that is forbidden blocks every handler.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from virtualflow_operator.kube.client import Client, Object, Rejected, Resource, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

CHECK_SECONDS = 45.0
QUIET_SECONDS = 1.0
RETRY_SECONDS = 2.0
MAX_RETRY_SECONDS = 30.0


class Caches:
    """Passes each of kopf's events to the caches that follow its collection, or drops it if there is none."""

    def __init__(self, client: Client, watch_all_pods: Callable[[bool], None]) -> None:
        self.client = client
        self.watch_all_pods = watch_all_pods
        """Says whether kopf is to watch all pods or only workers, from its next request on."""
        self.followers: defaultdict[tuple[Resource, str | None], list[Cache[Any]]] = defaultdict(list)
        """The caches for each kind of object and namespace. A namespace of None stands for all namespaces."""

    def see(self, kind: Resource, event: Any) -> None:
        for namespace in {None, event["object"]["metadata"].get("namespace")}:
            for cache in self.followers.get((kind, namespace), ()):
                cache.see(event["type"], event["object"])
        event["object"] = {}  # kopf keeps the last event of each object, and is done with it.


class Cache(Generic[T]):
    """Holds what `read` makes of each object, by UID, until `task` is cancelled. None from `read` leaves it out.

    It calls `changed` when `items` has changed, `deleted` with each object whose deletion an event tells of, and
    `listed` with the resource version of each complete listing. A deletion that kopf missed shows only as an absence
    from the next listing. `query` narrows the listings, so `read` must leave out whatever that does. An `optional`
    collection is taken for empty if it is forbidden.
    """

    def __init__(
        self,
        caches: Caches,
        kind: Resource,
        read: Callable[[Object], T | None],
        changed: Callable[[], None] = lambda: None,
        *,
        namespace: str | None = None,
        deleted: Callable[[Object], None] = lambda _: None,
        listed: Callable[[int], None] = lambda _: None,
        optional: bool = False,
        **query: str,
    ) -> None:
        self.items: dict[str, T] | None = None
        """The items by UID, or None until the first listing."""
        self._client, self._path, self._query = caches.client, kind.path(namespace), query
        self._read, self._changed, self._deleted, self._listed = read, changed, deleted, listed
        self._optional = optional
        self._version = -1
        self._recent: dict[str, tuple[float, T | None]] = {}
        """The version and item of each event since the last listing began."""
        self._kopf_lists = asyncio.Event()
        self._first_uid: str | None = None
        """The UID of the first object in the last listing."""
        self._is_new = True
        followers = caches.followers[kind, namespace]
        followers.append(self)
        self.task = asyncio.create_task(self._keep_listing())
        self.task.add_done_callback(lambda _: followers.remove(self))

    def see(self, type: str | None, resource: Object) -> None:
        """Takes an event of kopf's, whose type is None if it comes from a listing."""
        if type is None:
            self._kopf_lists.set()
        uid = resource["metadata"]["uid"]
        version = math.inf if type == "DELETED" else int(resource["metadata"]["resourceVersion"])
        if version <= self._version:
            return  # The last listing is newer, and may have shown that the object is gone.
        item = None if type == "DELETED" else self._read(resource)
        self._recent[uid] = version, item
        if self.items is not None:
            old = self.items.pop(uid, None)
            if item is not None:
                self.items[uid] = item
            if item != old:
                self._changed()
        if type == "DELETED":
            self._deleted(resource)

    async def _keep_listing(self) -> None:
        delay = RETRY_SECONDS
        while True:
            try:
                await self._list()
                delay = RETRY_SECONDS
                await self._until_listing_is_due()
            except Unavailable as error:
                log.warning("cannot list %s: %s", self._path, error)
                await asyncio.sleep(RETRY_SECONDS)
            except Rejected as error:
                level = logging.DEBUG if self._optional and error.code == 404 else logging.WARNING
                log.log(level, "cannot list %s: %s. Apply this release's CRDs and chart.", self._path, error)
                if error.code == 404 or (self._optional and error.code == 403):
                    self._replace({})
                await asyncio.sleep(delay := min(MAX_RETRY_SECONDS, 2 * delay))
            except Exception:
                log.exception("stopped following %s", self._path)
                raise

    async def _until_listing_is_due(self) -> None:
        while True:
            try:
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._kopf_lists.wait()
                break
            except TimeoutError:
                if await self._may_have_missed_events():
                    return
        until = time.monotonic() + CHECK_SECONDS
        while self._kopf_lists.is_set() and time.monotonic() < until:  # One listing serves for all of kopf's events.
            self._kopf_lists.clear()
            await asyncio.sleep(QUIET_SECONDS)

    async def _may_have_missed_events(self) -> bool:
        """Returns whether kopf may have listed again and found nothing, which causes no event.

        An object that has been there all along rules that out. Checking for one spares the API server a full listing,
        which for 1,000 jobs holds up resizes for seconds.
        """
        if self._is_new:  # kopf may have been watching with a narrower selector when this cache was made.
            self._is_new = False
            return True
        page = await self._client.request("GET", self._path, None, limit="1", **self._query)
        return not page["items"] or page["items"][0]["metadata"]["uid"] != self._first_uid

    async def _list(self) -> None:
        items: dict[str, T | None] = {}
        self._recent = {}
        async for page in self._client.pages(self._path, **self._query):
            items |= {resource["metadata"]["uid"]: self._read(resource) for resource in page["items"]}
        self._first_uid, self._version = next(iter(items), None), int(page["metadata"]["resourceVersion"])
        items |= {uid: item for uid, (version, item) in self._recent.items() if version > self._version}
        self._replace({uid: item for uid, item in items.items() if item is not None})
        self._listed(self._version)

    def _replace(self, items: dict[str, T]) -> None:
        if items != self.items:
            self.items = items
            self._changed()
