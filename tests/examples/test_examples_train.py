"""Each example, at a small size, with the virtual nodes and the batch of its manifest."""

import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import yaml

import virtualflow as vf
from virtualflow.core import runtime
from virtualflow_api.job import Job

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    labels = np.arange(70, dtype="uint8") % 10
    stripes = np.broadcast_to(255 * (np.arange(28)[:, None] // 3 == labels[:, None, None]), (70, 28, 28)).astype(
        "uint8"
    )
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: [(stripes, labels)] * 2)
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        spec = Job.model_validate(yaml.safe_load((EXAMPLES / name / "job.yaml").read_text())).spec

        init = vf.init

        def init_as_a_job(seed):
            init(seed)
            runtime.current().virtual_nodes = spec.virtual_nodes
            runtime.current().global_batch_size = spec.global_batch_size

        monkeypatch.setattr(vf, "init", init_as_a_job)
        monkeypatch.setattr(sys, "argv", ["train.py", "--epochs", "3", *arguments])
        losses = runpy.run_path(str(EXAMPLES / name / "train.py"))["history"].history["loss"]
        assert losses[-1] < losses[0]
        return [path.name for path in (tmp_path / "output").iterdir()]

    return run


@pytest.mark.slow
def test_the_cnn_learns_from_tfrecords(run_example):
    assert run_example("tfrecords") == ["model.keras"]


@pytest.mark.slow
def test_the_language_model_learns_from_real_text(run_example):
    assert run_example("language-model", "--sentences", "70", "--blocks", "1") == ["model.weights.h5"]


def test_the_autoencoder_learns(run_example):
    assert run_example("vae") == ["decoder.keras"]


def need(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned(run_example, capsys):
    need("timm/resnet18.a1_in1k")
    assert run_example("fine-tuning", "--size", "32", "--epochs", "2") == ["best.weights.h5"]
    assert "test accuracy" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--int8", "--epochs", "8"]], ids=["float32", "int8"])
def test_a_pretrained_language_model_learns_through_lora(run_example, flags):
    need("distilbert/distilgpt2")
    assert run_example("lora", "--sentences", "4", *flags) == ["manual.lora.h5"]
