"""Writes one node's changes into a stage, and goes on past errors."""

import contextlib
import errno
import itertools
import math
import os
import stat
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import acl
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.save import names, review, spool
from slurm_scratch.staging.save.contents import Contents, Unreadable, block_start
from slurm_scratch.staging.save.cut import Cut
from slurm_scratch.staging.save.dest import FEW, Dest, is_below, is_full, key, lstat, stamp_of, stamps_of
from slurm_scratch.staging.save.formats import Action, Change
from slurm_scratch.staging.save.index import is_inherited
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.stage import Stage, StagedFile
from slurm_scratch.staging.save.together import JOURNALS, MAGIC, stale_journals

# With a block in memory for each, more would cost a small job too much.
_LARGE_AT_ONCE = 16
# A file above this size is read ahead if so few are uploaded, as no other thread then fills its waits.
_READ_AHEAD_SIZE, _READ_AHEAD_FILES = 16 * BLOCK, 4
# A batch is full with so many files to upload, so many bytes of them, or so many other changes.
_BATCH_FILES, _BATCH_BYTES, _BATCH_OTHERS = 128, 4 * BLOCK, 256


class Uploaded(NamedTuple):
    files: int = 0
    bytes: int = 0
    # How many are under a name with the node's in it, and the first of them.
    renamed: int = 0
    first_renamed: str = ""
    # A file that an earlier save has put in rescued-*.
    aside: str = ""
    # The first file that changed after the cut; that could not be read; that could not be written.
    spoilt: str = ""
    unreadable: str = ""
    unwritable: str = ""
    is_dest_full: bool = False
    has_more: bool = False
    has_part: bool = True
    # For an archive: whether it has been made anew, and whether the older one must be kept.
    is_packed: bool = True
    keeps_older: bool = False
    # This node had nothing to put in it, and nothing to take out.
    is_void: bool = False
    # Under --here --in, a directory that COMMAND removed without having seen all that it holds.
    unseen: str = ""


class Upload:
    """The stage is a generation's `tree`, or a rescue's directory. The paths in `whole` are uploaded whole,
    whatever DEST has."""

    def __init__(
        self, cut: Cut, dest: Dest, stage: Stage, place: int, whole: Container[bytes], meter: Meter
    ) -> None:
        self._cut, self._dest, self._stage, self._place, self._whole = cut, dest, stage, place, whole
        self._terms, self._meter, self._prefix = dest.attempt.terms, meter, dest.attempt.prefixes[place]
        self._aside = dest.attempt.aside(place)
        # The stage, as a `Change.upload` gives it.
        self._tree = stage.top[len(dest.root) + 1 :] if stage.is_visible else os.path.basename(stage.top)
        self._spoilt, self._unreadable, self._unwritable = Tally(), Tally(), Tally()
        self._failed_groups: set[bytes] = set()
        self._files = self._bytes = self._unflushed = 0
        self._flushes_each = not dest.can_sync or cut.changed_files <= FEW
        self._is_dest_full = self._has_more = False
        self._lock, self._large = threading.Lock(), threading.Semaphore(_LARGE_AT_ONCE)
        self.may_append = self._terms.can_extend and not stage.is_visible

    def run(self, changes: Iterable[Change], seconds: float = math.inf) -> tuple[Spool[Change], Uploaded]:
        """Returns the changes that are ready to be made. After `seconds`, no more files are begun."""
        self._seconds, self._deadline = seconds, math.inf
        workers, self._linked = self._dest.workers(), Spool(Change)
        batches = parallel.ordered(self._save_batch, self._batches(changes, workers.count), workers)
        part = Spool(Change, itertools.chain.from_iterable(batches))
        if self._linked:
            part = Spool(Change, spool.merged_by_path(part, self._save_linked(workers)))
        if self._failed_groups:
            part = Spool(Change, filter(self._has_its_group, part))
        if self._unflushed:
            files = (change for change in part if change.upload and change.entry.kind == FILE)
            with self._meter.waiting_for("disk"):
                self._dest.flush(map(self._uploaded_path, files), self._unflushed)
        return part, self._summary(part)

    def _summary(self, part: Spool[Change]) -> Uploaded:
        renamed, aside = Tally(), Tally()
        for change in part:
            if change.name != self._prefix + change.entry.path and change.action is not Action.REMOVE:
                if is_below(change.name, self._aside):
                    aside.add(self._dest.describe(self._prefix + change.entry.path))
                elif not is_inherited(change):
                    renamed.add(os.fsdecode(change.name))
        return Uploaded(
            files=self._files,
            bytes=self._bytes,
            renamed=renamed.count,
            first_renamed=renamed.first,
            aside=str(aside),
            spoilt=str(self._spoilt),
            unreadable=str(self._unreadable or self._cut.listing.problems),
            unwritable=str(self._unwritable),
            is_dest_full=self._is_dest_full,
            has_more=self._has_more,
        )

    def _batches(self, changes: Iterable[Change], workers: int) -> Iterator[list[Change]]:
        """Large batches keep threads out of one another's directories, which take one name at a time."""
        batch, weight = list[Change](), 0.0
        share = 1 / min(_BATCH_FILES, 1 + self._cut.changed_files // (4 * workers))
        for change in changes:
            if change.entry.has_other_names and change.action is not Action.REMOVE:
                self._linked.add(change)
                continue
            batch.append(change)
            is_put = change.action is Action.PUT
            weight += share + change.entry.size / _BATCH_BYTES if is_put else 1 / _BATCH_OTHERS
            if weight >= 1:
                yield batch
                batch, weight = [], 0
        yield batch

    def _save_batch(self, batch: list[Change]) -> list[Change]:
        saved = (self._guarded(self._save, each) if each.action is Action.PUT else each for each in batch)
        return list(filter(None, saved))

    def _save_linked(self, workers: parallel.Growing) -> Iterator[Change]:
        by_inode = spool.in_order(Change, self._linked, lambda change: change.entry.inode)
        files = (list(group) for _, group in itertools.groupby(by_inode, lambda change: change.entry.inode))
        saved = itertools.chain.from_iterable(parallel.ordered(self._save_names, files, workers))
        return spool.in_order(Change, saved, spool.change_order)

    def _save_names(self, changes: list[Change]) -> list[Change]:
        """All names of one file become links to its first copy, which DEST may have already."""
        saved: list[Change] = []
        first = b""

        def link_or_save(change: Change) -> Change:
            if not first:
                return self._save(change)
            earlier = lstat(self._stage.path(change.entry.path)) if self._stage.is_visible else None
            if not (earlier and os.path.samestat(earlier, os.lstat(first))):
                self._make_way(change)
                if not self._stage.link(first, self._name_in_stage(change)):
                    return self._upload(change, self._dest.stat(change.name))
            return self._staged(change, saved[0].entry.digest, saved[0].stale_journals)

        is_needed = any(change.action is Action.PUT for change in changes)
        for change in sorted(changes, key=lambda change: change.action is Action.PUT):
            done = self._guarded(link_or_save, change) if change.action is Action.PUT else change
            if done:
                saved.append(done)
                first = first or (self._copy_of(done) if is_needed else b"")
        return saved

    def _copy_of(self, change: Change) -> bytes:
        if change.action is Action.PUT:
            return self._uploaded_path(change)
        found = self._dest.stamp_at(change.name)
        is_there = change.action is Action.KEEP and self._dest.has(found, stamp_of(change.entry))
        return self._dest.path(change.name) if is_there and change.was else b""

    def _uploaded_path(self, change: Change) -> bytes:
        if self._stage.is_visible:
            return self._dest.path(change.upload)
        return os.path.join(os.path.dirname(self._stage.top), change.upload)

    def _guarded(self, save: Callable[[Change], Change], change: Change) -> Change | None:
        self._meter.advance(0, self._cut.listing.describe(change.entry.path))
        if self._is_too_late(change):
            return None
        try:
            self._stage.forget_earlier_try(self._name_in_stage(change))
            # A copy, as the same changes are uploaded again once room has been made at DEST.
            return save(replace(change, entry=replace(change.entry)))
        except Changed as error:
            self._cut.spoil(change.entry.path)
            tally, text = self._spoilt, str(error)
        except Unreadable as error:
            tally, text = self._unreadable, str(error)
        except OSError as error:
            self._is_dest_full |= is_full(error)
            is_the_name = error.errno in (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL) or (
                change.entry.kind == SYMLINK and error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
            )
            tally = self._unreadable if is_the_name else self._unwritable
            name = b"%b/%b" % (self._tree, change.entry.path) if self._stage.is_visible else change.name
            text = self._dest.cannot_write(name, error)
        with self._lock:
            tally.add(text)
            if change.group:
                self._failed_groups.add(change.group)
        return None

    def _is_too_late(self, change: Change) -> bool:
        """A run's save that has failed is not committed, so it need not go on."""
        if self._dest.attempt.is_run and not self._stage.is_visible:
            return bool(self._spoilt or self._unreadable or self._unwritable)
        if self._deadline == math.inf and change.entry.kind == FILE:
            self._deadline = time.monotonic() + self._seconds
        elif time.monotonic() > self._deadline and not change.group:
            self._has_more = True
            return True
        return False

    def _has_its_group(self, change: Change) -> bool:
        if change.group not in self._failed_groups or self._stage.is_visible:
            return True
        with contextlib.suppress(OSError):
            if change.upload:
                os.unlink(self._uploaded_path(change))
        return False

    def _name_in_stage(self, change: Change) -> bytes:
        return change.entry.path if self._stage.is_visible else change.name

    def _staged(self, change: Change, digest: int, stale: tuple[bytes, ...] = ()) -> Change:
        change.upload = b"%b/%b" % (self._tree, self._name_in_stage(change))
        change.entry.digest, change.stale_journals = digest, stale
        return change

    def _save(self, change: Change) -> Change:
        entry = change.entry
        if entry.kind == DIRECTORY:
            return self._save_directory(change)
        found = self._dest.stat(change.name)
        if found and not change.was:
            if entry.path not in self._whole and review.is_there(change, found, self._cut, self._dest):
                return replace(change, action=Action.KEEP)
            # An alias at DEST shows that the name is another node's, even one that has removed its file.
            alias = names.alias(entry.path, self._terms.labels[self._place])
            if self._place and change.name == entry.path and self._dest.stat(alias):
                return self._save(replace(change, name=alias))
        if self._stage.is_visible and self._is_rescued_already(change):
            return change
        self._make_way(change)
        return self._upload(change, found)

    def _save_directory(self, change: Change) -> Change:
        entry = change.entry
        with contextlib.suppress(OSError):
            if rules := acl.read(self._cut.listing.source(entry)):
                change.plain_mode = acl.plain_mode(entry.mode, rules)
        name, mode = self._name_in_stage(change), change.plain_mode or entry.mode
        if self._dest.is_directory(change.name):
            self._stage.narrow(name, mode)
        else:
            self._stage.make_directory(name, replace(entry, mode=mode))
            self._staged(change, 0)
        return change

    def _is_rescued_already(self, change: Change) -> bool:
        entry, path = change.entry, self._stage.path(change.entry.path)
        if not (found := lstat(path)):
            return False
        if entry.kind == SYMLINK:
            if is_the_same := stat.S_ISLNK(found.st_mode) and os.readlink(path) == entry.link:
                self._staged(change, entry.digest)
            return is_the_same
        contents, name = self._cut.contents(entry), b"%b/%b" % (self._tree, entry.path)
        if not (self._dest.has(self._dest.stamp(name, found), stamp_of(entry)) and contents.is_at(path)):
            return False
        self._meter.advance(entry.size)
        self._staged(
            change, contents.digest(), stale_journals(entry.path, contents.start(), self._cut.journals)
        )
        return True

    def _make_way(self, change: Change) -> None:
        path = change.entry.path
        if self._stage.is_visible and lstat(self._stage.path(path)):
            own = tuple(
                end for end in JOURNALS if os.path.lexists(self._cut.listing.source(change.entry) + end)
            )
            self._stage.make_way(path, own)

    def _upload(self, change: Change, found: os.stat_result | None) -> Change:
        if change.entry.kind == SYMLINK:
            self._stage.make_symlink(self._name_in_stage(change), change.entry)
            return self._staged(change, change.entry.digest)
        if change.entry.size <= BLOCK:
            return self._upload_file(change, found)
        with self._large:
            return self._upload_file(change, found)

    def _upload_file(self, change: Change, found: os.stat_result | None) -> Change:
        entry, contents, start = change.entry, self._cut.contents(change.entry), b""
        if found and self._has_only_grown(change, found, contents):
            return self._upload_tail(change, contents, found.st_size)
        file = self._stage.create(self._name_in_stage(change), change, contents.plain_mode(), found)
        try:
            reads_ahead = entry.size > _READ_AHEAD_SIZE and self._cut.changed_files <= _READ_AHEAD_FILES
            for offset, data in parallel.ahead(contents.blocks()) if reads_ahead else contents.blocks():
                start = start if offset else data[: len(MAGIC)]
                self._write(file, offset, data)
            self._finish(file, entry.size, entry.mtime)
        except BaseException:
            file.discard()
            raise
        return self._staged(change, contents.digest(), stale_journals(entry.path, start, self._cut.journals))

    def _has_only_grown(self, change: Change, found: os.stat_result, contents: Contents) -> bool:
        """Whether DEST's copy can be extended in place. A hard link to it may be someone's snapshot."""
        entry, was = change.entry, change.was
        if not (self.may_append and was and found.st_size < entry.size) or entry.path in self._whole:
            return False
        is_plain = found.st_nlink == 1 and found.st_mode & 0o600 == 0o600
        is_alike = (entry.mode, entry.group) == (was.entry.mode, was.entry.group)
        if not (is_plain and is_alike) or entry.has_other_names or entry.is_sparse:
            return False
        if not self._dest.has(self._dest.stamp(change.name, found), *stamps_of(was)):
            return False
        if was.entry.digest and not was.is_in_doubt:
            return contents.digest(found.st_size) == was.entry.digest
        return contents.begins_with(self._dest.path(change.name), found.st_size)

    def _upload_tail(self, change: Change, contents: Contents, start: int) -> Change:
        change.action, change.upload = Action.APPEND, b"tail-%016x" % key(change.name)
        path = self._uploaded_path(change)
        file = StagedFile(path, 0o600)
        try:
            contents.digest(block_start(start))
            for offset, data in contents.blocks(block_start(start)):
                self._write(file, max(0, offset - start), data[max(0, start - offset) :])
            self._finish(file, change.entry.size - start, change.entry.mtime)
        except BaseException:
            file.discard()
            raise
        change.entry.digest = contents.digest()
        return change

    def _write(self, file: StagedFile, offset: int, data: bytes) -> None:
        with self._meter.waiting_for("disk"):
            file.write(offset, data)
        self._meter.advance(len(data))

    def _finish(self, file: StagedFile, size: int, mtime: int) -> None:
        flushes = self._flushes_each or size >= BLOCK
        with self._meter.waiting_for("disk"):
            file.finish(size, mtime, flushes)
        with self._lock:
            self._files, self._bytes = self._files + 1, self._bytes + size
            self._unflushed += not flushes
            self._meter.files += 1
