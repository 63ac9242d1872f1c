import json

import pytest
import yaml

from virtualflow_api.job import trainer_container
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.launch import launch_settings
from virtualflow_cli.local.manifest import read_manifest

MANIFEST = """\
# Größe: a comment
apiVersion: virtualflow.dev/v1alpha1
kind: VirtualFlowJob
metadata: {name: fashion, labels: {team: vision}}
spec:
  replicas: 2
  virtualNodes: 8
  checkpoint: {claimName: training}
  template:
    spec:
      containers:
        - name: trainer
          command: [python, train.py]
          args: [--since, 2030-01-01, "$(RATE) $$(RATE) $(UNSET)"]
          env: [{name: RATE, value: "0.1"}]
          resources: {limits: {nvidia.com/gpu: 1}}
"""
AS_JSON = yaml.safe_load(MANIFEST.replace("2030-01-01", "'2030-01-01'"))
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(str(tmp_path / "job.yaml"))

    return read


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST,
        MANIFEST.replace("\n", "\r\n"),
        MANIFEST.encode("utf-8-sig"),
        MANIFEST.encode("utf-16"),
        f"---\nkind: ConfigMap\n---\n{MANIFEST}---\n# The end\n",
        MANIFEST.replace("  replicas: 2", "  <<: {replicas: 2}\n  globalBatchSize:"),
        MANIFEST + "status: {phase: Succeeded}\n",
        json.dumps(AS_JSON, indent="\t"),
        json.dumps({"kind": "List", "items": [AS_JSON]}).encode("utf-8-sig"),
    ],
    ids=["plain", "crlf", "bom", "utf-16", "documents", "merge and null", "status", "json", "list"],
)
def test_manifests_are_read_as_people_save_them(read, content):
    job = read(content)

    command, environment = launch_settings(trainer_container(job.spec.template))
    assert (job.metadata.name, job.spec.replicas, job.spec.virtual_nodes) == ("fashion", 2, 8)
    assert command == ["python", "train.py", "--since", "2030-01-01", "0.1 $(RATE) $(UNSET)"]
    assert (environment["RATE"], job.status.phase) == ("0.1", "Pending")


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
@pytest.mark.parametrize("text", [MANIFEST, json.dumps(AS_JSON, indent="\t")], ids=["yaml", "json"])
def test_an_accented_letter_is_read_right_in_each_encoding(read, text, mark, encoding):
    job = read((mark + text.replace("train.py", "entraîne.py")).encode(encoding))

    assert trainer_container(job.spec.template)["command"] == ["python", "entraîne.py"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MANIFEST.replace("replicas", "replica"), "unknown field spec.replica. Did you mean replicas?"),
        (MANIFEST.replace("virtualNodes", "virtual_nodes"), "Did you mean virtualNodes?"),
        (MANIFEST.replace("claimName", "claimname"), "spec.checkpoint.claimname. Did you mean claimName?"),
        (MANIFEST.replace("command", "comand"), "spec.template.spec.containers[0].comand. Did you mean command?"),
        (MANIFEST.replace("value:", "valu:"), "containers[0].env[0].valu. Did you mean value?"),
        (MANIFEST.replace("replicas: 2", "replicas: 12"), "Use 8 replicas or fewer"),
        (MANIFEST.replace("replicas: 2", "replicas: yes"), "spec.replicas: Input should be a valid integer"),
        (
            MANIFEST.replace("Nodes: 8", "Nodes: 1000000"),
            "spec.virtualNodes: Input should be less than or equal to 4096",
        ),
        (MANIFEST.replace("replicas: 2", "replicas: 2\n  replicas: 3"), "line 7: replicas is given twice"),
        (MANIFEST.replace('"0.1"', "0.1"), "env RATE has 0.1, which is not text"),
        (MANIFEST.replace("[python, train.py]", "python train.py"), "command must be a list"),
        (MANIFEST.replace("  replicas", "\treplicas"), "line 6"),
        (MANIFEST.encode("latin-1"), "line 1 is not UTF-8"),
        (json.dumps(AS_JSON, indent=1).replace("fashion", "é").encode("cp1252"), "line 5 is not UTF-8"),
        (MANIFEST.replace("fashion", "\x07"), "unacceptable character #x0007"),
        (f"{MANIFEST}---\n{MANIFEST}", "must hold one object of kind VirtualFlowJob"),
        ("", "holds: nothing"),
        (MANIFEST + "#" * (1 << 20), "1048576 bytes at most"),
        (BOMB, "more than 100000 values"),
        ("a: &a [*a]", "more than 100000 values"),
        ("[" * 100_000, "nested more than 64 deep"),
        ("a: !!python/name:os.getcwd", "could not determine a constructor"),
    ],
    ids=lambda value: value[:40] if len(value) < 90 else "",
)
def test_a_bad_manifest_is_refused_with_its_cause(read, content, message):
    with pytest.raises(UserError) as error:
        read(content)

    assert message in str(error.value)
