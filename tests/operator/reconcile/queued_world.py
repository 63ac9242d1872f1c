"""A `World` whose pods are built as on a cluster, and pass through the stand-in for Kueue."""

from dataclasses import replace

from testbed.kueue import FINALIZER, GATE, Kueue
from tests.operator.reconcile.world import KILLED, LEFT, World
from virtualflow.core.host.process import exit_code_of
from virtualflow_api.job import QUEUE_LABEL
from virtualflow_api.messages import Outcome, Verdict
from virtualflow_operator.kube.pods.kueue import blocks_its_seat
from virtualflow_operator.kube.pods.worker import build_pod
from virtualflow_operator.reconcile.view import Worker

READY_SECONDS = 60


class QueuedWorld(World):
    def __init__(self, replicas, least, quota, **spec):
        super().__init__(replicas, minReplicas=least, **spec)
        self.job.metadata.labels, self.new_pods = {QUEUE_LABEL: "research"}, {"gated": True}
        self.job.metadata.creation_timestamp = self.now
        self.kueue = Kueue(self, quota, READY_SECONDS)
        self.objects = {}
        self.run()

    @property
    def gangs(self):
        """Of each pod, its gang's first worker."""
        return {id: (gang := self.placements[id].gang) and gang.first for id in self.pods}

    def create(self, id, placement):
        super().create(id, placement)
        # Each keeps off another node, which Kueue's own role hash would hold against it.
        pod = build_pod(self.job, id, "secret", {f"lost-{id}"}, group=placement.group, gang=placement.gang)
        pod["metadata"] |= {"name": str(id), "finalizers": [FINALIZER]}
        self.objects[id] = pod

    def remove(self, id):
        pod = self.pods[id]
        forced = blocks_its_seat(self.objects[id], Worker(id, pod.template, exit=pod.seen_exit))
        self.delete(id)
        if forced:
            del self.pods[id]
        elif pod.awake:
            pod.exit = KILLED

    def ungate(self, name):
        self.pods[int(name)].gated = False

    def finalize(self, name):
        self.objects[int(name)]["metadata"]["finalizers"] = []

    def delete(self, name, sigterm=True):
        """As an eviction does. Under a shell, no SIGTERM reaches the trainer."""
        self.objects[int(name)]["metadata"]["deletionTimestamp"] = "now"
        self.pods[int(name)].disrupted, self.pods[int(name)].report.leaving = True, sigterm

    def advance(self, id):
        pod = self.pods[id]
        if pod.running or not pod.disrupted:
            super().advance(id)
        if pod.exit is LEFT:
            pod.exit = replace(LEFT, code=exit_code_of(Outcome(verdict=Verdict.LEFT), pod.report.leaving))

    def run(self, seconds=20, train=True):
        for _ in range(seconds):
            super().run(1, train)
            self.run_kueue()
        return self

    def run_kueue(self):
        self.kueue.reconcile([self._as_stored(id) for id in self.pods], self.now.timestamp())
        for id, pod in list(self.pods.items()):
            if pod.disrupted and (pod.seen_exit or not pod.running) and not self.objects[id]["metadata"]["finalizers"]:
                del self.pods[id]

    def _as_stored(self, id):
        pod, stored = self.pods[id], self.objects[id]
        stored["spec"] |= {"schedulingGates": [GATE] * pod.gated, "nodeName": f"node-{id}" if pod.running else None}
        phase = "Running" if pod.running else "Pending"
        if pod.seen_exit:
            phase = "Failed" if pod.seen_exit.code else "Succeeded"
        ready = {"type": "Ready", "status": str(pod.ready and pod.awake)}
        return stored | {"status": {"phase": phase, "conditions": [ready]}}
