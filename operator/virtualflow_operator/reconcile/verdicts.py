"""Reads the results of a tie-break: who computed wrongly, and whether that fault lasts."""

from collections.abc import Mapping
from typing import NamedTuple

from virtualflow_api.audit import AuditResult, Dispute, Recomputation


class Culprit(NamedTuple):
    """A suspect that the tie-break has shown to be wrong."""

    result: AuditResult
    gpu: str | None
    lasts: bool
    """Whether it was wrong every time in the tie-break. Even so, it may have passed an audit after being wrong."""


def culprits(dispute: Dispute, recomputations: Mapping[int, Recomputation], third: Recomputation) -> list[Culprit]:
    """Returns the suspects that were wrong: neither if nothing tells them apart, and both if all three differ."""
    truth = dispute.majority or (third.virtual_node if dispute.about == "node" else None)
    if dispute.about == "sample" and all(each.sample_data == third.sample_data for each in recomputations.values()):
        truth = third.devices[0].checksums[0]
    found = []
    for suspect in dispute.suspects:
        recomputation = recomputations.get(suspect.worker)
        gpus = _always_wrong(recomputation, third) if recomputation else []
        lasts = bool(gpus) or (
            dispute.about == "state" and recomputation is not None and recomputation.state != third.state
        )
        if suspect.checksum != truth if truth else lasts:
            only = recomputation.devices[0].gpu if recomputation and len(recomputation.devices) == 1 else None
            found.append(Culprit(suspect, gpus[0] if gpus else suspect.gpu or only, lasts))
    return found


def _always_wrong(recomputation: Recomputation, third: Recomputation) -> list[str | None]:
    if recomputation.sample_data != third.sample_data:
        return []
    return [device.gpu for device in recomputation.devices if third.devices[0].checksums[0] not in device.checksums]
