"""Lists of rows that hold millions in little memory, and the files in which they are stored."""

import contextlib
import functools
import glob
import heapq
import itertools
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Generic, TypeVar

import msgspec
import zstandard

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import chunks, sorting
from slurm_scratch.staging.save.formats import FORMAT, Action, Change, Entry

T = TypeVar("T")
U = TypeVar("U")

_ROWS_IN_CHUNK = 512
_LONGEST_HEADER = 1 << 24
_DAMAGED = (
    ValueError,
    KeyError,
    TypeError,
    zlib.error,
    struct.error,
    msgspec.MsgspecError,
    zstandard.ZstdError,
)


@functools.cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(list[kind])


class Spool(Generic[T]):
    """A list that is only added to and gone through. A row must not be changed once it has been added."""

    def __init__(self, kind: type[T], rows: Iterable[T] = ()) -> None:
        self._kind, self._chunks, self._sealed = kind, chunks.Chunks(), 0
        self._last: list[T] = []
        for batch in parallel.batched(rows, _ROWS_IN_CHUNK):
            self._seal()
            self._last = batch

    def add(self, row: T) -> None:
        if len(self._last) >= _ROWS_IN_CHUNK:
            self._seal()
        self._last.append(row)

    def _seal(self) -> None:
        if self._last:
            self._chunks.append(_pack(self._last))
            self._sealed, self._last = self._sealed + len(self._last), []

    def __len__(self) -> int:
        return self._sealed + len(self._last)

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(unpack(self._kind, self._chunks.each()), self._last)

    def __reversed__(self) -> Iterator[T]:
        yield from reversed(self._last)
        for chunk in self._chunks.each(backwards=True):
            yield from reversed(list(unpack(self._kind, [chunk])))

    def packed(self) -> Iterator[bytes]:
        """The rows in the form that `unpack` takes, for a file or another node."""
        yield from self._chunks.each()
        if self._last:
            yield _pack(self._last)


def _pack(rows: list[Any]) -> bytes:
    packed = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(msgspec.msgpack.encode(rows))
    # A copy, because zstandard's result keeps all the memory that the worst case would have needed.
    return bytes(memoryview(packed))


def unpack(kind: type[T], packed: Iterable[bytes]) -> Iterator[T]:
    decoder = _decoder(kind)  # type: ignore[arg-type]
    return itertools.chain.from_iterable(map(decoder.decode, map(zstandard.decompress, packed)))


def in_order(kind: type[T], rows: Iterable[T], by: Callable[[T], Any]) -> Iterator[T]:
    return sorting.in_order(rows, by, _pack, lambda chunk: unpack(kind, [chunk]))


def order(path: bytes) -> bytes:
    """The key of a listing's order, in which all that a directory holds comes straight after it."""
    return path.replace(b"/", b"\0")


def joined(
    these: Iterable[tuple[bytes, T]], those: Iterable[tuple[bytes, U]]
) -> Iterator[tuple[T | None, U | None]]:
    """What each of two listings has for each path. Both come as pairs of a path and a row."""
    others = iter(those)
    other = next(others, None)
    for path, row in these:
        while other and other[0] != path and order(other[0]) < order(path):
            yield None, other[1]
            other = next(others, None)
        if other and other[0] == path:
            yield row, other[1]
            other = next(others, None)
        else:
            yield row, None
    while other:
        yield None, other[1]
        other = next(others, None)


def by_path(entries: Iterable[Entry]) -> Iterator[tuple[bytes, Entry]]:
    return ((entry.path, entry) for entry in entries)


def changes_by_path(changes: Iterable[Change]) -> Iterator[tuple[bytes, list[Change]]]:
    """Where one kind replaces another, a path has two changes, and the last says what PATH holds."""
    return ((path, list(group)) for path, group in itertools.groupby(changes, lambda each: each.entry.path))


def merged_by_path(*listings: Iterable[Change]) -> Iterator[Change]:
    """Of two changes to one path, a removal comes first."""
    return heapq.merge(*listings, key=change_order)


def change_order(change: Change) -> tuple[bytes, bool]:
    return order(change.entry.path), change.action is not Action.REMOVE


def write(path: str, header: msgspec.Struct, rows: Spool[Any] | None = None, *, durable: bool = True) -> None:
    """Writes a line of JSON, then the rows. The file appears whole or not at all."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary, "xb") as file:
            # msgspec's own JSON cannot hold a name that is not UTF-8.
            file.write(json.dumps({"format": FORMAT, **msgspec.to_builtins(header)}).encode() + b"\n")
            chunks.write(file, rows.packed() if rows else iter(()))
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.rename(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def remove_temporaries(path: str) -> None:
    """Removes what a killed `write` has left. No one else may be writing the same file."""
    for temporary in glob.glob(f"{glob.escape(path)}.{'[0-9a-f]' * 8}.tmp"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
    """A stored file's header, and the file itself, which is at its rows."""
    with open(path, "rb") as file:
        try:
            header = json.loads(file.readline(_LONGEST_HEADER))
            if header["format"] > FORMAT:
                raise ScratchError(f"a later version of slurm-scratch wrote {path}", "use that version")
            yield header, file
        except _DAMAGED:
            hint = "delete it; the results beside it are plain files"
            raise ScratchError(f"{path} is damaged", hint) from None


def read_header(path: str, kind: type[T]) -> T:
    with opened(path) as (header, _):
        return msgspec.convert(header, kind)


def read_rows(path: str, kind: type[T]) -> Iterator[T]:
    with opened(path) as (_, file):
        yield from unpack(kind, chunks.read(file))
