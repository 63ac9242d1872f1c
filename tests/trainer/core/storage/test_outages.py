"""Each error is made by the client's own code for that answer."""

import itertools
import json

import pytest
from azure.core import exceptions as azure
from botocore.exceptions import ClientError, EndpointConnectionError, NoCredentialsError
from gcsfs.retry import HttpError, validate_response
from google.auth import exceptions as google
from s3fs.errors import translate_boto_error

from virtualflow.core.storage.outages import may_pass


def s3(status, code):
    return translate_boto_error(
        ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, "")
    )


def gcs(status, message="no"):
    with pytest.raises(Exception) as caught:
        validate_response(status, json.dumps({"error": {"code": status, "message": message}}), "bucket/file")
    return caught.value


def blob(status):
    (error := azure.HttpResponseError("no")).status_code = status
    return error


def wrapped(*errors):
    for outer, inner in itertools.pairwise(errors):
        outer.__cause__ = inner
    return errors[0]


PASSING = [
    *(s3(*each) for each in [(400, "RequestTimeout"), (400, "IncompleteBody"), (409, "OperationAborted")]),
    *(s3(*each) for each in [(503, "SlowDown"), (500, "InternalError"), (502, "502")]),
    EndpointConnectionError(endpoint_url="here"),
    *map(gcs, (408, 429, 500, 502, 503)),
    wrapped(HttpError({"code": 401}), google.RefreshError("no token"), google.TransportError("no route")),
    wrapped(HttpError({"code": 401}), google.RefreshError("busy", retryable=True)),
    wrapped(RuntimeError("Failed to upload block"), blob(503)),
    azure.ServiceRequestError("no route"),
    azure.IncompleteReadError("cut off"),
    *(s3(412, "PreconditionFailed"), s3(416, "InvalidRange"), gcs(416), blob(412), blob(416)),
]
LASTING = [
    *(s3(*each) for each in [(403, "AccessDenied"), (404, "NoSuchBucket"), (301, "PermanentRedirect")]),
    *(s3(*each) for each in [(400, "EntityTooLarge"), (501, "NotImplemented"), (507, "XMinioStorageFull")]),
    NoCredentialsError(),
    *map(gcs, (400, 401, 403, 404)),
    wrapped(HttpError({"code": 401}), google.RefreshError("invalid_grant")),
    wrapped(RuntimeError("Failed to upload block"), blob(403)),
    azure.ClientAuthenticationError("no credential worked"),
]


def test_errors_that_may_pass_are_told_from_those_that_last():
    assert [error for error in PASSING if not may_pass(error)] == []
    assert [error for error in LASTING if may_pass(error)] == []
