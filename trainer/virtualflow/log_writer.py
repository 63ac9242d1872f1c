"""A short-lived process that writes the logs of crashed workers into their job's storage.

It runs as `python -m virtualflow.log_writer FOLDER ADDRESS`, in a pod of its own. A worker cannot do this, since one
that is killed does nothing more. The operator can still read the log then, but has no access to the storage.

For each log the operator connects, and sends a line with the worker's id and a size, and then that many bytes of gzip.
"""

import gzip
import io
import os
import shutil
import ssl
import sys
from functools import partial

from virtualflow import keeper
from virtualflow.core.storage.folder import Folder
from virtualflow_api.messages import KEPT, KEY_VARIABLE, LOGS_FOLDER


def receive(folder: Folder, connection: ssl.SSLSocket) -> None:
    """Stores one log, and answers with `KEPT` or with the reason why it could not."""
    with connection.makefile("rwb") as stream:
        try:
            worker, size = map(int, stream.readline(64).split())
            packed = io.BytesIO(stream.read(size))
            with gzip.open(packed) as log, (folder / LOGS_FOLDER).create(f"worker-{worker}.log") as file:
                shutil.copyfileobj(log, file)
        except Exception as error:  # Each storage library has errors of its own.
            stream.write(f"{error!r}\n".encode())
        else:
            stream.write(KEPT)


if __name__ == "__main__":
    keeper.accept_forever(sys.argv[2], os.environ[KEY_VARIABLE], partial(receive, Folder(sys.argv[1])))
