"""Jobs that share a pool, each with the real reconcile, while things happen in any order."""

from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.operator.reconcile.world import KILLED, Pod, World
from virtualflow_api.messages import Report
from virtualflow_api.pool import POOL_LABEL, Pool
from virtualflow_api.status import Phase
from virtualflow_operator.kube.jobs.cache import JobCache
from virtualflow_operator.kube.pods.worker import build_pod
from virtualflow_operator.kube.pools.controller import PoolController
from virtualflow_operator.scheduling.capacity import NodeUse

GPU = "nvidia.com/gpu"


class Member(World):
    """Its round is cut where the control loop awaits: between deciding, storing, and each creation."""

    def __init__(self, name, units=1, **spec):
        container = {"name": "trainer", "image": "one", "resources": {"limits": {GPU: units}}}
        super().__init__(pool="gpus", template={"spec": {"containers": [container]}}, backoffLimit=999, **spec)
        self.job.metadata.name, self.job.metadata.creation_timestamp, self.units = name, self.now, units
        self.versions, self.terminating, self.deleted, self.rest = count(1), set(), False, None
        self.selectors = {}

    def attach(self, pools):
        self.cache, self.rest = JobCache(), None
        self.restart_operator()
        for id in [*self.pods, *self.terminating]:
            self.show_pod(id)
        self.show_job()
        self.allocation = pools.allocation_of(self.cache)

    def show_job(self):
        self.job.metadata.resource_version = str(next(self.versions))
        self.cache.forget_job() if self.deleted else self.cache.see_job(self.job.to_dict())

    def show_pod(self, id, node=None, **metadata):
        pod = build_pod(self.job, id, "secret", pool_nodes=self.selectors.get(id))
        pod["metadata"] |= {"uid": str(id), "resourceVersion": str(next(self.versions)), **metadata}
        pod["spec"]["nodeName"] = node
        self.cache.see_pod(id, pod)

    def proceed(self):
        """Returns whether the round is over."""
        self.rest = self.rest or self._round()
        if over := next(self.rest, True):
            self.rest = None
        return over

    def _round(self):
        if self.deleted:
            return self.allocation.leave()
        self.share = self.allocation.share(self.job)
        decision = self.decide()
        if decision.create:
            self.allocation.reserve(self.job, len(decision.create))
        yield
        if decision.status != self.status:
            self.job.status = decision.status
            self.show_job()
        self.events += decision.events
        for id in decision.remove:
            if self.pods.pop(id, None):
                self.terminating.add(id)
        for id, placement in decision.create.items():
            self.selectors[id] = self.allocation.pool.node_selector(placement.type)
            yield
            self.pods[id] = Pod(self.job.spec.template_hash, Report(id=id))
            yield
            self.show_pod(id)

    def work(self):
        for id in self.pods:
            self.deliver(id)
            self.advance(id)
        self.train()
        for id in self.pods:
            self.poll(id)
            self.see_exit(id)

    def bury(self):
        if self.deleted and not self.rest:
            self.terminating.update(self.pods)
            self.pods.clear()
        while self.terminating:
            self.cache.forget_pod(self.terminating.pop())

    @property
    def granted(self):
        return self.status.grant.workers if self.status.grant and not self.deleted else 0


class Cluster:
    def __init__(self, *members, **spec):
        self.pool = Pool.model_validate({"metadata": {"name": "gpus"}, "spec": {"policy": "fair"} | spec})
        self.members, self.nodes, self.now = list(members), None, datetime(2030, 1, 1, tzinfo=UTC)
        self.restart()

    def restart(self):
        self.pools = PoolController(caches=None)
        for member in self.members:
            member.attach(self.pools)

    def add(self, member):
        self.members.append(member)
        member.attach(self.pools)
        return member

    def plan(self):
        state = self.members[0].allocation.pool
        if state.stale or (state.review and state.review <= self.now.timestamp()):
            self.status = state.plan(self.pool, self.nodes, self.now)

    def change(self, **spec):
        self.pool = self.pool.model_copy(update={"spec": self.pool.spec.model_copy(update=spec)})
        self.members[0].allocation.pool.stale = True

    def run(self, seconds=15, bury=True):
        for _ in range(seconds):
            self.now += timedelta(seconds=1)
            self.plan()
            for member in self.members:
                member.now = self.now
                while not member.proceed():
                    pass
                member.work()
                if bury:
                    member.bury()
        return self

    @property
    def held(self):
        return sum((len(member.pods) + len(member.terminating)) * member.units for member in self.members)


def condition(member):
    return member.status.condition("WorkersReady")


def test_a_newcomer_waits_for_the_pods_that_it_displaces_to_be_gone():
    old = Member("old", replicas=4)
    cluster = Cluster(old, capacity=4).run()
    new = cluster.add(Member("new", replicas=4, priority=3))
    cluster.run(bury=False)
    assert (old.status.replicas, new.granted, new.pods, condition(new).reason) == (1, 3, {}, "NoRoom")
    cluster.restart()
    assert cluster.run(bury=False).held == 4

    cluster.run()
    assert (new.status.replicas, cluster.held, cluster.status.running, cluster.status.used) == (3, 4, 2, 4)
    assert {pod.requests[GPU] for pod in new.cache.pods.values()} == {1}
    new.deleted = True
    new.show_job()
    assert cluster.run().held == 4 and old.resizes() == [(4, 1, "Scaled"), (1, 4, "Scaled")]


def test_a_preempted_job_loses_no_step_and_its_deadline_waits_with_it():
    old = Member("old", activeDeadlineSeconds=20)
    cluster = Cluster(old, capacity=1).run(10)
    new = cluster.add(Member("new", priority=2))
    cluster.run(40)
    assert (old.status.phase, old.status.grant.reason, condition(old).reason) == (Phase.PENDING, "Preempted", "NoGrant")
    assert old.saved_step == old.step > 0 and not old.pods and cluster.status.queued == 1
    assert old.reasons().count("Preempted") == 1 and not old.status.condition("Suspended")

    new.job.spec.suspend = True
    new.show_job()
    cluster.run()
    assert old.status.phase == Phase.RUNNING and old.step > old.saved_step and condition(old).reason == "AllJoined"


def test_a_pod_that_outlasts_its_deletion_stops_counting():
    job = Member("job")
    cluster = Cluster(job, capacity=1).run()
    job.terminating.add(0)
    del job.pods[0]
    job.show_pod(0, deletionTimestamp=cluster.now.isoformat())
    assert not cluster.run(25, bury=False).members[0].pods
    assert cluster.run(15, bury=False).members[0].status.replicas == 1


def test_a_lost_node_takes_its_units_and_its_pods_with_it():
    job = Member("job", replicas=2)
    cluster = Cluster(job)
    cluster.nodes = {"a": NodeUse(2, 0, 0), "b": NodeUse(1, 0, 0)}
    cluster.run()
    for id in job.pods:
        job.show_pod(id, node="a")
    cluster.nodes = cluster.nodes | {"a": NodeUse(2, 2, 0, ready=False)}
    cluster.plan()
    assert (cluster.status.capacity, cluster.status.granted, cluster.status.used) == (1, 1, 0)


def test_a_pool_with_types_places_each_worker_and_moves_it_to_a_faster_one():
    job = Member("job")
    cluster = Cluster(job, policy="efficient", typeSpeeds={"fast": 3}, growSeconds=0)
    cluster.nodes = {"a": NodeUse(1, 0, 1, type="fast"), "b": NodeUse(1, 0, 0, type="slow")}
    cluster.run()
    assert cluster.status.types == {"fast": 0, "slow": 1} and job.status.grant.types == {"slow": 1}

    cluster.nodes = cluster.nodes | {"a": NodeUse(1, 0, 0, type="fast")}
    job.allocation.pool.stale = True
    cluster.run(30)
    assert [pod.selector for pod in job.cache.pods.values()] == [{"nvidia.com/gpu.product": "fast"}]
    assert job.resizes() == [(1, 1, "Moved")]


def test_a_mistaken_template_edit_takes_nothing_from_other_jobs():
    careless, other = Member("careless", checkpoint=None), Member("other")
    cluster = Cluster(careless, other, capacity=2).run()
    careless.job.spec.template["spec"]["containers"][0]["resources"]["limits"][GPU] = 999
    careless.show_job()
    cluster.run()
    assert (careless.status.replicas, other.status.replicas) == (1, 1)


def test_workers_carry_the_pools_name_and_go_to_its_nodes():
    pod = build_pod(Member("job").job, 0, "secret", pool_nodes={"rack": "7"})
    assert (pod["metadata"]["labels"][POOL_LABEL], pod["spec"]["nodeSelector"]) == ("gpus", {"rack": "7"})


EVENTS = ["plan"] * 6 + ["proceed"] * 14 + ["work"] * 5 + ["bury", "bury", "run", "scale", "rank", "kill", "restart"]


@pytest.mark.slow
@settings(deadline=None, max_examples=15)
@given(st.randoms(use_true_random=True), st.sampled_from(["efficient", "fair", "priority"]), st.integers(2, 7))
def test_a_pool_is_never_oversubscribed_and_ends_at_rest(chance, policy, capacity):
    def member(name):
        storage = {} if chance.random() < 0.7 else {"checkpoint": None}
        return Member(name, units=chance.choice([1, 1, 2]), replicas=chance.randint(1, 4), **storage)

    cluster = Cluster(*map(member, "abc"), capacity=capacity, policy=policy)
    for _ in range(300):
        event, job = chance.choice(EVENTS), chance.choice(cluster.members)
        started = [member for member in cluster.members if member.pods and member.granted]
        if event in ("plan", "restart"):
            getattr(cluster, event)()
        elif event in ("proceed", "work", "bury"):
            getattr(job, event)()
        elif event == "run":
            cluster.run(1)
        elif event == "kill":
            for pod in list(job.pods.values())[:1]:
                pod.exit = KILLED if pod.running else None
        else:
            setattr(job.job.spec, "replicas" if event == "scale" else "priority", chance.randint(1, 5))
            job.show_job()
        assert cluster.held <= capacity
        assert sum(member.granted * member.units for member in cluster.members) <= capacity
        assert all(member.granted for member in started if not member.job.spec.checkpoint)

    for _ in range(2):
        cluster.now += timedelta(minutes=10)
        cluster.run(15)
    assert all(member.status.replicas == len(member.pods) == member.granted for member in cluster.members)
    assert cluster.status.used == cluster.status.granted == cluster.held
