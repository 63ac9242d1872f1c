import gc

import numpy as np
import pytest

from tests.trainer.core.comm.members import assert_members_get_the_bits_of_a_lone_worker
from virtualflow.backends.tensorflow.devices import TensorFlowDevices
from virtualflow.backends.tensorflow.tensors import TensorFlowTensors
from virtualflow.core.backend import Backend
from virtualflow.core.executor import Executor


@pytest.fixture
def backend():
    return Backend(TensorFlowTensors(), TensorFlowDevices(), dict)


@pytest.mark.parametrize("shape", [(0,), (7,), (300_001,), (5000, 64)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_tensor_has_an_arrays_values_and_not_its_memory(shape, dtype):
    array = np.random.default_rng(0).integers(1, 99, shape).astype(dtype)
    expected, tensor = array.copy(), TensorFlowTensors().from_host(array)
    array[:] = 0
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_a_buffer_keeps_its_memory_while_others_come_and_go(backend):
    allocate = Executor(backend).allocate
    kept = allocate(size := 3_000_001)
    kept[:] = b"a" * size
    gc.collect()
    for _ in range(3):
        allocate(size)[:] = b"b" * size
    assert kept == b"a" * size


@pytest.mark.parametrize("engine", ["mesh", "local", "nccl"])
@pytest.mark.parametrize(("counts", "length"), [((1, 1), 2), ((2, 2), 400), ((3, 2), 900), ((1, 5, 2, 7, 3), 613)])
def test_an_exchange_of_tensors_gives_every_member_the_bits_of_a_lone_worker(backend, engine, counts, length):
    assert_members_get_the_bits_of_a_lone_worker(backend, engine, counts, length, seed=length)
