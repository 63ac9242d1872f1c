"""A job's key, derived from the operator's so that the operator never has to read it back."""

import hmac


def job_key(operator_key: bytes, job_uid: str) -> str:
    return hmac.digest(operator_key, f"key:{job_uid}".encode(), "sha256").hex()
