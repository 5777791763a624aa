"""Looks at what is in DEST, through no symlink but those in the path that the user gave."""

import collections
import contextlib
import functools
import itertools
import os
import stat
import unicodedata
from collections.abc import Iterable

from slurm_scratch.errors import explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import if_supported
from slurm_scratch.staging.stage_out import ledger, rows
from slurm_scratch.staging.stage_out.attempt import Attempt

# SMB, some NFS servers, S3 mounts, exFAT, Lustre and FAT keep times to so many nanoseconds.
_PRECISIONS = (100, 10**3, 10**6, 10**7, 10**9, 2 * 10**9)
# Up to so many files are flushed one by one.
FEW = 32
_MOST_SEARCHED = 20_000


def same_time(ours: int, theirs: int) -> bool:
    return ours == theirs or any(not theirs % unit and abs(ours - theirs) < unit for unit in _PRECISIONS)


def folded(name: bytes) -> bytes:
    return os.fsencode(unicodedata.normalize("NFC", os.fsdecode(name)).casefold())


def lstat(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


class Dest:
    """It remembers directories, so use one for a single step of a save."""

    def __init__(self, attempt: Attempt) -> None:
        self.root, self._traits = os.fsencode(attempt.root).rstrip(b"/"), attempt.traits
        self.prefixes = [ledger.prefix(attempt.dest, node) for node in attempt.nodes]
        self.typed = {
            prefix[:at] for prefix in self.prefixes for at, byte in enumerate(prefix) if byte == ord("/")
        }
        self.is_directory = functools.lru_cache(4096)(self._is_directory)
        self._spellings = functools.lru_cache(16)(self._list_spellings)

    def path(self, name: bytes) -> bytes:
        return b"%b/%b" % (self.root, name)

    def describe(self, name: bytes) -> str:
        return os.fsdecode(self.path(name))

    def cannot_write(self, name: bytes, error: OSError) -> str:
        return f"cannot write {self.describe(name)}: {explain(error)}"

    def workers(self) -> parallel.Growing:
        root = descriptors.open_directory(self.path(b""))
        return parallel.Growing(parallel.workers_for(root.fd))

    def _is_directory(self, name: bytes) -> bool:
        if not name or name in self.typed:
            return os.path.isdir(self.path(name))
        return bool((found := self.stat(name)) and stat.S_ISDIR(found.st_mode))

    def stat(self, name: bytes) -> os.stat_result | None:
        try:
            return lstat(self.path(name)) if self.is_directory(name.rpartition(b"/")[0]) else None
        except PermissionError:
            return None

    def has(self, name: bytes, found: os.stat_result | None, size: int, stamp: int) -> bool:
        """Whether what was found is a version that we know."""
        if found and stat.S_ISLNK(found.st_mode):
            return rows.key(os.readlink(self.path(name))) >> 1 == stamp
        if not found or not stat.S_ISREG(found.st_mode) or found.st_size != size:
            return False
        return same_time(stamp, found.st_mtime_ns) or not self._traits.keeps_times

    def is_spelt_otherwise(self, name: bytes) -> bool:
        """Whether a DEST that ignores case has another name that answers to this one."""
        directory, _, own = name.rpartition(b"/")
        return self.is_directory(directory) and self._spellings(directory).get(folded(own), own) != own

    def _list_spellings(self, directory: bytes) -> dict[bytes, bytes]:
        return {folded(name): name for name in os.listdir(self.path(directory))}


def symlinked_directory(root: str) -> str:
    """One that is near the top of DEST, or nothing."""
    waiting, budget = collections.deque([root]), _MOST_SEARCHED
    while waiting and budget > 0:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as children:
            budget -= _MOST_SEARCHED // 100
            for child in itertools.islice(children, max(0, budget)):
                budget -= 1
                if child.is_symlink() and child.is_dir():
                    return child.path
                is_ours = child.name.startswith((".scratch-", "rescued-"))
                if child.is_dir(follow_symlinks=False) and not is_ours:
                    waiting.append(child.path)
    return ""


def flush_filesystem(path: bytes) -> None:
    """One call for many small files. On Lustre over ZFS, each fsync may flush a whole pool."""
    import ctypes

    directory = descriptors.open_directory(path)
    if ctypes.CDLL(None, use_errno=True).syncfs(directory.fd):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def flush_directories(directories: Iterable[bytes]) -> None:
    for path in directories:
        with if_supported(), contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            directory = descriptors.open_directory(path)
            os.fsync(directory.fd)
