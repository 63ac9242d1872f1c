"""Calculates the step time on many workers from the exchange's bytes and rounds, beside that of a ring all-reduce.

    python -m benchmarks.scaling [--weights N] [--node-ms T] [--gbit RATE] [--latency-us T]

`benchmarks.network` checks it against runs on shaped links. Bytes are the busiest worker's, over a ring's.
"""

import argparse
import functools
import itertools
from dataclasses import dataclass

from virtualflow.core.mapping.balancer import Balancer, TimingSummary, first_mapping
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.routes import Routes

BUCKETS = 8
REVIEWS = 4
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
    @functools.cache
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


def fewest_transfers(virtual_nodes: int, workers: int, most: int) -> int:
    """Returns how many vectors must be sent in all, on any routes, if no worker has more than `most` nodes.

    It tries every mapping, for a V that is a power of two. Fitch's rule gives the fewest transfers that finish the
    tree, and then each other worker must be sent the total. For each subtree that awaits its right half it is enough to
    know whether the worker that goes on to its left can hold it, whether its last one can, and whether it has only one.
    """
    costs: dict[tuple[int, int, tuple[tuple[bool, bool, bool], ...]], int] = {(0, most, ()): 0}
    for node in range(virtual_nodes):
        before, costs = costs, {}
        for ((used, share, subtrees), cost), goes_on in itertools.product(before.items(), (True, False)):
            used, share = (used, share + 1) if goes_on else (used + 1, 1)
            if share > most or used > workers or (workers - used + 1) * most - share < virtual_nodes - node - 1:
                continue
            waiting, left, right, single = list(subtrees), goes_on, True, True
            for _ in range((node ^ (node + 1)).bit_length() - 1):
                its_left, its_right, its_single = waiting.pop()
                if its_right and left:
                    left, right, single = its_left and its_single, right and single, its_single and single
                else:
                    left, single, cost = its_left, False, cost + 1
            state = used, share, (*waiting, (left, right, single))
            costs[state] = min(cost, costs.get(state, cost))
    return min(cost for (used, *_), cost in costs.items() if used == workers) + workers - 1


@dataclass(frozen=True)
class Cluster:
    """Holds the seconds that a virtual node takes, those of a whole gradient on the wire, and the links' latency."""

    node: float
    transfer: float
    latency: float

    def step(self, mapping: Mapping, traffic: Traffic) -> float:
        nodes = max(mapping.counts)
        return step_seconds(nodes * self.node, nodes, traffic.busiest * self.transfer, traffic.rounds * self.latency)

    def settled(self, mapping: Mapping) -> Mapping:
        """Returns the mapping that the real balancer comes to from this one, when it is told the calculated times."""
        balancer, node = Balancer(mapping, 0, 1, exact=True), round(1e6 * self.node)
        for _ in range(REVIEWS):
            exchange = self.step(mapping := balancer.mapping, Traffic.of(mapping)) - max(mapping.counts) * self.node
            balancer.hear([TimingSummary(node, node, 1, 1, round(1e6 * exchange))] * len(mapping.counts))
            balancer.review()
        return balancer.mapping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights", type=float, default=1e8)
    parser.add_argument("--node-ms", type=float, default=50)
    parser.add_argument("--gbit", type=float, default=100)
    parser.add_argument("--latency-us", type=float, default=20)
    options = parser.parse_args()
    cluster = Cluster(options.node_ms / 1e3, 32 * options.weights / options.gbit / 1e9, options.latency_us / 1e6)

    def describe(mapping: Mapping, ring: Traffic) -> str:
        ours = Traffic.of(mapping)
        return f"{max(mapping.counts)}, {ours.busiest / ring.busiest:.2f}, {1e3 * cluster.step(mapping, ours):.0f}"

    print("| V | Workers | Ring, ms | At first: largest share, bytes, ms | Floor | Once balanced |")
    for nodes, workers in SIZES:
        first, ring = first_mapping([None] * workers, nodes, exact=True), Traffic.ring(workers)
        has_floor = nodes.bit_count() == 1 and Traffic.of(first).busiest > 1.25 * ring.busiest  # It takes a while.
        floor = f"{fewest_transfers(nodes, workers, max(first.counts)) / (2 * workers - 2):.2f}" if has_floor else ""
        cells = f"{1e3 * cluster.step(first, ring):.0f}", describe(first, ring), floor
        print("|", " | ".join(map(str, [nodes, workers, *cells, describe(cluster.settled(first), ring)])), "|")


if __name__ == "__main__":
    main()
