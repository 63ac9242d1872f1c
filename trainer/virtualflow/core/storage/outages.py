"""Telling storage that is away from storage that someone has to mend."""

import errno
from collections.abc import Iterator

from virtualflow.core.errors import FatalError

_LASTING = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
_MISUSE = (ValueError, TypeError, ImportError, MemoryError)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_LASTING_NUMBERS = (*_FULL, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP, errno.EFBIG)
_BAD_CREDENTIALS = {
    *("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound"),  # botocore
    *("DefaultCredentialsError", "RefreshError", "NonRetryableError"),  # google-auth and gcsfs
    *("ClientAuthenticationError", "CredentialUnavailableError"),  # Azure
}
_PASSING_S3_CODES = {
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "OperationAborted"),
    *("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),
    *("Throttling", "ThrottlingException", "RequestLimitExceeded", "IDPCommunicationError"),
}
"""These errors may pass although they come with HTTP 400 or 409."""
_PASSING_STATUSES = (408, 412, 416, 429)
"""412 and 416 mean that another worker has replaced a file while it was being read."""
_LASTING_SERVER_STATUSES = (501, 505, 507)
"""These mean that the request is not implemented, that the version of HTTP is wrong, and that the store is full."""


def may_pass(error: BaseException) -> bool:
    """Tells whether trying again later could cure this error.

    Each client library has errors of its own for a lost connection, so the lasting errors are listed, and any other may
    pass. The clients wrap errors in others that say less, so the innermost error that says anything decides.
    """
    verdicts = (verdict for each in reversed(list(_chain(error))) if (verdict := _verdict(each)) is not None)
    return next(verdicts, True)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _verdict(error: BaseException) -> bool | None:
    """Returns whether this one error may pass, or None if it does not say."""
    response = getattr(error, "response", None)
    response = response if isinstance(response, dict) else {}
    name = type(error).__name__
    # google-auth says which of its errors to retry, and wraps a lost connection in a TransportError.
    is_retryable = getattr(error, "retryable", False) or name == "TransportError"
    if is_retryable or response.get("Error", {}).get("Code") in _PASSING_S3_CODES:
        return True
    statuses = (getattr(error, field, None) for field in ("status_code", "status", "code"))
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") or next(filter(None, statuses), None)
    if str(status).isdecimal() and (number := int(str(status))) >= 300:
        return number in _PASSING_STATUSES or (number >= 500 and number not in _LASTING_SERVER_STATUSES)
    is_forbidden = type(error) is OSError and str(error).startswith("Forbidden")  # gcsfs reports a 403 this way.
    is_lasting = isinstance(error, _LASTING + _MISUSE) or getattr(error, "errno", None) in _LASTING_NUMBERS
    return False if is_forbidden or is_lasting or name in _BAD_CREDENTIALS else None


def is_full(error: OSError) -> bool:
    return error.errno in _FULL


def unusable(url: str, error: Exception) -> FatalError:
    """Returns the error that fails a job whose storage someone has to mend."""
    return FatalError(
        f"Checkpoints cannot be kept in {url}: {error}. Check that it exists, and the template's credentials or the "
        "volume's permissions.",
        reason="StorageUnusable",
    )
