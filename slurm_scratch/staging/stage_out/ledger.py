"""A node's account of what it has saved of one output. It is the one answer to "is this already saved?".

It is also kept in the job's directory, for a later command and for the rescue. Without it a save is only
slower, as it must read DEST to compare.
"""

import contextlib
import heapq
import itertools
import os
import time
from collections.abc import Iterable, Iterator

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import origins
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, HARDLINK, SYMLINK, Entry
from slurm_scratch.staging.stage_out import rows
from slurm_scratch.staging.stage_out.contents import is_journal
from slurm_scratch.staging.stage_out.listing import Listing, inode_of
from slurm_scratch.staging.stage_out.rows import (
    ASIDE,
    CHANGED,
    DATABASE,
    DROPPED,
    FROM_DEST,
    HELD,
    INHERITED,
    NEW_MODE,
    OPEN,
    SAME,
    SAVED,
    STAGED,
    TAIL,
    UNSURE,
    WAS_OPEN,
    KeyMap,
    Row,
    Table,
)
from slurm_scratch.staging.stage_out.spec import OutputSpec


def prefix(dest: str, node: str) -> bytes:
    """What comes before a path in its name at DEST."""
    own = os.path.relpath(paths.on_node(dest, node), paths.common_part(dest))
    return b"" if own == "." else os.fsencode(own + "/")


def inherited(entry: Entry, path: bytes, start: bytes, when: int) -> Row:
    """The row of something that came from DEST, and was in place at the time `when`."""
    if entry.kind == SYMLINK:
        text = bytes(entry.link_text)
        return Row(path, start + path, text, SYMLINK, INHERITED, 0, 0o777, len(text), digest=rows.key(text))
    kind = FILE if entry.kind == HARDLINK else entry.kind
    return Row(path, start + path, b"", kind, INHERITED, 0, entry.mode, entry.size, entry.mtime_ns, when)


class Ledger:
    def __init__(self, spec: OutputSpec, node: str) -> None:
        self._spec, self._dest = spec, os.path.realpath(paths.on_node(spec.dest, node))
        self.prefix = prefix(spec.dest, node)
        # Nodes with no disk of their own may share a job's directory.
        name = rows.key(os.fsencode(f"{spec.path}\0{paths.on_node(spec.dest, node)}\0{node}"))
        self._file = f"{spec.scratch}/{layout.LEDGERS}/out-{name:016x}"
        self.rows, self._written = Table(), 0
        self.links = KeyMap()
        self.reload()

    def reload(self) -> None:
        """COMMAND may itself stage out the same PATH."""
        with contextlib.suppress(OSError, ScratchError, KeyError):
            if (written := rows.read_header(self._file)["written"]) > self._written:
                self._take(rows.read(self._file))
                self._written = written

    def start_run(self) -> None:
        """What PATH lacks already is not COMMAND's removal."""

        def present(row: Row) -> Row | None:
            with contextlib.suppress(OSError):
                found = os.stat(b"%b/%b" % (top, row.path), follow_symlinks=row.kind != SYMLINK)
                if row.inode or row.kind == SYMLINK:
                    return row
                return row._replace(inode=inode_of(found), mode=found.st_mode & 0o7777)
            return None

        top = os.fsencode(self._spec.full_path)
        if self.rows.count and os.path.isdir(top):
            self.replace(filter(None, map(present, self.rows)))

    def _take(self, found: Iterable[Row]) -> None:
        table, links = Table(), KeyMap()
        for row in found:
            table.add(row)
            if row.kind == SYMLINK and row.state == INHERITED:
                links.put(rows.key(b"%b\0%b" % (row.path, row.link)))
        self.rows, self.links = table, links

    def replace(self, found: Iterable[Row]) -> None:
        self._take(found)
        self._written = time.time_ns()
        try:
            os.makedirs(os.path.dirname(self._file), 0o700, exist_ok=True)
            self.rows.write(self._file, {"written": self._written}, durable=False)
        except OSError:  # The older one is still true of what DEST had, and each use is checked against DEST.
            pass

    def doubt(self, uploaded: Table) -> None:
        """Before a commit, which may be applied though this node never hears of it. PATH may then go back to
        what is listed here, so what the commit replaces or removes must be looked for at DEST again."""
        at_risk, count = KeyMap("?"), 0
        for row in uploaded:
            if row.state in (STAGED, TAIL, DROPPED) and row.was_size >= 0 and row.kind != DIRECTORY:
                is_alike = row.kind == FILE and row.state == STAGED and row.size == row.was_size
                at_risk.put(rows.key(row.path), is_alike)
                count += 1

        def doubted(row: Row) -> Row:
            if not (found := at_risk.get(rows.key(row.path))):
                return row
            # Only its contents would tell the version at DEST from one that looks alike.
            return row._replace(flags=row.flags | UNSURE, digest=0 if found[0] else row.digest)

        if count:
            self.replace(map(doubted, self.rows))

    def overlaid(self, *newer: Iterable[Row]) -> Iterator[Row]:
        """For each path, the row of the first listing that has one, or else ours."""
        merged = heapq.merge(*newer, self.rows, key=rows.order)
        return (next(same) for _, same in itertools.groupby(merged, lambda row: row.path))

    def add_staged_in(self) -> None:
        """Take note of what has been staged in from DEST."""
        fresh = [origin for origin in origins.read_all(self._spec.scratch) if origin.when > self._written]
        fresh.sort(key=lambda origin: -origin.when)
        if staged := [table for origin in fresh if (table := Table(self._from_dest(origin))).count]:
            self._take(self.overlaid(*staged))

    def _from_dest(self, origin: origins.Origin) -> Iterator[Row]:
        scratch, top = os.path.realpath(self._spec.scratch), os.path.realpath(self._spec.full_path)
        top = top if os.path.isdir(top) else os.path.dirname(top)
        copy = os.path.normpath(os.path.join(scratch, origin.copy))
        if paths.is_within(copy, top):
            is_same = os.path.realpath(os.path.join(self._dest, os.path.relpath(copy, top))) == origin.source
        else:
            source = os.path.join(origin.source, os.path.relpath(top, copy))
            is_same = paths.is_within(top, copy) and os.path.realpath(source) == self._dest
        base, start = os.fsencode(copy), os.fsencode(top + "/")
        for entry in origin.entries() if is_same else ():
            if (path := b"%b/%b" % (base, entry.path) if entry.path else base).startswith(start):
                yield inherited(entry, path[len(start) :], self.prefix, origin.when)

    def compare(self, listing: Listing, found: Iterable[Row]) -> Iterator[Row]:
        """Each row that was found with its state, and a row for each name that PATH no longer has."""
        for row, known in rows.joined(found, self.rows):
            if known and (not row or row.kind != known.kind):
                gone = replacing(known._replace(flags=0), known)._replace(state=DROPPED)
                if row or listing.covers(known.path):
                    yield gone._replace(flags=gone.flags | DATABASE * is_journal(listing.source(known)))
                else:
                    yield known._replace(flags=known.flags | HELD)
            if row and known and row.kind == known.kind:
                yield _unchanged(row, known) if _is_same(row, known) else replacing(row, known)
            elif row:
                yield row


def _is_same(row: Row, known: Row) -> bool:
    if row.kind == SYMLINK:
        return row.digest == known.digest and not known.flags & UNSURE
    if row.kind == DIRECTORY:
        return row.mtime == known.mtime and (row.mode == known.mode or known.state == INHERITED)
    # A program can set an mtime back, but not a ctime. Renaming a directory moves neither of a file's.
    return (
        (row.size, row.mtime) == (known.size, known.mtime)
        and row.ctime <= known.ctime
        and known.inode in (0, row.inode)
        and not known.flags & UNSURE
    )


def _unchanged(row: Row, known: Row) -> Row:
    flags = row.flags if row.flags & OPEN else row.flags & ~UNSURE
    return row.having(known.name, known.state, flags, known.digest)


def replacing(row: Row, known: Row) -> Row:
    flags = row.flags | FROM_DEST * (known.state == INHERITED) | WAS_OPEN * bool(known.flags & OPEN)
    # A file that replaces one from DEST has the umask's mode, which says nothing of what COMMAND wants.
    is_own_doing = known.state != INHERITED or row.mtime == known.mtime or row.inode == known.inode
    flags |= NEW_MODE * (row.mode != known.mode and is_own_doing)
    if known.state in (SAME, ASIDE):
        return row._replace(name=known.name, flags=flags | FROM_DEST * (known.state == ASIDE))
    return row._replace(
        name=known.name,
        state=CHANGED,
        flags=flags,
        was_size=known.size,
        was_stamp=known.stamp,
        was_digest=known.digest,
    )


def held(row: Row) -> Row | None:
    """What the ledger keeps of a row that is left out of a save."""
    if row.was_size < 0:
        return None
    return row._replace(
        state=INHERITED if row.flags & FROM_DEST else SAVED,
        flags=HELD | UNSURE | OPEN * bool(row.flags & WAS_OPEN),
        size=row.was_size,
        mtime=row.was_stamp,
        digest=row.was_digest,
    )
