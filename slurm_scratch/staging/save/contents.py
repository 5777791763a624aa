"""One version of one file on a node: its blocks, and digests that tell whether it has only grown."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator, Sequence

import xxhash

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import acl, descriptors, holes
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.files.origins import inode_of
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.save.formats import Entry

# The digest of no bytes. 0 stands for one that is not known.
EMPTY = 1
_MASK = (1 << 64) - 1
# See ioctl_ficlone(2).
_FICLONE = 0x40049409
# O_NONBLOCK, since a file may have become a FIFO.
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW
_SAMPLE = 4096


class Unreadable(ScratchError):
    """The fault is on the node, and not at DEST."""


def add(digest: int, offset: int, data: bytes, sign: int = 1) -> int:
    """A digest is a sum over the blocks, in which zeros count for as little as holes."""
    return (
        digest if holes.is_zeros(data) else (digest + sign * xxhash.xxh3_64_intdigest(data, offset)) & _MASK
    )


def block_start(offset: int) -> int:
    return offset - offset % BLOCK


class Contents:
    """The first `entry.size` bytes of a file, which is kept open and so can be read after its removal.

    The file's times show that it has not changed. If it `may_grow`, `entry.digest` shows that instead."""

    def __init__(self, entry: Entry, path: bytes, label: str, meter: Meter, may_grow: bool = False) -> None:
        self.entry, self._path, self._label, self._meter = entry, path, label, meter
        self.may_grow, self._is_copy = may_grow, False
        self._plain_mode: int | None = None
        # The digests of its beginnings, by their lengths.
        self._digests = {0: EMPTY}
        try:
            self.file = Handle(os.open(path, _READ))
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> ScratchError:
        if error.errno in (errno.ENOENT, errno.ESTALE, errno.ELOOP, errno.ENOTDIR):
            return Changed(f"{self._label} vanished while it was being copied")
        return Unreadable(f"cannot read {self._label}: {explain(error)}")

    def changed(self) -> Changed:
        hint = "copy it when nothing is writing to it"
        return Changed(f"{self._label} changed while it was being copied", hint)

    def read(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yields each block that is not a hole, without checking that the file is unchanged."""
        size = self.entry.size
        try:
            while start < size:
                if self.entry.is_sparse:
                    if (start := holes.next_data(self.file, start, size)) == size:
                        break
                    start = block_start(start)
                length = min(BLOCK, size - start)
                with self._meter.waiting_for("source"):
                    data = os.pread(self.file.fd, length, start)
                    while len(data) < length:
                        if not (more := os.pread(self.file.fd, length - len(data), start + len(data))):
                            raise self.changed()
                        data += more
                yield start, data
                if (start := start + length) < size:
                    self._meter.advance(0)
        except OSError as error:
            raise self._failure(error) from None

    def check(self) -> None:
        """Raises unless the file is what was listed."""
        now, entry = os.fstat(self.file.fd), self.entry
        if now.st_size < entry.size or not (self._is_copy or inode_of(now) == entry.inode):
            raise self.changed()
        looks_the_same = (now.st_size, now.st_mtime_ns) == (entry.size, entry.mtime)
        if self._is_copy or self.may_grow or (looks_the_same and now.st_ctime_ns == entry.ctime):
            return
        # Losing its name moves a file's ctime. So does a rewrite whose mtime was then set back.
        has_name = os.path.exists(self._path) and os.path.samestat(os.stat(self._path), now)
        if has_name or not looks_the_same:
            raise self.changed()

    def blocks(self, start: int = 0, marks: Sequence[int] = ()) -> Iterator[tuple[int, bytes]]:
        """Yields the blocks from `start`, and raises at the end if they were not of this version.

        `start` must begin a block, and the digest up to there must be known. Afterwards the digests up to
        `marks`, and of the whole, are known."""
        digest, size = self._digests[start], self.entry.size
        wanted = sorted((mark for mark in marks if start < mark < size), reverse=True) if marks else []
        found = {}
        for offset, data in self.read(start):
            while wanted and wanted[-1] < offset + len(data):
                mark = wanted.pop()
                found[mark] = add(digest, offset, data[: max(0, mark - offset)])
            digest = add(digest, offset, data)
            yield offset, data
        self.check()
        if self.entry.digest not in (0, digest) or self._digests.get(size, digest) != digest:
            raise self.changed()
        self._digests[size] = digest
        if marks:
            self._digests |= found | dict.fromkeys(wanted, digest)

    def digest(self, length: int | None = None) -> int:
        length = self.entry.size if length is None else length
        if length not in self._digests:
            for _ in self.blocks(marks=[length, block_start(length)]):
                pass
        return self._digests[length]

    def start(self) -> bytes:
        with contextlib.suppress(OSError):
            return os.pread(self.file.fd, min(_SAMPLE, self.entry.size), 0)
        return b""

    def plain_mode(self) -> int:
        """The mode with which a copy that has no ACL gives no more access than the file does."""
        if self._plain_mode is None:
            self._plain_mode = self.entry.mode
            with contextlib.suppress(OSError):
                if self.entry.mode & 0o077 and (rules := acl.read(self.file.fd)):
                    self._plain_mode = acl.plain_mode(self.entry.mode, rules)
        return self._plain_mode

    def _read_from(self, copy: Handle) -> None:
        self.plain_mode()
        self.file, self._is_copy = copy, True

    def clone(self, copy: Handle) -> bool:
        """From now on, read a copy that shares the file's blocks. False if the filesystem has no such."""
        try:
            fcntl.ioctl(copy.fd, _FICLONE, self.file.fd)
        except OSError:
            return False
        self.check()
        self._read_from(copy)
        return True

    def copy_to(self, copy: Handle) -> None:
        """From now on, read a copy that nothing else writes to."""
        for offset, data in self.blocks():
            descriptors.write_all(copy.fd, data, offset)
        os.ftruncate(copy.fd, self.entry.size)
        self._read_from(copy)

    def begins_with(self, path: bytes, length: int) -> bool:
        """Whether another file, which has `length` bytes, is the same as so much of this one."""
        other = _any_file(path, self._meter)
        if not other or other.entry.size != length or not self.start().startswith(other.start()):
            return False
        return self.digest(length) == _digest_or_nothing(other)

    def is_at(self, path: bytes) -> bool:
        return self.begins_with(path, self.entry.size)


def _any_file(path: bytes, meter: Meter) -> Contents | None:
    try:
        contents = Contents(Entry(b"", FILE, 0, 0, 0, 0, 0), path, "", meter)
        # Only once a file is open does an NFS client know it as it is.
        found = os.fstat(contents.file.fd)
    except (ScratchError, OSError):
        return None
    contents.entry = Entry(b"", FILE, 0, found.st_size, found.st_mtime_ns, found.st_ctime_ns, inode_of(found))
    contents.entry.is_sparse = found.st_blocks * 512 < found.st_size
    return contents


def _digest_or_nothing(contents: Contents | None) -> int:
    with contextlib.suppress(ScratchError, OSError):
        return contents.digest() if contents else 0
    return 0


def digest_of(path: bytes, meter: Meter) -> int:
    """Returns 0 for a file that cannot be read."""
    return _digest_or_nothing(_any_file(path, meter))
