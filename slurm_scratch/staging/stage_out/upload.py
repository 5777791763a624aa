"""Writes what has changed on one node into a stage, and goes on past errors."""

import contextlib
import errno
import math
import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_scratch.errors import explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.stage_out import conflicts, ledger, rows, tails
from slurm_scratch.staging.stage_out.attempt import Attempt
from slurm_scratch.staging.stage_out.conflicts import Naming
from slurm_scratch.staging.stage_out.contents import (
    SIDECARS,
    SQLITE,
    Contents,
    Unreadable,
    block_start,
    database_of,
)
from slurm_scratch.staging.stage_out.cut import Cut
from slurm_scratch.staging.stage_out.dest import FEW, Dest, flush_filesystem, lstat
from slurm_scratch.staging.stage_out.rows import (
    ASIDE,
    CHANGED,
    DATABASE,
    DROPPED,
    FROM_DEST,
    GREW,
    HELD,
    INHERITED,
    LINKED,
    NEW_MODE,
    SAVED,
    SPARSE,
    STAGED,
    TAIL,
    KeyMap,
    Row,
    Table,
)
from slurm_scratch.staging.stage_out.stage import Stage, StagedFile, is_full
from slurm_scratch.units import KiB

# A shorter file is replaced whole, so that a reader never sees half of what was added.
_LEAST_EXTENDED = 64 * KiB
# With a block in memory for each, more would cost a small job too much.
_LARGE_AT_ONCE = 16


class Uploaded(NamedTuple):
    files: int = 0
    bytes: int = 0
    # How many are under a name with the node's in it, and the first of them.
    renamed: tuple[int, str] = (0, "")
    # The first file that changed after the cut; that could not be read; that could not be written.
    spoilt: str = ""
    unreadable: str = ""
    unwritable: str = ""
    is_dest_full: bool = False
    has_more: bool = False


class Checks(NamedTuple):
    """What is looked for at DEST, although the ledger has it as there."""

    saved: bool = False
    inherited: bool = False


def part_of(table: Table) -> Table:
    """What the commit needs of a node's rows: of those that came from DEST, only journals and the touched."""
    return Table(
        row
        for row in table
        if row.state != INHERITED or row.flags & (FROM_DEST | HELD) or row.path.endswith(SIDECARS)
    )


def _is_ours(row: Row) -> bool:
    """Whether it is a file that this node holds, and answers for in this save."""
    return row.kind == FILE and row.state in (CHANGED, INHERITED, SAVED, ASIDE) and not row.flags & HELD


def _as_changed(row: Row) -> Row:
    return row if row.state == CHANGED else ledger.replacing(row._replace(state=CHANGED), row)


class Upload:
    def __init__(
        self,
        attempt: Attempt,
        dest: Dest,
        cut: Cut,
        naming: Naming,
        stage: Stage,
        checks: Checks,
        meter: Meter,
    ) -> None:
        self._attempt, self._dest, self._cut, self._naming = attempt, dest, cut, naming
        self._stage, self._checks, self._meter = stage, checks, meter
        self._spoilt, self._unreadable, self._unwritable, self._renamed = Tally(), Tally(), Tally(), Tally()
        self._files = self._bytes = 0
        self._is_dest_full = self._has_unflushed = self._has_left_out = False
        self._left_out = KeyMap()
        self._lock, self._large = threading.Lock(), threading.Semaphore(_LARGE_AT_ONCE)
        # For a file with several names: its digest, and the place in `_names` of the first to be at DEST.
        self._firsts, self._names = KeyMap("QQH?"), bytearray()

    def run(self, seconds: float | None = None) -> tuple[Table, Uploaded]:
        self._seconds, self._deadline, self._has_more = seconds, math.inf, False
        workers, self._whole = self._dest.workers(), set(self._databases_to_upload())
        named = self._naming.named(self._cut.rows(), self._dest if self._attempt.traits.folds_case else None)
        if whole := self._whole:
            named = (_as_changed(row) if row.path in whole and _is_ours(row) else row for row in named)
        self._seen, self._has_later_rows = KeyMap(), False
        table = self._each(named, workers)
        if self._has_later_rows:
            self._seen, self._renamed = KeyMap(), Tally()
            table = self._each(table, workers, is_second=True)
        if self._has_left_out:
            table = Table(filter(None, map(self._with_its_database, table)))
        if self._has_unflushed:
            try:
                with self._meter.waiting_for("disk"):
                    flush_filesystem(self._stage.top)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self._attempt.root) from None
        problems = self._unreadable if self._unreadable else self._cut.listing.problems
        return table, Uploaded(
            self._files,
            self._bytes,
            (self._renamed.count, self._renamed.first),
            str(self._spoilt),
            str(problems),
            str(self._unwritable),
            self._is_dest_full,
            self._has_more,
        )

    def _databases_to_upload(self) -> Iterator[bytes]:
        """A journal would corrupt another's database. So where DEST has one, ours is uploaded too, changed or
        not, and `apply` gives both one place. Yields the paths of such databases and of their journals."""
        groups: dict[bytes, list[Row]] = {database_of(path): [] for path in self._cut.journals}
        for row in self._naming.named(self._cut.rows()) if groups else ():
            if database_of(row.path) in groups and _is_ours(row):
                groups[database_of(row.path)].append(row)
        for path, group in groups.items():
            journals = [row for row in group[1:] if row.state != INHERITED and not self._naming.is_alias(row)]
            if journals and group[0].path == path and self._needs_database(group[0], journals):
                yield from (row.path for row in (group[0], *journals))

    def _needs_database(self, database: Row, journals: list[Row]) -> bool:
        def is_as_known(row: Row) -> bool:
            known = _as_changed(row)
            return self._dest.has(row.name, self._dest.stat(row.name), known.was_size, known.was_stamp)

        return not all(map(is_as_known, [database, *(row for row in journals if self._dest.stat(row.name))]))

    def _each(self, found: Iterable[Row], workers: parallel.Growing, is_second: bool = False) -> Table:
        table = Table()
        batches = self._batches(found, workers.count, is_second)
        for batch in parallel.ordered(self._save_batch, batches, workers):
            for row in batch:
                table.add(row)
                if row.state in (STAGED, TAIL, SAVED) and self._naming.is_alias(row):
                    self._renamed.add(os.fsdecode(row.name))
                if row.flags & LINKED and row.state in (STAGED, SAVED) and row.is_present and not is_second:
                    name = self._place(row) if row.state == STAGED else row.name
                    self._firsts.put(row.inode, row.digest, len(self._names), len(name), row.state == STAGED)
                    self._names += name
        return table

    def _batches(
        self, found: Iterable[Row], workers: int, is_second: bool
    ) -> Iterator[list[tuple[Row, bool]]]:
        """Rows, and whether there is work to do on each. Long runs keep threads out of one another's
        directories, each of which takes one new name at a time."""
        checks, batch, weight = self._checks, list[tuple[Row, bool]](), 0.0
        share = 1 / min(128, 1 + self._cut.changed_files // (4 * workers))
        for row in found:
            is_due = row.state == CHANGED
            if not is_second and not row.flags & HELD:
                is_due |= checks.saved and row.state in (SAVED, ASIDE)
                if checks.inherited and row.state == INHERITED:
                    is_due = rows.key(row.path) not in self._naming.left
                if row.flags & LINKED and row.state in (CHANGED, SAVED):
                    if row.inode not in self._seen:
                        self._seen.put(row.inode)
                    elif row.state == CHANGED:
                        is_due, self._has_later_rows = False, True
                # A directory that is made before its files cannot take its name with them in a later round.
                is_new_directory = row.state == CHANGED and row.kind == DIRECTORY
                if is_new_directory and self._seconds and row.mode == 0o777 & ~self._attempt.umask:
                    is_due, self._has_later_rows = False, True
            batch.append((row, is_due))
            if is_due and row.state == CHANGED:
                weight += share + row.size / BLOCK / 4
            else:
                weight += 1 / 64 if is_due else 1 / 256
            if weight >= 1:
                yield batch
                batch, weight = [], 0
        yield batch

    def _save_batch(self, batch: list[tuple[Row, bool]]) -> list[Row]:
        results = (self._guarded(row) if is_due else row for row, is_due in batch)
        return [row for row in results if row]

    def _guarded(self, row: Row) -> Row | None:
        self._meter.advance(0, self._cut.listing.describe(row.path))
        if row.state == CHANGED and self._is_too_late(row):
            self._has_more = True
            return self._leave_out(row)
        try:
            return self._save(row)
        except Changed as error:
            self._cut.spoil(row.path)
            tally, text = self._spoilt, str(error)
        except Unreadable as error:
            tally, text = self._unreadable, str(error)
        except OSError as error:
            self._is_dest_full |= is_full(error)
            # A name that DEST cannot take would otherwise stop every save.
            is_the_name = error.errno in (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL) or (
                row.kind == SYMLINK and error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
            )
            tally = self._unreadable if is_the_name else self._unwritable
            text = f"cannot write {self._shown(row)}: {explain(error)}"
        with self._lock:
            tally.add(text)
        return self._leave_out(row)

    def _is_too_late(self, row: Row) -> bool:
        if row.kind == DIRECTORY:
            return self._has_more
        if self._seconds and self._deadline == math.inf:
            self._deadline = time.monotonic() + self._seconds
        return time.monotonic() > self._deadline and not row.path.endswith(SIDECARS)

    def _leave_out(self, row: Row) -> Row | None:
        with self._lock:
            self._left_out.put(rows.key(database_of(row.path)))
            self._has_left_out = True
        return ledger.held(row)

    def _with_its_database(self, row: Row) -> Row | None:
        """A database is whole only with the journal of the same moment."""
        if row.state not in (STAGED, TAIL, DROPPED) or rows.key(database_of(row.path)) not in self._left_out:
            return row
        with contextlib.suppress(OSError):
            if row.state == STAGED and not self._stage.is_visible:
                os.unlink(self._stage.path(self._place(row)))
        return ledger.held(row)

    def _shown(self, row: Row) -> str:
        return self._dest.describe(row.name)

    def _place(self, row: Row) -> bytes:
        return row.name

    def _save(self, row: Row) -> Row:
        found = self._dest.stat(row.name)
        if row.kind == DIRECTORY:
            return self._save_directory(row)
        if row.state != CHANGED:
            if found and (row.state != SAVED or self._dest.has(row.name, found, row.size, row.stamp)):
                return row
            row = row._replace(state=CHANGED, was_size=row.size, was_stamp=row.stamp, was_digest=row.digest)
        if found and row.path not in self._whole and (saved := self._if_there(row, found)):
            return saved
        # An alias at DEST shows that the name is another node's, even one that has removed its file.
        may_yield = found and row.was_size < 0 and not (self._naming.leads or self._naming.is_alias(row))
        if may_yield and self._dest.stat(alias := self._naming.alias(row)):
            return self._save(conflicts.renamed(row, alias))
        return self._upload(row, found)

    def _upload(self, row: Row, found: os.stat_result | None) -> Row:
        if row.kind == SYMLINK:
            self._stage.make_symlink(self._place(row), row)
            return row._replace(state=STAGED)
        if row.flags & LINKED and (linked := self._link(row)):
            return linked
        with self._large if row.size > BLOCK else contextlib.nullcontext():
            return self._save_file(row, found)

    def _save_directory(self, row: Row) -> Row:
        if row.state != CHANGED and self._dest.is_directory(row.name):
            return row
        self._stage.make_directory(self._place(row), row)
        return row._replace(state=STAGED)

    def _if_there(self, row: Row, found: os.stat_result) -> Row | None:
        """The row as saved, if what was found under its name is a copy of it."""
        if row.flags & NEW_MODE or not self._dest.has(row.name, found, row.size, row.stamp):
            return None
        if row.kind == SYMLINK:
            return row._replace(state=SAVED)
        contents = self._cut.contents(row)
        is_known = self._dest.has(row.name, found, row.was_size, row.was_stamp)
        if row.was_digest and is_known:
            is_there = contents.digest() == row.was_digest
        else:
            is_there = stat.S_ISREG(found.st_mode) and contents.is_at(self._dest.path(row.name))
        state = INHERITED if row.flags & FROM_DEST and is_known else SAVED
        return row._replace(state=state, digest=contents.digest()) if is_there else None

    def _link(self, row: Row) -> Row | None:
        if not (first := self._firsts.get(row.inode)):
            return None
        digest, start, length, is_staged = first
        name = bytes(self._names[start : start + length])
        source = self._stage.path(name) if is_staged else self._dest.path(name)
        is_there = self._dest.has(name, lstat(source), row.size, row.mtime)
        if is_there and self._stage.link(source, self._place(row)):
            return row._replace(state=STAGED, digest=digest)
        return None

    def _save_file(self, row: Row, found: os.stat_result | None) -> Row:
        contents, flags = self._cut.contents(row), row.flags
        if found and self._has_grown(row, found, contents):
            flags |= GREW
            if row.path not in self._whole and self._can_extend(row, found):
                return self._save_tail(row._replace(flags=flags), contents)
        file = self._stage.create(self._place(row), row, found)
        with self._writing(file, row.size, row.mtime):
            # With few files, no other thread fills the waits of this one.
            is_alone = row.size > 16 * BLOCK and self._cut.changed_files <= 4
            for offset, data in parallel.ahead(contents.blocks()) if is_alone else contents.blocks():
                flags |= DATABASE * (not offset and data.startswith(SQLITE))
                self._write(file, offset, data)
        return row._replace(state=STAGED, flags=flags, digest=contents.digest())

    def _has_grown(self, row: Row, found: os.stat_result, contents: Contents) -> bool:
        if not row.was_digest or row.was_size > row.size:
            return False
        is_ours = self._dest.has(row.name, found, row.was_size, row.was_stamp)
        return is_ours and contents.digest(row.was_size) == row.was_digest

    def _can_extend(self, row: Row, found: os.stat_result) -> bool:
        """A tail is written twice, so a long one gains nothing. Another name may be someone's snapshot."""
        is_plain = found.st_nlink == 1 and found.st_mode & 0o600 == 0o600
        is_worth_it = row.was_size >= max(_LEAST_EXTENDED, row.size // 2)
        can_extend = self._attempt.traits.can_extend and not row.flags & (NEW_MODE | SPARSE)
        return can_extend and is_plain and is_worth_it

    def _save_tail(self, row: Row, contents: Contents) -> Row:
        path, start = tails.path_in(os.path.dirname(os.fsdecode(self._stage.top)), row.name), row.was_size
        file = StagedFile(path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        with self._writing(file, row.size - start, row.mtime):
            contents.digest(block_start(start))
            for offset, data in contents.blocks(block_start(start)):
                self._write(file, max(0, offset - start), data[max(0, start - offset) :])
        return row._replace(state=TAIL, digest=contents.digest())

    def _write(self, file: StagedFile, offset: int, data: bytes) -> None:
        with self._meter.waiting_for("disk"):
            file.write(offset, data)
        self._meter.advance(len(data))

    @contextlib.contextmanager
    def _writing(self, file: StagedFile, size: int, mtime: int) -> Iterator[None]:
        """A file that is merely stopped stays, for the next try to go on with."""
        flush = size >= BLOCK or self._cut.changed_files <= FEW
        try:
            yield
            with self._meter.waiting_for("disk"):
                file.finish(size, mtime, flush)
        except (OSError, Changed, Unreadable):
            file.discard()
            raise
        with self._lock:
            self._files, self._bytes = self._files + 1, self._bytes + size
            self._has_unflushed |= not flush
