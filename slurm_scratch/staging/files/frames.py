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

# The payload's length, the last rank that the frame is for, and a checksum of both.
_HEADER = struct.Struct("<IIQ")
_PIECE = struct.Struct("<QQI")
END = _HEADER.pack(0, 0, 0)


class Piece(NamedTuple):
    entry: Entry
    offset: int
    length: int
    # Empty for a hole.
    data: bytes | memoryview


Batch = list[Piece]


class Frame(NamedTuple):
    header: bytes
    payload: bytes
    last_rank: int


def encode(batch: Batch, last_rank: int = 0) -> Frame:
    parts: list[bytes | memoryview] = []
    for entry, offset, length, data in batch:
        parts += manifest.pack(entry, entry.number), _PIECE.pack(offset, length, len(data)), data
    payload = b"".join(parts)
    checksum = xxhash.xxh3_64_intdigest(payload, last_rank)
    return Frame(_HEADER.pack(len(payload), last_rank, checksum), payload, last_rank)


def read_frames(read: Callable[[int], bytes]) -> Iterator[Frame]:
    """Checked frames up to END. `read` returns as many bytes as it is asked for, if there are any left."""
    while (header := read(_HEADER.size)) != END:
        if len(header) < _HEADER.size:
            raise EOFError
        length, last_rank, checksum = _HEADER.unpack(header)
        if length > MAX_FRAME:
            raise ScratchError(f"refused a frame of {length:,} bytes")
        if len(payload := read(length)) < length:
            raise EOFError
        if xxhash.xxh3_64_intdigest(payload, last_rank) != checksum:
            hint = "try again; if it recurs, have this node's memory and network checked"
            raise ScratchError(f"a block of {_first_name(payload)} arrived corrupted", hint)
        yield Frame(header, payload, last_rank)


def _first_name(payload: bytes) -> str:
    try:
        return os.fsdecode(manifest.unpack(payload, 0)[0].path) or "the file"
    except ValueError:
        return "data"


def decode(payload: bytes) -> Batch:
    batch, at, view = [], 0, memoryview(payload)
    try:
        while at < len(payload):
            entry, at = manifest.unpack(payload, at)
            offset, length, size = _PIECE.unpack_from(payload, at)
            at += _PIECE.size + size
            if at > len(payload) or size not in (0, length) or offset + length > entry.size:
                raise ValueError(f"a piece of {os.fsdecode(entry.path)} is out of bounds")
            batch.append(Piece(entry, offset, length, view[at - size : at]))
    except (ValueError, struct.error) as error:
        raise ScratchError(f"refused a frame: {error}") from None
    return batch


def manifest_batches(listing: Manifest) -> Iterator[Batch]:
    """A manifest travels as data does. Its receiver must take the batches in order."""
    for chunk in listing.chunks():
        entry = Entry(0, manifest.CHUNK, 0, len(chunk), 0, 0, 0, manifest.EVERY_NODE, b"")
        yield [Piece(entry, 0, len(chunk), chunk)]
