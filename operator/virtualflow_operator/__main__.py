"""The operator: `python -m virtualflow_operator`. Without --lease, run only one at a time for any job."""

import argparse
import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from pathlib import Path
from typing import Any

import kubernetes
from prometheus_client.aiohttp import make_aiohttp_handler
from pythonjsonlogger.json import JsonFormatter

from virtualflow_operator.kube import metrics
from virtualflow_operator.kube.client import Client, load_configuration
from virtualflow_operator.kube.endpoints import HEALTH_PORT, METRICS_PORT, health_handler, serving
from virtualflow_operator.kube.leadership import Leadership
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.kube.supervisor import Supervisor, current_job

log = logging.getLogger("virtualflow_operator")

MIN_KEY_BYTES = 32


def main() -> None:
    parser = argparse.ArgumentParser(prog="virtualflow_operator", description="Runs VirtualFlowJobs.")
    parser.add_argument("--key-file", type=Path, required=True, help="the key that jobs' secrets are derived from")
    parser.add_argument("--namespace", action="append", default=[], help="serve this namespace (default: all)")
    parser.add_argument("--network-policy-from", metavar="NAMESPACE", help="isolate jobs; the operator's namespace")
    parser.add_argument("--open-declared-ports", action="store_true", help="admit anyone to a template's ports")
    parser.add_argument("--disruption-budgets", action="store_true", help="keep drains from taking a job's state")
    parser.add_argument("--lease", metavar="NAMESPACE/NAME", help="act only while holding this Lease")
    parser.add_argument("--pod-name", help="this replica's name in the Lease (default: the host's name)")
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
    if args.lease and not (args.lease.count("/") == 1 and all(args.lease.split("/"))):
        parser.error(f"--lease is {args.lease}. Give NAMESPACE/NAME.")
    configure_logging(args.log_level, args.log_format)
    # Each worker takes a connection, and a container may start with a soft limit of 1,024 open files.
    with contextlib.suppress(ValueError):  # macOS refuses a limit of infinity.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Most objects live as long as a poll. At the default threshold they are all scanned, again and again.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt):
        asyncio.run(serve(args, key, configuration))
        log.error("the Lease is lost. This replica starts again, as a candidate.")
        sys.exit(1)


async def serve(args: argparse.Namespace, key: bytes, configuration: Any) -> None:
    """Runs until SIGTERM or SIGINT cancels it, or returns when it has lost its Lease."""
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    own_namespace, _, lease = (args.lease or "").partition("/")
    leadership = Leadership(configuration, own_namespace, lease, args.pod_name) if lease else None
    fence = leadership.fence if leadership else lambda: None
    client = Client(configuration, fence)
    settings = OperatorSettings(
        args.network_policy_from, args.open_declared_ports, args.disruption_budgets, own_namespace or None
    )
    supervisor = Supervisor(client, key, args.namespace, settings, fence)
    metrics.LEADER.set_function(lambda: not leadership or leadership.is_held)
    async with contextlib.AsyncExitStack() as stack:
        if leadership:
            stack.push_async_callback(leadership.release)
        stack.push_async_callback(client.aclose)
        stack.push_async_callback(supervisor.stop)
        if args.metrics_address:
            scrape = make_aiohttp_handler(metrics.build_registry(supervisor.collector))
            await stack.enter_async_context(serving(args.metrics_address, METRICS_PORT, "/metrics", scrape))
        if not leadership:
            await supervisor.start()  # First, so that the pod is not ready before the first listing.
        if args.health_address:
            probe = health_handler(supervisor.fault)
            await stack.enter_async_context(serving(args.health_address, HEALTH_PORT, "/healthz", probe))
        if not leadership:
            await asyncio.Event().wait()
            return
        await leadership.acquire()
        stack.callback(asyncio.create_task(supervisor.start()).cancel)
        await leadership.keep()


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
