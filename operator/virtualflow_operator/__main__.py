"""The operator's entry point, `python -m virtualflow_operator`. Without --lease, run only one at a time for any job."""

import argparse
import gc
import logging
import sys
from pathlib import Path

import kopf
import kubernetes
import uvloop
from pythonjsonlogger.json import JsonFormatter

from virtualflow_api.open_files import raise_open_file_limit
from virtualflow_operator import handlers
from virtualflow_operator.kube.client import load_configuration
from virtualflow_operator.kube.lease import Leadership
from virtualflow_operator.kube.metrics import server as metrics_server
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.kube.supervisor import current_job
from virtualflow_operator.replica import Replica

log = logging.getLogger("virtualflow_operator")

MIN_KEY_BYTES = 32
HEALTH_PORT = 8080


def main() -> None:
    parser = argparse.ArgumentParser(prog="virtualflow_operator", description="Runs VirtualFlowJobs.")
    parser.add_argument("--key-file", type=Path, required=True, help="the key that jobs' secrets are derived from")
    parser.add_argument("--namespace", action="append", default=[], help="serve this namespace (default: all)")
    parser.add_argument("--network-policy-from", metavar="NAMESPACE", help="isolate jobs; the operator's namespace")
    parser.add_argument("--open-declared-ports", action="store_true", help="admit anyone to a template's ports")
    parser.add_argument("--encrypted", choices=["true", "false"], help="for jobs that leave spec.encrypted unset")
    parser.add_argument("--disruption-budgets", action="store_true", help="keep drains from taking a job's state")
    parser.add_argument("--lease", metavar="NAMESPACE/NAME", help="act only while holding this Lease")
    parser.add_argument("--pod-name", help="this replica's name in the Lease (default: the host's name)")
    parser.add_argument("--kubeconfig", help="for use outside a cluster (default: the pod's service account)")
    parser.add_argument("--health-address", metavar="IP", help=f"serve /healthz on port {HEALTH_PORT} of this address")
    parser.add_argument(
        "--metrics-address", metavar="IP", help=f"serve /metrics on port {metrics_server.PORT} of this address"
    )
    parser.add_argument(
        "--metrics-certificate",
        type=Path,
        metavar="DIR",
        help="with tls.crt and tls.key from here, serve metrics over HTTPS, and only to those who may get /metrics",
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
    raise_open_file_limit()  # Each worker takes a connection.
    # Most objects live as long as a poll. At the default threshold they are all scanned, again and again.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    own_namespace, _, lease = (args.lease or "").partition("/")
    leadership = Leadership(configuration, own_namespace, lease, args.pod_name) if lease else None
    settings = OperatorSettings(
        args.network_policy_from,
        args.open_declared_ports,
        args.disruption_budgets,
        own_namespace or None,
        None if args.encrypted is None else args.encrypted == "true",
    )
    replica = Replica(
        configuration, key, args.namespace, settings, leadership, args.metrics_address, args.metrics_certificate
    )
    uvloop.run(serve(replica, args.health_address))
    if replica.restart_reason:
        log.error("this replica ends so as to start again: %s", replica.restart_reason)
        sys.exit(1)


async def serve(replica: Replica, health_address: str | None) -> None:
    """Runs until SIGTERM or SIGINT, or until the replica asks for a restart."""
    if not replica.namespaces:
        handlers.register_cluster_wide()
    host = f"[{health_address}]" if ":" in (health_address or "") else health_address
    await kopf.operator(
        memo=kopf.Memo(replica=replica),
        stop_flag=replica.stop_flag,
        clusterwide=not replica.namespaces,
        namespaces=replica.namespaces,
        liveness_endpoint=f"http://{host}:{HEALTH_PORT}/healthz" if host else None,
        standalone=True,  # kopf's peering pauses the loser but fences nothing, so the Lease decides who acts.
        identity="virtualflow",  # type: ignore[arg-type]  # kopf would look up a user name, which may not exist.
    )


def configure_logging(level: str, format: str) -> None:
    def add_job(record: logging.LogRecord) -> bool:
        record.job = current_job.get()
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_job)
    if format == "json":
        names = {"levelname": "level"}
        handler.setFormatter(JsonFormatter("%(levelname)s %(job)s %(message)s", rename_fields=names, timestamp="time"))
    # Libraries stay at WARNING: below it, they log every event and probe, and may log request bodies.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(job)s %(message)s", handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("virtualflow_operator").setLevel(level.upper())


if __name__ == "__main__":
    main()
