"""The base of what workers send each other, and the version that each message carries."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from virtualflow.codec import Tree
from virtualflow_api import __version__

PEER_PROTOCOL = 1
"""Within a version, fields are only added, with defaults. It also covers the exchange and its control words."""


class Message(BaseModel):
    """Unknown fields are ignored. A field that is a `Tree` is passed on as it is, and its arrays are not copied."""

    model_config = ConfigDict(frozen=True)

    def to_tree(self) -> dict[str, Tree]:
        return {name: _plain(value) for name, value in self}

    def to_wire(self) -> dict[str, Tree]:
        return Envelope(protocol=PEER_PROTOCOL, release=__version__).to_tree() | self.to_tree()


class Envelope(Message):
    """Who speaks. Release 0.2.0 sends no envelope, so the defaults are its values."""

    protocol: int = 1
    release: str = "0.2.0"


def _plain(value: Any) -> Tree:
    if isinstance(value, list) and value and isinstance(value[0], Message):
        return [item.to_tree() for item in value]
    return value.to_tree() if isinstance(value, Message) else value
