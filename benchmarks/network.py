"""Times two workers on a slow link against other frameworks. It needs root, iproute2, iptables and two idle cores.

    python -m benchmarks.network [--workloads NAME...] [--torch-python PATH] [--horovod-python PATH]

The rate is set so that the gradient's bytes need half of our step on loopback, or all of it. Times are in ms.
`model` is what `benchmarks.scaling` predicts from the step on loopback.
"""

import argparse
import statistics

from benchmarks import workloads
from benchmarks.link import LINKS, Link
from benchmarks.race import Contender, best_of_each_kind, comparison, race_on_links, spread
from benchmarks.scaling import Traffic, step_seconds
from benchmarks.shapes import SHAPES
from benchmarks.speed import add_peer_options, two_worker_peers
from virtualflow.core.mapping.mapping import Mapping

DENSE = [name for name in SHAPES if not name.startswith("embedding") and not name.endswith(("-lora", "-head"))]
"""A link's rate follows from the number of weights, so it suits only workloads that send a gradient for each."""


def measure(link: Link, workload: str, options: argparse.Namespace) -> None:
    nodes, size = options.virtual_nodes, 4 * workloads.MODELS[workload]().count_params()
    mapping = Mapping.even(nodes, options.workers)
    traffic = Traffic.of(mapping)
    sent = size * traffic.mean * options.workers / 2  # All workers share one queue of twice the rate.
    # On CPUs the engine `nccl` is encrypted TCP, as in a cluster.
    ours = Contender("ours", ["--cores", 1, "--virtual-nodes", nodes, "--even"], options.workers, "nccl")
    peers = two_worker_peers(workload, [nodes], options)[0] if options.workers == 2 and not options.alone else []
    contenders, links = [ours, *peers], {name: LINKS[name] for name in ("loopback", *options.links)}
    step, results = race_on_links(link, workload, contenders, links, sent, options.rounds)
    unshaped = [result["step_seconds"] for result in results["loopback"][0]]
    for name, (share, delay) in links.items():
        for contender, kept in zip(contenders, results[name], strict=True):
            contender.results = kept
        cells = [f"{workload}, {name}", f"ours {spread(ours.values(), 1000)}"]
        cells.append(f"processor time {1000 * statistics.median(ours.values('cpu_seconds')):.0f}")
        if wire := share * step:
            hidden = [1 - (shaped - plain) / wire for shaped, plain in zip(ours.values(), unshaped, strict=True)]
            model = step_seconds(statistics.median(unshaped), max(mapping.counts), wire, traffic.rounds * delay)
            cells += [f"model {1000 * model:.0f}", f"{sent / wire / 1e6:.0f} MB/s", f"hidden {spread(hidden, 100)}%"]
        cells += [comparison(ours, peer) for peer in best_of_each_kind(peers).values()]
        print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    shaped_link = Link()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=DENSE, default=["mlp-3m", "transformer"])
    parser.add_argument("--virtual-nodes", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2, help="more than two run without peers")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS)[1:4], metavar="NAME")
    parser.add_argument("--alone", action="store_true", help="without peers")
    add_peer_options(parser)
    arguments = parser.parse_args()
    for each in arguments.workloads:
        measure(shaped_link, each, arguments)
