"""kopf's handlers. Each event updates a cache, which wakes the loop of the job or pool that it concerns.

Resources have only event handlers, and those return None. With any other kind of handler kopf would add a finalizer or
annotations to the jobs, and it would write a handler's result into their status.
"""

import asyncio
import itertools
import time
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from virtualflow_api.job import GROUP, JOB_LABEL, PLURAL, VERSION
from virtualflow_api.pool import POOL_PLURAL
from virtualflow_operator.kube.client import JOBS, NODES, PODS, POOLS, Resource

WATCH_SECONDS = 30
"""The server ends a watch after this long, so one that lasts much longer has lost its connection."""
RETRY_SECONDS = 2
QUEUE_SECONDS = 900
LOGIN_LIFETIME = timedelta(minutes=30)


class NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Spares kopf its copies of each object, which only change handlers need, and which are most of an event's cost."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Scanning needs the right to watch namespaces and CRDs.
    settings.persistence.diffbase_storage = NoDiffs()
    # Making an object's queue costs kopf's watch a turn of the event loop, so under load it would fall seconds behind.
    settings.queueing.idle_timeout = QUEUE_SECONDS
    settings.watching.chunk_size = 100
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + 10
    settings.watching.reconnect_backoff = RETRY_SECONDS
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 30
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)  # This outlasts any outage.


@kopf.on.startup(errors=kopf.ErrorsMode.PERMANENT)
async def start(settings: kopf.OperatorSettings, memo: Any, **_: Any) -> None:
    def watch_all_pods(wanted: bool) -> None:
        settings.watching.label_selectors.clear()
        if not wanted:
            settings.watching.label_selectors["", "v1", "pods"] = JOB_LABEL

    watch_all_pods(False)
    await memo.replica.start(watch_all_pods)


@kopf.on.cleanup(errors=kopf.ErrorsMode.PERMANENT)
async def stop(memo: Any, **_: Any) -> None:
    await memo.replica.stop()


@kopf.on.login(backoff=RETRY_SECONDS)
async def login(memo: Any, **_: Any) -> kopf.ConnectionInfo:
    """Gives kopf the credentials that the kubernetes client keeps fresh. kopf asks again when they are refused."""
    await asyncio.sleep(memo.get("next_login", 0) - time.monotonic())  # kopf would retry without a pause.
    memo.next_login, configuration = time.monotonic() + RETRY_SECONDS, memo.replica.configuration
    bearer = (await configuration.auth_settings()).get("BearerToken")
    scheme, _space, token = (bearer["value"] if bearer else "").rpartition(" ")
    return kopf.ConnectionInfo(
        server=configuration.host,
        proxy_url=configuration.proxy,
        trust_env=configuration.client_session_kwargs["trust_env"],
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        # kopf gives up if it gets credentials that were once refused, though an API server in trouble refuses good
        # ones. With a new expiry they count as new.
        expiration=datetime.now(UTC) + LOGIN_LIFETIME,
    )


@kopf.on.probe()
async def loops(memo: Any, **_: Any) -> str:
    """Fails the liveness probe if a loop has hung or crashed."""
    if fault := memo.replica.fault():
        raise kopf.PermanentError(f"the operator needs a restart: {fault}")
    return "running"


@kopf.on.event(GROUP, VERSION, PLURAL)
async def job_event(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
    memo.replica.caches.see(JOBS, event)


@kopf.on.event("", "v1", "pods")
async def pod_event(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
    memo.replica.caches.see(PODS, event)


def register_cluster_wide() -> None:
    """Adds the handlers that pools and drains need. An install for chosen namespaces has no right to their objects."""

    @kopf.on.event(GROUP, VERSION, POOL_PLURAL)
    async def pool_event(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
        memo.replica.caches.see(POOLS, event)

    @kopf.on.event("", "v1", "nodes")
    async def node_event(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
        memo.replica.caches.see(NODES, event)

    @kopf.on.event("resource.k8s.io", "v1", "resourceclaims")
    @kopf.on.event("resource.k8s.io", "v1", "resourceclaimtemplates")
    @kopf.on.event("resource.k8s.io", "v1", "resourceslices")
    async def device_event(event: kopf.RawEvent, resource: kopf.Resource, memo: Any, **_: Any) -> None:
        memo.replica.caches.see(Resource(f"/apis/{resource.group}/{resource.version}", resource.plural), event)
