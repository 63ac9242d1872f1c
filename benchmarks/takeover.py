"""Measures the time from the loss of the leading operator's node until a resize is acted on.

    python -m benchmarks.takeover KUBECONFIG 'LINK COMMAND'

It installs the chart on that test cluster of two nodes. The command takes a node's name, and `down` or `up`.
"""

import argparse
import shlex
import subprocess
import time

from benchmarks.race import spread
from testbed.cluster.jobs import Job, manifest
from testbed.cluster.kubectl import Kubectl, Release, eventually, new_namespace


def lose_the_leader(release: Release, job: Job, link: list[str], replicas: int) -> float:
    node, started = release.leader()["spec"]["nodeName"], time.monotonic()
    subprocess.run([*link, node, "down"], check=True)
    try:
        job.scale(replicas)
        eventually(lambda: len(job.pods()) == replicas, "the new pod")
        return time.monotonic() - started
    finally:
        subprocess.run([*link, node, "up"], check=True)
        time.sleep(20)  # This gives the old leader time to become a candidate again.
        release.await_ready()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kubeconfig")
    parser.add_argument("link")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    (release := Release(Kubectl(options.kubeconfig, "virtualflow-test"))).install()
    with new_namespace(release.kubectl) as kubectl:
        job = Job.apply(kubectl, manifest("resized", pod={"schedulerName": "none"}))
        eventually(job.pods, "its first pod")
        link = shlex.split(options.link)
        print(f"{spread([lose_the_leader(release, job, link, 2 + index) for index in range(options.rounds)])} s")
