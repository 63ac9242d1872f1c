"""Loader processes: what they inherit, how their faults show, and when they end."""

import multiprocessing
import os
import signal
import socket
import time

import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

import virtualflow.torch as vf
from testbed.local_job import is_running, wait_for


class Calling:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.function(index)


def test_worker_init_fn_and_worker_info_are_as_in_pytorch():
    def init(number):
        get_worker_info().dataset.function = lambda index: (number, get_worker_info().id, get_worker_info().num_workers)

    loader = vf.DataLoader(Calling(None), 10, num_workers=2, worker_init_fn=init, virtual_nodes=2)
    assert [[int(each[0]) for each in batch.part(1)] for batch in loader] == [[0, 0, 2], [1, 1, 2]] * 2


def test_they_end_with_the_pass_and_a_kept_batch_can_still_be_read():
    loader = vf.DataLoader(Calling(lambda index: (index, os.getpid())), 20, num_workers=2)
    kept = [(batch, int(batch[1][0])) for batch in loader]
    assert not any(is_running(pid) for _, pid in kept)
    assert next(iter(loader))[0].tolist() == list(range(20))


def test_they_hold_none_of_the_workers_sockets_and_outlast_a_signal_to_its_group():
    ours, peers = socket.socketpair()
    batches = iter(vf.DataLoader(Calling(lambda index: os.getpid()), num_workers=1))
    pid = int(next(batches)[0])
    ours.close()
    peers.settimeout(10)
    assert peers.recv(1) == b""
    peers.close()
    os.kill(pid, signal.SIGTERM)
    assert {int(batch[0]) for batch in batches} == {pid}


def test_they_end_with_a_killed_worker_even_in_the_middle_of_an_example():
    def work():
        next(iter(vf.DataLoader(Calling(lambda index: time.sleep(600)), num_workers=2)))[0]

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    wait_for(lambda: len(psutil.Process(worker.pid).children()) == 2, "the loader processes")
    children = psutil.Process(worker.pid).children()
    worker.kill()
    worker.join()
    wait_for(lambda: not any(is_running(child.pid) for child in children), "their end", 30)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda index: {}["absent"], {}, KeyError, "raised in loader process 0"),
        (lambda index: os._exit(3), {}, RuntimeError, "ended with exit code 3"),
        (lambda index: time.sleep(600), {"timeout": 0.05}, RuntimeError, "no batch within timeout=0.05"),
    ],
)
def test_a_fault_in_one_reaches_the_script(function, options, error, message):
    with pytest.raises(error, match=message):
        for batch in vf.DataLoader(Calling(function), num_workers=1, **options):
            batch.whole()


def test_tensors_of_any_type_arrive():
    example = {"half": torch.rand(3, 2).T.bfloat16(), "none": torch.empty(0), "flag": True, "name": "a"}
    for batch in vf.DataLoader([example], num_workers=1):
        assert torch.equal(batch["half"][0], example["half"]) and batch["none"].shape == (1, 0)
        assert batch["flag"].tolist() == [True] and batch["name"] == ["a"]
