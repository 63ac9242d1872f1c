"""What needs no cluster: packing the code, the manifest, and choosing the kubeconfig."""

import base64
import io
import json
import os
import tarfile

import pytest
import yaml

from testbed.ports import free_port
from tests.cli.in_process import call
from virtualflow_api.job import Job
from virtualflow_cli.main import main
from virtualflow_cli.output_lines import Line
from virtualflow_cli.remote.connection import ApiServer, ClusterError

FLAGS = ["submit", "--name=mine", "--image=trainer:1", "--virtual-nodes=4", "--dry-run"]


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


def make(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def test_the_manifest_holds_the_code_without_what_git_or_the_user_ignores(tmp_path, capsys):
    sent = {"train.py": b"print(1)\r\n", "lib/é.py": b"", "lib/keep.log": b"", "lib/.gitignore": b"!keep.log\nown"}
    sent[".gitignore"] = b"\xef\xbb\xbfdata/\r\n*.log\r\n"
    left = ["data/x", "a.log", "lib/own", ".git/HEAD", ".env", "env/pyvenv.cfg", "lib/__pycache__/x", "run/.run.lock"]
    make(code := tmp_path / "code", sent | dict.fromkeys(left, b""))
    make(tmp_path, {"outside/shared.py": b"shared"})
    (code / "train.py").chmod(0o700)
    for name, target in (("linked", "../outside"), ("again", "."), ("broken", "nowhere")):
        (code / name).symlink_to(target)

    assert main([*FLAGS, f"--code={code}", "--gpus=2", "--env=A=$(B)=1", "--", "python", "train.py", "--x"]) == 0

    job, secret, variables = yaml.safe_load_all(capsys.readouterr().out)
    pod = Job.model_validate(job).spec.template["spec"]
    (trainer,) = pod["containers"]
    assert trainer["command"] == ["python", "train.py", "--x"] and secret["kind"] == variables["kind"] == "Secret"
    source = {"secretKeyRef": {"name": variables["metadata"]["name"], "key": "0"}}
    assert trainer["env"] == [{"name": "A", "valueFrom": source}]
    assert base64.b64decode(variables["data"]["0"]) == b"$(B)=1"
    assert trainer["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    assert pod["volumes"][0]["secret"]["secretName"] == secret["metadata"]["name"]
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(*secret["data"].values()))) as archive:
        assert {name: archive.extractfile(name).read() for name in archive.getnames()} == sent | {
            "linked/shared.py": b"shared"
        }
        assert archive.getmember("train.py").mode == 0o755


@pytest.mark.parametrize("restricted", [False, True])
def test_every_container_gets_the_size_and_only_a_restricted_pod_overrides_the_images_user(
    tmp_path, capsys, restricted
):
    make(tmp_path, {"train.py": b""})
    flags = [f"--code={tmp_path}", "--gpus=1", "--cpus=0.5", "--memory=1Gi", *["--restricted"] * restricted]
    assert main([*FLAGS, *flags, "--", "python", "train.py"]) == 0

    pod = next(yaml.safe_load_all(capsys.readouterr().out))["spec"]["template"]["spec"]
    [code], [trainer], size = pod["initContainers"], pod["containers"], {"cpu": "0.5", "memory": "1Gi"}
    assert (code["resources"], trainer["resources"]) == ({"limits": size}, {"limits": size | {"nvidia.com/gpu": 1}})
    assert ["securityContext" in part for part in (pod, code, trainer)] == [restricted] * 3


@pytest.mark.parametrize("size", [100_000_001, 1 << 40])
def test_too_much_code_is_refused_with_the_limit_the_culprit_and_the_cure(tmp_path, capsys, size):
    make(tmp_path, {"train.py": b"", "weights.bin": b""})
    os.truncate(tmp_path / "weights.bin", size)
    assert main([*FLAGS, f"--code={tmp_path}", "--", "python", "train.py"]) == 2
    out, error = capsys.readouterr()
    assert not out and all(words in error for words in ("at most 100 MB", "largest: weights.bin", ".virtualflowignore"))

    (tmp_path / ".virtualflowignore").write_text("*.bin")
    assert main([*FLAGS, f"--code={tmp_path}", "--", "python", "train.py"]) == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--name=My_Job", "--", "x"], "lower-case letters"),
        (["--replicas=5", "--", "x"], "Use 4 replicas or fewer"),
        (["--checkpoint=/tmp/runs", "--", "x"], "would be lost"),
        (["--memory=16GB", "--", "x"], "16Gi"),
        (["--cpus=0", "--", "x"], "such as 4 or 0.5"),
        (["--cpus=nan", "--", "x"], "such as 4 or 0.5"),
        (["--env=A", "--", "x"], "NAME=VALUE"),
        ([f"--code={__file__}", "--", "x"], "is not a folder"),
        (["--resume=Never", "--", "x"], "need --checkpoint"),
        ([f"--code={os.path.dirname(__file__)}", "--", "python", "cli/test_run.py"], "Did you mean test_run.py?"),
        (["--requirements=absent.txt", "--", "x"], "absent.txt does not exist"),
        ([], "-- python train.py"),
    ],
)
def test_a_bad_flag_is_named(capsys, words, said):
    assert main([*FLAGS, *words]) == 2
    assert said in capsys.readouterr().err


@pytest.fixture
def submit_here(tmp_path, monkeypatch):
    """Returns a dry run in a folder, on a cluster whose defaults are those of the function's `maps`."""

    def request(self, method, path):
        if (namespace := path.split("/")[4]) not in submit.maps:
            raise ClusterError("forbidden", 403)
        return {"data": submit.maps[namespace]}

    def submit(*words, env=None):
        return call("submit", "--virtual-nodes=4", "--dry-run", *words, cwd=tmp_path / "code", env=env)

    monkeypatch.setenv("KUBECONFIG", kubeconfig(tmp_path / "config", "own", 1, namespace="team"))
    monkeypatch.setattr(ApiServer, "request", request)
    make(tmp_path / "code", {"a/Fit_2.py": b"import virtualflow as vf", "b.py": b"import virtualflow.torch as vf"})
    submit.maps = {}
    return submit


def test_the_install_supplies_the_image_and_the_storage_and_the_script_the_name(submit_here):
    everyones = {"image": "tf", "gpuImage": "tf-gpu", "torchImage": "torch", "checkpoint": "s3://all"}
    submit_here.maps = {"kube-public": everyones, "team": {"checkpoint": "ours"}}

    def job(*words):
        job, code = yaml.safe_load_all(submit_here(*words).stdout)
        assert "code.tar.gz" in code["data"]
        spec = job["spec"]
        return job["metadata"]["name"], spec["template"]["spec"]["containers"][0]["image"], spec.get("checkpoint")

    assert job("--", "python", "-u", "a/Fit_2.py") == ("fit-2", "tf", {"claimName": "ours", "resume": "Never"})
    assert job("--name=x", "--gpus=1", "--", "python", "-m", "a.Fit_2") == ("x", "tf-gpu", {"claimName": "ours"})
    assert job("--gpus=1", "--checkpoint=", "--", "python", "b.py") == ("b", "torch", None)
    assert job("--framework=tensorflow", "--", "python", "b.py")[1] == "tf"


def test_what_cannot_be_left_out_is_named(submit_here, tmp_path):
    assert "jobDefaults.torchImage" in submit_here("--", "python", "b.py").stderr
    assert "--resume needs --name" in submit_here("--resume=Always", "--", "python", "b.py").stderr
    assert "with any keys" in submit_here("--", "python", "b.py", env={"HOME": str(tmp_path / "code")}).stderr
    make(tmp_path, {"code/requirements.txt": b"../far.whl", "far.whl": b""})
    assert "outside the code's folder" in submit_here("--", "python", "b.py").stderr


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("deploy", b"-----BEGIN OPENSSH PRIVATE KEY-----\r\n" + b"b3Bl" * 17),
        ("a/account.json", b'{"private_key": "-----BEGIN PRIVATE KEY-----\\n' + b"MIIE" * 16),
        ("cluster.yaml", b"    client-key-data: " + b"LS0t" * 20),
        (".aws/credentials", b""),
        ("a/.env.local", b""),
    ],
)
def test_credentials_are_sent_only_from_a_folder_that_was_named(submit_here, tmp_path, name, data):
    submit_here.maps = {"team": {"torchImage": "torch"}}
    harmless = {".env.example": b"", "pem.py": b'START = "-----BEGIN PRIVATE KEY-----"'}
    make(tmp_path / "code", harmless | {name: data})
    refused = submit_here("--", "python", "b.py")
    assert (refused.returncode, refused.stdout) == (2, "") and f"in {name}. List them in" in refused.stderr
    assert submit_here("--code=.", "--", "python", "b.py").returncode == 0
    make(tmp_path / "code", {".gitignore": name.encode()})
    assert submit_here("--", "python", "b.py").returncode == 0


def kubeconfig(path, name, port, **context):
    found = {
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": name, "user": {"token": "none"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
    }
    path.write_text(json.dumps(found))
    return str(path)


def test_the_context_and_namespace_are_the_ones_that_kubectl_would_take(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    paths = [kubeconfig(tmp_path / "a", "first", 1, namespace="team"), kubeconfig(tmp_path / "b", "second", 2)]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join([str(tmp_path / "absent"), str(tmp_path / "empty"), *paths]))

    def chosen(*arguments):
        connection = ApiServer(*arguments)
        return connection.configuration.host[-1], connection.namespace

    assert chosen(None, None, None) == ("1", "team")
    assert chosen(None, "second", None) == chosen(None, None, paths[1]) == ("2", "default")
    assert chosen("mine", None, None) == ("1", "mine")
    with pytest.raises(ClusterError, match=r"no context third.*first, second"):
        chosen(None, "third", None)


def test_a_cluster_that_is_not_there_is_named(tmp_path, capsys):
    assert main(["status", "vfj/mine"]) == 2
    assert "There is no kubeconfig" in capsys.readouterr().err
    path = kubeconfig(tmp_path / "config", "own", port := free_port())
    assert main(["logs", "vfj/mine", "--follow", f"--kubeconfig={path}"]) == 2
    assert f"127.0.0.1:{port} cannot be reached" in capsys.readouterr().err


def test_a_workers_output_cannot_steer_the_terminal_or_pose_as_ours():
    line = Line.printed_by("job-0", b"1/2\b\b\b\r\x1b[1m2/2\x1b[0m\tdone\x07\xe2\x80\xa8digest: \xff\r\n")
    assert line.shown == "[job-0] 2/2\tdone  digest: \ufffd"
