"""Presents what a replay has found, as text for people and as JSON for programs."""

import math
from collections.abc import Iterator
from typing import Any

from virtualflow.core.protocol.replay_messages import Findings, Gradients, NodeGradients, RecordCheck

MAX_EXAMPLES = 16


def as_json(step: int, findings: Findings) -> dict[str, Any]:
    found = findings.inspection
    check = findings.check
    return {
        "step": step,
        "call": found.call,
        "epoch": found.epoch,
        "fromStep": check.from_step,
        **_figures(found.batch),
        "virtualNodes": [
            _figures(node) | {"rows": node.rows, "examples": node.examples, "error": node.error}
            for node in found.virtual_nodes
        ],
        "matchesRecord": False if check.first_other_step else check.is_recorded or None,
        "firstDifferentStep": check.first_other_step,
        "differentNumerics": check.other_numerics or None,
        "differentSettings": check.other_settings or None,
    }


def _figures(gradients: Gradients) -> dict[str, Any]:
    """Returns the loss and the norms, with None for one that is not finite, since JSON has no NaN."""
    numbers = {"loss": gradients.loss, "gradientNorm": gradients.gradient_norm, "layerNorm": gradients.layer_norm}
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()} | {
        "layer": gradients.layer
    }


def describe(step: int, findings: Findings) -> Iterator[str]:
    found, batch = findings.inspection, findings.inspection.batch
    place = f"vf call {found.call}, epoch {found.epoch}"
    yield f"Step {step} ({place}): loss {batch.loss:.4g}, gradient norm {batch.gradient_norm:.4g}"
    if batch.layer:
        kind = (
            "largest gradient"
            if math.isfinite(batch.layer_norm)
            else "backward pass's first gradient that is not finite"
        )
        yield f"The {kind} is that of {batch.layer} ({batch.layer_norm:.4g})."
    width = max(len("layer"), *(len(node.layer or "") for node in found.virtual_nodes))
    yield f"\nnode {'loss':>10} {'gradient norm':>14}  {'layer':{width}}  examples"
    for index, node in enumerate(found.virtual_nodes):
        yield f"{index:4} {node.loss:10.4g} {node.gradient_norm:14.4g}  {node.layer or '':{width}}  {_examples(node)}"
    yield ""
    yield from (f"Node {index} fails: {node.error}" for index, node in enumerate(found.virtual_nodes) if node.error)
    yield from verdict(findings.check)


def _examples(node: NodeGradients) -> str:
    if not node.examples:
        return f"{node.rows} row(s)"
    more = len(node.examples) - MAX_EXAMPLES
    return " ".join(map(str, node.examples[:MAX_EXAMPLES])) + (f" and {more} more (see --json)" if more > 0 else "")


def verdict(check: RecordCheck) -> Iterator[str]:
    """Yields lines that say whether the replay matched the job's record, and what may explain a difference."""
    if step := check.first_other_step:
        yield f"This replay DIFFERS from the job's record from step {step} on{', in its data' * check.other_data}."
    elif check.is_recorded:
        yield f"All {check.compared_steps} replayed step(s) match the job's record."
    else:
        earlier = f" The {check.compared_steps} before it that have one match." if check.compared_steps else ""
        yield f"The job has no record of this step, so it is not checked.{earlier}"
    if check.other_numerics:
        yield f"This machine's numerics differ from the job's in: {check.other_numerics}."
    if check.other_settings:
        yield f"The script's settings differ from the job's in: {check.other_settings}."
    if step and check.other_numerics:
        yield "So last bits differ, and the figures drift from the job's with each step since the checkpoint."
    elif step and not (check.other_settings or check.other_data):
        yield "Either the script is not deterministic (try `virtualflow check`), or a machine has computed wrongly."
