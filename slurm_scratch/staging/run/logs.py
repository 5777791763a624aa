"""The job's log, which Slurm empties when a requeued job starts, unless that has --open-mode=append.

A running job cannot change its mode. So --requeue keeps a copy beside the log, for the next attempt.
"""

import contextlib
import fcntl
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.slurm import requeue
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.text import say

# Seconds between additions to the copies. A job that loses its node loses what it has printed since the last.
_EVERY = 60
# The most seconds that the job waits for work on the copies.
_PATIENCE = 10
# A log that has so many of the copy's last bytes, in their place, has not been emptied.
_COMPARED = 4096


def own_files() -> list[str]:
    """Returns the files that stderr and stdout write to."""
    return list(_own_descriptors().values())


def _own_descriptors() -> dict[int, str]:
    files = {}
    for fd in (2, 1):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(fd).st_mode):
                files[fd] = os.readlink(f"/proc/self/fd/{fd}")
    return files


class KeptLogs:
    """The constructor puts the earlier attempts' output back at the head of each log."""

    def __init__(self, job: str, scratch: str) -> None:
        files = own_files()
        with contextlib.suppress(ScratchError):
            files += filter(os.path.isfile, requeue.log_files(job))
        real, inside = {os.path.realpath(file) for file in files}, os.path.realpath(scratch)
        self._copies = {log: _copy_of(log, job) for log in real if not paths.is_within(log, inside)}
        self._lock, self._ended = threading.Lock(), threading.Event()
        for log, copy in list(self._copies.items()):
            try:
                _restore(log, copy)
            except OSError as error:
                say(f"cannot put the earlier output back in {log}: {explain(error)}", f"it is in {copy}")
                del self._copies[log]
        # Slurm's descriptors append, but that of a shell's > would write over what has been put back.
        for fd, file in _own_descriptors().items():
            if file in self._copies:
                os.lseek(fd, 0, os.SEEK_END)
        parallel.spawn(self._keep_up)

    def _keep_up(self) -> None:
        self._extend()
        while not self._ended.wait(_EVERY):
            self._extend()

    def _extend(self) -> None:
        with self._lock:
            for log, copy in list(self._copies.items()):
                try:
                    _append(log, copy)
                except OSError as error:
                    hint = "submit the job with --open-mode=append, which needs no copy"
                    say(f"cannot keep a copy of {log} for the next attempt: {explain(error)}", hint)
                    del self._copies[log]

    def keep(self) -> None:
        parallel.spawn(self._extend).join(_PATIENCE)

    def discard(self) -> None:
        """Deletes the copies, since no attempt will follow."""

        def discard() -> None:
            with self._lock, contextlib.suppress(OSError):
                while self._copies:
                    _, copy = self._copies.popitem()
                    os.unlink(copy)

        self._ended.set()
        parallel.spawn(discard).join(_PATIENCE)


def _copy_of(log: str, job: str) -> str:
    """No resume takes a file with such a name."""
    directory, name = os.path.split(os.fsencode(log))
    return os.fsdecode(os.path.join(directory, b"%b%b.%b" % (TEMPORARY, job.encode(), name[-200:])))


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[BinaryIO]:
    """Others may be able to write in the log's directory."""
    with open(os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600), "r+b") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(f"{path} is not a file")
        yield file


def _append(log: str, copy: str) -> None:
    with open(log, "rb") as source, _opened(copy, os.O_CREAT) as kept:
        source.seek(kept.seek(0, os.SEEK_END))
        shutil.copyfileobj(source, kept)


def _take_turn(kept: BinaryIO) -> None:
    """Waits for the job's other runs, but goes on without the lock if it must.

    Some filesystems have no locks, and NFS 3 keeps those of a node that has died."""
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(kept, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.05)


def _restore(log: str, copy: str) -> None:
    if not os.path.lexists(copy):
        return
    with _opened(copy, 0) as kept, contextlib.ExitStack() as stack:
        _take_turn(kept)
        current = stack.enter_context(_opened(log, 0))  # Only now, so that NFS shows what another has done.
        size = kept.seek(0, os.SEEK_END)
        start = max(0, size - _COMPARED)
        kept.seek(start)
        current.seek(start)
        tail = kept.read()
        if tail == current.read(len(tail)):
            return
        current.seek(0)
        shutil.copyfileobj(current, kept)
        # What the job prints from now on lands after all of this.
        current.truncate(kept.tell())
        current.seek(0)
        kept.seek(0)
        shutil.copyfileobj(kept, current)
