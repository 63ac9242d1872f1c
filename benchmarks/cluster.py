"""Runs the Fashion-MNIST example on a cluster, undisturbed and then resized, and times each `kubectl scale` down.

    python -m benchmarks.cluster KUBECONFIG

It installs the chart there, with the images that the cluster tests use. It exits with 1 if the digests differ.
"""

import argparse
import re
import sys
import time

import yaml

from benchmarks.race import spread
from testbed.cluster.jobs import Job
from testbed.cluster.kubectl import ROOT, TRAINER_IMAGE, Kubectl, Release

SIZES = (3, 1, 2, 1, 2, 1, 2)


def start(kubectl: Kubectl) -> Job:
    resource = yaml.safe_load((ROOT / "examples/fashion-mnist/job.yaml").read_text())
    resource["spec"]["template"]["spec"]["containers"][0]["image"] = TRAINER_IMAGE
    return Job.apply(kubectl, resource)


def scale_down(job: Job, size: int) -> float:
    """Returns the seconds from starting `kubectl scale` until a survivor's log tells of the new group."""
    survivor = job.status()["workers"][0]["name"]

    def groups() -> int:
        return job.kubectl("logs", survivor).count(f"in a group of {size}")

    before, started = groups(), time.monotonic()
    job.scale(size)
    while groups() == before:
        if time.monotonic() > started + 60:
            raise TimeoutError(f"{survivor} did not regroup")
    return time.monotonic() - started


def finish(job: Job) -> str:
    job.kubectl("wait", f"vfj/{job.name}", "--for=condition=Complete", "--timeout=390s")
    status = job.status()
    logs = job.kubectl("logs", "-l", f"virtualflow.dev/job={job.name}", "--ignore-errors")
    print(f"{status['step']} steps, resizes {[(r['step'], r['from'], r['to']) for r in status['resizes']]}")
    print(re.search(r"test accuracy: \S+", logs)[0], status["digest"], flush=True)
    job.kubectl("delete", "vfj", job.name, "--cascade=foreground")
    return status["digest"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kubeconfig")
    kubectl = Kubectl(parser.parse_args().kubeconfig, "virtualflow-test")
    Release(kubectl).install()
    job, size, waits, steps = start(kubectl), 1, [], []
    job.await_group(size)
    for wanted in SIZES:
        status = job.await_progress()
        if wanted < size:
            steps.append(job.kubectl.get("vfj", job.name)["spec"]["globalBatchSize"] / status["examplesPerSecond"])
            waits.append(scale_down(job, wanted))
        else:
            job.scale(wanted)
        job.await_group(size := wanted)
    print(f"scaling down: {spread(waits)} s, with steps of {spread(steps)} s")
    return int(finish(job) != finish(start(kubectl)))


if __name__ == "__main__":
    sys.exit(main())
