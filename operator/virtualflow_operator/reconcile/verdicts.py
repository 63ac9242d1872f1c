"""What a hearing shows: who computed wrongly, and whether that fault lasts."""

from collections.abc import Mapping
from typing import NamedTuple

from virtualflow_api.audit import AuditResult, Dispute, Testimony


class Culprit(NamedTuple):
    result: AuditResult
    gpu: str | None
    lasts: bool
    """It was wrong every time in the hearing. That does not prove that it was never wrong before an audit passed."""


def culprits(dispute: Dispute, testimonies: Mapping[int, Testimony], third: Testimony) -> list[Culprit]:
    """None if nothing tells the suspects apart, and both if all three differ."""
    truth = dispute.majority or (third.virtual_node if dispute.about == "node" else None)
    if dispute.about == "sample" and all(each.sample_data == third.sample_data for each in testimonies.values()):
        truth = third.devices[0].checksums[0]
    found = []
    for suspect in dispute.suspects:
        testimony = testimonies.get(suspect.worker)
        gpus = _always_wrong(testimony, third) if testimony else []
        lasts = bool(gpus) or (dispute.about == "state" and testimony is not None and testimony.state != third.state)
        if suspect.checksum != truth if truth else lasts:
            only = testimony.devices[0].gpu if testimony and len(testimony.devices) == 1 else None
            found.append(Culprit(suspect, gpus[0] if gpus else suspect.gpu or only, lasts))
    return found


def _always_wrong(testimony: Testimony, third: Testimony) -> list[str | None]:
    if testimony.sample_data != third.sample_data:
        return []
    return [device.gpu for device in testimony.devices if third.devices[0].checksums[0] not in device.checksums]
