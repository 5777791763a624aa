"""Reads a zip file's central directory, a member at a time: the standard library holds all of it in memory.

Faults are raised as ValueError or EOFError.
"""

import itertools
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from slurm_scratch.staging.sources.blob import Blob, Cursor

_END = struct.Struct("<4sH6xIIH")
_END64 = struct.Struct("<4s12xI20xQQ")
_LOCATOR_SIZE = 20
_CENTRAL = struct.Struct("<4sxB2xHHHHIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")
_LONGEST_LOCAL = _LOCAL.size + 2 * 0xFFFF
_FULL = 0xFFFFFFFF
# FAT, HPFS, NTFS as PKWARE and as Info-ZIP number it, and VFAT.
_WINDOWS = (0, 6, 10, 11, 14)
_ZIP64, _UNIX_TIME, _UNICODE_NAME = 0x0001, 0x5455, 0x7075


class Member(NamedTuple):
    name: bytes
    # With the type of file.
    mode: int
    mtime: int
    size: int
    is_encrypted: bool
    method: int
    crc: int
    offset: int
    compressed: int
    # No less than where its data ends. Its own header, which comes first, is of a length not yet known.
    end: int


def members(blob: Blob) -> Iterator[Member]:
    for member, following in itertools.pairwise(itertools.chain(_listed(blob), [None])):
        assert member
        is_next = following and member.offset < following.offset < member.end
        yield member._replace(end=following.offset) if following and is_next else member


def _listed(blob: Blob) -> Iterator[Member]:
    start, end, wraps = _find_directory(blob)
    cursor, last = Cursor(blob.blocks(start, end)), 0
    while cursor.has_more():
        try:
            member = _member(cursor)
        except (struct.error, EOFError):
            raise ValueError("its list of members is corrupt") from None
        last = last + (member.offset - last & _FULL) if wraps else member.offset
        if not 0 <= last <= start - member.compressed - _LOCAL.size:
            raise ValueError("a member lies outside it")
        yield member._replace(offset=last, end=min(start, last + _LONGEST_LOCAL + member.compressed))


def skip_local_header(cursor: Cursor) -> None:
    magic, name_size, extra_size = _LOCAL.unpack(cursor.take(_LOCAL.size))
    if magic != b"PK\3\4":
        raise ValueError("its header is corrupt")
    cursor.take(name_size + extra_size)


def _find_directory(blob: Blob) -> tuple[int, int, bool]:
    """Where it starts and ends, and whether offsets wrap round, as when 4 GiB is passed without Zip64."""
    base = max(0, blob.entry.size - 0xFFFF - _END.size - _LOCATOR_SIZE - _END64.size)
    tail = bytes(blob.read(base, blob.entry.size))
    at = len(tail) - _END.size + 4
    while (at := tail.rfind(b"PK\5\6", 0, max(0, at))) >= 0:
        _, disk, size, offset, comment = _END.unpack_from(tail, at)
        # Only padding may follow. Otherwise this is the end of a zip file inside one that was cut short.
        if at + _END.size + comment <= len(tail) and not any(tail[at + _END.size + comment :]):
            break
    else:
        raise EOFError
    if tail.endswith(b"PK\6\7", 0, max(0, at - _LOCATOR_SIZE + 4)):
        if (at := tail.rfind(b"PK\6\6", 0, max(0, at - _LOCATOR_SIZE - _END64.size + 4))) < 0:
            raise ValueError("its list of members is corrupt")
        _, disk, size, offset = _END64.unpack_from(tail, at)
    if disk:
        raise ValueError("it is one part of a split archive; `zip -s 0` joins the parts")
    start = base + at - size
    if (shift := start - offset) < 0:
        raise ValueError("part of it is missing")
    if shift & _FULL:  # These are the last bytes of a member that is itself a zip file.
        raise EOFError
    return start, base + at, shift > 0


def _member(cursor: Cursor) -> Member:
    magic, system, flags, method, clock, date, crc, compressed, size, *lengths, attributes, offset = (
        _CENTRAL.unpack(cursor.take(_CENTRAL.size))
    )
    if magic != b"PK\1\2":
        raise EOFError
    name, extra, _ = map(cursor.take, lengths)
    fields, at = {}, 0
    while at + 4 <= len(extra):
        tag, length = struct.unpack_from("<HH", extra, at)
        fields[tag], at = extra[at + 4 : at + 4 + length], at + 4 + length
    if _ZIP64 in fields:
        wide = Cursor(iter([fields[_ZIP64]]))
        size, compressed, offset = (
            int.from_bytes(wide.take(8), "little") if number == _FULL else number
            for number in (size, compressed, offset)
        )
    if len(times := fields.get(_UNIX_TIME, b"")) >= 5 and times[0] & 1:
        mtime = int.from_bytes(times[1:5], "little")
    else:
        day = 1980 + (date >> 9), date >> 5 & 15, date & 31
        mtime = int(time.mktime((*day, clock >> 11, clock >> 5 & 63, (clock & 31) * 2, 0, 0, -1)))
    name = _name(name, fields.get(_UNICODE_NAME, b""), system in _WINDOWS)
    mode = 0 if system in _WINDOWS else attributes >> 16
    if name.endswith(b"/") or (not mode and not size and attributes & stat.FILE_ATTRIBUTE_DIRECTORY):
        mode = stat.S_IFDIR | (stat.S_IMODE(mode) or 0o755)
    mode = (stat.S_IFMT(mode) or stat.S_IFREG) | (stat.S_IMODE(mode) or 0o644)
    return Member(name, mode, mtime, size, bool(flags & 1), method, crc, offset, compressed, 0)


def _name(name: bytes, unicode: bytes, is_from_windows: bool) -> bytes:
    if unicode[1:5] == zlib.crc32(name).to_bytes(4, "little") and unicode[5:]:
        name = unicode[5:]
    if not is_from_windows:
        return name
    try:
        name.decode()
    except UnicodeDecodeError:
        name = name.decode("cp437").encode()
    return name.replace(b"\\", b"/")  # As Windows PowerShell writes them.
