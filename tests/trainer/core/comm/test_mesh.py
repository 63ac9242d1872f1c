import pytest
import zmq

from testbed.ports import free_port
from tests.trainer.core.comm.members import HOST, form
from virtualflow.core.comm import encryption
from virtualflow.core.comm.mesh import Mesh
from virtualflow.core.comm.sockets import MeshSockets
from virtualflow.core.errors import EngineError


@pytest.fixture
def meshes():
    return [Mesh(worker, free_port(), MeshSockets(HOST)) for worker in range(2)]


def arrival(sender, receiver, data=b"a gradient"):
    receiver.next_transfer()
    sender.send(receiver.rank, transfer := sender.next_transfer(), b"label", data)
    while not receiver.received(transfer):
        receiver.wait()
    return receiver.received(transfer).pop((sender.rank, b"label"))


@pytest.mark.parametrize("part", ["data", "header", "nonce"])
def test_a_message_that_was_changed_is_refused(meshes, part):
    form(meshes, 1)
    payload = arrival(*meshes)
    assert bytes(payload.read()) == b"a gradient"
    changed = bytearray(getattr(payload, part))
    changed[-1] ^= 1
    setattr(payload, part, bytes(changed))
    with pytest.raises(EngineError, match="changed on its way"):
        payload.read()


def test_no_two_messages_are_encrypted_alike_whatever_their_direction_or_group(meshes):
    seen = []
    for _ in range(2):
        form(meshes, 1)  # Under the same number, as after a call that ended while its group was forming.
        seen += [arrival(*pair, bytes(16)) for pair in (meshes, meshes[::-1]) for _ in range(2)]
    assert len({bytes(payload.data[:16]) for payload in seen}) == len(seen) == 8


def test_a_ticket_admits_one_connection_and_no_ticket_none():
    sockets, port, ticket = MeshSockets(HOST), free_port(), encryption.ticket(encryption.new_secret(), 1)
    inbox = sockets.bind(port)
    sockets.admit([ticket])
    (member := sockets.connect(HOST, port, ticket)).send(b"member")
    assert inbox.recv() == b"member"

    (plain := zmq.Context.instance().socket(zmq.PUSH)).connect(f"tcp://{HOST}:{port}")
    strangers = [plain, sockets.connect(HOST, port, ticket), sockets.connect(HOST, port, "guess")]
    for stranger in strangers:
        stranger.send(b"stranger", zmq.DONTWAIT) if stranger.poll(0, zmq.POLLOUT) else None
    assert not inbox.poll(500)
    for socket in (inbox, member, *strangers):
        socket.close(0)
