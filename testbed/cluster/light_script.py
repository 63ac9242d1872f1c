"""A NumPy model in place of paced_script.py's, for tests that start many workers. The same annotations steer it.

With --notes, it adds a line to a file in its output for each piece of work.
"""

import sys
import time

from testbed.cluster.paced_script import annotated
from testbed.numpy_training import backend
from testbed.numpy_training.script import Alone
from testbed.numpy_training.tasks import STEPS_PER_EPOCH, Fit, LinearModel, flipped, sound
from virtualflow.core.worker.worker import ElasticWorker

EPOCHS, VIRTUAL_NODES = 300, 8
STEPS = EPOCHS * STEPS_PER_EPOCH


def train(runner, work, device=sound):
    runner.run(Fit(model := LinearModel(), EPOCHS, 0.01, VIRTUAL_NODES, work, device))
    return model.digest


def undisturbed_digest():
    return train(Alone(VIRTUAL_NODES), lambda: None)


if __name__ == "__main__":
    while annotated("hold"):
        time.sleep(0.1)
    backend.start(worker := ElasticWorker.from_environment())

    def device(gradient):
        return flipped(gradient) if annotated("faulty") else gradient

    notes = worker.open_output() / "steps.txt" if "--notes" in sys.argv else None

    def work():
        if notes:
            with notes.open("a") as file:
                print(worker.progress.step, file=file)
        if not annotated("hurry"):
            time.sleep(0.05 if worker.progress.step < 1000 else 0.5)

    digest = train(worker, work, device)
    if worker.is_chief():
        (worker.open_output() / "digest.txt").write_text(digest)
