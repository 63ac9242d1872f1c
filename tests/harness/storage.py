"""Fixtures for real storage: an S3 server, and a disk that fills up."""

import contextlib
import json
import shutil
import subprocess
import uuid

import fsspec
import pytest

from testbed.local_job import wait_for
from testbed.ports import free_port


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    """Starts SeaweedFS with a bucket named `training`, and returns the variables that lead a client to it alone."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    home, key, secret = tmp_path_factory.mktemp("s3"), "tester", uuid.uuid4().hex
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={home}", "-s3", f"-s3.config={home}/s3.json"]
    flags += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-s3.port.iceberg=0", "-master.telemetry=false"]
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (home / "log").open("wb") as log, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        server = subprocess.Popen(["weed", "server", *flags], cwd=home, stdout=log, stderr=log)
        try:

            def is_writable():
                assert server.poll() is None, (home / "log").read_text()[-2000:]
                with contextlib.suppress(Exception):
                    system = fsspec.filesystem("s3")
                    system.makedirs("training", exist_ok=True)
                    system.pipe("training/ready", b"ready")
                    return True

            wait_for(is_writable, "SeaweedFS")
            yield environment
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def s3_uri(s3_environment):
    return f"s3://training/{uuid.uuid4().hex}"


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 2 MB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
