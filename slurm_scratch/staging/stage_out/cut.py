"""A node's part in finding a state that PATH really had, while COMMAND goes on writing.

Every node lists PATH (`look`), all meet, and every node lists again (`confirm`). Listings that agree, but
for files that have only grown, show one moment.
"""

import collections
import contextlib
import heapq
import os
import resource
import time
from collections.abc import Iterator
from typing import NamedTuple

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.files.open_files import Writers
from slurm_scratch.staging.files.reader import SECOND, Changed
from slurm_scratch.staging.stage_out import ledger, rows
from slurm_scratch.staging.stage_out.contents import (
    SIDECARS,
    Contents,
    Unreadable,
    block_start,
    database_of,
    is_journal,
)
from slurm_scratch.staging.stage_out.ledger import Ledger
from slurm_scratch.staging.stage_out.listing import Listing
from slurm_scratch.staging.stage_out.rows import CHANGED, DROPPED, HELD, OPEN, UNSURE, Row, Table
from slurm_scratch.staging.stage_out.spec import OutputSpec
from slurm_scratch.units import MiB

# File times come from a clock that lags by up to a tick.
TICK = 20_000_000
_MOST_COPIED, _LARGEST_COPIED = 256 * MiB, 64 * MiB
_MOST_WATCHED = 10_000
_SPOILT_UPLOADS = 3


class Look(NamedTuple):
    exists: bool
    files: int
    bytes: int
    has_changes: bool
    # Seconds since anything changed, other than files that are being written.
    quiet: float
    special: str
    dangling: str


class Verdict(NamedTuple):
    # A file that keeps this from being a cut, or nothing.
    unsettled: str
    # A file that never rests, and has been left out.
    left_out: str


def probation(every: float, is_new: bool) -> float:
    """The seconds for which a file must have stayed open to be taken for a log, and not a checkpoint."""
    return min(max(every, 1), 30) if is_new else min(max(every, 5), 120)


class Cut:
    listing: Listing

    def __init__(self, spec: OutputSpec, known: Ledger, moved: tuple[str, str] | None = None) -> None:
        self.spec, self._ledger, self._moved = spec, known, moved
        self._rows, self.changed_files, self.changed_bytes = Table(), 0, 0
        # Files that have been seen to grow, though they may be closed between writes.
        self._growing: set[bytes] = set()
        self._recent: dict[bytes, Row] = {}
        # For each file that was open at every look: its last row, and when it was first seen so.
        self._open: dict[bytes, tuple[Row, float]] = {}
        self._spoilt = collections.Counter[bytes]()
        self._excused: set[bytes] = set()
        self.begin_pass()

    def begin_pass(self) -> None:
        self._tries, self._restless = 0, collections.Counter[bytes]()
        # One of these that is closed now may have been closed by its writer's death.
        self._seen_open: set[bytes] = set()
        self._spoilt = collections.Counter(
            {path: _SPOILT_UPLOADS - 1 for path, count in self._spoilt.items() if count >= _SPOILT_UPLOADS}
        )
        self.release()

    def release(self) -> None:
        self._pins: dict[bytes, Contents] = {}
        self._grown: dict[bytes, Row] = {}
        self._held: set[bytes] = set()
        self._spool: Handle | None = None
        self._spooled = 0

    def _list(self, meter: Meter, is_final: bool) -> tuple[Listing, Iterator[Row]]:
        listing = Listing(self.spec, meter, self._ledger.links, self._moved)

        def is_index(row: Row) -> bool:
            """SQLite changes it with no trace, and rebuilds it after a crash."""
            return row.path.endswith(b"-shm") and os.path.exists(listing.source(row)[:-4] + b"-wal")

        return listing, iter(listing) if is_final else (row for row in listing if not is_index(row))

    def look(self, meter: Meter, is_final: bool) -> Look:
        self.release()
        self._meter, self._began, writers = meter, time.time_ns(), Writers()
        self.listing, found = self._list(meter, is_final)
        self._rows, self.changed_files, self.changed_bytes = Table(), 0, 0
        self.journals: set[bytes] = set()
        # For each file whose times cannot be trusted: its size and digest now.
        self._marks: dict[bytes, tuple[int, int]] = {}
        was_open, self._open, recent, self._recent = self._open, {}, self._recent, {}
        files = size = newest = 0
        has_changes = False
        for row in self._ledger.compare(self.listing, self._flagged(found, writers, is_final)):
            self._rows.add(self._doubted(row))
            has_changes |= row.state in (CHANGED, DROPPED)
            if not row.is_present:
                continue
            if row.kind == FILE:
                files, size = files + 1, size + row.size
                if row.path.endswith(SIDECARS) and is_journal(self.listing.source(row)):
                    self.journals.add(row.path)
                if row.flags & OPEN:
                    self._note_open(row, was_open)
                if row.state == CHANGED and self._watch(row, recent.get(row.path), is_final):
                    continue
            newest = max(newest, row.ctime)
        with contextlib.suppress(OSError):
            newest = max(newest, os.stat(self.listing.top).st_ctime_ns)
        quiet = max(0, time.time_ns() - newest) / SECOND
        if is_final:  # So that a change from now on gives another time.
            time.sleep(max(0, _resolution(newest) / SECOND - quiet))
        notices = str(self.listing.special), str(self.listing.dangling)
        return Look(self.listing.exists, files, size, has_changes, quiet, *notices)

    def _flagged(self, found: Iterator[Row], writers: Writers, is_final: bool) -> Iterator[Row]:
        for row in found:
            flags = 0
            if row.kind == FILE:
                if (path := self.listing.source(row)) in writers:
                    # A write through a mapping moves a file's times only if the page was clean.
                    flags = OPEN | UNSURE * writers.has_mapped(path)
                if (flags or not is_final) and row.ctime > self._began - _resolution(row.ctime):
                    flags |= UNSURE
            yield row._replace(flags=row.flags | flags) if flags else row

    def _doubted(self, row: Row) -> Row:
        return row._replace(flags=row.flags | OPEN) if row.path in self._seen_open else row

    def _note_open(self, row: Row, was_open: dict[bytes, tuple[Row, float]]) -> None:
        self._seen_open.add(row.path)
        before, since = was_open.get(row.path, (row, time.monotonic()))
        is_anew = before.inode != row.inode or before.size > row.size
        self._open[row.path] = row, time.monotonic() if is_anew else since

    def _watch(self, row: Row, before: Row | None, is_final: bool) -> bool:
        """Takes note of a changed file. True if it is one that is being written all the time."""
        self.changed_files, self.changed_bytes = self.changed_files + 1, self.changed_bytes + row.size
        if row.ctime > self._began - 3 * SECOND and len(self._recent) < _MOST_WATCHED:
            self._recent[row.path] = row
        if before and before.inode == row.inode and before.size < row.size:
            self._growing.add(row.path)
        if not (row.flags & (OPEN | UNSURE) or row.path in self._growing):
            return False
        try:
            contents = self._contents(row, may_grow=True)
            self._marks[row.path] = row.size, contents.digest(also=_saved_part(row))
        except ScratchError:
            return False
        if is_final and len(self._pins) < _most_open():
            self._pins[row.path] = contents
        if row.was_digest and not _extends(contents):
            self._growing.discard(row.path)
        return bool(row.flags & OPEN) or row.path in self._growing

    def _contents(self, row: Row, may_grow: bool = False) -> Contents:
        contents = Contents(row, self.listing.source(row), self.listing.describe(row.path), self._meter)
        contents.may_grow = may_grow
        return contents

    def confirm(self, every: float, patience: int) -> Verdict:
        """With `patience` 1, a file that has never rested is left out; with 2, any that is not at rest."""
        self._tries += 1
        differing = dict(self._differences())
        if not differing or patience or self._excused or self._spoilt:
            differing |= dict.fromkeys(self._pin(differing))
            differing |= dict.fromkeys(self._half_written(every))
        causes = {path: directory or path for path, directory in differing.items()}
        self._restless.update(set(causes.values()))
        self._held = {path for path, count in self._spoilt.items() if count >= _SPOILT_UPLOADS}
        for path, cause in causes.items():
            is_hopeless = patience or (cause in self._excused and self._tries >= 5)
            is_restless = is_hopeless and self._restless[cause] >= 0.8 * self._tries
            if path in self._held or patience > 1 or is_restless:
                self._held.add(path)
            else:
                return Verdict(self.listing.describe(path), "")
        self._excused = set(causes.values())
        left_out = self.listing.describe(min(self._held)) if self._held else ""
        # A database is whole only with the journal of the same moment.
        self._held |= {database_of(path) + end for path in self._held for end in (b"", *SIDECARS)}
        return Verdict("", left_out)

    def _differences(self) -> Iterator[tuple[bytes, bytes | None]]:
        """Each path that is not as it was; for one that has come or gone, with its directory."""
        first = (row for row in self._rows if row.is_present)
        for before, now in rows.joined(first, self._list(self._meter, False)[1]):
            if not before or not now or before.kind != now.kind:
                path = before.path if before else now.path if now else b""
                yield path, os.path.dirname(path) + b"/"
            elif before.kind != DIRECTORY and before.version != now.version:
                has_grown = before.kind == FILE and before.inode == now.inode and before.size < now.size
                if has_grown and before.path in self._marks:
                    flags = before.flags | OPEN | UNSURE
                    self._grown[now.path] = before._replace(size=now.size, mtime=now.mtime, flags=flags)
                    continue
                if has_grown:
                    self._growing.add(now.path)
                yield now.path, None

    def _pin(self, differing: dict[bytes, bytes | None]) -> Iterator[bytes]:
        """Gets hold of the files that are likeliest to change next. Yields those that already have."""
        changed = (row for row in self.rows() if row.kind == FILE and row.state == CHANGED)
        count = max(_most_open(), len(self._marks))
        for row in heapq.nlargest(count, changed, lambda row: (row.path in self._marks, row.ctime)):
            if row.path in differing:
                continue
            size, digest = self._marks.get(row.path, (0, 0))
            try:
                contents = self._contents(row, may_grow=bool(digest))
                self._copy(contents, [size, *_saved_part(row)])
                contents.check()
                if digest and contents.digest(size, _saved_part(row)) != digest:
                    raise contents.changed()
                if digest:
                    contents.digest()
                self._pins[row.path] = contents
            except Changed:
                yield row.path
            except Unreadable:  # The upload will say so.
                pass

    def _copy(self, contents: Contents, marks: list[int]) -> None:
        size = contents.row.size
        if size > _LARGEST_COPIED or self._spooled + size > _MOST_COPIED:
            return
        with contextlib.suppress(OSError):
            disk = os.statvfs(self.spec.scratch)
            if disk.f_bavail * disk.f_frsize > 8 * (self._spooled + size):  # COMMAND has first call on it.
                self._spool = self._spool or Handle(
                    os.open(self.spec.scratch, os.O_TMPFILE | os.O_RDWR, 0o600)
                )
                base, self._spooled = self._spooled, self._spooled + size
                contents.copy_to(self._spool, base, marks)

    def _half_written(self, every: float) -> Iterator[bytes]:
        """A new or rewritten file that is open may be a checkpoint, until it has stayed open for long."""
        writers = Writers()
        for path in self._recent.keys() - self._open.keys():
            if self.listing.source(self._recent[path]) in writers and path not in self._growing:
                yield path
        for path, (row, since) in self._open.items():
            if row.state != CHANGED or path.endswith(SIDECARS) or path not in self._pins:
                continue
            is_young = time.monotonic() < since + probation(every, row.was_size < 0)
            if is_young and not _extends(self._pins[path]):
                yield path

    def spoil(self, path: bytes) -> None:
        """A file changed after the cut, before it was uploaded."""
        self._spoilt[path] += 1
        self._growing.add(path)

    def rows(self) -> Iterator[Row]:
        for row in self._rows:
            if row.path not in self._held:
                yield self._grown.get(row.path, row)
            elif row.state not in (CHANGED, DROPPED):
                yield row._replace(flags=row.flags | HELD | UNSURE)
            elif kept := ledger.held(row):
                yield kept

    def contents(self, row: Row) -> Contents:
        return self._pins.get(row.path) or self._contents(row)


def _resolution(time_ns: int) -> int:
    return TICK if time_ns % SECOND else SECOND + TICK


def _most_open() -> int:
    return min(_MOST_WATCHED, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16)


def _saved_part(row: Row) -> list[int]:
    return [row.was_size, block_start(row.was_size)] if row.was_digest else []


def _extends(contents: Contents) -> bool:
    row = contents.row
    with contextlib.suppress(ScratchError):
        return 0 <= row.was_size <= row.size and contents.digest(row.was_size) == row.was_digest
    return False
