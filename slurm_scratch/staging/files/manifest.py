"""What a source holds: a list of entries that is kept compressed, and streamed when it is read."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files.chunks import Chunks
from slurm_scratch.units import KiB

DIRECTORY, FILE, SYMLINK, HARDLINK, CHUNK = range(5)
EVERY_NODE = -1

_RECORD = struct.Struct("<IBHQQqqiHH")
_CHUNK_SIZE = 256 * KiB
# About 10 MiB of entries.
_MOST_REMEMBERED = 32_000
_LATEST = (1 << 63) - 1
_BLOCK = 4096


class LinkText(bytes):
    """What a symlink says."""


class FirstName(bytes):
    """The path of the file of which a hard link is another name."""


class Inode(bytes):
    """Equal for the names of one file on disk, until `walk.join_hard_links` has joined them."""


class Linked(bytes):
    """Replaces an `Inode` once hard links are joined. The file had other names, here or elsewhere."""


LINKED = Linked(b"+")


class ObjectVersion(bytes):
    """The ETag and key under which a file is in S3."""


class ZipPlace(bytes):
    """Where a file's data is in a zip."""


Detail = LinkText | FirstName | Inode | ObjectVersion | ZipPlace | Linked
# In a file's record, the upper half of the kind is an index into these.
_FILE_DETAILS: tuple[type[Detail], ...] = (Inode, ObjectVersion, ZipPlace, Linked)


class Entry(NamedTuple):
    number: int
    kind: int
    mode: int
    size: int
    # The bytes that are not holes.
    stored: int
    mtime_ns: int
    ctime_ns: int
    # The index of the one node that gets it, under --shard.
    owner: int
    # Relative to the top of the source, whose own path is empty.
    path: bytes
    detail: Detail | None = None

    @property
    def link_text(self) -> LinkText:
        assert isinstance(self.detail, LinkText)
        return self.detail

    @property
    def first_name(self) -> FirstName:
        assert isinstance(self.detail, FirstName)
        return self.detail

    @property
    def footprint(self) -> int:
        """About how many bytes the entry takes on a disk."""
        if self.kind == FILE:
            return -(-self.stored // _BLOCK) * _BLOCK
        return _BLOCK if self.kind == DIRECTORY else 0


def pack(entry: Entry, number: int) -> bytes:
    _, kind, mode, size, stored, mtime, ctime, owner, path, detail = entry
    if detail and kind == FILE:
        kind |= _FILE_DETAILS.index(type(detail)) << 4
    tail = detail or b""
    try:
        head = _RECORD.pack(number, kind, mode, size, stored, mtime, ctime, owner, len(path), len(tail))
    except struct.error:
        if abs(mtime) > _LATEST:
            return pack(entry._replace(mtime_ns=_LATEST if mtime > 0 else -_LATEST), number)
        raise ScratchError(f"{os.fsdecode(path[:200])} has too long a name, or too large a size") from None
    return head + path + tail


def unpack(data: bytes, at: int) -> tuple[Entry, int]:
    """The entry at an offset, and where it ends. Raises ValueError for one that is not safe to write."""
    try:
        number, code, mode, size, stored, mtime, ctime, owner, path_size, tail = _RECORD.unpack_from(data, at)
    except struct.error:
        raise ValueError("an entry is cut short") from None
    middle = at + _RECORD.size + path_size
    end, kind, path = middle + tail, code & 15, data[middle - path_size : middle]
    if end > len(data) or (code != FILE and (kind > CHUNK or code >> 4 >= len(_FILE_DETAILS))):
        raise ValueError("an entry is malformed")
    detail: Detail | None = None
    if kind in (SYMLINK, HARDLINK):
        detail = (LinkText if kind == SYMLINK else FirstName)(data[middle:end])
    elif tail:
        detail = _FILE_DETAILS[code >> 4](data[middle:end])
    if not is_inside(path) or (kind == HARDLINK and not is_inside(data[middle:end])):
        raise ValueError(f"{os.fsdecode(path)} would land outside the destination")
    # Every node does this for every file, and a named tuple's own constructor is slow.
    return tuple.__new__(Entry, (number, kind, mode, size, stored, mtime, ctime, owner, path, detail)), end


def is_inside(path: bytes) -> bool:
    """Whether `path` is in its shortest form, and stays below the directory that it is relative to."""
    wrapped = "/" + path.decode("latin-1") + "/"  # Text is searched faster than bytes.
    return not path or not ("//" in wrapped or "/./" in wrapped or "/../" in wrapped or "\0" in wrapped)


class Manifest:
    """Entries, numbered as they are added. A directory comes before what is in it.

    With `remember`, the first entries are decoded only once, however often they are read."""

    def __init__(
        self, entries: Iterable[Entry] = (), keep_numbers: bool = False, remember: bool = False
    ) -> None:
        self._keep_numbers = keep_numbers
        self._decoded: dict[int, list[Entry]] = {}
        self._room = _MOST_REMEMBERED if remember else 0
        self.count = self.files = self.size = self.footprint = 0
        self._records = bytearray()
        # Each is a compressed run of records.
        self._chunks = Chunks()
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        self._records += pack(entry, entry.number if self._keep_numbers else self.count)
        self.count += 1
        if entry.kind == FILE:
            self.files += 1
            self.size += entry.size
            self.footprint += entry.footprint
        if len(self._records) >= _CHUNK_SIZE:
            self._seal()

    def add_chunk(self, chunk: bytes) -> None:
        """Take one of another manifest's `chunks`. This keeps no totals."""
        self._chunks.append(chunk)

    def _seal(self) -> None:
        if self._records:
            records, self._records = self._records, bytearray()
            self.add_chunk(zlib.compress(records, 1))

    def chunks(self, backwards: bool = False) -> Iterator[bytes]:
        self._seal()
        return self._chunks.each(backwards)

    def digest(self) -> str:
        """The digest changes with any entry's name, size, mode or times."""
        digest = xxhash.xxh3_128()
        for chunk in self.chunks():
            digest.update(zlib.decompress(chunk))
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Entry]:
        for index, chunk in enumerate(self.chunks()):
            if (entries := self._decoded.get(index)) is None:
                entries = _entries(chunk)
                if len(entries) <= self._room:
                    self._decoded[index], self._room = entries, self._room - len(entries)
            yield from entries

    def __reversed__(self) -> Iterator[Entry]:
        for chunk in self.chunks(backwards=True):
            yield from reversed(_entries(chunk))


def _entries(chunk: bytes) -> list[Entry]:
    entries, at = [], 0
    try:
        records = zlib.decompressobj().decompress(chunk, 2 * _CHUNK_SIZE)
        while at < len(records):
            entry, at = unpack(records, at)
            entries.append(entry)
    except (ValueError, zlib.error) as error:
        raise ScratchError(f"refused a manifest: {error}") from None
    return entries
