"""What one node holds under PATH, with each symlink in a form that will still hold at DEST."""

import os
import re
import stat
from collections.abc import Container, Iterator, Mapping

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.origins import inode_of
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.sorting import names_in_order
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.paths import is_within
from slurm_scratch.staging.save.dest import is_below, key, parent, way_to
from slurm_scratch.staging.save.formats import Entry
from slurm_scratch.staging.save.spec import OutputSpec

_LATEST = (1 << 63) - 1
_RUNS_AS_OWNER = stat.S_ISUID | stat.S_ISGID
_HIDDEN = layout.SAVES.encode()
_OURS_IN_SCRATCH = re.compile(rb"\.scratch-.*|%b" % re.escape(layout.TMP.encode()), re.DOTALL)


def link_key(path: bytes, text: bytes) -> int:
    return key(b"%b\0%b" % (path, text))


def mended_link(dest: bytes, path: bytes, text: bytes) -> bytes | None:
    """For a copy of DEST: an absolute text for a link that leads out. Each /. in it stands for one level."""
    reached = os.path.normpath(os.path.join(parent(path), text))
    if reached.split(b"/")[0] != b"..":
        return None
    return dest + b"/." * (1 + path.count(b"/")) + b"/" + reached


def _unmended(dest: bytes, text: bytes) -> bytes | None:
    """The text that `mended_link` was given, which a link keeps wherever COMMAND moves it."""
    found = re.fullmatch(rb"%b/\.((?:/\.)*)/(\.\.(?:/.*)?)" % re.escape(dest), text, re.DOTALL)
    return b"../" * found[1].count(b"/") + found[2] if found else None


def directory_entry(path: bytes, mode: int = 0) -> Entry:
    """An entry for a directory whose times do not matter."""
    return Entry(path, DIRECTORY, mode, size=0, mtime=0, ctime=0, inode=0)


class Listing:
    """A PATH that is a file has one entry, under its name.

    `own_links` has the `link_key` of each symlink that came from DEST, and so is saved unchanged. With
    None, every link is left as it is. `moved` maps each name that a parked directory had to its place."""

    def __init__(
        self,
        spec: OutputSpec,
        meter: Meter,
        own_links: Container[int] | None = None,
        moved: Mapping[str, str] | None = None,
    ) -> None:
        self._meter, self._own_links, self._dest = meter, own_links, os.fsencode(spec.dest)
        self._moved: dict[bytes, bytes] = {}
        for was, now in (moved or {}).items():
            directory, name = os.path.split(os.fsencode(was))
            self._moved[os.path.join(os.path.realpath(directory), name)] = os.fsencode(os.path.realpath(now))
        self._label, self.wanted = spec.full_path, Filter(spec.include, spec.exclude)
        self._scratch = self._resolve(os.fsencode(spec.scratch))
        self._swept = [self._scratch, *(self._resolve(os.fsencode(path)) for path in spec.swept)]
        self._swept += self._moved.values()
        self.problems, self.special, self.dangling = Tally(), Tally(), Tally()
        self.top = self._resolve(os.fsencode(spec.full_path))
        self.is_scratch, self._only, self.is_empty = self.top == self._scratch, b"", True
        self._sum_of_ctimes = 0
        try:  # What cannot be looked at is a failure, since a PATH that is missing is not kept for a rescue.
            self.found: os.stat_result | None = os.stat(self.top)
        except (FileNotFoundError, NotADirectoryError):
            self.found = None
        self._usual_groups = {os.getegid(), os.stat(self._scratch).st_gid if self.found else None}
        self.is_directory = not self.found or stat.S_ISDIR(self.found.st_mode)
        if self.found and not is_within(self.top, self._scratch):
            message = f"{self._label} leads out of scratch, to {os.fsdecode(self.top)}"
            raise ScratchError(message, "copy it from there with cp")
        if not self.is_directory:
            self._label, only = os.path.split(self._label)
            self._only, self._file, self.is_empty = os.fsencode(only), self.top, False
            self.top = self._resolve(os.fsencode(self._label))

    def describe(self, path: bytes) -> str:
        return f"{self._label.rstrip('/')}/{os.fsdecode(path)}"

    def source(self, entry: Entry) -> bytes:
        return entry.source or b"%b/%b" % (self.top, entry.path)

    def has_lost(self, path: bytes) -> bool:
        """Whether a path that this listing lacks has been removed. An empty PATH has only been tidied up."""
        return not (self.is_empty or self._only or self.problems) and self.wanted.includes(path)

    def has_same_ctimes(self) -> bool:
        """Whether a finished walk still holds. This is quicker than another walk, and errs towards False."""
        if not (self.found and self.is_directory) or self.problems or self.dangling:
            return False
        total, waiting = 0, [directory_entry(b"")]
        try:
            now = os.stat(self._label)
            if not os.path.samestat(now, self.found) or now.st_ctime_ns != self.found.st_ctime_ns:
                return False
            while waiting:
                names = self.names(directory := waiting.pop())
                opened = descriptors.open_directory(self.source(directory))
                for name in names:
                    found = os.lstat(name, dir_fd=opened.fd)
                    total += found.st_ctime_ns
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(directory_entry(os.path.join(directory.path, name)))
        except OSError:
            return False
        return total == self._sum_of_ctimes and not self.problems

    def _resolve(self, path: bytes) -> bytes:
        """Like realpath, with a parked directory in place of each of its earlier names."""
        return [*way_to(path, self._moved)][-1] if self._moved else os.path.realpath(path)

    def __iter__(self) -> Iterator[Entry]:
        if self._only:
            is_followed = self._file != b"%b/%b" % (self.top, self._only)
            entry = self._entry(self._only, self._file, is_followed)
            return iter([entry] if entry and self.wanted.includes(self._only) else [])
        return self.below(directory_entry(b"")) if self.found else iter(())

    def below(self, directory: Entry) -> Iterator[Entry]:
        """All that a directory holds, in the order of `spool.order`."""
        return self._included(self._walk(directory)) if self.wanted.include else self._walk(directory)

    def _included(self, found: Iterator[Entry]) -> Iterator[Entry]:
        """The entries that --include names, and the directories that lead to them."""
        passed: list[Entry] = []
        for entry in found:
            while passed and not is_below(entry.path, passed[-1].path):
                passed.pop()
            if self.wanted.includes(entry.path):
                yield from (*passed, entry)
                passed.clear()
            elif entry.kind == DIRECTORY:
                passed.append(entry)

    def _walk(self, top: Entry) -> Iterator[Entry]:
        levels = [self._children(top)]
        while levels:
            for entry in levels[-1]:
                yield entry
                if entry.kind == DIRECTORY:
                    levels.append(self._children(entry))
                    break
            else:
                levels.pop()

    def _children(self, directory: Entry) -> Iterator[Entry]:
        start = directory.path + b"/" if directory.path else b""
        real, is_followed = self.source(directory).rstrip(b"/") + b"/", bool(directory.source)
        for name in self.names(directory):
            if entry := self._entry(start + name, real + name, is_followed):
                yield entry

    def names(self, directory: Entry) -> Iterator[bytes]:
        """A directory's names in order, without those that --exclude leaves out."""
        real = self.source(directory).rstrip(b"/")
        self._meter.advance(0)
        try:
            with os.scandir(real) as items:
                names = names_in_order(item.name for item in items)
        except OSError as error:
            self._fail(directory.path, error)
            return
        is_scratch = real == self._scratch
        for name in names:
            if name.startswith(_HIDDEN) or (is_scratch and _OURS_IN_SCRATCH.fullmatch(name)):
                continue
            self.is_empty = False
            if not (self.wanted.exclude and self.wanted.excludes(os.path.join(directory.path, name))):
                yield name

    def child(self, directory: Entry, name: bytes) -> Entry | None:
        real = os.path.join(self.source(directory), name)
        return self._entry(os.path.join(directory.path, name), real, bool(directory.source))

    def again(self, entry: Entry) -> Entry | None:
        """What has the entry's path now."""
        return self._entry(entry.path, self.source(entry), bool(entry.source))

    def _fail(self, path: bytes, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            self.problems.add(f"cannot read {self.describe(path).rstrip('/')}: {explain(error)}")

    def _entry(self, path: bytes, real: bytes, is_followed: bool) -> Entry | None:
        self._meter.steps += 1
        try:
            found = os.lstat(real)
            self._sum_of_ctimes += found.st_ctime_ns
            if (kind := stat.S_IFMT(found.st_mode)) == stat.S_IFLNK:
                return self._link(path, real, found, is_followed)
        except OSError as error:
            self._fail(path, error)
            return None
        mode, mtime = stat.S_IMODE(found.st_mode), found.st_mtime_ns
        if not -_LATEST < mtime < _LATEST:
            mtime = max(-_LATEST, min(_LATEST, mtime))
        entry = Entry(path, FILE, mode, found.st_size, mtime, found.st_ctime_ns, inode_of(found))
        if is_followed:
            entry.source = real
        if found.st_gid not in self._usual_groups:
            entry.group = found.st_gid
        if kind == stat.S_IFREG:
            entry.has_other_names = is_followed or found.st_nlink > 1
            entry.is_sparse = found.st_blocks * 512 < entry.size
            if mode & _RUNS_AS_OWNER and found.st_uid != os.geteuid():  # The copy must not run as us.
                entry.mode &= ~_RUNS_AS_OWNER
        elif kind == stat.S_IFDIR:
            entry.kind, entry.size = DIRECTORY, 0
        else:
            self.special.add(self.describe(path))
            return None
        return entry

    def _link(self, path: bytes, real: bytes, found: os.stat_result, is_followed: bool) -> Entry | None:
        text = os.readlink(real)
        if self._own_links is not None and link_key(path, text) not in self._own_links:
            target = self._resolve(os.path.join(os.path.dirname(real), text))
            if lasting := _unmended(self._dest, text) or self._lasting_text(path, text, target, is_followed):
                text = lasting
            elif os.path.exists(target) and not os.path.islink(target) and not self._loops(path, target):
                return self._entry(path, target, is_followed=True)
            else:
                self.dangling.add(self.describe(path))
        times = found.st_mtime_ns, found.st_ctime_ns
        return Entry(
            path, SYMLINK, 0o777, len(text), *times, 0, key(text), text, real if is_followed else b""
        )

    def _lasting_text(self, path: bytes, text: bytes, target: bytes, is_followed: bool) -> bytes | None:
        """A link's text for DEST. None if the target goes with the job, and is not saved with the link."""
        here = parent(path)
        reached = os.path.normpath(os.path.join(here, text))
        stays_in = reached.split(b"/")[0] not in (b"", b"..")
        is_left_out = (
            self.wanted.excludes(reached) if os.path.isdir(target) else not self.wanted.includes(reached)
        )
        if stays_in and not is_followed and not (is_left_out and os.path.exists(target)):
            return text
        if is_within(target, self.top) and not self._only:
            inside = os.path.relpath(target, self.top)
            is_ours = self.is_scratch and _OURS_IN_SCRATCH.fullmatch(inside.split(b"/")[0])
            if not is_ours and (inside == b"." or self.wanted.includes(inside)):
                return os.path.relpath(b"/" + inside, b"/" + here)
        if self._goes_with_job(target):
            return None
        if os.path.isabs(text) and not self._goes_with_job(self._resolve(os.path.dirname(text))):
            return text
        return target

    def _goes_with_job(self, path: bytes) -> bool:
        return any(is_within(path, place) for place in self._swept)

    def _loops(self, path: bytes, target: bytes) -> bool:
        """Whether following a link would come back to it."""
        while path:
            path = parent(path)
            if is_within(self._resolve(os.path.join(self.top, path)), target):
                return True
        return False
