"""One version of one file on a node: its blocks, and digests that tell whether it has only grown."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator

import xxhash

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors, holes
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.stage_out.rows import CHANGED, DATABASE, SPARSE, Row

# How an SQLite database begins, and the endings of the files that it keeps beside itself.
SQLITE, SIDECARS = b"SQLite format 3\0", (b"-wal", b"-shm", b"-journal")
_MASK = (1 << 64) - 1
_EMPTY = 1


class Unreadable(ScratchError):
    """The fault is on the node, and not at DEST."""


def _add(digest: int, offset: int, data: bytes) -> int:
    """A digest is a sum over the blocks, in which zeros count for as little as holes."""
    return digest if holes.is_zeros(data) else (digest + xxhash.xxh3_64_intdigest(data, offset)) & _MASK


def database_of(path: bytes) -> bytes:
    return path.rpartition(b"-")[0] if path.endswith(SIDECARS) else path


def is_journal(path: bytes) -> bool:
    """Whether it is the name of a journal of an SQLite database that is there. A new one may be empty."""
    if path.endswith(SIDECARS) and os.path.isfile(database_of(path)):
        with contextlib.suppress(OSError), open(database_of(path), "rb") as database:
            return SQLITE.startswith(database.read(len(SQLITE)))
    return False


def block_start(offset: int) -> int:
    return offset - offset % BLOCK


class Contents:
    """The first `row.size` bytes of a file. Being open, it outlives its name."""

    def __init__(self, row: Row, path: bytes, label: str, meter: Meter) -> None:
        self.row, self._path, self._label, self._meter = row, path, label, meter
        # The digests of its beginnings, by their lengths.
        self._digests = {0: _EMPTY}
        self._base, self._is_copy = 0, False
        try:  # O_NONBLOCK, since a file may have become a FIFO.
            self._file = Handle(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW))
        except OSError as error:
            raise self._failure(error) from None
        # If so, its times say nothing, and it is judged by the first digest that was taken.
        self.may_grow = False

    def _failure(self, error: OSError) -> ScratchError:
        if error.errno in (errno.ENOENT, errno.ESTALE, errno.ELOOP, errno.ENOTDIR):
            return Changed(f"{self._label} vanished while it was being copied")
        return Unreadable(f"cannot read {self._label}: {explain(error)}")

    def changed(self) -> Changed:
        return Changed(
            f"{self._label} changed while it was being copied", "copy it when nothing is writing to it"
        )

    def _read(self, start: int) -> Iterator[tuple[int, bytes]]:
        size, is_sparse = self.row.size, self.row.flags & SPARSE and not self._is_copy
        try:
            while start < size:
                if is_sparse and (start := block_start(holes.next_data(self._file, start, size))) == size:
                    break
                length = min(BLOCK, size - start)
                with self._meter.waiting_for("source"):
                    data = os.pread(self._file.fd, length, self._base + start)
                    while len(data) < length:
                        more = os.pread(self._file.fd, length - len(data), self._base + start + len(data))
                        if not more:
                            raise self.changed()
                        data += more
                yield start, data
                self._meter.advance(0)
                start += length
        except OSError as error:
            raise self._failure(error) from None

    def check(self) -> None:
        """Raises unless the file is what was listed."""
        if self._is_copy:
            return
        now, row = os.fstat(self._file.fd), self.row
        if (now.st_ino ^ row.inode) & ((1 << 40) - 1) or now.st_size < row.size:
            raise self.changed()
        looks_the_same = (now.st_size, now.st_mtime_ns) == (row.size, row.mtime)
        if self.may_grow or (looks_the_same and now.st_ctime_ns == row.ctime):
            return
        # Losing its name moves a file's ctime. So does a rewrite whose mtime was then set back.
        has_name = os.path.exists(self._path) and os.path.samestat(os.stat(self._path), now)
        if has_name or not looks_the_same:
            raise self.changed()

    def blocks(self, start: int = 0, marks: Iterable[int] = ()) -> Iterator[tuple[int, bytes]]:
        """All but the holes, from a block's start whose digest is known. It raises at the end if they were
        not of this version. Afterwards the digests at `marks`, and of it all, are known."""
        digest, size = self._digests[start], self.row.size
        wanted = sorted({size, *(mark for mark in marks if start < mark < size)}, reverse=True)
        found = {}
        for offset, data in self._read(start):
            while wanted and wanted[-1] < offset + len(data):
                mark = wanted.pop()
                found[mark] = _add(digest, offset, data[: max(0, mark - offset)])
            digest = _add(digest, offset, data)
            yield offset, data
        self.check()
        for mark, value in (found | dict.fromkeys(wanted, digest)).items():
            if self._digests.setdefault(mark, value) != value:
                raise self.changed()

    def digest(self, length: int | None = None, also: Iterable[int] = ()) -> int:
        length = self.row.size if length is None else length
        if length not in self._digests:
            for _ in self.blocks(marks=[length, block_start(length), *also]):
                pass
        return self._digests[length]

    def database_flag(self) -> int:
        with contextlib.suppress(OSError):
            return DATABASE * (os.pread(self._file.fd, min(self.row.size, len(SQLITE)), self._base) == SQLITE)
        return 0

    def copy_to(self, spool: Handle, base: int, marks: Iterable[int]) -> None:
        """From now on, read a copy that nothing else writes to."""
        for offset, data in self.blocks(marks=marks):
            descriptors.write_all(spool.fd, data, base + offset)
        os.ftruncate(spool.fd, base + self.row.size)
        self._file, self._base, self._is_copy = spool, base, True

    def is_at(self, path: bytes) -> bool:
        """Whether another file, of the same size, has these contents."""
        try:
            other = Contents(self.row, path, "", self._meter)
            digest = _EMPTY
            for offset, data in other._read(0):
                if not offset and data[:4096] != os.pread(self._file.fd, min(4096, len(data)), self._base):
                    return False
                digest = _add(digest, offset, data)
        except (ScratchError, OSError):
            return False
        return digest == self.digest()


def digest_of(path: bytes, meter: Meter) -> int:
    """0 if it cannot be read."""
    try:
        found = os.lstat(path)
        times = found.st_mtime_ns, found.st_ctime_ns
        flags = SPARSE * (found.st_blocks * 512 < found.st_size)
        row = Row(b"", b"", b"", FILE, CHANGED, flags, 0, found.st_size, *times, found.st_ino)
        return Contents(row, path, "", meter).digest()
    except (ScratchError, OSError):
        return 0
