"""Carries out a commit. Whoever comes next can finish one that was cut short.

Each step that changes a result goes from or into the generation's directory. Whoever finishes takes that
directory away, so the late steps of a node that was frozen fail.
"""

import contextlib
import errno
import functools
import itertools
import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.stage_out import access, record, rows, tails
from slurm_scratch.staging.stage_out.commit import CommitHeader
from slurm_scratch.staging.stage_out.conflicts import alias
from slurm_scratch.staging.stage_out.contents import SIDECARS, database_of, digest_of
from slurm_scratch.staging.stage_out.dest import FEW, Dest, flush_directories, flush_filesystem, lstat
from slurm_scratch.staging.stage_out.replaced import Replaced
from slurm_scratch.staging.stage_out.rows import (
    DROPPED,
    FROM_DEST,
    GREW,
    NEW_MODE,
    SAVED,
    STAGED,
    TAIL,
    TREE,
    Row,
)
from slurm_scratch.staging.stage_out.stage import Stage, copy, set_directory_mode

# These concern one name, and would be met again. Any other error leaves the commit for a later try.
_OF_ONE_NAME = (
    *(errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENOTEMPTY, errno.EEXIST),
    *(errno.ENAMETOOLONG, errno.EINVAL, errno.EBUSY, errno.ETXTBSY),
)
# Of so many steps of one sort, only the last few keep their order.
_RUN, _IN_ORDER = 8192, 64
# The size of a file such as `latest`.
_HOLDS_A_NAME = 256


@dataclass
class Applied:
    # The keys of names whose files went to rescued-*, and of those that must be saved again.
    aside: list[int] = field(default_factory=list)
    unsaved: list[int] = field(default_factory=list)
    # Names that someone else has written meanwhile, and why names could not be written.
    conflicts: Tally = field(default_factory=Tally)
    blocked: Tally = field(default_factory=Tally)
    aside_in: str = ""
    has_kept: bool = False


def apply(generation: str, meter: Meter) -> Applied:
    return _Apply(generation, meter).run()


def remove_generation(generation: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{generation}/commit")
    remove_tree(generation)


def remove_tree(path: str) -> None:
    """Others may be removing it too, or still adding to it."""
    for is_last in (False, False, False, True):
        try:
            descriptors.remove(descriptors.open_directory(os.path.dirname(path)), os.path.basename(path))
            return
        except OSError as error:
            if not os.path.lexists(path):
                return
            if is_last or error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.ESTALE):
                raise


def finish_pending(directory: str, meter: Meter, *, removes: bool = True) -> None:
    """Apply whatever an attempt has committed."""
    for name in os.listdir(directory) if os.path.isdir(directory) else ():
        if os.path.exists(commit := f"{directory}/{name}/commit"):
            try:
                apply(f"{directory}/{name}", meter)
            except (OSError, ScratchError):
                if os.path.exists(commit):  # Otherwise someone else has finished it.
                    raise
            if removes:
                remove_generation(f"{directory}/{name}")


def _sort_of(row: Row) -> tuple[object, ...]:
    """Empty for a step that always waits for those before it."""
    if row.kind != FILE or row.state == TAIL or row.name.endswith(SIDECARS):
        return ()
    return row.state, row.was_size < 0, row.size <= _HOLDS_A_NAME


def _is_database(row: Row) -> bool:
    """One is empty until its first commit."""
    return row.kind == FILE and row.state == STAGED and bool(row.flags & rows.DATABASE or not row.size)


class _Apply:
    def __init__(self, generation: str, meter: Meter) -> None:
        self._generation, self._meter, self._commit = generation, meter, f"{generation}/commit"
        self._terms: CommitHeader = codec.decode(CommitHeader, rows.read_header(self._commit)["terms"])
        # DEST may have been moved, or be known by another path on this host.
        self._attempt = self._terms.attempt.found_in(os.path.dirname(os.path.dirname(generation)))
        self._dest, self._tree = Dest(self._attempt), os.fsencode(f"{generation}/tree/")
        self._replaced = Replaced(self._attempt, generation)
        self._keeps = self._attempt.policy.is_run and self._terms.ending != "succeeded"
        self._outcome = Applied()
        self._moved_trees: set[int] = set()
        self._went_aside: set[bytes] = set()
        self._touched: set[bytes] = set()
        self._unlocked: dict[bytes, int] = {}
        # Replacing one name of a file moves the ctime of the others.
        self._replaced_inodes: set[int] = set()
        self._make_directory = functools.lru_cache(4096)(self._make)

    def run(self) -> Applied:
        try:
            groups = itertools.groupby(rows.read(self._commit), lambda row: row.state == SAVED)
            for is_finishing, steps in groups:
                (self._finish_directories if is_finishing else self._take)(steps)
        finally:
            self._lock_again()
        if len(self._touched) > FEW:
            flush_filesystem(os.fsencode(self._generation))
        else:
            flush_directories(map(self._dest.path, self._touched))
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{self._generation}/record", self._attempt.record)
            flush_directories([os.fsencode(self._attempt.hidden)])
        if not os.path.exists(self._commit):
            raise ScratchError(f"{self._attempt.root} was moved or taken over during the save")
        self._outcome.has_kept = self._replaced.has_kept
        return self._outcome

    def _take(self, steps: Iterable[Row]) -> None:
        """In order, but for long runs of files of one sort, in which none is likely to name another."""
        workers = self._dest.workers()
        due = (row for row in steps if row.tree not in self._moved_trees)
        for sort, alike in itertools.groupby(due, _sort_of):
            for batch in parallel.batched(alike, _RUN) if sort else ([row] for row in alike):
                # Scattered, as a directory takes one change at a time.
                scattered = sorted(batch[:-_IN_ORDER], key=lambda row: rows.key(row.name))
                parallel.for_each(self._guarded, scattered, workers)
                for row in batch[-_IN_ORDER:]:
                    self._guarded(row)

    def _guarded(self, row: Row) -> None:
        if row.tree in self._moved_trees:
            return
        self._meter.advance(0, self._dest.describe(row.name))
        if len(self._touched) <= FEW:
            self._touched.add(row.name.rpartition(b"/")[0])
        try:
            with self._meter.waiting_for("disk"):
                self._step(row)
        except OSError as error:
            if error.errno not in _OF_ONE_NAME:
                raise ScratchError(self._dest.cannot_write(row.name, error)) from None
            if row.state not in (DROPPED, TREE):
                self._give_up(row, error)

    def _step(self, row: Row) -> None:
        if row.state == DROPPED:
            if not (self._outcome.blocked or self._outcome.unsaved):  # What replaces it may be among those.
                self._remove(row)
        elif row.state == TAIL:
            if not tails.extend(self._dest, self._generation, row, self._meter):
                self._outcome.unsaved.append(rows.key(row.name))
        elif row.state == TREE:
            self._move_tree(row)
        elif row.kind == DIRECTORY:
            self._make(row.name, access.asked_for(row.mode, self._attempt.umask) | 0o700)
        else:
            self._publish(row)

    def _make(self, name: bytes, mode: int = 0o777) -> None:
        if not name:
            return
        self._make_directory(name.rpartition(b"/")[0])
        path = self._dest.path(name)
        if not (found := lstat(path)):
            with contextlib.suppress(FileExistsError):
                self._unlocking(name, lambda: os.mkdir(path, mode))
            found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode) and name not in self._dest.typed:
            raise OSError(errno.ELOOP, f"{self._dest.describe(name)} is a symlink")
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, f"{self._dest.describe(name)} is not a directory")

    def _unlocking(self, name: bytes, action: Callable[[], object]) -> None:
        """An earlier save, or another task's, may have made the name's directory read-only."""
        parent = name.rpartition(b"/")[0]
        for _ in range(20):
            try:
                action()
                return
            except PermissionError:
                found = os.stat(self._dest.path(parent))
                if not parent or found.st_uid != os.geteuid():
                    raise
                if not found.st_mode & 0o200:
                    self._unlocked[parent] = stat.S_IMODE(found.st_mode)
                    os.chmod(self._dest.path(parent), self._unlocked[parent] | 0o200)
        action()

    def _lock_again(self) -> None:
        while self._unlocked:
            name, mode = self._unlocked.popitem()
            with contextlib.suppress(OSError):
                os.chmod(self._dest.path(name), mode)

    def _move_tree(self, row: Row) -> None:
        """If this cannot be done, the steps for what is in it follow."""
        staged, path = self._tree + row.name, self._dest.path(row.name)
        if lstat(staged):
            self._make_directory(row.name.rpartition(b"/")[0])
            if lstat(path):
                return
            try:
                self._unlocking(row.name, lambda: os.rename(staged, path))
            except OSError:
                return
        if os.path.isdir(path):
            self._moved_trees.add(row.tree)

    def _publish(self, row: Row) -> None:
        staged, path = self._tree + row.name, self._dest.path(row.name)
        self._make_directory(row.name.rpartition(b"/")[0])
        if row.name.endswith(SIDECARS) and (database := self._databases.get(database_of(row.name))):
            self._yield_if_foreign(database)
        found = lstat(path)
        if row.name in self._went_aside:
            pass
        elif not lstat(staged):
            if not self._dest.has(row.name, found, row.size, row.stamp):
                self._outcome.unsaved.append(rows.key(row.name))
        elif found and stat.S_ISDIR(found.st_mode):
            raise IsADirectoryError(errno.EISDIR, "a directory has that name")
        elif found and self._is_taken(row, found):
            self._yield(row)
        else:
            for end in row.link.split() if row.flags & rows.DATABASE else ():
                self._remove(Row(row.name + end, row.name + end, b"", FILE, DROPPED), is_stale=True)
            if found and found.st_nlink > 1:
                self._replaced_inodes.add(found.st_ino)
            if found and self._keeps and stat.S_ISREG(found.st_mode) and not row.flags & GREW:
                self._unlocking(row.name, lambda: self._replaced.hold(row, path))
            with contextlib.suppress(FileNotFoundError):  # Another is finishing it too; `run` checks.
                self._unlocking(row.name, lambda: self._rename(staged, path))
        if self._keeps:
            self._replaced.keep(row, is_sound=self._terms.ending == "running" and not row.flags & rows.OPEN)

    @functools.cached_property
    def _journals(self) -> dict[bytes, Row]:
        steps = rows.read(self._commit)
        return {row.name: row for row in steps if row.state == STAGED and row.name.endswith(SIDECARS)}

    @functools.cached_property
    def _databases(self) -> dict[bytes, Row]:
        """Those that this save has a journal for."""
        names = set(map(database_of, self._journals))
        return {row.name: row for row in rows.read(self._commit) if row.name in names and _is_database(row)}

    def _yield_if_foreign(self, database: Row) -> None:
        """A journal may come before its database, but must go where that does."""
        found = lstat(self._dest.path(database.name))
        is_due = database.name not in self._went_aside and lstat(self._tree + database.name)
        if is_due and found and not stat.S_ISDIR(found.st_mode) and self._is_taken(database, found):
            self._yield(database)

    def _yield(self, row: Row) -> None:
        self._outcome.conflicts.add(self._dest.describe(row.name))
        self._set_aside(row)

    def _rename(self, staged: bytes, path: bytes) -> None:
        try:
            os.rename(staged, path)
        except FileNotFoundError:
            if lstat(staged):
                raise OSError(errno.ESTALE, "its directory has gone") from None
            raise
        except OSError as error:
            if error.errno != errno.EXDEV:  # The directory is another mount, project or fileset.
                raise
            own = rows.key(os.fsencode(self._attempt.name) + path)
            beside = b"%b/%b%016x" % (os.path.dirname(path), TEMPORARY, own)
            copy(staged, beside)
            os.rename(beside, path)
            os.unlink(staged)

    def _is_taken(self, row: Row, found: os.stat_result) -> bool:
        """A database may have been written without changing, while the write is still in its log."""
        name = row.name + b"-wal"
        log = self._dest.stat(name) if row.flags & rows.DATABASE else None
        # A reader leaves an empty one, which is in the way only of ours.
        if log and (log.st_size or name in self._journals) and log.st_ctime_ns > self._attempt.began:
            ours = self._journals.get(name) or Row(name, name, b"", FILE, DROPPED)
            if not self._dest.has(name, log, ours.size, ours.stamp) and self._is_foreign(ours, log):
                return True
        return self._is_foreign(row, found)

    def _is_foreign(self, row: Row, found: os.stat_result) -> bool:
        """Whether someone else has written what was found, so that we may not replace it."""
        dest, name, attempt = self._dest, row.name, self._attempt
        if row.was_size >= 0 and dest.has(name, found, row.was_size, row.was_stamp):
            return False
        if found.st_nlink > 1 and self._replaced.is_holding(row, found):
            return False
        is_old = found.st_ctime_ns <= attempt.began or found.st_ino in self._replaced_inodes
        if not row.flags & FROM_DEST and (is_old or not attempt.policy.is_run):
            return False
        if (ours := self._ours.get(rows.key(name))) and dest.has(name, found, *ours):
            return False
        if stat.S_ISLNK(found.st_mode):
            return not dest.has(name, found, row.size, row.stamp)
        known = {(row.was_size, row.was_digest), (row.size, row.digest)}
        may_be_known = any(digest and size == found.st_size for size, digest in known)
        if not may_be_known or not stat.S_ISREG(found.st_mode):
            return True
        digest = digest_of(dest.path(name), self._meter)
        return not digest or (found.st_size, digest) not in known

    @functools.cached_property
    def _ours(self) -> rows.KeyMap:
        return record.versions(f"{self._attempt.hidden}/{name}" for name in self._terms.records)

    def _give_up(self, row: Row, error: OSError) -> None:
        self._outcome.blocked.add(self._dest.cannot_write(row.name, error))
        is_last_chance = self._attempt.policy.is_run and self._terms.ending != "running"
        if is_last_chance and row.kind != DIRECTORY and row.state != TAIL:
            with contextlib.suppress(OSError):
                self._set_aside(row)
                return
        if row.kind != DIRECTORY or not is_last_chance:
            self._outcome.unsaved.append(rows.key(row.name))

    def _set_aside(self, row: Row) -> None:
        if row.name in self._went_aside:  # With its database.
            return
        directory = self._attempt.rescue_directory(self._attempt.nodes[row.node])
        prefix = self._dest.prefixes[row.node]
        stage = Stage(directory, self._dest, self._attempt.umask, prefix, is_visible=True)
        stage.directory(row.path.rpartition(b"/")[0])
        # Another run of this job, or on this laptop, may have put its only copy there.
        target = stage.path(row.path)
        second = alias(target, self._attempt.name.rpartition(".")[2])
        was_aside = row.flags & FROM_DEST and row.was_size < 0
        if lstat(second) or (lstat(target) and not was_aside):
            target = second
        if self._keeps and lstat(target):
            self._replaced.hold(row, target)
        for end in SIDECARS if _is_database(row) else ():
            if row.name + end in self._journals and lstat(self._tree + row.name + end):
                self._move_aside(row.name + end, target + end)
            elif end in row.link.split() and os.path.lexists(target + end):
                self._replaced.take(row._replace(name=target + end), target + end)
        self._move_aside(row.name, target)
        flush_directories([os.path.dirname(target)])
        self._outcome.aside_in = self._outcome.aside_in or directory

    def _move_aside(self, name: bytes, target: bytes) -> None:
        self._rename(self._tree + name, target)
        self._went_aside.add(name)
        self._outcome.aside.append(rows.key(name))

    def _remove(self, row: Row, is_stale: bool = False) -> None:
        path, found = self._dest.path(row.name), self._dest.stat(row.name)
        if row.kind == DIRECTORY:
            with contextlib.suppress(FileNotFoundError):
                if found and os.path.exists(self._commit):
                    self._unlocking(row.name, lambda: os.rmdir(path))
            return
        if found and not stat.S_ISDIR(found.st_mode) and (is_stale or not self._is_foreign(row, found)):
            with contextlib.suppress(FileNotFoundError):
                self._unlocking(row.name, lambda: self._replaced.take(row, path))
        is_needed = self._terms.ending == "failed" or self._terms.is_doubtful
        if self._keeps and is_needed:
            self._replaced.keep(row, is_sound=False)
        elif self._keeps:
            self._replaced.forget(row)

    def _finish_directories(self, steps: Iterable[Row]) -> None:
        """Modes and times, now that nothing more will be written in them."""
        self._lock_again()
        dest, umask = Dest(self._attempt), self._attempt.umask

        def finish(row: Row) -> None:
            self._meter.advance(0)
            path = dest.path(row.name)
            with contextlib.suppress(OSError):  # It may be someone else's.
                if dest.is_directory(row.name):
                    os.utime(path, ns=(row.mtime, row.mtime))
                    is_usual = access.asked_for(row.mode, umask) == 0o777 and not row.mode & 0o1000
                    if row.flags & NEW_MODE and not (is_usual and row.was_size < 0):
                        parent = os.path.dirname(path)
                        set_directory_mode(path, row.mode, access.of(parent, os.stat(parent)))

        parallel.for_each(finish, steps, dest.workers())
