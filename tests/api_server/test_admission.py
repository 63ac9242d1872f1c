import pytest

from testbed.cluster.kubectl import Refusal
from tests.api_server.processes import Job, manifest, running_operator

pytestmark = pytest.mark.cluster

TWO_CONTAINERS = {"containers": [{"name": "a", "image": "a"}, {"name": "b", "image": "b"}]}


@pytest.fixture(scope="module", autouse=True)
def operator(module_kubectl, tmp_path_factory):
    with running_operator(tmp_path_factory.mktemp("operator"), module_kubectl.kubeconfig, module_kubectl.namespace):
        yield


@pytest.fixture(scope="module")
def jobs(module_kubectl):
    full = manifest("full", suspend=True, globalBatchSize=64, checkpoint={"claimName": "a"})
    return {r["metadata"]["name"]: Job.apply(module_kubectl, r) for r in (manifest("bare", suspend=True), full)}


@pytest.mark.parametrize(
    ("resource", "refusal"),
    [
        (manifest("a", replicas=12), r"spec\.replicas.*replicas is 12, but the job has 8 .* Scale to 8 or fewer"),
        (manifest("a", replicas=0), "replicas must be 1 or more.*suspend"),
        (manifest("a", globalBatchSize=4), "globalBatchSize is 4.*Raise globalBatchSize"),
        (manifest("a", virtualNodes=5000), r"spec\.virtualNodes.*4096"),
        (manifest("a", checkpoint={}), "Set either claimName or uri"),
        (manifest("a", checkpoint={"claimName": "a", "uri": "s3://a"}), "Set either claimName or uri"),
        (manifest("a", checkpoint={"claimName": "a", "name": "../b"}), r"spec\.checkpoint\.name"),
        (manifest("a", checkpoint={"uri": "bucket/path"}), "has no scheme.*Use checkpoint.claimName, or a URL"),
        (manifest("a", pod=TWO_CONTAINERS), "has no trainer.*name the one that trains 'trainer'"),
        (manifest("a", template={}), "has no trainer"),
        (manifest("a", replica=2), r'unknown field "spec\.replica"'),
        (manifest("a", workerGroups=[{"name": "b"}] * 2), r"spec\.workerGroups.*Duplicate"),
        (manifest("a", workerGroups=[{"name": "b", "minReplicas": 2, "maxReplicas": 1}]), "Lower minReplicas"),
        (manifest("a", replicas=3, workerGroups=[{"name": "b", "maxReplicas": 2}]), "workerGroups allow 2 together"),
        (manifest("a" * 64), r"metadata\.name is too long.*63"),
    ],
)
def test_a_bad_job_is_refused_with_its_cure(module_kubectl, resource, refusal):
    with pytest.raises(Refusal, match=refusal):
        module_kubectl.apply(resource)


@pytest.mark.parametrize(("replicas", "refusal"), [(9, "Scale to 8 or fewer"), (0, "set suspend to true")])
def test_a_bad_scale_is_refused(jobs, replicas, refusal):
    with pytest.raises(Refusal, match=refusal):
        jobs["bare"].scale(replicas)


@pytest.mark.parametrize(
    ("job", "change", "field"),
    [
        ("bare", {"virtualNodes": 4}, "virtualNodes"),
        ("bare", {"encrypted": True}, "encrypted"),
        ("bare", {"globalBatchSize": 64}, "globalBatchSize"),
        ("full", {"globalBatchSize": 32}, "globalBatchSize"),
        ("full", {"globalBatchSize": None}, "globalBatchSize"),
        ("bare", {"checkpoint": {"uri": "s3://a"}}, "checkpoint.uri"),
        ("full", {"checkpoint": {"claimName": "b"}}, "checkpoint.claimName"),
        ("full", {"checkpoint": {"name": "b"}}, "checkpoint.name"),
        ("full", {"checkpoint": None}, "checkpoint.claimName"),
    ],
)
def test_what_the_result_depends_on_cannot_change(jobs, job, change, field):
    with pytest.raises(Refusal, match=f"{field} cannot be changed.*create a new job"):
        jobs[job].patch(**change)


def test_other_fields_can_change_and_get_defaults(jobs):
    jobs["full"].patch(checkpoint={"everySeconds": 10})
    spec = jobs["full"].kubectl.get("vfj", "full")["spec"]
    assert spec["checkpoint"] == {"claimName": "a", "everySeconds": 10, "keep": 3, "resume": "IfSame"}
    assert (spec["replicas"], spec["backoffLimit"]) == (1, 6)


def test_a_job_without_storage_can_be_suspended_only_before_it_starts(module_kubectl):
    job = Job.apply(module_kubectl, manifest("n" * 63, suspend=True))
    job.await_phase("Suspended")
    assert not job.pods()
    job.patch(suspend=False)
    job.await_running_pods(1)
    with pytest.raises(Refusal, match=r"spec\.suspend.*would lose all progress.*Scale it to 1"):
        job.patch(suspend=True)
    assert "files will be lost" in job.events("NoStorage")[0]


def test_kubectl_explains_and_lists_jobs(jobs, module_kubectl):
    jobs["bare"].await_phase("Suspended")
    assert "How many slices each batch" in module_kubectl("explain", "vfj.spec.virtualNodes")
    header, row = module_kubectl("get", "vfj", "bare").splitlines()
    assert header.split() == ["NAME", "PHASE", "WORKERS", "STEP", "LOSS", "EXAMPLES/S", "AGE", "ENGINE", "DEVICES"]
    assert row.split()[:3] == ["bare", "Suspended", "0"]
    scale = module_kubectl.get("vfj", "bare", "--subresource=scale")
    assert scale["status"]["selector"] == "virtualflow.dev/job=bare"


def test_server_side_apply_without_replicas_leaves_a_scale_alone(module_kubectl):
    resource = manifest("gitops", suspend=True, workerGroups=[{"name": "z", "maxReplicas": 4}, {"name": "a"}])
    module_kubectl.apply(resource, flags=["--server-side"])
    Job(module_kubectl, "gitops").scale(3)
    resource["spec"]["backoffLimit"] = 2
    module_kubectl.apply(resource, flags=["--server-side"])
    spec = module_kubectl.get("vfj", "gitops")["spec"]
    assert (spec["replicas"], spec["backoffLimit"]) == (3, 2)
    assert [group["name"] for group in spec["workerGroups"]] == ["z", "a"]
