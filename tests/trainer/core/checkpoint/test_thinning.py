import itertools

from virtualflow.core.checkpoint.store import Store, checkpoint_names, read_newest
from virtualflow_api.audit import Rollback
from virtualflow_api.messages import Storage


def write(store, iterations):
    for iteration in iterations:
        store.write({"call": 0, "tick": iteration, "step": iteration, "journal": {"records": []}})


def kept(store):
    return sorted(int(name.split("-")[3]) for name in checkpoint_names(store.folder / "checkpoints"))


def test_as_many_are_kept_as_asked_for_and_their_gaps_grow_with_age(tmp_path):
    write(store := Store(Storage(folder=str(tmp_path), keep=8), 0), range(1, 501))
    iterations = kept(store)
    gaps = [later - earlier for earlier, later in itertools.pairwise(iterations)]
    assert len(iterations) == 8 and iterations[-2:] == [499, 500] and iterations[0] < 400
    assert gaps[0] > 4 * gaps[3] > gaps[-1]


def test_the_newest_that_is_not_past_a_pin_is_never_pruned(tmp_path):
    write(store := Store(Storage(folder=str(tmp_path), keep=2), 0, lambda: [[0, 0, 35]]), range(10, 200, 10))
    assert kept(store) == [30, 180, 190]


def test_what_a_rollback_voids_is_not_resumed_even_if_an_old_worker_writes_it_later(tmp_path):
    write(old := Store(Storage(folder=str(tmp_path), keep=9), 1), [10, 20, 30])
    rollbacks = [Rollback(position=[0, 0, 25], first_worker=2)]
    write(new := Store(Storage(folder=str(tmp_path), keep=9, rollbacks=rollbacks), 2), [28])
    assert kept(new) == [10, 20, 28]
    write(old, [40])
    assert read_newest(new.folder / "checkpoints", print, is_void=new.is_void)["tick"] == 28


def test_the_newest_void_checkpoint_can_be_set_aside_where_no_job_resumes_from_it(tmp_path):
    write(store := Store(Storage(folder=str(tmp_path), keep=9), 1), [10, 20, 30])
    store.discard([Rollback(position=[0, 0, 10], first_worker=2)], spare_newest=True)
    assert kept(store) == [10]
    assert [path.name for path in tmp_path.glob("checkpoints/*.void")] == [
        "call-000000-tick-000000000030-worker-1.vfckpt.void"
    ]
