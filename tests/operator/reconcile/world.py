"""A model of a job's surroundings, in which each thing happens only when a test says so."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from virtualflow_api.job import Job
from virtualflow_api.messages import PROTOCOL, DesiredState, Formed, Outcome, Progress, Report, State, Verdict
from virtualflow_operator.reconcile.job import reconcile
from virtualflow_operator.reconcile.view import Contact, Exit, NetworkTrust, Obstacle, View, Worker

LEFT = Exit(0, Outcome(verdict=Verdict.LEFT).to_json())
KILLED = Exit(137)


@dataclass
class Pod:
    template: str
    report: Report
    group: str = ""
    node: str | None = None
    running: bool = False
    frozen: bool = False
    slow: bool = False
    disrupted: bool = False
    lingering: bool = False
    gated: bool = False
    draining: bool | None = None
    ready: bool = False
    isolated: bool | None = None
    obstacle: Obstacle | None = None
    desired: DesiredState | None = None
    exit: Exit | None = None
    # What the operator has seen, which lags.
    seen_exit: Exit | None = None
    contact: Contact = field(default_factory=Contact)

    @property
    def awake(self):
        return self.running and not self.exit and not self.frozen


class World:
    def __init__(self, replicas=1, **spec):
        template = {"spec": {"containers": [{"name": "trainer", "image": "one"}]}}
        spec = {"replicas": replicas, "virtualNodes": 8, "template": template, "checkpoint": {"uri": "s3://x"}, **spec}
        self.job = Job.model_validate({"metadata": {"name": "job"}, "spec": spec})
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.pods = {}
        self.created = []
        self.events = []
        self.refusal = None
        self.refuses = None
        self.share = None
        self.network, self.keeper = NetworkTrust(), None
        self.nodes = {}
        """How many pods of a worker group can be placed. By default, any number."""
        self.new_pods = {}
        """Fields of each new pod."""
        self.placements = {}
        self.step = self.saved_step = 0
        self.formed = {0}

    @property
    def status(self):
        return self.job.status

    def decide(self):
        workers = [
            Worker(
                id,
                pod.template,
                address=f"pod-{id}" if pod.running else None,
                exit=pod.seen_exit,
                disrupted=pod.disrupted,
                lingering=pod.lingering,
                obstacle=pod.obstacle,
                group=pod.group,
                node=pod.node,
                unplaced=not pod.running,
                gated=pod.gated,
                draining=pod.draining,
                ready=pod.ready,
                isolated=pod.isolated,
                contact=Contact() if pod.seen_exit else pod.contact,
            )
            for id, pod in self.pods.items()
        ]
        granted = self.share.workers(self.job.spec.replicas) if self.share else self.job.spec.replicas
        return reconcile(
            self.job, granted, View(workers, self.refusal, self.share, self.network, self.keeper), self.now
        )

    def reconcile(self, act=True):
        """Without `act`, the operator dies between storing the status and acting on it."""
        decision = self.decide()
        self.job = Job.model_validate_json(self.job.model_copy(update={"status": decision.status}).to_json())
        self.refusal = None
        if act:
            self.events += decision.events
            for id, ready in decision.mark_ready.items():
                self.pods[id].ready = ready
            for id in decision.remove:
                self.remove(id)
            for id, placement in decision.create.items():
                self.refusal = self.refuses
                if not self.refuses:
                    self.create(id, placement)
        return decision

    def create(self, id, placement):
        self.created.append(id)
        self.pods[id] = Pod(self.job.spec.template_hash, Report(id=id), placement.group, **self.new_pods)
        self.placements[id] = placement

    def remove(self, id):
        del self.pods[id]

    def restart_operator(self):
        for pod in self.pods.values():
            pod.contact, pod.isolated = Contact(), None

    def advance(self, id):
        """The worker takes its next step on its own."""
        pod = self.pods[id]
        if not pod.running:
            if pod.group in self.nodes:
                full = sum(p.running and p.group == pod.group for p in self.pods.values()) >= self.nodes[pod.group]
                pod.obstacle = Obstacle("Unschedulable", "no node") if full else None
            pod.running = not (pod.obstacle or pod.gated)
        elif pod.awake and pod.desired:
            membership = pod.desired.membership
            if id in pod.desired.dismissed:
                pod.exit = LEFT
            elif pod.report.state == State.STARTING:
                pod.report.state = State.READY
            elif id in membership.standby_ids and id not in membership.leaver_ids:
                pod.report.state = State.STANDBY if pod.slow else State.READY
            elif id in membership.leaver_ids and not membership.members and self.job.spec.checkpoint:
                pod.report.saved = membership.number
                self.saved_step = max(self.saved_step, pod.report.progress.step)

    def deliver(self, id):
        pod, ledger = self.pods[id], self.status.ledger
        if pod.awake and pod.report.protocol == PROTOCOL:
            desired = DesiredState(
                membership=self.status.membership, acting_chief=ledger.acting_chief, dismissed=ledger.retired
            )
            pod.desired, pod.report.seen = desired.model_copy(deep=True), desired.membership.number

    def poll(self, id):
        pod = self.pods[id]
        if pod.awake and pod.report.protocol != PROTOCOL:
            pod.contact = Contact(other_protocol=pod.report.protocol)
        elif pod.awake:
            pod.contact = Contact(pod.report.model_copy(deep=True))
        elif pod.running:
            pod.contact = replace(pod.contact, silent_seconds=pod.contact.silent_seconds + 2, refused=bool(pod.exit))

    def see_exit(self, id):
        self.pods[id].seen_exit = self.pods[id].exit

    def train(self):
        """The newest membership forms if everyone in it is there, and a formed group takes a step."""
        membership = self.status.membership
        pods = [self.pods.get(peer.id) for peer in membership.peers]
        if not membership.members or not all(p and p.awake and p.report.seen == membership.number for p in pods):
            return
        members = pods[: len(membership.members)]
        if any(pod.report.state == State.FINISHED for pod in members):
            return
        if membership.number in self.formed:
            self.step += 1
        else:
            self.formed.add(membership.number)
            holders = [p for p in pods if p.report.state in (State.JOINED, State.FINISHED)]
            self.step = max((p.report.progress.step for p in holders), default=self.saved_step)
            for pod in members:
                pause = 0.1 if pod.report.formed else None
                pod.report.formed = Formed(
                    number=membership.number, step=self.step, virtual_nodes=1, pause_seconds=pause
                )
                pod.report.state = State.JOINED
        for pod in members:
            pod.report.too_slow = membership.number if pod.slow else 0
            pod.report.progress, pod.report.iterations = Progress(step=self.step), self.step - pod.report.formed.step

    def run(self, seconds=12, train=True):
        """Lets everything happen, fairly."""
        for _ in range(seconds):
            self.now += timedelta(seconds=1)
            self.reconcile()
            for id in self.pods:
                self.deliver(id)
                self.advance(id)
            if train:
                self.train()
            for id in self.pods:
                self.poll(id)
                self.see_exit(id)
        return self

    def reasons(self):
        return [event.reason for event in self.events]

    def resizes(self):
        return [(resize.from_, resize.to, resize.reason) for resize in self.status.resizes]
