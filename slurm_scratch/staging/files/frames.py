"""Pieces of files, and the checksummed frames in which they travel between nodes.

The node that reads a piece makes its frame, and every node that writes it checks that same frame.
"""

import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files import manifest
from slurm_scratch.staging.files.manifest import Entry, Manifest
from slurm_scratch.units import MiB

# The most data that a source puts in one batch of pieces.
BLOCK = MiB
MAX_FRAME = 16 * MiB

# The sizes of the table and of the data, the last rank that the frame is for, and a checksum of them all.
_HEADER = struct.Struct("<IIIQ")
_PIECE = struct.Struct("<QQI")
END = _HEADER.pack(0, 0, 0, 0)


class Piece(NamedTuple):
    entry: Entry
    offset: int
    length: int
    # Empty for a hole.
    data: bytes | memoryview


Batch = list[Piece]


class Frame(NamedTuple):
    # The header, and a table with a record for each piece.
    head: bytes
    # The pieces' data, end to end.
    data: bytes | memoryview
    last_rank: int


def _checksum(table: bytes, data: bytes | memoryview, last_rank: int) -> int:
    return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(table, last_rank))


def encode(batch: Batch, last_rank: int = 0) -> Frame:
    records: list[bytes] = []
    for entry, offset, length, data in batch:
        records += manifest.pack(entry, entry.number), _PIECE.pack(offset, length, len(data))
    table = b"".join(records)
    data = batch[0].data if len(batch) == 1 else b"".join([piece.data for piece in batch])
    header = _HEADER.pack(len(table), len(data), last_rank, _checksum(table, data, last_rank))
    return Frame(header + table, data, last_rank)


def read_frames(
    read: Callable[[int], bytes], read_data: Callable[[int], memoryview] | None = None
) -> Iterator[Frame]:
    """Checked frames up to END. `read` returns as many bytes as it is asked for, if there are any left."""
    while (header := read(_HEADER.size)) != END:
        if len(header) < _HEADER.size:
            raise EOFError
        table_size, size, last_rank, checksum = _HEADER.unpack(header)
        if table_size + size > MAX_FRAME:
            raise ScratchError(f"refused a frame of {table_size + size:,} bytes")
        if len(table := read(table_size)) < table_size or len(data := (read_data or read)(size)) < size:
            raise EOFError
        if _checksum(table, data, last_rank) != checksum:
            hint = "try again; if it recurs, have this node's memory and network checked"
            raise ScratchError(f"a block of {_first_name(table)} arrived corrupted", hint)
        yield Frame(header + table, data, last_rank)


def _first_name(table: bytes) -> str:
    try:
        return os.fsdecode(manifest.unpack(table, 0)[0].path) or "the file"
    except ValueError:
        return "data"


def decode(frame: Frame) -> Batch:
    head, data = frame.head, memoryview(frame.data)
    batch, at, end = [], _HEADER.size, 0
    unpack, unpack_piece, step = manifest.unpack, _PIECE.unpack_from, _PIECE.size
    try:
        while at < len(head):
            entry, at = unpack(head, at)
            offset, length, size = unpack_piece(head, at)
            at, end = at + step, end + size
            if end > len(data) or size not in (0, length) or offset + length > entry.size:
                raise ValueError(f"a piece of {os.fsdecode(entry.path)} is out of bounds")
            batch.append(tuple.__new__(Piece, (entry, offset, length, data[end - size : end])))
    except (ValueError, struct.error) as error:
        raise ScratchError(f"refused a frame: {error}") from None
    return batch


def manifest_batches(listing: Manifest) -> Iterator[Batch]:
    """A manifest travels as data does. Its receiver must take the batches in order."""
    for chunk in listing.chunks():
        entry = Entry(0, manifest.CHUNK, 0, len(chunk), 0, 0, 0, manifest.EVERY_NODE, b"")
        yield [Piece(entry, 0, len(chunk), chunk)]
