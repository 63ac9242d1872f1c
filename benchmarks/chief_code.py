"""Measures what it costs two workers to call `vf.is_chief()` after every step, against a callback that does nothing.

python -m benchmarks.chief_code
"""

from benchmarks.audits import take_turns
from benchmarks.race import Contender, ratios, spread

if __name__ == "__main__":
    for workload in ("tiny", "transformer"):
        flags = ["--cores", 1, "--virtual-nodes", 2, "--each-step"]
        idle, asking = contenders = [Contender(call, [*flags, call], 2, "zeromq") for call in ("nothing", "is_chief")]
        take_turns(workload, contenders, 7)
        cells = spread(idle.values(), 1000), spread(asking.values(), 1000), spread(ratios(asking, idle))
        print(workload, "step in ms, with vf.is_chief(), ratio", *cells, sep=" | ", flush=True)
