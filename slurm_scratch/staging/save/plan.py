"""Turns the nodes' parts into the steps of a commit. It looks at DEST, and changes nothing.

1  removals that make way for something of another kind
2  what files have grown by: a log may be ahead of a checkpoint that has offsets into it, but not behind
3  directories
4  files and new trees, the oldest first, so that `latest` comes after what it names
5  all other removals
6  the modes and times of directories
"""

import enum
import heapq
import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.origins import inode_of
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.save import access, contents, copies, spool
from slurm_scratch.staging.save.age import Ages
from slurm_scratch.staging.save.cut import TICK
from slurm_scratch.staging.save.dest import Dest, ancestors, is_below, parent, stamp_of, stamps_of
from slurm_scratch.staging.save.formats import (
    NO_MODE,
    Action,
    Change,
    Ending,
    Listed,
    Origin,
    Row,
    Stamp,
    Step,
)
from slurm_scratch.staging.save.listing import directory_entry
from slurm_scratch.staging.save.spool import Spool

_POINTER_SIZE = 4096
# So many of the newest files get their ctimes at DEST in the order that they had in PATH.
IN_ORDER = 64
HINT_FOR_BLOCKED = "something of another kind has that name, or its directory's; move it away"


class Part(NamedTuple):
    place: int
    changes: Iterable[Change]
    # The mode that COMMAND has given PATH itself.
    mode: int | None = None
    mode_before: int = NO_MODE


class Blocked(ScratchError):
    """Some name cannot be given, so a save that must be whole is not made."""


class Verdict(enum.IntEnum):
    FREE = 0
    # Ours, but someone has done something to it since we knew it.
    TOUCHED = 1
    THEIRS = 2
    NEEDLESS = 3


class _Judged(Row):
    place: int
    change: Change
    verdict: Verdict = Verdict.FREE
    found: Stamp | None = None
    # What has its name, or a directory's on the way, and is of another kind.
    obstacle: bytes = b""
    # The journals of an older database that must go first.
    stale: list[tuple[bytes, Stamp]] | None = None


class Plan:
    """A plan `is_partial` if the parts are not all of the cut, so that nothing may be removed. With
    `may_go_on`, a name that is blocked does not stop the others."""

    def __init__(
        self,
        dest: Dest,
        ages: Ages,
        ending: Ending,
        meter: Meter,
        *,
        is_partial: bool,
        may_go_on: bool = False,
    ) -> None:
        self._dest, self._attempt, self._terms = dest, dest.attempt, dest.attempt.terms
        self._ages, self._ending, self._meter = ages, ending, meter
        self.is_partial, self.is_diverted = is_partial, self._terms.needs_success and ending is Ending.FAILED
        self._must_be_whole, self.steps = self._attempt.is_whole and not may_go_on, Spool(Step)
        # The names that a resume must be told of, and those that it no longer need be.
        self.listed, self.unlisted = Spool(Listed), Spool(bytes)
        # Names that someone else has written; why names cannot be given; and what is therefore not removed.
        self.conflicts, self.blocked, self.spared = Tally(), Tally(), Tally()
        self._obstacles: set[bytes] = set()
        self._cleared: set[bytes] = set()
        self._contested_groups: set[tuple[int, bytes]] = set()
        self._ways, self._appends, self._directories = Spool(Step), Spool(Step), Spool(Step)
        self._puts, self._removals, self._finishes = Spool(Step), Spool(Step), Spool(Step)
        self._trees: dict[bytes, Step] = {}
        self._seen_directories: set[bytes] = set()
        self._newest: list[tuple[int, int, bytes, Step]] = []
        self._has_new_names = False

    def make(self, parts: Iterable[Part], *, moves_trees: bool) -> "Plan":
        """With `moves_trees`, a new directory in a stage holds nothing but what the parts list."""
        self._moves_trees, judged = moves_trees and not self.is_diverted, Spool(_Judged)
        for part in parts:
            changes = ((part.place, change) for change in part.changes if self._is_due(change))
            for each in self._dest.each(self._judge, changes):
                self._note(each)
                judged.add(each)
            if part.mode is not None and not self.is_diverted:
                top = directory_entry(b"", part.mode)
                name = self._attempt.prefixes[part.place].rstrip(b"/")
                finish = Step(Action.FINISH, name, top, part.place, sets_mode=True)
                self._finishes.add(replace(finish, mode_before=part.mode_before))
        if self._obstacles:
            allowed = (each.change for each in judged if each.verdict is not Verdict.THEIRS)
            removed = (change.name for change in allowed if change.action is Action.REMOVE)
            self._cleared = self._obstacles.intersection(removed)
        for each in judged:
            if each.change.action is Action.REMOVE:
                self._plan_removal(each)
            else:
                self._plan_put(each)
        if self.blocked and self._must_be_whole:
            raise Blocked(str(self.blocked), HINT_FOR_BLOCKED)
        self.is_partial |= bool(self.blocked or (self.conflicts and self._ending is not Ending.RUNNING))
        for step in self._in_order():
            self.steps.add(step)
            if debug.is_on:
                kept = f", keeping the old one as {os.fsdecode(step.keep)}" if step.keep else ""
                debug.trace(f"plan: {step.action.name.lower()} {os.fsdecode(step.name)}{kept}")
        return self

    def _is_due(self, change: Change) -> bool:
        if change.action is Action.REMOVE:
            return (self._attempt.is_run or bool(change.group)) and not self.is_diverted
        return change.action is not Action.KEEP

    def _judge(self, item: tuple[int, Change]) -> _Judged:
        (place, change), dest = item, self._dest
        self._meter.steps += 1
        entry = change.entry
        if self.is_diverted:
            below = change.name.removeprefix(self._attempt.prefixes[place])
            below = entry.path if self._terms.is_archive else below
            change = replace(change, name=b"%b/%b" % (self._attempt.apart("failed", place), below), was=None)
        is_new_directory = entry.kind == DIRECTORY and dest.is_free(change.name)
        found = None if is_new_directory else dest.stat(change.name)
        judged = _Judged(place, change, Verdict.FREE, dest.stamp(change.name, found))
        if change.action is Action.REMOVE:
            judged.verdict = self._judge_removal(change, found, judged.found)
        elif not found:
            judged.obstacle = dest.obstacle(change.name)
        elif os.path.isabs(entry.link) and dest.leads_through(change.name, entry.link):
            # Were it made, the link would destroy the very file that it leads to.
            target = os.path.join(dest.path(parent(change.name)), entry.link)
            is_the_same = os.path.realpath(target) == os.path.realpath(dest.path(change.name))
            judged.verdict = Verdict.NEEDLESS if is_the_same else Verdict.THEIRS
        elif stat.S_ISDIR(found.st_mode) != (entry.kind == DIRECTORY):
            judged.obstacle = change.name
        elif entry.kind == DIRECTORY:
            self._ages.has_stayed(dest, change.name)  # Before our own steps move its times.
        elif not self._may_replace(change, found, judged.found):
            judged.verdict = Verdict.THEIRS
        if change.stale_journals:
            self._judge_journals(judged)
        return judged

    def _may_replace(self, change: Change, found: os.stat_result, stamp: Stamp | None) -> bool:
        """A save replaces only what this run knew of, what was there before it, or the same contents."""
        known, was = stamps_of(change.was), change.was
        if self._dest.has(stamp, *known):
            return True
        is_from_dest = was and was.origin is Origin.FROM_DEST
        is_unseen = self._terms.is_here and not self.is_diverted
        is_replaceable = change.action is Action.PUT and not (is_from_dest or is_unseen or self.is_diverted)
        if is_replaceable and self._attempt.is_run:
            is_replaceable = self._ages.was_there(self._dest, change.name, found)
        if is_replaceable:
            if found.st_nlink > 1:
                self._ages.relinked.add(found.st_ino)
            return True
        if not stamp or stamp.kind != FILE:
            return self._dest.has(stamp, stamp_of(change.entry))
        digests = {each.digest for each in (*known, stamp_of(change.entry)) if each.size == stamp.size} - {0}
        return bool(digests) and contents.digest_of(self._dest.path(change.name), self._meter) in digests

    def _judge_removal(self, change: Change, found: os.stat_result | None, stamp: Stamp | None) -> Verdict:
        if not found or not change.was:
            return Verdict.NEEDLESS
        is_directory = change.entry.kind == DIRECTORY
        if change.was.is_in_doubt and stat.S_ISDIR(found.st_mode) != is_directory:
            return Verdict.NEEDLESS
        if not self._may_replace(change, found, stamp):
            return Verdict.THEIRS
        if is_directory or change.was.is_in_doubt or not 0 < change.was.since < found.st_ctime_ns:
            return Verdict.FREE
        # `mv` and `cp -p` from PATH to DEST leave a file there that looks just like the one that we saved.
        born = fresh.born(self._dest.path(change.name))
        if (born or 0) > change.was.since:
            return Verdict.THEIRS
        # Our own links move a file's ctime too.
        is_linked = found.st_nlink > 1 or change.entry.has_other_names
        is_our_copy = born and inode_of(found) != change.entry.inode
        return Verdict.FREE if is_linked and is_our_copy else Verdict.TOUCHED

    def _judge_journals(self, judged: _Judged) -> None:
        """Someone may have written to the database, and that may still be in its journal alone."""
        judged.stale = []
        for name in (judged.change.name + end for end in judged.change.stale_journals):
            if (found := self._dest.stat(name)) and (stamp := self._dest.stamp(name, found)):
                if found.st_ctime_ns <= self._terms.began:
                    judged.stale.append((name, stamp))
                elif found.st_size and not name.endswith(b"-shm"):  # A reader leaves those, and an empty one.
                    judged.verdict = Verdict.THEIRS

    def _note(self, judged: _Judged) -> None:
        if judged.obstacle:
            self._obstacles.add(judged.obstacle)
        if judged.change.group and judged.verdict is Verdict.THEIRS:
            self._contested_groups.add((judged.place, judged.change.group))

    def _is_contested(self, judged: _Judged) -> bool:
        """Whether someone else has written a file that goes together with this one."""
        return (judged.place, judged.change.group) in self._contested_groups

    def _step(self, action: Action, judged: _Judged) -> Step:
        change = judged.change
        return Step(
            action, change.name, change.entry, judged.place, change.upload, judged.found, group=change.group
        )

    def _plan_removal(self, judged: _Judged) -> None:
        change, verdict = judged.change, judged.verdict
        if verdict is Verdict.THEIRS:
            self.spared.add(self._dest.describe(change.name))
        if verdict in (Verdict.THEIRS, Verdict.NEEDLESS) or self._is_contested(judged):
            return
        step = self._step(Action.REMOVE, judged)
        is_in_the_way = self._cleared and not self._cleared.isdisjoint([change.name, *ancestors(change.name)])
        is_aside = is_below(change.name, self._attempt.aside(judged.place))
        step.makes_way = bool(is_in_the_way or change.group or is_aside)
        if self._terms.leaves_removed and not step.makes_way:
            self.listed.add(Listed(change.name, removed=judged.found))
            return
        if change.entry.kind != DIRECTORY:
            is_touched = verdict is Verdict.TOUCHED
            step.keep = copies.kept_name(change, judged.place, self._attempt, self._ending, is_touched)
        (self._ways if step.makes_way else self._removals).add(step)
        self.unlisted.add(change.name)

    def _plan_put(self, judged: _Judged) -> None:
        change, dest = judged.change, self._dest
        if judged.obstacle in self._cleared:
            judged.obstacle, judged.found = b"", None
        if judged.obstacle:
            self.blocked.add(_why_blocked(dest, change.name, judged.obstacle))
        elif judged.verdict is Verdict.THEIRS or self._is_contested(judged):
            self.conflicts.add(dest.describe(change.name))
        elif change.entry.kind == DIRECTORY:
            self._plan_directory(judged)
            return
        else:
            if judged.verdict is not Verdict.NEEDLESS:
                self._plan_file(judged)
            return
        if self._attempt.is_run or not judged.obstacle:  # A stage-out leaves PATH as it is.
            self._puts.add(self._step(Action.SET_ASIDE, judged))

    def _tree_of(self, change: Change) -> Step | None:
        """The new directory whose one rename puts this change's file in place too."""
        directory = change.name if self._trees else b""
        while directory := parent(directory):
            if (tree := self._trees.get(directory)) and is_below(change.upload, tree.upload):
                return tree
        return None

    def _plan_directory(self, judged: _Judged) -> None:
        change, step = judged.change, self._step(Action.MAKE_DIRECTORY, judged)
        if change.name in self._seen_directories:
            return
        self._seen_directories.add(change.name)
        entry, is_new = replace(change.entry, mode=change.plain_mode or change.entry.mode), not judged.found
        if is_new and self._moves_trees and change.upload and self._dest.is_directory(parent(change.name)):
            self._trees[change.name] = replace(step, action=Action.PUT_TREE, entry=replace(entry))
        elif is_new and not self._tree_of(change):
            self._directories.add(replace(step, entry=entry))
        if change.was and not is_new:
            before, sets_mode = change.was.entry.mode, change.was.entry.mode != change.entry.mode
        else:
            before = 0o777 & ~self._terms.umask
            sets_mode = not access.is_usual(entry.mode & ~stat.S_ISGID, self._terms.umask)
        # In failed-*, it is made with the access of DEST's own.
        if self.is_diverted and self._dest.is_directory(self._attempt.prefixes[judged.place] + entry.path):
            is_new = False
        finish = Step(Action.FINISH, change.name, entry, judged.place, sets_mode=sets_mode, is_new=is_new)
        self._finishes.add(replace(finish, mode_before=before))

    def _plan_file(self, judged: _Judged) -> None:
        change, place, entry = judged.change, judged.place, judged.change.entry
        self._has_new_names |= not judged.found
        if change.name != self._attempt.prefixes[place] + entry.path:
            is_apart = self.is_diverted or is_below(change.name, self._attempt.aside(place))
            if not (is_apart or self._terms.is_archive):
                self.listed.add(Listed(change.name, entry.path, place))
        elif self._terms.lists_results:
            self.listed.add(Listed(change.name))
        if tree := self._tree_of(change):
            tree.entry.ctime = max(tree.entry.ctime, entry.ctime)
        elif change.action is Action.APPEND:
            self._appends.add(self._step(Action.APPEND, judged))
        elif change.upload != change.name:  # Otherwise it has been rescued to where it was set aside.
            step = self._step(Action.PUT, judged)
            step.keep = copies.kept_name(change, place, self._attempt, self._ending) if judged.found else b""
            self._puts.add(step)
        for name, stamp in judged.stale or ():
            keep = copies.kept_name(replace(change, name=name, was=None), place, self._attempt, self._ending)
            self._ways.add(Step(Action.REMOVE, name, entry, place, expected=stamp, keep=keep, makes_way=True))
        if self._trees and entry.kind == FILE:
            item = entry.ctime, entry.mtime, change.name, Step(Action.FINISH, change.name, entry, place)
            push = heapq.heappush if len(self._newest) < IN_ORDER else heapq.heappushpop
            push(self._newest, item)

    def _in_order(self) -> Iterator[Step]:
        yield from spool.in_order(Step, self._ways, _deepest_first)
        yield from self._appends
        yield from self._directories
        for tree in self._trees.values():
            self._puts.add(tree)
        yield from spool.in_order(Step, self._puts, self._age)
        if not self.is_partial:
            yield from spool.in_order(Step, self._removals, _deepest_first)
        # A rename moves the ctime of a file, but not of those in a directory.
        if len(self._newest) > 1:
            yield from (step for *_, step in sorted(self._newest))
        yield from spool.in_order(Step, self._finishes, _deepest_first)

    def _age(self, step: Step) -> tuple[int, int, int]:
        """File times are coarse, and nodes' clocks differ a little, so what looks like a pointer that has
        moved to something new is put a moment later."""
        entry = step.entry
        is_small = entry.size <= _POINTER_SIZE and entry.kind != DIRECTORY
        has_moved = entry.kind == SYMLINK or (is_small and step.expected and self._has_new_names)
        written = min(entry.ctime, entry.mtime) if entry.size > _POINTER_SIZE else entry.ctime
        return written + (TICK if has_moved else 0), entry.kind != DIRECTORY, -entry.size


def _deepest_first(step: Step) -> int:
    return -step.name.count(b"/") - bool(step.name)


def _why_blocked(dest: Dest, name: bytes, obstacle: bytes) -> str:
    if os.path.islink(dest.path(obstacle)):
        why = f"{dest.describe(obstacle)} is a symlink"
    elif os.path.isdir(dest.path(obstacle)):
        why = "a directory has that name"
    else:
        why = f"{dest.describe(obstacle)} is not a directory"
    return f"cannot write {dest.describe(name)}: {why}"
