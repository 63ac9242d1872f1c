"""The base of what workers send each other, and the release that each message carries."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from virtualflow.core.codec import Tree
from virtualflow_api import __version__

PEER_PROTOCOL = 2
"""Workers of 0.3.0 refuse a peer only if this number is not 1. Later ones compare the release as well."""


class Message(BaseModel):
    """The base of all messages. Unknown fields are ignored, and the arrays of a `Tree` are not copied."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    def to_tree(self) -> dict[str, Tree]:
        fields = type(self).model_fields
        return {fields[name].alias or name: _plain(value) for name, value in self}

    def to_wire(self) -> dict[str, Tree]:
        return OUR_ENVELOPE.to_tree() | self.to_tree()


class Envelope(Message):
    """The sender's release. Every release must be able to read it, to name a refused peer, so it never changes.

    The defaults name the one release that sends no envelope.
    """

    protocol: int = 1
    release: str = "0.2.0"


OUR_ENVELOPE = Envelope(protocol=PEER_PROTOCOL, release=__version__)
"""A worker takes part only with peers whose envelope equals this."""


def _plain(value: Any) -> Tree:
    if isinstance(value, list) and value and isinstance(value[0], Message):
        return [item.to_tree() for item in value]
    return value.to_tree() if isinstance(value, Message) else value
