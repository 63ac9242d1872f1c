"""The checks of step time and memory, against a plain loop with the same accumulation."""

import contextlib
from collections.abc import Iterator
from typing import Any

from virtualflow_cli.proof.processes import SCRIPTS, Failed, Processes
from virtualflow_cli.proof.results import Machine, Row

MODELS = {"resnet": "ResNet-50", "gpt": "GPT-2"}
VIRTUAL_NODES = (1, 8)
TARGET = 1.05
"""A step may take so many times that of a plain loop with deterministic kernels."""
LARGE_GIGABYTES = 40


def name_of(model: str, nodes: int) -> str:
    return f"Step time, {MODELS[model]}, V = {nodes}"


def step_times(processes: Processes, machine: Machine, model: str) -> Iterator[Row]:
    """Times VirtualFlow and a plain loop in one process, and then the plain loop with any kernels in another."""
    size = "cpu" if not machine.gpus else "large" if machine.gigabytes >= LARGE_GIGABYTES else "small"
    seen: dict[str, Any] = {}
    failure = None
    # Some settings of determinism are read once in a process.
    for kernels in ("deterministic", "any"):
        process = processes.script(f"{kernels} kernels", SCRIPTS / "timing.py", model, size, kernels, *VIRTUAL_NODES)
        try:
            processes.finish(process)
        except Failed as error:
            failure = failure or error
        seen |= process.reported()
    for nodes in VIRTUAL_NODES:
        with contextlib.suppress(KeyError):
            yield _row(machine, model, nodes, seen)
    if failure:
        raise failure


def _row(machine: Machine, model: str, nodes: int, seen: dict[str, Any]) -> Row:
    ours, plain, free = seen[f"ours {nodes}"], seen[f"deterministic {nodes}"], seen.get(f"any {nodes}")
    ratio = ours["seconds"] / plain["seconds"]
    parts = [f"{ratio:.3f} of a deterministic plain loop ({_ms(ours)} against {_ms(plain)}; target {TARGET})"]
    if machine.gpus:
        parts.append(f"peak memory {ours['bytes'] / 1e9:.2f} GB against {plain['bytes'] / 1e9:.2f}")
    price = f"{plain['seconds'] / free['seconds']:.3f} of any kernels' {_ms(free)}" if free else "a time not measured"
    parts += [f"determinism takes {price}", seen["workload"]]
    figures = {"virtualflow": ours, "plainDeterministic": plain, "plain": free}
    if not machine.gpus:
        return Row(name_of(model, nodes), "measured", "; ".join(parts), figures)
    return Row(name_of(model, nodes), "passed" if ratio <= TARGET else "missed", "; ".join(parts), figures)


def _ms(timing: dict[str, float]) -> str:
    return f"{1000 * timing['seconds']:.1f} ms"
