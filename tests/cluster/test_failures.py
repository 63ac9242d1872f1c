import json

import pytest

from testbed.cluster.jobs import Job, condition, manifest
from testbed.cluster.kubectl import TRAINER_IMAGE
from virtualflow.core.errors import FatalError
from virtualflow.core.host.process import outcome_of
from virtualflow_api.messages import MAX_METRICS, Outcome, Progress, Verdict

pytestmark = pytest.mark.cluster


def python(code):
    return {"command": ["python", "-c", code]}


def failure(job):
    return condition(job.await_phase("Failed"), "Failed")


def test_a_script_that_keeps_failing_leaves_its_traceback(module_kubectl):
    code = "import virtualflow as vf\nvf.init()\ndef load(): raise KeyError('no such column')\nload()"
    job = Job.apply(module_kubectl, manifest("broken", python(code), backoffLimit=1))
    failed = failure(job)
    assert failed["reason"] == "BackoffLimitExceeded"
    assert "in load" in failed["message"] and "KeyError: 'no such column'" in failed["message"]
    assert job.status()["failures"] == 2
    assert "no such column" in module_kubectl("logs", "broken-1")


def test_outcomes_that_the_kubelet_cuts_in_pods_of_many_containers_still_end_jobs_right(module_kubectl):
    """The trainers only write what a worker would, which saves starting TensorFlow."""
    metrics = {f"a_metric_with_a_rather_long_name_{number}": 1 / 3 for number in range(MAX_METRICS)}
    outcomes = {
        "done": Outcome(verdict=Verdict.COMPLETED, progress=Progress(step=48, metrics=metrics, digest="ab" * 32)),
        "refused": outcome_of(FatalError("The model differs. " + "ü" * 1500, "FingerprintMismatch")),
        "crashed": outcome_of(KeyError("no such column " + "x" * 3000)),
    }
    idle = {"image": TRAINER_IMAGE, "command": ["true"]}
    jobs = {}
    for name, outcome in outcomes.items():
        script = f'printf %s "$0" > /dev/termination-log; exit {int(name != "done")}'
        pod = {"initContainers": [idle | {"name": "init"}]}
        resource = manifest(name, {"command": ["sh", "-c", script, outcome.to_json()]}, pod, backoffLimit=0)
        resource["spec"]["template"]["spec"]["containers"][:0] = [idle | {"name": f"side-{n}"} for n in range(6)]
        jobs[name] = Job.apply(module_kubectl, resource)

    status = jobs["done"].await_phase("Succeeded")
    assert (status["step"], status["digest"]) == (48, "ab" * 32) and 0 < len(status["metrics"]) < MAX_METRICS
    refused, crashed = failure(jobs["refused"]), failure(jobs["crashed"])
    assert refused["reason"] == "FingerprintMismatch" and "stopped: The model differs." in refused["message"]
    assert "[cut by the kubelet]" in refused["message"]
    assert "[cut by the kubelet]\nKeyError: 'no such column" in crashed["message"]


def test_a_script_that_fails_before_init_leaves_the_end_of_its_log(module_kubectl):
    job = Job.apply(module_kubectl, manifest("early", python("import tensorfloww")))
    failed = failure(job)
    assert "No module named 'tensorfloww'" in failed["message"]
    assert (failed["reason"], job.status()["failures"]) == ("ScriptError", 2)


def test_running_out_of_memory_is_named(module_kubectl):
    container = python("import time; time.sleep(1); [b'x' * 2**24 for _ in range(99)]")
    container["resources"] = {"limits": {"memory": "64Mi"}}
    job = Job.apply(module_kubectl, manifest("hungry", container, backoffLimit=0))
    failed = failure(job)
    assert failed["reason"] == "OOMKilled" and "Raise its memory limit" in failed["message"]


def test_a_failing_init_container_is_named(module_kubectl):
    fetch = {"name": "fetch", "image": TRAINER_IMAGE, "command": ["sh", "-c", "exit 3"]}
    job = Job.apply(module_kubectl, manifest("unfed", pod={"initContainers": [fetch]}, backoffLimit=0))
    assert "Init container fetch ended with exit code 3" in failure(job)["message"]


@pytest.mark.parametrize(
    ("name", "container", "reason", "words"),
    [
        ("image", {"image": "localhost/nothing:1", "imagePullPolicy": "Never"}, "ErrImageNeverPull", "nothing:1"),
        ("misspelt", {"comand": ["true"]}, "InvalidTemplate", 'unknown field "spec.containers[0].comand"'),
        ("mistyped", {"env": "A=1"}, "InvalidTemplate", "wrong type"),
        ("config", {"envFrom": [{"secretRef": {"name": "absent"}}]}, "CreateContainerConfigError", "absent"),
    ],
)
def test_a_bad_template_is_named_and_can_be_mended(module_kubectl, name, container, reason, words):
    job = Job.apply(module_kubectl, manifest(name, container))
    job.await_obstacle(reason)
    job.await_status(lambda status: words in condition(status, "WorkersReady")["message"], words)
    module_kubectl.apply(manifest(name))
    job.await_obstacle("Waiting")
    job.await_running_pods(1)
    assert job.status()["failures"] == 0
    # A busy kubelet's first try ends before it has heard that there is no such Secret.
    assert words in (event := job.events(reason)[0]) or "failed to sync secret cache" in event


def test_a_node_that_turns_pods_away_is_named_and_not_flooded(module_kubectl):
    node = module_kubectl.items("nodes")[0]["metadata"]["name"]
    huge = {"resources": {"requests": {"cpu": "9999"}}}
    job = Job.apply(module_kubectl, manifest("pinned", huge, {"nodeName": node}))
    assert "cpu" in job.await_obstacle("OutOfcpu")
    status = job.await_status(lambda status: "notBefore" in status["ledger"], "a delay")
    assert status["failures"] == 0
    module_kubectl("delete", "vfj", "pinned")


def test_a_quota_refusal_shows_until_the_quota_is_raised(kubectl):
    kubectl("create", "quota", "small", "--hard=pods=1")
    kubectl("wait", "quota/small", "--for=jsonpath={.status.hard.pods}=1", "--timeout=120s")
    job = Job.apply(kubectl, manifest("greedy", replicas=2))
    assert "exceeded quota: small" in job.await_obstacle("QuotaExceeded")
    job.await_running_pods(1)
    kubectl("delete", "quota", "small")
    job.await_running_pods(2)
    job.await_obstacle("Waiting")


def test_a_deadline_fails_the_job_and_a_time_to_live_deletes_all_of_it(kubectl):
    job = Job.apply(kubectl, manifest("late"))
    job.await_running_pods(1)
    assert len(kubectl.items("secrets,networkpolicies")) == 2
    job.patch(activeDeadlineSeconds=1)
    assert failure(job)["reason"] == "DeadlineExceeded"
    job.patch(ttlSecondsAfterFinished=1)
    job.eventually(lambda: not kubectl.items("vfj,pods,secrets,networkpolicies"), "the job and its objects to go")


def test_an_unreadable_job_says_why_and_stalls_no_other(module_kubectl):
    def set_next_worker(value):
        patch = json.dumps({"status": {"ledger": {"nextWorker": value}}})
        module_kubectl("patch", "vfj", "garbled", "--subresource=status", "--type=merge", "-p", patch)

    job = Job.apply(module_kubectl, manifest("garbled", suspend=True))
    job.await_phase("Suspended")
    set_next_worker("many")
    stalled = job.eventually(lambda: condition(job.status(), "Stalled"), "a word on why")
    assert "status.ledger.nextWorker" in stalled["message"]
    Job.apply(module_kubectl, manifest("bystander", suspend=True)).await_phase("Suspended")
    set_next_worker(0)
    job.eventually(lambda: not condition(job.status(), "Stalled"), "the condition to clear")
