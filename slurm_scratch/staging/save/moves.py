"""Renames and appends within DEST, on filesystems that cannot always do them plainly."""

import contextlib
import errno
import os
import shutil
import time

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.save.dest import flush_one, key, lstat, same_time
from slurm_scratch.staging.save.formats import Step
from slurm_scratch.staging.save.stage import hard_link, set_time

# BeeGFS answers EBUSY for a file that is open anywhere, or was just closed. These are the seconds to wait.
_BUSY_WAITS = (0.05, 0.2, 0.75)
_NOT_OURS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ETXTBSY)


def rename(source: bytes, target: bytes) -> None:
    for wait in (*_BUSY_WAITS, 0):
        try:
            os.rename(source, target)
            return
        except OSError as error:
            if error.errno != errno.EBUSY or not wait:
                raise
            time.sleep(wait)


def move(source: bytes, target: bytes) -> None:
    """A file or a symlink. It is copied if its new directory is another mount, project or fileset."""
    try:
        rename(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY):
            raise
        beside = b"%b/%b%016x" % (os.path.dirname(target), TEMPORARY, key(source))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(beside)
        try:
            copy(source, beside)
            os.rename(beside, target)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(beside)
            raise
        os.unlink(source)


def move_via(beside: bytes, source: bytes, target: bytes) -> None:
    """By way of a hard link in the target's directory, if a name for that is given and it can be made."""
    if beside and hard_link(source, beside):
        move(beside, target)
        os.unlink(source)
    else:
        move(source, target)


def copy(source: bytes, target: bytes) -> None:
    shutil.copy2(source, target, follow_symlinks=False)
    if not os.path.islink(target):
        flush_one(target)


def move_exclusively(source: bytes, target: bytes) -> None:
    """For NFS, where only the server knows that a name is free, and only a link asks it."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        move(source, target)
    else:
        os.unlink(source)


def extend(path: bytes, tail_path: bytes, step: Step, meter: Meter) -> bool:
    """False if DEST no longer has the file that the tail belongs to."""
    try:  # In this order, so that a node that was frozen cannot open a later file of that name.
        file = Handle(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
        tail = Handle(os.open(tail_path, os.O_RDONLY))
    except OSError as error:
        if error.errno not in _NOT_OURS:
            raise
        return False
    size = step.entry.size
    start = size - os.fstat(tail.fd).st_size
    if not _is_extendable(file, tail, start, step):
        return False
    for offset in range(0, size - start, BLOCK):
        descriptors.write_all(file.fd, os.pread(tail.fd, BLOCK, offset), start + offset)
        meter.advance(0)
    os.fsync(file.fd)
    if is_whole := os.fstat(file.fd).st_size == size:
        set_time(file.fd, step.entry.mtime)
    file.close()
    return is_whole and bool(lstat(path))


def _is_extendable(file: Handle, tail: Handle, start: int, step: Step) -> bool:
    """An earlier try may have written some or all of the tail."""
    found = os.fstat(file.fd)
    if found.st_size == start:
        return bool(step.expected and same_time(step.expected.mtime, found.st_mtime_ns))
    if not start < found.st_size <= step.entry.size:
        return False
    length = min(BLOCK, found.st_size - start)
    return os.pread(file.fd, length, start) == os.pread(tail.fd, length, 0)
