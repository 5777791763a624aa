"""Users' trees, handled through descriptors: no link is followed and no mount is entered."""

from __future__ import annotations

import errno
import os
import stat
import time

from slurm_scratch import mounts
from slurm_scratch.lean import Callable, Iterator, NamedTuple, suppress

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


class Directory:
    """An open directory. A `name` below a `parent` must be a real directory on the same mount."""

    def __init__(self, name: str, parent: Directory | None = None) -> None:
        self.fd: int = mounts.open_below(name, parent.fd) if parent else os.open(name, _DIRECTORY)

    def __enter__(self) -> Directory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.fd)

    def child(self, name: str) -> Directory | None:
        """None if nothing has that name, or something other than a directory."""
        try:
            return Directory(name, self)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def has(self, name: str) -> bool:
        try:
            os.close(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.fd))
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str, most: int) -> tuple[bytes, float]:
        """The start of a regular file, and its mtime."""
        file = mounts.open_below(name, self.fd, regular_file=True)
        try:
            return os.read(file, most), os.fstat(file).st_mtime
        finally:
            os.close(file)

    def give(self, uid: int, gid: int, mode: int) -> None:
        found = os.fstat(self.fd)
        if (found.st_uid, found.st_gid, found.st_mode & 0o7777) != (uid, gid, mode):
            os.fchown(self.fd, uid, gid)
            os.fchmod(self.fd, mode)


class _Level(NamedTuple):
    name: str
    inode: int
    # The subdirectories that are yet to be entered.
    waiting: list[str]


def _walk(
    top: Directory,
    name: str,
    visit: Callable[[Directory], list[str]],
    leave: Callable[[Directory, str], None],
    problem: Callable[[OSError], None],
) -> None:
    """Go through `name` depth first. `visit` returns the subdirectories to enter.

    One directory is open at a time, so depth has no limit. The way back is '..', which must
    lead to where we came from.
    """
    here = Directory(".", top)
    levels = [_Level("", os.fstat(here.fd).st_ino, [name])]
    try:
        while len(levels) > 1 or levels[0].waiting:
            if levels[-1].waiting:
                try:
                    below = Directory(entered := levels[-1].waiting.pop(), here)
                except OSError as error:
                    problem(error)
                    continue
                here, above = below, here
                above.close()
                levels.append(_Level(entered, os.fstat(here.fd).st_ino, visit(here)))
            else:
                left = levels.pop()
                here, below = Directory("..", here), here
                below.close()
                if os.fstat(here.fd).st_ino != levels[-1].inode:
                    raise OSError(errno.ESTALE, "It was moved meanwhile", left.name)
                leave(here, left.name)
    except OSError as error:
        problem(error)
    finally:
        here.close()


def _files(directory: Directory, subdirectories: list[str]) -> Iterator[str]:
    """The names of all but directories, which are added to `subdirectories` instead."""
    with os.scandir(directory.fd) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                subdirectories.append(entry.name)
            else:
                yield entry.name


def delete(
    top: Directory,
    name: str,
    tick: Callable[[], None] = lambda: None,
    gone: Callable[[str, os.stat_result, bool], None] = lambda *_: None,
) -> OSError | None:
    """Delete all of `name` that can be deleted, and return the first obstacle.

    Calls `tick` before each file, and `gone` after it, with its name, its status and whether it was the
    last link.
    """
    obstacles: list[OSError] = []

    def problem(error: OSError) -> None:
        if not obstacles and error.errno != errno.ENOENT:
            obstacles.append(error)

    def visit(directory: Directory) -> list[str]:
        subdirectories: list[str] = []
        try:
            # A process that outlived its job can add nothing to a directory that is no longer its own.
            directory.give(os.geteuid(), os.getegid(), 0o700)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOSPC, errno.EDQUOT):
                raise
        for file in _files(directory, subdirectories):
            remove(directory, file)
        return subdirectories

    def remove(parent: Directory, name: str) -> None:
        tick()
        try:
            found = os.lstat(name, dir_fd=parent.fd)
            is_directory = stat.S_ISDIR(found.st_mode)
            (os.rmdir if is_directory else os.unlink)(name, dir_fd=parent.fd)
            gone(name, found, is_directory or found.st_nlink == 1)
        except OSError as error:
            problem(error)

    try:
        os.unlink(name, dir_fd=top.fd)
    except IsADirectoryError:
        _walk(top, name, visit, remove, problem)
    except OSError as error:
        problem(error)
    return obstacles[0] if obstacles else None


def stat_each(path: str, take: Callable[[os.stat_result], None]) -> None:
    """Call `take` on all at or below `path`, until it raises an OSError. Only `path`'s parent is trusted."""

    def look(directory: Directory, name: str) -> None:
        try:
            found = os.lstat(name, dir_fd=directory.fd)
        except OSError:
            return
        take(found)

    def visit(directory: Directory) -> list[str]:
        subdirectories: list[str] = []
        look(directory, ".")
        for file in _files(directory, subdirectories):
            look(directory, file)
        return subdirectories

    parent, name = os.path.split(path)
    with suppress(OSError), Directory(parent) as top:
        if directory := top.child(name):
            directory.close()
            _walk(top, name, visit, lambda *_: None, lambda _: None)
        else:
            look(top, name)


class Size(NamedTuple):
    bytes: int
    inodes: int
    # False if counting was cut short, so that these are only the least it can be.
    exact: bool = True


def _size(path: str, tick: Callable[[], None]) -> Size:
    """An OSError from `tick` cuts the count short."""
    space = inodes = 0
    linked = set()

    def add(found: os.stat_result) -> None:
        nonlocal space, inodes
        tick()
        if found.st_ino not in linked:
            space, inodes = space + found.st_blocks * 512, inodes + 1
        if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
            linked.add(found.st_ino)

    stat_each(path, add)
    return Size(space, inodes)


def measure(path: str, tick: Callable[[], None] = lambda: None) -> int:
    """The bytes that `path` holds of the disk."""
    return _size(path, tick).bytes


def count(paths: list[str], patience: float) -> Size:
    """What `paths` hold of the disk, as far as that can be counted in `patience` seconds."""
    end = time.monotonic() + patience

    def tick() -> None:
        if time.monotonic() > end:
            raise TimeoutError

    sizes = [_size(path, tick) for path in paths if time.monotonic() <= end]
    is_exact = time.monotonic() <= end
    return Size(sum(size.bytes for size in sizes), sum(size.inodes for size in sizes), is_exact)
