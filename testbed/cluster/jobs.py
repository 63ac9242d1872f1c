"""Jobs for the cluster tests: their manifests, and a handle to watch one by."""

import json
from pathlib import Path

from testbed.cluster.kubectl import ROOT, TRAINER_IMAGE, Refusal, eventually
from testbed.local_job import STARTUP

SCRIPT = Path(__file__).with_name("paced_script.py")
STEPS = 320
LIGHT = ["python", "-m", "testbed.cluster.light_script"]
IDLE = ["sh", "-c", "trap exit TERM; sleep 3600 & wait"]


def manifest(name, container=None, pod=None, **spec):
    """By default the workers only sleep, which costs no CPU time."""
    trainer = {"name": "trainer", "image": TRAINER_IMAGE, "command": IDLE} | (container or {})
    template = {"spec": {"containers": [trainer]} | (pod or {})}
    return {
        "apiVersion": "virtualflow.dev/v1alpha1",
        "kind": "VirtualFlowJob",
        "metadata": {"name": name},
        "spec": {"virtualNodes": 8, "silenceSeconds": 120, "template": template} | spec,
    }


class Job:
    def __init__(self, kubectl, name):
        self.kubectl = kubectl
        self.name = name

    @classmethod
    def apply(cls, kubectl, resource):
        kubectl.apply(resource)
        return cls(kubectl, resource["metadata"]["name"])

    @classmethod
    def train(
        cls, kubectl, name, sidecars=(), light=False, container=None, pod=None, labels=None, metadata=None, **spec
    ):
        """Starts a job that trains slowly until `finish` is called."""
        paths = [SCRIPT, SCRIPT.with_name("light_script.py"), STARTUP, *ROOT.glob("testbed/numpy_training/*.py")]
        files = {path.name: path.read_text() for path in paths}
        kubectl.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "script"}, "data": files})
        items = [{"key": path.name, "path": str(path.relative_to(ROOT))} for path in paths]
        annotations = {"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}}
        volumes = [{"name": "script", "configMap": {"name": "script", "items": items}}]
        volumes += [{"name": "pod", "downwardAPI": {"items": [annotations]}}]
        mounts = [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]
        trainer = {
            "command": LIGHT if light else ["python", f"/script/{SCRIPT.relative_to(ROOT)}"],
            "volumeMounts": mounts,
        }
        folders = f"/script:/script/{STARTUP.parent.relative_to(ROOT)}"
        # The GPUs that some tests advertise are only a count.
        trainer["env"] = [{"name": "CUDA_VISIBLE_DEVICES", "value": ""}, {"name": "PYTHONPATH", "value": folders}]
        resource = manifest(
            name, trainer | (container or {}), {"volumes": volumes} | (pod or {}), globalBatchSize=32, **spec
        )
        resource["spec"]["template"]["spec"]["containers"] += sidecars
        resource["spec"]["template"] |= {"metadata": metadata} if metadata else {}
        resource["metadata"]["labels"] = labels or {}
        return cls.apply(kubectl, resource)

    def status(self):
        return self.kubectl.job(self.name).get("status", {})

    def pods(self):
        return {p["metadata"]["name"]: p for p in self.kubectl.pods(f"virtualflow.dev/job={self.name}")}

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.pods().items()}

    def events(self, reason):
        selector = f"involvedObject.kind=VirtualFlowJob,involvedObject.name={self.name},reason={reason}"
        return [event["message"] for event in self.kubectl.items("events", "--field-selector", selector)]

    def scale(self, replicas):
        self.kubectl("scale", f"vfj/{self.name}", "--replicas", replicas)

    def patch(self, **spec):
        self.kubectl("patch", "vfj", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def signal(self, annotation):
        try:
            self.kubectl("annotate", "--overwrite", "pods", "-l", f"virtualflow.dev/job={self.name}", annotation)
        except Refusal as refusal:
            # kubectl lists the pods and then tries each, and one that was leaving may have gone by then.
            if not all("(NotFound)" in line for line in str(refusal).splitlines()):
                raise

    def finish(self):
        self.signal("hurry=yes")
        return self.await_phase("Succeeded")

    def eventually(self, check, what):
        return eventually(check, what, self._explain)

    def await_status(self, check, what):
        def look():
            resource = self.kubectl.job(self.name)
            status = resource.get("status", {})
            if status.get("observedGeneration") == resource["metadata"]["generation"] and check(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), f"it ended before {what}\n{self._explain()}"

        return self.eventually(look, what)

    def await_phase(self, phase):
        return self.await_status(lambda status: status["phase"] == phase, f"phase {phase}")

    def await_group(self, size, without=()):
        """Returns the status once `size` workers train, and none of them is named in `without`."""

        def settled(status):
            return status["phase"] == "Running" and status["replicas"] == size and not members(status) & set(without)

        return self.await_status(settled, f"a group of {size}")

    def await_progress(self):
        step = self.status().get("step", 0)
        return self.await_status(lambda status: status["step"] > step, f"a step after {step}")

    def await_obstacle(self, *reasons):
        """Returns the message of the condition that names it."""
        status = self.await_status(lambda s: condition(s, "WorkersReady").get("reason") in reasons, reasons)
        return condition(status, "WorkersReady")["message"]

    def await_running_pods(self, count):
        def look():
            pods = self.pods()
            running = [
                p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"] for p in pods.values()
            ]
            return pods if running == [True] * count else None

        return self.eventually(look, f"exactly {count} running pods")

    def _explain(self):
        logs = self.kubectl(
            "logs", "-l", f"virtualflow.dev/job={self.name}", "--prefix", "--ignore-errors", "--tail=15"
        )
        return "\n".join([self.kubectl("describe", "vfj", self.name), self.kubectl("get", "pods", "-o", "wide"), logs])


def members(status):
    return {worker["name"] for worker in status["workers"]}


def condition(status, type):
    return next((c for c in status.get("conditions", []) if c["type"] == type), {})
