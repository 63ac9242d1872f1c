"""A job of two real workers on TCP, each of whose connections passes through a relay that records it."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import zmq

from testbed.numpy_training import script
from testbed.ports import own_address
from tests.harness.manual import ROOT
from tests.operator.kube.builders import job as build_job
from virtualflow.core.comm.sockets import RpcSockets
from virtualflow_api import tls
from virtualflow_api.messages import CONFIG_VARIABLE, KEY_VARIABLE, Port, WorkerConfig
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.view import Exit, NetworkTrust, Worker

KEY = "ab" * 32
PORTS = Port.AGENT, Port.PEER_RPC, Port.ENGINE


class TappedJob:
    """The backend of a job whose workers are known to others only by the address of their relay."""

    def __init__(self, folder, in_the_clear):
        self.job = build_job(replicas=2, virtualNodes=2, keepResults=False, silenceSeconds=120)
        self.sent, self.answered = defaultdict(list), defaultdict(list)
        """For each worker's own address and port, what went each way on each connection."""
        self._folder, self._workers = folder, {}
        self._env = {"CONTROL": str(folder), "IN_THE_CLEAR": "yes" * in_the_clear, "PYTHONPATH": str(ROOT)}

    async def read_job(self):
        return None if self.job.status.finished else self.job

    async def write_status(self, job, status):
        self.job = job.model_copy(update={"status": status})

    async def list_workers(self, job):
        def exit_of(worker, process):
            return (
                None if process.poll() is None else Exit(process.poll(), (self._folder / f"end-{worker}").read_text())
            )

        return [Worker(w, job.spec.template_hash, relay, exit_of(w, p)) for w, (relay, p) in self._workers.items()]

    async def create_worker(self, job, worker, placement):
        relay, own, end = own_address(), own_address(), str(self._folder / f"end-{worker}")
        for port in PORTS:
            await asyncio.start_server(partial(self._relay, (own, port)), relay, port)
        config = WorkerConfig(id=worker, virtual_nodes=2, engine="zeromq", listen=own, outcome_path=end)
        env = os.environ | self._env | {CONFIG_VARIABLE: config.to_json(), KEY_VARIABLE: KEY}
        command = [sys.executable, Path(__file__).with_name("gradient_logging_script.py")]
        self._workers[worker] = relay, subprocess.Popen(command, env=env, cwd=self._folder)

    async def remove_worker(self, job, worker):
        (process := self._workers.pop(worker)[1]).kill()
        process.wait()

    async def _ignore(self, *arguments):
        return ""

    emit = read_output = _ignore

    def record(self, *arguments):
        pass

    keep_log = record

    def network(self, job):
        return NetworkTrust()

    async def _relay(self, target, reader, writer):
        async def pass_on(source, sink, log):
            log.append(seen := bytearray())
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while data := await source.read(1 << 16):
                    seen += data
                    sink.write(data)

        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            back, forth = await asyncio.open_connection(*target)
            await asyncio.gather(
                pass_on(reader, forth, self.sent[target]), pass_on(back, writer, self.answered[target])
            )

    async def run(self, at_step_five):
        (self._folder / "wait").touch()
        loop = JobLoop(self, PollBudget(0.1, 0.1), partial(HttpAgentClient, context=tls.client_context(KEY)))
        running = asyncio.create_task(loop.run())
        try:
            async with asyncio.timeout(150):
                while not running.done():
                    if self.job.status.step == 5 and (self._folder / "wait").exists():
                        await at_step_five()
                        (self._folder / "wait").unlink()
                    loop.wake()
                    await asyncio.sleep(0.05)
        finally:
            for worker in list(self._workers):
                await self.remove_worker(None, worker)
        assert self.job.status.digest == script.undisturbed(2)["final"]["digest"] and self.job.status.resizes == []


@pytest.mark.parametrize("in_the_clear", [False, True], ids=["as it is", "with the cipher taken out"])
def test_a_capture_holds_no_gradient_no_key_and_no_message(tmp_path, in_the_clear):
    asyncio.run((job := TappedJob(tmp_path, in_the_clear)).run(partial(asyncio.sleep, 0)))

    capture = b"".join(data for way in (job.sent, job.answered) for each in way.values() for data in each)
    gradients = set(map(bytes.fromhex, (tmp_path / "gradients").read_text().split()))
    assert {port for (_, port), each in job.sent.items() if sum(map(len, each)) > 2000} == set(PORTS)
    assert len(gradients) >= 2 * script.STEPS and any(gradient in capture for gradient in gradients) == in_the_clear
    words = KEY.encode(), bytes.fromhex(KEY), b"membership", b"/v1/", b"fingerprint"
    assert [word for word in words if word in capture] == []


def test_a_recording_that_is_sent_again_and_a_peer_without_the_key_get_nothing_done(tmp_path):
    job = TappedJob(tmp_path, in_the_clear=False)

    async def send_again(target, recording):
        reader, writer = await asyncio.open_connection(*target)
        with contextlib.suppress(ConnectionError, TimeoutError), contextlib.closing(writer):
            writer.write(recording)
            return await asyncio.wait_for(reader.read(), 1)
        return b""

    def is_answered(address, key):
        line = RpcSockets(address, key).connect(zmq.DEALER, address, Port.PEER_RPC) if key else None
        with line or zmq.Context.instance().socket(zmq.DEALER) as line:
            line.linger = 0
            if not key:
                line.connect(f"tcp://{address}:{Port.PEER_RPC}")
            with contextlib.suppress(zmq.Again):
                line.send(b"{}", zmq.DONTWAIT)
            return bool(line.poll(30_000 if key == KEY else 500))

    async def meddle():
        desired = (tmp_path / "orders").read_text()
        recordings = [(target, bytes(data)) for target, each in job.sent.items() for data in each]
        answers = await asyncio.gather(*(send_again(*each) for each in recordings))
        assert desired and (tmp_path / "orders").read_text() == desired
        assert not any(b"READY" in answer for (target, _), answer in zip(recordings, answers, strict=True))
        address = recordings[0][0][0]
        heard = [await asyncio.to_thread(is_answered, address, key) for key in (None, "another job's", KEY)]
        assert heard == [False, False, True]

    asyncio.run(job.run(meddle))
    assert any(b"READY" in data for (_, port), each in job.answered.items() if port == Port.ENGINE for data in each)
