"""A tar archive as a source. It is read once, from start to end, and never stored."""

import itertools
import os
from collections.abc import Iterator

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
from slurm_scratch.staging.sources.archives import tar_format
from slurm_scratch.staging.sources.archives.compression import Decoder
from slurm_scratch.staging.sources.archives.tar_format import Header
from slurm_scratch.staging.sources.base import Stream
from slurm_scratch.staging.sources.blob import Blob, Bytes, Cursor
from slurm_scratch.staging.sources.members import Members, shortest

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


class Tar(Stream):
    def __init__(self, blob: Blob, name: str, decoder: Decoder) -> None:
        self.label, self.name, self._blob, self._decoder = blob.label, name, blob, decoder
        self.version = repr(blob.entry)
        # Links, empty files and replaced members take up room in the archive and next to none on disk.
        self.least_size = blob.entry.size // 2

    def batches(self, wanted: Filter) -> Iterator[Batch]:
        blocks = self._blob.blocks(0, self._blob.entry.size)
        batch, size = [], 0
        try:
            for piece in self._pieces(parallel.ahead(self._decoder(blocks)), wanted):
                if piece:
                    batch.append(piece)
                    size += len(piece.data)
                if not piece or size >= BLOCK or len(batch) >= _MOST_PIECES:
                    yield batch
                    batch, size = [], 0
        except EOFError:
            raise self._blob.cut_short() from None
        except ValueError as error:
            raise self._blob.damaged(str(error)) from None
        yield batch

    def _pieces(self, blocks: Iterator[Bytes], wanted: Filter) -> Iterator[Piece | None]:
        """None shows that the work goes on, while what is not wanted goes by."""
        cursor, numbers = Cursor(blocks), itertools.count()
        members = Members(self.label, wanted, self._blob.entry.mtime_ns)
        links = _Links(members)
        first = cursor.read(tar_format.RECORD)
        if first != bytes(tar_format.RECORD) and not tar_format.is_header(first):
            raise self._blob.not_an_archive()
        for header in tar_format.headers(first, cursor):
            entry = _entry(header, next(numbers), members)
            if entry and members.admit(entry) and links.pass_on(entry):
                if header.runs is None and (whole := cursor.at_hand(entry.size)) is not None:
                    yield Piece(entry, 0, entry.size, whole)
                else:
                    yield from _data(entry, header, cursor)
                continue
            yield None
            yield from (None for _ in cursor.views(header.stored))
        for entry in itertools.chain(members.directories(), links.standing()):
            yield Piece(entry._replace(number=next(numbers)), 0, 0, b"")


def _entry(header: Header, number: int, members: Members) -> Entry | None:
    code, name, link, mode, mtime_ns, size, stored, _ = header
    path, kind = shortest(name), _KINDS.get(code)
    if kind == FILE and not name.endswith(b"/"):  # The oldest format has no type for a directory.
        return Entry(number, FILE, mode & 0o777, size, stored, mtime_ns, 0, EVERY_NODE, path)
    if kind is not None:
        detail = (
            FirstName(shortest(link)) if kind == HARDLINK else LinkText(link) if kind == SYMLINK else None
        )
        kind = DIRECTORY if kind == FILE else kind
        return Entry(number, kind, mode & 0o1777, 0, 0, mtime_ns, 0, EVERY_NODE, path, detail)
    if code != _VOLUME_LABEL and members.wants(path):
        if code != _FIFO:
            raise members.refusal(path, _REFUSED.get(code, "is of an unknown type"))
        members.special.add(os.fsdecode(path))
    return None


def _data(entry: Entry, header: Header, cursor: Cursor) -> Iterator[Piece]:
    at = 0
    for offset, length in [(0, entry.size)] if header.runs is None else header.runs:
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
    """Links are made after all the files, so they wait here in case a later member takes their name."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._links: dict[bytes, Entry] = {}
        # For each target of a hard link, the number of the last member that has taken its name since.
        self._replaced: dict[bytes, int] = {}

    def pass_on(self, entry: Entry) -> bool:
        """True for a file."""
        if entry.kind == HARDLINK:
            if not entry.first_name or not manifest.is_inside(entry.first_name):
                raise self._members.refusal(entry.path, "is a hard link to a file outside the destination")
            if not self._members.wants(entry.first_name):
                why = f"is a hard link to {os.fsdecode(entry.first_name)}, which is left out"
                raise self._members.refusal(entry.path, why, "include both, or neither")
            if first := self._links.get(entry.first_name):
                entry = first._replace(path=entry.path)
            if entry.kind == HARDLINK and entry.first_name == entry.path:  # tar was given one file twice.
                return False
            if entry.kind == HARDLINK:
                self._replaced.setdefault(entry.first_name, -1)
        if entry.path in self._replaced:
            self._replaced[entry.path] = entry.number
        if entry.kind == FILE:
            self._links.pop(entry.path, None)
        else:
            self._links[entry.path] = entry
        return entry.kind == FILE

    def standing(self) -> Iterator[Entry]:
        for link in self._links.values():
            self._members.check_is_leaf(link)
            if link.kind == HARDLINK and self._replaced[link.first_name] > link.number:
                first = os.fsdecode(link.first_name)
                why = f"is a hard link to a version of {first} that a later member replaces"
                raise self._members.refusal(link.path, why)
            yield link
