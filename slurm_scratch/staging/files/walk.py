"""Lists a tree, in the same order on every run, with many lookups in flight."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import acl
from slurm_scratch.staging.files.manifest import (
    DIRECTORY,
    EVERY_NODE,
    FILE,
    HARDLINK,
    LINKED,
    SYMLINK,
    Detail,
    Entry,
    FirstName,
    Inode,
    LinkText,
)
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.sorting import names_in_order

# What a save keeps in its DEST is never data.
_SAVES = layout.SAVES.encode()
_KINDS = {stat.S_IFDIR: DIRECTORY, stat.S_IFREG: FILE, stat.S_IFLNK: SYMLINK}


class _Ancestor(NamedTuple):
    device: int
    inode: int
    above: "_Ancestor | None"


# The directories that lead to an entry, nearest first. They show when a link makes a loop.
_Trail = _Ancestor | None
_Found = tuple[bytes, _Trail, os.stat_result, int, bytes]


class Tally:
    """Things of one kind, for a single message that names the first and counts the rest."""

    def __init__(self) -> None:
        self.count, self.first = 0, ""

    def add(self, text: str) -> None:
        self.count, self.first = self.count + 1, self.first or text

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return self.first + (f" (and {self.count - 1:,} more)" if self.count > 1 else "")


class Walk:
    """A walk is iterated once. Then `special` has the files of other kinds, and `loops` the links that it
    could not follow."""

    def __init__(self, tree: Tree, *, prune: Callable[[bytes], bool] = lambda path: False) -> None:
        self._tree, self._prune = tree, prune
        self.special, self.loops = Tally(), Tally()

    def __iter__(self) -> Iterator[Entry]:
        return self.starting_at([b""])

    def starting_at(self, paths: Iterable[bytes]) -> Iterator[Entry]:
        """Yields the entries of `paths`, and of all that is below them."""
        workers, user = parallel.Growing(self._tree.workers), os.geteuid()
        names: Iterable[tuple[bytes, _Trail]] = [(path, None) for path in paths]
        while names:
            level: list[tuple[bytes, _Trail]] = []
            for batch in parallel.ordered(self._stat, _growing_batches(names), workers):
                for path, trail, found, mode, target in batch:
                    kind = _KINDS.get(stat.S_IFMT(found.st_mode))
                    if kind is None:
                        self.special.add(self._tree.describe(path))
                        continue
                    if kind == DIRECTORY:
                        level.append((path, _Ancestor(found.st_dev, found.st_ino, trail)))
                    yield _entry(kind, path, found, mode, target, user)
            listings = parallel.ordered(self._list, level, workers)
            names = (name for listing in listings for name in listing) if level else ()

    def names_in(self, path: bytes) -> Iterable[bytes]:
        fd = os.open(self._tree.relative(path), os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._tree.top.fd)
        try:
            with os.scandir(fd) as listing:
                return names_in_order(os.fsencode(child.name) for child in listing)
        finally:
            os.close(fd)

    def follows(self, link: bytes) -> bool:
        return self._tree.follow

    def _list(self, directory: tuple[bytes, _Trail]) -> Iterable[tuple[bytes, _Trail]]:
        path, trail = directory
        try:
            names = (name for name in self.names_in(path) if not name.startswith(_SAVES))
        except OSError as error:
            self.fail(path, error)
            return ()
        prefix = path + b"/" if path else b""
        return ((prefix + name, trail) for name in names if not self._prune(prefix + name))

    def _stat(self, names: list[tuple[bytes, _Trail]]) -> list[_Found]:
        batch, top = [], self._tree.top.fd
        for path, trail in names:
            relative, target = self._tree.relative(path), b""
            try:
                found = self._tree.stat(path)
                if stat.S_ISLNK(found.st_mode):
                    target = os.readlink(relative, dir_fd=top)
                    if self.follows(path) and (followed := self._follow(path, trail)):
                        found, target = followed, b""
                mode = stat.S_IMODE(found.st_mode)
                if mode & 0o77 and not target:
                    mode = acl.plain_mode(mode, acl.read(b"/proc/self/fd/%d/%b" % (top, relative)))
            except OSError as error:
                self.fail(path, error)
            else:
                batch.append((path, trail, found, mode, target))
        return batch

    def _follow(self, path: bytes, trail: _Trail) -> os.stat_result | None:
        """What a link leads to; None for one that stays a link, as it leads nowhere or back up."""
        try:
            found = self._tree.stat(path, follow=True)
        except PermissionError:
            raise
        except OSError:
            self.loops.add(self._tree.describe(path))
            return None
        while trail and (trail.device, trail.inode) != (found.st_dev, found.st_ino):
            trail = trail.above
        if trail or (stat.S_ISDIR(found.st_mode) and self._tree.is_below(path)):
            self.loops.add(self._tree.describe(path))
            return None
        return found

    def fail(self, path: bytes, error: OSError) -> None:
        raise ScratchError(f"cannot read {self._tree.describe(path)}: {explain(error)}") from None


def _growing_batches(names: Iterable[tuple[bytes, _Trail]]) -> Iterator[list[tuple[bytes, _Trail]]]:
    """The first batches are small, so that a few names still spread over many threads."""
    batch = []
    for count, name in enumerate(names):
        batch.append(name)
        if len(batch) >= min(64, 2 + count // 32):
            yield batch
            batch = []
    if batch:
        yield batch


def _entry(kind: int, path: bytes, found: os.stat_result, mode: int, target: bytes, user: int) -> Entry:
    size = found.st_size if kind == FILE else 0
    detail: Detail | None = LinkText(target) if kind == SYMLINK else None
    if kind == FILE:
        if found.st_uid != user:  # The copy will be ours, and must not run as us for others.
            mode &= ~(stat.S_ISUID | stat.S_ISGID)
        if found.st_nlink > 1:
            detail = Inode(b"%d:%d" % (found.st_dev, found.st_ino))
    stored = min(size, found.st_blocks * 512)
    return Entry(0, kind, mode, size, stored, found.st_mtime_ns, found.st_ctime_ns, EVERY_NODE, path, detail)


def join_hard_links(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Make each later name of a file a link to its first."""
    seen = None
    try:
        for entry in entries:
            if not isinstance(entry.detail, Inode):
                yield entry
                continue
            if not seen:
                import sqlite3

                seen = sqlite3.connect("")  # On disk once it is large: every file may have two names.
                seen.execute("create table first (inode blob primary key, path blob) without rowid")
            if first := seen.execute("select path from first where inode = ?", [entry.detail]).fetchone():
                yield entry._replace(kind=HARDLINK, detail=FirstName(first[0]))
            else:
                seen.execute("insert into first values (?, ?)", [entry.detail, entry.path])
                yield entry._replace(detail=LINKED)
    finally:
        if seen:
            seen.close()
