"""Repeats the VirtualFlow paper's first experiment on Fashion-MNIST: the same hyperparameters on 1 to 8 workers.

    python -m benchmarks.reproducibility

VirtualFlow runs as real worker processes. Plain data parallelism gives each worker 32 examples, so its batch grows with
the workers; it is run as `model.fit` on that batch, which is the same mathematics for a model without batch norm.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testbed.local_job import LocalJob

ROOT = Path(__file__).parents[1]
WORKERS = (1, 2, 4, 8)
PER_WORKER, EPOCHS, LEARNING_RATE = 32, 3, 0.1


def build_model():
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Flatten(), keras.layers.Rescaling(1 / 255), keras.layers.Dense(128, "relu")]
    model = keras.Sequential([keras.Input((28, 28)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.SGD(LEARNING_RATE, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def train(how: str) -> None:
    import keras

    import virtualflow as vf

    vf.init(seed=0)
    control = Path(os.environ["CONTROL"])
    training, test = runpy.run_path(str(ROOT / "examples/fashion-mnist/train.py"))["load_data"]()
    options = {"epochs": EPOCHS, "validation_data": test, "validation_batch_size": 2000, "verbose": 0}

    def result(history):
        return {"accuracy": history.history["val_accuracy"], "digest": vf.digest(history.model)}

    if how == "plain":
        results = {n: result(build_model().fit(*training, batch_size=PER_WORKER * n, **options)) for n in WORKERS}
        (control / "result.json").write_text(json.dumps(results))
        return

    model = build_model()

    class AwaitWorkers(keras.callbacks.Callback):
        """Slows a prediction down, and ends it once the benchmark says that all workers have joined."""

        def on_predict_batch_end(self, batch, logs=None):
            time.sleep(0.2)
            model.stop_predicting = not (control / "slow").exists()

    # A job starts with its first worker. This idles until all have joined, so that they take every training step.
    vf.predict(model, training[0], batch_size=8, callbacks=[AwaitWorkers()], verbose=0)
    history = vf.fit(model, *training, batch_size=PER_WORKER * max(WORKERS), **options)
    if vf.is_chief():
        (control / "result.json").write_text(json.dumps(result(history)))


def run_elastic(folder: Path, workers: int) -> dict:
    job = LocalJob(folder, __file__, ["--train", "elastic"], max(WORKERS), env={"PYTHONPATH": str(ROOT)})
    try:
        job.start(workers).wait_training(workers, steps=0)
        job.finish()
    finally:
        job.destroy()
    return json.loads((job.control / "result.json").read_text())


def run_plain(folder: Path) -> dict:
    command = [sys.executable, "-m", "benchmarks.reproducibility", "--train", "plain"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CONTROL": str(folder)}, check=True)
    return {int(workers): result for workers, result in json.loads((folder / "result.json").read_text()).items()}


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (title, runs) in zip(panels, results.items(), strict=True):
        for (workers, run), size in zip(runs.items(), (16, 12, 8, 4), strict=True):
            percent = [100 * accuracy for accuracy in run["accuracy"]]
            panel.plot(range(1, EPOCHS + 1), percent, marker="o", markersize=size, label=str(workers))
        panel.set(title=title, xlabel="epoch", xticks=range(1, EPOCHS + 1))
    panels[0].set_ylabel("test accuracy (%)")
    panels[0].legend(title="workers", ncols=4, loc="lower center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/images/reproducibility.png")
    parser.add_argument("--train", choices=["elastic", "plain"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.train)
    with tempfile.TemporaryDirectory() as folder:
        elastic = {workers: run_elastic(Path(folder, str(workers)), workers) for workers in WORKERS}
        results = {"VirtualFlow": elastic, "Plain data parallelism": run_plain(Path(folder))}
    for title, runs in results.items():
        for workers, run in runs.items():
            print(f"{title}, {workers} workers: test accuracy {run['accuracy'][-1]:.4f}, digest {run['digest'][:12]}")
    plot(results, args.plot)
    if len({run["digest"] for run in elastic.values()}) > 1:
        sys.exit("VirtualFlow's digests differ.")


if __name__ == "__main__":
    main()
