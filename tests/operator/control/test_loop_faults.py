import asyncio

import pytest

from tests.operator.kube.builders import job_resource
from virtualflow_api.job import Job
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.view import NetworkTrust, Worker


class IdleBackend:
    def __init__(self, address):
        self.job = Job.model_validate(job_resource())
        self.job.status.ledger.next_worker = 2
        self.workers = [Worker(id, self.job.spec.template_hash, address) for id in range(2)]

    async def read_job(self):
        return self.job

    async def list_workers(self, job):
        return self.workers

    async def _ignore(self, *arguments):
        pass

    write_status = create_worker = remove_worker = emit = _ignore

    def network(self, job):
        return NetworkTrust()

    def record(self, entries):
        pass


@pytest.mark.parametrize("gone", [{"workers": []}, {"job": None}], ids=["workers", "job"])
def test_a_loop_that_is_cancelled_while_it_closes_links_leaves_no_session_open(tmp_path, gone):
    async def sessions_closed(turns):
        backend, clients, budget = IdleBackend(str(tmp_path)), [], PollBudget()

        def connect(address):
            clients.append(HttpAgentClient(address))
            return clients[-1]

        loop = JobLoop(backend, budget, connect)
        running = asyncio.create_task(loop.run())
        while not clients:
            await asyncio.sleep(0.01)
        vars(backend).update(gone)
        loop.wake()
        for _ in range(turns):
            await asyncio.sleep(0)
        midway = budget.links < len(clients) and not all(client._session.closed for client in clients)
        running.cancel()
        await asyncio.wait([running])
        return midway, [client._session.closed for client in clients], budget.links

    results = [asyncio.run(sessions_closed(turns)) for turns in range(15)]

    assert any(midway for midway, *_ in results), "no cancellation fell within a link's closing"
    assert [rest for _, *rest in results] == [[[True, True], 0]] * len(results)


def test_an_error_that_lasts_is_logged_once(caplog):
    class Broken:
        tries = 0

        async def read_job(self):
            self.tries += 1
            if self.tries <= 4:
                raise ValueError(f"try {self.tries}")

    asyncio.run(JobLoop(backend := Broken(), PollBudget(), HttpAgentClient).run())

    assert backend.tries == 5
    assert caplog.text.count("reconcile failed") == caplog.text.count("Traceback") == 1
