"""Keeps the files of a cut as they were until they are uploaded, in space that COMMAND does not need.

An open descriptor outlasts a removal or a rename, and a copy outlasts a rewrite too."""

import contextlib
import os
import resource
import threading
import weakref

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.save.contents import Contents
from slurm_scratch.units import MiB

_MOST_COPIED, _LARGEST_COPIED = 256 * MiB, 64 * MiB
_MOST_PINNED, _SMALLEST_WATCHED = 10_000, BLOCK // 16
# Seconds between looks at the free space.
_POLL = 0.02


class NoRoom(ScratchError):
    """A file that must be copied for the cut does not fit."""


def raise_file_limit() -> int:
    """Returns how many files this process may now have open."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def most_pinned() -> int:
    """Call this only once COMMAND has started, so that COMMAND does not inherit the higher limit."""
    return min(_MOST_PINNED, raise_file_limit() // 16)


class Pins:
    def __init__(self, directory: str) -> None:
        self._directory, self._pins = directory, dict[bytes, Contents]()
        self._pinned = self._copied = 0
        self._large, self._lock = weakref.WeakSet[Contents](), threading.Lock()
        self._released = threading.Event()
        self._guard: threading.Thread | None = None

    def get(self, path: bytes) -> Contents | None:
        return self._pins.get(path)

    def _free(self) -> int:
        disk = os.statvfs(self._directory)
        return disk.f_bavail * disk.f_frsize

    def add(self, contents: Contents, *, must_copy: bool = False, verifies: bool = True) -> None:
        """Raises Changed if the file is no longer the version that was listed."""
        size, free = contents.entry.size, self._free()
        is_cheap = size <= _LARGEST_COPIED and self._copied + size <= _MOST_COPIED
        if must_copy and free < 2 * size:
            raise NoRoom("scratch has no room for a copy of it")
        if must_copy or (is_cheap and free > 8 * (self._copied + size)):
            self._copy(contents, must_copy, verifies)
        contents.check()
        self._pinned += size
        if must_copy or contents.may_grow or free > 2 * self._pinned:
            self._pins[contents.entry.path] = contents
            self.watch(contents)

    def _copy(self, contents: Contents, must_copy: bool, verifies: bool) -> None:
        try:
            copy = Handle(os.open(self._directory, os.O_TMPFILE | os.O_RDWR, 0o600))
            if not contents.clone(copy):
                contents.copy_to(copy)
            elif verifies and contents.may_grow:
                contents.digest()
            self._copied += contents.entry.size
        except OSError:
            if must_copy:
                raise NoRoom("scratch cannot take a copy of it") from None

    def watch(self, contents: Contents) -> None:
        """Arranges to let go of a file if COMMAND deletes it, and then runs short of space."""
        if contents.entry.size >= _SMALLEST_WATCHED:
            with self._lock:
                self._large.add(contents)
                self._guard = self._guard or parallel.spawn(self._keep_room)

    def _keep_room(self) -> None:
        while not self._released.wait(_POLL):
            with self._lock:
                large = list(self._large)
            with contextlib.suppress(OSError):
                if (free := self._free()) < sum(contents.entry.size for contents in large):
                    _let_go([contents.file for contents in large], free)
            del large

    def release(self) -> None:
        self._released.set()
        self._pins = {}


def _let_go(files: list[Handle], free: int) -> None:
    """Lets go of the deleted files, if they take more than is free. Their readers then find them empty."""
    deleted = {file: found.st_blocks * 512 for file in files if not (found := os.fstat(file.fd)).st_nlink}
    if sum(deleted.values()) > free:
        nothing = Handle(os.open(os.devnull, os.O_RDONLY))
        for file in deleted:
            os.dup2(nothing.fd, file.fd, inheritable=False)
