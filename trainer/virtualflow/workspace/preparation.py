"""Makes a job's workspace, once, and puts it where its workers will find it."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import IO

from virtualflow.core.checkpoint.store import latest_job_with_a_checkpoint
from virtualflow.core.storage.folder import Folder
from virtualflow.workspace import archive, environment
from virtualflow_api.messages import Storage
from virtualflow_api.workspace import ENVIRONMENT, MAX_INLINE_BYTES, STORED_ARCHIVE, Order, Prepared, StoredArchive

PACKAGE_LIST = "packages.txt"
"""The file in a job's storage that lists its packages, for its user and for a later job of the same name."""


def prepare(source: IO[bytes], workspace: Path, served: Path) -> Prepared:
    """Carries out the `Order` at the start of `source`. Without storage, a large archive is put in `served`."""
    order, prepared = Order.model_validate_json(source.readline()), Prepared()
    with tempfile.TemporaryFile(dir=served) as file:
        if file.write(source.read(order.archive_bytes)) < order.archive_bytes:
            raise OSError("the code was cut off on its way")
        if order.requirements is not None:
            file.seek(0)
            archive.unpack(file, workspace)
            earlier = _earlier_packages(order.storage)
            prepared.warnings = environment.install(workspace, order.requirements, order.index, earlier)
            prepared.packages = [f"{name}=={each.version}" for name, each in environment.installed(workspace).items()]
        if prepared.packages:
            prepared.search_path = f"{workspace / ENVIRONMENT / 'bin'}:{os.environ['PATH']}"
            file.truncate(file.seek(0))
            archive.pack(workspace, file)
        if prepared.packages and order.storage:
            with Folder(order.storage.folder).create(PACKAGE_LIST) as listed:
                listed.write("".join(f"{package}\n" for package in prepared.packages).encode())
        if file.seek(0, os.SEEK_END) > MAX_INLINE_BYTES:
            prepared.stored = _store(file, order, served)
        else:
            file.seek(0)
            prepared.inline = file.read()
    return prepared


def _earlier_packages(storage: Storage | None) -> list[str]:
    """Returns the packages of the job from which this one will resume, so that it need not change a version."""
    origin = latest_job_with_a_checkpoint(storage) if storage else None
    if not origin or PACKAGE_LIST not in origin.names():
        return []
    with origin.open(PACKAGE_LIST) as listed:
        return listed.read().decode().split()


def _store(file: IO[bytes], order: Order, served: Path) -> StoredArchive:
    archive.apply_cipher(file, key := secrets.token_hex(32))
    with Folder(order.storage.folder if order.storage else str(served)).create(STORED_ARCHIVE) as target:
        shutil.copyfileobj(file, target, archive.PIECE_BYTES)
    place = order.storage.folder if order.storage else order.holders
    return StoredArchive(url=f"{place}/{STORED_ARCHIVE}", sha256=archive.checksum(file), key=key)
