"""A list of byte strings that may be too long for a small job's memory."""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from slurm_scratch.staging.files import descriptors
from slurm_scratch.units import MiB

_IN_MEMORY = 3 * MiB
_LENGTH = struct.Struct("<I")
_LARGEST = 16 * MiB


class _InFile(NamedTuple):
    offset: int
    length: int


class Chunks:
    """Past a few MiB, chunks go to a temporary file for as long as that has room."""

    def __init__(self) -> None:
        self._chunks: list[bytes | _InFile] = []
        self._size = 0
        self._file: IO[bytes] | None = None

    def append(self, chunk: bytes) -> None:
        place = self._spill(chunk) if self._size > _IN_MEMORY else None
        self._chunks.append(place or chunk)
        self._size += len(chunk)

    def _spill(self, chunk: bytes) -> _InFile | None:
        import tempfile

        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            descriptors.write_all(self._file.fileno(), chunk, self._size)
        except OSError:
            return None
        return _InFile(self._size, len(chunk))

    def extend(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Returns a reader of these chunks alone."""
        first = len(self._chunks)
        for chunk in chunks:
            self.append(chunk)
        return self._read(self._chunks[first:])

    def each(self, backwards: bool = False) -> Iterator[bytes]:
        return self._read(reversed(self._chunks) if backwards else self._chunks)

    def _read(self, chunks: Iterable[bytes | _InFile]) -> Iterator[bytes]:
        for chunk in chunks:
            if isinstance(chunk, bytes):
                yield chunk
            elif self._file:
                yield os.pread(self._file.fileno(), chunk.length, chunk.offset)


def write(file: IO[bytes], chunks: Iterator[bytes]) -> None:
    for chunk in chunks:
        file.write(_LENGTH.pack(len(chunk)) + chunk)
    file.write(_LENGTH.pack(0))


def read(file: IO[bytes]) -> Iterator[bytes]:
    """Raises ValueError for a file that is cut short."""
    while len(head := file.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(head)
        if not length:
            return
        if length > _LARGEST or len(chunk := file.read(length)) < length:
            break
        yield chunk
    raise ValueError("it is cut short")
