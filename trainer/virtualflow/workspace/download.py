"""Fetches an archive that is too large for a Secret, from the job's storage or from the pods that hold it."""

import posixpath
import shutil
import urllib.request
from typing import IO

import tenacity

from virtualflow.workspace import archive

PATIENCE_SECONDS = 120


def download(url: str, sha256: str, file: IO[bytes]) -> None:
    """Writes the encrypted bytes to `file`. It waits out a short outage, and then raises `OSError`."""
    waits = tenacity.wait_exponential(0.25, max=5)
    try:
        tenacity.Retrying(wait=waits, stop=tenacity.stop_after_delay(PATIENCE_SECONDS))(_copy, url, sha256, file)
    except tenacity.RetryError as error:
        cure = " If all the pods that held it were lost at once, submit the job again, best with --checkpoint."
        fact = f"{url} is out of reach: {error.last_attempt.exception()}."
        raise OSError(fact + cure * url.startswith("http:")) from None


def _copy(url: str, sha256: str, file: IO[bytes]) -> None:
    file.truncate(file.seek(0))
    if url.startswith("http:"):
        # A proxy that the job uses for the outside world would not know this address.
        source = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=15)
    else:
        from virtualflow.core.storage.folder import Folder  # A holder has no use for it, and little memory.

        source = Folder(posixpath.dirname(url)).open(posixpath.basename(url))
    with source:
        shutil.copyfileobj(source, file, archive.PIECE_BYTES)
    if archive.checksum(file) != sha256:
        raise OSError("the file is damaged or cut off")
