import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.cli.in_process import call
from tests.harness.manual import ROOT

pytestmark = pytest.mark.slow

COMMAND = ["--", sys.executable, "train.py"]


def run(home, name, *flags, **env):
    done = call("run", "--dir", name, "--virtual-nodes", 4, *flags, *COMMAND, cwd=home, env=env)
    assert done.returncode == 0, done.stderr
    return home / name


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("replay")
    shutil.copy(Path(__file__).with_name("replayed_script.py"), home / "train.py")
    run(home, "job", "--replicas", 2)
    return home


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_the_report_marks_a_spike_whose_replay_finds_the_row_agrees_with_keras_and_writes_nothing(home, tmp_path):
    assert call("report", home / "job", "-o", tmp_path / "page.html").returncode == 0
    assert f"virtualflow replay {home / 'job'} --step 58<" in (tmp_path / "page.html").read_text()
    before = files(home)
    done = call("replay", home / "job", "--step", 58, "--json", "--save", "saved", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)

    assert files(home) == before
    assert (found["call"], found["fromStep"], found["matchesRecord"]) == (3, 30, True)
    assert max(found["virtualNodes"], key=lambda node: node["loss"])["examples"] == [436, 437, 438, 439]
    batch = np.load(tmp_path / "saved/batch.npz")
    assert batch["examples"].tolist() == list(range(432, 448)) and batch["y"][5] == 40
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model.load_weights(tmp_path / "saved/before.weights.h5")
    nodes = [(node, batch["virtual_node"] == index) for index, node in enumerate(found["virtualNodes"])]
    for figures, rows in [(found, slice(None)), *nodes]:
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(batch["y"][rows], model(batch["x"][rows]))
        gradients = tape.gradient(loss, model.weights)
        assert [figures["loss"], figures["gradientNorm"]] == pytest.approx(
            [float(loss), float(tf.linalg.global_norm(gradients))], 1e-5
        )
        norms = {"net/hidden": tf.linalg.global_norm(gradients[:2]), "net/out": tf.linalg.global_norm(gradients[2:])}
        assert figures["layer"] == max(norms, key=norms.get)


def test_a_replay_from_the_start_of_bare_storage_says_where_it_differs_from_the_record(home, tmp_path):
    for name in ("checkpoints", "steps"):
        shutil.copytree(home / "job" / name, tmp_path / "20300101T000000Z-abcd" / name)
    assert "-- python train.py" in call("replay", tmp_path, "--step", 9).stderr
    done = call("replay", tmp_path, "--step", 9, *COMMAND, cwd=home, env={"CHANGE": "data"})
    assert done.returncode == 1 and "DIFFERS from the job's record from step 7 on, in its data" in done.stdout


@pytest.mark.parametrize(
    ("step", "phrase"), [(0, "count from 1"), (62, "has taken 60 step(s)"), (61, "ends after 60 step(s)")]
)
def test_a_step_that_the_job_has_not_taken_is_refused(home, step, phrase):
    done = call("replay", home / "job", "--step", step)
    assert done.returncode == 2 and phrase in done.stderr


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ("data", ["part at step 7.", "data: the batches differ", "settings: train data's inputs"]),
        ("variable", ["part at step 41.", "1 of 5 watched variables differ before the step: net/hidden/bias."]),
        pytest.param(
            "settings", ["part at step 1.", "settings: optimizer", "sgd/learning_rate"], marks=pytest.mark.slow
        ),
    ],
)
def test_diff_finds_the_first_step_and_the_cause(home, tmp_path, change, phrases):
    shutil.copy(home / "train.py", tmp_path)
    done = call("diff", home / "job", run(tmp_path, "other", CHANGE=change))
    assert done.returncode == 1 and all(phrase in done.stdout for phrase in phrases), done.stdout
    assert len(done.stdout.splitlines()) == 4 + (change != "variable")


def test_other_numerics_are_named(home, tmp_path):
    env = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    done = call("replay", home / "job", "--step", 31, env=env)
    assert done.returncode == 0 and "numerics differ from the job's in: TF_ENABLE_ONEDNN_OPTS" in done.stdout


def test_the_manuals_example_leads_from_a_spike_to_a_damaged_image(tmp_path):
    shutil.copy(ROOT / "examples/spike/train.py", tmp_path)
    folder = run(tmp_path, "digits", "--virtual-nodes", 8)
    call("report", folder, "-o", tmp_path / "page.html")
    step = (tmp_path / "page.html").read_text().partition(" --step ")[2].partition("<")[0]
    nodes = json.loads(call("replay", folder, "--step", step, "--json").stdout)["virtualNodes"]
    assert {1203, 1441, 1688} & set(max(nodes, key=lambda node: node["gradientNorm"])["examples"])


def test_a_replay_passes_over_a_checkpoint_whose_weights_are_damaged(home, tmp_path):
    shutil.copytree(home / "job", tmp_path / "job")
    [path] = (tmp_path / "job/checkpoints").glob("call-000002-*")
    data = bytearray(path.read_bytes())
    data[data.index(b"buffers/0") + 40] ^= 1
    path.write_bytes(data)

    done = call("replay", tmp_path / "job", "--step", 58, "--json")
    assert done.returncode == 0 and f"Passing over {path.name}" in done.stderr, done.stderr
    assert (json.loads(done.stdout)["fromStep"], json.loads(done.stdout)["matchesRecord"]) == (0, True)


def test_export_and_output_copy_the_results_of_the_same_job(home, tmp_path):
    exported = call("export", home / "job", "-o", "model.weights.h5", cwd=tmp_path)
    assert exported.stdout == "Wrote the weights at step 60 to model.weights.h5\n", exported.stderr
    assert (tmp_path / "model.weights.h5").exists()

    assert call("output", home / "job", "-o", "files", cwd=tmp_path).returncode == 0
    assert (tmp_path / "files/log.csv").read_bytes() == (home / "job/output/log.csv").read_bytes()
