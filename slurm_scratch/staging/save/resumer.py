"""A node's side of a resume: it clears what is in the way, and takes note of what has come."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import astuple, replace

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import descriptors, origins
from slurm_scratch.staging.files.locks import try_lock, unlock, wait_for_lock, work_directory
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, HARDLINK
from slurm_scratch.staging.files.reader import SECOND
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.save import index, spool, state, synced
from slurm_scratch.staging.save.archives import reading
from slurm_scratch.staging.save.attempt import remove_tree
from slurm_scratch.staging.save.contents import Contents, digest_of
from slurm_scratch.staging.save.cut import TICK, resolution
from slurm_scratch.staging.save.dest import Dest, key, stamp_of
from slurm_scratch.staging.save.formats import Action, Change, Entry, Row
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool

# So many of the newest files get ctimes that differ, if they did at DEST. The rest may share one.
_TOLD_APART = 256


class _Times(Row):
    """The times that a file has at DEST."""

    ctime: int
    mtime: int
    path: bytes


class Cleared(NamedTuple):
    # Inputs that were deleted, and other files that were moved to `directory`.
    inputs: str = ""
    others: str = ""
    directory: str = ""


class Resumer(Worker):
    """Use it on a channel where `Saver.open` has been called."""

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._saver, self._opened = node.worker(Saver), 0
        self._locks: dict[str, descriptors.Handle] = {}

    def expect_inputs(self) -> None:
        """What comes into PATH from now on has been staged by this run."""
        time.sleep(TICK / SECOND)
        self._opened = time.time_ns() - TICK

    def take_turn(self, spec: OutputSpec) -> None:
        """Waits on the first node until no other `run` is preparing this PATH."""
        self._locks["turn"] = lock = work_directory(spec.scratch, f"/turn/{spec.path}")
        wait_for_lock(lock, self.node.meter)

    def enter(self) -> bool:
        """Makes PATH. False if the COMMAND of another `run` is at work in it."""
        spec = self._saver.spec
        try:
            if not os.path.lexists(spec.full_path):
                descriptors.below(descriptors.open_directory(spec.scratch), spec.path)
        except OSError as error:
            raise ScratchError(f"cannot make {spec.full_path}: {explain(error)}") from None
        self._locks["use"] = lock = work_directory(spec.scratch, f"/use/{spec.path}")
        is_alone = try_lock(lock)
        fcntl.flock(lock.fd, fcntl.LOCK_SH)
        return is_alone

    def clear(self, is_exact: bool) -> Cleared:
        """Takes away what DEST has another version of and, if `is_exact`, what DEST does not have."""
        saver, meter = self._saver, self.node.meter
        if not os.path.isdir(saver.spec.full_path):
            raise ScratchError(f"cannot resume into {saver.spec.full_path}, which is not a directory")
        listing, dest = Listing(saver.spec, meter), Dest(saver.attempt)
        inputs, others, doomed, kept = Tally(), Tally(), Spool(Entry), Spool(Change)
        pairs = spool.joined(spool.by_path(listing), self._staged())
        judged = filter(None, dest.each(lambda pair: self._judge(dest, listing, *pair, is_exact), pairs))
        for entry, is_input in self._packed_as_inputs(judged) if saver.attempt.terms.is_archive else judged:
            doomed.add(entry)
            if entry.kind != DIRECTORY:
                (inputs if is_input else others).add(listing.describe(entry.path))
            if not is_input:
                kept.add(Change(Action.PUT, entry, saver.attempt.prefixes[saver.place] + entry.path))
        if listing.problems:
            raise ScratchError(str(listing.problems))
        top = saver.attempt.aside(saver.place) + b".in-the-way"
        if others:
            saver.copy_apart(top, listing, kept)
        for entry in reversed(doomed):
            _remove(listing.source(entry), entry)
        return Cleared(str(inputs), str(others), dest.describe(top))

    def _packed_as_inputs(self, judged: Iterator[tuple[Entry, bool]]) -> Iterator[tuple[Entry, bool]]:
        """What an earlier `run` of this job packed, and has not changed since, needs no keeping."""
        saved = index.rows_by_path(self._saver.index.rows)
        by_path = ((entry.path, (entry, is_input)) for entry, is_input in judged)
        for found, row in spool.joined(by_path, saved):
            if found:
                entry, is_input = found
                is_packed = bool(row and not row.is_in_doubt and index.looks_the_same(entry, row.entry))
                yield entry, is_input or is_packed

    def _staged(self) -> Iterator[tuple[bytes, Entry]]:
        spec = self._saver.spec
        entries = (
            entry for origin in origins.read_all(spec.scratch) for entry in index.staged_entries(spec, origin)
        )
        latest_first = spool.in_order(Entry, entries, lambda entry: (spool.order(entry.path), -entry.ctime))
        return spool.by_path(latest_first)

    def _judge(
        self, dest: Dest, listing: Listing, entry: Entry | None, staged: Entry | None, is_exact: bool
    ) -> tuple[Entry, bool] | None:
        """None if the entry may stay. Otherwise the entry, and whether it is an unchanged input."""
        if not entry:
            return None
        name = self._saver.index.prefix + entry.path
        has_just_come = 0 < self._opened <= entry.ctime
        is_input = has_just_come or bool(staged and index.looks_the_same(entry, replace(staged, inode=0)))
        if dest.attempt.terms.is_archive:
            return entry, is_input
        if not (found := dest.stamp_at(name)):
            return (entry, is_input) if is_exact or dest.obstacle(name) else None
        if entry.kind != FILE or found.kind != FILE:
            return None if dest.has(found, stamp_of(entry)) else (entry, is_input)
        if is_input and dest.has(found, stamp_of(entry)):
            return None
        contents = Contents(entry, listing.source(entry), listing.describe(entry.path), self.node.meter)
        return None if found.size == entry.size and contents.is_at(dest.path(name)) else (entry, is_input)

    def adopt(self) -> None:
        """After the stage-in: gives this node's own files their paths, and all files their order."""
        saver, top = self._saver, os.fsencode(self._saver.spec.full_path)
        state_path, is_archive = state.path_of(saver.attempt), saver.attempt.terms.is_archive
        has_state = saver.attempt.terms.resumes and saver.sees(state_path)
        rows = [row for row in state.rows(state_path) if row.path] if has_state else []
        aliases = {row.name: row.path for row in rows if row.place == saver.place}
        _order_ctimes(top, self._times())
        if is_archive and (saver.spec.include or saver.spec.exclude):
            self._note_unwanted({row.name: row.path for row in rows})
        for row in rows:
            if os.path.lexists(own := os.path.join(top, row.name.removeprefix(saver.index.prefix))):
                if row.name in aliases:
                    remove_tree(os.fsdecode(os.path.join(top, row.path)))
                    os.rename(own, os.path.join(top, row.path))
                elif is_archive:
                    os.unlink(own)
        if is_archive:
            saver.index.replace(())
            saver.index.adopt(Listing(saver.spec, self.node.meter), aliases)
        else:
            saver.index.add_staged_in(as_of=time.time_ns(), aliases=aliases)

    def _note_unwanted(self, aliases: dict[bytes, bytes]) -> None:
        """What the patterns leave out will not be in the next archive."""
        saver, meter = self._saver, self.node.meter
        wanted = {key(entry.path) for entry in Listing(saver.spec, meter)}
        with contextlib.suppress(ScratchError):  # It may be an archive of another kind.
            members = reading.digests(saver.attempt.dest_of(self.node.name), meter)
            if all(key(aliases.get(name, name)) in wanted for name, _ in members):
                return
        saver.index.note_sole_copy()

    def _times(self) -> Iterator[_Times]:
        """The times that the resumed files have at DEST. An archive has only the mtimes."""
        saver = self._saver
        if saver.attempt.terms.is_archive:
            files = (entry for entry in Listing(saver.spec, self.node.meter) if entry.kind == FILE)
            return (_Times(entry.mtime, entry.mtime, entry.path) for entry in files)
        from_dest = filter(saver.index.is_from_dest, origins.read_all(saver.spec.scratch))
        latest = max(from_dest, key=lambda origin: origin.when, default=None)
        items = index.staged_items(saver.spec, latest) if latest else ()
        of_files = ((path, item) for path, item, _ in items if item.kind in (FILE, HARDLINK))
        return (_Times(item.ctime_ns, item.mtime_ns, path) for path, item in of_files)

    def begin(self) -> bool:
        """Updates the index just before COMMAND starts. True if PATH holds files that DEST has not."""
        saver, meter = self._saver, self.node.meter
        saver.index.reload()
        saver.index.add_staged_in()
        listing = saver.cut.list_again(meter)

        def digest(entry: Entry) -> int:
            if entry.kind != FILE or not saver.cut.distrusts_times:
                return entry.digest
            return digest_of(listing.source(entry), meter)

        saver.index.mode = stat.S_IMODE(listing.found.st_mode) if listing.found else None
        is_seeded = saver.index.begin_run(listing, saver.attempt.terms.began, digest)
        terms = saver.attempt.terms
        if len(terms.nodes) > 1 and (terms.resumes or terms.is_here):
            synced.note_resume(saver.spec, saver.index, listing, time.time_ns())
        if saver.index.rows:  # So that a change from now on gives another time.
            time.sleep(resolution(os.stat(listing.top).st_ctime_ns) / SECOND)
        return is_seeded

    def end_turn(self) -> None:
        if lock := self._locks.pop("turn", None):
            unlock(lock)

    def close(self) -> None:
        while self._locks:
            unlock(self._locks.popitem()[1])


def _remove(path: bytes, entry: Entry) -> None:
    directory = os.path.dirname(path)
    os.chmod(directory, stat.S_IMODE(os.stat(directory).st_mode) | 0o700)
    if entry.kind != DIRECTORY:
        os.unlink(path)
    elif not os.listdir(path):
        os.rmdir(path)


def _order_ctimes(top: bytes, files: Iterator[_Times]) -> None:
    """Gives the ctimes the order that they have at DEST, as some programs resume from the newest."""
    ordered = Spool(_Times, spool.in_order(_Times, files, astuple))
    last_times, last_ctime = (0, 0), 0
    for left, (ctime, mtime, path) in zip(range(len(ordered), 0, -1), map(astuple, ordered), strict=True):
        with contextlib.suppress(FileNotFoundError):
            os.utime(file := b"%b/%b" % (top, path), ns=(mtime, mtime))
            if left > _TOLD_APART:
                continue
            now = os.stat(file).st_ctime_ns
            # A filesystem that keeps whole seconds is not waited for.
            while (ctime, mtime) != last_times and now <= last_ctime and now % SECOND:
                time.sleep(0.001)
                os.utime(file, ns=(mtime, mtime))
                now = os.stat(file).st_ctime_ns
            last_times, last_ctime = (ctime, mtime), now
