"""Writes a pack: some members of a tar archive, compressed on their own.

Packs that are joined end to end are one archive, as gzip and zstd both allow. Only the last has an end mark.
"""

import functools
import os
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import zstandard

from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import holes
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.reader import SECOND
from slurm_scratch.staging.save.formats import Entry

Blocks = Iterable[tuple[int, bytes]]
# The offset and length of each stretch of a file that is not a hole.
Runs = list[tuple[int, int]]

_TAR_BLOCK, _PAGE, _BUFFER = tarfile.BLOCKSIZE, 4096, 2 * BLOCK
# zlib's `wbits` for the largest window, with gzip's header and checksum.
_GZIP = 16 + zlib.MAX_WBITS
_TYPES = {FILE: tarfile.REGTYPE, DIRECTORY: tarfile.DIRTYPE, SYMLINK: tarfile.SYMTYPE}
# What a plain header can hold.
_LONGEST_NAME, _LARGEST, _LARGEST_ID = 99, 8**11, 8**7


class _Plain:
    compress = bytes

    def flush(self) -> bytes:
        return b""


def _compressor(archive: str) -> Any:
    if archive.lower().endswith(".zst"):
        # Small jobs leave little for the threads to do once the last file has been read.
        options = {"write_checksum": True, "threads": min(4, parallel.cpus()), "job_size": _BUFFER}
        parameters = zstandard.ZstdCompressionParameters.from_level(3, **options)
        return zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return zlib.compressobj(wbits=_GZIP) if archive.lower().endswith("gz") else _Plain()


class Pack:
    """`archive` is the name whose ending says how to compress. Another thread compresses and writes."""

    def __init__(self, archive: str, write: Callable[[bytes], object]) -> None:
        self._compressor, self._write = _compressor(archive), write
        self._pieces, self._buffered = list[bytes](), 0
        self._flushing: threading.Thread | None = None
        self._failure: Exception | None = None
        self._member = tarfile.TarInfo()
        self._member.uid, self._member.gid = os.getuid(), os.getgid()
        # For each file with several names: the first of them.
        self._firsts: dict[int, bytes] = {}

    def _put(self, data: bytes) -> None:
        self._pieces.append(data)
        self._buffered += len(data)
        if self._buffered >= _BUFFER:
            self._flush()

    def _flush(self) -> None:
        def write(pieces: list[bytes]) -> None:
            try:
                self._write(self._compressor.compress(b"".join(pieces)))
            except Exception as error:
                self._failure = error

        self.await_flush()
        self._flushing = parallel.spawn(write, self._pieces)
        self._pieces, self._buffered = [], 0

    def await_flush(self) -> None:
        if self._flushing:
            self._flushing.join()
        try:
            if self._failure:
                raise self._failure
        finally:  # A cycle would keep the file open, and so DEST full.
            self._failure = None

    def add_link(self, name: bytes, entry: Entry) -> bool:
        """Adds a hard link and returns True, if this pack has the entry's file under another name."""
        first = self._firsts.setdefault(entry.inode, name) if entry.has_other_names else name
        if first != name:
            self._header(name, entry, tarfile.LNKTYPE, 0, first)
        return first != name

    def forget_links(self) -> None:
        """Call this before adding another node's files, whose inodes are its own."""
        self._firsts.clear()

    def add(self, name: bytes, entry: Entry, blocks: Blocks = (), runs: Runs | None = None) -> None:
        """`blocks` must cover `runs`, or without those the whole file."""
        size = entry.size if entry.kind == FILE else 0
        if runs is None:
            self._header(name, entry, _TYPES[entry.kind], size, entry.link)
            for _, data in blocks:
                self._put(data)
        else:
            size = self._sparse_header(name, entry, runs)
            for data in _stretches(blocks, runs):
                self._put(data)
        self._put(bytes(-size % _TAR_BLOCK))

    def _sparse_header(self, name: bytes, entry: Entry, runs: Runs) -> int:
        """GNU's format 1.0, in which a map of the runs comes before the data. Returns the size of both."""
        numbers = [len(runs) + 1, *(number for run in runs for number in run), entry.size, 0]
        text = "".join(f"{number}\n" for number in numbers).encode()
        text += bytes(-len(text) % _TAR_BLOCK)
        size = len(text) + sum(length for _, length in runs)
        fields = {"major": "1", "minor": "0", "name": os.fsdecode(_spelt(name)), "realsize": str(entry.size)}
        sparse = {f"GNU.sparse.{field}": value for field, value in fields.items()}
        self._header(b"GNUSparseFile.0/file", entry, tarfile.REGTYPE, size, b"", sparse)
        self._put(text)
        return size

    def _header(
        self,
        name: bytes,
        entry: Entry,
        kind: bytes,
        size: int,
        link: bytes,
        more: dict[str, str] | None = None,
    ) -> None:
        member, name, link = self._member, _spelt(name), _spelt(link) if kind == tarfile.LNKTYPE else link
        member.name, member.linkname, member.type = os.fsdecode(name), os.fsdecode(link), kind
        member.mode, member.size, member.mtime = entry.mode, size, entry.mtime // SECOND
        whole, part = divmod(abs(entry.mtime), SECOND)
        time = f"{'-' if entry.mtime < 0 else ''}{whole}.{part:09}"
        is_plain = (name + link).isascii() and max(len(name), len(link)) <= _LONGEST_NAME
        fits = size < _LARGEST and 0 <= member.mtime < _LARGEST and max(member.uid, member.gid) < _LARGEST_ID
        if is_plain and fits and not more:
            # The library would make the extended header anew, which takes twice as long as all else.
            self._put(_time_header(len(time)).replace(b"T" * len(time), time.encode()) if part else b"")
            self._put(member.tobuf(tarfile.USTAR_FORMAT))
        else:
            member.pax_headers = {"mtime": time, **(more or {})}
            self._put(member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))

    def finish(self, is_last: bool) -> None:
        self._put(bytes(2 * _TAR_BLOCK if is_last else 0))
        self._flush()
        self.await_flush()
        self._write(self._compressor.flush())


def _spelt(name: bytes) -> bytes:
    """bsdtar would take the a: of a:b for a drive, and drop it."""
    return b"./" + name if name[1:2] == b":" else name


@functools.cache
def _time_header(length: int) -> bytes:
    """An extended header whose mtime is so many Ts. A header's checksum does not cover its fields."""
    member = tarfile.TarInfo()
    member.pax_headers = {"mtime": "T" * length}
    return member.tobuf(tarfile.PAX_FORMAT)[:-_TAR_BLOCK]


def runs_in(blocks: Blocks) -> Runs:
    runs: Runs = []
    for offset, data in blocks:
        for at in range(0, len(data), _PAGE):
            if not holes.is_zeros(page := data[at : at + _PAGE]):
                start, length = runs.pop() if runs and sum(runs[-1]) == offset + at else (offset + at, 0)
                runs.append((start, length + len(page)))
    return runs


def _stretches(blocks: Blocks, runs: Runs) -> Iterator[bytes]:
    waiting = runs[::-1]
    for offset, data in blocks:
        while waiting and waiting[-1][0] < offset + len(data):
            start, length = waiting.pop()
            yield (some := data[start - offset : start - offset + length])
            if len(some) < length:
                waiting.append((start + len(some), length - len(some)))
                break
