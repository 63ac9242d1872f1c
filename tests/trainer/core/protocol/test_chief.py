import pytest

from tests.trainer.core.protocol.builders import desired, record
from virtualflow.core.protocol.chief import ChiefDuty
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.lifecycle import Lifecycle

ME, OTHER, LOST = 1, 2, 3


def after_one_call(chief, **notes):
    journal = Journal()
    journal.append(record(chief=chief))
    journal.note(**notes)
    return ChiefDuty(journal), journal


def life(members=(ME, OTHER), **rest):
    return Lifecycle(ME, has_storage=True, desired=desired(1, members, **rest))


@pytest.mark.parametrize(
    ("script_section", "chief", "performed", "now", "ours"),
    [
        pytest.param(1, ME, [], life([OTHER, ME]), True, id="we were chief"),
        pytest.param(1, OTHER, [], life([ME, OTHER]), False, id="we have become chief since"),
        pytest.param(1, LOST, [], life(acting_chief=ME), True, id="we stand in for a lost chief"),
        pytest.param(1, LOST, [], life(acting_chief=OTHER), False, id="another stands in"),
        pytest.param(1, OTHER, [], life(acting_chief=ME), False, id="the chief is a member"),
        pytest.param(1, OTHER, [], life([ME], leavers=[OTHER], acting_chief=ME), False, id="the chief is a leaver"),
        pytest.param(1, LOST, [1], life(acting_chief=ME), False, id="it has been performed"),
        pytest.param(1, None, [], life(acting_chief=ME), True, id="the call is from a checkpoint"),
        pytest.param(0, OTHER, [], life(acting_chief=ME), True, id="the first goes to the stand-in"),
        pytest.param(0, ME, [], Lifecycle(ME, has_storage=True), False, id="no desired state yet"),
    ],
)
def test_a_section_belongs_to_the_last_calls_chief_or_else_to_the_stand_in(script_section, chief, performed, now, ours):
    duty, journal = after_one_call(chief, performed=performed)

    assert duty.ends_as_chief(script_section, now) == ours
    assert not journal.skipped, "a section in which the script never asks has no chief-only code"
    assert duty.is_chief(script_section, now) == ours
    assert journal.skipped == (set() if ours else {script_section})


@pytest.mark.parametrize(("first", "then"), [(ME, OTHER), (OTHER, ME)])
def test_the_answer_changes_only_with_the_section(first, then):
    duty, journal = after_one_call(LOST)
    answer, later = duty.is_chief(1, life(acting_chief=first)), life(acting_chief=then)

    assert duty.is_chief(1, later) == duty.ends_as_chief(1, later) == answer == (first == ME)
    journal.append(record(chief=LOST))
    assert duty.has_decided(1) and not duty.has_decided(2)
    assert duty.is_chief(2, later) != answer


@pytest.mark.parametrize(
    ("chief", "notes", "acting_chief", "completes"),
    [
        pytest.param(ME, {}, None, True, id="the chief"),
        pytest.param(ME, {"skipped": [1]}, None, True, id="others have skipped the last section"),
        pytest.param(ME, {"skipped": [0]}, None, False, id="an earlier section is owed"),
        pytest.param(OTHER, {}, None, False, id="another member"),
        pytest.param(LOST, {}, ME, True, id="the stand-in"),
        pytest.param(OTHER, {"skipped": [0], "performed": [0, 1]}, ME, True, id="the stand-in for an earlier section"),
        pytest.param(OTHER, {"performed": [0, 1]}, None, False, id="a bystander"),
    ],
)
def test_the_job_completes_only_when_all_chief_only_code_has_run(chief, notes, acting_chief, completes):
    duty, _ = after_one_call(chief, **notes)

    assert duty.completes_job(1, life(acting_chief=acting_chief)) == completes
