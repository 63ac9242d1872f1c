import json

import pytest

from tests.operator.reconcile.world import KILLED, LEFT, World
from virtualflow_api.messages import PROTOCOL
from virtualflow_api.status import Phase
from virtualflow_operator.reconcile.view import Exit

OTHER = PROTOCOL + 1


def speak(world, protocol):
    for pod in world.pods.values():
        pod.report.protocol = protocol
    return world


def upgraded(**spec):
    """A job that trains, under an operator that has just taken over from one of another protocol."""
    world = speak(World(2, **spec).run(), OTHER)
    world.restart_operator()
    world.run(2)
    assert f"protocol {OTHER}, and the operator {PROTOCOL}" in world.status.condition("ProtocolMismatch").message
    return world


def assert_left_alone(world, seconds=100):
    before = world.status.model_copy(deep=True)
    for _ in range(seconds):
        decision = world.run(1).decide()
        assert (decision.status, decision.create, decision.remove, decision.mark_ready) == (before, {}, [], {})
    assert world.reasons().count("ProtocolMismatch") == 1


@pytest.mark.parametrize(
    "change", [{}, {"replicas": 1}, {"replicas": 4}, {"suspend": True}, {"active_deadline_seconds": 1}], ids=str
)
def test_the_workers_train_on_whatever_the_spec_asks_even_across_a_restart(change):
    world = upgraded()
    world.job.spec, step = world.job.spec.model_copy(update=change), world.step
    world.restart_operator()
    assert_left_alone(world)
    assert world.step == step + 100


def test_neither_silence_nor_a_crash_costs_the_others_their_state():
    world = upgraded()
    world.pods[0].frozen, world.pods[1].exit = True, KILLED
    assert_left_alone(world)
    assert world.pods[0].contact.silent_seconds > 4 * world.job.spec.silence_seconds and world.pods[1].seen_exit


def test_an_operator_that_speaks_to_them_again_does_what_was_asked_meanwhile():
    world = upgraded()
    world.job.spec.suspend = True
    step = world.run().step
    speak(world, PROTOCOL).restart_operator()
    assert world.run().status.phase == Phase.SUSPENDED and world.saved_step >= step
    assert world.status.condition("ProtocolMismatch").status == "False"


def test_their_success_is_the_jobs():
    world = upgraded()
    world.pods[0].exit = Exit(0, json.dumps({"protocol": OTHER, "verdict": "Completed", "progress": "new shape"}))
    assert world.run(2).status.phase == Phase.SUCCEEDED and not world.status.condition("ProtocolMismatch")


def test_once_they_have_gone_the_job_waits_for_a_newer_image_and_resumes():
    world = upgraded(backoffLimit=0)
    world.pods[0].exit, world.saved_step = LEFT, world.step
    world.pods[1].frozen = world.pods[1].disrupted = True
    for _ in range(200):
        speak(world.run(1), OTHER)
    assert len(world.created) > 4 and not world.status.finished
    assert world.status.condition("WorkerRefused").reason == "ProtocolMismatch"

    world.job.spec.template["spec"]["containers"][0]["image"] = "newer"
    assert world.run().status.replicas == 2 and world.step > world.saved_step > 0


def test_a_new_job_of_another_protocol_fails_by_name():
    world = speak(World(1).run(1), OTHER)
    assert world.run(2).status.condition("Failed").reason == "ProtocolMismatch"
