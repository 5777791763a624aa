"""Copies files from a tree to a destination on one node, and tells whether a copy is up to date."""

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
from slurm_scratch.staging.files.reader import SECOND, Span, Task, Tree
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
    """Of a file's contents, whether its zeros are stored or are holes."""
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
        parallel.for_each(
            self._run, *self._source.plan(reader.whole(entries), files, size, self._source.workers)
        )

    def _run(self, task: Task) -> None:
        for span in task.spans:
            self._copy(span, task.open(span.entry))
        done = sum(span.end - span.start for span in task.spans)
        files = sum(span.end == span.entry.size for span in task.spans)
        self._meter.advance(done, self._source.describe(task.spans[-1].entry.path), files)

    def _copy(self, span: Span, file: Handle) -> None:
        entry = span.entry
        if self._in_kernel and entry.stored == entry.size >= BLOCK:
            try:
                with self._meter.waiting_for("source"), self._meter.waiting_for("disk"):
                    self._destination.fill(
                        entry, span.end - span.start, lambda fd: self._splice(span, file, fd)
                    )
                return
            except _NotInKernel:
                self._in_kernel = False
        with self._meter.waiting_for("source"):
            pieces = self._source.pieces(span, file)
        with self._meter.waiting_for("disk"):
            for piece in pieces:
                self._destination.write(piece)

    def _splice(self, span: Span, file: Handle, fd: int) -> None:
        """The kernel shares the blocks where it can, and has a file server copy them itself."""
        entry, start, end = span
        try:
            while start < end and (copied := os.copy_file_range(file.fd, fd, end - start, start, start)):
                start += copied
        # If it is a real fault, plain reads and writes will say on which side. A Python that was built
        # for an old C library, as conda's are, lacks the call.
        except (OSError, AttributeError):
            raise _NotInKernel from None
        if start < end:
            raise _NotInKernel
        self._source.check(entry, file)
        page_cache.read(file.fd, span.start, end - span.start)
        page_cache.written(fd, span.start, end - span.start)


class _NotInKernel(Exception):
    pass
