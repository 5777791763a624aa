"""Reads what release 0.2 stored in format 1, and gives it in today's types."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from slurm_scratch.staging.files import chunks
from slurm_scratch.staging.files.manifest import SYMLINK, is_inside
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.formats import Entry, Known, Mode, Origin, Pending, Spec, Stamp, Terms

FORMAT = 1
# A row's states, and those of its flags that still mean something.
INHERITED, SAVED, STAGED, TAIL, SAME, DROPPED, ASIDE = range(1, 8)
_OPEN, _UNSURE, _LINKED, _FOLLOWED, _FROM_DEST, _HELD, DATABASE = 1, 4, 8, 16, 64, 256, 512
_HEAD = struct.Struct("<HHHBBHHqqqQQqqQIQ")


class Row(NamedTuple):
    path: bytes
    name: bytes
    link: bytes
    kind: int
    state: int
    flags: int
    mode: int
    size: int
    mtime: int
    ctime: int
    inode: int
    digest: int
    was_size: int
    was_stamp: int
    was_digest: int
    node: int
    tree: int

    def entry(self) -> Entry:
        entry = Entry(
            self.path, self.kind, self.mode, self.size, self.mtime, self.ctime, self.inode, self.digest
        )
        entry.link = self.link if self.kind == SYMLINK else b""
        entry.source = self.link if self.flags & _FOLLOWED else b""
        entry.has_other_names, entry.is_open = bool(self.flags & _LINKED), bool(self.flags & _OPEN)
        return entry

    def was(self) -> Known | None:
        """The version that this row replaces. A symlink's digest was stored without its last bit."""
        if self.was_size < 0 and not self.flags & _FROM_DEST:
            return None
        stamps = [Stamp(self.kind, self.was_size, self.was_stamp, self.was_digest)]
        if self.kind == SYMLINK and self.was_size >= 0:
            stamps = [Stamp(SYMLINK, self.was_size, 0, 2 * self.was_stamp + last) for last in (0, 1)]
        origin = Origin.FROM_DEST if self.flags & _FROM_DEST else Origin.OURS
        return Known(self.entry(), self.name, origin, stamps=stamps)


def header(path: str) -> dict[str, Any]:
    with spool.opened(path) as (fields, _):
        return fields


def rows(path: str) -> Iterator[Row]:
    with spool.opened(path) as (_, file):
        for data in map(zlib.decompress, chunks.read(file)):
            at = 0
            while at < len(data):
                fields, texts = _HEAD.unpack_from(data, at), []
                at += _HEAD.size
                for length in fields[:3]:
                    texts.append(data[at : at + length])
                    at += length
                row = Row._make([*texts, *fields[3:]])
                if not (is_inside(row.name) and is_inside(row.path)):
                    raise ValueError("a name leads outside")
                yield row


def ledger(path: str) -> tuple[int, Iterable[Known]]:
    """When a node's ledger was written, and its rows as those of an index."""

    def known(row: Row) -> Known:
        origin = {INHERITED: Origin.FROM_DEST, ASIDE: Origin.ASIDE}.get(row.state, Origin.OURS)
        return Known(row.entry(), row.name, origin, is_in_doubt=bool(row.flags & (_UNSURE | _HELD)))

    found = spool.in_order(Known, map(known, rows(path)), lambda row: spool.order(row.entry.path))
    return header(path)["written"], found


def terms(attempt: dict[str, Any]) -> Terms:
    """Without --mirror, that release left at DEST what COMMAND had removed."""
    policy = attempt["policy"]
    mode = Mode.COPY if not policy["is_run"] else Mode.WHOLE if policy["is_whole"] else Mode.PLAIN
    fields = {name: attempt[name] for name in ("name", "dest", "nodes", "umask", "began")}
    fields |= attempt["traits"] | {"mode": mode, "labels": attempt["nodes"], "resumes": policy["resumes"]}
    fields |= {"is_here": policy["is_here"], "lists_results": policy["is_here"] and policy["is_whole"]}
    return msgspec.convert(fields | {"leaves_removed": not policy["mirror"]}, Terms)


def pending(save: dict[str, Any]) -> Pending:
    """Translates the `save` of a note of format 2."""
    attempt = save["attempt"]
    spec, hidden = msgspec.convert(save["spec"], Spec), os.fspath(attempt["hidden"])
    return Pending(spec, terms(attempt), hidden, os.fspath(save["mount"]), save["boot"])
