"""The Kubernetes events that tell a job's owner what happens to it."""

import logging
from datetime import UTC, datetime

from virtualflow_api.job import GROUP, KIND, VERSION
from virtualflow_operator.kube.client import EVENTS, Client, Object, Rejected, Unavailable
from virtualflow_operator.reconcile.decision import Event

log = logging.getLogger(__name__)


class Events:
    """Records events about one job, and logs them. An event that cannot be recorded is dropped."""

    def __init__(self, client: Client, metadata: Object) -> None:
        self._client = client
        self._names = {key: metadata[key] for key in ("name", "namespace", "uid")}

    async def post(self, event: Event) -> None:
        log.log(logging.WARNING if event.warning else logging.INFO, "%s: %r", event.reason, event.message)
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        body = {
            "metadata": {"generateName": f"{self._names['name']}-"},
            "involvedObject": {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, **self._names},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "virtualflow"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._client.request("POST", EVENTS.path(self._names["namespace"]), body)
        except (Rejected, Unavailable) as error:
            log.warning("the event was not recorded: %s", error)  # No event is worth holding up the job for.
