"""An S3 prefix or object as a source. The calling node reads it, in parallel ranges, for all the nodes."""

import itertools
import re
from collections.abc import Iterable, Iterator

from slurm_scratch.errors import UsageError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.frames import BLOCK, Batch, Piece
from slurm_scratch.staging.files.manifest import DIRECTORY, EVERY_NODE, FILE, Entry, ObjectVersion
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources import blob
from slurm_scratch.staging.sources.base import Listed, Source
from slurm_scratch.staging.sources.members import Members
from slurm_scratch.staging.sources.s3.bucket import MOST_CONNECTIONS, Bucket, Denied, Missing, Object
from slurm_scratch.units import MiB

# Each request costs a round trip, so ranges grow with the work, while every worker still gets several.
_SHORTEST_RANGE, _LONGEST_RANGE = 8 * MiB, 64 * MiB
# The least that is taken from a range at a time. It stays in the processor's cache until it is written.
_CHUNK = 3 * BLOCK // 4


def open_url(url: str, extract: bool, no_sign_request: bool, request_payer: bool) -> Source:
    """The objects below PREFIX/ or, if there are none, the object called PREFIX."""
    name, _, key = url.removeprefix("s3://").rstrip("/").partition("/")
    if "@" in name or re.search(r":\d+\Z", name):
        raise UsageError("an s3:// source cannot hold credentials or a host", "set the AWS_* variables")
    if not name or re.search("[\ud800-\udfff]", url):  # Those stand for bytes that are not UTF-8.
        raise UsageError(f"'{url}' is not a place in S3", "write s3://BUCKET/PREFIX")
    bucket = Bucket(name, no_sign_request, request_payer)
    listing, denial = bucket.list(key and f"{key}/"), None
    try:
        if first := next(listing, None):
            return Prefix(bucket, key, first, listing)
    except Denied as error:  # A policy may let an object be read, and not listed.
        denial = error
    try:
        if not key:
            raise Missing(f"there is nothing in {bucket.url('')}")
        item = bucket.find(key)
    except (Denied, Missing) as error:
        raise denial or error from None
    if not extract:
        return Single(bucket, item)
    from slurm_scratch.staging.sources.archives.detect import open_archive

    return open_archive(ObjectBlob(bucket, item))


def _entry(item: Object, path: bytes) -> Entry:
    mtime_ns, version = item.mtime * 10**9, ObjectVersion(f"{item.etag}\0{item.key}".encode())
    return Entry(0, FILE, 0o644, item.size, item.size, mtime_ns, mtime_ns, EVERY_NODE, path, version)


def _object(entry: Entry) -> Object:
    assert isinstance(entry.detail, ObjectVersion)
    etag, _, key = entry.detail.decode().partition("\0")
    return Object(key, entry.size, 0, etag)


class _Objects(Listed):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self.label = bucket, bucket.url(key)
        self.name = self.label.rpartition("/")[2]

    def read(self, files: Iterable[Entry], count: int, size: int) -> Iterator[Batch]:
        # S3 gives a connection about 100 MB/s, and a processor takes in several times that.
        workers = min(32, max(8, 4 * parallel.cpus())) if size > count * BLOCK else MOST_CONNECTIONS
        length = max(_SHORTEST_RANGE, min(_LONGEST_RANGE, size // (4 * workers * MiB) * MiB))

        def fetch(entry: Entry, at: int) -> Iterator[Batch]:
            if not entry.size:
                yield [Piece(entry, 0, 0, b"")]
            for chunk in self._bucket.stream(_object(entry), at, min(at + length, entry.size), _CHUNK):
                views = enumerate(blob.split(chunk))
                yield [Piece(entry, at + number * BLOCK, len(view), view) for number, view in views]
                at += len(chunk)

        ranges = (fetch(entry, start) for entry in files for start in range(0, entry.size or 1, length))
        return parallel.interleave(ranges, min(workers, count + size // length) or 1)


class Prefix(_Objects):
    def __init__(self, bucket: Bucket, key: str, first: Object, rest: Iterator[Object]) -> None:
        super().__init__(bucket, key)
        self._prefix, self._mtime = key and f"{key}/", first.mtime
        self._listing = itertools.chain([first], rest)

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        members = Members(self.label, wanted, self._mtime * 10**9)
        return members.tree((self._listed(item, members) for item in self._listing), later_replaces=False)

    def _listed(self, item: Object, members: Members) -> Entry:
        entry = _entry(item, members.path(item.key.removeprefix(self._prefix).lstrip("/").encode()))
        if item.key.endswith("/") and not item.size:
            return entry._replace(kind=DIRECTORY, mode=0o755, detail=None)
        return entry


class Single(_Objects):
    def __init__(self, bucket: Bucket, item: Object) -> None:
        super().__init__(bucket, item.key)
        self._item = item

    def entries(self, wanted: Filter, hard_links: bool) -> list[Entry]:
        return [_entry(self._item, b"")]


class ObjectBlob(blob.Blob):
    workers, read_size = 16, _SHORTEST_RANGE

    def __init__(self, bucket: Bucket, item: Object) -> None:
        self._bucket, self._item, self.label = bucket, item, bucket.url(item.key)
        self.name = self.label.rpartition("/")[2]
        # A zip's members are current only if they were written after this, which S3 has rounded down.
        self.entry = _entry(item, b"")._replace(ctime_ns=(item.mtime + 1) * 10**9)

    def read(self, start: int, end: int) -> blob.Bytes:
        return self._bucket.read(self._item, start, end)
