"""A newcomer gets to the job's data position, by saved state where it can and otherwise by replay."""

import itertools

import numpy as np
import pytest

from tests.trainer.core.data.sources import Numbers, OneArray, rows_of
from virtualflow.core import codec
from virtualflow.core.data.cursor import DataCursor, SkippedCalls
from virtualflow.core.data.indexed import Indexed
from virtualflow.core.data.iterable import IterableReader
from virtualflow.core.data.sequential import Sequential
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream

NODES = range(2)


class Epochs:
    """Has three batches a pass, which depend on the number of passes so far and on `numpy.random`."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return (self.passes + index + np.random.uniform(size=4) for index in range(3))


class Counter:
    """An endless iterator whose state can be saved."""

    count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return np.arange(4) + self.count

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def sequential(data):
    return Sequential(IterableReader(data, OneArray(), Stream((0,)), len(NODES)))


def opened(source, warnings=None, skipped=None):
    def warn(reason, message):
        warnings.append(f"{reason}: {message}")

    return DataCursor({"train": source}, skipped or SkippedCalls(), warn)


def take(cursor, count):
    batches = []
    for _ in range(count):
        batches.append(rows_of(cursor.read("train", NODES), NODES))
        cursor.consume("train")
    return batches


def saved(cursor, moment="copy"):
    return codec.from_bytes(codec.to_bytes(cursor.save(moment)))


@pytest.mark.parametrize("steps", [1, 3, 7])
@pytest.mark.parametrize(
    ("make", "replays"),
    [
        (lambda: Indexed(Numbers(11, noise=0.5), 4, True, Stream((0,)), 2), False),
        (lambda: sequential(Counter()), False),
        (lambda: sequential(Epochs()), True),
    ],
    ids=["indexed", "with saved state", "without"],
)
def test_a_newcomer_goes_on_with_the_same_batches(make, replays, steps):
    take(cursor := opened(make()), steps)
    (newcomer := opened(make(), warnings := [])).load(saved(cursor))
    assert take(newcomer, 5) == take(cursor, 5)
    cause = f"discards {steps} batches to catch up with the job's train data: the state of a Epochs cannot be saved."
    assert warnings == [f"DataReplayed: This worker reads and {cause}"] * replays


def test_a_saved_position_has_the_keys_of_earlier_releases():
    take(cursor := opened(sequential(Counter())), 2)
    position = saved(cursor)
    assert position.keys() == {"at", "ended", "marks"} and position["at"] == {"train": (0, 2)}
    keys = {"turn", "index", "order", "obstacle", "lasting", "position", "ahead", "start"}
    assert position["marks"]["train"].keys() == keys


def test_a_step_that_is_repeated_reads_the_same_batch():
    cursor = opened(sequential(Epochs()))
    assert rows_of(cursor.read("train", NODES), NODES) == take(cursor, 1)[0] != take(cursor, 1)[0]


def test_catching_up_ends_when_the_gap_stops_narrowing():
    cursor, gaps = opened(sequential(Epochs())), iter([8, 4, 4, 1])

    def ahead():
        take(cursor, next(gaps))
        return saved(cursor, "iteration")

    (newcomer := opened(sequential(Epochs()), [])).catch_up(ahead)
    assert list(gaps) == [1]
    newcomer.load(saved(cursor))
    assert take(newcomer, 2) == take(cursor, 2)


def test_a_skipped_calls_data_is_replayed_only_when_a_later_call_needs_it():
    take(cursor := opened(sequential(theirs := Epochs())), 7)
    final = saved(cursor, "end")
    opened(sequential(ours := Epochs()), [], skipped := SkippedCalls()).close(final)
    assert ours.passes == 1
    skipped.catch_up()
    assert ours.passes == theirs.passes == 3


def test_a_generator_that_runs_out_is_named():
    cursor = opened(sequential(itertools.repeat(np.zeros(4), 2)))
    with pytest.raises(FatalError, match="no batch 0 in pass 2"):
        take(cursor, 3)
