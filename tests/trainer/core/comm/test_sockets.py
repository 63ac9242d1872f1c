"""A worker with hundreds of peers. It is one process that runs this file, and all its peers are another."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import zmq

from tests.harness.manual import ROOT
from virtualflow.core import codec
from virtualflow.core.comm.mesh import HEADER, Endpoint, Mesh
from virtualflow.core.comm.sockets import files_needed
from virtualflow.core.host.host import Host
from virtualflow_api.messages import Peer, Port, WorkerConfig
from virtualflow_api.open_files import raise_open_file_limit

PEERS = range(1, 601)  # Enough for more sockets than the 1,023 that ZeroMQ allows by default.
GROUPS = range(1, 4)
PEERS_FILES = 16 * len(PEERS)


def be_the_worker(folder):
    """Forms one group after another as `Formation` does, with no more files than it says that it needs."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, files_needed(len(PEERS))))
    config = WorkerConfig(id=0, virtual_nodes=1, engine="zeromq", listen=f"{folder}/0", outcome_path=f"{folder}/end")
    host = Host(config, "key")
    rpc_server = host.open_rpc_server(lambda question: 0, lambda size: memoryview(bytearray(size)))
    mesh, peers = (
        Mesh(0, Port.ENGINE, host.mesh_sockets(config.listen)),
        [Peer(id=peer, address=f"{folder}/{peer}") for peer in PEERS],
    )
    for number in GROUPS:
        assert rpc_server.ask(peers, "hello", lambda: None, lambda: None) == list(PEERS)
        secret = mesh.prepare(len(PEERS) + 1)
        mesh.form(number, [Endpoint(member, f"{folder}/{member}", Port.ENGINE, secret) for member in (0, *PEERS)])
        assert rpc_server.ask(peers, "formed", lambda: None, lambda: None) == list(PEERS)
        received = mesh.swap(lambda rank: memoryview(b"%d" % rank))
        assert {rank: int(bytes(data.read())) for rank, data in received} == {peer: -peer for peer in PEERS}
    rpc_server.ask(peers, "done", lambda: None, lambda: None)
    print(host.open_files)


def be_the_peers(folder):
    raise_open_file_limit()
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, PEERS_FILES)

    def sockets(kind, port, bind=False):
        made = {peer: context.socket(kind) for peer in PEERS}
        for peer, socket in made.items():
            socket.bind(f"ipc://{folder}/{peer}/{port}") if bind else socket.connect(f"ipc://{folder}/0/{port}")
        return made

    def ask_and_answer():
        lines = sockets(zmq.DEALER, Port.PEER_RPC)
        for line in lines.values():
            line.send(b"{}")
        for line in lines.values():
            line.recv()
        for peer, rpc_server in boards.items():
            asker, _ = rpc_server.recv_multipart()
            frames = codec.to_frames(peer)
            for part in (json.dumps([len(frame) for frame in frames]).encode(), *frames):
                rpc_server.send_multipart([asker, part])
        for line in lines.values():
            line.close()

    boards, inboxes, outboxes = sockets(zmq.ROUTER, Port.PEER_RPC, True), sockets(zmq.PULL, Port.ENGINE, True), {}
    for number in GROUPS:
        ask_and_answer()
        for outbox in outboxes.values():
            outbox.close()
        outboxes = sockets(zmq.PUSH, Port.ENGINE)
        ask_and_answer()
        for peer in PEERS:
            outboxes[peer].send(HEADER.pack(number, 1, peer, b"", b"") + b"-" + inboxes[peer].recv()[HEADER.size :])
    ask_and_answer()
    sys.stdin.read()


@pytest.mark.slow
def test_a_worker_that_starts_with_the_usual_soft_limit_forms_groups_with_hundreds_of_peers():
    if 0 <= (hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < PEERS_FILES:
        pytest.skip(f"the peers need {PEERS_FILES} open files, and the hard limit is {hard}")
    with tempfile.TemporaryDirectory() as folder:  # The path of pytest's own is too long for a Unix socket.
        for member in (0, *PEERS):
            Path(folder, str(member)).mkdir()
        command = [sys.executable, "-m", "tests.trainer.core.comm.test_sockets", folder]
        with subprocess.Popen([*command, "peers"], cwd=ROOT, stdin=subprocess.PIPE) as peers:
            try:
                worker = subprocess.run([*command, "worker"], cwd=ROOT, capture_output=True, text=True, timeout=90)
            finally:
                peers.kill()

    assert worker.returncode == 0, worker.stderr
    assert int(worker.stdout) == files_needed(len(PEERS))


if __name__ == "__main__":
    {"worker": be_the_worker, "peers": be_the_peers}[sys.argv[2]](sys.argv[1])
