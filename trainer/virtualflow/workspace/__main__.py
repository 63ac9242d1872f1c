"""The commands that pods run, as `python -m virtualflow.workspace COMMAND`."""

import os
import posixpath
import shutil
import sys
import tempfile
from pathlib import Path

import click

from virtualflow.workspace import archive, environment
from virtualflow.workspace.download import download
from virtualflow_api.atomic_file import atomic_write
from virtualflow_api.workspace import (
    ENVIRONMENT,
    HOLDER_PORT,
    INLINE_ARCHIVE,
    LOCATION,
    STORED_ARCHIVE,
    StoredArchive,
)

commands = click.Group()


@commands.command()
@click.argument("workspace", type=Path)
@click.argument("served", type=Path)
def prepare(workspace: Path, served: Path) -> None:
    """Reads an `Order` and the code from standard input, and prints what it has `Prepared`."""
    from virtualflow.workspace import preparation  # It loads NumPy, for which the other commands need not wait.

    print(preparation.prepare(sys.stdin.buffer, workspace, served).to_json())


@commands.command()
@click.argument("secret", type=Path)
@click.argument("workspace", type=Path)
def unpack(secret: Path, workspace: Path) -> None:
    """Fills a worker's workspace with the archive that the job's Secret holds or names."""
    with tempfile.TemporaryFile(dir=workspace) as file:
        if (secret / LOCATION).exists():
            stored = StoredArchive.model_validate_json((secret / LOCATION).read_bytes())
            download(stored.url, stored.sha256, file)
            archive.apply_cipher(file, stored.key)
        else:
            file.write((secret / INLINE_ARCHIVE).read_bytes())
            file.seek(0)
        archive.unpack(file, workspace)
    if (workspace / ENVIRONMENT / "pyvenv.cfg").exists():
        environment.create(workspace)


@commands.command()
@click.argument("url")
@click.argument("sha256")
def send(url: str, sha256: str) -> None:
    """Copies a stored archive to standard output."""
    with tempfile.TemporaryFile() as file:
        download(url, sha256, file)
        shutil.copyfileobj(file, sys.stdout.buffer)


@commands.command()
@click.argument("url")
def remove(url: str) -> None:
    """Removes an archive from a job's storage."""
    from virtualflow.core.storage.folder import Folder

    Folder(posixpath.dirname(url)).remove(STORED_ARCHIVE)


@commands.command()
@click.argument("served", type=Path)
@click.argument("address")
@click.option("--copy", nargs=2, metavar="URL SHA256")
def hold(served: Path, address: str, copy: tuple[str, str] | None) -> None:
    """Serves a folder, after copying the archive there from another holder. Only those with the key can read it."""
    if copy and not (served / STORED_ARCHIVE).exists():
        with tempfile.TemporaryFile(dir=served) as file, atomic_write(served / STORED_ARCHIVE, durable=True) as whole:
            download(*copy, file)
            shutil.copyfileobj(file, whole)
    server = ["-m", "http.server", "--bind", address, "--directory", str(served), str(HOLDER_PORT)]
    os.execv(sys.executable, [sys.executable, *server])


if __name__ == "__main__":
    try:
        commands()
    except environment.CannotInstall as error:
        sys.exit(f"The requirements cannot be installed.\n{error}")
    except Exception as error:  # Each kind of storage has errors of its own, and our frames would tell a user nothing.
        sys.exit(f"The job's code cannot be stored or read. {type(error).__name__}: {error}")
