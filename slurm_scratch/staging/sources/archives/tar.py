"""A tar archive as a source. It is read once, from start to end, and never stored."""

import itertools
import os
import shlex
from collections.abc import Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import manifest
from slurm_scratch.staging.files.frames import BLOCK, Batch, Piece
from slurm_scratch.staging.files.manifest import (
    DIRECTORY,
    EVERY_NODE,
    FILE,
    HARDLINK,
    SYMLINK,
    Entry,
    FirstName,
    LinkText,
)
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources.archives import compression, foreign, tar_format
from slurm_scratch.staging.sources.archives.compression import Decoder
from slurm_scratch.staging.sources.archives.tar_format import Header
from slurm_scratch.staging.sources.base import Stream
from slurm_scratch.staging.sources.blob import Blob, Bytes, Cursor
from slurm_scratch.staging.sources.members import LONGEST_NAME, Members, shortest
from slurm_scratch.staging.sources.table import NameTable
from slurm_scratch.text import counted, say

_KINDS = {
    b"0": FILE,
    b"\0": FILE,
    b"7": FILE,
    b"1": HARDLINK,
    b"2": SYMLINK,
    b"5": DIRECTORY,
    b"D": DIRECTORY,
}
_REFUSED = {b"3": "is a device node", b"4": "is a device node", b"M": "began in another volume"}
_FIFO, _VOLUME_LABEL = b"6", b"V"
_MOST_PIECES = 128
# These decoders cannot tell that their input was cut short.
_UNCHECKED = (iter, compression.uncompress)


class Tar(Stream):
    def __init__(self, blob: Blob, name: str, decoder: Decoder) -> None:
        self.label, self.name, self._blob, self._decoder = blob.label, name, blob, decoder
        self.version, self.archive_files = repr(blob.entry), blob.files
        # Links, empty files and replaced members take up room in the archive and next to none on disk.
        self.least_size = blob.entry.size // 2
        # Whether something else follows the compressed data.
        self._has_trailing = False

    def batches(self, wanted: Filter) -> Iterator[Batch]:
        members = Members(self.label, wanted, self._blob.entry.mtime_ns)
        batch, size = [], 0
        try:
            for piece in self._pieces(Cursor(parallel.ahead(self._blocks())), members):
                if piece:
                    batch.append(piece)
                    size += len(piece.data)
                if not piece or size >= BLOCK or len(batch) >= _MOST_PIECES:
                    yield batch
                    batch, size = [], 0
        except tar_format.PastLimit as error:
            raise members.past_limit(str(error)) from None
        except MemoryError:
            raise self._blob.too_demanding() from None
        except EOFError:
            raise self._blob.cut_short() from None
        except ValueError as error:
            raise self._blob.damaged(str(error)) from None
        yield batch

    def _blocks(self) -> Iterator[Bytes]:
        try:
            yield from self._decoder(self._blob.blocks(0, self._blob.entry.size))
        except compression.Trailing:
            self._has_trailing = True

    def _pieces(self, cursor: Cursor, members: Members) -> Iterator[Piece | None]:
        """Yields None while it passes over a member, so that the caller sees progress."""
        first = cursor.peek(tar_format.RECORD)
        if not first or not tar_format.starts_like_tar(first):
            if first.startswith(b"PK\3\4"):
                raise self._blob.not_an_archive("a zip inside another format")
            if compression.recognise(first):
                raise self._blob.not_an_archive("compressed twice")
            raise self._blob.not_an_archive(foreign.name(first) or "a single compressed file")
        headers, numbers, links = tar_format.Headers(cursor), itertools.count(), _Links(members)
        for header in headers:
            entry = _entry(header, next(numbers), members)
            if entry and entry.kind == DIRECTORY:
                links.replace(entry)
            if not (entry and members.admit(entry) and links.pass_on(entry)):
                yield None
                yield from (None for _ in cursor.views(header.stored))
            elif header.runs is None and (whole := cursor.at_hand(entry.size)) is not None:
                yield Piece(entry, 0, entry.size, whole)
            else:
                yield from _data(entry, header, cursor)
        if headers.trailing and not next(numbers):  # Many files start with zeros, as disk images do.
            raise self._blob.not_an_archive()
        self._check_end(headers)
        for entry in itertools.chain(members.directories(), links.symlinks()):
            yield Piece(entry._replace(number=next(numbers)), 0, 0, b"")

    def _check_end(self, headers: tar_format.Headers) -> None:
        if not headers.is_marked:
            if self._has_trailing:
                raise ValueError(compression.CORRUPT)
            if self._decoder in _UNCHECKED:
                raise self._unmarked()
            say(f"{self.label} has no end marker, but its compressed data is whole")
        if headers.trailing or self._has_trailing:
            amount = "what lies" if self._has_trailing else counted(headers.trailing, "byte")
            say(f"ignored {amount} after the end of {self.label}")

    def _unmarked(self) -> ScratchError:
        file = shlex.quote(self._blob.name)
        if self._decoder is iter:
            way = f"add the marker, to it or a copy: truncate -s +1024 {file}"
        else:
            way = f"stage the output of: zcat {file} | gzip"
        message = f"{self.label} has no end marker, so it may have been cut short"
        return ScratchError(message, f"fetch it again or, if you know that it is whole, {way}")


def _entry(header: Header, number: int, members: Members) -> Entry | None:
    code, name, link, mode, mtime_ns, size, stored, _ = header
    path, kind = members.path(name), _KINDS.get(code)
    if kind is None:
        if code == _VOLUME_LABEL or not members.wants(path):
            return None
        if code in _REFUSED:
            raise members.refusal(path, _REFUSED[code])
        if code == _FIFO:
            members.special.add(os.fsdecode(path))
            return None
        kind = FILE  # As POSIX asks.
        members.unknown.add(os.fsdecode(path))
    mtime_ns = members.time(path, mtime_ns)
    if kind == FILE:
        return Entry(number, FILE, mode & 0o777, size, stored, mtime_ns, 0, EVERY_NODE, path)
    if len(link) > LONGEST_NAME:
        raise members.past_limit(f"a link longer than {LONGEST_NAME:,} bytes")
    detail = FirstName(shortest(link)) if kind == HARDLINK else LinkText(link) if kind == SYMLINK else None
    return Entry(number, kind, mode & 0o1777, 0, 0, mtime_ns, 0, EVERY_NODE, path, detail)


def _data(entry: Entry, header: Header, cursor: Cursor) -> Iterator[Piece]:
    at, runs = 0, (0, entry.size) if header.runs is None else header.runs
    for offset, length in zip(runs[::2], runs[1::2], strict=True):
        if at < offset:
            yield Piece(entry, at, offset - at, b"")
        at = offset
        while at < offset + length:
            view = cursor.some(offset + length - at)
            yield Piece(entry, at, len(view), view)
            at += len(view)
    if at < entry.size or not entry.size:
        yield Piece(entry, at, entry.size - at, b"")


class _Links:
    """Symlinks are made after all else, so they wait here in case a later member takes their name."""

    def __init__(self, members: Members) -> None:
        self._members, self._waiting = members, NameTable()

    def pass_on(self, entry: Entry) -> bool:
        """Keep a symlink for later. True if `entry` is to be made at once: a file, or a hard link to one."""
        if entry.kind == HARDLINK:
            if not entry.first_name or not manifest.is_inside(entry.first_name):
                raise self._members.refusal(entry.path, "is a hard link to a file outside the destination")
            if not self._members.wants(entry.first_name):
                why = f"is a hard link to {os.fsdecode(entry.first_name)}, which is left out"
                raise self._members.refusal(entry.path, why, "include both, or neither")
            if entry.first_name == entry.path:  # tar was given one file twice.
                return False
            if (first := self._waiting.get(entry.first_name)) and first.kind == SYMLINK:
                entry = first._replace(path=entry.path)
        if entry.kind == SYMLINK:
            self._waiting.put(entry)
            return False
        self.replace(entry)
        return True

    def replace(self, entry: Entry) -> None:
        """A symlink that waits for this entry's name will not be made."""
        if self._waiting.get(entry.path):
            self._waiting.put(entry)

    def symlinks(self) -> Iterator[Entry]:
        for link in self._waiting.entries():
            if link.kind == SYMLINK:
                self._members.check_is_leaf(link)
                yield link
