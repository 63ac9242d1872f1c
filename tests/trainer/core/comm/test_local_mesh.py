import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.trainer.core.comm.members import form, socket_folder
from virtualflow.core.comm import shared_memory
from virtualflow.core.comm.local_mesh import LEAST_BYTES, LocalMesh
from virtualflow.core.comm.sockets import MeshSockets

FIRST, SECOND = b"1" * LEAST_BYTES, b"2" * LEAST_BYTES
OWNER = """
import resource, sys
from virtualflow.core.comm.shared_memory import Ring
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
(ring := Ring()).lend(memoryview(b"a gradient"))
print(ring.address.decode(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def pair(monkeypatch, ports=iter(range(100, 1000))):  # noqa: B008
    monkeypatch.setattr(shared_memory, "RING_BYTES", 2 * LEAST_BYTES)
    return [LocalMesh(worker, next(ports), MeshSockets(socket_folder().name)) for worker in range(2)]


def arrival(sender, receiver, data):
    receiver.next_transfer()
    sender.send(receiver.rank, transfer := sender.next_transfer(), b"label", data)
    while not (sender.received(transfer), receiver.received(transfer))[1]:
        receiver.wait()
    return receiver.received(transfer).pop((sender.rank, b"label"))


def connect(pair):
    form(pair, 1)
    for members in (pair, pair[::-1]):  # This takes as long as the notes about the rings.
        arrival(*members, b"")


def test_a_message_waits_while_the_ring_is_full_of_unread_ones(pair):
    connect(pair)
    unread = [arrival(*pair, FIRST) for _ in range(2)]
    pair[0].send(1, 99, b"", SECOND)
    pair[0].received(99)
    assert pair[0].has_unsent and bytes(unread[0].read()) == FIRST
    while pair[0].has_unsent:
        for mesh in pair:
            mesh.received(99)
    assert bytes(unread[0].data) == SECOND and bytes(unread[1].read()) == FIRST


def test_a_member_that_slept_through_a_new_group_reads_what_it_was_sent_and_frees_nothing_of_that_group(pair):
    connect(pair)
    old = arrival(*pair, FIRST)
    connect(pair)
    new = arrival(*pair, SECOND)
    assert old.give_back and new.give_back and bytes(old.read()) == FIRST
    pair[1].received(99)
    arrival(*pair[::-1], b"")
    assert bytes(arrival(*pair, FIRST).read()) == FIRST and bytes(new.read()) == SECOND


def test_a_ring_whose_pieces_were_all_given_back_serves_the_next_group(pair):
    connect(pair)
    (old := arrival(*pair, FIRST)).read()
    pair[1].received(99)
    arrival(*pair[::-1], b"")
    connect(pair)
    arrival(*pair, SECOND)
    assert bytes(old.data) == SECOND


def test_a_member_that_cannot_attach_is_sent_everything_over_its_socket(pair, monkeypatch):
    monkeypatch.setattr(shared_memory, "attach", lambda address: None)
    connect(pair)
    assert not (payload := arrival(*pair, FIRST)).give_back and bytes(payload.read()) == FIRST


def test_a_ring_is_private_outlives_its_killed_owner_and_is_no_file():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        ring = shared_memory.attach(address := owner.stdout.readline())
        status = Path(address.split()[0].decode()).stat()
        owner.kill()
    assert (status.st_mode & 0o077, status.st_nlink, owner.returncode) == (0, 0, -signal.SIGKILL)
    assert bytes(ring[:10]) == b"a gradient" and shared_memory.attach(address) is None


def test_another_file_under_a_closed_rings_number_is_not_taken_for_it():
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(FIRST)
        _, name = shared_memory.Ring().address.split()
        assert shared_memory.attach(b"/proc/%d/fd/%d %s" % (os.getpid(), file.fileno(), name)) is None
