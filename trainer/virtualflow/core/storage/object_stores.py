"""What S3 and the stores that imitate it need beyond fsspec's defaults."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec

S3_SCHEMES = ("s3://", "s3a://")


@dataclass(frozen=True)
class Unfinished:
    """A file that is being written, or whose writer was killed."""

    name: str
    time: float | None
    """A moment at which its writer was alive, in seconds since the epoch, if that is known."""
    remove: Callable[[], object]


def options_for(url: str) -> dict[str, Any]:
    """Returns fsspec's options for this URL. The user's own settings, in fsspec's or AWS's variables, win."""
    if not url.startswith(S3_SCHEMES):
        return {}
    given = fsspec.config.conf.get("s3", {})
    # Cloudflare R2 refuses parts of unequal sizes, and several stores refuse the CRC32 that botocore adds unasked.
    checksums = ("request_checksum_calculation", "response_checksum_validation")
    config = {name: "when_required" for name in checksums if f"AWS_{name.upper()}" not in os.environ}
    return {"fixed_upload_size": True} | given | {"config_kwargs": config | given.get("config_kwargs", {})}


def unfinished_uploads(system: Any, path: str) -> Iterator[Unfinished]:
    """Yields S3's open multipart uploads, which it keeps and bills for ever. GCS and Azure drop theirs after a week."""
    bucket, prefix, _ = system.split_path(path)
    for upload in system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/").get("Uploads", []):
        key, began = upload["Key"], upload.get("Initiated")
        abort = partial(system.call_s3, "abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])
        yield Unfinished(key.rpartition("/")[2], began and began.timestamp(), abort)
