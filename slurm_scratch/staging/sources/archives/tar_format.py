"""Reads the headers of a tar stream: V7, ustar, GNU and pax, with long names and sparse files.

The standard library's reader takes a stream that stops between two members for a whole one, and spends
longer on a header than tar does on a file. Faults are raised as ValueError or EOFError.
"""

import functools
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from slurm_scratch.staging.sources.blob import Cursor
from slurm_scratch.units import MiB

RECORD = 512
# Name, mode, size, time, checksum, type, link, magic and prefix.
_HEADER = struct.Struct("100s8s16x12s12s8sc100s6s82x155s12x")
_ZEROS = bytes(RECORD)
_LARGEST_EXTENSION = 64 * MiB
_EXTENSIONS = {b"x", b"X", b"g", b"L", b"K"}
_WITHOUT_DATA = {b"1", b"2", b"3", b"4", b"5", b"6"}


class Header(NamedTuple):
    type: bytes
    name: bytes
    link: bytes
    mode: int
    mtime_ns: int
    size: int
    # The bytes that follow in the stream, before the padding.
    stored: int
    # For a sparse file, the offset and length of each run of those bytes.
    runs: list[tuple[int, int]] | None


def is_header(record: bytes) -> bool:
    if len(record) != RECORD:
        return False
    try:
        field = record[148:156]
        stated = _number(field) - 8 * ord(" ") + sum(field)
    except ValueError:
        return False
    # The low half of an Adler-32 is one more than the sum of the bytes. Some old tars sum them as signed.
    return zlib.adler32(record) & 0xFFFF == (stated + 1) % 65521 or stated == sum(
        struct.unpack("512b", record)
    )


@functools.lru_cache(maxsize=4096)  # Modes, times and checksums repeat.
def _number(field: bytes) -> int:
    if field[0] < 0x80:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    return int.from_bytes(field[1:], "big") - ((field[0] == 0xFF) << 8 * (len(field) - 1))


def headers(record: bytes, cursor: Cursor) -> Iterator[Header]:
    """`record` is the first. The caller takes each member's `stored` bytes before it asks for the next."""
    shared: dict[bytes, bytes] = {}
    extended: dict[bytes, bytes] = {}
    while record != _ZEROS or (record := _after_end(cursor, bool(extended))):
        if not is_header(record):
            raise ValueError("a member's header is corrupt")
        try:
            header = _parse(record)
            if header.type in _EXTENSIONS:
                (shared if header.type == b"g" else extended).update(_extension(header, cursor))
                record = cursor.take(RECORD)
                continue
            if header.type == b"S":
                header = _with_runs(header, _number(record[483:495]), _gnu_map(record, cursor))
            if extended or shared:
                header, extended = _extend(header, shared | extended, cursor), {}
            if header.type in _WITHOUT_DATA and (header.type != b"1" or record[257:263] != b"ustar\0"):
                header = header._replace(size=0, stored=0)
            if header.stored < 0:
                raise ValueError
        except (ValueError, LookupError):
            raise ValueError("a member's header is malformed") from None
        yield header
        padding = -header.stored % RECORD
        record = cursor.take(padding + RECORD)[padding:]


def _after_end(cursor: Cursor, is_mid_member: bool) -> bytes:
    """The first header of another archive that was joined on with cat, if any."""
    record, zeros = _ZEROS, 0
    while record == _ZEROS:
        record, zeros = cursor.read(RECORD), zeros + 1
    if is_mid_member or (any(record) and zeros == 1):
        raise ValueError("a member's header is blank")
    return record if any(record) else b""


def _parse(record: bytes) -> Header:
    name, mode, size, mtime, _, kind, link, magic, prefix = _HEADER.unpack(record)
    name, size = name.partition(b"\0")[0], _number(size)
    if prefix[0] and magic == b"ustar\0":  # GNU's own format keeps other things there.
        name = prefix.partition(b"\0")[0] + b"/" + name
    link = link.partition(b"\0")[0]
    return Header(kind, name, link, _number(mode), _number(mtime) * 10**9, size, size, None)


def _extension(header: Header, cursor: Cursor) -> dict[bytes, bytes]:
    if not 0 <= header.size <= _LARGEST_EXTENSION:
        raise ValueError
    text = cursor.take(header.size + -header.size % RECORD)[: header.size]
    if header.type in (b"L", b"K"):
        return {b"path" if header.type == b"L" else b"linkpath": text.partition(b"\0")[0]}
    fields, numbers, at = {}, [], 0
    while at < len(text) and text[at]:
        space = text.index(b" ", at)
        end = at + int(text[at:space])
        if end <= space or text[end - 1] != ord("\n"):
            raise ValueError
        key, _, value = text[space + 1 : end - 1].partition(b"=")
        fields[key], at = value, end
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            numbers.append(value)
    return fields | {b"GNU.sparse.map": b",".join(numbers)} if numbers else fields


def _extend(header: Header, fields: dict[bytes, bytes], cursor: Cursor) -> Header:
    kind, name, link, mode, mtime_ns, size, stored, runs = header
    name = fields.get(b"GNU.sparse.name") or fields.get(b"path") or name
    if time := fields.get(b"mtime"):
        seconds, _, fraction = time.partition(b".")
        mtime_ns = int(seconds + fraction[:9].ljust(9, b"0"))
    if fields.get(b"size"):
        size = stored = int(fields[b"size"])
    header = Header(kind, name, fields.get(b"linkpath") or link, mode, mtime_ns, size, stored, runs)
    if b"GNU.sparse.major" in fields:
        numbers, length = _inline_map(cursor)
        header = header._replace(stored=stored - length)
        return _with_runs(header, int(fields[b"GNU.sparse.realsize"]), numbers)
    if b"GNU.sparse.size" in fields:
        numbers = [int(number) for number in fields.get(b"GNU.sparse.map", b"").split(b",") if number]
        return _with_runs(header, int(fields[b"GNU.sparse.size"]), numbers)
    return header


def _gnu_map(record: bytes, cursor: Cursor) -> list[int]:
    fields, goes_on = bytearray(record[386:482]), record[482]
    while goes_on:
        record = cursor.take(RECORD)
        fields += record[:504]
        goes_on = record[504]
    return [_number(bytes(fields[at : at + 12])) for at in range(0, len(fields), 12) if fields[at]]


def _inline_map(cursor: Cursor) -> tuple[list[int], int]:
    """The numbers at the start of a member's data, after their count, and the bytes that they take up."""
    numbers: list[int] = []
    length, rest = 0, b""
    while not numbers or len(numbers) <= 2 * numbers[0]:
        *lines, rest = (rest + cursor.take(RECORD)).split(b"\n")
        numbers += map(int, lines)
        length += RECORD
        if not lines:
            raise ValueError
    return numbers[1:], length


def _with_runs(header: Header, size: int, numbers: list[int]) -> Header:
    runs, reached = list(zip(numbers[::2], numbers[1::2], strict=True)), 0
    for offset, length in runs:
        if offset < reached or length < 0:
            raise ValueError
        reached = offset + length
    if reached > size or sum(numbers[1::2]) != header.stored:
        raise ValueError
    return header._replace(type=b"0", size=size, runs=runs)
