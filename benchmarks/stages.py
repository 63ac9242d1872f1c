"""Times a model that is cut into two stages, with and without pipelining, on two logical CPU devices and two cores.

    python -m benchmarks.stages

Logical devices share the cores, so `sleeping` adds a model whose stages each hold a device of their own.
"""

import argparse

from benchmarks.race import Contender, race, ratios, spread

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", default=["sleeping", "transformer"])
    options = parser.parse_args()
    whole = ["--cores", 2, "--cpu-devices", 2, "--virtual-nodes", 16]
    for workload in options.workloads:
        contenders = [
            Contender("not pipelined", [*whole, "--stages", 2, "--one-in-flight"]),
            Contender("pipelined", [*whole, "--stages", 2]),
            *([] if workload == "sleeping" else [Contender("uncut, on each device", whole)]),
        ]
        race(workload, contenders, options.rounds)
        cells = [
            f"{c.kind} {spread(c.values(), 1000)} ms, ratio {spread(ratios(c, contenders[0]))}" for c in contenders
        ]
        print(workload, *cells, sep=" | ", flush=True)
