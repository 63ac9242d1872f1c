"""The messages between workers. Those of the journal are also stored in checkpoints."""

import json

import numpy as np
import pytest
from pydantic import ValidationError

from virtualflow.core import codec
from virtualflow.core.mapping.balancer import TimingSummary
from virtualflow.core.protocol.control_words import ControlWords
from virtualflow.core.protocol.journal import CallRecord, JournalPage
from virtualflow.core.protocol.message import Envelope
from virtualflow.core.protocol.peer_messages import (
    POST_ANSWER,
    QUESTION,
    AskJournal,
    AskPost,
    AskState,
    AskStatus,
    CallIsFinished,
    CallState,
    GroupIsInterrupted,
    Handshake,
    PeerStatus,
    Posted,
    PostKey,
    ScriptHasEnded,
)
from virtualflow_api import __version__

ENVELOPE = {"protocol": 2, "release": __version__}
FINGERPRINT = {"call": "fit"}
SUMMARY = {"performed": [0], "skipped": [0, 1], "numerics": [{"GPU": ""}]}
SUMMARY |= {"generation": 0, "released": [], "archived": {}}
HANDSHAKE = {"iteration": 3, "checksum": None, "fingerprint": FINGERPRINT, "numerics": {"GPU": ""}, "port": 7472}
HANDSHAKE |= {"summary": SUMMARY, "nccl": None, "nccl_failures": None, "timing": None, "audit": None}
RECORD = {"fingerprint": FINGERPRINT, "result": (0.5, b"x"), "progress": {"step": 6, "metrics": {}}, "subject": 0}
RECORD |= {"parts": {"model": [1.0]}, "chief": 2, "script_parts": {"seeds": 1}, "archived": {}}
PAGE = {**SUMMARY, "since": 1, "records": [RECORD, RECORD | {"subject": None, "parts": None, "chief": None}]}
STATUS = {"holds": False, "finished": 0, "summary": SUMMARY, "timing": None, "call": None}
TIMING = {
    "number": 2,
    "virtualNodes": 4,
    "computeSeconds": 0.2,
    "exchangeSeconds": 0.1,
    "stepSeconds": 0.4,
    "threads": 1,
}
CALL = {"index": 1, "fingerprint": FINGERPRINT, "data_position": (2, 5), "iteration": 4}

QUESTIONS = [
    (AskStatus(), {"about": "status"}),
    (AskJournal(since=2), {"about": "journal", "since": 2}),
    *(
        (AskPost(key=PostKey(topic, membership=4, call=1)), {"about": "post", "key": [topic, 4, 1, 0]})
        for topic in ("handshake", "state", "formed")
    ),
    (
        AskState(key=PostKey("update", membership=4, call=1, iteration=9), holders=[2], has=["frozen"]),
        {"about": "state", "key": ["update", 4, 1, 9], "holders": [2], "has": ["frozen"]},
    ),
]
ANSWERS = [
    (PeerStatus.model_validate, PeerStatus, STATUS),
    (PeerStatus.model_validate, PeerStatus, STATUS | {"holds": True, "timing": TIMING, "call": CALL}),
    (JournalPage.model_validate, JournalPage, PAGE),
    (JournalPage.model_validate, JournalPage, PAGE | {"records": []}),
    (Handshake.model_validate, Handshake, HANDSHAKE),
    (CallState.model_validate, CallState, {"iteration": 3, "parts": {"model": [1.0], "position": (2, 5)}}),
    (POST_ANSWER.validate_python, Posted, {"value": HANDSHAKE}),
    (POST_ANSWER.validate_python, Posted, {"value": True}),
    (POST_ANSWER.validate_python, Posted, {"value": None}),
    (POST_ANSWER.validate_python, CallIsFinished, {"finished": True}),
    (POST_ANSWER.validate_python, ScriptHasEnded, {"ended": True}),
    (POST_ANSWER.validate_python, GroupIsInterrupted, {"stale": True}),
]


@pytest.mark.parametrize(("question", "wire"), QUESTIONS)
def test_a_question_survives_the_wire_with_its_envelope(question, wire):
    assert json.loads(json.dumps(question.to_wire())) == wire | ENVELOPE
    assert QUESTION.validate_python(wire | ENVELOPE) == question


@pytest.mark.parametrize(("read", "kind", "wire"), ANSWERS)
def test_an_answer_survives_the_wire_with_its_envelope(read, kind, wire):
    answer = read(wire | ENVELOPE)

    assert type(answer) is kind
    assert codec.from_frames(codec.to_frames(answer.to_wire())) == wire | ENVELOPE


def test_a_stored_journal_may_hold_the_script_parts_beside_its_records_or_lack_them():
    record = {name: value for name, value in RECORD.items() if name not in ("script_parts", "archived")}
    stored = {"performed": [], "skipped": [], "numerics": [], "since": 0, "records": [record]}

    assert JournalPage.model_validate(stored | {"script_parts": [{"seeds": 1}]}).records == [CallRecord(**RECORD)]
    assert JournalPage.model_validate(stored).to_tree()["records"] == [RECORD | {"script_parts": {}}]


def test_unknown_fields_are_ignored_inside_a_message_too():
    page = JournalPage.model_validate(PAGE | {"records": [RECORD | {"unknown": 1}]})

    assert page.to_tree()["records"] == [RECORD]


def test_a_message_without_an_envelope_is_from_the_release_that_sent_none():
    assert Envelope.model_validate({"about": "status"}) == Envelope(protocol=1, release="0.2.0")


def test_a_state_has_the_checksum_that_it_had_and_its_arrays_are_not_copied():
    weights = np.arange(4, dtype=np.float32)
    old = {"iteration": 3, "parts": {"model": [weights], "position": (2, 5)}}

    tree = CallState.model_validate(old).to_tree()

    assert codec.checksum(tree) == codec.checksum(old)
    assert tree["parts"]["model"][0] is weights


def test_control_words_keep_their_positions():
    words = ControlWords(True, TimingSummary(low=2, high=3, threads=4, rest=5, exchange=6), task=[7, 8])

    assert words.pack() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert ControlWords.unpack(words.pack()) == words


@pytest.mark.parametrize(
    ("read", "malformed", "blamed"),
    [
        (QUESTION.validate_python, {}, "about"),
        (QUESTION.validate_python, {"about": "weather"}, "weather"),
        (QUESTION.validate_python, {"about": "journal"}, "journal.since"),
        (QUESTION.validate_python, {"about": "post", "key": ["gossip", 4, 1, 0]}, "post.key"),
        (QUESTION.validate_python, {"about": "post", "key": ["handshake", 4]}, "post.key"),
        (POST_ANSWER.validate_python, ENVELOPE, "Posted.value"),
        (POST_ANSWER.validate_python, {"finished": False}, "CallIsFinished.finished"),
        (Envelope.model_validate, {"protocol": "next"}, "protocol"),
        (Handshake.model_validate, HANDSHAKE | {"iteration": None}, "iteration"),
        (PeerStatus.model_validate, STATUS | {"summary": {}}, "summary.performed"),
        (JournalPage.model_validate, PAGE | {"records": [{}]}, "records.0.fingerprint"),
        (CallState.model_validate, {"iteration": 3, "parts": None}, "parts"),
    ],
)
def test_a_malformed_message_is_refused(read, malformed, blamed):
    with pytest.raises(ValidationError, match=blamed):
        read(malformed)
