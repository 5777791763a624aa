"""Carries out the steps of a commit. Each may be repeated, so whoever comes next can finish them.

A step that changes a result moves a file out of or into the generation's directory. Whoever finishes takes
that directory away, so the late steps of a node that was frozen fail. A file that is on its way under a
temporary name is taken away too.
"""

import contextlib
import errno
import functools
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.files.descriptors import if_supported
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.save import access, moves
from slurm_scratch.staging.save.dest import (
    Dest,
    ancestors,
    is_below,
    key,
    lstat,
    make_directories,
    parent,
    stamp_of,
)
from slurm_scratch.staging.save.formats import Action, CommitHeader, Ending, Entry, Step
from slurm_scratch.staging.save.plan import IN_ORDER, Plan
from slurm_scratch.staging.save.read_only import ReadOnly
from slurm_scratch.staging.save.stage import Stage, hard_link, set_new_directory_mode, set_time
from slurm_scratch.staging.save.together import JOURNALS

# These may pass, so the commit is left for a later try. Any other error concerns one name, and would recur.
_PASSING = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS, errno.ENOTCONN, errno.ETIMEDOUT)
# The most steps that are taken side by side.
_BATCH = 8192
# Files that go into so many directories at once are worth a link each.
_SPREAD = 4
# The most bytes in a file that holds only another's name, such as `latest`.
_NAME_SIZE = 256


@dataclass
class Applied:
    # The keys of names whose files went to rescued-*, and of those that must be saved again.
    aside: set[int] = field(default_factory=set)
    unsaved: set[int] = field(default_factory=set)
    # Names that someone else has written meanwhile, and why names could not be given.
    conflicts: Tally = field(default_factory=Tally)
    blocked: Tally = field(default_factory=Tally)
    # Files that COMMAND has removed, but which are someone else's by now.
    spared: Tally = field(default_factory=Tally)
    aside_in: str = ""
    # The directories in which what was replaced or removed has been kept.
    kept_in: set[str] = field(default_factory=set)
    is_partial: bool = False
    # By DEST's clock, when the last file took its name.
    since: int = 0

    def add_findings_of(self, plan: Plan) -> None:
        self.conflicts, self.blocked = plan.conflicts or self.conflicts, plan.blocked or self.blocked
        self.spared, self.is_partial = plan.spared, plan.is_partial or self.is_partial


def _sort_of(step: Step) -> tuple[object, ...]:
    """Steps of one sort may be taken side by side. A step with an empty sort waits for all before it."""
    is_directory = step.entry.kind == DIRECTORY
    if step.action is Action.FINISH and is_directory:
        return step.action, step.name.count(b"/")
    if step.action is Action.FINISH:  # Files with the same times have no order to keep.
        return step.action, step.entry.ctime, step.entry.mtime
    if step.action not in (Action.PUT, Action.REMOVE, Action.PUT_TREE):
        return ()
    if step.entry.kind == SYMLINK or step.group or (step.action is Action.REMOVE and is_directory):
        return ()
    return step.action, not step.expected, step.entry.size <= _NAME_SIZE


class Apply:
    def __init__(self, dest: Dest, generation: str, header: CommitHeader, meter: Meter) -> None:
        self._dest, self._attempt, self._header, self._meter = dest, dest.attempt, header, meter
        self._generation = os.fsencode(generation)
        self._uploads = dest.root if header.is_rescue else self._generation
        self._outcome = Applied()
        self._touched: set[bytes] = set()
        self._made: set[bytes] = {b""}
        self._read_only = ReadOnly(dest, generation)
        self._stages: dict[bytes, Stage] = {}
        # The files that this commit has set aside, and the groups that they are of.
        self._went_aside: set[bytes] = set()
        self._groups_aside: set[tuple[int, bytes]] = set()

    def run(self, steps: Iterable[Step]) -> Applied:
        workers = self._dest.workers()
        try:
            for sort, alike in itertools.groupby(steps, _sort_of):
                for batch in parallel.batched(alike, _BATCH if sort else 1):
                    self._take(batch, workers)
        finally:
            self._read_only.restore()
        with contextlib.suppress(OSError):
            os.utime(self._generation)
            self._outcome.since = os.stat(self._generation).st_ctime_ns
        self._dest.flush(map(self._dest.path, self._touched), len(self._touched))
        return self._outcome

    def _take(self, batch: list[Step], workers: parallel.Growing) -> None:
        """In a long run of files of one sort, none is likely to name another. The newest keep their order."""
        if batch[0].action is Action.FINISH:
            self._read_only.restore()
        ordered = IN_ORDER if batch[0].action in (Action.PUT, Action.PUT_TREE) else 1
        others = batch[:-ordered]
        if self._dest.is_remote:  # Scattered, as a directory takes one change at a time.
            others.sort(key=lambda step: key(step.name))
        directories = {parent(step.name) for step in others if step.action is Action.PUT}
        is_spread = self._attempt.terms.can_link and len(directories) >= _SPREAD
        for _ in self._dest.each(self._put_via_link if is_spread else self._guarded, others, workers):
            pass
        for step in batch[-ordered:]:
            self._guarded(step)

    def _put_via_link(self, step: Step) -> None:
        """Renames between directories take turns across a whole filesystem, but those within one do not."""
        own = b"%b/%b/%b" % (self._attempt.name.encode(), os.path.basename(self._generation), step.name)
        beside = self._dest.path(os.path.join(parent(step.name), b"%b%016x" % (TEMPORARY, key(own))))
        try:
            self._guarded(step, beside)
        finally:  # The upload has gone by now, so no one can make this link again.
            with contextlib.suppress(OSError):
                self._read_only.despite(step.name, lambda: os.unlink(beside))

    def _guarded(self, step: Step, via: bytes = b"") -> None:
        self._meter.advance(0, self._dest.describe(step.name))
        self._touched.add(parent(step.name))
        try:
            with self._meter.waiting_for("disk"):
                self._step(step, via)
        except OSError as error:
            if error.errno in _PASSING or not os.path.isdir(self._generation):
                raise ScratchError(self._dest.cannot_write(step.name, error)) from None
            if step.action is not Action.FINISH:  # The directory may be someone else's.
                self._give_up(step, error)

    def _step(self, step: Step, via: bytes) -> None:
        match step.action:
            case Action.REMOVE:
                self._remove(step)
            case Action.APPEND:
                if not moves.extend(self._dest.path(step.name), self._upload(step), step, self._meter):
                    self._outcome.unsaved.add(key(step.name))
            case Action.MAKE_DIRECTORY:
                self._make_directory(step)
            case Action.PUT_TREE:
                self._put_tree(step)
            case Action.FINISH:
                self._finish(step)
            case Action.SET_ASIDE:
                self._set_aside(step)
            case _:
                self._put(step, via)

    def _upload(self, step: Step) -> bytes:
        return b"%b/%b" % (self._uploads, step.upload)

    def _look(self, name: bytes) -> os.stat_result | None:
        """Others write in DEST, so each name is looked at once more just before it is given."""
        if self._dest.is_remote:
            fresh.refresh(self._dest.path(parent(name)), follow_symlinks=True)
        return self._dest.lstat(name)

    def _make(self, name: bytes, mode: int = 0o777) -> None:
        path = self._dest.path(name)
        if not (found := lstat(path)):
            with contextlib.suppress(FileExistsError):
                self._read_only.despite(name, lambda: os.mkdir(path, mode))
            found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode) and name not in self._dest.typed:
            raise OSError(errno.ELOOP, f"{self._dest.describe(name)} is a symlink")
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, f"{self._dest.describe(name)} is not a directory")
        self._made.add(name)

    def _make_directory(self, step: Step) -> None:
        self._make_way_to(step)
        if stage := self._stage_of(step):
            stage.make_directory(step.entry.path, step.entry)
        self._make(step.name, access.asked_for(step.entry.mode, self._attempt.terms.umask) | 0o700)

    def _make_way_to(self, step: Step) -> None:
        """Makes the directories that lead to the step's name."""
        if parent(step.name) in self._made:
            return
        if stage := self._stage_of(step):
            stage.directory(parent(step.entry.path))
        for each in reversed([each for each in ancestors(step.name) if each not in self._made]):
            self._make(each)

    def _stage_of(self, step: Step) -> Stage | None:
        """The stage that holds the step's name, if that is in rescued-* or failed-*."""
        if step.name != self._attempt.prefixes[step.place] + step.entry.path:
            for top in self._attempt.aside(step.place), self._attempt.apart("failed", step.place):
                if is_below(step.name, top):
                    return self._stage(top, step.place)
        return None

    def _stage(self, top: bytes, place: int) -> Stage:
        if top not in self._stages:
            self._stages[top] = Stage.apart(self._dest, top, place)
        return self._stages[top]

    def _put(self, step: Step, via: bytes) -> None:
        upload, path = self._upload(step), self._dest.path(step.name)
        self._make_way_to(step)
        found = self._look(step.name)
        stamp = self._dest.stamp(step.name, found)
        if (found and stamp != step.expected) or (step.place, step.group) in self._groups_aside:
            self._put_in_vain(step, found)
            return
        if found and step.keep and lstat(upload):
            self._read_only.despite(step.name, lambda: self._keep(step, stays=True))
        elif step.keep:
            self._keep_what_was_taken(step)
        is_exclusive = not found and self._dest.filesystem.startswith("nfs")
        move = moves.move_exclusively if is_exclusive else functools.partial(moves.move_via, via)
        try:
            self._read_only.despite(step.name, lambda: move(upload, path))
        except (FileNotFoundError, FileExistsError):
            self._put_in_vain(step, self._look(step.name))

    def _put_in_vain(self, step: Step, found: os.stat_result | None) -> None:
        """Handles a PUT that has been done before, or whose name someone else has taken first."""
        if not (upload := lstat(self._upload(step))):
            if not self._dest.has(self._dest.stamp(step.name, found), stamp_of(step.entry)):
                self._outcome.unsaved.add(key(step.name))
        elif found and os.path.samestat(upload, found):
            with contextlib.suppress(FileNotFoundError):  # Someone else may be taking the same step.
                os.unlink(self._upload(step))
        elif not found and not step.group:
            raise OSError(errno.ESTALE, "its directory has gone")
        elif found and stat.S_ISDIR(found.st_mode):
            raise IsADirectoryError(errno.EISDIR, "a directory has that name")
        else:
            self._outcome.conflicts.add(self._dest.describe(step.name))
            self._set_aside(step)

    def _put_tree(self, step: Step) -> None:
        """Renames a new directory whole, as renames between directories take turns across a filesystem."""
        if not lstat(upload := self._upload(step)):
            return
        self._make_way_to(step)
        with contextlib.suppress(OSError):
            if not self._look(step.name):
                self._read_only.despite(step.name, lambda: moves.rename(upload, self._dest.path(step.name)))
                return
        for each in self._steps_below(step):
            self._guarded(each)

    def _steps_below(self, tree: Step) -> Iterator[Step]:
        waiting = [tree]
        while waiting:
            step = waiting.pop()
            if not (found := lstat(upload := self._upload(step))):
                continue
            stamp = self._dest.stamp(os.path.relpath(upload, self._dest.path(b"")), found)
            assert stamp
            mode, is_directory = stat.S_IMODE(found.st_mode), stamp.kind == DIRECTORY
            entry = Entry(step.entry.path, stamp.kind, mode, stamp.size, stamp.mtime, 0, 0, stamp.digest)
            yield replace(step, action=Action.MAKE_DIRECTORY if is_directory else Action.PUT, entry=entry)
            for child in os.listdir(upload) if is_directory else ():
                name, below = os.path.join(step.name, child), os.path.join(step.upload, child)
                inner = replace(entry, path=os.path.join(entry.path, child))
                waiting.append(Step(Action.PUT, name, inner, step.place, below))

    def _taken(self, step: Step) -> bytes:
        return b"%b/old-%016x" % (self._generation, key(step.name))

    def _keep(self, step: Step, *, stays: bool) -> None:
        """Keeps the file that has the step's name. If it `stays`, it has that name too until replaced."""
        path = self._dest.path(step.name)
        # In this order, as someone else may be taking the same step.
        if stays and (hard_link(path, kept := self._place_to_keep(step)) or lstat(kept)):
            return
        # Not every file server has hard links. The name is then empty for a moment.
        with contextlib.suppress(FileNotFoundError):
            moves.move(path, self._taken(step))
        self._keep_what_was_taken(step)

    def _keep_what_was_taken(self, step: Step) -> None:
        taken, dest = self._taken(step), self._dest
        with contextlib.suppress(FileNotFoundError):
            stamp = dest.stamp(os.path.relpath(taken, dest.path(b"")), os.lstat(taken))
            # A later file took the name between the look and the move.
            if step.expected and not dest.has(stamp, step.expected) and not self._look(step.name):
                moves.move(taken, dest.path(step.name))
            elif step.keep:
                moves.move(taken, self._place_to_keep(step, taken))

    def _place_to_keep(self, step: Step, taken: bytes = b"") -> bytes:
        """For a file that has been `taken` from its name, the place is cleared of any older one."""
        hidden = os.fsencode(os.path.basename(self._attempt.hidden)) + b"/"
        if not step.keep.startswith(hidden):
            prefix = self._attempt.prefixes[step.place]
            top = prefix + step.keep.removeprefix(prefix).partition(b"/")[0]
            stage, name = self._stage(top, step.place), step.keep.removeprefix(top + b"/")
            stage.directory(parent(name))
            # In this order, as another node's step for the same name may just have put it there.
            found = lstat(stage.path(name))
            if found and (stat.S_ISDIR(found.st_mode) or (taken and lstat(taken))):
                stage.make_way(name)
            self._outcome.kept_in.add(self._dest.describe(top))
            return stage.path(name)
        top, kept = hidden + step.keep.split(b"/")[1], self._dest.path(step.keep)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._dest.path(top), 0o700)
        self._outcome.kept_in.add(self._dest.describe(top))
        with contextlib.suppress(NotADirectoryError):
            make_directories(os.path.dirname(kept))
            if not os.path.isdir(kept) or os.path.islink(kept):
                return kept
        # An earlier copy of another kind has this name, or that of a directory on the way.
        return b"%b/%b.%016x" % (self._dest.path(top), os.path.basename(step.name)[:200], key(step.name))

    def _remove(self, step: Step) -> None:
        outcome, path = self._outcome, self._dest.path(step.name)
        # What replaces it may be among those that have no name.
        is_unsettled = outcome.conflicts and self._header.ending is not Ending.RUNNING
        if not step.makes_way and (outcome.blocked or outcome.unsaved or is_unsettled):
            outcome.is_partial = True
            return
        found = self._look(step.name) if self._dest.is_directory(parent(step.name)) else None
        if step.entry.kind == DIRECTORY:
            with contextlib.suppress(OSError):  # It may hold what is not ours.
                if found and os.path.isdir(self._generation):
                    self._read_only.despite(step.name, lambda: os.rmdir(path))
                    self._read_only.forget(step.name)
        elif found and self._dest.stamp(step.name, found) == step.expected:
            self._read_only.despite(step.name, lambda: self._keep(step, stays=False))
        else:
            self._keep_what_was_taken(step)

    def _finish(self, step: Step) -> None:
        path, entry = self._dest.path(step.name), step.entry
        if not (found := lstat(path + b"/" if step.name in self._dest.typed else path)):
            return
        if entry.kind == FILE and self._dest.has(self._dest.stamp(step.name, found), stamp_of(entry)):
            set_time(path, entry.mtime)
        is_directory = entry.kind == DIRECTORY and stat.S_ISDIR(found.st_mode)
        if not is_directory or key(step.name) in self._outcome.aside:
            return
        if entry.path:
            set_time(path, entry.mtime)
        if step.sets_mode and step.is_new:
            above = os.path.dirname(path)
            set_new_directory_mode(path, entry.mode, access.of(above, os.stat(above)))
        elif step.sets_mode:
            with if_supported():
                os.chmod(path, access.for_directory(found.st_mode, entry.mode, step.mode_before))
        access.give_group(path, entry.group)

    def _give_up(self, step: Step, error: OSError) -> None:
        self._outcome.blocked.add(self._dest.cannot_write(step.name, error))
        is_last_chance = self._attempt.is_run and self._header.ending is not Ending.RUNNING
        if is_last_chance and step.action in (Action.PUT, Action.MAKE_DIRECTORY):
            with contextlib.suppress(OSError):
                self._set_aside(step)
                return
        self._outcome.unsaved.add(key(step.name))

    def _set_aside(self, step: Step) -> None:
        top, path = self._attempt.aside(step.place), step.entry.path
        stage = self._stage(top, step.place)
        if step.upload.startswith(b"tail-"):  # It must be uploaded whole.
            self._outcome.unsaved.add(key(step.name))
            return
        if step.entry.kind == DIRECTORY:
            stage.make_directory(path, step.entry)
        elif self._upload(step) != stage.path(path) and lstat(self._upload(step)):
            stage.directory(parent(path))
            if lstat(stage.path(path)):
                own_journals = tuple(end for end in JOURNALS if stage.path(path + end) in self._went_aside)
                stage.make_way(path, own_journals)
            moves.move(self._upload(step), stage.path(path))
            self._touched.add(parent(b"%b/%b" % (top, path)))
        self._went_aside.add(stage.path(path))
        if step.group:
            self._groups_aside.add((step.place, step.group))
        self._outcome.aside.add(key(step.name))
        self._outcome.aside_in = self._outcome.aside_in or self._dest.describe(top)
