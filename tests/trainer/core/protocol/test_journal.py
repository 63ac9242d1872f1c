import numpy as np
import pytest

from tests.trainer.core.protocol.builders import record
from virtualflow.core import codec
from virtualflow.core.protocol.journal import SMALL_PART_BYTES, Journal


def journal_of(*records, **notes):
    journal = Journal()
    journal.note(**notes)
    for each in records:
        journal.append(each)
    return journal


@pytest.mark.parametrize(
    ("trained_models", "notes", "kept"),
    [
        ([0, 0, 0], {}, [2]),
        ([0, 1, 0], {}, [1, 2]),
        ([0, None], {}, [0]),
        ([0, 0, 0], {"skipped": [1]}, [0, 2]),
        ([0, 0, 0], {"skipped": [1], "performed": [1]}, [2]),
    ],
    ids=["one model", "two models", "a call that changes none", "an owed section", "a performed section"],
)
def test_it_keeps_each_models_last_state_and_those_that_owed_sections_begin_with(trained_models, notes, kept):
    journal = journal_of(
        *(record(trained_model, result=call) for call, trained_model in enumerate(trained_models)), **notes
    )

    assert [call for call, each in enumerate(journal.records) if each.parts] == kept
    assert [each.result for each in journal.records] == list(range(len(trained_models)))


def test_progress_is_that_of_the_last_finished_call():
    journal = journal_of(record(step=5), record(step=8))

    assert (Journal().progress.step, journal.progress.step) == (0, 8)
    assert journal.has_finished(1) and not journal.has_finished(2)


@pytest.mark.parametrize(
    ("known", "since", "after"),
    [(0, 0, 3), (1, 1, 3), (2, 0, 3), (3, 1, 3), (1, 2, 1)],
    ids=["all", "the rest", "overlapping", "nothing new", "after a gap"],
)
def test_a_page_adds_only_the_records_that_come_next(known, since, after):
    records = [record(trained_model=call, result=call) for call in range(3)]
    journal = journal_of(*records[:known])

    journal.merge_page(journal_of(*records).page(since))

    assert journal.records == records[:after]


def test_a_page_brings_the_state_that_an_owed_section_needs():
    journal = Journal()
    journal.merge_page(journal_of(record(step=5), record(step=8), skipped=[1]).page())

    assert [each.parts for each in journal.records] == [{"model": 5}, {"model": 8}]


def test_summaries_add_up_however_often_they_are_merged():
    cpu, gpu = {"GPU": ""}, {"GPU": "A100"}
    journal = journal_of(performed=[0], skipped=[1, 2], numerics=[cpu])
    theirs = journal_of(performed=[2], skipped=[0, 3], numerics=[gpu, cpu]).summary()

    for _ in range(2):
        journal.merge_summary(theirs)
        assert (journal.owed, journal.numerics) == ({1, 3}, [cpu, gpu])


def test_a_page_that_is_being_sent_does_not_change_with_the_journal():
    journal = journal_of(record(step=5))
    page = journal.page()

    journal.append(record(step=8))
    journal.note(performed=[0], numerics=[{"GPU": ""}])

    assert page == journal_of(record(step=5)).page() != journal.page()


def test_only_the_last_record_keeps_large_parts_of_the_script():
    parts = {"small": 1, "large": np.zeros(SMALL_PART_BYTES)}
    journal = journal_of(*(record(None).model_copy(update={"script_parts": parts}) for _ in range(3)))

    assert [list(each.script_parts) for each in journal.records] == [["small"], ["small"], ["small", "large"]]


def test_what_a_peer_has_archived_is_dropped_here_too_and_forgotten_once_a_later_call_trains_its_model():
    theirs, ours = journal_of(record(result=7)), journal_of(record(result=7))
    theirs.note_archived({0: {"result": "r", "parts": "p"}})

    ours.merge_summary(theirs.summary())
    [first] = ours.records
    assert (first.result, first.parts, first.has_parts) == (None, None, True)

    ours.append(record())
    ours.merge_summary(theirs.summary())
    assert (ours.records[0].archived, ours.records[0].has_parts) == ({"result": "r"}, False)


def test_a_peer_learns_at_the_next_call_of_all_that_one_checkpoint_has_archived():
    theirs, ours = (journal_of(*(record(None, result=call) for call in range(100))) for _ in range(2))
    for call in range(100):
        theirs.note_archived({call: {"result": "r"}})
    theirs.append(record())

    ours.merge_summary(theirs.summary())

    assert [each.result for each in ours.records] == [None] * 100


def test_a_later_generation_voids_what_an_earlier_one_noted_in_whichever_order_they_meet():
    notes = {"performed": [0, 1, 2], "skipped": [2], "released": [0]}
    earlier, later = journal_of(**notes), journal_of(**notes)
    later.start_generation(1, last_script_section=0)

    later.merge_summary(earlier.summary())
    earlier.merge_summary(later.summary())

    for journal in (earlier, later):
        assert (journal.generation, journal.performed, journal.skipped, journal.released) == (1, {0}, set(), set())


def test_a_summary_does_not_grow_with_the_calls():
    def summary_after(calls):
        journal = journal_of(*map(record, range(calls)), performed=set(range(calls)) - {5, 7}, skipped=range(calls))
        journal.note_archived({call: {"result": "r"} for call in range(calls)})
        for _ in range(2):
            journal.append(record())
        (other := Journal()).merge_summary(journal.summary())
        assert (other.performed, other.owed) == (journal.performed, {5, 7})
        return journal.summary().to_tree()

    assert len(list(codec.leaves(summary_after(1000)))) == len(list(codec.leaves(summary_after(100))))


def test_the_stored_journal_follows_every_change_of_its_records_and_a_copy_does_not():
    journal = journal_of(record(step=5, result=1))
    before = journal.to_tree()

    journal.append(record(step=8))
    journal.note_archived({0: {"result": "r"}})

    assert journal.to_tree() == journal.page().to_tree()
    assert before == journal_of(record(step=5, result=1)).page().to_tree()
