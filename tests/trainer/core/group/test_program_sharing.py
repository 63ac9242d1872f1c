"""Whom a newcomer asks for compiled programs, and when it does without. tests/jobs has real workers do it."""

from types import SimpleNamespace

import pytest

from virtualflow.core.backend import Backend
from virtualflow.core.group.program_sharing import ProgramSharing
from virtualflow.core.protocol.peer_messages import QUESTION
from virtualflow.core.task import Interrupted
from virtualflow_api.messages import Peer

SILENT = "silent"


class Programs(dict):
    def export(self, most_bytes):
        return dict(self)

    adopt = dict.update


def backend(programs, gpu="A", processor="x", exact=True):
    return Backend(None, None, lambda: {"GPU": gpu}, lambda: processor, exact, programs=programs)


def taken_from(*members):
    """Returns the programs of a newcomer that has asked twice, and the members that its questions went to."""
    handlers, asked = [], []
    server = SimpleNamespace(route=lambda kind, handler: handlers.append(handler))
    for member in members:
        ProgramSharing(member, None, server, None)

    def ask(peer, wait, question):
        asked.append(peer.id)
        if members[peer.id] is SILENT:
            raise Interrupted("no answer has come")
        return handlers[peer.id](QUESTION.validate_python(question.to_wire())).to_wire()

    peers = [Peer(id=number, address=f"/{number}") for number in range(len(members))]
    life = SimpleNamespace(worker=len(members), newest=SimpleNamespace(members=peers))
    machine = SimpleNamespace(life=life, wait_until=lambda condition: None)
    newcomer = ProgramSharing(backend(own := Programs()), machine, server, SimpleNamespace(ask_without_files=ask))
    newcomer.take()
    newcomer.take()
    return own, asked


@pytest.mark.parametrize("other", [{"gpu": "B"}, {"processor": "y"}, {"exact": False}])
def test_programs_come_only_from_the_first_member_that_computes_alike(other):
    members = backend(Programs(a=b"0"), **other), backend(None), backend(Programs(a=b"2")), backend(Programs(a=b"3"))
    assert taken_from(*members) == ({"a": b"2"}, [0, 1, 2])


def test_it_asks_no_further_if_a_member_has_compiled_nothing_or_is_silent():
    assert taken_from(backend(Programs()), backend(Programs(a=b"1"))) == ({}, [0])
    assert taken_from(SILENT, backend(Programs(a=b"1"))) == ({}, [0])


def test_a_jobs_first_worker_asks_nobody():
    assert taken_from() == ({}, [])
