import signal
import subprocess
import sys

import pytest
import tensorflow as tf

from virtualflow.core.data.file_caches import own_cache

CLAIM = (
    "import sys; from virtualflow.core.data.file_caches import own_cache\n"
    "print(own_cache(sys.argv[1], 0), flush=True); input()"
)


def numbers(name):
    return tf.data.Dataset.range(5).cache(name)


def test_workers_get_names_of_their_own_and_clear_what_a_killed_one_left(tmp_path):
    name = str(tmp_path / "features")
    with subprocess.Popen([sys.executable, "-c", CLAIM, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline().decode().strip() == name
        (tmp_path / "features_0.lockfile").touch()
        with pytest.raises(tf.errors.AlreadyExistsError):
            list(numbers(name))

        assert own_cache(name, 1) == f"{name}.copy-1"
        assert list(numbers(own_cache(name, 1))) == list(range(5))
        other.kill()
    assert other.returncode == -signal.SIGKILL

    assert own_cache(name, 2) == name
    assert list(numbers(name)) == list(range(5))
    assert own_cache(name, 3) == name and (tmp_path / "features.index").exists()
