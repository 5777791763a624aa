"""The bytes of one archive, wherever it is kept."""

import abc
import os
import re
import threading
from collections.abc import Iterator, Sequence

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import Entry
from slurm_scratch.staging.files.reader import Tree, read_at
from slurm_scratch.staging.files.walk import Walk

Bytes = bytes | memoryview
_PART = r"(?i)\.(tar|tgz|zip|gz|xz|bz2|zst)[._-](part[._-]?)?([a-d][a-z]|a[a-z]{2,5}|\d+)\Z"


class Blob(abc.ABC):
    """Every read fails once the archive is no longer as `entry` describes it."""

    label: str
    name: str
    entry: Entry
    # The real path and the ctime of each file that holds the archive, if it is on disk.
    files: Sequence[tuple[str, int]] = ()
    # How much to ask for at a time, and how many such reads to keep in flight.
    read_size: int
    workers: int

    @abc.abstractmethod
    def read(self, start: int, end: int) -> Bytes: ...

    def blocks(self, start: int, end: int) -> Iterator[Bytes]:
        """Consecutive runs of at most BLOCK bytes."""
        starts = range(start, end, self.read_size)
        workers = min(self.workers, len(starts))
        for run in parallel.ordered(lambda at: self.read(at, min(at + self.read_size, end)), starts, workers):
            yield from split(run)

    def damaged(self, why: str) -> ScratchError:
        return ScratchError(f"{self.label} is damaged: {why}", "fetch it or make it again")

    def not_an_archive(self, kind: str | None = None) -> ScratchError:
        hint = "--extract takes zip, and tar that is plain or compressed with gzip, xz, bzip2 or zstd"
        if not kind and re.search(_PART, self.name):
            return self._lone_part()
        more = f" that --extract can read: it is {kind}" if kind else ""
        return ScratchError(f"{self.label} is not a tar or zip archive{more}", hint)

    def too_demanding(self) -> ScratchError:
        hint = "ask for more memory, or compress it with a smaller window"
        return ScratchError(f"there is not enough memory to decompress {self.label}", hint)

    def _lone_part(self) -> ScratchError:
        hint = "put all of its parts in one directory on disk, from the first on"
        return ScratchError(f"{self.label} seems to be one part of an archive, and not all of it", hint)

    def cut_short(self) -> ScratchError:
        if re.search(_PART, self.name):
            return self._lone_part()
        hint = "fetch it again, or wait until it is fully written"
        return ScratchError(f"{self.label} is truncated: it stops before the end of the archive", hint)


def split(data: Bytes) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[at : at + BLOCK] for at in range(0, len(view), BLOCK))


class FileBlob(Blob):
    read_size = BLOCK

    def __init__(self, path: str, listed: Entry | None = None) -> None:
        self.label, self.name = os.path.realpath(path), os.path.basename(path)
        self._tree = Tree(path)
        self.entry = listed or next(iter(Walk(self._tree)))
        self._file, self.files = self._tree.open(self.entry), [(self.label, self.entry.ctime_ns)]
        self.workers = min(self._tree.workers, 24)
        self._seen, self._looking = os.fstat(self._file.fd), threading.Lock()

    def read(self, start: int, end: int) -> bytes:
        try:
            data = read_at(self._file, start, end - start)
            self._tree.check(self.entry, self._file, len(data) == end - start)
            with self._looking:
                before, now = self._seen, os.fstat(self._file.fd)
                self._seen = now
        except OSError as error:
            raise self._tree.failure(self.entry, error) from None
        # There is no copy to compare with, so a new ctime is a change unless a hard link came or went.
        if now.st_ctime_ns != before.st_ctime_ns and now.st_nlink == before.st_nlink:
            raise self._tree.changed(self.entry)
        return data


class Cursor:
    """Takes any number of bytes at a time from consecutive blocks. Raises EOFError if there are too few."""

    def __init__(self, blocks: Iterator[Bytes]) -> None:
        self._blocks, self._block, self._at = blocks, memoryview(b""), 0
        self._passed = 0

    @property
    def position(self) -> int:
        return self._passed + self._at

    def has_more(self) -> bool:
        while self._at == len(self._block):
            if (block := next(self._blocks, None)) is None:
                return False
            self._passed, self._block, self._at = self.position, memoryview(block), 0
        return True

    def some(self, most: int) -> memoryview:
        """At least one byte, without a copy."""
        if self._at == len(self._block) and not self.has_more():
            raise EOFError
        view = self._block[self._at : self._at + most]
        self._at += len(view)
        return view

    def at_hand(self, size: int) -> memoryview | None:
        """That many bytes, without a copy, if they lie in one block."""
        if (end := self._at + size) > len(self._block):
            return None
        start, self._at = self._at, end
        return self._block[start:end]

    def take(self, size: int) -> bytes:
        view = self.at_hand(size)
        return b"".join(self.views(size)) if view is None else view.tobytes()

    def read(self, size: int) -> bytes:
        """As from a file: fewer bytes only at the end."""
        data = b""
        while len(data) < size and self.has_more():
            data += self.some(size - len(data))
        return data

    def peek(self, size: int) -> bytes:
        """What `read` would give, without moving on."""
        while len(self._block) - self._at < size and (block := next(self._blocks, None)) is not None:
            joined = b"".join((self._block[self._at :], block))
            self._passed, self._block, self._at = self.position, memoryview(joined), 0
        return self._block[self._at : self._at + size].tobytes()

    def skip(self, size: int) -> None:
        while size:
            size -= len(self.some(size))

    def views(self, size: int) -> Iterator[memoryview]:
        while size:
            yield (view := self.some(size))
            size -= len(view)
