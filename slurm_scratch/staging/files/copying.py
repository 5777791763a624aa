"""Copies files from a tree to a destination on one node, and tells whether a copy is up to date."""

import contextlib
import os
import stat
from collections.abc import Iterable

import xxhash

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import holes, page_cache, reader
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import Entry, ObjectVersion
from slurm_scratch.staging.files.reader import SECOND, Task, Tree
from slurm_scratch.staging.files.writer import Destination


def is_current(entry: Entry, copy: os.stat_result | None) -> bool:
    """Whether `copy` is sure to have the entry's contents."""
    if not copy or not stat.S_ISREG(copy.st_mode) or copy.st_size != entry.size:
        return False
    # A program can set an mtime back, but not a ctime: the copy must be younger than the last change.
    # Lustre keeps whole seconds, so there that change may have been up to a second later than it says.
    # So does S3, but an object has a version to go by.
    is_exact = entry.ctime_ns % SECOND or isinstance(entry.detail, ObjectVersion)
    changed = entry.ctime_ns if is_exact else entry.ctime_ns + SECOND
    if copy.st_mtime_ns == entry.mtime_ns and copy.st_ctime_ns % SECOND:
        return copy.st_ctime_ns > changed
    if copy.st_mtime_ns == entry.mtime_ns - entry.mtime_ns % SECOND:
        return copy.st_ctime_ns > entry.ctime_ns + SECOND
    return False


def digest(file: Handle, size: int, meter: Meter) -> str:
    """Hashes a file's contents. Stored zeros give the same digest as holes."""
    hashed, offset = xxhash.xxh3_128(), 0
    while offset < size and (offset := holes.next_data(file, offset, size)) < size:
        offset -= offset % BLOCK
        if not holes.is_zeros(data := reader.read_at(file, offset, BLOCK)):
            hashed.update(b"%d " % offset + data)
        offset += BLOCK
        meter.advance(0)
    return hashed.hexdigest()


class Copier:
    def __init__(self, source: Tree, destination: Destination, meter: Meter) -> None:
        self._source, self._destination, self._meter = source, destination, meter
        self._in_kernel = True

    def copy(self, entries: Iterable[Entry], files: int, size: int) -> None:
        tasks, threads = self._source.plan(reader.whole(entries), files, size)
        parallel.for_each(self._run, tasks, threads)

    def _run(self, task: Task) -> None:
        last = task.spans[-1].entry
        is_large_and_dense = last.size >= BLOCK and last.stored == last.size
        if not (is_large_and_dense and self._splice(task)):
            with self._meter.waiting_for("source"):
                batch = self._source.batch(task)
            with self._meter.waiting_for("disk"):
                for piece in batch:
                    self._destination.write(piece)
        done = sum(span.end - span.start for span in task.spans)
        files = sum(span.end == span.entry.size for span in task.spans)
        self._meter.advance(done, self._source.describe(last.path), files)

    def _splice(self, task: Task) -> bool:
        """Has the kernel copy one block, or share it with the source. False if it cannot."""
        if not self._in_kernel:
            return False
        ((entry, start, end),) = task.spans
        source, length = task.open(entry), end - start
        with (
            contextlib.suppress(_NotInKernel),
            self._meter.waiting_for("source"),
            self._meter.waiting_for("disk"),
            self._destination.filling(entry, length) as copy,
        ):
            _copy_range(source, copy.file, start, end)
            self._source.check(entry, source)
            page_cache.read(source.fd, start, length)
            page_cache.written(copy.file.fd, start, length)
            return True
        self._in_kernel = False
        return False


class _NotInKernel(Exception):
    pass


def _copy_range(source: Handle, copy: Handle, start: int, end: int) -> None:
    # If it is a real fault, plain reads and writes will say on which side. A Python that was built
    # for an old C library, as conda's are, lacks the call.
    with contextlib.suppress(OSError, AttributeError):
        while start < end and (copied := os.copy_file_range(source.fd, copy.fd, end - start, start, start)):
            start += copied
    if start < end:
        raise _NotInKernel
