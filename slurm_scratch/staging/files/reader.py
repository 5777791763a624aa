"""Reads the files of a tree on disk, in parallel, and notices any that is not as the manifest says."""

import contextlib
import errno
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import fresh, holes, page_cache
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK, Batch, Piece
from slurm_scratch.staging.files.manifest import Entry, Inode, Linked
from slurm_scratch.units import KiB

SECOND = 10**9
# How long after a whole-second ctime that second is sure to be over, with a margin for the server's clock.
_SETTLED = SECOND + SECOND // 10
# A time that is further ahead than this is wrong, and is not waited for.
_SKEW = 3 * SECOND
_SMALL_BATCH = 512 * KiB
_FILES_IN_BATCH = 128
# Files whose mean size is above this count as large.
_LARGE_MEAN = 64 * KiB
# A file with more bytes than this in holes has them skipped, and not looked at block by block.
_MANY_HOLES = 16 * BLOCK
# With a block in flight on each, more would cost memory and hide no more latency.
_LARGE_WORKERS = 24


class Changed(ScratchError):
    """A file is no longer what was listed. `path` is its full path."""

    def __init__(self, message: str, hint: str | None = None, *, path: str = "") -> None:
        super().__init__(message, hint)
        self.path = path


class Span(NamedTuple):
    entry: Entry
    start: int
    end: int


def whole(entries: Iterable[Entry]) -> Iterator[Span]:
    return (Span(entry, 0, entry.size) for entry in entries)


def share(entries: Iterable[Entry], index: int, count: int, total: int) -> Iterator[Span]:
    """One of `count` consecutive parts of the files, whose sizes plus one each add up to `total`."""
    low, high, position = total * index // count, total * (index + 1) // count, 0
    for entry in entries:
        # A block belongs to the part in which it starts.
        start, end = (max(0, -((position - limit) // BLOCK)) * BLOCK for limit in (low, high))
        if start < min(end, entry.size) or (start == 0 and end > 0):  # The second is for an empty file.
            yield Span(entry, start, min(end, entry.size))
        position += entry.size + 1
        if position >= high:
            return


def is_as_listed(entry: Entry, now: os.stat_result) -> bool:
    """Whether a file is still the version that was listed.

    A program can set an mtime back, so the ctime counts too. But making or removing a hard link moves that
    as well, which uv and conda do to every file of an environment when they make another."""
    if now.st_size != entry.size or now.st_mtime_ns != entry.mtime_ns:
        return False
    return now.st_ctime_ns == entry.ctime_ns or now.st_nlink > 1 or isinstance(entry.detail, Inode | Linked)


class Tree:
    """A directory, or a single file, whose entry then has the empty path."""

    def __init__(self, path: str, follow: bool = False) -> None:
        self.path, self.follow = path, follow
        self.real_path = real = os.fsencode(os.path.realpath(path))
        directory, self._name = (real, b".") if os.path.isdir(real) else os.path.split(real)
        try:
            self.top = Handle(os.open(directory, os.O_PATH | os.O_DIRECTORY))
        except OSError as error:
            raise ScratchError(f"cannot read {path}: {explain(error)}") from None
        # O_NONBLOCK, since a file may have become a FIFO.
        self._flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if follow else os.O_NOFOLLOW)
        # The numbers of the files whose ctime had moved when they were read, perhaps only for a hard link.
        self.doubted: set[int] = set()

    @functools.cached_property
    def workers(self) -> int:
        """How many operations to start with."""
        return parallel.MOST_WORKERS // 2 if self.is_on_server else 1

    @functools.cached_property
    def is_on_server(self) -> bool:
        return bool(parallel.network_filesystem(os.fstat(self.top.fd).st_dev))

    def stat(self, path: bytes, follow: bool = False) -> os.stat_result:
        """Describes a file as it is now, and not as this client remembers it."""
        if follow or self.is_on_server:  # A link may lead to a server.
            fresh.refresh(self.relative(path), self.top.fd, follow_symlinks=follow)
        return os.stat(self.relative(path), dir_fd=self.top.fd, follow_symlinks=follow)

    def full_path(self, path: bytes) -> bytes:
        return os.path.join(self.real_path, path) if path else self.real_path

    def changed(self, entry: Entry, how: str = "changed") -> Changed:
        message = f"{self.describe(entry.path)} {how} while it was being copied"
        hint = "copy it when nothing is writing to it"
        return Changed(message, hint, path=os.fsdecode(self.full_path(entry.path)))

    def relative(self, path: bytes) -> bytes:
        return path or self._name

    def describe(self, path: bytes) -> str:
        return os.path.join(self.path, os.fsdecode(path)) if path else self.path

    def is_below(self, link: bytes) -> bool:
        """Whether the whole tree lies in the directory that one of its links leads to."""
        return self.real_path.startswith(os.path.join(os.path.realpath(self.full_path(link)), b""))

    def open(self, entry: Entry) -> Handle:
        # Where times are whole seconds, a write within the second of the last one leaves no trace. So that
        # second must be over before the file is read.
        if entry.ctime_ns % SECOND == 0:
            left = entry.ctime_ns + _SETTLED - time.time_ns()
            if 0 < left < _SKEW:
                time.sleep(left / SECOND)
        with contextlib.suppress(OSError):
            file = self._open(entry)
            if not self.is_on_server or is_as_listed(entry, os.fstat(file.fd)):
                return file
        # Another node made the listing. This one may remember the file, or a name on the way, as it once was.
        fresh.refresh_way_to(self.full_path(entry.path))
        try:
            return self._open(entry)
        except OSError as error:
            raise self.failure(entry, error) from None

    def _open(self, entry: Entry) -> Handle:
        return Handle(os.open(self.relative(entry.path), self._flags, dir_fd=self.top.fd))

    def failure(self, entry: Entry, error: OSError) -> ScratchError:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return self.changed(entry, "vanished")
        return ScratchError(f"cannot read {self.describe(entry.path)}: {explain(error)}")

    def check(self, entry: Entry, file: Handle, complete: bool = True) -> None:
        """Call this after every read, so that a copy never mixes two versions of a file."""
        # Opening a file asks the server too, and a small one is read at once.
        if self.is_on_server and entry.size > _SMALL_BATCH:
            fresh.refresh(b"", file.fd)
        if not complete or not is_as_listed(entry, now := os.fstat(file.fd)):
            raise self.changed(entry)
        if now.st_ctime_ns != entry.ctime_ns:
            self.doubted.add(entry.number)

    def plan(self, spans: Iterable[Span], files: int, size: int) -> tuple[Iterator["Task"], parallel.Growing]:
        """Tasks for so many files and bytes, and the threads to give them."""
        workers, most = self.workers, parallel.MOST_WORKERS
        if size > files * _LARGE_MEAN:
            workers, most = max(workers, min(parallel.cpus(), 8)), _LARGE_WORKERS
        threads = parallel.Growing(workers, most)
        return self._tasks(spans, files, threads), threads

    def _tasks(self, spans: Iterable[Span], files: int, threads: parallel.Growing) -> Iterator["Task"]:
        batch: list[Span] = []
        weight = 0
        for span in spans:
            if span.entry.size > _SMALL_BATCH:
                yield from self._blocks(span)
                continue
            batch.append(span)
            weight += span.entry.size + len(span.entry.path)
            if weight >= _SMALL_BATCH or len(batch) > min(_FILES_IN_BATCH - 1, files // (4 * threads.count)):
                yield Task(batch, self.open)
                batch, weight = [], 0
        if batch:
            yield Task(batch, self.open)

    def _blocks(self, span: Span) -> Iterator["Task"]:
        entry, start, end = span
        opened: list[Handle] = []
        lock = threading.Lock()

        def open_once(entry: Entry) -> Handle:
            with lock:
                if not opened:
                    opened.append(self.open(entry))
            return opened[0]

        while start < end:
            stop = start + BLOCK
            if entry.size - entry.stored > _MANY_HOLES:
                try:
                    stop = max(stop, holes.next_data(open_once(entry), start, end))
                except ScratchError:  # The task will meet this too, and report it.
                    stop = end
            yield Task([Span(entry, start, min(stop, end))], open_once)
            start = stop

    def pieces(self, span: Span, file: Handle) -> Batch:
        entry, batch, complete = span.entry, [], True
        try:
            for offset, length, is_hole in _runs(span, file):
                data = b"" if is_hole else read_at(file, offset, min(length, BLOCK))
                complete = complete and (is_hole or len(data) == length)
                if entry.stored < entry.size and holes.is_zeros(data):  # NFSv3 cannot say where holes are.
                    data = b""
                batch.append(Piece(entry, offset, length, data))
            self.check(entry, file, complete)
        except OSError as error:
            raise self.failure(entry, error) from None
        return batch

    def batch(self, task: "Task") -> Batch:
        return [piece for span in task.spans for piece in self.pieces(span, task.open(span.entry))]

    def read(self, spans: Iterable[Span], files: int, size: int) -> Iterator[Batch]:
        # glibc gives a freed block back to the kernel, and each page of the next one then costs a fault,
        # unless it has seen a larger block freed. See M_MMAP_THRESHOLD in mallopt(3).
        bytes(16 * BLOCK)
        return parallel.ordered(self.batch, *self.plan(spans, files, size))


class Task(NamedTuple):
    """One thread's next work: a few small files, or a block of a large one."""

    spans: list[Span]
    open: Callable[[Entry], Handle]


def _runs(span: Span, file: Handle) -> list[tuple[int, int, bool]]:
    """As `holes.runs`, but the filesystem is not asked about a file that was listed with no holes."""
    entry, start, end = span
    if entry.stored >= entry.size:
        return [(start, end - start, False)]
    return list(holes.runs(file, start, end))


def read_at(file: Handle, offset: int, length: int) -> bytes:
    """Fewer bytes only at the file's end."""
    data = os.pread(file.fd, length, offset) if length else b""
    while len(data) < length and (more := os.pread(file.fd, length - len(data), offset + len(data))):
        data += more
    page_cache.read(file.fd, offset, len(data))
    return data
