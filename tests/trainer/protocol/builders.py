from virtualflow.protocol.journal import CallRecord
from virtualflow_api.messages import Membership, Orders, Peer


def orders(number, members=(), donors=(), standbys=(), interrupts=0, **rest):
    """The first member is the chief."""

    def peers(ids):
        return [Peer(id=id, address=f"/worker-{id}") for id in ids]

    membership = Membership(
        number=number,
        members=peers(members),
        chief=members[0] if members else None,
        donors=peers(donors),
        standbys=peers(standbys),
        interrupts=interrupts,
    )
    return Orders(membership=membership, **rest)


def record(subject=0, chief=0, result=None, step=0):
    parts = None if subject is None else {"model": step}
    return CallRecord(fingerprint={}, result=result, progress={"step": step}, subject=subject, parts=parts, chief=chief)
