"""The NumPy script as a worker on TCP. It notes its gradients and its orders, and waits at step 5 while told to."""

import os
import time
from pathlib import Path

import numpy as np

from testbed.numpy_training import backend, script
from virtualflow.core.comm.encryption import TAG_BYTES, Cipher
from virtualflow.core.worker.operator_link import OperatorLink
from virtualflow.core.worker.worker import ElasticWorker

CONTROL = Path(os.environ["CONTROL"])
if os.environ["IN_THE_CLEAR"]:
    Cipher.encrypt = lambda self, nonce, header, data, target: np.copyto(
        np.asarray(target)[:-TAG_BYTES], memoryview(data)
    )
    Cipher.decrypt = lambda self, nonce, header, data, target: np.copyto(np.asarray(target), data[:-TAG_BYTES])

worker = ElasticWorker.from_environment()
accept = OperatorLink.accept


def note(kind, text):
    with (CONTROL / kind).open("a") as file:
        print(text, file=file)


def work():
    while worker.progress.step == 5 and (CONTROL / "wait").exists():
        time.sleep(0.02)


def device(gradient):
    note("gradients", gradient.tobytes().hex())
    return gradient


OperatorLink.accept = lambda link, desired: (note("orders", desired.membership.number), accept(link, desired))
backend.start(worker)
script.train(worker, worker.config.virtual_nodes, work, lambda name, saved: None, device)
