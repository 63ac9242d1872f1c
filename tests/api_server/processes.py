"""What a bare control plane lacks: the operator's process, and a kubelet that says that pods run."""

import contextlib
import json
import subprocess
import sys

from testbed.cluster import jobs
from testbed.cluster.kubectl import Refusal

RUNNING = {
    "name": "trainer",
    "image": "none",
    "imageID": "",
    "ready": True,
    "restartCount": 0,
    "state": {"running": {}},
}


@contextlib.contextmanager
def running_operator(folder, kubeconfig, namespace, *flags):
    (folder / "key").write_text("0123456789abcdef" * 4)
    flags = ["--key-file=key", f"--kubeconfig={kubeconfig}", f"--namespace={namespace}", *flags]
    with subprocess.Popen([sys.executable, "-m", "virtualflow_operator", *flags], cwd=folder) as process:
        try:
            yield process
        finally:
            process.kill()


def manifest(name, **spec):
    """Returns a job whose pods the scheduler leaves alone, so that it does not call them unschedulable."""
    return jobs.manifest(name, **{"pod": {"schedulerName": "none"}} | spec)


class Job(jobs.Job):
    """A job whose pods are marked as running whenever a test looks at them. Their workers never answer."""

    def pods(self):
        patch = json.dumps({"status": {"phase": "Running", "podIP": "127.0.0.1", "containerStatuses": [RUNNING]}})
        for name, pod in (pods := super().pods()).items():
            if pod["status"]["phase"] == "Pending":
                try:
                    self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", patch)
                except Refusal as refusal:
                    assert "(NotFound)" in str(refusal)
        return pods
