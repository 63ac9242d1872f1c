from tests.operator.reconcile.world import World
from virtualflow_operator.reconcile.view import NetworkTrust


def with_gpus(network, isolated):
    world = World(replicas=2)
    world.network = network
    world.run(1)
    for pod in world.pods.values():
        pod.report.offers_nccl, pod.isolated = True, isolated
    return world.run()


def test_a_group_forms_once_its_workers_are_checked_and_follows_what_is_seen_of_its_policy():
    world = with_gpus(NetworkTrust(needs_isolation=True), None)
    assert not world.status.membership.members
    world.pods[0].isolated, world.pods[1].isolated = True, False
    assert "not seen to be enforced for job-1" in world.run().status.membership.nccl_obstacle

    world.pods[1].isolated = True
    membership = world.run().status.membership
    assert (membership.nccl_obstacle, membership.interrupts, world.resizes()) == (None, 0, [(2, 2, "Regrouped")])
    world.restart_operator()
    assert world.run().status.membership == membership

    world.pods[0].isolated = False
    assert "job-0" in world.run().status.membership.nccl_obstacle


def test_a_trusted_network_needs_no_check_and_none_can_clear_an_exposed_one():
    trusted = with_gpus(NetworkTrust(), None).status
    assert (trusted.replicas, trusted.membership.nccl_obstacle) == (2, None)
    assert "it is open" in with_gpus(NetworkTrust(True, "it is open"), True).status.membership.nccl_obstacle
