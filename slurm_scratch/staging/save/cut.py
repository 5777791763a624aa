"""A node's part in finding a state that PATH really had, while COMMAND goes on writing.

    look       list PATH
    seize      pin what has changed, and take what is changing in one tight look
    confirm    list PATH again; all else must be as it was

The nodes meet between the steps. `passes.py` decides when to try, and whether their moments are one.
"""

import contextlib
import heapq
import os
import stat
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from slurm_scratch import mounts
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.files.open_files import Writers
from slurm_scratch.staging.files.reader import SECOND, Changed
from slurm_scratch.staging.save import pins, spool, watch
from slurm_scratch.staging.save.contents import Contents, Unreadable
from slurm_scratch.staging.save.dest import NO_DIRECTORY, is_below, parent
from slurm_scratch.staging.save.formats import Action, Change, Entry
from slurm_scratch.staging.save.index import Index, diff, is_inherited
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.pins import NoRoom, Pins
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool, by_path
from slurm_scratch.staging.save.together import JOURNALS
from slurm_scratch.staging.save.watch import View, WatchedDirectories, WatchedFile, version

# File times come from a clock that lags by up to a tick.
TICK = 20_000_000
# What has changed so lately is likely to change again during the cut.
_LATELY = SECOND // 2
_MOST_WATCHED = 1000
_TIGHT_LOOKS, _TIGHT_SECONDS = 20, 0.25


class Look(NamedTuple):
    exists: bool
    is_empty: bool
    files: int
    bytes: int
    may_have_changes: bool
    # Seconds since anything changed, other than files that are being written.
    quiet: float
    # Seconds for which the youngest new file, and the youngest that is being written over, have been open.
    new_for: float | None
    rewritten_for: float | None
    # A file has been written over with less, as it is by a writer that dies.
    has_shrunk: bool
    special: str
    dangling: str
    # The files and bytes that came from DEST and are unchanged.
    inherited: tuple[int, int] = (0, 0)


class Finding(NamedTuple):
    # Whether PATH has changed since the step before.
    has_moved: bool = False
    # Why this is not a cut, or nothing.
    fault: str = ""


def resolution(time_ns: int) -> int:
    return TICK if time_ns % SECOND else SECOND + TICK


class Cut:
    listing: Listing

    def __init__(self, spec: OutputSpec, index: Index, moved: Mapping[str, str] | None = None) -> None:
        self.spec, self._index, self._moved, self._pins = spec, index, moved, Pins(spec.scratch)
        # A write through a mapping on tmpfs may move no time at all.
        self.distrusts_times = os.path.isdir(spec.scratch) and mounts.is_in_memory(spec.scratch)
        # Files that have been seen to change other than by growing.
        self._rewritten: set[bytes] = set()
        # For each file that was open at every look: its last entry, and when it was first seen so.
        self._open: dict[bytes, tuple[Entry, float]] = {}
        self.changed_files = self.changed_bytes = 0
        # Whether unchanged files will be read too.
        self.pins_all = False
        self._was_idle = False
        self.begin_pass()

    def begin_pass(self) -> None:
        # The paths of what has been seen to change during a cut.
        self._hot: set[bytes] = set()
        self._hot_directories: set[bytes] = set()

    def release(self) -> None:
        self._pins.release()
        self._pins = Pins(self.spec.scratch)
        self._watched: dict[bytes, WatchedFile] = {}

    def list_again(self, meter: Meter) -> Listing:
        return Listing(self.spec, meter, self._index.links, self._moved)

    def adopt(self, listing: Listing, meter: Meter) -> None:
        """Takes a listing in place of a look, for files that nothing is writing to."""
        self.listing, self._meter, self._is_final, self.journals = listing, meter, True, set[bytes]()

    def is_idle(self) -> bool:
        """Whether the last look found nothing to save, and PATH is still the same."""
        return self._was_idle and self.listing.has_same_ctimes()

    def look(self, meter: Meter, is_final: bool) -> Look:
        self.release()
        self._was_idle = self._has_shrunk = False
        self._meter, self._is_final, self._began, self._writers = meter, is_final, time.time_ns(), Writers()
        self.listing, self._listed, self._view = self.list_again(meter), Spool(Entry), View()
        self.journals = set()
        # The changes to watch at the cut, and the newest of the others, which are pinned.
        self._busy: dict[bytes, Change] = {}
        self._newest: list[tuple[int, bytes, Change]] = []
        self._recent_directories: set[bytes] = set()
        self._most_pinned = 0 if is_final else pins.most_pinned()
        was_open, self._open = self._open, {}
        # The fewest seconds for which a file has been open, by whether it is new.
        self._open_for: dict[bool, float] = {}
        self.changed_files = self.changed_bytes = files = size = old_files = old_size = 0
        newest = top_changed = self.listing.found.st_ctime_ns if self.listing.found else 0
        may_have_changes = self.distrusts_times or self.new_mode is not None
        for change in self._diff(iter(self.listing)):
            entry, is_restless = change.entry, False
            if entry.path.endswith(JOURNALS):
                self.journals.add(entry.path)
            if change.action is Action.REMOVE:
                may_have_changes = True
                continue
            if entry.kind == FILE:
                files, size = files + 1, size + entry.size
                if is_inherited(change) and change.name == entry.path:
                    old_files, old_size = old_files + 1, old_size + entry.size
                if self._writers.has_name(entry.path):
                    self._note_writers(change, was_open)
            if change.action is Action.PUT or entry.is_unsure or (change.was and change.was.entry.is_unsure):
                may_have_changes, is_restless = True, self._note_change(change)
            elif self.pins_all and entry.kind == FILE:
                self._note_for_pin(change)
            if entry.ctime > newest and not is_restless:
                newest = entry.ctime
            self._listed.add(entry)
        if top_changed > self._began - _LATELY:
            self._recent_directories.add(b"")
        quiet = max(0, time.time_ns() - newest) / SECOND
        if is_final:  # So that a change from now on gives another time.
            time.sleep(max(0, resolution(newest) / SECOND - quiet))
        listing = self.listing
        self._was_idle = not (may_have_changes or listing.problems)
        return Look(
            exists=bool(listing.found),
            is_empty=listing.is_empty,
            files=files,
            bytes=size,
            may_have_changes=not self._was_idle,
            quiet=quiet,
            new_for=self._open_for.get(True),
            rewritten_for=self._open_for.get(False),
            has_shrunk=self._has_shrunk,
            special=str(listing.special),
            dangling=str(listing.dangling),
            inherited=(old_files, old_size),
        )

    @property
    def new_mode(self) -> int | None:
        """The mode of PATH itself, if COMMAND has changed that."""
        mode = stat.S_IMODE(self.listing.found.st_mode) if self.listing.found else None
        return None if self._index.mode in (None, mode) or not self.listing.is_directory else mode

    def _diff(self, entries: Iterator[Entry]) -> Iterator[Change]:
        was_moved, has_lost = self._index.was_moved(), self.listing.has_lost
        return diff(
            entries,
            self._index.rows,
            self._index.prefix,
            lambda row: has_lost(row.entry.path) and not was_moved(row),
        )

    def _note_writers(self, change: Change, was_open: dict[bytes, tuple[Entry, float]]) -> None:
        entry, source = change.entry, self.listing.source(change.entry)
        if source not in self._writers:
            return
        # A write through a mapping moves a file's times only if the page was clean.
        entry.is_open, entry.is_unsure = True, self._writers.has_mapped(source)
        if entry.is_unsure:
            self._rewritten.add(entry.path)
        before, since = was_open.get(entry.path, (entry, time.monotonic()))
        if before.inode != entry.inode or before.size > entry.size:
            since = time.monotonic()
        self._open[entry.path] = entry, since
        is_log = (
            change.was
            and _growth(change) > 0
            and (change.was.entry.is_open or self._writers.only_appends(source))
        )
        if change.action is Action.PUT and not is_log:
            is_new, seconds = not change.was, time.monotonic() - since
            self._open_for[is_new] = min(seconds, self._open_for.get(is_new, seconds))

    def _note_change(self, change: Change) -> bool:
        """True for a file that is being written all the time."""
        entry = change.entry
        is_recent = entry.ctime > self._began - max(_LATELY, resolution(entry.ctime)) and not self._is_final
        if entry.kind == DIRECTORY and is_recent and len(self._recent_directories) < _MOST_WATCHED:
            self._recent_directories.add(entry.path)
        if entry.kind != FILE:
            return False
        self.changed_files, self.changed_bytes = self.changed_files + 1, self.changed_bytes + entry.size
        self._has_shrunk |= _growth(change) < 0
        if is_recent and entry.ctime > self._began - resolution(entry.ctime):
            entry.is_unsure = True
        if entry.is_open or entry.path in self._hot or (is_recent and len(self._busy) < _MOST_WATCHED):
            self._busy[entry.path] = change
        elif change.action is Action.PUT or self.pins_all:
            self._note_for_pin(change)
        return entry.is_open or _growth(change) > 0

    def _note_for_pin(self, change: Change) -> None:
        if self._most_pinned:
            push = heapq.heappush if len(self._newest) < self._most_pinned else heapq.heappushpop
            push(self._newest, (change.entry.ctime, change.entry.path, change))

    def seize(self, is_paused: bool = False) -> Finding:
        for _, path, change in sorted(self._newest, reverse=True):
            try:
                self._pins.add(self.contents(change.entry), must_copy=path in self._rewritten)
            except Changed:
                self._busy[path] = change
                self._hot_directories.add(parent(path))
            except (Unreadable, NoRoom):  # If it matters, the upload will say so.
                pass
        # The directory of a PATH that is a file is not part of it.
        watches = self.listing.is_directory and not self._is_final
        wanted = self._hot_directories | self._recent_directories if watches else set()
        self._directories = WatchedDirectories(self.listing, wanted, self._listed)
        if missing := self._hot - self._busy.keys():
            self._busy |= {each.entry.path: each for each in self.changes() if each.entry.path in missing}
        fault, deadline = "", time.monotonic() + _TIGHT_SECONDS
        for _ in range(_TIGHT_LOOKS):
            if not (fault := self._look_tightly(is_paused)) or time.monotonic() > deadline:
                break
        listed = {path: change.entry for path, change in self._busy.items()}
        has_moved = any(
            path not in listed or version(now) != version(listed[path]) for path, now in self._view.items()
        )
        return Finding(has_moved, fault)

    def _look_tightly(self, is_paused: bool) -> str:
        """Returns why the look has failed, or nothing."""
        self._names = self._directories.look()
        files = {
            path: change.entry for path, change in self._busy.items() if change.action is not Action.REMOVE
        }
        files |= {path: entry for path, entry in self._names.items() if entry and entry.kind == FILE}
        if len(self._names) > watch.MOST_SEEN or (len(files) > 2 * _MOST_WATCHED and not is_paused):
            return "too many files are changing at once"
        self._watched = {path: self._watched.get(path) or self._watch(entry) for path, entry in files.items()}
        path = b""
        try:
            seen, path = watch.look_until_still(self._watched, self._rewritten if is_paused else set())
            path = path or _differing(self._names, self._directories.look())
            if path:
                return f"{self.listing.describe(path)} keeps changing"
            self._view = self._names | seen
            for path in sorted(seen, key=lambda path: entry.size if (entry := seen[path]) else 0):
                self._pin(self._watched[path], is_paused)
        except Changed as error:
            self._watched.clear()
            self._rewritten.add(path)
            return str(error)
        except (Unreadable, NoRoom) as error:
            return f"{self.listing.describe(path)} keeps changing, and {error}" if path else str(error)
        return ""

    def _watch(self, entry: Entry) -> WatchedFile:
        was = change.was if (change := self._busy.get(entry.path)) else None
        is_usable = was and not was.is_in_doubt and entry.path not in self._rewritten
        return WatchedFile(self.listing, entry, was.entry if was and is_usable else None, self._meter)

    def _pin(self, file: WatchedFile, is_paused: bool) -> None:
        if not (contents := file.contents):
            return
        entry, source = contents.entry, self.listing.source(contents.entry)
        entry.is_open = source in self._writers
        is_fresh = entry.ctime > time.time_ns() - resolution(entry.ctime) or entry.ctime > self._began
        entry.is_unsure = is_fresh or self._writers.has_mapped(source)
        must_copy = entry.path in self._rewritten and not self._is_final
        self._pins.add(contents, must_copy=must_copy, verifies=not is_paused)

    def confirm(self) -> Finding:
        has_moved = bool(_differing(self._names, self._directories.look())) or any(
            version(self.listing.again(entry)) != version(entry)
            or (entry.path in self._open and entry.is_unsure)
            for path in self._watched
            if (entry := self._view[path])
        )
        listing, fault, new_tree = self.list_again(self._meter), "", NO_DIRECTORY
        for before, now in spool.joined(by_path(self._entries()), by_path(listing)):
            if version(before) == version(now):
                continue
            path = before.path if before else now.path if now else b""
            is_in_both = bool(before and now and before.kind == now.kind == FILE)
            if is_below(path, new_tree):
                continue
            if self._was_seen(path, is_in_both):
                new_tree = new_tree if before else path
                continue
            fault = fault or f"{listing.describe(path)} keeps changing"
            hot, name = (self._hot, path) if is_in_both else (self._hot_directories, parent(path))
            if len(hot) < _MOST_WATCHED:
                hot.add(name)
        return Finding(has_moved, fault)

    def _was_seen(self, path: bytes, is_in_both: bool) -> bool:
        """Whether the tight look covered a path, so that this change came after the cut."""
        is_in_new_tree = bool(self._names.get(parent(path)))
        return path in self._watched or is_in_new_tree or self._directories.covers(path, is_in_both)

    def _entries(self) -> Iterator[Entry]:
        """The listing, with what the tight look saw."""
        if not self._view:
            yield from self._listed
            return
        seen = ((path, path) for path in sorted(self._view, key=spool.order))
        replaced = NO_DIRECTORY
        for listed, path in spool.joined(by_path(self._listed), seen):
            if path is not None:
                replaced = replaced if is_below(path, replaced) else path
                if entry := self._view[path]:
                    yield entry
            elif listed and not is_below(listed.path, replaced):
                yield listed

    def changes(self) -> Iterator[Change]:
        self.journals |= {path for path in self._view if path.endswith(JOURNALS)}
        self.listing.is_empty |= bool(self._view) and not any(self._entries())
        return self._diff(self._entries())

    def present(self) -> Iterator[Change]:
        """The changes other than removals, which are one for each name in PATH."""
        return (change for change in self.changes() if change.action is not Action.REMOVE)

    def contents(self, entry: Entry) -> Contents:
        if pinned := self._pins.get(entry.path):
            return pinned
        contents = Contents(entry, self.listing.source(entry), self.listing.describe(entry.path), self._meter)
        if not self._is_final:
            self._pins.watch(contents)
        return contents

    def digest(self, entry: Entry) -> int:
        """Returns 0 for a file that cannot be read."""
        with contextlib.suppress(Changed, Unreadable):
            return entry.digest or self.contents(entry).digest()
        return 0

    def must_compare(self, change: Change) -> bool:
        """Whether a file that looks unchanged may not be."""
        is_unsure = change.entry.is_unsure or bool(change.was and change.was.entry.is_unsure)
        return change.entry.kind == FILE and (is_unsure or self.distrusts_times)

    def spoil(self, path: bytes) -> None:
        """Takes note that a file changed between the cut and its upload."""
        self._rewritten.add(path)
        self._hot.add(path)


def _growth(change: Change) -> int:
    """The bytes by which a file has grown in place. Negative if it has shrunk."""
    was, entry = change.was, change.entry
    return entry.size - was.entry.size if was and was.entry.inode == entry.inode else 0


def _differing(first: View, second: View) -> bytes:
    """A path at which two looks at the directories differ. Their files are watched apart."""

    def summary(view: View) -> set[tuple[bytes, tuple[int, ...]]]:
        return {
            (path, (FILE,) if entry and entry.kind == FILE else version(entry))
            for path, entry in view.items()
        }

    return min((path for path, _ in summary(first) ^ summary(second)), default=b"")
