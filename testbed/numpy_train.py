"""train.py's twin on the NumPy back end, which starts in a fraction of the time. Tests steer both by the same files.

Fault tests of the core use it. It prints each epoch's digest, and without --epochs it trains while `slow` exists.
"""

import argparse
import hashlib
import os
import time
from functools import partial

import faults
import numpy as np
from numpy_training.backend import numpy_backend
from numpy_training.stand_in_gpu import StandInGpu

from virtualflow.core import folders, runtime
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.task import StepRecord, Task
from virtualflow_api.messages import Progress

# An epoch has five batches of 40 and one of 3, which leaves some virtual nodes empty.
EXAMPLES, BATCH_SIZE, STEPS_PER_EPOCH = 203, 40, 6
FEATURES, OUTPUTS = 576, 192  # The gradient is long enough for the exchange to scatter it.
random = np.random.default_rng(0)
X, Y = (random.normal(size=(EXAMPLES, width)).astype(np.float32) for width in (FEATURES, OUTPUTS))


class Model:
    """A linear model with dropout and momentum, and the losses of the steps so far."""

    def __init__(self):
        self.weights, self.momentum = np.zeros((2, FEATURES, OUTPUTS), np.float32)
        self.losses, self.stopped = [], False

    def save(self):
        return {"arrays": np.stack([self.weights, self.momentum]), "losses": [*self.losses], "stopped": self.stopped}

    def load(self, saved):
        self.weights, self.momentum = np.array(saved["arrays"])
        self.losses, self.stopped = [*saved["losses"]], saved["stopped"]

    def digest(self):
        return hashlib.sha256(self.weights.tobytes() + self.momentum.tobytes()).hexdigest()


class Fit(Task):
    def __init__(self, model, epochs, virtual_nodes):
        self.model = self.trained_model = model
        self.epochs, self.virtual_nodes = epochs, virtual_nodes
        self.records = []
        self.fingerprint, self.parts = {"call": "fit"}, {"model": model}

    @property
    def step(self):
        return len(self.model.losses)

    @property
    def done(self):
        return self.step >= self.epochs * STEPS_PER_EPOCH if self.epochs else self.model.stopped

    @property
    def progress(self):
        metrics = {"loss": self.model.losses[-1]} if self.step else {}
        total = (self.epochs or 10**6) * STEPS_PER_EPOCH
        digest = self.model.digest() if self.done else None
        return Progress(step=self.step, total_steps=total, metrics=metrics, digest=digest)

    def prepare(self, ahead):
        faults.note("trace", None)

    def take_step_records(self):
        records, self.records = self.records, []
        return records

    def dry_run(self):
        self.compute(0, 0)

    def compute(self, step, node):
        if "UNEVEN" in os.environ:
            faults.wait_as_told()
        epoch, batch = divmod(step, STEPS_PER_EPOCH)
        rows = np.random.default_rng(epoch).permutation(EXAMPLES)[batch * BATCH_SIZE : (batch + 1) * BATCH_SIZE]
        rows = rows[node_examples(len(rows), self.virtual_nodes, node)]
        x = X[rows] * (np.random.default_rng([step, node]).random((len(rows), FEATURES)) > 0.3)
        # Unlike a matrix product, einsum starts no threads, which would spin on a busy machine.
        error = np.einsum("rf,fo->ro", x, self.model.weights) - Y[rows]
        return [np.append(np.einsum("rf,ro->fo", x, error), np.square(error).sum())]

    def advance(self, group):
        model, wants_to_stop = self.model, not (faults.CONTROL / "slow").exists()
        total = group.sum(partial(self.compute, self.step), [wants_to_stop])
        mean = total.sums[0] / np.float32(BATCH_SIZE)
        model.momentum = np.float32(0.5) * model.momentum + mean[:-1].reshape(FEATURES, OUTPUTS)
        model.weights = model.weights - np.float32(0.001) * model.momentum
        model.losses.append(float(mean[-1]))
        self.records.append(StepRecord(self.step, model.losses[-1], 1.0, 0, 0, []))
        if self.step % STEPS_PER_EPOCH == 0:
            model.stopped = any(vote for [vote] in total.words)
            print(model.digest(), model.losses[-1])
        after_step(self.step)


def after_step(step):
    faults.note("step", step)
    faults.reach("step")
    if (faults.CONTROL / "slow").exists():
        time.sleep(0.06)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.add_argument("--virtual-nodes", type=int, default=8)
arguments = parser.parse_args()

backend = numpy_backend(StandInGpu() if "ON_STAND_IN" in os.environ else None)
running = runtime.start(backend, seed=0, worker=runtime.find_worker(exact=True))
faults.install()
model = Model()
running.run(Fit(model, arguments.epochs, arguments.virtual_nodes), arguments.virtual_nodes)
faults.note("result", {"digest": model.digest(), "loss": model.losses[STEPS_PER_EPOCH - 1 :: STEPS_PER_EPOCH]})
if runtime.is_chief():
    while (faults.CONTROL / "linger").exists():
        time.sleep(0.05)
    faults.reach("save")
    (folders.output_dir() / "digest.txt").write_text(model.digest())
