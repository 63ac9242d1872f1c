"""Times the PyTorch back end against a plain loop, DDP and torchrun. It needs an idle machine with two cores or more.

    python -m benchmarks.torch_speed [--only one-worker two-workers grow] [--workloads NAME...] [--rounds N]

`two-workers` needs root and iproute2, unless `--links` names none. Times are in ms: the median over the rounds, then
the least and the most. A ratio is ours over the peer's, taken within each round.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from torch import nn

from benchmarks.link import LINKS, Link
from benchmarks.pauses import SETTLING_STEPS, USUAL_STEPS, await_step, time_lost
from benchmarks.race import Contender, best_of_each_kind, race, race_on_links, ratios, spread
from benchmarks.shapes import SHAPES
from benchmarks.torch_peer import layers_of
from testbed.local_job import wait_for
from testbed.ports import free_port
from virtualflow.core.comm import heap

TABLES = ["one-worker", "two-workers", "grow"]
PEER = [sys.executable, "-m", "benchmarks.torch_peer"]


def job(virtual_nodes: int, workers: int, *flags: object, engine: str = "nccl") -> Contender:
    """Returns a job. On CPUs the engine `nccl` is encrypted TCP, as in a cluster, and `zeromq` is Unix sockets."""
    program = [sys.executable, str(Path(__file__).with_name("torch_contender.py"))]
    return Contender("ours", ["--virtual-nodes", virtual_nodes, *flags], workers, engine, program)


def show(title: str, ours: Contender, peer: Contender) -> None:
    busy = [f"{1000 * statistics.median(each.values('cpu_seconds')):.0f}" for each in (peer, ours)]
    times = [f"{each.kind} {spread(each.values(), 1000)}" for each in (peer, ours)]
    cpu = f"processor time {busy[0]} and {busy[1]}, ratio {spread(ratios(ours, peer, 'cpu_seconds'))}"
    print(title, *times, f"ratio {spread(ratios(ours, peer))}", cpu, sep=" | ", flush=True)


def one_worker(workload: str, options: argparse.Namespace) -> None:
    for nodes in options.virtual_nodes or (1, 8):
        cores = ["--cores", options.cores]
        plain, ours = (
            Contender("plain", ["--alone", "--accumulate", nodes, *cores], program=PEER),
            job(nodes, 1, *cores),
        )
        race(workload, [plain, ours], options.rounds or 5)
        show(f"{workload}, one worker on {options.cores} core(s), V = {nodes}", ours, plain)


def two_workers(link: Link | None, workload: str, options: argparse.Namespace) -> None:
    size = sum(4 * each.numel() for each in nn.Sequential(*layers_of(workload)).parameters())
    for nodes in options.virtual_nodes or (2,):
        ours, flags = (
            job(nodes, 2, engine="zeromq" if options.unix_sockets else "nccl"),
            ["--accumulate", nodes // 2, "--bucket-mb"],
        )
        peers = [Contender("DDP", [*flags, megabytes], 2, program=PEER) for megabytes in (1, 25)]
        title, rounds = f"{workload}, two workers, V = {nodes}", options.rounds or 3
        if not link:
            show(
                f"{title}, {'Unix sockets' if options.unix_sockets else 'loopback'}",
                ours,
                race(workload, [ours, *peers], rounds)["DDP"],
            )
            continue
        links = {name: LINKS[name] for name in ("loopback", *options.links)}
        step, results = race_on_links(link, workload, [ours, *peers], links, size, rounds)
        for name, (share, _) in links.items():
            for contender, kept in zip([ours, *peers], results[name], strict=True):
                contender.results = kept
            rate = f", {size / (share * step) / 1e6:.0f} MB/s" if share else ""
            show(f"{title}, {name}{rate}", ours, best_of_each_kind(peers)["DDP"])


def torchrun_restarts(workload: str, rounds: int) -> list[float]:
    """Returns the time that two processes lose when they save, exit and are started again by a running torchrun."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={rounds}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--monitor-interval=0.02", *PEER[1:]]
    peer = Contender("torchrun", ["--accumulate", 4, "--log-steps"], 2, program=launcher, launches=True)
    lost = []
    with tempfile.TemporaryDirectory() as name, peer.running(workload, folder := Path(name)):
        await_step(folder, SETTLING_STEPS)
        for life in range(rounds):
            (folder / "stop").touch()
            stopped = folder / f"stopped.{life}"
            step = wait_for(lambda path=stopped: path.exists() and path.read_text(), "the processes to stop")
            lost.append(time_lost(folder, int(step)))
    return lost


def grows(workload: str, rounds: int) -> list[float]:
    """Returns the time that a job loses when it grows from one worker to two."""
    ours, lost = job(8, 1, "--log-steps"), []
    with tempfile.TemporaryDirectory() as name, ours.running(workload, folder := Path(name)):
        await_step(folder, SETTLING_STEPS + USUAL_STEPS)
        for _ in range(rounds):
            for workers in (1, 2):
                ours.job.folder.store.patch(replicas=workers)
                status = ours.job.wait_training(workers, steps=1)
            lost.append(time_lost(folder, status.resizes[-1].step))
    return lost


def grow(workload: str, options: argparse.Namespace) -> None:
    restarts, ours = (measure(workload, options.rounds or 3) for measure in (torchrun_restarts, grows))
    ratio = statistics.median(ours) / statistics.median(restarts)
    print(
        f"{workload}, grow | torchrun {spread(restarts, 1000)} | ours {spread(ours, 1000)} | ratio {ratio:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=["cnn", "transformer", "mlp-3m"])
    parser.add_argument("--rounds", type=int, help="by default 5 for one worker, and otherwise 3")
    parser.add_argument("--virtual-nodes", type=int, nargs="+", help="by default 1 and 8 for one worker, 2 for two")
    parser.add_argument("--cores", type=int, default=1, help="the cores and threads of one worker and its plain loop")
    parser.add_argument("--links", nargs="*", choices=LINKS, default=list(LINKS)[1:4], metavar="NAME")
    parser.add_argument("--unix-sockets", action="store_true", help="two workers as in a local job, with no links")
    options = parser.parse_args()
    link = Link() if "two-workers" in options.only and options.links and not options.unix_sockets else None
    # Our workers set these for themselves, and they are as good for the peers.
    os.environ.update({name: str(value) for name, (_, value) in heap.settings(options.cores).items()})
    tables = {"one-worker": one_worker, "two-workers": lambda *each: two_workers(link, *each), "grow": grow}
    for table in options.only:
        for workload in options.workloads:
            tables[table](workload, options)


if __name__ == "__main__":
    main()
