"""Requests to one S3 bucket, with bounded retries.

botocore's messages are not passed on, as a server's answer may quote the credentials.
Its client takes twice the processor time that a GET needs, so a GET uses only its signer and connections.
"""

import datetime
import itertools
import os
import random
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import botocore.awsrequest
import botocore.config
import botocore.exceptions
import botocore.handlers
import botocore.session
import botocore.utils
import urllib3.exceptions

from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.staging.sources.blob import Bytes
from slurm_scratch.text import counted

R = TypeVar("R")

_ATTEMPTS = 6
# S3 says SlowDown while it scales up, which can take a minute. This is less than staging.stall_timeout.
_BUSY_SECONDS = 90
_CONNECT_TIMEOUT, _READ_TIMEOUT = 10, 30
_FAULTS = (
    botocore.exceptions.BotoCoreError,
    botocore.exceptions.ClientError,
    urllib3.exceptions.HTTPError,
    OSError,
    RuntimeError,
    ValueError,
)
_SAFE_TO_SHOW = (
    botocore.exceptions.ProfileNotFound,
    botocore.exceptions.ConfigParseError,
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.InvalidRegionError,
)
_IN_TRANSIT = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    urllib3.exceptions.HTTPError,
    ConnectionError,
)
_SUCCESS = (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT)
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch")
# Ceph calls another project's bucket project:bucket.
_NAME = re.compile(r"([\w.-]*:)?[\w.-]{1,255}", re.ASCII)
MOST_CONNECTIONS = 64
_LONGEST_REFUSAL = 1 << 16
_SETTINGS_HINT = "check the AWS_* variables and the files in ~/.aws"


class Object(NamedTuple):
    key: str
    size: int
    mtime: int
    etag: str


class Denied(ScratchError):
    """The server refuses the request with these credentials."""


class Missing(ScratchError):
    """There is no such key."""


class Bucket:
    def __init__(self, name: str, no_sign_request: bool, request_payer: bool) -> None:
        if no_sign_request and request_payer:
            raise UsageError("--request-payer needs credentials to charge", "leave out --no-sign-request")
        if not _NAME.fullmatch(name):
            raise UsageError("what follows s3:// is not a bucket's name", "write s3://BUCKET/PREFIX")
        self.name, self._is_unsigned, self._pays = name, no_sign_request, request_payer
        self._common = {"Bucket": name} | ({"RequestPayer": "requester"} if request_payer else {})
        try:
            self._connect()
        except _FAULTS as error:
            raise _unusable_settings(error) from None

    def _connect(self) -> None:
        session = botocore.session.get_session()
        session.unregister("before-parameter-build.s3", botocore.handlers.validate_bucket_name)
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_time)
        attempts = session.get_config_variable("max_attempts")
        self._attempts = max(1, int(attempts or _ATTEMPTS))
        self._patience = 0 if attempts else _BUSY_SECONDS
        self._credentials: Any = None if self._is_unsigned else session.get_credentials()
        config = botocore.config.Config(
            signature_version="s3v4" if self._credentials else botocore.UNSIGNED,
            parameter_validation=False,
            retries={"total_max_attempts": 1},
            connect_timeout=_CONNECT_TIMEOUT,
            read_timeout=_READ_TIMEOUT,
            max_pool_connections=MOST_CONNECTIONS,
        )
        # The AWS CLI reads AWS_REGION, and botocore only AWS_DEFAULT_REGION.
        self._client = session.create_client("s3", os.environ.get("AWS_REGION") or None, config=config)
        self._host = urllib.parse.urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]
        self._client.meta.events.register("before-sign.s3.ListObjectsV2", self._note_route)
        self._client.meta.events.register("before-sign.s3.HeadObject", self._note_route)

    def _note_route(self, request: Any, request_signer: Any, **_: object) -> None:
        """Keep the signer and URL for GETs. A listing or a HEAD comes first, and finds the region."""
        self._signer, self._context = request_signer, request.context
        self._base = request.url.partition("?")[0].rstrip("/")

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}".rstrip("/")

    def list(self, prefix: str) -> Iterator[Object]:
        following: dict[str, str] = {}

        def page() -> Any:
            return self._client.list_objects_v2(Prefix=prefix, **self._common, **following)

        while True:
            answer = self._ask(page, prefix)
            for item in answer.get("Contents", ()):
                yield _object(item["Key"], item["Size"], item)
            if not answer.get("IsTruncated"):
                return
            if answer.get("NextContinuationToken") in (None, "", following.get("ContinuationToken")):
                raise ScratchError(f"{self._host} gave only part of the listing of {self.url(prefix)}")
            following["ContinuationToken"] = answer["NextContinuationToken"]

    def find(self, key: str) -> Object:
        answer = self._ask(lambda: self._client.head_object(Key=key, **self._common), key)
        self._base = self._base.removesuffix(f"/{urllib.parse.quote(key)}")
        return _object(key, answer["ContentLength"], answer)

    def read(self, item: Object, start: int, end: int) -> Bytes:
        chunks = list(self.stream(item, start, end, end - start))
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)

    def stream(self, item: Object, start: int, end: int, chunk_size: int) -> Iterator[Bytes]:
        """A range of the listed version of an object. After a fault, only the rest is asked for again."""
        chunks: Iterator[Any] | None = None

        def following() -> memoryview:
            nonlocal chunks
            # `chunks` is kept only if this read succeeds, so that a retry makes a new request.
            current, chunks = chunks or self._get(item, start, end, chunk_size), None
            if not (chunk := memoryview(next(current, b""))):
                raise ConnectionError
            chunks = current
            return chunk

        while start < end:
            try:
                chunk = self._ask(following, item.key)
            except Missing:
                raise ScratchError(f"{self.url(item.key)} vanished while it was being copied") from None
            start += len(chunk)
            # Reading to the end also frees the connection for the next request.
            if start > end or (start == end and self._ask(lambda: next(chunks or iter(()), None), item.key)):
                raise self._changed(item.key)
            yield chunk

    def _get(self, item: Object, start: int, end: int, chunk_size: int) -> Iterator[Any]:
        headers = {"Range": f"bytes={start}-{end - 1}", "User-Agent": self._client.meta.config.user_agent}
        headers |= {"If-Match": item.etag} if item.etag else {}
        headers |= {"x-amz-request-payer": "requester"} if self._pays else {}
        request = botocore.awsrequest.AWSRequest(
            "GET", f"{self._base}/{urllib.parse.quote(item.key)}", headers
        )
        request.context, request.stream_output = dict(self._context), True
        self._signer.sign("GetObject", request)
        answer = self._client._endpoint.http_session.send(request.prepare())
        if answer.status_code not in _SUCCESS:
            raise _refusal(answer)
        etag, length = answer.headers.get("ETag"), int(answer.headers.get("Content-Length", end - start))
        # Not every server honours If-Match.
        if etag and item.etag and etag.strip('"') != item.etag.strip('"'):
            raise self._changed(item.key)
        if length == item.size != end - start:
            message = f"{self._host} sent all of {self.url(item.key)} when it was asked for a range"
            raise ScratchError(message, "fetch it to shared storage with another tool, and stage that")
        if length != end - start:
            raise self._changed(item.key)
        return iter(lambda: answer.raw.read(chunk_size), b"")

    def _changed(self, key: str) -> ScratchError:
        hint = "copy it when nothing is writing to it"
        return ScratchError(f"{self.url(key)} changed while it was being copied", hint)

    def _ask(self, request: Callable[[], R], key: str) -> R:
        deadline = time.monotonic() + self._patience
        for attempt in itertools.count(1):
            try:
                return request()
            except _FAULTS as error:
                status, code = _answer(error)
                if not _is_temporary(error):
                    raise self._failure(error, key) from None
                is_busy = status in _BUSY and time.monotonic() < deadline
                if attempt >= self._attempts and not is_busy:
                    why = f"it answered {status} {code}".strip() if status else _trouble(error)
                    message = (
                        f"gave up on {self.url(key)} at {self._host} after {counted(attempt, 'attempt')}"
                    )
                    raise ScratchError(f"{message}: {why}", "AWS_MAX_ATTEMPTS allows more") from None
            time.sleep(min(10, 0.2 * 2 ** min(attempt, 6)) * random.uniform(0.5, 1))
        raise AssertionError

    def _failure(self, error: Exception, key: str) -> ScratchError:
        url, (status, code) = self.url(key), _answer(error)
        if not status:  # Credentials are fetched when they are first needed.
            return _unusable_settings(error)
        if code == "NoSuchBucket":
            return ScratchError(f"{self._host} has no bucket {self.name}", "check its name and the endpoint")
        if code == "InvalidObjectState":
            return ScratchError(f"{url} is in archival storage", "restore it first, or use --exclude")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or code in _BAD_CREDENTIALS:
            return Denied(f"access to {url} is denied ({code or status})", self._denial_hint(code))
        if status == HTTPStatus.NOT_FOUND:
            return Missing(f"there is nothing at {url}")
        if status in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
            return self._changed(key)
        return ScratchError(
            f"cannot read {url}: {self._host} answered {status} {code}".strip(), _SETTINGS_HINT
        )

    def _denial_hint(self, code: str) -> str:
        if self._is_unsigned:
            return "it may not be public; leave out --no-sign-request"
        if not self._credentials:
            return f"no credentials were found; {_SETTINGS_HINT}"
        payer = "" if self._pays or code in _BAD_CREDENTIALS else "; if the requester pays, --request-payer"
        return f"{_SETTINGS_HINT}. If the bucket is public, try --no-sign-request{payer}"


def _refusal(answer: Any) -> Exception:
    """The error that botocore's client would raise for this answer."""
    code = re.search(rb"<Code>(\w+)</Code>", answer.raw.read(_LONGEST_REFUSAL))
    facts = {"Error": {"Code": code[1].decode() if code else ""}}
    status = {"ResponseMetadata": {"HTTPStatusCode": answer.status_code}}
    error: Exception = botocore.exceptions.ClientError(facts | status, "GetObject")
    return error


def _answer(error: Exception) -> tuple[int, str]:
    """The HTTP status and S3's word for the error; 0 if the server did not answer."""
    if isinstance(error, botocore.exceptions.ClientError):
        code = re.fullmatch("[A-Za-z]+", error.response.get("Error", {}).get("Code") or "")
        return error.response["ResponseMetadata"]["HTTPStatusCode"], code[0] if code else ""
    return 0, ""


def _is_temporary(error: Exception) -> bool:
    status, code = _answer(error)
    if not status:
        return isinstance(error, _IN_TRANSIT)
    timed_out = status == HTTPStatus.REQUEST_TIMEOUT or code == "RequestTimeout"
    return timed_out or status in _BUSY or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _unusable_settings(error: Exception) -> ScratchError:
    if isinstance(error, botocore.exceptions.TokenRetrievalError | botocore.exceptions.SSOError):
        return ScratchError("your AWS SSO session has expired, or was never begun", "run: aws sso login")
    if isinstance(error, botocore.exceptions.MissingDependencyException):
        return ScratchError(
            "this AWS profile needs awscrt, as those of `aws login` do, and it is not installed",
            "use a profile with: credential_process = aws configure export-credentials --profile THIS_ONE",
        )
    if type(error).__name__.startswith("Login"):  # Older releases of botocore lack these classes.
        return ScratchError("your AWS login session cannot be used", "run: aws login")
    why = error if isinstance(error, _SAFE_TO_SHOW) else type(error).__name__
    return ScratchError(f"cannot use the AWS settings: {why}", _SETTINGS_HINT)


def _trouble(error: Exception) -> str:
    if re.search("(?i)certificate.verify.failed", str(error)):
        return "its certificate is not trusted, and AWS_CA_BUNDLE names no authority for it"
    if isinstance(error, botocore.exceptions.SSLError) and "No such file" in str(error):
        return "there is no file of certificate authorities; AWS_CA_BUNDLE can name one"
    return (
        "it did not answer in time" if re.search("(?i)timed? ?out", str(error)) else "the connection failed"
    )


def _time(text: Any) -> Any:
    """botocore's own parser would take most of the time of a long listing."""
    if isinstance(text, str) and re.fullmatch(r"\d{4}-[\d-]{5}T[\d:]{8}(\.\d{3})?Z", text):
        return datetime.datetime.fromisoformat(f"{text[:-1]}+00:00")
    return botocore.utils.parse_timestamp(text)


def _object(key: str, size: int, facts: Any) -> Object:
    return Object(key, size, int(facts["LastModified"].timestamp()), facts.get("ETag", ""))
