import numpy as np
import pytest

from tests.trainer.core.data.sources import Numbers, rows_of
from virtualflow.core.data.indexed import Indexed
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream


def one_pass(source, pass_index, nodes):
    return [row for index in range(source.batches) for row in rows_of(source.read(pass_index, index, nodes), nodes)]


@pytest.mark.parametrize(
    ("shuffle", "orders"),
    [
        (False, [list(range(8))] * 2),
        (True, [[6, 1, 4, 5, 7, 3, 2, 0], [2, 0, 5, 1, 6, 7, 4, 3]]),
        ("batch", [[3, 0, 1, 2, 4, 7, 6, 5], [1, 0, 2, 3, 6, 5, 4, 7]]),
    ],
)
def test_the_order_is_that_of_earlier_releases(shuffle, orders):
    source = Indexed(Numbers(8, in_memory=True), 4, shuffle, Stream((0,)), 2)
    assert [one_pass(source, pass_index, range(2)) for pass_index in range(2)] == orders


@pytest.mark.parametrize("in_memory", [False, True])
def test_each_pass_has_every_example_once_though_the_last_batch_leaves_nodes_empty(in_memory):
    source = Indexed(Numbers(in_memory=in_memory), 16, True, Stream((0,)), 6)
    first, second = (one_pass(source, pass_index, range(6)) for pass_index in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(35))
    assert [source.ends_after(index) for index in range(3)] == [False, False, True]


def test_a_worker_reads_only_its_own_examples_and_joins_late_without_replay():
    source = Indexed(table := Numbers(), 16, False, Stream((0,)), 4)
    batch = source.read(pass_index=7, index=1, nodes=range(2, 3))
    assert not source.ends_after(1)
    assert rows_of(batch, [2]) == [24, 25, 26, 27]
    assert table.read == [24, 25, 26, 27, 34]  # The last is read ahead from the next batch.


def test_a_nodes_draws_do_not_depend_on_the_other_nodes_that_its_worker_has():
    def drawn(nodes):
        return rows_of(Indexed(Numbers(noise=0.5), 16, True, Stream((0,)), 4).read(1, 1, nodes), [2])

    assert drawn(range(4)) == drawn(range(2, 3)) == drawn(range(1))
    assert len(set(np.mod(drawn(range(4)), 1))) == 4


def test_batches_that_are_read_together_are_those_read_one_by_one_without_the_last():
    source = Indexed(Numbers(in_memory=True), 8, True, Stream((0,)), 1)
    [together] = source.read_many(1, 1, most=9)
    assert together.tolist() == [rows_of(source.read(1, index, range(1)), [0]) for index in (1, 2, 3)]


def test_an_empty_table_is_refused():
    with pytest.raises(FatalError, match="no examples"):
        Indexed(Numbers(0), 8, True, Stream((0,)), 1)
