import numpy as np

from tests.trainer.core.data.sources import Numbers
from virtualflow.core.data import checksums


def test_of_a_huge_array_only_a_sample_is_read():
    class Huge:
        shape, dtype, read = (10**9, 100), np.float32, 0

        def __getitem__(self, rows):
            self.read += len(rows)
            return np.zeros((len(rows), 100), np.float32)

    checksums.checksum_of_array(huge := Huge(), range(10**9))
    assert checksums.SAMPLED_ROWS <= huge.read < 2 * checksums.SAMPLED_ROWS


def test_of_a_table_only_a_sample_from_all_over_it_is_read():
    table = Numbers(10**6, noise=0.5)
    assert table.checksums() == Numbers(10**6, noise=0.5).checksums() != Numbers(10**6).checksums()
    assert len(table.read) < 300 and max(table.read) == 10**6 - 1
