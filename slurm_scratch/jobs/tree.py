"""Users' trees, handled through descriptors: no link is followed and no mount is entered."""

import errno
import os
from collections.abc import Callable, Iterator

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


class Directory:
    """An open directory. A `name` below a `parent` must be a real directory on the same mount."""

    def __init__(self, name: str, parent: "Directory | None" = None) -> None:
        # O_PATH asks nothing of a filesystem that is mounted here, which might never answer.
        flags = os.O_PATH | os.O_DIRECTORY | (os.O_NOFOLLOW if parent else 0)
        handle = os.open(name, flags, dir_fd=parent.fd if parent else None)
        try:
            self.mount: bytes = _mount_id(handle)
            if parent and self.mount != parent.mount:
                raise OSError(errno.EBUSY, "Something is mounted there", name)
            self.fd: int = os.open(".", _DIRECTORY, dir_fd=handle)
        finally:
            os.close(handle)

    def __enter__(self) -> "Directory":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.fd)

    def child(self, name: str) -> "Directory | None":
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

    def holds(self, name: str, directory: "Directory") -> bool:
        return self.has(name) and os.path.samestat(os.lstat(name, dir_fd=self.fd), os.fstat(directory.fd))

    def give(self, uid: int, gid: int, mode: int) -> None:
        found = os.fstat(self.fd)
        if (found.st_uid, found.st_gid, found.st_mode & 0o7777) != (uid, gid, mode):
            os.fchown(self.fd, uid, gid)
            os.fchmod(self.fd, mode)


def _mount_id(descriptor: int) -> bytes:
    """Unlike st_dev, this tells a bind mount from the filesystem that it is part of."""
    info = os.open(f"/proc/self/fdinfo/{descriptor}", os.O_RDONLY)
    try:
        return os.read(info, 4096).partition(b"mnt_id:")[2].split()[0]
    finally:
        os.close(info)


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
    levels = [("", os.fstat(here.fd).st_ino, [name])]
    try:
        while len(levels) > 1 or levels[0][2]:
            own_name, _, waiting = levels[-1]
            if waiting:
                try:
                    below = Directory(entered := waiting.pop(), here)
                except OSError as error:
                    problem(error)
                    continue
                here, above = below, here
                above.close()
                levels.append((entered, os.fstat(here.fd).st_ino, visit(here)))
            else:
                levels.pop()
                here, below = Directory("..", here), here
                below.close()
                if os.fstat(here.fd).st_ino != levels[-1][1]:
                    raise OSError(errno.ESTALE, "It was moved meanwhile", own_name)
                leave(here, own_name)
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


def delete(top: Directory, name: str, tick: Callable[[], None] = lambda: None) -> OSError | None:
    """Delete all of `name` that can be deleted, and return the first obstacle. Calls `tick` for each file."""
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
            tick()
            try:
                os.unlink(file, dir_fd=directory.fd)
            except OSError as error:
                problem(error)
        return subdirectories

    def leave(parent: Directory, emptied: str) -> None:
        tick()
        try:
            os.rmdir(emptied, dir_fd=parent.fd)
        except OSError as error:
            problem(error)

    try:
        os.unlink(name, dir_fd=top.fd)
    except IsADirectoryError:
        _walk(top, name, visit, leave, problem)
    except OSError as error:
        problem(error)
    return obstacles[0] if obstacles else None


def measure(path: str, tick: Callable[[], None] = lambda: None) -> int:
    """The bytes of disk that `path` holds, as far as it can be read. Only its parent's path is trusted."""
    total = 0
    linked = set()

    def count(directory: Directory, name: str) -> None:
        nonlocal total
        tick()
        try:
            found = os.lstat(name, dir_fd=directory.fd)
        except OSError:
            return
        if found.st_ino not in linked:
            total += found.st_blocks * 512
        if found.st_nlink > 1 and name != ".":
            linked.add(found.st_ino)

    def visit(directory: Directory) -> list[str]:
        subdirectories: list[str] = []
        count(directory, ".")
        for file in _files(directory, subdirectories):
            count(directory, file)
        return subdirectories

    parent, name = os.path.split(path)
    try:
        with Directory(parent) as top:
            _walk(top, name, visit, lambda *_: None, lambda _: None)
            if not total:
                count(top, name)
    except OSError:
        pass
    return total
