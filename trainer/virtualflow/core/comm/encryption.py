"""AES-GCM for the messages of a group's mesh.

Each member draws a secret for each group, and tells it to the others by peer RPC, which is encrypted and
authenticated. The key from one member to another follows from both their secrets, so it is new whenever either has
formed a group again, and a count of the sender's messages is a nonce that never repeats.
"""

import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from virtualflow.core.codec import Buffer
from virtualflow.core.errors import EngineError

TAG_BYTES = 16
NONCE_BYTES = 12


def new_secret() -> bytes:
    return os.urandom(32)


def ticket(receivers_secret: bytes, sender: int) -> str:
    """Returns what admits this rank's connection. It tells nothing about the keys."""
    return _derive(receivers_secret, f"ticket of {sender}").hex()


class Cipher:
    """Encrypts one direction between two members. A message's header is authenticated, but travels in the clear."""

    def __init__(self, secrets: Sequence[bytes], sender: int, receiver: int) -> None:
        self._aead = AESGCM(_derive(secrets[sender] + secrets[receiver], f"key from {sender} to {receiver}"))

    def encrypt(self, nonce: bytes, header: bytes, data: Buffer, target: memoryview) -> None:
        self._aead.encrypt_into(nonce, data, header, target)

    def decrypt(self, nonce: bytes, header: bytes, encrypted: Buffer, target: memoryview) -> None:
        try:
            self._aead.decrypt_into(nonce, encrypted, header, target)
        except InvalidTag:
            raise EngineError("a message was changed on its way from another member") from None


def _derive(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 16, None, purpose.encode()).derive(secret)
