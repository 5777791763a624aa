"""Keeps a stage-in's page cache small beside the job's memory.

Under cgroup v2, Slurm counts page cache in a job's MaxRSS, so a large copy makes the job seem to need all of
its --mem. The first bytes stay cached, as the job will want them. Later ones are written past the
cache or, where that cannot be done, are let go soon after their use.
"""

import collections
import contextlib
import errno
import os
import re
import stat
import threading
from collections.abc import Iterator, Mapping
from ctypes import CDLL, c_int64, get_errno

from slurm_scratch import debug
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.units import MiB, format_size

CGROUPS = "/sys/fs/cgroup"
_MEMBERSHIP = "/proc/self/cgroup"
# The job's memory is divided by this to give what may fill with cache.
_SHARE = 8
# A read or write is released after this many later ones, which gives the disk time to write it.
_BEHIND = 64
# The kernel keeps a folio that lies partly outside the range that it is asked to drop.
_LARGEST_FOLIO = 2 * MiB
# From sync_file_range(2).
_START_WRITING, _WRITE_AND_WAIT = 2, 7
_LOST = (errno.EIO, errno.ENOSPC, errno.EDQUOT)
_LIBC = CDLL(None, use_errno=True)


class _Budget:
    def __init__(self, allowance: int) -> None:
        self.left, self._lock = allowance, threading.Lock()
        self._recent: collections.deque[tuple[Handle, int, int, bool]] = collections.deque()

    def spend(self, fd: int, offset: int, length: int, is_write: bool) -> None:
        with self._lock:
            self.left -= length
            if self.left >= 0 or not length:
                return
        if is_write:
            _sync(fd, offset, length, _START_WRITING)
        with contextlib.suppress(OSError):  # With no descriptor to spare, these pages just stay.
            self._recent.append((Handle(os.dup(fd)), offset, length, is_write))
        with self._lock:
            oldest = self._recent.popleft() if len(self._recent) > _BEHIND else None
        if oldest:
            _release(*oldest)

    def close(self) -> None:
        """Close the descriptors, since a program cannot be run while its file is open for writing."""
        with self._lock:
            self._recent.clear()


# One for each stage-in under way in this process. They share the job's memory, and so all draw on the first.
# Another thread may empty the list at any time, so the first is taken by a slice.
_budgets: list[_Budget] = []


@contextlib.contextmanager
def bounded(requested: int) -> Iterator[None]:
    """`read` and `written` take effect only in this context. `requested` serves where Slurm sets no limit."""
    if (size := allowance(requested)) is None:
        yield
        return
    debug.trace(f"page cache beyond {format_size(size)} will be released")
    _budgets.append(budget := _Budget(size))
    try:
        yield
    finally:
        _budgets.remove(budget)
        budget.close()


def read(fd: int, offset: int, length: int) -> None:
    for budget in _budgets[:1]:
        budget.spend(fd, offset, length, False)


def written(fd: int, offset: int, length: int) -> None:
    for budget in _budgets[:1]:
        budget.spend(fd, offset, length, True)


def is_full() -> bool:
    return any(budget.left < 0 for budget in _budgets[:1])


def open_past(fd: int, size: int) -> Handle | None:
    """For a file that is being written, a descriptor that goes past the cache, if the filesystem has those.

    Such writes take a fraction of the processor time. Once the space is allocated, they run side by side."""
    with contextlib.suppress(OSError):
        mode = stat.S_IMODE(os.fstat(fd).st_mode)
        os.fchmod(fd, mode | stat.S_IWUSR)
        try:
            past = Handle(os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_DIRECT))
        finally:
            os.fchmod(fd, mode)
        # Where this is not supported, posix_fallocate would write zeros over what other threads write.
        _LIBC.fallocate64(fd, 0, c_int64(0), c_int64(size))
        return past
    return None


def requested_memory(env: Mapping[str, str] = os.environ) -> int:
    """The job's --mem or --mem-per-cpu on this node, in bytes, or 0. An agent's step does not know it."""
    node, cpu, cpus = (
        int(text) if (text := env.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (node or cpu * cpus) * MiB


def allowance(requested: int) -> int | None:
    """How many more bytes may stay cached. None outside a job whose memory cgroup v2 counts."""
    try:
        if not (found := re.search(r"(?m)^0::/(.*?)/step_", _text(_MEMBERSHIP))):
            return None
        job = f"{CGROUPS}/{found[1]}"
        limit = _text(f"{job}/memory.max").strip()
        use = dict(line.split() for line in _text(f"{job}/memory.stat").splitlines())
        share = (requested if limit == "max" else int(limit)) // _SHARE
        cached = int(use["file"]) - int(use["shmem"])
    except (OSError, ValueError, KeyError):
        return None
    # A small copy is not slowed for the sake of cache that the job has filled by itself.
    return max(share - cached, min(share, 64 * MiB)) if share else None


def _text(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _release(file: Handle, offset: int, length: int, is_write: bool) -> None:
    if is_write:  # Only clean pages can be dropped.
        _sync(file.fd, offset, length, _WRITE_AND_WAIT)
    start = offset - offset % _LARGEST_FOLIO
    with contextlib.suppress(OSError):
        os.posix_fadvise(file.fd, start, offset + length - start, os.POSIX_FADV_DONTNEED)


def _sync(fd: int, offset: int, length: int, flags: int) -> None:
    """Unlike fdatasync, this flushes neither the journal nor the disk's own cache."""
    # Dropping pages that could not be written would lose the only copy.
    if _LIBC.sync_file_range(fd, c_int64(offset), c_int64(length), flags) and get_errno() in _LOST:
        raise OSError(get_errno(), os.strerror(get_errno()))
