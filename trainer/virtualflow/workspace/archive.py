"""The workspace as a .tar.gz of plain files, and its encryption."""

import gzip
import hashlib
import os
import tarfile
from pathlib import Path
from typing import IO

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from virtualflow.bundle import extract

PIECE_BYTES = 1 << 20


def pack(folder: Path, file: IO[bytes]) -> None:
    """Writes the folder's files with their times, by which Python knows that their bytecode is current."""
    with (
        gzip.open(file, "wb", compresslevel=1) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT, dereference=True) as archive,
    ):
        for path in sorted(folder.rglob("*")):
            if path.is_file() and not path.is_symlink():
                archive.add(path, path.relative_to(folder))


def unpack(file: IO[bytes], folder: Path) -> None:
    """Makes only plain files, and only below `folder`."""
    with tarfile.open(fileobj=file, mode="r:gz") as archive:
        for entry in archive:
            path = extract(archive, entry, folder)
            path.chmod(entry.mode & 0o755)
            os.utime(path, (entry.mtime, entry.mtime))


def checksum(file: IO[bytes]) -> str:
    """Returns the SHA-256 of a whole file, and rewinds it."""
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    file.seek(0)
    return digest


def apply_cipher(file: IO[bytes], key: str) -> None:
    """Encrypts or decrypts a file in place, which in counter mode is the same, and rewinds it."""
    cipher = Cipher(algorithms.AES(bytes.fromhex(key)), modes.CTR(bytes(16))).encryptor()
    file.seek(0)
    while piece := file.read(PIECE_BYTES):
        file.seek(-len(piece), 1)
        file.write(cipher.update(piece))
    file.seek(0)
