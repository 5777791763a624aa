"""A node's side of --background: links to the originals, and then the copies that take their places."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterator

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files.copying import digest
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.manifest import SYMLINK, Entry, LinkText
from slurm_scratch.staging.files.open_files import own_processes
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.units import MiB

# The part of the free space that a copy plans to leave for results.
LEFT_FREE = 0.25
# COMMAND writes meanwhile, so the copy stops when only this part is left.
_LEAST_FREE = 0.2
# A file of this size is worth naming if COMMAND never opens its copy.
_LARGE = 16 * MiB
# Its original must have been open for this part of the time since its copy arrived.
_THROUGHOUT = 0.8

# In place of a count of bytes, for a source that is in the cache.
ALL = 1 << 62
# The worker that belongs to each copy in this process, by the caller's token.
_swappers: dict[str, "Swapper"] = {}


def _below(top: str, path: bytes) -> bytes:
    return os.path.join(os.fsencode(top), path) if path else os.fsencode(top)


def link_to(top: str, entry: Entry) -> Entry:
    """A link in an entry's place, which leads to the same path below `top`."""
    return entry._replace(kind=SYMLINK, detail=LinkText(_below(top, entry.path)))


def _free(directory: Handle) -> int:
    """The bytes that are free. Inside a directory with a project quota, they are what the quota leaves."""
    disk = os.statvfs(directory.fd)
    return disk.f_bavail * disk.f_frsize


class Swapper(Worker):
    """Keeps what the transfers of one --background copy have done on this node.

    `stop` and `end` are called on another channel, and find the copy's own swapper by its token."""

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self.local: dict[str, int] = {}
        self.kept_open = KeptOpen()
        self._free_at_first: dict[bool, int] = {}

    def begin(self, token: str) -> None:
        _swappers[token] = self

    def free_at_first(self, directory: Handle, is_cache: bool) -> int:
        return self._free_at_first.setdefault(is_cache, _free(directory))

    def stop(self, token: str) -> dict[str, int]:
        """Stop the copy, and return the bytes that are local, by each transfer's id."""
        _swappers[token].node.meter.stopped = True
        return dict(_swappers[token].local)

    def end(self, token: str) -> list[str]:
        """The large files that COMMAND read in place although they had been copied."""
        return _swappers.pop(token).kept_open.end()

    def digests(self, top: str, source: str, paths: dict[int, bytes]) -> dict[int, str]:
        """Hash those files below `top` that are copies by now, and not links to the originals in `source`."""
        found = {}
        for number, path in paths.items():
            copy, original = (_below(directory, path) for directory in (top, source))
            if os.path.exists(copy) and not os.path.samefile(copy, original):
                file = Handle(os.open(copy, os.O_RDONLY))
                found[number] = digest(file, os.path.getsize(copy), self.node.meter)
        return found

    def close(self) -> None:
        self.kept_open.end()


class Swaps:
    """Watches one copy. If that goes into the cache, `view` is the job's tree of links."""

    def __init__(
        self, swapper: Swapper, transfer: str, source: str, root: Handle, view: Destination | None
    ) -> None:
        self._swapper, self._transfer, self._source = swapper, transfer, source
        self._root, self._view = root, view
        self._free_at_first = swapper.free_at_first(root, is_cache=view is not None)
        self._counting = threading.Lock()
        swapper.local[transfer] = 0

    def room(self) -> int:
        return max(0, _free(self._root) - int(LEFT_FREE * self._free_at_first))

    def before_writing(self, length: int) -> None:
        if _free(self._root) - length < _LEAST_FREE * self._free_at_first:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def after_writing(self, entry: Entry, copy: Destination) -> None:
        if self._view and entry.path:  # A single file takes its place in the entry only at the end.
            self._view.make_link(link_to(copy.label, entry))
        with self._counting:
            self._swapper.local[self._transfer] += entry.size
        if entry.size >= _LARGE:
            self._swapper.kept_open.watch(os.path.realpath(os.fsdecode(_below(self._source, entry.path))))


class KeptOpen:
    """Finds the originals that stay open after their copies have arrived."""

    def __init__(self) -> None:
        # When each one's copy arrived, and when it was last seen open.
        self._arrived: dict[str, float] = {}
        self._seen: dict[str, float] = {}
        self._watched: set[str] = set()
        self._ended, self._lock, self._pause = threading.Event(), threading.Lock(), 0.25

    def watch(self, path: str) -> None:
        with self._lock:
            if not self._arrived:
                parallel.spawn(self._keep_looking)
            self._arrived[path] = time.monotonic()
            self._watched.add(path)

    def _keep_looking(self) -> None:
        start = time.monotonic()
        while not self._ended.wait(self._pause):
            with self._lock:
                watched = set(self._watched)
            still_open = watched.intersection(_open_in_job()) if watched else watched
            with self._lock:
                self._watched -= watched - still_open
                self._seen |= dict.fromkeys(still_open, time.monotonic())
            self._pause = min(30, max(self._pause, (time.monotonic() - start) / 50))

    def end(self) -> list[str]:
        self._ended.set()
        now = time.monotonic()
        with self._lock:
            return sorted(
                path
                for path, seen in self._seen.items()
                if seen + 2 * self._pause - self._arrived[path] >= _THROUGHOUT * (now - self._arrived[path])
            )


def _open_in_job() -> Iterator[str]:
    """What this job's other processes have open or mapped."""
    job = os.environ.get("SLURM_JOB_ID")
    for process in own_processes():
        with contextlib.suppress(OSError), open(f"{process}/environ", "rb") as environ:
            is_in_job = not job or f"SLURM_JOB_ID={job}".encode() in environ.read().split(b"\0")
            if not is_in_job or process == f"/proc/{os.getpid()}":
                continue
            for number in os.listdir(f"{process}/fd"):
                with contextlib.suppress(OSError):
                    yield os.readlink(f"{process}/fd/{number}")
            with open(f"{process}/maps", "rb") as maps:
                yield from (os.fsdecode(line.rstrip(b"\n").split(None, 5)[-1]) for line in maps)
