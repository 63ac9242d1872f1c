"""A job's workspace, which is its code and the packages that were installed for it, as one archive.

`virtualflow submit` has a pod of the job's image prepare it once, and every worker unpacks the same bytes. These models
are what the command and those pods tell each other.
"""

from typing import Literal

from pydantic import ConfigDict, Field

from virtualflow_api.job import GROUP, Job
from virtualflow_api.messages import Storage
from virtualflow_api.model import Model

WORKSPACE = "/workspace"
ENVIRONMENT = ".packages"
"""The virtual environment within the workspace. It holds the job's packages, and sees the image's behind them."""
CHECKSUMS = "virtualflow-packages.json"
"""The file in that environment that gives each of its packages' version and checksum."""
MAX_INLINE_BYTES = 1_000_000
"""An archive up to this size goes into a Secret, which holds 1 MiB."""
INLINE_ARCHIVE = "code.tar.gz"
STORED_ARCHIVE = "workspace.enc"
LOCATION = "location.json"
"""The job's Secret has either `INLINE_ARCHIVE`, or a `StoredArchive` under this key."""
HOLDER_PORT = 7473
PACKAGES_ANNOTATION = f"{GROUP}/packages"


def packages_of(job: Job) -> list[str]:
    """Returns what `submit` installed for the job, each as name==version."""
    annotations = (job.spec.template.get("metadata") or {}).get("annotations") or {}
    return str(annotations.get(PACKAGES_ANNOTATION, "")).split()


class StoredArchive(Model):
    """An archive that is too large for a Secret. It is encrypted with AES-256-CTR, under a key of its own."""

    format: Literal[1] = 1
    url: str
    """A file in the job's storage, or the http:// address of the pods that hold it for a job with no storage."""
    sha256: str
    """The checksum of the encrypted bytes."""
    key: str


class Order(Model):
    """What the preparing pod is to do. It is one line on its standard input, and the code's archive follows."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    archive_bytes: int
    requirements: bytes | None = None
    index: str | None = None
    """The package index, unless pip's own options or variables name one."""
    storage: Storage | None = None
    holders: str
    """The address at which pods will hold a large archive if there is no storage."""


class Prepared(Model):
    """A workspace that is ready for workers. It has either `inline` or `stored`."""

    model_config = Order.model_config

    inline: bytes | None = None
    stored: StoredArchive | None = None
    packages: list[str] = Field(default_factory=list)
    """What was installed, each as name==version."""
    search_path: str | None = None
    """The PATH under which `python` has those packages."""
    warnings: list[str] = Field(default_factory=list)
