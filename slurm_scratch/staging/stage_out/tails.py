"""What a file has grown by is uploaded apart, and then written onto the end of its copy at DEST."""

import errno
import os

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle, if_supported
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.stage_out.dest import Dest
from slurm_scratch.staging.stage_out.rows import Row, key

_NOT_OURS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ETXTBSY)


def path_in(generation: str, name: bytes) -> bytes:
    return b"%b/tail-%016x" % (os.fsencode(generation), key(name))


def extend(dest: Dest, generation: str, row: Row, meter: Meter) -> bool:
    """False if DEST no longer has the file that the tail belongs to."""
    try:  # In this order, so that a node that was frozen cannot open a later file of that name.
        file = Handle(os.open(dest.path(row.name), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
        tail = Handle(os.open(path_in(generation, row.name), os.O_RDONLY))
    except OSError as error:
        if error.errno not in _NOT_OURS:
            raise
        return False
    if not _is_ours(dest, row, file, tail):
        return False
    for offset in range(0, row.size - row.was_size, BLOCK):
        descriptors.write_all(file.fd, os.pread(tail.fd, BLOCK, offset), row.was_size + offset)
        meter.advance(0)
    os.fsync(file.fd)
    if is_whole := os.fstat(file.fd).st_size == row.size:
        with if_supported():
            os.utime(file.fd, ns=(row.mtime, row.mtime))
    file.close()
    return is_whole


def _is_ours(dest: Dest, row: Row, file: Handle, tail: Handle) -> bool:
    """An earlier try may have written some or all of the tail."""
    found = os.fstat(file.fd)
    if found.st_size == row.was_size:
        return any(dest.has(row.name, found, row.was_size, stamp) for stamp in (row.was_stamp, row.stamp))
    if not row.was_size < found.st_size <= row.size:
        return False
    length = min(BLOCK, found.st_size - row.was_size)
    return os.pread(file.fd, length, row.was_size) == os.pread(tail.fd, length, 0)
