"""Fixtures for real storage: servers that speak as S3, GCS and Azure do, and disks that fill up or hang."""

import base64
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import uuid

import fsspec
import pytest

from testbed.local_job import wait_for
from testbed.ports import free_port
from tests.harness.picky_proxy import PickyProxy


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
def picky_s3(s3_environment):
    with PickyProxy(s3_environment["AWS_ENDPOINT_URL"]) as proxy:
        proxy.environment = s3_environment | {"AWS_ENDPOINT_URL": proxy.url, "AWS_MAX_ATTEMPTS": "1"}
        yield proxy
        proxy.shutdown()


@contextlib.contextmanager
def emulator(command, home, environment, make_bucket):
    """Runs a storage server, whose command ends with its port, and sets the variables that lead clients to it."""
    with (home / "log").open("wb") as log, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, cwd=home, stdout=log, stderr=log)
        try:

            def answers():
                assert server.poll() is None, (home / "log").read_text()[-2000:]
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    return True

            port = int(command[-1].rpartition("=")[2])
            wait_for(answers, command[0])
            make_bucket()
            yield environment
        finally:
            server.kill()
            server.wait()


@pytest.fixture(scope="session")
def gcs_environment(tmp_path_factory):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--default-bucket=training"]
    environment = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GCS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
    }
    command += ["--host=127.0.0.1", f"--port={port}"]
    with (
        pytest.MonkeyPatch.context() as patch,
        emulator(command, tmp_path_factory.mktemp("gcs"), environment, lambda: None),
    ):
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})  # The variable was read at fsspec's import.
        yield environment


@pytest.fixture(scope="session")
def azure_environment(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not on PATH")
    port, key = free_port(), base64.b64encode(uuid.uuid4().bytes).decode()
    command = ["azurite-blob", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    connection = f"DefaultEndpointsProtocol=http;AccountName=tester;AccountKey={key};"
    environment = {
        "AZURITE_ACCOUNTS": f"tester:{key}",
        "AZURE_STORAGE_CONNECTION_STRING": f"{connection}BlobEndpoint=http://127.0.0.1:{port}/tester;",
    }
    command += ["--blobHost=127.0.0.1", f"--blobPort={port}"]
    home = tmp_path_factory.mktemp("azure")
    with emulator(command, home, environment, lambda: fsspec.filesystem("az").mkdir("training")):
        yield environment


@pytest.fixture
def gcs_uri(gcs_environment):
    return f"gs://training/{uuid.uuid4().hex}"


@pytest.fixture
def azure_uri(azure_environment):
    return f"az://training/{uuid.uuid4().hex}"


class FreezingDisk:
    """While it is frozen, a write to it waits in the kernel, as on a hard NFS mount whose server is away."""

    def __init__(self, path):
        self.path = path

    @contextlib.contextmanager
    def frozen(self):
        subprocess.run(["fsfreeze", "--freeze", self.path], check=True)
        try:
            yield
        finally:
            subprocess.run(["fsfreeze", "--unfreeze", self.path], check=True)


@pytest.fixture
def freezing_disk(tmp_path):
    image, disk = tmp_path / "disk.img", tmp_path / "disk"
    disk.mkdir()
    script = 'truncate --size=64M "$0" && mkfs.ext4 -q "$0" && mount -o loop "$0" "$1"'
    if subprocess.run(["sh", "-c", script, image, disk], capture_output=True).returncode:
        pytest.skip("mounting a loop device needs root")
    yield FreezingDisk(disk)
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a file system of 2 MB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
