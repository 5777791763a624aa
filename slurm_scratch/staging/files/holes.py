"""Finds the holes in a sparse file, and believes the filesystem only where its answers agree."""

import errno
import os
import weakref
from collections.abc import Iterator

from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.units import KiB, MiB

_ZEROS = bytes(MiB)
_SAMPLE = 64 * KiB
_PAGE = 4 * KiB
_is_tail_a_hole: "weakref.WeakKeyDictionary[Handle, bool]" = weakref.WeakKeyDictionary()


def is_zeros(data: bytes) -> bool:
    """`data` must be no longer than 1 MiB."""
    return _ZEROS.startswith(data)


def runs(file: Handle, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
    """The offset and length of each run of data or hole, and whether it is a hole."""
    while start < end:
        data = next_data(file, start, end)
        stop = data if data > start else _next_hole(file, start, end)
        yield start, stop - start, data > start
        start = stop


def next_data(file: Handle, start: int, end: int) -> int:
    """Where the hole at `start` ends, up to `end`. It is `start` itself unless there is sure to be one."""
    try:
        return max(start, min(end, os.lseek(file.fd, start, os.SEEK_DATA)))
    except OSError as error:
        if error.errno != errno.ENXIO:  # Holes cannot be found here.
            return start
    if file not in _is_tail_a_hole:
        _is_tail_a_hole[file] = _ends_in_hole(file)
    return end if _is_tail_a_hole[file] else start


def _next_hole(file: Handle, start: int, end: int) -> int:
    try:
        hole = os.lseek(file.fd, start, os.SEEK_HOLE)
    except OSError:
        return end
    return hole if start < hole < end else end


def _ends_in_hole(file: Handle) -> bool:
    """Whether "no more data" is true. Some releases of GPFS say it of data that is not yet flushed, or
    is on tape. The data before it must account for the file's blocks, and the rest must begin and end
    with zeros."""
    try:
        found, tail, accounted, count = os.fstat(file.fd), 0, 0, 0
        while tail < found.st_size:
            try:
                data = max(tail, os.lseek(file.fd, tail, os.SEEK_DATA))
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                break
            tail = _next_hole(file, data, found.st_size)
            accounted, count = accounted + tail - data, count + 1
        # The blocks include the map of the extents, once that has outgrown the inode.
        allowance = KiB + accounted // 4096 + _PAGE * ((count > 4) + count // 128 + (accounted > 128 * MiB))
        if tail >= found.st_size or found.st_blocks * 512 > accounted + allowance:
            return False
        for offset in tail, max(tail, found.st_size - _SAMPLE):
            sample = os.pread(file.fd, _SAMPLE, offset)
            if not sample or not is_zeros(sample):
                return False
    except OSError:  # Reading it will meet this too, and report it.
        return False
    return True
