"""Reads the headers of a tar stream: V7, ustar, GNU and pax, with long names and sparse files.

docs/architecture.md says why no library does this. Faults are raised as ValueError or EOFError.
"""

import array
import functools
import itertools
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_scratch.staging.sources.blob import Cursor
from slurm_scratch.staging.sources.members import LONGEST_NAME
from slurm_scratch.units import MiB

RECORD = 512
# Name, mode, size, time, checksum, type, link, magic and prefix.
_HEADER = struct.Struct("100s8s16x12s12s8sc100s6s82x155s12x")
_CHECKSUM, _MAGIC = slice(148, 156), slice(257, 262)
_ZEROS = bytes(RECORD)
_ADLER_MODULUS = 65521
# Archives are written in blocks of 20 records.
_TAPE_BLOCK = 20 * RECORD
# For one member: its pax headers and long names together, and the runs of data in its sparse map.
_LARGEST_EXTENSIONS, _MOST_RUNS = 16 * MiB, 1_000_000
# pax, Solaris's pax, global pax, GNU's long name and long link, and Solaris's ACL.
_EXTENSIONS = {b"x", b"X", b"g", b"L", b"K", b"A"}
_WITHOUT_DATA = {b"1", b"2", b"3", b"4", b"5", b"6"}
_SHARED_KEYS = {b"path", b"linkpath", b"mtime", b"size"}
_KEYS = _SHARED_KEYS | {b"GNU.sparse." + key for key in (b"name", b"major", b"realsize", b"size", b"map")}
# As for tar, what follows the digits is ignored: Python may write an exponent.
_TIME = re.compile(rb"([+-]?)(?=\d)0*(\d{0,30})\d*(?:\.(\d{0,9}))?")


class PastLimit(Exception):
    """What the archive has too much of."""


class Header(NamedTuple):
    type: bytes
    name: bytes
    link: bytes
    mode: int
    mtime_ns: int
    size: int
    # The bytes that follow in the stream, before the padding.
    stored: int
    # For a sparse file, the offset and then the length of each run of those bytes.
    runs: "array.array[int] | None"


def starts_like_tar(record: bytes) -> bool:
    """Whether a tar may start with these bytes, even one that is cut short or damaged."""
    return not any(record) or record[_MAGIC] == b"ustar" or is_header(record)


def is_header(record: bytes) -> bool:
    if len(record) != RECORD:
        return False
    try:
        field = record[_CHECKSUM]
        stated = _number(field) - 8 * ord(" ") + sum(field)
    except ValueError:
        return False
    # The low half of an Adler-32 is one more than the sum of the bytes.
    if zlib.adler32(record) & 0xFFFF == (stated + 1) % _ADLER_MODULUS:
        return True
    return stated == sum(struct.unpack("512b", record))  # Some old tars sum the bytes as signed.


@functools.lru_cache(maxsize=4096)  # Modes, times and checksums repeat.
def _number(field: bytes) -> int:
    """A field is in octal, or in GNU's base 256 if its top bit is set."""
    if field[0] < 0x80:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    return int.from_bytes(field[1:], "big") - ((field[0] == 0xFF) << 8 * (len(field) - 1))


class Headers:
    """Iterate once, and take each member's `stored` bytes from the cursor before asking for the next."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._shared: dict[bytes, bytes] = {}
        # Once all are read: whether the last archive has an end marker, and the bytes that follow that.
        self.is_marked, self.trailing = False, 0

    def __iter__(self) -> Iterator[Header]:
        cursor = self._cursor
        record = self._next_record()
        while record and (record != _ZEROS or (record := self._after_end())):
            header = self._header(record)
            if not header:
                record = self._next_record()
            elif header.type in _WITHOUT_DATA:
                yield header._replace(size=0, stored=0)
                # Old tars state a size here and store nothing. Some others do store it.
                if header.stored and not starts_like_tar(cursor.peek(RECORD)):
                    cursor.skip(header.stored + -header.stored % RECORD)
                record = self._next_record()
            else:
                yield header
                padding = -header.stored % RECORD
                both = cursor.at_hand(padding + RECORD)
                record = both[padding:].tobytes() if both else self._next_record(padding)

    def _next_record(self, padding: int = 0) -> bytes:
        """Empty if the stream stops between two members."""
        self._cursor.take(padding)
        record = self._cursor.read(RECORD)
        if len(record) < RECORD and any(record):
            raise EOFError
        return record if len(record) == RECORD else b""

    def _header(self, record: bytes) -> Header | None:
        """The header that starts at `record`, with its extensions applied. None for a global pax header."""
        cursor, room = self._cursor, _LARGEST_EXTENSIONS
        fields: dict[bytes, bytes] = {}
        while is_header(record):
            try:
                header = _parse(record)
                if header.type not in _EXTENSIONS:
                    return _complete(header, record, self._shared | fields, cursor)
                if (room := room - RECORD - header.size) < 0:
                    raise PastLimit(f"more headers for one member than {_LARGEST_EXTENSIONS // MiB} MiB")
                found = _extension(header, cursor)
            except (ValueError, LookupError, OverflowError):
                raise ValueError("a member's header is malformed") from None
            if header.type != b"g":
                fields |= found
            else:
                self._shared |= {key: found[key] for key in _SHARED_KEYS & found.keys()}
                if not fields:
                    return None
            record = cursor.take(RECORD)
        raise ValueError(f"a member's header is {'corrupt' if any(record) else 'blank'}")

    def _after_end(self) -> bytes:
        """The first header of another archive that was joined on with cat, if any."""
        cursor, blank = self._cursor, RECORD
        while (ahead := cursor.peek(_TAPE_BLOCK)) == bytes(_TAPE_BLOCK):
            blank += len(cursor.take(_TAPE_BLOCK))
        if not (rest := ahead.lstrip(b"\0")):
            self.is_marked = True
            return b""
        blank += len(cursor.take((len(ahead) - len(rest)) // RECORD * RECORD))
        start, ahead = cursor.position, cursor.peek(_TAPE_BLOCK)
        # Some writers, such as Ant, fill their last block with what was in the one before, headers and all.
        if len(ahead) == -start % _TAPE_BLOCK and not ahead.endswith(_ZEROS):
            self.is_marked, self.trailing = True, len(ahead)
            return b""
        if blank > RECORD and ahead[:RECORD] != _ZEROS and starts_like_tar(ahead[:RECORD]):
            return cursor.take(RECORD)
        last = b""
        while record := cursor.read(RECORD):
            last = record
            if record[_MAGIC] == b"ustar" and is_header(record):  # To stop here would lose these members.
                raise ValueError("a member's header is blank")
        # One blank record with an end marker further on is the last member's header, wiped.
        if blank == RECORD and last == _ZEROS:
            raise ValueError("a member's header is blank")
        self.is_marked, self.trailing = True, cursor.position - start
        return b""


def _parse(record: bytes) -> Header:
    name, mode, size, mtime, _, kind, link, magic, prefix = _HEADER.unpack(record)
    name, size = name.partition(b"\0")[0], _number(size)
    if prefix[0] and magic == b"ustar\0":  # GNU's own format keeps other things there.
        name = prefix.partition(b"\0")[0] + b"/" + name
    if size < 0:
        raise ValueError
    link = link.partition(b"\0")[0]
    return Header(kind, name, link, _number(mode), _number(mtime) * 10**9, size, size, None)


def _complete(header: Header, record: bytes, fields: dict[bytes, bytes], cursor: Cursor) -> Header:
    if header.type == b"S":
        header = _with_runs(header, _number(record[483:495]), _gnu_map(record, cursor))
    if fields:
        header = _extend(header, fields, cursor)
    if header.name[-1:] == b"/" and header.type in b"07\0":  # The oldest format has no type for a directory.
        return header._replace(type=b"5")
    return header


def _extension(header: Header, cursor: Cursor) -> dict[bytes, bytes]:
    text = cursor.take(header.size + -header.size % RECORD)[: header.size]
    if header.type in (b"L", b"K"):
        return {b"path" if header.type == b"L" else b"linkpath": text.partition(b"\0")[0]}
    fields, numbers, at = {}, bytearray(), 0
    while header.type != b"A" and at < len(text) and text[at]:
        space = text.index(b" ", at, at + 32)
        end = at + int(text[at:space])
        if end <= space or text[end - 1] != ord("\n"):
            raise ValueError
        key, _, value = text[space + 1 : end - 1].partition(b"=")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            numbers += value + b","
        elif key in _KEYS:
            # A global value is read again for each member.
            fields[key] = value if key == b"GNU.sparse.map" else value[: LONGEST_NAME + 1]
        at = end
    return fields | {b"GNU.sparse.map": bytes(numbers)} if numbers else fields


def _extend(header: Header, fields: dict[bytes, bytes], cursor: Cursor) -> Header:
    kind, name, link, mode, mtime_ns, size, stored, runs = header
    name = fields.get(b"GNU.sparse.name") or fields.get(b"path") or name
    if text := fields.get(b"mtime"):
        if not (time := _TIME.match(text)):
            raise ValueError
        mtime_ns = int(time[1] + time[2] + (time[3] or b"").ljust(9, b"0"))
    if text := fields.get(b"size"):
        size = stored = int(text)
        if size < 0:
            raise ValueError
    header = Header(kind, name, fields.get(b"linkpath") or link, mode, mtime_ns, size, stored, runs)
    if b"GNU.sparse.major" in fields:
        start, numbers = cursor.position, _inline_map(cursor)
        header = header._replace(stored=stored - (cursor.position - start))
        return _with_runs(header, int(fields[b"GNU.sparse.realsize"]), numbers)
    if b"GNU.sparse.size" in fields:
        texts = re.finditer(rb"[^,]+", fields.get(b"GNU.sparse.map", b""))
        return _with_runs(header, int(fields[b"GNU.sparse.size"]), (int(text[0][:32]) for text in texts))
    return header


def _gnu_map(record: bytes, cursor: Cursor) -> Iterator[int]:
    """The numbers of an old GNU sparse map: 4 runs in the header, and 21 in each further record."""
    fields, goes_on = record[386:482], record[482]
    for further_records in itertools.count():
        yield from (_number(fields[at : at + 12]) for at in range(0, len(fields), 12) if fields[at])
        if not goes_on:
            return
        _check_runs(21 * further_records)
        record = cursor.take(RECORD)
        fields, goes_on = record[:504], record[504]


def _inline_map(cursor: Cursor) -> "array.array[int]":
    """The numbers at the start of a member's data, after their count."""
    numbers, rest = array.array("q"), b""
    while not numbers or len(numbers) <= 2 * numbers[0]:
        *lines, rest = (rest + cursor.take(RECORD)).split(b"\n")
        numbers.extend(map(int, lines))
        if not lines:
            raise ValueError
        _check_runs(numbers[0])
    return numbers[1:]


def _check_runs(count: int) -> None:
    if count > _MOST_RUNS:
        raise PastLimit(f"more runs in a sparse file's map than {_MOST_RUNS:,}")


def _with_runs(header: Header, size: int, numbers: Iterable[int]) -> Header:
    runs, reached = array.array("q", itertools.islice(numbers, 2 * _MOST_RUNS + 2)), 0
    _check_runs(len(runs) // 2)
    for offset, length in zip(runs[::2], runs[1::2], strict=True):
        if offset < reached or length < 0:
            raise ValueError
        reached = offset + length
    if reached > size or sum(runs[1::2]) != header.stored:
        raise ValueError
    return header._replace(type=b"0", size=size, runs=runs)
