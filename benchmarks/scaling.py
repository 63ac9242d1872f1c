"""Calculates the step time on many workers from the exchange's bytes and rounds, beside that of a ring all-reduce.

    python -m benchmarks.scaling [--weights N] [--node-ms T] [--gbit RATE] [--latency-us T]

`benchmarks.network` checks it against runs on shaped links. Bytes are multiples of the gradient's size.
"""

import argparse
from dataclasses import dataclass

from virtualflow.core.mapping.best_mapping import Speed, best_mapping
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.routes import Routes

BUCKETS = 8
BACKWARD_SHARE = 2 / 3
SIZES = [(256, workers) for workers in (8, 12, 24, 48, 64, 100, 192, 256)] + [(384, 24), (768, 192), (3000, 256)]


@dataclass(frozen=True)
class Traffic:
    """Describes what workers send in one exchange, in multiples of the gradient's size."""

    mean: float
    busiest: float
    """This is the most that any one worker sends or receives."""
    rounds: int

    @classmethod
    def of(cls, mapping: Mapping) -> "Traffic":
        routes, ranks = Routes(mapping), range(len(mapping.counts))
        loads = [routes.load(rank) for rank in ranks]
        rounds = {transfer.round for rank in ranks for transfer in routes.transfers(rank)}
        return cls(sum(sent for sent, _ in loads) / len(ranks), max(map(max, loads)), len(rounds))

    @classmethod
    def ring(cls, workers: int) -> "Traffic":
        load = 2 * (workers - 1) / workers
        return cls(load, load, 2 * (workers - 1))


def step_seconds(work: float, nodes: int, wire: float, delay: float) -> float:
    """Returns the time of a step that would take `work` seconds with no communication.

    Sending starts with the last virtual node's first gradient bucket. Its last bucket never overlaps computing.
    """
    hidden = work / nodes * BACKWARD_SHARE * (1 - 1 / BUCKETS)
    return work + max(wire - hidden, wire / BUCKETS) + delay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights", type=float, default=1e8)
    parser.add_argument("--node-ms", type=float, default=50)
    parser.add_argument("--gbit", type=float, default=100)
    parser.add_argument("--latency-us", type=float, default=20)
    options = parser.parse_args()
    node, transfer = options.node_ms / 1e3, 32 * options.weights / options.gbit / 1e9

    def milliseconds(mapping: Mapping, traffic: Traffic) -> float:
        nodes = max(mapping.counts)
        return 1e3 * step_seconds(nodes * node, nodes, traffic.busiest * transfer, traffic.rounds * latency)

    latency = options.latency_us / 1e6
    print("| V | Workers | Ring: bytes, rounds, ms | Even: bytes (mean), rounds, ms | Aligned: bytes (mean), ms |")
    for nodes, workers in SIZES:
        even, ring = Mapping.even(nodes, workers), Traffic.ring(workers)
        aligned = best_mapping([Speed(round(1e6 * node))] * workers, nodes, round(1e6 * transfer))
        ours, best = Traffic.of(even), Traffic.of(aligned)
        print(
            f"| {nodes} | {workers} | {ring.busiest:.2f}, {ring.rounds}, {milliseconds(even, ring):.0f} | "
            f"{ours.busiest:.2f} ({ours.mean:.2f}), {ours.rounds}, {milliseconds(even, ours):.0f} | "
            f"{best.busiest:.2f} ({best.mean:.2f}), {milliseconds(aligned, best):.0f} |"
        )


if __name__ == "__main__":
    main()
