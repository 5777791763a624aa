"""Reads a zip file's central directory, a member at a time: the standard library holds all of it in memory.

Faults are raised as ValueError or EOFError.
"""

import contextlib
import functools
import itertools
import re
import stat
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from slurm_scratch.staging.sources.blob import Blob, Cursor
from slurm_scratch.units import MiB

LOCAL_MAGIC, _CENTRAL_MAGIC = b"PK\3\4", b"PK\1\2"
_END_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC = b"PK\5\6", b"PK\6\6", b"PK\6\7"
_END = struct.Struct("<4sH4xHIIH")
_END64 = struct.Struct("<4s12xI12xQQQ")
_LOCATOR_SIZE = 20
_CENTRAL = struct.Struct("<4sxB2xHHHHIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")
_LONGEST_LOCAL = _LOCAL.size + 2 * 0xFFFF
_FULL = 0xFFFFFFFF
_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
# FAT, HPFS, NTFS as PKWARE and as Info-ZIP number it, and VFAT.
_WINDOWS = (0, 6, 10, 11, 14)
_ZIP64, _UNIX_TIME, _UNICODE_NAME = 0x0001, 0x5455, 0x7075
# Info-ZIP's first field for Unix, which macOS still writes, and PKWARE's. Each starts with two times.
_OLD_UNIX, _PKWARE_UNIX = 0x5855, 0x000D
# How far from the end of the file to look for the end record: past any comment, and then past padding.
_TAILS = (0xFFFF + _END.size + _LOCATOR_SIZE + _END64.size, 4 * MiB)
_MOST_END_RECORDS = 64


class Split(Exception):
    """The file is one part of a split archive."""


class CentralDirectory(NamedTuple):
    start: int
    end: int
    members: int
    # What the stated offsets lack: bytes put in front of the zip, or multiples of 4 GiB that do not fit.
    shift: int
    trailing: int

    @property
    def leading(self) -> int:
        return self.shift & _FULL


class ZipMember(NamedTuple):
    name: bytes
    # As st_mode, with the type of file.
    mode: int
    mtime: int
    size: int
    is_encrypted: bool
    method: int
    crc: int
    offset: int
    compressed: int
    # At or past the end of the data, whose start depends on a local header that has not been read yet.
    end: int


def members(blob: Blob, directory: CentralDirectory) -> Iterator[ZipMember]:
    for member, following in itertools.pairwise(itertools.chain(_listed(blob, directory), [None])):
        assert member
        if following and member.offset < following.offset < member.end:
            yield member._replace(end=following.offset)
        else:
            yield member


def _listed(blob: Blob, directory: CentralDirectory) -> Iterator[ZipMember]:
    start, wraps = directory.start, directory.shift > _FULL
    cursor, last = Cursor(blob.blocks(start, directory.end)), 0
    uses_slashes = functools.cache(lambda: _uses_slashes(blob, directory))
    while cursor.has_more():
        try:
            member = _member(cursor, uses_slashes)
        except (struct.error, EOFError):
            raise ValueError("its list of members is corrupt") from None
        offset = member.offset + directory.leading
        last = last + (offset - last & _FULL) if wraps else offset
        if not 0 <= last <= start - member.compressed - _LOCAL.size:
            raise ValueError("a member lies outside it")
        yield member._replace(offset=last, end=min(start, last + _LONGEST_LOCAL + member.compressed))


def _uses_slashes(blob: Blob, directory: CentralDirectory) -> bool:
    cursor = Cursor(blob.blocks(directory.start, directory.end))
    while cursor.has_more():
        *_, name_size, extra_size, comment_size, _, _ = _CENTRAL.unpack(cursor.take(_CENTRAL.size))
        if b"/" in cursor.take(name_size):
            return True
        cursor.take(extra_size + comment_size)
    return False


def skip_local_header(cursor: Cursor) -> None:
    magic, name_size, extra_size = _LOCAL.unpack(cursor.take(_LOCAL.size))
    if magic != LOCAL_MAGIC:
        raise ValueError("its header is corrupt")
    cursor.take(name_size + extra_size)


def find_directory(blob: Blob, starts_with_member: bool) -> CentralDirectory:
    """Use the last end record that leads to a directory. Comments and trailing bytes may hold false ones."""
    size, fault = blob.entry.size, None
    for base in sorted({max(0, size - length) for length in _TAILS}, reverse=True):
        tail = bytes(blob.read(base, size))
        at = len(tail) - _END.size + 1
        for _ in range(_MOST_END_RECORDS):
            if (at := tail.rfind(_END_MAGIC, 0, max(0, at + 3))) < 0:
                break
            try:
                directory = _directory(blob, tail, base, at)
            except (ValueError, EOFError, Split) as error:
                fault = fault or error
                continue
            # A whole zip may lie inside, or in front of, a zip that was cut short.
            is_inside = starts_with_member and directory.leading
            is_in_front = tail.startswith(LOCAL_MAGIC, len(tail) - directory.trailing)
            if is_inside or is_in_front:
                raise fault or EOFError
            return directory
    raise fault or EOFError


def _directory(blob: Blob, tail: bytes, base: int, at: int) -> CentralDirectory:
    _, disk, count, size, offset, comment = _END.unpack_from(tail, at)
    if (trailing := len(tail) - at - _END.size - comment) < 0:
        raise EOFError
    if not tail[len(tail) - trailing :].strip(b"\0"):  # Zeros are only padding.
        trailing = 0
    if tail.endswith(_LOCATOR_MAGIC, 0, max(0, at - _LOCATOR_SIZE + 4)):
        if (at := tail.rfind(_END64_MAGIC, 0, max(0, at - _LOCATOR_SIZE - _END64.size + 4))) < 0:
            raise ValueError("its list of members is corrupt")
        _, disk, count, size, offset = _END64.unpack_from(tail, at)
    if disk:
        raise Split
    end = base + at
    if (start := end - size) < offset:
        raise ValueError("part of it is missing")
    # A zip with no members is nothing but its end record.
    is_sound = blob.read(start, start + 4) == _CENTRAL_MAGIC if size else end == 0
    if not is_sound:
        raise ValueError("its list of members is corrupt")
    return CentralDirectory(start, end, count, start - offset, trailing)


def _member(cursor: Cursor, uses_slashes: Callable[[], bool]) -> ZipMember:
    magic, system, flags, method, clock, date, crc, compressed, size, *lengths, attributes, offset = (
        _CENTRAL.unpack(cursor.take(_CENTRAL.size))
    )
    if magic != _CENTRAL_MAGIC:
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
    elif len(times := fields.get(_OLD_UNIX) or fields.get(_PKWARE_UNIX, b"")) >= 8:
        mtime = int.from_bytes(times[4:8], "little")
    else:
        day = 1980 + (date >> 9), date >> 5 & 15, date & 31
        mtime = int(time.mktime((*day, clock >> 11, clock >> 5 & 63, (clock & 31) * 2, 0, 0, -1)))
    is_unicode = bool(flags & _IS_UTF8)
    unicode = fields.get(_UNICODE_NAME, b"")  # A version, the CRC of the plain name, and the name in UTF-8.
    if unicode[5:] and unicode[1:5] == zlib.crc32(name).to_bytes(4, "little"):
        name, is_unicode = unicode[5:], True
    if system in _WINDOWS and b"\\" in name:
        name = _with_slashes(name, is_unicode, uses_slashes)
    mode = 0 if system in _WINDOWS else attributes >> 16
    if name.endswith(b"/") or (not mode and not size and attributes & stat.FILE_ATTRIBUTE_DIRECTORY):
        mode = stat.S_IFDIR | (stat.S_IMODE(mode) or 0o755)
    mode = (stat.S_IFMT(mode) or stat.S_IFREG) | (stat.S_IMODE(mode) or 0o644)
    return ZipMember(name, mode, mtime, size, bool(flags & _IS_ENCRYPTED), method, crc, offset, compressed, 0)


def _with_slashes(name: bytes, is_unicode: bool, uses_slashes: Callable[[], bool]) -> bytes:
    """Windows PowerShell puts backslashes between directories. But in GBK, Big5 and Shift-JIS, the same byte
    can be the second of a character, whose first is then above 0x80."""
    if is_unicode or not re.search(rb"[\x81-\xfe]\\", name):
        return name.replace(b"\\", b"/")
    if uses_slashes():
        return name
    with contextlib.suppress(UnicodeDecodeError):
        return name.decode().replace("\\", "/").encode()
    return re.sub(rb"([\x81-\xfe].)|\\", lambda match: match[1] or b"/", name)
