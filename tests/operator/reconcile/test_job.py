from datetime import timedelta

import pytest

from tests.operator.reconcile.world import KILLED, World
from virtualflow_api.messages import Outcome, Progress, State, Verdict, WorkerWarning
from virtualflow_api.status import Phase
from virtualflow_operator.reconcile.failures import MAX_REGROUPS
from virtualflow_operator.reconcile.view import Exit, Obstacle

DIGEST = "ab" * 32
COMPLETED = Outcome(verdict=Verdict.COMPLETED, progress=Progress(step=99, digest=DIGEST)).to_json()
FATAL = Outcome(verdict=Verdict.FATAL, reason="FingerprintMismatch", message="the model differs").to_json()


def end(world, id, exit):
    world.pods[id].exit = world.pods[id].seen_exit = exit
    return world.reconcile()


def test_a_leaver_is_removed_only_after_the_handover_and_its_own_exit():
    world = World(3).run()
    world.job.spec.replicas = 2
    world.run(5, train=False)
    assert (world.status.membership.leaver_ids, world.status.phase) == ([2], Phase.RESIZING)
    assert not world.pods[2].exit

    world.run()
    assert (sorted(world.pods), world.resizes()) == ([0, 1], [(3, 2, "Scaled")])


def test_quick_patches_end_at_the_last_and_keep_the_survivor():
    world = World(1).run()
    for replicas in (2, 8, 1, 4):
        world.job.spec.replicas = replicas
        world.run(1)

    assert len(world.run().pods) == world.status.replicas == 4
    assert 0 in world.pods


def test_a_worker_that_cannot_be_scheduled_holds_nobody_up():
    world = World(2)
    world.reconcile()
    world.pods[0].obstacle = Obstacle("Unschedulable", "no GPU")
    world.run()

    assert (world.status.phase, world.status.membership.member_ids) == (Phase.RUNNING, [1])
    assert world.status.condition("WorkersReady").message == "job-0: no GPU"


def test_an_edited_template_replaces_only_workers_that_have_not_joined():
    world = World(1).run()
    world.job.spec.replicas = 2
    world.reconcile()
    world.pods[1].obstacle = Obstacle("ImagePullBackOff", "no such image")
    world.job.spec.template["spec"]["containers"][0]["image"] = "two"

    assert sorted(world.run().pods) == [0, 2]


def test_a_refusal_stays_in_the_status_until_a_worker_is_created():
    world = World(1)
    world.refuses = Obstacle("QuotaExceeded", "no more pods")
    world.run(2)
    for _ in range(20):
        assert world.run(1).status.condition("WorkersReady").reason == "QuotaExceeded"
    assert world.reasons().count("QuotaExceeded") == 1
    assert world.status.ledger.next_worker < 8

    world.refuses = None
    assert world.run(45).status.condition("WorkersReady").status == "True"


def test_a_member_whose_port_closes_is_dropped_before_its_exit_is_seen():
    world = World(2).run()
    world.pods[0].exit = KILLED
    world.poll(0)
    decision = world.reconcile()

    membership = world.status.membership
    assert (membership.member_ids, membership.chief, membership.interrupts) == ([1], 1, 1)
    assert not decision.create
    assert world.run().resizes() == [(2, 1, "WorkerLost"), (1, 2, "Replaced")]


@pytest.mark.parametrize(
    ("exit", "disrupted", "failure"),
    [
        (KILLED, False, "job-1 was killed by SIGKILL."),
        (Exit(1, "ImportError: nope"), False, "job-1 exited with code 1:\nImportError: nope"),
        (Exit(3, COMPLETED), False, "job-1 exited with code 3."),
        (
            Exit(137, reason="OOMKilled"),
            False,
            "job-1 was OOMKilled. Raise its memory limit, or use more virtual nodes.",
        ),
        (KILLED, True, None),
        (Exit(143), False, None),
        (Exit(None), False, None),
    ],
)
def test_only_crashes_count_and_only_once(exit, disrupted, failure):
    world = World(2).run()
    world.pods[1].exit = world.pods[1].seen_exit = exit
    world.pods[1].disrupted = disrupted
    for _ in range(3):
        world.reconcile(act=False)

    assert (world.status.last_failure, world.status.failures) == (failure, bool(failure))


def test_delays_grow_until_the_limit_is_passed():
    world, delays = World(1, backoffLimit=4), []
    world.reconcile()
    for _ in range(4):
        end(world, max(world.pods), Exit(1, "Boom"))
        delays.append(0)
        while not world.pods:
            world.run(1)
            delays[-1] += 1
    decision = end(world, max(world.pods), Exit(1, "Boom"))

    assert delays == [0, 1, 2, 4]
    assert world.status.condition("Failed").message.endswith("job-4 exited with code 1:\nBoom")
    assert not decision.remove


def test_progress_resets_the_count_but_retracing_old_steps_does_not():
    world = World(1).run(30)
    end(world, 0, KILLED)
    assert world.run(25).status.failures == 1
    assert world.status.condition("StartedOver").status == "True"
    assert world.run(25).status.failures == 0


def test_a_refused_newcomer_does_not_fail_a_training_job_but_a_refused_first_worker_does():
    training, fresh = World(1, backoffLimit=0).run(), World(1)
    training.job.spec.replicas = 2
    for world in (training, fresh):
        world.reconcile()
        end(world, max(world.pods), Exit(1, FATAL))

    assert training.run().status.condition("WorkerRefused").message == "job-1 stopped: the model differs"
    assert (training.status.phase, training.created) == (Phase.RUNNING, [0, 1])
    assert fresh.status.condition("Failed").reason == "FingerprintMismatch"


def test_when_everyone_is_silent_the_operator_waits_longer():
    one, both = World(2).run(), World(2).run()
    one.pods[0].frozen = both.pods[0].frozen = both.pods[1].frozen = True

    assert 0 not in one.run(10).pods
    assert sorted(both.run(10).pods) == [0, 1]
    assert not {0, 1} & {*both.run(25).pods}


def test_workers_that_cannot_reach_each_other_are_regrouped_and_then_one_is_dropped():
    world = World(2).run()
    for pod in world.pods.values():
        pod.report.waiting_seconds, pod.report.iterations = 20, 0
    world.run(10, train=False)

    assert world.status.last_failure.startswith("job-1 was dropped after 5 groups")


def test_a_job_that_shrinks_at_the_limit_of_regroupings_keeps_its_only_member():
    world = World(2).run()
    world.status.ledger.regroups, world.job.spec.replicas = MAX_REGROUPS, 1
    for id, pod in world.pods.items():
        pod.report.waiting_seconds, pod.report.iterations = 20, 0
        world.poll(id)
    assert world.reconcile().status.membership.interrupts == 1
    for pod in world.pods.values():
        pod.report.waiting_seconds = 0
    world.run()

    assert list(world.pods) == [0] and world.status.last_failure is None


def test_a_member_that_cannot_reach_a_leaving_worker_stays_and_the_leaving_one_is_dropped():
    world = World(2).run()
    world.job.spec.replicas = 1
    assert [peer.id for peer in world.reconcile().status.membership.leavers] == [1]
    world.status.ledger.regroups = MAX_REGROUPS + 1
    world.run()

    assert list(world.pods) == [0] and world.status.last_failure.startswith("job-1 was dropped after 5 groups")


def test_a_drain_in_which_all_wait_for_each_other_is_interrupted_once():
    world = World(2).run()
    world.job.spec.suspend = True
    world.reconcile()
    for _ in range(4):
        for id, pod in world.pods.items():
            pod.report.waiting_seconds = 20
            world.deliver(id), world.poll(id)
        world.reconcile()

    assert (world.status.membership.number, world.status.membership.interrupts) == (3, 2)


def test_a_member_that_waits_for_a_finished_one_is_interrupted():
    world = World(2).run()
    world.pods[0].report.waiting_seconds, world.pods[1].report.state = 20, State.FINISHED
    world.poll(0), world.poll(1)

    assert world.reconcile().status.membership.interrupts == 1


def test_a_newcomer_that_cannot_read_its_dismissal_is_removed():
    world = World(1).run()
    world.job.spec.replicas = 2
    world.reconcile()
    world.pods[1].report.protocol += 1
    world.advance(1), world.poll(1)

    assert world.reconcile().remove == [1]
    assert world.status.condition("WorkerRefused").reason == "ProtocolMismatch"


def test_the_job_completes_with_the_chief_and_frees_what_still_runs():
    world = World(3, ttlSecondsAfterFinished=60).run()
    world.pods[0].lingering = True
    decision = end(world, 0, Exit(0, COMPLETED))

    assert (world.status.phase, world.status.digest, world.status.step) == (Phase.SUCCEEDED, DIGEST, 99)
    assert (decision.remove, decision.delete_job, decision.wake_seconds) == ([0, 1, 2], False, 60)
    assert decision.keep_output == [0, 1, 2]
    world.now += timedelta(seconds=60)
    assert world.reconcile().delete_job


@pytest.mark.parametrize(("replicas", "remaining"), [(1, [0, 1]), (2, [0, 2])])
def test_if_all_scripts_end_with_chief_code_undone_an_acting_chief_is_started(replicas, remaining):
    world = World(replicas).run()
    for pod in world.pods.values():
        pod.report.state = State.FINISHED
    world.run(8)

    assert sorted(world.pods) == remaining
    assert world.status.ledger.acting_chief == remaining[-1]


def test_a_sole_worker_that_replayed_the_whole_script_without_completing_it_is_replaced():
    world = World(1).run(1)
    world.pods[0].report.state = State.FINISHED

    assert sorted(world.run().pods) == [1]


def test_a_worker_that_never_answers_is_named_and_in_the_end_replaced():
    world = World(1)
    world.reconcile()
    world.pods[0].running = world.pods[0].frozen = True

    assert "cannot be reached" in world.run(70).status.condition("WorkersReady").message
    assert "did not answer within 1800 s" in world.run(850).status.last_failure
    assert world.status.phase == Phase.RUNNING


def test_a_script_that_never_joins_is_no_success():
    world = World(1)
    world.reconcile()
    end(world, 0, Exit(0))

    assert "must call vf.init()" in world.status.condition("Failed").message


def test_suspending_waits_for_the_checkpoint_and_stops_the_clock():
    world = World(2, activeDeadlineSeconds=30).run()
    step = world.step
    world.job.spec.suspend = True
    world.run(60)
    assert (world.status.phase, world.pods, world.saved_step) == (Phase.SUSPENDED, {}, step)

    world.job.spec.suspend = False
    assert world.run().resizes() == [(2, 0, "Suspended"), (0, 2, "Resumed")]
    assert world.run(20).status.condition("Failed").reason == "DeadlineExceeded"


def test_a_worker_cannot_forge_the_operators_conditions():
    world = World(1, checkpoint=None).run()
    world.pods[0].report.warnings = [
        WorkerWarning(reason="Complete", message="x"),
        WorkerWarning(reason="SlowInput", message="y"),
    ]
    world.run()

    assert world.status.condition("Complete") is None
    assert world.reasons() == ["NoStorage", "Started", "SlowInput"]


def test_the_status_names_unequal_devices_and_a_warning_about_them_ends_with_its_cause():
    world = World(replicas=2)
    world.run()
    world.pods[0].report.devices = world.pods[1].report.devices = "1 x A100"
    world.pods[0].report.warnings = [WorkerWarning(reason="NcclUnused", message="Worker 2 has no GPU.")]
    world.job.spec.replicas = 3
    world.reconcile()
    world.pods[2].report.devices = "CPU"
    world.run()
    assert [worker.devices for worker in world.status.workers] == ["1 x A100", "1 x A100", "CPU"]
    assert (world.status.devices, world.status.condition("NcclUnused").status) == (
        "2 with 1 x A100; 1 with CPU",
        "True",
    )

    world.job.spec.replicas, world.pods[0].report.warnings = 2, []
    world.run()
    assert (world.status.devices, world.status.condition("NcclUnused").status) == ("1 x A100 each", "False")
