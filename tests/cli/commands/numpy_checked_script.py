"""A NumPy script for `virtualflow check`. $MISTAKE names a mistake to make."""

import os
import random

from testbed.numpy_training import backend
from testbed.numpy_training.tasks import Fit, LinearModel
from virtualflow.core.worker.worker import ElasticWorker

MISTAKE = os.environ["MISTAKE"]


class ObservedFit(Fit):
    def observe(self):
        hashes = {"the weights": model.digest, "the process": str(os.getpid()) if self.data_position == 1 else None}
        return hashes | ({"the worker's number": str(worker.config.id)} if MISTAKE == "local state" else {})


worker, model = ElasticWorker.from_environment(), LinearModel()
backend.start(worker)
if MISTAKE == "no seed":
    model.weights += random.random()
worker.run(ObservedFit(model, 2, 0.1, worker.config.virtual_nodes, lambda: None))
