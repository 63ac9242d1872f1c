from virtualflow.core.protocol.journal import CallRecord
from virtualflow_api.messages import DesiredState, Membership, Peer


def desired(number, members=(), leavers=(), standbys=(), interrupts=0, **rest):
    """The first member is the chief."""

    def peers(ids):
        return [Peer(id=id, address=f"/worker-{id}") for id in ids]

    membership = Membership(
        number=number,
        members=peers(members),
        chief=members[0] if members else None,
        leavers=peers(leavers),
        standbys=peers(standbys),
        interrupts=interrupts,
    )
    return DesiredState(membership=membership, **rest)


def record(trained_model=0, chief=0, result=None, step=0):
    parts = None if trained_model is None else {"model": step}
    return CallRecord(
        fingerprint={}, result=result, progress={"step": step}, trained_model=trained_model, parts=parts, chief=chief
    )
