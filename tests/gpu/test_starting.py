import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

DESCRIBE = """
import json, keras, tensorflow as tf, virtualflow as vf
from virtualflow.backends.tensorflow import numerics
from virtualflow.core.protocol.fingerprint import differing_numerics
vf.init()
before = numerics.describe()
tf.config.experimental.enable_tensor_float_32_execution(False)
print(json.dumps([before, differing_numerics([before, numerics.describe()]), keras.ops.zeros(1).device]))
"""


def test_a_plain_install_finds_the_gpu_and_its_numerics_name_what_chooses_kernels(stand_in):
    done = stand_in.python(1, "-c", DESCRIBE, XLA_FLAGS="--xla_gpu_autotune_level=0")
    numerics, changed, device = json.loads(done.stdout)
    assert device.endswith("GPU:0") and changed == ["TF32"]
    assert "processor" not in numerics and numerics["driver"] == "575.0.0 (CUDA 12.9)"
    assert numerics["cuDNN"].startswith("9.") and numerics["cuBLAS"].startswith("12.")
    assert numerics["TF_CUDNN_WORKSPACE_LIMIT_IN_MB"] == "1024"
    assert numerics["XLA_FLAGS"].index("autotune_level=0") < numerics["XLA_FLAGS"].index("autotune_level=1")


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
def test_a_driver_that_is_only_mounted_as_on_gke_is_found(libraries, tmp_path):
    shutil.copytree(libraries, tmp_path / "nvidia/lib64", symlinks=True)
    script = "import virtualflow, tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
    mount = 'mount --bind "$0" /usr/local && exec "$@"'
    env = {name: value for name, value in os.environ.items() if name not in ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")}
    command = ["unshare", "--mount", "sh", "-c", mount, tmp_path, sys.executable, "-c", script]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.stdout == "1\n", done.stderr


def test_a_worker_whose_library_does_not_load_fails_at_once_with_the_loaders_words(gpu_job, libraries, tmp_path):
    (tmp_path / "libcufft.so.11").write_text("damaged")
    job = gpu_job(1, {"LD_LIBRARY_PATH": f"{tmp_path}:{libraries}"})
    status = job.start(1).finish(code=1)

    failed = status.condition("Failed")
    assert (failed.reason, status.step, status.ledger.next_worker) == ("GpuUnusable", 0, 1)
    assert f"{tmp_path}/libcufft.so.11: file too short" in failed.message


def test_a_script_that_hides_its_gpu_is_told_that_it_trains_on_the_cpu(stand_in):
    script = "import tensorflow as tf, virtualflow as vf; tf.config.set_visible_devices([], 'GPU'); vf.init()"
    assert "hidden this worker's GPU" in stand_in.python(1, "-c", script).stderr


def test_the_doctor_sees_nccl_work_and_that_these_gpus_compute_nothing(stand_in):
    done = stand_in.python(2, "-m", "virtualflow_cli", "doctor")
    assert done.returncode == 1, done.stderr
    for line in (
        "[ok]      devices: 2 x GPU stand-in",
        "[FAILED]  arithmetic on GPU:1: a matrix product is wrong",
        "[ok]      NCCL between processes: 2 workers trained over nccl",
    ):
        assert line in done.stdout, done.stdout
    assert "[ok]      equal bits" not in done.stdout
