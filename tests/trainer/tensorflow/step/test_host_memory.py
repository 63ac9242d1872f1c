import gc

import numpy as np
import pytest

from virtualflow.backends.tensorflow.step import host_memory


@pytest.mark.parametrize("shape", [(0,), (7,), (300_001,), (5000, 64)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_tensor_has_an_arrays_values_and_not_its_memory(shape, dtype):
    array = np.random.default_rng(0).integers(1, 99, shape).astype(dtype)
    expected, tensor = array.copy(), host_memory.as_tensor(array)
    array[:] = 0
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_a_buffer_keeps_its_memory_while_others_come_and_go():
    kept = host_memory.buffer(size := 3_000_001)
    kept[:] = b"a" * size
    gc.collect()
    for _ in range(3):
        host_memory.buffer(size)[:] = b"b" * size
    assert kept == b"a" * size
