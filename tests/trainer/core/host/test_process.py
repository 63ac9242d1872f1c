from virtualflow.core.host.process import Process, outcome_of
from virtualflow_api.messages import MAX_OUTCOME_BYTES, Outcome


def test_a_long_traceback_is_cut_to_what_the_kubelet_keeps_and_stays_valid(tmp_path):
    Process(str(tmp_path / "outcome")).record(outcome_of(ValueError("é\x1b\udc80" * 5000 + "the cause")))

    written = (tmp_path / "outcome").read_bytes()
    assert len(written) <= MAX_OUTCOME_BYTES
    assert Outcome.model_validate_json(written).message.endswith("the cause\n")
