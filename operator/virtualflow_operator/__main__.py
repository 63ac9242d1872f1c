"""The operator: `python -m virtualflow_operator`. Run one at a time for any job, as the chart does."""

import argparse
import asyncio
import contextlib
import gc
import logging
import resource
import signal
from pathlib import Path
from typing import Any

import kubernetes
from prometheus_client.aiohttp import make_aiohttp_handler
from pythonjsonlogger.json import JsonFormatter

from virtualflow_operator.kube import metrics
from virtualflow_operator.kube.client import Client, load_configuration
from virtualflow_operator.kube.endpoints import HEALTH_PORT, METRICS_PORT, health_handler, serving
from virtualflow_operator.kube.supervisor import Supervisor, current_job

MIN_KEY_BYTES = 32


def main() -> None:
    parser = argparse.ArgumentParser(prog="virtualflow_operator", description="Runs VirtualFlowJobs.")
    parser.add_argument("--key-file", type=Path, required=True, help="the key that jobs' secrets are derived from")
    parser.add_argument("--namespace", action="append", default=[], help="serve this namespace (default: all)")
    parser.add_argument("--network-policy-from", metavar="NAMESPACE", help="isolate jobs; the operator's namespace")
    parser.add_argument("--kubeconfig", help="for use outside a cluster (default: the pod's service account)")
    parser.add_argument("--health-address", metavar="IP", help=f"serve /healthz on port {HEALTH_PORT} of this address")
    parser.add_argument(
        "--metrics-address", metavar="IP", help=f"serve /metrics on port {METRICS_PORT} of this address"
    )
    parser.add_argument("--log-format", choices=["text", "json"], default="text")
    parser.add_argument("--log-level", choices=["debug", "info", "warning"], default="info")
    args = parser.parse_args()
    try:
        key = args.key_file.read_bytes().strip()
        configuration = load_configuration(args.kubeconfig)
    except OSError as error:
        parser.error(str(error))
    except kubernetes.config.ConfigException as error:
        parser.error(f"{error} Outside a cluster, name a valid file with --kubeconfig.")
    if len(key) < MIN_KEY_BYTES:
        parser.error(f"{args.key_file} has {len(key)} bytes. Put {MIN_KEY_BYTES} or more random ones in it.")
    configure_logging(args.log_level, args.log_format)
    # Each worker takes a connection, and a container may start with a soft limit of 1,024 open files.
    with contextlib.suppress(ValueError):  # macOS refuses a limit of infinity.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Most objects live as long as a poll. At the default threshold they are all scanned, again and again.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt):
        asyncio.run(serve(args, key, configuration))


async def serve(args: argparse.Namespace, key: bytes, configuration: Any) -> None:
    """Runs until SIGTERM or SIGINT cancels it."""
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    client = Client(configuration)
    supervisor = Supervisor(client, key, args.namespace, args.network_policy_from)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.aclose)
        stack.push_async_callback(supervisor.stop)
        if args.metrics_address:
            scrape = make_aiohttp_handler(metrics.build_registry(supervisor.collector))
            await stack.enter_async_context(serving(args.metrics_address, METRICS_PORT, "/metrics", scrape))
        await supervisor.start()
        if args.health_address:  # Only now, so that the pod is not ready before the first listing.
            probe = health_handler(supervisor.fault)
            await stack.enter_async_context(serving(args.health_address, HEALTH_PORT, "/healthz", probe))
        await asyncio.Event().wait()


def configure_logging(level: str, format: str) -> None:
    def add_job(record: logging.LogRecord) -> bool:
        record.job = current_job.get()
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_job)
    if format == "json":
        names = {"levelname": "level"}
        handler.setFormatter(JsonFormatter("%(levelname)s %(job)s %(message)s", rename_fields=names, timestamp="time"))
    # Libraries stay at WARNING: below it, they may log request bodies.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(job)s %(message)s", handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("virtualflow_operator").setLevel(level.upper())


if __name__ == "__main__":
    main()
