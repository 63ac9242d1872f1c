"""The checks of our binding to NCCL, with one rank and with two."""

from collections.abc import Iterator
from pathlib import Path

from virtualflow_cli.proof.processes import SCRIPTS, Failed, Processes
from virtualflow_cli.proof.results import Machine, Row

NAMES = {1: "NCCL, one rank", 2: "NCCL, two ranks"}


def ranks(processes: Processes, machine: Machine, size: int, script: Path = SCRIPTS / "nccl_rank.py") -> Iterator[Row]:
    """Has so many ranks start, exchange, abort and start again. Of two, one is then killed."""
    if not machine.gpus:
        yield Row(NAMES[size], "not run", "it needs a GPU")
        return
    share = size > len(machine.gpus)

    def environment(rank: int) -> dict[str, str]:
        # NCCL refuses two ranks on one GPU of one host. Told of two hosts, it connects them by sockets.
        hosts = {"NCCL_HOSTID": f"virtualflow-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"} if share else {}
        return {"CUDA_VISIBLE_DEVICES": machine.gpus[0 if share else rank], "NCCL_DEBUG": "INFO", **hosts}

    members = [processes.script(f"rank {rank}", script, rank, size, env=environment(rank)) for rank in range(size)]
    try:
        processes.wait(lambda: members[0].has_ended() or any(each.child.poll() == 1 for each in members), "the ranks")
        if crashed := next((each for each in members if each.child.poll() == 1), None):
            raise crashed.failure()
        seen = processes.finish(members[0])
    except Failed as failure:
        seen = members[0].reported()
        if share and "loaded" in seen and "started" not in seen:
            yield Row(NAMES[size], "not run", f"NCCL would not start two ranks on one GPU: {failure}")
            return
        raise Failed("; ".join([*seen.values(), f"then {failure}"]) if seen else str(failure)) from None
    where = "on one GPU, over sockets" if share else f"on {size} GPU(s)"
    yield Row(NAMES[size], "passed", f"{where}: {'; '.join(seen.values())}")
