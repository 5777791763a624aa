"""What only statx(2) can do: get past an NFS client's caches, and tell when a file was made."""

import ctypes
import errno
import os
import struct

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC = -100, 0x100, 0x1000, 0x2000
_STATX_BASIC_STATS, _STATX_BTIME = 0x7FF, 0x800
# Of struct statx: which fields were filled in, and the birth time's seconds and nanoseconds.
_STATX = struct.Struct("=I76xqI164x")
_LIBC = ctypes.CDLL(None, use_errno=True)


def _statx(path: str | bytes, dir_fd: int | None, flags: int, wanted: int) -> bytes:
    """Returns a struct statx, which is all zeros if the call fails."""
    found = ctypes.create_string_buffer(_STATX.size)
    directory = _AT_FDCWD if dir_fd is None else dir_fd
    _LIBC.statx(directory, os.fsencode(path), flags | _AT_EMPTY_PATH, wanted, found)
    return found.raw


def refresh(path: str | bytes, dir_fd: int | None = None, *, follow_symlinks: bool = False) -> None:
    """Have the client ask the server about `path`, or with an empty one about `dir_fd` itself.

    NFS otherwise answers from its cache for up to a minute. Refreshing a directory also drops what the
    client remembers of the names in it, if they have changed. Errors are left for the next call to meet."""
    flags = _AT_STATX_FORCE_SYNC | (0 if follow_symlinks else _AT_SYMLINK_NOFOLLOW)
    _statx(path, dir_fd, flags, _STATX_BASIC_STATS)


def is_missing(path: bytes) -> bool:
    """Does a `refresh` and says whether that found nothing, which spares the caller a second lookup."""
    ctypes.set_errno(0)
    refresh(path)
    return ctypes.get_errno() == errno.ENOENT


def refresh_way_to(path: str | bytes) -> None:
    """Refresh `path` and each directory above it, any of which may have been replaced by a rename."""
    names = os.fsdecode(path).split("/")
    if not os.path.isabs(path):
        names.insert(0, ".")
    for count in range(1, len(names) + 1):
        refresh("/".join(names[:count]) or "/", follow_symlinks=True)


def born(path: str | bytes, dir_fd: int | None = None) -> int | None:
    """When a file was made, in nanoseconds. None if it is missing, or its filesystem does not say."""
    filled, seconds, nanoseconds = _STATX.unpack(_statx(path, dir_fd, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME))
    return seconds * 10**9 + nanoseconds if filled & _STATX_BTIME else None
