"""Watches a namespace's jobs or pods for a benchmark, independently of the operator that is being measured."""

import asyncio
import json
from collections.abc import AsyncIterator

from kubernetes.aio.client import ApiClient, CustomObjectsApi
from kubernetes.aio.client.api.core_v1_api import CoreV1Api
from kubernetes.aio.watch import Watch

from virtualflow_api.job import GROUP, PLURAL, VERSION
from virtualflow_operator.kube.client import Object, load_configuration


async def events(kubeconfig: str, namespace: str, plural: str) -> AsyncIterator[Object]:
    """Yields an event for each object that exists, and then one for each change."""
    async with ApiClient(load_configuration(kubeconfig)) as client:
        if plural == PLURAL:
            call = CustomObjectsApi(client).list_namespaced_custom_object, GROUP, VERSION, namespace, plural
        else:
            call = CoreV1Api(client).list_namespaced_pod, namespace
        version = "0"
        while True:  # The server ends a watch that falls behind.
            # Events are read as text, since the client's models take longer to decode than the operator to act.
            async with Watch("str") as watch:
                async for line in watch.stream(*call, resource_version=version, _request_timeout=86400.0):
                    event = json.loads(line)
                    if (
                        "type" not in event or event["type"] == "ERROR"
                    ):  # The server's cache is starting, or has moved on.
                        version = "0"
                        await asyncio.sleep(1)
                        break
                    version = event["object"]["metadata"]["resourceVersion"]
                    yield event
