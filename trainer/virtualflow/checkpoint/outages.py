"""Telling storage that is away from storage that someone has to mend."""

import errno

from virtualflow.errors import FatalError

_LASTING = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
_MISUSE = (ValueError, TypeError, ImportError, MemoryError, FatalError)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_LASTING_NUMBERS = (*_FULL, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError", "ParamValidationError")


def may_pass(error: BaseException) -> bool:
    """Each client library has errors of its own for a lost connection, so it is the lasting ones that are listed."""
    cause = error.__cause__
    # s3fs turns an HTTP status that it does not know into EINVAL or EIO, with botocore's error as the cause.
    response = getattr(cause, "response", None)
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    status = status or getattr(error, "status_code", None) or getattr(error, "code", None)
    if isinstance(status, int) and status >= 400:
        return status in (408, 429) or status >= 500
    if isinstance(error, _LASTING + _MISUSE) or type(error).__name__ in _NO_CREDENTIALS:
        return False
    return getattr(error, "errno", None) not in _LASTING_NUMBERS and (cause is None or may_pass(cause))


def is_full(error: OSError) -> bool:
    return error.errno in _FULL


def unusable(url: str, error: Exception) -> FatalError:
    return FatalError(
        f"Checkpoints cannot be kept in {url}: {error}. Check that it exists, and the template's credentials or the "
        "volume's permissions.",
        reason="StorageUnusable",
    )
