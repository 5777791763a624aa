"""Which version of a file a node holds, where times cannot tell: those of S3 objects and zip members are
whole seconds, and a file with hard links may have been rewritten during a copy that never settled that.

The list is in the target's work directory: a line with its format, then a record of 16 bytes for each file,
which are a hash of its path and a hash of its version. A file with no matching record is read again.
"""

import collections
import contextlib
import functools
import os
from typing import BinaryIO

import xxhash

from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.manifest import Entry, Inode, Linked, ObjectVersion, ZipPlace

_NAME, _HEADING = "versions", b"format 1\n"
_VERSIONED, _LINKED = (ObjectVersion, ZipPlace), (Inode, Linked)
_HASH = 8
_UNKNOWN = bytes(_HASH)


class Versions:
    """With no directory nothing is recorded: a cache entry's key fixes the version of all that is in it."""

    def __init__(self, work: Handle | None) -> None:
        self._work, self._has_changed = work, False

    def _version(self, entry: Entry) -> bytes | None:
        return b"%d" % entry.ctime_ns if isinstance(entry.detail, _LINKED) else entry.detail

    def matches(self, entry: Entry) -> bool:
        if not self._work or not (version := self._version(entry)):
            return True
        key = xxhash.xxh3_64_digest(entry.path)
        return key + xxhash.xxh3_64_digest(version) in self._records[key[:2]]

    def note(self, entry: Entry, is_known: bool = True) -> None:
        """Record the entry's version for its path. Without `is_known`, an older file may still be there, so
        the record matches no version."""
        if not self._work or not (version := self._version(entry)):
            return
        key = xxhash.xxh3_64_digest(entry.path)
        record = key + (xxhash.xxh3_64_digest(version) if is_known else _UNKNOWN)
        if record not in (records := self._records[key[:2]]):
            at = records.find(key) if key in records else len(records)
            records[at : at + len(record)], self._has_changed = record, True

    def save(self) -> None:
        if self._work and self._has_changed:
            with self._open(f"{_NAME}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
                file.writelines([_HEADING, *self._records.values()])
            os.rename(f"{_NAME}.new", _NAME, src_dir_fd=self._work.fd, dst_dir_fd=self._work.fd)
            self._has_changed = False

    @functools.cached_property
    def _records(self) -> dict[bytes, bytearray]:
        """Records with the same first two bytes are joined. An object for each takes ten times the memory."""
        records: dict[bytes, bytearray] = collections.defaultdict(bytearray)
        with contextlib.suppress(FileNotFoundError), self._open(_NAME, os.O_RDONLY) as file:
            if file.read(len(_HEADING)) == _HEADING:
                while len(record := file.read(2 * _HASH)) == 2 * _HASH:
                    records[record[:2]] += record
        return records

    def _open(self, name: str, flags: int) -> BinaryIO:
        assert self._work
        fd = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._work.fd)
        return open(fd, "wb") if flags & os.O_WRONLY else open(fd, "rb")


class EntryVersions(Versions):
    """The versions of all files in a cache entry, which show what a later entry may take from it."""

    def _version(self, entry: Entry) -> bytes:
        facts = b"%o %d %d %d " % (entry.mode, entry.size, entry.mtime_ns, entry.ctime_ns)
        return facts + (entry.detail if isinstance(entry.detail, _VERSIONED) else b"")
