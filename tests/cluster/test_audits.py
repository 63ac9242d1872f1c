import pytest

from testbed.cluster.jobs import Job, condition, members

pytestmark = pytest.mark.cluster


def make_faulty(job):
    """Returns the chief, and its node."""
    job.await_group(2)
    chief = next(worker["name"] for worker in job.await_progress()["workers"] if worker.get("chief"))
    node = job.pods()[chief]["spec"]["nodeName"]
    job.kubectl("annotate", "pod", chief, "faulty=yes")
    return chief, node


def test_a_wrong_worker_is_named_and_its_successors_keep_off_its_node(module_kubectl, claim, light_digest):
    checkpoint = {"claimName": claim, "everySeconds": 1}
    job = Job.train(module_kubectl, "wrong", light=True, replicas=2, audit={"everySteps": 5}, checkpoint=checkpoint)
    chief, node = make_faulty(job)
    status = job.await_status(
        lambda status: [r for r in status["resizes"] if r["reason"] == "RolledBack"], "a rollback"
    )

    [wrong] = status["wrongWorkers"]
    assert (wrong["name"], wrong["node"]) == (chief, node) and status["resizes"][-1]["step"] < wrong["step"]
    said = f"{chief} (node {node}) computed wrongly at step {wrong['step']}."
    assert said in condition(status, "WrongWorker")["message"] and said in job.events("WrongWorker")[0]
    pods = job.pods()
    assert node not in {pods[name]["spec"]["nodeName"] for name in members(job.await_group(2, without=[chief]))}
    assert job.finish()["digest"] == light_digest


def test_with_no_room_for_a_third_worker_the_job_stops_and_says_so(kubectl):
    quota = {"metadata": {"name": "two"}, "spec": {"hard": {"pods": "2"}}}
    kubectl.apply({"apiVersion": "v1", "kind": "ResourceQuota"} | quota)
    job = Job.train(kubectl, "no-third", light=True, replicas=2, audit={"everySteps": 5}, scheduleTimeoutSeconds=3)
    make_faulty(job)
    status = job.await_phase("Failed")
    assert condition(status, "Failed")["reason"] == "NoThirdWorker" and "wrongWorkers" not in status
    assert "quota" in condition(status, "Failed")["message"]
