"""Measures step time, memory and trace time against stock TensorFlow. It needs an idle machine with two cores or more.

    python -m benchmarks.speed [--only TABLE...] [--workloads NAME...] [--torch-python PATH] [--horovod-python PATH]

Times are in ms: the median over the rounds, then the least and the most. A ratio is taken within each round.
"""

import argparse
import statistics
from collections.abc import Sequence

from benchmarks import horovod_peer
from benchmarks.race import Contender, comparison, race, ratios, run_rounds, spread, started
from benchmarks.shapes import SHAPES
from testbed.ports import free_port

HEAVY = ["cnn", "transformer", "mlp-5m", "mlp-50m", "embedding", "embedding-sgd"]
HOROVOD_SETTINGS = [(128, 1), (0, 5)]
"""Each has the size of the fusion buffer in MB, and the cycle time in ms. The first is the default."""


def show(title: str, workload: str, contenders: Sequence[Contender], rounds: int) -> None:
    """Runs a race and prints its results.

    The best contender of the first kind is the baseline. The first contender is shown even if it is not the best.
    """
    baseline, *others = race(workload, contenders, rounds).values()
    others += [contenders[0]] * (baseline is not contenders[0])
    cells = [f"{baseline.kind}{' with XLA' * ('--xla' in baseline.flags)} {spread(baseline.values(), 1000)}"]
    cells += [
        f"{other.kind} {spread(other.values(), 1000)}, ratio {spread(ratios(other, baseline))}" for other in others
    ]
    print(f"{title} | {' | '.join(cells)}", flush=True)
    busy = [
        f"{contender.kind} {1000 * statistics.median(contender.values('cpu_seconds')):.0f}"
        for contender in (baseline, *others)
    ]
    print(f"    processor time of a process | {' | '.join(busy)}", flush=True)


def one_worker(workload: str, cores: int, virtual_nodes: int, rounds: int) -> None:
    pinned = ["--cores", cores]
    contenders = [Contender("model.fit", [*pinned, *xla]) for xla in ([], ["--xla"])]
    contenders.append(Contender("vf.fit", [*pinned, "--virtual-nodes", virtual_nodes]))
    contenders.append(Contender("xla=True", [*pinned, "--virtual-nodes", virtual_nodes, "--compiled"]))
    if workload.startswith("mlp"):
        contenders.append(Contender("exact=False", [*pinned, "--virtual-nodes", virtual_nodes, "--inexact", "--xla"]))
    if workload == "tiny":
        contenders.insert(0, Contender("steps_per_execution=32", [*pinned, "--xla", "--steps-per-execution", 32]))
    show(f"{workload}, {cores} core(s), V = {virtual_nodes}", workload, contenders, rounds)


def two_worker_peers(workload: str, virtual_nodes: Sequence[int], options: argparse.Namespace) -> list[list[Contender]]:
    """Returns for each number of virtual nodes the other frameworks, each in every setting that may be its best."""
    stock = Contender("TensorFlow", ["--cores", 1, "--ports", free_port(), free_port()], processes=2)
    hosts = [(stock, "strategy", {"buckets": False}), (stock, "buckets", {"buckets": True})]
    for fusion, cycle in HOROVOD_SETTINGS if options.horovod_python else ():
        flags = "--num-proc=2", "--gloo-timeout-seconds=3600", "--no-stall-check", f"--fusion-threshold-mb={fusion}"
        program = horovod_peer.launcher(options.horovod_python, *flags, f"--cycle-time-ms={cycle}")
        host = Contender("Horovod", processes=2, program=program, launches=True)
        hosts.append((host, "Horovod", {"fusion": fusion, "cycle": cycle}))
    # On CPUs, compiling the gradients too gains only with dense layers.
    compiling = [False, True, "all"] if workload.startswith("mlp") else [False, True]

    def peers(accumulate: int) -> list[Contender]:
        contenders = [
            host.guest(kind, accumulate=accumulate, xla=xla, **setting)
            for host, kind, setting in hosts
            for xla in compiling
        ]
        for megabytes in (1, 25) if options.torch_python else ():
            flags = ["--accumulate", accumulate, "--bucket-mb", megabytes]
            contenders.append(
                Contender("torch", flags, 2, program=[options.torch_python, "-m", "benchmarks.torch_peer"])
            )
        return contenders

    return [peers(nodes // 2) for nodes in virtual_nodes]


def add_peer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--torch-python", help="a Python that has torch and NumPy")
    parser.add_argument("--horovod-python", help="a Python that has Horovod, built with Gloo and TensorFlow")


def two_workers(workload: str, options: argparse.Namespace) -> None:
    """Races a local job with its default settings. The peers' processes serve all numbers of virtual nodes."""
    jobs = [Contender("ours", ["--cores", 1, "--virtual-nodes", nodes], 2, "zeromq") for nodes in options.virtual_nodes]
    all_peers = two_worker_peers(workload, options.virtual_nodes, options)
    rows = [[job, *peers] for job, peers in zip(jobs, all_peers, strict=True)]
    with started(workload, [contender for row in rows for contender in row]):
        for nodes, row in zip(options.virtual_nodes, rows, strict=True):
            ours, *peers = run_rounds(row, options.rounds).values()
            title = f"{workload}, 2 workers, V = {nodes} | ours {spread(ours.values(), 1000)}"
            print(title, *(comparison(ours, peer) for peer in peers), sep=" | ", flush=True)


def alone(workload: str, flags: Sequence[object], name: str) -> float:
    return race(workload, [Contender("alone", ["--cores", 2, "--steps", 1, *flags])], rounds=1)["alone"].values(name)[0]


def memory(rounds: int) -> None:
    peaks = [[alone("wide-cnn", flags, "megabytes") for flags in ([], ["--virtual-nodes", 16])] for _ in range(rounds)]
    stock, ours = zip(*peaks, strict=True)
    ratio = spread([right / left for left, right in peaks])
    print(
        f"peak MB above idle, wide-cnn | model.fit {spread(stock)} | V = 16 {spread(ours)}, ratio {ratio}", flush=True
    )


def batch_norm(rounds: int) -> None:
    """Compares batch normalization over the whole batch, which is the default at 8 rows a node, with one node's."""
    ways = {"within a node": ["--virtual-nodes", 32, "--per-node"], "whole batch": ["--virtual-nodes", 32]}
    contenders = [Contender(kind, ["--cores", 2, *flags]) for kind, flags in (ways | {"model.fit": []}).items()]
    show("batch norm, cnn, V = 32", "cnn", contenders, rounds)
    peaks = (f"{each.kind} {max(each.values('megabytes')):.0f}" for each in contenders)
    print("    peak MB above idle", *peaks, sep=" | ", flush=True)


def tracing(rounds: int) -> None:
    times = [[alone("cnn", ["--virtual-nodes", nodes], "start_seconds") for nodes in (8, 256)] for _ in range(rounds)]
    few, many = zip(*times, strict=True)
    ratio = statistics.median(many) / statistics.median(few)
    print(f"tracing, cnn | V = 8 {spread(few, 1000)} | V = 256 {spread(many, 1000)}, ratio {ratio:.2f}", flush=True)


def main() -> None:
    tables = ["two-cores", "one-core", "two-workers", "memory", "tracing", "batch-norm"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES)
    parser.add_argument("--virtual-nodes", type=int, nargs="+", default=[2, 8], help="for two workers")
    add_peer_options(parser)
    options = parser.parse_args()
    for table in options.only:
        if table == "two-cores":
            for workload in options.workloads or HEAVY[:2]:
                one_worker(workload, 2, 8, options.rounds)
        elif table == "one-core":
            for workload in options.workloads or ["tiny", *HEAVY]:
                one_worker(workload, 1, 1, options.rounds)
        elif table == "two-workers":
            for workload in options.workloads or HEAVY:
                two_workers(workload, options)
        elif table == "batch-norm":
            batch_norm(options.rounds)
        else:
            {"memory": memory, "tracing": tracing}[table](min(options.rounds, 3))


if __name__ == "__main__":
    main()
