"""Requests to one S3 bucket, with bounded retries.

botocore finds the settings and credentials, and lists: obstore reads no profile, and fails a whole listing
on one odd key. obstore reads the data, since it does so outside Python. Neither library's messages are
passed on, as a server's answer may quote the credentials.
"""

import datetime
import itertools
import os
import random
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import botocore.config
import botocore.exceptions
import botocore.session
import botocore.utils
import obstore.exceptions
import obstore.store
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
    obstore.exceptions.BaseError,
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
    botocore.exceptions.SSOError,
)
_IN_TRANSIT = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    obstore.exceptions.GenericError,
    urllib3.exceptions.HTTPError,
    ConnectionError,
)
_STATUSES = {
    obstore.exceptions.UnauthenticatedError: 401,
    obstore.exceptions.PermissionDeniedError: 403,
    FileNotFoundError: 404,
    obstore.exceptions.PreconditionError: 412,
}
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch")
# What obstore will not have in a key.
_ODD = re.compile(r"[\x00-\x1f\x7f]|(^|/)\.{0,2}(/|\Z)")
_SETTINGS_HINT = "check the AWS_* variables and the files in ~/.aws"


class Object(NamedTuple):
    key: str
    size: int
    mtime: int
    etag: str


class Denied(ScratchError):
    """The server will not let these credentials do that."""


class Missing(ScratchError):
    """There is no such key."""


class Bucket:
    def __init__(self, name: str, no_sign_request: bool, request_payer: bool) -> None:
        if no_sign_request and request_payer:
            raise UsageError("--request-payer needs credentials to charge", "leave out --no-sign-request")
        self.name, self._is_unsigned, self._pays = name, no_sign_request, request_payer
        self._common = {"Bucket": name} | ({"RequestPayer": "requester"} if request_payer else {})
        self._store: obstore.store.S3Store | None = None
        try:
            self._connect()
        except _FAULTS as error:
            why = error if isinstance(error, _SAFE_TO_SHOW) else type(error).__name__
            raise ScratchError(f"cannot use the AWS settings: {why}", _SETTINGS_HINT) from None

    def _connect(self) -> None:
        self._session = session = botocore.session.get_session()
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_time)
        attempts = session.get_config_variable("max_attempts")
        self._attempts, self._patience = (
            (max(1, int(attempts)), 0) if attempts else (_ATTEMPTS, _BUSY_SECONDS)
        )
        self._credentials: Any = None if self._is_unsigned else session.get_credentials()
        config = botocore.config.Config(
            signature_version="s3v4" if self._credentials else botocore.UNSIGNED,
            retries={"total_max_attempts": 1},
            connect_timeout=_CONNECT_TIMEOUT,
            read_timeout=_READ_TIMEOUT,
        )
        # The AWS CLI reads AWS_REGION, and botocore only AWS_DEFAULT_REGION.
        self._client = session.create_client("s3", os.environ.get("AWS_REGION") or None, config=config)
        self._client.meta.events.register("before-send.s3", self._note)
        self._host = urllib.parse.urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]

    def _note(self, request: Any, **_: object) -> None:
        self._last_request = request

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}".rstrip("/")

    def list(self, prefix: str) -> Iterator[Object]:
        following: dict[str, str] = {}

        def page() -> Any:
            return self._client.list_objects_v2(Prefix=prefix, **self._common, **following)

        while True:
            answer = self._ask(page, prefix)
            self._ask(lambda: self._open_store(""), prefix)
            for item in answer.get("Contents", ()):
                yield _object(item["Key"], item["Size"], item)
            if not answer.get("IsTruncated"):
                return
            if answer.get("NextContinuationToken") in (None, "", following.get("ContinuationToken")):
                raise ScratchError(f"{self._host} gave only part of the listing of {self.url(prefix)}")
            following["ContinuationToken"] = answer["NextContinuationToken"]

    def find(self, key: str) -> Object:
        answer = self._ask(lambda: self._client.head_object(Key=key, **self._common), key)
        self._ask(lambda: self._open_store(key), key)
        return _object(key, answer["ContentLength"], answer)

    def _open_store(self, key: str) -> None:
        """obstore goes where the request for `key` has just gone, after any redirect to another region."""
        if self._store:
            return
        request = self._last_request
        endpoint = request.url.partition("?")[0].removesuffix(urllib.parse.quote(key, "/~")).rstrip("/")
        region = re.search(rb"/([^/]+)/s3/aws4_request", request.headers.get("Authorization", b""))
        if self._credentials and not region:  # A directory bucket, which botocore alone can sign for.
            return
        options: Any = {
            "allow_http": True,
            "connect_timeout": f"{_CONNECT_TIMEOUT}s",
            "read_timeout": f"{_READ_TIMEOUT}s",
            "timeout": "1h",
        }
        if authorities := self._session.get_config_variable("ca_bundle"):
            with open(authorities, "rb") as file:
                options["root_certificate"] = file.read()
        self._store = obstore.store.S3Store(
            self.name,
            endpoint=endpoint,
            aws_endpoint_url_s3=endpoint,
            virtual_hosted_style_request=True,  # That is, the endpoint names the bucket already.
            region=region[1].decode() if region else "us-east-1",
            skip_signature=not region,
            request_payer=self._pays,
            credential_provider=self._current_credentials if region else None,
            client_options=options,
            retry_config={"max_retries": 0},
        )

    def _current_credentials(self) -> Any:
        current = self._credentials.get_frozen_credentials()
        # botocore renews them 10 minutes before they expire, and obstore asks 5 minutes before this time.
        expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=6)
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": expiry,
        }

    def read(self, item: Object, start: int, end: int) -> Bytes:
        chunks = list(self.stream(item, start, end, end - start))
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)

    def stream(self, item: Object, start: int, end: int, chunk_size: int) -> Iterator[Bytes]:
        """Part of that very version of an object. After a fault, it goes on from where it had got to."""
        chunks: Iterator[Any] | None = None

        def following() -> memoryview:
            nonlocal chunks
            # They are kept only if this succeeds, so that another attempt makes a new request.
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
        chunks: Iterator[Any]
        if self._store and not _ODD.search(item.key):
            options: Any = {"range": (start, end)} | ({"if_match": item.etag} if item.etag else {})
            result = self._store.get(item.key, options=options)
            etag, (first, last) = result.meta["e_tag"], result.range
            length = last - first
            chunks = iter([result.bytes()] if length <= chunk_size else result.stream(chunk_size))
        else:
            condition = {"IfMatch": item.etag} if item.etag else {}
            answer = self._client.get_object(
                Key=item.key, Range=f"bytes={start}-{end - 1}", **self._common, **condition
            )
            etag, length = answer.get("ETag"), answer.get("ContentLength", end - start)
            chunks = answer["Body"].iter_chunks(chunk_size)
        # Not every server honours If-Match.
        if length != end - start or (etag and item.etag and etag.strip('"') != item.etag.strip('"')):
            raise self._changed(item.key)
        return chunks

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
                may_pass = status >= 500 or status in (408, 429) or code == "RequestTimeout"
                may_pass |= not status and isinstance(error, _IN_TRANSIT)
                if not may_pass:
                    raise self._failure(error, key) from None
                is_busy = status in (429, 503) and time.monotonic() < deadline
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
        if isinstance(error, botocore.exceptions.ParamValidationError):
            return UsageError(f"'{self.name}' is not a bucket's name", "write s3://BUCKET/PREFIX")
        if code == "NoSuchBucket":
            return ScratchError(f"{self._host} has no bucket {self.name}", "check its name and the endpoint")
        if code == "InvalidObjectState":
            return ScratchError(f"{url} is in archival storage", "restore it first, or use --exclude")
        if status in (401, 403) or code in _BAD_CREDENTIALS:
            return Denied(f"access to {url} is denied ({code or status})", self._denial_hint(code))
        if status == 404:
            return Missing(f"there is nothing at {url}")
        if status in (412, 416):
            return self._changed(key)
        why = error if isinstance(error, _SAFE_TO_SHOW) else type(error).__name__
        why = f"{self._host} answered {status} {code}".strip() if status else why
        return ScratchError(f"cannot read {url}: {why}", _SETTINGS_HINT)

    def _denial_hint(self, code: str) -> str:
        if self._is_unsigned:
            return "it may not be public; leave out --no-sign-request"
        if not self._credentials:
            return f"no credentials were found; {_SETTINGS_HINT}"
        payer = "" if self._pays or code in _BAD_CREDENTIALS else "; if the requester pays, --request-payer"
        return f"{_SETTINGS_HINT}. If the bucket is public, try --no-sign-request{payer}"


def _answer(error: Exception) -> tuple[int, str]:
    """The HTTP status and S3's word for the error; 0 if the server did not answer."""
    if isinstance(error, botocore.exceptions.ClientError):
        code = re.fullmatch("[A-Za-z]+", error.response.get("Error", {}).get("Code") or "")
        return error.response["ResponseMetadata"]["HTTPStatusCode"], code[0] if code else ""
    status, code = re.search(r"status code: (\d+)", str(error)), re.search("<Code>([A-Za-z]+)<", str(error))
    return int(status[1]) if status else _STATUSES.get(type(error), 0), code[1] if code else ""


def _trouble(error: Exception) -> str:
    if re.search("(?i)certificate.verify.failed|InvalidCertificate", str(error)):
        return "its certificate is not trusted, and AWS_CA_BUNDLE names no authority for it"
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
