import copy

import pytest

from tests.operator.kube.builders import UID, job
from virtualflow_api.messages import CONFIG_VARIABLE, KEY_VARIABLE, WorkerConfig
from virtualflow_operator.kube.ownership import worker_of
from virtualflow_operator.kube.pods.worker import build_pod

GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}


def pod_of(*args, **kwargs):
    return build_pod(job(*args, **kwargs), 3, "secret")


def trainer(pod):
    return next(container for container in pod["spec"]["containers"] if container["name"] == "trainer")


def environment(pod):
    return {variable["name"]: variable for variable in trainer(pod)["env"]}


def config(pod):
    return WorkerConfig.model_validate_json(environment(pod)[CONFIG_VARIABLE]["value"])


def test_a_pod_follows_its_template_and_leaves_it_unchanged():
    sidecar, tolerations = {"name": "sidecar", "image": "other"}, [{"operator": "Exists"}]
    given = job(
        pod={"containers": [sidecar, {"name": "trainer"} | GPU], "tolerations": tolerations, "restartPolicy": "Always"},
        metadata={"name": "mine", "labels": {"team": "a", "virtualflow.dev/job": "other"}, "annotations": {"b": "c"}},
    )
    template = copy.deepcopy(given.spec.template)
    pod = build_pod(given, 3, "secret")

    assert given.spec.template == template
    assert (pod["metadata"]["name"], worker_of(pod)) == ("fashion-3", (UID, 3))
    assert {"team": "a", "virtualflow.dev/job": "fashion"}.items() <= pod["metadata"]["labels"].items()
    assert pod["metadata"]["annotations"]["b"] == "c"
    assert (pod["spec"]["containers"][0], pod["spec"]["tolerations"]) == (sidecar, tolerations)
    assert trainer(pod)["resources"] == GPU["resources"]
    assert (pod["spec"]["restartPolicy"], pod["spec"]["automountServiceAccountToken"]) == ("Never", False)


def test_a_copy_of_a_worker_is_no_worker():
    pod = pod_of()
    pod["metadata"]["name"] = "debug"
    assert worker_of(pod) is None


def test_a_worker_is_told_its_job():
    told = config(
        build_pod(job({"terminationMessagePath": "/tmp/last"}, globalBatchSize=64), 3, "secret", encrypted=True)
    )
    expected = {"id": 3, "virtual_nodes": 8, "global_batch_size": 64, "engine": "zeromq", "outcome_path": "/tmp/last"}
    assert told == WorkerConfig(**expected, output_link=f"/dev/shm/virtualflow-output-{job().metadata.uid}")
    assert config(pod_of()).engine == "tensorflow"


def test_a_template_can_change_defaults_but_not_the_secrets():
    env = [{"name": KEY_VARIABLE, "value": "guess"}, {"name": "PYTHONUNBUFFERED", "value": ""}]
    mesh = {"sidecar.istio.io/inject": "true", "linkerd.io/inject": "enabled"}
    pod = pod_of({"env": env}, {"automountServiceAccountToken": True}, {"annotations": mesh})

    assert len(environment(pod)) == len(trainer(pod)["env"])
    assert environment(pod)[KEY_VARIABLE]["valueFrom"]["secretKeyRef"]["name"] == "secret"
    assert environment(pod)["PYTHONUNBUFFERED"]["value"] == ""
    assert pod["spec"]["automountServiceAccountToken"]
    assert mesh.items() <= pod["metadata"]["annotations"].items()
    assert "sidecar.istio.io/inject" not in pod["metadata"]["labels"]
    assert pod_of()["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"


@pytest.mark.parametrize(
    ("checkpoint", "earlier"),
    [
        ({"claimName": "data"}, "/virtualflow/team/fashion"),
        ({"uri": "s3://bucket/runs/", "name": "second"}, "s3://bucket/runs/team/second"),
    ],
)
def test_each_job_has_a_folder_of_its_own(checkpoint, earlier):
    storage = config(pod_of(checkpoint=checkpoint)).storage
    assert (storage.earlier, storage.folder) == (earlier, f"{earlier}/20260304T050607Z-0123abcd")


def test_the_kubelet_expands_nothing_in_a_uri():
    value = environment(pod_of(checkpoint={"uri": "s3://bucket/$(VIRTUALFLOW_KEY)"}))[CONFIG_VARIABLE]["value"]
    assert "s3://bucket/$$(VIRTUALFLOW_KEY)" in value


def test_a_claim_that_the_template_mounts_is_listed_once():
    volumes = [{"name": "mine", "persistentVolumeClaim": {"claimName": "data"}}]
    pod = pod_of(pod={"volumes": volumes}, checkpoint={"claimName": "data"})
    assert pod["spec"]["volumes"] == volumes
    assert trainer(pod)["volumeMounts"] == [{"name": "mine", "mountPath": "/virtualflow"}]


def test_only_a_gpu_pod_without_shared_memory_gets_it():
    assert pod_of(GPU)["spec"]["volumes"] == [{"name": "virtualflow-shm", "emptyDir": {"medium": "Memory"}}]
    assert "volumes" not in pod_of()["spec"]
    assert "volumes" not in pod_of(GPU | {"volumeMounts": [{"name": "mine", "mountPath": "/dev/shm"}]})["spec"]


def test_avoiding_a_node_keeps_the_templates_affinity():
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": []}}
    pod = build_pod(job(pod={"affinity": {"nodeAffinity": required}}), 0, "secret", ["dead"])
    affinity = pod["spec"]["affinity"]["nodeAffinity"]
    (preferred,) = affinity.pop("preferredDuringSchedulingIgnoredDuringExecution")
    assert preferred["preference"] == {
        "matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["dead"]}]
    }
    assert affinity == required


def test_a_worker_group_adds_its_selector_and_tolerations_and_replaces_the_resources():
    group = {"name": "spot", "nodeSelector": {"gpu": "a"}, "tolerations": [{"key": "spot"}]}
    group["resources"] = {"limits": {"nvidia.com/gpu": 2}}
    common = {"nodeSelector": {"zone": "1"}, "tolerations": [{"key": "gpu"}]}
    given = job({"resources": {"limits": {"cpu": 1}}}, common, workerGroups=[group])
    pod = build_pod(given, 0, "secret", group="spot")
    assert pod["metadata"]["labels"]["virtualflow.dev/worker-group"] == "spot"
    assert pod["spec"]["nodeSelector"] == {"zone": "1", "gpu": "a"}
    assert pod["spec"]["tolerations"] == [{"key": "gpu"}, {"key": "spot"}]
    assert pod["spec"]["containers"][0]["resources"] == group["resources"]
    assert given.spec.template["spec"]["nodeSelector"] == {"zone": "1"}


@pytest.mark.parametrize(
    ("resources", "given"),
    [
        ({"limits": {"nvidia.com/gpu": 1}}, True),
        ({"limits": {"nvidia.com/mig-1g.5gb": "1"}}, True),
        ({"limits": {"nvidia.com/gpu": "0"}}, False),
        ({"limits": {"nvidia.com/hostdev": 1, "amd.com/gpu": 1}}, False),
        ({"claims": [{"name": "anything"}]}, False),
    ],
)
def test_a_worker_is_told_whether_it_was_given_an_nvidia_gpu(resources, given):
    [config] = [
        v for v in pod_of({"resources": resources})["spec"]["containers"][0]["env"] if v["name"] == CONFIG_VARIABLE
    ]
    assert WorkerConfig.model_validate_json(config["value"]).given_gpu is given
