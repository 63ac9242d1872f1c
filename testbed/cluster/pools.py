"""Pools for the cluster tests: GPUs that exist only as a count, and a count of how many pods hold them."""

import contextlib
import json
import subprocess

from testbed.cluster.kubectl import eventually

GPU = "nvidia.com/gpu"
LABEL = "virtualflow.dev/test-pool"
TYPE_LABEL = "nvidia.com/gpu.product"


def gpus(count):
    return {"resources": {"limits": {GPU: count}}}


def advertise(kubectl, node, value):
    status = {"status": {"capacity": {GPU: value}, "allocatable": {GPU: value}}}
    kubectl("patch", "node", node, "--subresource=status", "-p", json.dumps(status))


@contextlib.contextmanager
def advertised(kubectl, count):
    """Gives every node `count` GPUs, and yields the nodes' names."""
    nodes = [node["metadata"]["name"] for node in kubectl.items("nodes")]
    for node in nodes:
        advertise(kubectl, node, str(count))
    try:
        yield nodes
    finally:
        for node in nodes:
            advertise(kubectl, node, None)
        kubectl("uncordon", *nodes)
        kubectl("label", "nodes", "--all", f"{LABEL}-", f"{TYPE_LABEL}-")


class Pool:
    def __init__(self, kubectl, **spec):
        self.kubectl, self.name = kubectl, kubectl.namespace
        resource = {"apiVersion": "virtualflow.dev/v1alpha1", "kind": "VirtualFlowPool", "spec": spec}
        kubectl.apply(resource | {"metadata": {"name": self.name}})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kubectl("delete", "vfp", self.name, "--ignore-not-found")

    def patch(self, **spec):
        self.kubectl("patch", "vfp", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def await_status(self, **expected):
        def status():
            return self.kubectl.get("vfp", self.name).get("status", {})

        eventually(lambda: expected.items() <= status().items(), f"a pool with {expected}", status)


class PodCensus:
    """Follows every change of a namespace's worker pods. On leaving, `most` is how many were unfinished at once."""

    def __init__(self, kubectl):
        line = '-o=jsonpath={.type} {.object.metadata.name} {.object.status.phase}{"\\n"}'
        target = ["--kubeconfig", kubectl.kubeconfig, "--namespace", kubectl.namespace]
        workers = ["pods", "-l", "virtualflow.dev/job"]
        command = ["kubectl", *target, "get", *workers, "--watch", "--output-watch-events", line]
        self._watch = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.most, self.names = 0, set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._watch.terminate()
        holding = set()
        for kind, name, phase in map(str.split, self._watch.communicate()[0].splitlines()):
            self.names.add(name)
            holding.discard(name) if kind == "DELETED" or phase in ("Succeeded", "Failed") else holding.add(name)
            self.most = max(self.most, len(holding))
