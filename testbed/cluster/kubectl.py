"""The test cluster, driven as a user would drive it: through kubectl and helm. Only polls bypass them."""

import contextlib
import functools
import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import kubernetes
import pytest

from virtualflow_api.job import GROUP, PLURAL, VERSION

ROOT = Path(__file__).parents[2]
OPERATOR_IMAGE = os.environ.get("VIRTUALFLOW_TEST_OPERATOR_IMAGE", "localhost/virtualflow-operator:dev")
TRAINER_IMAGE = os.environ.get("VIRTUALFLOW_TEST_TRAINER_IMAGE", "localhost/virtualflow-trainer:dev")
TORCH_IMAGE = os.environ.get("VIRTUALFLOW_TEST_TORCH_IMAGE", "localhost/virtualflow-trainer-torch:dev")
PATIENCE_SECONDS = 180


def setting(name, what):
    """Returns one of the VIRTUALFLOW_TEST_ variables, or skips the test."""
    variable = f"VIRTUALFLOW_TEST_{name}"
    return os.environ.get(variable) or pytest.skip(f"set {variable} to {what}")


def eventually(check, what, explain=str):
    """Returns the first true value of `check()`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := check()):
        if time.monotonic() > deadline:
            pytest.fail(f"timed out waiting for {what}\n{explain()}")
        time.sleep(0.4)
    return value


class Refusal(Exception):
    pass


@functools.cache
def _client(kubeconfig):
    return kubernetes.config.new_client_from_config(str(kubeconfig))


class Kubectl:
    """Acts in one namespace, and only ever with the kubeconfig that it is given."""

    def __init__(self, kubeconfig, namespace):
        self.kubeconfig = kubeconfig
        self.namespace = namespace

    def __call__(self, *arguments, stdin=None):
        return self._run("kubectl", arguments, stdin)

    def helm(self, *arguments):
        return self._run("helm", arguments, None)

    def within(self, namespace):
        return Kubectl(self.kubeconfig, namespace)

    def apply(self, *resources, flags=()):
        return self("apply", "-f", "-", *flags, stdin="\n".join(map(json.dumps, resources)))

    def get(self, *arguments):
        """Returns None for an object that does not exist."""
        return json.loads(self("get", *arguments, "--ignore-not-found", "-o", "json") or "null")

    def items(self, *arguments):
        return (self.get(*arguments) or {"items": []})["items"]

    def job(self, name):
        """Asks the API server directly, because starting kubectl for each poll would keep half a core busy."""
        api = kubernetes.client.CustomObjectsApi(_client(self.kubeconfig))
        return api.get_namespaced_custom_object(GROUP, VERSION, self.namespace, PLURAL, name, _request_timeout=60)

    def pods(self, selector):
        client = _client(self.kubeconfig)
        api = kubernetes.client.CoreV1Api(client)
        found = api.list_namespaced_pod(self.namespace, label_selector=selector, _request_timeout=60)
        return client.sanitize_for_serialization(found.items)

    def _run(self, program, arguments, stdin):
        command = [program, "--kubeconfig", self.kubeconfig, "--namespace", self.namespace, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=ROOT, timeout=400)
        if done.returncode:
            raise Refusal(done.stderr or done.stdout)
        return done.stdout


class Release:
    """The chart, installed in a namespace of its own."""

    def __init__(self, kubectl):
        self.kubectl = kubectl
        self.user = f"system:serviceaccount:{kubectl.namespace}:virtualflow"

    def install(self, *values):
        repository, _, tag = OPERATOR_IMAGE.rpartition(":")
        flags = [f"--set={value}" for value in (f"image.repository={repository}", f"image.tag={tag}", *values)]
        flags += [f"--set=jobDefaults.image={TRAINER_IMAGE}", f"--set=jobDefaults.torchImage={TORCH_IMAGE}"]
        flags += ["--set=logFormat=json", "--install", "--create-namespace", "--reset-values"]
        self.kubectl.helm("upgrade", "virtualflow", "charts/virtualflow", *flags)
        self.await_ready()

    def await_ready(self):
        self.kubectl("rollout", "status", "deployment/virtualflow", f"--timeout={PATIENCE_SECONDS}s")
        eventually(lambda: all("deletionTimestamp" not in p["metadata"] for p in self.pods()), "old replicas to end")

    def pods(self):
        return self.kubectl.pods("app.kubernetes.io/component=operator")

    def leader(self):
        """The pod that the Lease names."""

        def look():
            holder = (self.kubectl.get("lease", "virtualflow") or {}).get("spec", {}).get("holderIdentity", "")
            return next((pod for pod in self.pods() if holder.startswith(f"{pod['metadata']['name']}_")), None)

        return eventually(look, "a leader")


@contextlib.contextmanager
def new_namespace(cluster):
    kubectl = cluster.within(f"vf-test-{secrets.token_hex(3)}")
    kubectl("create", "namespace", kubectl.namespace)
    try:
        kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")
        yield kubectl
    finally:
        kubectl("delete", "vfj", "--all", "--wait=false")
        kubectl("delete", "namespace", kubectl.namespace, "--wait=false", "--ignore-not-found")
