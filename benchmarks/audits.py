"""Measures what audits cost at the default rate, and what the record of steps costs.

    python -m benchmarks.audits

A contender's turn is too short to hold an audit at that rate. So one contender has an audit in each turn, and another
has none.
"""

import argparse
import statistics

from benchmarks.race import Contender, ratios, spread, started
from benchmarks.shapes import SHAPES
from virtualflow_api.job import AuditSpec

AUDITED = [("cnn", 8), ("cnn", 2), ("transformer", 8), ("transformer", 2)]
RECORDED = [("cnn", 8, 2), ("transformer", 8, 2), ("mlp-3m", 2, 2), ("tiny", 1, 1)]


def take_turns(workload: str, contenders: list[Contender], rounds: int) -> None:
    with started(workload, contenders):
        for round in range(rounds):
            for contender in contenders[:: -1 if round % 2 else 1]:
                contender.results.append(contender.take_turn())


def measure_audits(workload: str, virtual_nodes: int, rounds: int) -> None:
    steps, flags = SHAPES[workload].steps, ["--cores", 1, "--virtual-nodes", virtual_nodes]
    specs = {"plain": {}, "between": {"audit": {"everySteps": 10**6}}, "audited": {"audit": {"everySteps": steps}}}
    plain, between, audited = contenders = [Contender(kind, flags, 2, "zeromq", spec=s) for kind, s in specs.items()]
    take_turns(workload, contenders, rounds)
    one_audit = [(ratio - 1) * steps for ratio in ratios(audited, between)]
    total = statistics.median(ratios(between, plain)) + statistics.median(one_audit) / AuditSpec().every_steps
    print(
        f"{workload}, V = {virtual_nodes} | step {spread(plain.values(), 1000)} ms | one audit {spread(one_audit)} "
        f"steps | between audits {statistics.median(ratios(between, plain)):.3f} | at the default rate {total:.3f}",
        flush=True,
    )


def measure_record(workload: str, virtual_nodes: int, workers: int, rounds: int) -> None:
    flags = ["--cores", 1, "--virtual-nodes", virtual_nodes]
    contenders = [
        Contender(kind, [*flags, *more], workers, "zeromq") for kind, more in [("off", ["--no-record"]), ("on", [])]
    ]
    take_turns(workload, contenders, rounds)
    off, on = contenders
    print(
        f"{workload}, V = {virtual_nodes}, {workers} worker(s) | step {spread(off.values(), 1000)} ms | with the "
        f"record {spread(ratios(on, off))}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", choices=["audits", "record"])
    options = parser.parse_args()
    for audited_case in AUDITED if options.only != "record" else ():
        measure_audits(*audited_case, options.rounds)
    for recorded_case in RECORDED if options.only != "audits" else ():
        measure_record(*recorded_case, options.rounds)
