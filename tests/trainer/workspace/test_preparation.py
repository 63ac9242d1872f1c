"""Prepares workspaces with the real pip, over a small stand-in for an image."""

import importlib.util
import io
import os
import subprocess
import sys
import zipfile

import pytest

from tests.harness.wheels import make_wheel
from virtualflow.core.protocol.fingerprint import of_script
from virtualflow.workspace import download
from virtualflow.workspace.__main__ import unpack
from virtualflow.workspace.environment import CannotInstall
from virtualflow.workspace.preparation import prepare
from virtualflow_api.messages import Storage
from virtualflow_api.workspace import LOCATION, Order
from virtualflow_cli.remote.code import collect


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    """Like the real one, it has TensorFlow's build for CPUs, and lacks what only the operator needs."""
    site = tmp_path / "image/site-packages"
    for wheel in (
        make_wheel(site, "tensorflow_cpu", "2.21.0", "import arrays", ["arrays>=2"], module="tensorflow"),
        make_wheel(site, "virtualflow", "0.4.0", requires=["tensorflow", "kopf", "arrays<9"]),
        make_wheel(site, "arrays", "2"),
    ):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    (site / "pip").symlink_to(importlib.util.find_spec("pip").submodule_search_locations[0])
    monkeypatch.setattr(sys, "path", [str(site), *(path for path in sys.path if not path.endswith("site-packages"))])


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    """Returns a function that prepares `tmp_path/code` as a job. The index is the folder `tmp_path/index`."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    (tmp_path / "code").mkdir()

    def as_job(job, requirements):
        (tmp_path / "code/requirements.txt").write_bytes(requirements)
        code = collect(tmp_path / "code", None, ["true"], has_image=True)
        order = Order(
            archive_bytes=len(code.archive),
            requirements=code.requirements,
            index=(tmp_path / "index").as_uri(),
            storage=Storage(folder=str(tmp_path / "storage" / job), earlier=str(tmp_path / "storage")),
            holders="",
        )
        return prepare(io.BytesIO(f"{order.to_json()}\n".encode() + code.archive), tmp_path / job, tmp_path)

    return as_job


def publish(tmp_path, name, version, **options):
    folder = make_wheel(tmp_path / "index" / name, name, version, **options).parent
    (folder / "index.html").write_text("".join(f'<a href="{path.name}">.</a>' for path in folder.glob("*.whl")))


def test_a_worker_and_a_job_that_resumes_get_the_versions_of_the_first_day(tmp_path, prepared, monkeypatch):
    code = tmp_path / "code"
    publish(tmp_path, "base", "1.0")
    make_wheel(code / "wheels", "local", "3", requires=["base"])
    make_wheel(code / "dist", "nested", "4", source=f"# a secret {os.urandom(1_200_000).hex()}")
    (code / ".gitignore").write_text("wheels/\ndist/\n")
    (code / "more.txt").write_text("--find-links dist\nnested\ntensorflow>=2\nvirtualflow\n")
    wanted = "./wheels/local-3-py3-none-any.whl  # ours\r\n-r more.txt\r\narrays\r\n".encode("utf-16")

    first = prepared("first", wanted)
    assert first.packages == ["base==1.0", "local==3", "nested==4"] and not first.inline
    publish(tmp_path, "base", "2.0")

    (tmp_path / LOCATION).write_text(first.stored.to_json())
    (worker := tmp_path / "worker").mkdir()
    unpack.callback(tmp_path, worker)
    show = "import base, local, nested, tensorflow; print(base.VERSION)"
    assert subprocess.check_output([worker / ".packages/bin/python", "-c", show]) == b"1.0\n"
    with monkeypatch.context() as in_a_worker:
        in_a_worker.setattr(sys, "prefix", str(worker / ".packages"))
        assert of_script()["package base"].startswith("1.0 ") and (worker / "more.txt").exists()
    stored = tmp_path / "storage/first/workspace.enc"
    assert not stored.read_bytes().startswith(b"\x1f\x8b\x08")
    monkeypatch.setattr(download, "PATIENCE_SECONDS", 0)
    os.truncate(stored, 1000)
    with pytest.raises(OSError, match="damaged or cut off"):
        unpack.callback(tmp_path, worker)

    (checkpoints := stored.with_name("checkpoints")).mkdir()
    (checkpoints / "call-000000-tick-000000000001-worker-0.vfckpt").touch()
    assert prepared("second", b"base").packages == ["base==1.0"]
    assert prepared("third", b"base>1").packages == ["base==2.0"]


@pytest.mark.parametrize(
    ("requirements", "said"),
    [
        ("needy", r"(?s)needy 1 depends on arrays<1.*The image has Python .*tensorflow-cpu 2.21.0"),
        ("tensorflow==2.15", r"virtualflow \S+ depends on tensorflow==2.21.0"),
        ("disguised", "would replace the image's own tensorflow"),
        ("arrays==3", r"(?s)replace the image's arrays 2, which breaks .*it is broken"),
    ],
)
def test_requirements_that_would_break_the_image_are_refused(tmp_path, prepared, monkeypatch, requirements, said):
    publish(tmp_path, "needy", "1", requires=["arrays<1"])
    publish(tmp_path, "disguised", "1", module="tensorflow")
    publish(tmp_path, "tensorflow", "2.15")
    publish(tmp_path, "arrays", "3", source="raise ImportError('it is broken')")
    with pytest.raises(CannotInstall, match=said) as refusal:
        prepared("job", requirements.encode())
    assert "already satisfied" not in str(refusal.value)
