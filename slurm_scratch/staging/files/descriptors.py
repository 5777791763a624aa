"""Open files that threads share, and directories that are reached through no symlink."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

NOT_SUPPORTED = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# How the name of each temporary file of ours begins.
TEMPORARY = ".scratch-tmp."
_NAMES_AT_ONCE = 100_000


class Handle:
    """A descriptor that is closed when its last user lets go, so no thread can find its number reused."""

    __slots__ = ("__weakref__", "fd")

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def close(self) -> None:
        """For the last user of a file that was written: NFS and FUSE may report a failed write only here."""
        fd, self.fd = self.fd, -1
        os.close(fd)

    def __del__(self) -> None:
        try:
            if self.fd >= 0:
                os.close(self.fd)
        except (OSError, TypeError, AttributeError):  # The interpreter may be exiting.
            pass


def open_directory(path: str | bytes) -> Handle:
    """A directory that the user named, and so may be behind symlinks."""
    return Handle(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def below(parent: Handle, path: str | bytes, mode: int | None = 0o777) -> Handle:
    """A directory below `parent`. What is missing is made, unless `mode` is None."""
    for name in filter(None, os.fsencode(path).split(b"/")):
        try:
            parent = Handle(os.open(name, DIRECTORY_FLAGS, dir_fd=parent.fd))
        except FileNotFoundError:
            if mode is None:
                raise
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, mode, dir_fd=parent.fd)
            parent = Handle(os.open(name, DIRECTORY_FLAGS, dir_fd=parent.fd))
    return parent


def lstat(directory: Handle, name: str | bytes) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=directory.fd, follow_symlinks=False)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_text(directory: Handle, name: str) -> str:
    """Read a small file of our own. A missing one reads as empty."""
    try:
        file = Handle(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory.fd))
    except FileNotFoundError:
        return ""
    return os.fsdecode(os.read(file.fd, 1 << 20))


def temporary_name() -> str:
    return TEMPORARY + os.urandom(6).hex()


def write_text(directory: Handle, name: str, text: str, durable: bool = False) -> None:
    """Replace a small file of our own, all at once."""
    temporary = temporary_name()
    file = Handle(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=directory.fd))
    try:
        write_all(file.fd, os.fsencode(text), 0)
        if durable:
            os.fsync(file.fd)
        file.close()
        os.rename(temporary, name, src_dir_fd=directory.fd, dst_dir_fd=directory.fd)
    except BaseException:
        remove(directory, temporary)
        raise


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        if written == len(data):
            return
        data, offset = memoryview(data)[written:], offset + written


class _Level(NamedTuple):
    """A directory that `remove` is emptying."""

    found: os.stat_result
    # The names that are still to go, of which the last is next.
    names: list[str | bytes]
    # Whether it may have more names than were read, and so must be read again.
    has_more: bool


def remove(parent: Handle, name: str | bytes) -> None:
    """Delete a file or a tree of the user's own, read-only or not. No symlink or mount is followed."""
    directory, top = parent, os.fstat(parent.fd)
    levels = [_Level(top, [name], has_more=False)]  # Only the deepest is kept open.
    while (names := levels[-1].names) or len(levels) > 1:
        if not names:
            emptied = levels.pop()
            directory = below(directory, "..", None) if len(levels) > 1 else parent
            if not os.path.samestat(os.fstat(directory.fd), levels[-1].found):
                raise OSError(errno.ESTALE, "It was moved while it was being deleted", name)
            if not emptied.has_more:
                os.rmdir(levels[-1].names.pop(), dir_fd=directory.fd)
        elif not (found := lstat(directory, names[-1])):
            names.pop()
        elif not stat.S_ISDIR(found.st_mode):
            os.unlink(names.pop(), dir_fd=directory.fd)
        elif found.st_dev != top.st_dev:
            os.rmdir(names.pop(), dir_fd=directory.fd)
        else:
            # chmod follows links, and another user could put one in place of a directory of theirs.
            if found.st_mode & 0o700 != 0o700 and found.st_uid == os.geteuid():
                os.chmod(names[-1], 0o700, dir_fd=directory.fd)
            directory = below(directory, names[-1], None)
            with os.scandir(directory.fd) as items:
                names = [item.name for item in itertools.islice(items, _NAMES_AT_ONCE)]
            levels.append(_Level(os.fstat(directory.fd), names, has_more=len(names) == _NAMES_AT_ONCE))


@contextlib.contextmanager
def if_supported() -> Iterator[None]:
    """Ignores the errors that come of someone else's file, or of a filesystem that has no modes, times or
    fsync of directories."""
    try:
        yield
    except OSError as error:
        if error.errno not in NOT_SUPPORTED:
            raise
