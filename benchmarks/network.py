"""Two workers on a slow link, against their peers. It needs root, iproute2 and an idle machine with two cores.

    python -m benchmarks.network [--workloads NAME...] [--torch-python PATH] [--horovod-python PATH]

The rate is set so that the gradient's bytes need half of our step on loopback, or all of it. Times are in ms.
"""

import argparse
import statistics

from benchmarks import workloads
from benchmarks.link import Link
from benchmarks.race import Contender, best_of_each_kind, ratios, spread, started
from benchmarks.shapes import SHAPES
from benchmarks.speed import add_peer_options, two_worker_peers

LINKS = {
    "loopback": (0, 0),
    "half a step": (0.5, 0),
    "a whole step": (1, 0),
    "half a step, 3 ms": (0.5, 0.003),
}
"""The wire's time as a share of a step, and the delay."""


def measure(link: Link, workload: str, options: argparse.Namespace) -> None:
    nodes, size = options.virtual_nodes, 4 * workloads.MODELS[workload]().count_params()
    ours = Contender("ours", ["--cores", 1, "--virtual-nodes", nodes], 2, "tensorflow")
    contenders = [ours, *([] if options.alone else two_worker_peers(nodes, options))]
    results: dict[str, list[list[dict[str, float]]]] = {name: [[] for _ in contenders] for name in LINKS}
    link.shape(None)
    with started(workload, contenders):
        step = statistics.median(ours.take_turn()["step_seconds"] for _ in range(3))
        for _ in range(options.rounds):
            for name, (share, delay) in LINKS.items():
                link.shape(share and size / (share * step), delay)
                for contender, kept in zip(contenders, results[name], strict=True):
                    kept.append(contender.take_turn())
        link.shape(None)
    unshaped = [result["step_seconds"] for result in results["loopback"][0]]
    for name, (share, _) in LINKS.items():
        for contender, kept in zip(contenders, results[name], strict=True):
            contender.results = kept
        cells = [f"{workload}, {name}", f"ours {spread(ours.values(), 1000)}"]
        if wire := share * step:
            hidden = [1 - (shaped - plain) / wire for shaped, plain in zip(ours.values(), unshaped, strict=True)]
            cells += [f"{size / wire / 1e6:.0f} MB/s", f"hidden {spread(hidden, 100)}%"]
        for peer in best_of_each_kind(contenders[1:]).values():
            cells.append(f"{peer.kind} {1000 * peer.median:.0f}, ours over it {spread(ratios(ours, peer))}")
        print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    shaped_link = Link()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=["mlp-3m", "transformer"])
    parser.add_argument("--virtual-nodes", type=int, default=2)
    parser.add_argument("--alone", action="store_true", help="without peers")
    add_peer_options(parser)
    arguments = parser.parse_args()
    for each in arguments.workloads:
        measure(shaped_link, each, arguments)
