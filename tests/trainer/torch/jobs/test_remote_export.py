"""The export of `vfj/NAME`, with a shell on this machine in place of the pod."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from virtualflow.core.checkpoint import format
from virtualflow_cli.remote import results
from virtualflow_cli.remote.connection import ClusterError

[STORED] = Path(__file__).with_name("format-5").glob("*.vfckpt")


class Shell:
    def execute(self, pod, container, command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True)
        yield done.stdout, done.stderr


def test_each_model_of_a_job_arrives_under_the_name_that_the_user_chose(tmp_path, monkeypatch):
    checkpoint = format.read(STORED.read_bytes())
    layouts = checkpoint["parts"]["model"]["state_dicts"]
    layouts["critic"] = {"weight": layouts["model"]["4.weight"]}
    with (source := tmp_path / STORED.name).open("wb") as file:
        format.write(file, checkpoint)
    pod = {"metadata": {"name": "pod"}, "spec": {"containers": [{"name": "trainer"}]}}
    monkeypatch.setattr(results, "storage_pod", lambda *_: contextlib.nullcontext((pod, str(source))))
    monkeypatch.setattr(results, "note_fetched", lambda *_: None)
    monkeypatch.setattr(results, "SCRATCH", str(tmp_path))
    (mine := tmp_path / "mine").mkdir()

    said = results.export_through_a_pod(Shell(), None, mine / "gan.safetensors", print)

    assert said == f"Wrote the weights at step 5 to {mine}/gan.safetensors and {mine}/gan.critic.safetensors"
    first, second = (load_file(mine / name) for name in ("gan.safetensors", "gan.critic.safetensors"))
    assert first["4.weight"].tolist() == second["weight"].tolist()
    assert len(list(mine.iterdir())) == 2 and set(tmp_path.iterdir()) == {source, mine}
    with pytest.raises(ClusterError, match=r"\.weights\.h5 for TensorFlow, or in \.safetensors for PyTorch"):
        results.export_through_a_pod(Shell(), None, mine / "gan.pt", print)
