"""A zip archive as a source. Only the members that a node lacks are read, several at a time."""

import os
import re
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.frames import BLOCK, Batch, Piece
from slurm_scratch.staging.files.manifest import (
    DIRECTORY,
    EVERY_NODE,
    FILE,
    SYMLINK,
    Entry,
    LinkText,
    ZipPlace,
)
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources.archives import compression, zip_format
from slurm_scratch.staging.sources.base import Listed
from slurm_scratch.staging.sources.blob import Blob, Bytes, Cursor
from slurm_scratch.staging.sources.members import LONGEST_NAME, MOST_MEMBERS, OTHER_TOOL, Members
from slurm_scratch.text import counted, say
from slurm_scratch.units import KiB

_DECODERS: dict[int, compression.Decoder] = {
    0: iter,
    8: compression.deflate,
    9: compression.deflate64,  # Windows Explorer's choice for large files.
    12: compression.bzip2,
    93: compression.zstd,
    95: compression.xz,
}
_LZMA = 14
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 96: "JPEG", 97: "WavPack", 98: "PPMd"}
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: DIRECTORY, stat.S_IFLNK: SYMLINK}
_PLACE = struct.Struct("<QQQIH")
_MOST_FILES = 128
# Reading this much that is not wanted costs less than another request.
_GAP = 64 * KiB


class _Place(NamedTuple):
    """Where a file's data is. Its entry keeps this as a `ZipPlace`."""

    offset: int
    end: int
    compressed: int
    crc: int
    method: int


def _place(entry: Entry) -> _Place:
    assert isinstance(entry.detail, ZipPlace)
    return _Place._make(_PLACE.unpack(entry.detail))


class Zip(Listed):
    def __init__(self, blob: Blob, name: str, start: bytes) -> None:
        self.label, self.name, self._blob = blob.label, name, blob
        self.archive_files = blob.files
        try:
            self._directory = zip_format.find_directory(blob, start.startswith(zip_format.LOCAL_MAGIC))
        except (zip_format.Split, EOFError, ValueError) as error:
            if isinstance(error, zip_format.Split) or re.search(r"(?i)\.z\d{2,}\Z", blob.name):
                hint = "join the parts with: zip -s 0 PART.zip --out WHOLE.zip"
                raise ScratchError(f"{self.label} is one part of a split archive", hint) from None
            if not start.startswith(b"PK"):
                raise blob.not_an_archive() from None
            raise blob.cut_short() if isinstance(error, EOFError) else blob.damaged(str(error)) from None

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        members, directory = Members(self.label, wanted, self._blob.entry.mtime_ns), self._directory
        if directory.members > MOST_MEMBERS:
            raise members.past_limit(f"more members than {MOST_MEMBERS:,}")
        for count, where in (directory.leading, "before the start"), (directory.trailing, "after the end"):
            if count:
                say(f"ignored {counted(count, 'byte')} {where} of {self.label}")
        try:
            yield from members.tree(self._listed(members), later_replaces=True)
        except EOFError:
            raise self._blob.cut_short() from None
        except ValueError as error:
            raise self._blob.damaged(str(error)) from None

    def _listed(self, members: Members) -> Iterator[Entry]:
        changed = self._blob.entry.ctime_ns
        for member in zip_format.members(self._blob, self._directory):
            path, kind = members.path(member.name), _KINDS.get(stat.S_IFMT(member.mode))
            if not members.wants(path):
                continue
            if stat.S_ISCHR(member.mode) or stat.S_ISBLK(member.mode):
                raise members.refusal(path, "is a device node")
            if kind is None and not member.size:
                members.special.add(os.fsdecode(path))
                continue
            kind = FILE if kind is None else kind  # zip gives what it read from a pipe the pipe's type.
            if kind != DIRECTORY and (member.is_encrypted or member.method not in (*_DECODERS, _LZMA)):
                method = f"{member.method} ({_OTHER_METHODS.get(member.method, 'unknown')})"
                why = "is encrypted" if member.is_encrypted else f"uses compression method {method}"
                raise members.refusal(path, why, OTHER_TOOL)
            place = _PLACE.pack(member.offset, member.end, member.compressed, member.crc, member.method)
            mode, size, mtime_ns = member.mode & 0o777, member.size, member.mtime * 10**9
            entry = Entry(0, kind, mode, size, size, mtime_ns, changed, EVERY_NODE, path, ZipPlace(place))
            if kind != FILE:
                pieces = self._stream(entry) if kind == SYMLINK and size < LONGEST_NAME else ()
                text = LinkText(b"".join(piece.data for piece in pieces)) if kind == SYMLINK else None
                entry = entry._replace(size=0, stored=0, detail=text)
            yield entry

    def read(self, files: Iterable[Entry], count: int, size: int) -> Iterator[Batch]:
        workers = max(self._blob.workers, min(parallel.cpus(), 8))
        for batches in parallel.ordered(self._unpack, self._groups(files), workers):
            yield from batches

    def _groups(self, files: Iterable[Entry]) -> Iterator[list[Entry]]:
        """One large file, or small ones that lie close enough together for one read."""
        group: list[Entry] = []
        start = last = size = 0
        for entry in files:
            place = _place(entry)
            size += entry.size + len(entry.path)
            is_near = 0 <= place.offset - last <= _GAP and place.end - start <= self._blob.read_size
            if group and (size > self._blob.read_size or not is_near or len(group) >= _MOST_FILES):
                yield group
                group, size = [], entry.size + len(entry.path)
            if not group:
                start = place.offset
            last = place.end
            group.append(entry)
        if group:
            yield group

    def _unpack(self, group: list[Entry]) -> Iterable[Batch]:
        first, last = _place(group[0]), _place(group[-1])
        if max(group[0].size, first.compressed) > self._blob.read_size:
            return ([piece] for piece in parallel.ahead(self._stream(group[0])))
        span = memoryview(self._blob.read(first.offset, last.end))
        batches: list[Batch] = [[]]
        size = 0
        for entry in group:
            for piece in self._pieces(entry, iter([span[_place(entry).offset - first.offset :]])):
                if size >= BLOCK:
                    batches.append([])
                    size = 0
                batches[-1].append(piece)
                size += piece.length
        return batches

    def _stream(self, entry: Entry) -> Iterator[Piece]:
        place = _place(entry)
        return self._pieces(entry, self._blob.blocks(place.offset, place.end))

    def _pieces(self, entry: Entry, blocks: Iterator[Bytes]) -> Iterator[Piece]:
        """A file gets its name with its last piece, so that piece is kept back until the checksum matches."""
        place, cursor = _place(entry), Cursor(blocks)
        piece, at, crc = Piece(entry, 0, 0, b""), 0, 0
        try:
            zip_format.skip_local_header(cursor)
            packed = cursor.views(place.compressed)
            unpacked: Iterator[Bytes]
            if place.method == _LZMA:
                unpacked = compression.zip_lzma(packed, entry.size)
            else:
                unpacked = _DECODERS[place.method](packed)
            for data in filter(None, unpacked):
                if at + len(data) > entry.size:
                    raise ValueError
                if at:
                    yield piece
                piece = Piece(entry, at, len(data), data)
                at += len(data)
                crc = zlib.crc32(data, crc)
            if (at, crc) == (entry.size, place.crc):
                yield piece
                return
        except MemoryError:
            raise self._blob.too_demanding() from None
        except (EOFError, ValueError):
            pass
        raise self._blob.damaged(f"{os.fsdecode(entry.path)} does not match its checksum")
