"""What one node holds under PATH, with each symlink in a form that will still hold at DEST."""

import os
import re
import stat
from collections.abc import Iterator

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.stage_out import rows
from slurm_scratch.staging.stage_out.rows import CHANGED, FOLLOWED, LINKED, SPARSE, KeyMap, Row, Table
from slurm_scratch.staging.stage_out.spec import OutputSpec

_MOST_LINKS = 40
_LATEST = (1 << 63) - 1
_HIDDEN = layout.SAVES.encode()
_OURS_IN_SCRATCH = re.compile(rb"\.scratch-.*|%b" % re.escape(layout.TMP.encode()), re.DOTALL)


def _is_within(path: bytes, directory: bytes) -> bool:
    return (path + b"/").startswith(directory.rstrip(b"/") + b"/")


def inode_of(found: os.stat_result) -> int:
    return found.st_ino ^ (found.st_dev & 0xFFFFFF) << 40


class Listing:
    """Iterate over it once. A PATH that is a file has one row, under its name.

    `moved` is the job's directory and the place where it has been parked. `own_links` has those that came
    from DEST, which mean there what they always did; with None, every link is left as it is."""

    def __init__(
        self, spec: OutputSpec, meter: Meter, own_links: KeyMap | None, moved: tuple[str, str] | None = None
    ) -> None:
        self._meter, self._own_links = meter, own_links
        self._moved = [os.fsencode(os.path.realpath(place)) for place in moved or ()]
        self._label, self.wanted = spec.full_path, Filter(spec.include, spec.exclude)
        self._scratch = self._resolve(os.fsencode(spec.scratch))
        self._swept = [self._scratch, *(self._resolve(os.fsencode(path)) for path in spec.swept)]
        self._swept += self._moved[1:]
        self.problems, self.special, self.dangling = Tally(), Tally(), Tally()
        self.top = self._resolve(os.fsencode(spec.full_path))
        self.is_scratch, self._only = self.top == self._scratch, b""
        try:  # What cannot be looked at is a failure, since a PATH that is missing is not kept for a rescue.
            self.is_directory, self.exists = stat.S_ISDIR(os.stat(self.top).st_mode), True
        except (FileNotFoundError, NotADirectoryError):
            self.is_directory, self.exists = True, False
        if self.exists and not _is_within(self.top, self._scratch):
            message = f"{self._label} leads out of scratch, to {os.fsdecode(self.top)}"
            raise ScratchError(message, "copy it from there with cp")
        if not self.is_directory:
            self._label, name = os.path.split(self._label)
            self._only, self._file = os.fsencode(name), self.top
            self.top = self._resolve(os.fsencode(self._label))

    def describe(self, path: bytes) -> str:
        return os.path.join(self._label, os.fsdecode(path))

    def source(self, row: Row) -> bytes:
        return row.link if row.flags & FOLLOWED else b"%b/%b" % (self.top, row.path)

    def covers(self, path: bytes) -> bool:
        """Whether this listing would have had the path."""
        return self.exists and not self.problems and self.wanted.includes(path) and self._only in (b"", path)

    def _resolve(self, path: bytes) -> bytes:
        for _ in range(_MOST_LINKS):
            path = os.path.realpath(path)
            if not self._moved or self._moved[0] == self._moved[1] or not _is_within(path, self._moved[0]):
                break
            path = self._moved[1] + path[len(self._moved[0]) :]
        return path

    def __iter__(self) -> Iterator[Row]:
        if self._only:
            followed = self._file != b"%b/%b" % (self.top, self._only)
            row = self._row(self._only, self._file, followed) if self.wanted.includes(self._only) else None
            return iter([row] if row else [])
        return self._included(self._walk()) if self.wanted.include else self._walk()

    def _included(self, found: Iterator[Row]) -> Iterator[Row]:
        """Those that --include names, and the directories that lead to them."""
        table, needed = Table(), KeyMap()
        for row in found:
            if is_wanted := self.wanted.includes(row.path):
                path = row.path
                while path and rows.key(path) not in needed:
                    needed.put(rows.key(path))
                    path = path.rpartition(b"/")[0]
            if is_wanted or row.kind == DIRECTORY:
                table.add(row)
        return (row for row in table if rows.key(row.path) in needed)

    def _walk(self) -> Iterator[Row]:
        level = Table([Row(b"", b"", b"", DIRECTORY)] * self.exists)
        excludes = self.wanted.excludes if self.wanted.exclude else None
        while level.count:
            directories, level = level, Table()
            for directory in directories:
                prefix = directory.path + b"/" * bool(directory.path)
                real, followed = self.source(directory).rstrip(b"/"), bool(directory.flags & FOLLOWED)
                for name in self._names(directory.path, real):
                    if excludes and excludes(prefix + name):
                        continue
                    if row := self._row(prefix + name, b"%b/%b" % (real, name), followed):
                        if row.kind == DIRECTORY:
                            level.add(row)
                        yield row

    def _names(self, path: bytes, real: bytes) -> list[bytes]:
        self._meter.advance(0)
        try:
            names = [name for name in os.listdir(real) if not name.startswith(_HIDDEN)]
        except OSError as error:
            self._fail(path, error)
            return []
        if real == self._scratch:
            names = [name for name in names if not _OURS_IN_SCRATCH.fullmatch(name)]
        return sorted(names)

    def _fail(self, path: bytes, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            self.problems.add(f"cannot read {self.describe(path).rstrip('/')}: {explain(error)}")

    def _row(self, path: bytes, real: bytes, followed: bool) -> Row | None:
        self._meter.steps += 1
        try:
            found = os.lstat(real)
            if stat.S_ISLNK(found.st_mode):
                return self._link(path, real, found, followed)
        except OSError as error:
            self._fail(path, error)
            return None
        mode, flags = found.st_mode, FOLLOWED * followed
        if stat.S_ISDIR(mode):
            kind, size = DIRECTORY, 0
        elif stat.S_ISREG(mode):
            kind, size = FILE, found.st_size
            flags |= LINKED * (followed or found.st_nlink > 1) | SPARSE * (found.st_blocks * 512 < size)
            if mode & 0o6000 and found.st_uid != os.geteuid():  # The copy must not run as us for others.
                mode &= ~0o6000
        else:
            self.special.add(self.describe(path))
            return None
        mtime, link = found.st_mtime_ns, real if followed else b""
        mtime = mtime if -_LATEST < mtime < _LATEST else max(-_LATEST, min(_LATEST, mtime))
        inode = inode_of(found)
        return Row(
            path, b"", link, kind, CHANGED, flags, mode & 0o7777, size, mtime, found.st_ctime_ns, inode
        )

    def _link(self, path: bytes, real: bytes, found: os.stat_result, followed: bool) -> Row | None:
        text = os.readlink(real)
        if self._own_links and rows.key(b"%b\0%b" % (path, text)) not in self._own_links:
            target = self._resolve(os.path.join(os.path.dirname(real), text))
            if lasting := self._lasting_text(path, text, target, followed):
                text = lasting
            elif os.path.exists(target) and not os.path.islink(target) and not self._loops(path, target):
                return self._row(path, target, followed=True)
            else:
                self.dangling.add(self.describe(path))
        times = found.st_mtime_ns, found.st_ctime_ns
        return Row(path, b"", text, SYMLINK, CHANGED, 0, 0o777, len(text), *times, 0, rows.key(text))

    def _lasting_text(self, path: bytes, text: bytes, target: bytes, followed: bool) -> bytes | None:
        """None for a link to something that goes with the job and is not saved with the link."""
        here = os.path.dirname(path)
        reached = os.path.normpath(os.path.join(here, text))
        stays_in = reached.split(b"/")[0] not in (b"", b"..")
        is_left_out = (
            self.wanted.excludes(reached) if os.path.isdir(target) else not self.wanted.includes(reached)
        )
        if stays_in and not followed and not (is_left_out and os.path.exists(target)):
            return text
        if _is_within(target, self.top) and not self._only:
            inside = os.path.relpath(target, self.top)
            is_ours = self.is_scratch and _OURS_IN_SCRATCH.fullmatch(inside.split(b"/")[0])
            if not is_ours and (inside == b"." or self.wanted.includes(inside)):
                return os.path.relpath(b"/" + inside, b"/" + here)
        if any(_is_within(target, place) for place in self._swept):
            return None
        passes_through = any(_is_within(self._resolve(os.path.dirname(text)), place) for place in self._swept)
        return text if os.path.isabs(text) and not passes_through else target

    def _loops(self, path: bytes, target: bytes) -> bool:
        """Whether following a link would come back to it."""
        while path:
            path = os.path.dirname(path)
            if _is_within(self._resolve(os.path.join(self.top, path)), target):
                return True
        return False
