"""Compares a node's changes with DEST: what only looks changed is kept, and what was lost is put back."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.save import access
from slurm_scratch.staging.save.cut import Cut
from slurm_scratch.staging.save.dest import Dest, parent, stamp_of, stamps_of
from slurm_scratch.staging.save.formats import Action, Change, Known, Origin
from slurm_scratch.staging.save.index import is_inherited, looks_the_same
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.together import database_of, is_database


def is_there(change: Change, found: os.stat_result | None, cut: Cut, dest: Dest) -> bool:
    """Whether what was found under the change's name is a copy of the change's file."""
    entry, was, stamp = change.entry, change.was, dest.stamp(change.name, found)
    if not found or not dest.has(stamp, stamp_of(entry)):
        return False
    if entry.kind == SYMLINK:
        return True
    found_mode = stat.S_IMODE(found.st_mode)
    if was:
        is_linked = entry.has_other_names or found.st_nlink > 1
        has_its_names = was.entry.inode in (0, entry.inode) or not is_linked
        now = access.Access(found_mode, found.st_gid, ())
        is_applied = was.is_in_doubt and access.when_replacing(now, entry.mode, was.entry.mode) == now
        is_alike = (was.entry.mode == entry.mode or is_applied) and has_its_names
    else:
        has_its_mode = entry.mode == found_mode or access.is_usual(entry.mode, dest.attempt.terms.umask)
        is_alike = has_its_mode and not (entry.has_other_names and found.st_nlink == 1)
    if not is_alike or entry.group not in (None, found.st_gid):
        return False
    contents = cut.contents(entry)
    if was and was.entry.digest and not was.is_in_doubt and dest.has(stamp, *stamps_of(was)):
        is_same = contents.digest() == was.entry.digest
    else:
        is_same = contents.is_at(dest.path(change.name))
    entry.digest = contents.digest() if is_same else entry.digest
    return is_same


def lacking(changes: Spool[Change], cut: Cut, dest: Dest) -> Iterator[Change]:
    """Leaves out each file that DEST already has: another node held the same, or this one never heard of the
    commit that saved it. Files that go together are left out only if all of them can be."""

    def is_saved(change: Change) -> bool:
        entry, was = change.entry, change.was
        with contextlib.suppress(ScratchError, OSError):  # Copying it will fail too, and say why.
            found = dest.stat(change.name)
            if was:
                return is_there(replace(change, was=replace(was, is_in_doubt=True)), found, cut, dest)
            if entry.kind == FILE and found and stat.S_ISREG(found.st_mode) and found.st_size == entry.size:
                return cut.contents(entry).is_at(dest.path(change.name))
        return False

    def is_upload(change: Change) -> bool:
        return change.action is Action.PUT and change.entry.kind != DIRECTORY

    unsaved_groups = {each.group for each in changes if each.group and is_upload(each) and not is_saved(each)}
    for change in changes:
        if change.group:
            if change.group in unsaved_groups:
                yield change
        elif not (is_upload(change) and is_saved(change)):
            yield change


class Review:
    """With `verifies`, all that this node has saved is looked for. With `is_new_dest`, so is what came from
    there. A rescue may be committed much later, so it takes all files that go together if it takes one."""

    def __init__(
        self, cut: Cut, dest: Dest, meter: Meter, *, verifies: bool, is_new_dest: bool, is_rescue: bool
    ) -> None:
        self._cut, self._dest, self._meter, self._is_rescue = cut, dest, meter, is_rescue
        self._verifies = verifies or is_new_dest
        self._puts_back = is_new_dest
        # The paths of the files that must be uploaded whole, whatever DEST has.
        self.whole: set[bytes] = set()
        self.has_changes = self.has_news = False

    def run(self) -> Spool[Change]:
        """The changes to make. A KEEP is among them only if the index, a hard link or an alias needs it."""
        changes, terms = Spool(Change), self._dest.attempt.terms
        has_rivals = len(terms.nodes) > 1 or terms.folds_case
        for change, is_news in self._dest.each(self._reviewed, self._grouped()):
            self.has_changes |= change.action is not Action.KEEP
            self.has_news |= is_news
            has_a_say = has_rivals or change.action is not Action.KEEP or change.name != change.entry.path
            if is_news or change.entry.has_other_names or (has_a_say and not is_inherited(change)):
                changes.add(change)
        return changes

    def _grouped(self) -> Iterator[Change]:
        listing, changes = self._cut.listing, self._cut.changes()
        databases = {database_of(path) for path in self._cut.journals}
        groups = {path: list[Change]() for path in databases if is_database(b"%b/%b" % (listing.top, path))}
        if not groups:
            return changes
        for change in changes:
            if change.entry.kind == FILE and database_of(change.entry.path) in groups:
                groups[database_of(change.entry.path)].append(change)
        members = {
            each.entry.path: each for path, group in groups.items() for each in self._bound(path, group)
        }
        return (
            members.get(change.entry.path, change) if change.entry.kind == FILE else change
            for change in self._cut.changes()
        )

    def _bound(self, database: bytes, group: list[Change]) -> Iterator[Change]:
        """Groups a database with its journals. If one might have to go to rescued-*, all must be able to."""
        if not group or group[0].entry.path != database:
            return
        has_changed = any(change.action is not Action.KEEP for change in group)
        is_whole = has_changed and (self._is_rescue or not all(map(self._is_as_known, group)))
        for change in group:
            member = replace(change, group=database)
            if not change.was and (first := group[0].was) and first.origin is Origin.ASIDE:
                member.name = first.name + change.entry.path.removeprefix(database)
            if is_whole and change.action is not Action.REMOVE:
                member.action = Action.PUT
                self.whole.add(change.entry.path)
            yield member

    def _is_as_known(self, change: Change) -> bool:
        found = self._dest.stamp_at(change.name)
        return self._dest.has(found, *stamps_of(change.was)) if found else not change.was

    def _reviewed(self, change: Change) -> tuple[Change, bool]:
        """The change as it is to be made, and whether the index has something to learn from it."""
        self._meter.steps += 1
        entry, was = change.entry, change.was
        if not was or change.action is Action.REMOVE or entry.path in self.whole:
            return change, False
        is_news = change.action is Action.PUT or was.entry.is_unsure
        is_doubted = change.action is Action.KEEP and self._cut.must_compare(change)
        if is_doubted and (digest := self._cut.digest(entry)):
            entry.digest = digest
            if digest != was.entry.digest:
                change.action, is_news = Action.PUT, True
        if change.action is Action.KEEP:
            entry.digest = was.entry.digest
            self._look_for(change)
        elif entry.kind != DIRECTORY and (was.is_in_doubt or entry.mtime == was.entry.mtime):
            with contextlib.suppress(ScratchError):  # Copying it will fail too, and say why.
                if self._is_unchanged(change):
                    change.action = Action.KEEP
        return change, is_news

    def _is_unchanged(self, change: Change) -> bool:
        assert change.was
        if self._is_as_known(change):
            return is_there(change, self._dest.stat(change.name), self._cut, self._dest)
        # There is nothing to compare it with, so its times have the last word.
        was, entry = change.was, replace(change.entry, digest=0)
        trusts_times = not (was.entry.digest or was.is_in_doubt or entry.is_unsure)
        return trusts_times and looks_the_same(entry, was.entry)

    def _look_for(self, change: Change) -> None:
        assert change.was
        entry, terms = change.entry, self._dest.attempt.terms
        if is_inherited(change):
            if self._puts_back and not change.was.is_foreign and not self._dest.stat(change.name):
                change.action, change.is_put_back = Action.PUT, True
            return
        # A private directory that has gone must not come back as an open one, for a file's sake.
        is_private = entry.kind == DIRECTORY and not access.is_usual(entry.mode, terms.umask)
        if (self._verifies or is_private) and not self._is_as_known(change):
            # What has replaced an earlier command's file stays, as this COMMAND has not touched that.
            is_earlier = self._dest.attempt.is_run and 0 < change.was.since <= terms.began
            if not (is_earlier and self._dest.stat(change.name)):
                change.action = Action.PUT

    def unseen(self, changes: Iterable[Change], rows: Iterable[Known]) -> str:
        """A directory that COMMAND has removed or made anew, but in which DEST has what it was not given."""
        not_given = {
            change.name: set(os.listdir(self._dest.path(change.name)))
            for change in changes
            if self._is_replaced(change) and self._dest.is_directory(change.name)
        }
        for row in rows if not_given else ():
            not_given.get(parent(row.name), set()).discard(os.path.basename(row.name))
        return next((self._dest.describe(name) for name, names in not_given.items() if names), "")

    def _is_replaced(self, change: Change) -> bool:
        entry, was = change.entry, change.was
        if not was or entry.kind != DIRECTORY or change.action is Action.KEEP:
            return False
        if change.action is Action.REMOVE or was.entry.inode not in (0, entry.inode):
            return True
        # A new directory may get the inode of the one that has just gone.
        return (fresh.born(self._cut.listing.source(entry)) or 0) > was.entry.ctime
