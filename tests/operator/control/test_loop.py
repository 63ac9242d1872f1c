import asyncio
from unittest import mock

from tests.operator.kube.builders import job_resource
from virtualflow_api.job import Job
from virtualflow_api.status import Phase
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.view import Exit, NetworkTrust, Worker


class EndedJob:
    async def read_job(self):
        job = Job.model_validate(job_resource())
        job.status.phase = Phase.SUCCEEDED
        return job

    async def list_workers(self, job):
        return []

    def network(self, job):
        return NetworkTrust()

    async def write_status(self, job, status):
        pass


def test_a_loop_that_is_cancelled_just_as_it_is_woken_stops():
    async def stops(turns_between):
        loop = JobLoop(EndedJob(), PollBudget(), HttpAgentClient)
        running = asyncio.create_task(loop.run())
        await asyncio.sleep(0.05)
        loop.wake()
        for _ in range(turns_between):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running], timeout=1)
        return running.cancelled()

    assert [asyncio.run(stops(turns)) for turns in range(4)] == [True] * 4


def test_all_jobs_together_store_progress_at_one_rate():
    budget = PollBudget(progress_writes_per_second=4)
    assert [budget.take_turn(now=100) for _ in range(3)] == [100, 100.25, 100.5]
    assert budget.take_turn(now=200) == 200


def test_polls_are_held_longer_only_when_there_are_many():
    assert [PollBudget(links=links).slowdown for links in (0, 800, 4000, 10**6)] == [1, 1, 5, 10]


def test_a_replacement_is_told_of_the_node_on_which_the_script_has_just_failed():
    async def suspects():
        job, created = Job.model_validate(job_resource()), asyncio.Queue()
        job.status.ledger.template = job.spec.template_hash
        exit = Exit(1, '  File "train.py", line 1\nSyntaxError: invalid syntax\n')
        backend = mock.AsyncMock(record=mock.Mock(), keep_log=mock.Mock(), network=lambda job: NetworkTrust())
        backend.read_job.return_value, backend.read_output.return_value = job, ""
        backend.list_workers.return_value = [Worker(0, job.spec.template_hash, exit=exit, node="bad")]
        backend.create_worker.side_effect = lambda job, *_: created.put_nowait(job.status.suspect_nodes)
        backend.write_status.side_effect = lambda *_: setattr(backend, "read_job", asyncio.Event().wait)
        running = asyncio.create_task(JobLoop(backend, PollBudget(), HttpAgentClient).run())
        try:
            return await asyncio.wait_for(created.get(), 10)
        finally:
            running.cancel()

    assert asyncio.run(suspects()) == {"bad"}
