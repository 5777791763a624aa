"""The base: what a node held when `scratch sync`, a resume or a stage-in last gave all nodes one state.

A sync tells by it which node has changed a name. So does a save, in which a copy that is still as a sync left
it gives way to another node's change or removal.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from slurm_scratch import layout
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import descriptors, origins
from slurm_scratch.staging.files.manifest import DIRECTORY, SYMLINK
from slurm_scratch.staging.save import index, spool
from slurm_scratch.staging.save.cut import Cut
from slurm_scratch.staging.save.dest import ancestors, is_below
from slurm_scratch.staging.save.formats import (
    Action,
    BaseHeader,
    Change,
    Entry,
    Known,
    Origin,
    Row,
    SinceSync,
)
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool, by_path


def is_unchanged(entry: Entry, base: Entry, digest: Callable[[Entry], int]) -> bool:
    if entry.kind != base.kind or entry.mode != base.mode:
        return False
    if entry.kind == DIRECTORY or index.looks_the_same(entry, base):
        return True
    if entry.kind == SYMLINK:  # A save lists some with another text.
        return entry.ctime == base.ctime
    # A new hard link, such as a save's pin, moves only the ctime.
    is_alike = (entry.size, entry.mtime) == (base.size, base.mtime)
    return is_alike and bool(base.digest) and digest(entry) == base.digest


def overlaid(under: Iterable[Entry], over: Iterable[Entry]) -> Iterator[Entry]:
    return (entry for old, new in spool.joined(by_path(under), by_path(over)) if (entry := new or old))


def _is_in(path: bytes, top: bytes) -> bool:
    return not top or path == top or is_below(path, top)


class Base:
    """Paths are relative to scratch, and lead through no symlink."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._file = scratch, f"{scratch}/{layout.LEDGERS}/base"
        self._load()

    def _load(self) -> None:
        self.header, self.rows = BaseHeader(), Spool(Entry)
        with contextlib.suppress(FileNotFoundError):
            self.header = spool.read_header(self._file, BaseHeader)
            self.rows = Spool(Entry, spool.read_rows(self._file, Entry))

    def under(self, top: bytes) -> Iterable[Entry]:
        """The base's entries in `top`, with what has been staged in since."""
        rows: Iterable[Entry] = (row for row in self.rows if _is_in(row.path, top))
        for origin in sorted(origins.read_all(self._scratch), key=lambda origin: origin.when):
            if staged := Spool(Entry, self._staged(origin, top)):
                rows = Spool(Entry, overlaid(rows, staged))
        return rows

    def _staged(self, origin: origins.Origin, top: bytes) -> Iterable[Entry]:
        copy = os.fsencode(origin.copy).rstrip(b"/")
        later = [os.fsencode(path) for path, when in self.header.times.items() if when > origin.when]
        if not (_is_in(copy, top) or _is_in(top, copy)) or any(_is_in(top, path) for path in later):
            return ()
        entries = (
            entry
            for entry in index.staged_entries(OutputSpec(self._scratch, "", ""), origin)
            if _is_in(entry.path, top) and not any(_is_in(entry.path, path) for path in later)
        )
        return spool.in_order(Entry, entries, lambda entry: spool.order(entry.path))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        directory = descriptors.below(descriptors.open_directory(self._scratch), layout.LEDGERS, 0o700)
        fcntl.flock(directory.fd, fcntl.LOCK_EX)
        try:
            self._load()
            yield
        finally:
            directory.close()

    def replace(self, top: bytes, entries: Iterable[Entry], when: int, *, is_sync: bool) -> None:
        """Replaces the entries in `top`. Call this while the base is `locked`."""
        others = (row for row in self.rows if not _is_in(row.path, top))
        header = BaseHeader({**self.header.times, os.fsdecode(top): when}, is_sync or self.header.has_synced)
        spool.write(self._file, header, Spool(Entry, overlaid(others, entries)), durable=False)


def _top_of(listing: Listing, scratch: str) -> bytes:
    return os.fsencode(paths.inside(scratch, os.fsdecode(listing.top)))


def note_resume(spec: OutputSpec, known: index.Index, listing: Listing, when: int) -> None:
    """Adds what came from DEST to the base. Just before COMMAND, the index has the exact versions."""
    top, scratch = _top_of(listing, spec.scratch), os.fsencode(spec.scratch)
    resumed = (
        replace(row.entry, path=os.path.join(top, row.entry.path))
        for row in known.rows
        if row.origin is Origin.FROM_DEST and not row.is_in_doubt
    )

    def entries(base: Base) -> Iterator[Entry]:
        for old, new in spool.joined(by_path(base.under(top)), by_path(resumed)):
            if new:
                yield new
            elif old and os.path.lexists(os.path.join(scratch, old.path)):
                yield old

    # On a full disk a later sync finds more changes than there are, which loses nothing.
    with contextlib.suppress(OSError), (base := Base(spec.scratch)).locked():
        base.replace(top, entries(base), when, is_sync=False)


def of_last_sync(scratch: str) -> Spool[Entry] | None:
    """The base, for `marked`. Read it before the cut: by a newer one, a stale copy would look changed."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if spool.read_header(f"{scratch}/{layout.LEDGERS}/base", BaseHeader).has_synced:
            return Base(scratch).rows
    return None


class _Mark(Row):
    base: Entry
    is_same: bool
    is_removed: bool


def marked(
    changes: Iterable[Change], rows: Iterable[Entry], cut: Cut, known: index.Index
) -> Iterator[Change]:
    """The changes with their `since_sync`, and a removal for each synced name that PATH has lost."""
    marks, busy = _compared(rows, cut, known)
    groups = spool.changes_by_path(changes)
    for found, mark in spool.joined(groups, ((mark.base.path, mark) for mark in marks)):
        group = found or []
        if not mark:
            yield from group
            continue
        if mark.is_removed and not any(change.action is Action.REMOVE for change in group):
            group.insert(0, Change(Action.REMOVE, mark.base, known.prefix + mark.base.path))
        since = SinceSync.SAME if mark.is_same and mark.base.path not in busy else SinceSync.CHANGED
        yield from (replace(change, since_sync=since) for change in group)


def _compared(rows: Iterable[Entry], cut: Cut, known: index.Index) -> tuple[Spool[_Mark], set[bytes]]:
    """A mark for each synced name, and the directories that hold something new or changed."""
    start = os.path.join(_top_of(cut.listing, cut.spec.scratch), b"")
    own = (replace(row, path=row.path[len(start) :]) for row in rows if row.path.startswith(start))
    present = (change.entry for change in cut.present())
    marks, busy, was_moved = Spool(_Mark), set[bytes](), known.was_moved()
    for entry, base in spool.joined(by_path(present), by_path(own)):
        is_same = bool(entry and base and is_unchanged(entry, base, cut.digest))
        if entry and not is_same:
            busy.update(ancestors(entry.path))
        if entry and base:
            marks.add(_Mark(base, is_same, (entry.kind == DIRECTORY) != (base.kind == DIRECTORY)))
        elif base and cut.listing.has_lost(base.path) and not was_moved(Known(base, b"", Origin.OURS)):
            marks.add(_Mark(base, is_same=False, is_removed=True))
    return marks, busy
