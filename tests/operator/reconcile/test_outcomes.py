import json

import pytest

from virtualflow.core.host.process import outcome_of
from virtualflow_api.history import Spike
from virtualflow_api.messages import MAX_METRICS, Outcome, Progress, Verdict
from virtualflow_operator.reconcile.outcomes import read_outcome

METRICS = {f"métric_{number}e1": -1.25e-7 * number for number in range(MAX_METRICS)}
PROGRESS = Progress(step=123456, total_steps=123456, metrics=METRICS, examples_per_second=10.5, digest="12" * 32)
SPIKES = [Spike(step=1000 + number, of="loss", value=12.5, usual=0.25) for number in range(8)]
COMPLETED = Outcome(verdict=Verdict.COMPLETED, progress=PROGRESS, spikes=SPIKES)


def cuts(text, containers):
    """Each that the kubelet could make in a pod of at most so many containers, and every length in between."""
    data = text.encode()
    lengths = range(12288 // containers, len(data))
    assert len(lengths) > 1000
    return [read_outcome(data[:length].decode(errors="replace")) for length in lengths]


def test_a_success_keeps_its_digest_and_gains_no_wrong_number_wherever_it_is_cut():
    for outcome in cuts(COMPLETED.to_json(), containers=48):
        progress = outcome.progress
        assert (outcome.verdict, progress.step, progress.digest) == (Verdict.COMPLETED, 123456, PROGRESS.digest)
        assert progress.metrics.items() <= METRICS.items() and outcome.spikes == SPIKES[: len(outcome.spikes)]
    assert read_outcome(COMPLETED.to_json()) == COMPLETED


def test_a_success_is_known_from_its_first_bytes():
    for outcome in cuts(COMPLETED.to_json(), containers=300):
        assert outcome.verdict == Verdict.COMPLETED and (outcome.progress is None or outcome.progress.step == 123456)


def test_a_crash_keeps_its_exception_and_a_refusal_its_reason_wherever_they_are_cut():
    text = 'a "quoted" \\ ü 𝄞 \x01 12.5\n' * 100
    crash = outcome_of(ValueError(f"the cause {text}"))
    for outcome in cuts(crash.to_json(), containers=24):
        assert outcome.verdict == Verdict.CRASHED and "ValueError: the cause" in outcome.message
    for outcome in cuts(Outcome(verdict=Verdict.FATAL, reason="DataMismatch", message=text).to_json(), containers=100):
        assert (outcome.verdict, outcome.reason, outcome.message[:10]) == (Verdict.FATAL, "DataMismatch", text[:10])


@pytest.mark.parametrize("text", ["", "12", "[1", "null", '"a', "{", '{"loss": 1}\n{"lo', '{"verdict":"Comp', "{a: 1}"])
def test_the_end_of_a_log_is_no_outcome(text):
    assert read_outcome(text) is None


def test_only_another_protocols_outcome_may_have_fields_that_do_not_fit():
    fields = {"verdict": "Completed", "progress": "all of it"}
    assert read_outcome(json.dumps(fields | {"protocol": 99})) == Outcome(protocol=99, verdict=Verdict.COMPLETED)
    assert read_outcome(json.dumps(fields)) is None
    assert read_outcome('{"protocol": 99, "verdict": "Paused"}').verdict == Verdict.CRASHED
