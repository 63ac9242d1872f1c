"""Checkpoints that earlier releases wrote still resume and export."""

import ast
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from testbed.local_job import STARTUP
from virtualflow.core.checkpoint import format
from virtualflow_cli.main import main

pytestmark = pytest.mark.versions

SCRIPT = Path(__file__).with_name("format-1") / "train.py"
# The script had these losses when the releases that wrote the checkpoints ran it undisturbed.
LOSSES = [3.147517, 1.704356, 1.650965, 1.689558]
NORMS_OF_THOSE_RELEASES = """
import sys

if sys.orig_argv[1].endswith("train.py"):
    from virtualflow.backends.tensorflow.keras.tracing import known_layers

    known_layers.FEW_ROWS = 1
"""


@pytest.fixture(params=[1, 2, 3])
def checkpoint(request):
    [path] = Path(__file__).with_name(f"format-{request.param}").glob("*.vfckpt")
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read(format.MANIFEST))["format"] == request.param
    return path


@pytest.mark.slow
def test_a_checkpoint_of_each_format_resumes_in_the_middle_of_a_second_fit(local_job, checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STARTUP.read_text() + NORMS_OF_THOSE_RELEASES)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    job = local_job(script=SCRIPT, virtual_nodes=2, env={"PYTHONPATH": path})
    (job.folder.path / "checkpoints").mkdir(parents=True)
    shutil.copy(checkpoint, job.folder.path / "checkpoints")

    assert job.start(1).finish().step == 20
    result = ast.literal_eval((job.path / "result.txt").read_text())
    assert result["steps"] == list(range(14, 21))
    np.testing.assert_allclose(result["losses"], LOSSES, rtol=1e-4)


def test_a_checkpoint_of_each_format_exports_the_weights_that_its_script_had(tmp_path, checkpoint, capsys):
    assert main(["export", str(checkpoint), "-o", str(tmp_path / "model.weights.h5")]) == 0
    assert "at step 13" in capsys.readouterr().out
    hidden = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(1)])
    model.load_weights(tmp_path / "model.weights.h5")

    weights = np.load(checkpoint.with_name("weights.npz")).values()
    for loaded, expected in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(loaded, expected)


@pytest.mark.slow
def test_a_checkpoint_that_names_frozen_weights_resumes_and_exports(local_job, tmp_path, capsys):
    stored = Path(__file__).with_name("format-4")
    job = local_job(script=stored / "train.py", virtual_nodes=2)
    shutil.copytree(stored, job.folder.path / "checkpoints", ignore=shutil.ignore_patterns("*.py"))
    job.start(1).finish()
    result = ast.literal_eval((job.path / "result.txt").read_text())
    assert result["steps"] == list(range(4, 11))
    np.testing.assert_allclose(result["losses"], [2.505054, 2.937934], rtol=1e-4)

    assert main(["export", *map(str, stored.glob("*.vfckpt")), "-o", str(tmp_path / "model.weights.h5")]) == 0
    assert "at step 3" in capsys.readouterr().out
    model = keras.Sequential([keras.Input((128,)), keras.layers.Dense(128, trainable=False), keras.layers.Dense(1)])
    model.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(model.layers[0].kernel, np.eye(128))


@pytest.mark.slow
def test_a_checkpoint_after_a_caught_error_and_a_callbacks_compile_resumes(local_job):
    stored = Path(__file__).with_name("format-5")
    job = local_job(script=stored / "train.py", virtual_nodes=2)
    shutil.copytree(stored, job.folder.path / "checkpoints", ignore=shutil.ignore_patterns("*.py"))
    job.start(1).finish()
    result = ast.literal_eval((job.path / "result.txt").read_text())
    assert (result["caught"], result["steps"]) == ("pruned", [3, 4, 5, 6, 7, 1, 2, 3, 4, 5])
    np.testing.assert_allclose(result["losses"], [0.666024, 0.102217], rtol=1e-4)
