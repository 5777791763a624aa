"""A row for each name in a save, and tables of them that hold millions in little memory."""

import contextlib
import heapq
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import chunks
from slurm_scratch.staging.files.manifest import SYMLINK, is_inside
from slurm_scratch.units import KiB

# Of all that a save keeps in DEST.
FORMAT = 1

# A row's state.
CHANGED = 0  # It is not known to be at DEST.
INHERITED = 1  # It came from DEST, or from an earlier run's record, and has not changed.
SAVED = 2
STAGED = 3  # It has been uploaded whole.
TAIL = 4  # What it has grown by has been uploaded.
SAME = 5  # Another node saves the same contents under its name.
DROPPED = 6  # PATH held it, and no longer does.
ASIDE = 7  # Someone else's file has its name, so it is in rescued-*.
TREE = 8  # In a commit: a new directory that takes its name with all that is in it.

# A row's flags.
OPEN = 1  # It was open for writing, so it may be half written.
WAS_OPEN = 2  # So was the version that it replaces.
UNSURE = 4  # Its times would not show another change.
LINKED = 8  # It may have other names.
FOLLOWED = 16  # It was reached through a symlink, and `link` is its real path.
SPARSE = 32
FROM_DEST = 64  # The version that it replaces was INHERITED.
NEW_MODE = 128  # COMMAND changed its mode; for a directory in a commit, it is new.
HELD = 256  # It is left out of this save, and stays at DEST as it was.
DATABASE = 512  # It is SQLite's.
GREW = 1024  # The version that it replaces is the start of it.

_HEAD = struct.Struct("<HHHBBHHqqqQQqqQIQ")
_CHUNK = 128 * KiB
_SORTED_RUN = 30_000


class Row(NamedTuple):
    # Below PATH, and below the directory that holds every node's DEST.
    path: bytes
    name: bytes
    link: bytes
    kind: int
    state: int = CHANGED
    flags: int = 0
    mode: int = 0
    size: int = 0
    mtime: int = 0
    ctime: int = 0
    inode: int = 0
    # Of the contents, or of a symlink's text; 0 if it is not known.
    digest: int = 0
    # The version that DEST had under `name`, if this node knows of one.
    was_size: int = -1
    was_stamp: int = 0
    was_digest: int = 0
    # In a commit: the node's number, and the key of the TREE that it is in.
    node: int = 0
    tree: int = 0

    @property
    def stamp(self) -> int:
        """With the size, this tells versions apart at DEST, where a symlink may not keep its time."""
        return self.digest >> 1 if self.kind == SYMLINK else self.mtime

    @property
    def version(self) -> tuple[int, int, int, int]:
        """What a write to a file changes."""
        return self.size, self.mtime, self.ctime, self.inode

    def having(self, name: bytes, state: int, flags: int, digest: int) -> "Row":
        """Without the version that it replaces. `_replace` is too slow to call for every row."""
        return Row(self.path, name, self.link, self.kind, state, flags, self.mode, *self.version, digest)

    @property
    def is_present(self) -> bool:
        """Whether PATH holds it, and it is part of this save."""
        return self.state != DROPPED and not self.flags & HELD

    def pack(self) -> bytes:
        path, name, link = self[:3]
        return b"%b%b%b%b" % (_HEAD.pack(len(path), len(name), len(link), *self[3:]), path, name, link)


def key(path: bytes) -> int:
    return xxhash.xxh3_64_intdigest(path)


def unpack(data: bytes) -> list[Row]:
    rows, at, new = [], 0, tuple.__new__
    while at < len(data):
        fields = _HEAD.unpack_from(data, at)
        path = at + _HEAD.size
        name = path + fields[0]
        link = name + fields[1]
        at = link + fields[2]
        rows.append(new(Row, (data[path:name], data[name:link], data[link:at], *fields[3:])))
    return rows


class Table:
    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._chunks, self._packed, self.count = chunks.Chunks(), bytearray(), 0
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self._packed += row.pack()
        self.count += 1
        if len(self._packed) >= _CHUNK:
            self._seal()

    def _seal(self) -> None:
        if self._packed:
            self._chunks.append(zlib.compress(self._packed, 1))
            self._packed = bytearray()

    def __iter__(self) -> Iterator[Row]:
        self._seal()
        for chunk in self._chunks.each():
            yield from unpack(zlib.decompress(chunk))

    def __reversed__(self) -> Iterator[Row]:
        self._seal()
        for chunk in self._chunks.each(backwards=True):
            yield from reversed(unpack(zlib.decompress(chunk)))

    def write(self, path: str, header: dict[str, Any], durable: bool = True) -> None:
        """A line of JSON, then the rows. The file appears whole or not at all."""
        self._seal()
        temporary = f"{path}.{os.urandom(4).hex()}.tmp"
        try:
            with open(temporary, "xb") as file:
                file.write(json.dumps({"format": FORMAT, **header}).encode() + b"\n")
                chunks.write(file, self._chunks.each())
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            os.rename(temporary, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise


def read_header(path: str) -> dict[str, Any]:
    with open(path, "rb") as file, _checked(path):
        header: dict[str, Any] = json.loads(file.readline(1 << 24))
        if header["format"] > FORMAT:
            raise ScratchError(f"a later version of slurm-scratch wrote {path}", "use that version")
    return header


def read(path: str) -> Iterator[Row]:
    with open(path, "rb") as file, _checked(path):
        file.readline()
        for chunk in chunks.read(file):
            for row in unpack(zlib.decompressobj().decompress(chunk, 2 * _CHUNK)):
                if not (is_inside(row.name) and (row.path == row.name or is_inside(row.path))):
                    raise ValueError("a name leads outside")
                yield row


@contextlib.contextmanager
def _checked(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, zlib.error, struct.error):
        raise ScratchError(f"{path} is damaged", "delete it; the results beside it are plain files") from None


def order(row: Row) -> tuple[int, bytes]:
    """That of a listing: level by level, and in each by name."""
    return row.path.count(b"/"), row.path.replace(b"/", b"\0")


def joined(these: Iterable[Row], those: Iterable[Row]) -> Iterator[tuple[Row | None, Row | None]]:
    """The rows of each path in two listings."""
    others = iter(those)
    other = next(others, None)
    for row in these:
        while other and other.path != row.path and order(other) < order(row):
            yield None, other
            other = next(others, None)
        if other and other.path == row.path:
            yield row, other
            other = next(others, None)
        else:
            yield row, None
    while other:
        yield None, other
        other = next(others, None)


def in_order(rows: Iterable[Row], by: Callable[[Row], Any]) -> Iterator[Row]:
    runs = [Table(sorted(run, key=by)) for run in parallel.batched(rows, _SORTED_RUN)]
    return heapq.merge(*runs, key=by)


class KeyMap:
    """From 64-bit keys to a few numbers, in a tenth of the memory that a dict takes."""

    def __init__(self, values: str = "") -> None:
        """`values` is a format of the struct module."""
        self._values = struct.Struct(f"<{values}")
        self._buckets: dict[int, bytearray] = {}

    def put(self, key: int, *values: int) -> None:
        bucket = self._buckets.setdefault(key & 0x1FFF, bytearray())
        bucket += key.to_bytes(8, "little") + self._values.pack(*values)

    def get(self, key: int) -> tuple[int, ...] | None:
        bucket = self._buckets.get(key & 0x1FFF, b"")
        at = bucket.rfind(key.to_bytes(8, "little"))
        return None if at < 0 else self._values.unpack_from(bucket, at + 8)

    def __contains__(self, key: int) -> bool:
        return self.get(key) is not None
