"""The keeper: a small process that holds the results of a job with no storage, after its workers have gone.

It runs as `python -m virtualflow.keeper FOLDER ADDRESS`, and takes files only over mutual TLS from the job's key.
"""

import io
import os
import shutil
import socket
import ssl
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from virtualflow import bundle
from virtualflow_api import tls
from virtualflow_api.messages import KEPT, KEPT_RESULTS, KEY_VARIABLE, Port

STRANGER_SECONDS = 2
"""The time that a caller has to prove that it holds the job's key."""
IDLE_SECONDS = 120


def send(address: str, key: str, folders: Mapping[str, Path], files: Mapping[str, io.BytesIO]) -> None:
    """Sends folders and files to the keeper. Returns once it has all of them, and otherwise raises `OSError`."""
    with (
        socket.create_connection((address, Port.AGENT), IDLE_SECONDS) as plain,
        tls.client_context(key).wrap_socket(plain) as connection,
        connection.makefile("rwb") as stream,
    ):
        bundle.pack(stream, folders, files)  # type: ignore[arg-type]
        stream.flush()
        if stream.readline(len(KEPT)) != KEPT:
            raise ConnectionError("the keeper did not take them")


def serve(folder: Path, address: str, key: str) -> NoReturn:
    """Takes results from one worker at a time. Each whole set replaces the one before it in `folder`."""
    accept_forever(address, key, lambda connection: _receive(connection, folder))


def accept_forever(address: str, key: str, receive: Callable[[ssl.SSLSocket], None]) -> NoReturn:
    """Passes `receive` the connection of each caller that holds the job's key, one at a time."""
    context = tls.server_context(key)
    server = socket.create_server((address, Port.AGENT), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    while True:
        plain, _ = server.accept()
        plain.settimeout(STRANGER_SECONDS)
        try:
            with plain, context.wrap_socket(plain, server_side=True) as connection:
                connection.settimeout(IDLE_SECONDS)
                receive(connection)
        except OSError as error:
            print(f"nothing was taken: {error}", file=sys.stderr, flush=True)


def _receive(connection: ssl.SSLSocket, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, connection.makefile("rwb") as stream:
        (incoming := Path(scratch, KEPT_RESULTS)).mkdir()
        bundle.unpack(stream, incoming)  # type: ignore[arg-type]
        shutil.rmtree(folder / KEPT_RESULTS, ignore_errors=True)
        incoming.rename(folder / KEPT_RESULTS)
        stream.write(KEPT)
        stream.flush()
        stream.read()  # To hang up with tar's padding unread would reset the connection, and lose that answer.


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], os.environ[KEY_VARIABLE])
