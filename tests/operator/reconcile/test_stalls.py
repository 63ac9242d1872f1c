from tests.operator.reconcile.world import World
from virtualflow_api.messages import Progress
from virtualflow_api.status import Phase


def test_replacements_that_fall_silent_again_and_again_fail_the_job():
    world = World(1, backoffLimit=2).run()
    for _ in range(400):
        for pod in world.pods.values():
            pod.frozen = pod.report.formed is not None
        world.run(1)

    assert "like the worker that it replaced" in world.status.condition("Failed").message
    assert len(world.created) == 4


def test_nodes_lost_together_or_after_progress_count_for_nothing():
    world = World(4, backoffLimit=0).run()
    for _ in range(2):
        for id in sorted(world.pods)[1:]:
            world.pods[id].frozen = True
        world.run(50)

    assert (world.status.phase, world.status.replicas, world.reasons().count("WorkerSilent")) == (Phase.RUNNING, 4, 6)


def test_a_stall_is_told_once_with_its_cause_first_and_ends_with_progress():
    world = World(2).run()
    for id, activity, waiting in [(0, "is in a step", 5), (1, "is running the script, at train.py:7", 0)]:
        report = world.pods[id].report
        report.idle_seconds, report.activity, report.waiting_seconds = 301, activity, waiting
    world.run(5, train=False)
    assert world.status.condition("NoProgress").message.startswith("No progress for over 300 s. job-1 is running the")
    assert world.reasons().count("NoProgress") == 1

    world.pods[0].report.idle_seconds = 0
    assert world.run(2).status.condition("NoProgress").status == "False"


def test_a_first_group_that_has_taken_steps_before_the_operator_hears_of_it_has_not_started_over():
    world = World(1)
    while not world.status.membership.members:
        world.run(1, train=False)
    world.train()
    assert world.pods[0].report.formed.step == 0
    world.pods[0].report.progress = Progress(step=3)

    assert world.run(2, train=False).status.replicas == 1
    assert world.status.condition("StartedOver") is None
