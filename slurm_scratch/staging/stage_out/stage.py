"""A tree beside DEST's own, into which files are uploaded. A rename gives each its place."""

import contextlib
import errno
import functools
import os
import shutil
import stat

from slurm_scratch.staging.files import descriptors, holes
from slurm_scratch.staging.files.descriptors import Handle, if_supported
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.stage_out import access, rows
from slurm_scratch.staging.stage_out.access import Access
from slurm_scratch.staging.stage_out.dest import Dest, lstat
from slurm_scratch.staging.stage_out.rows import NEW_MODE, SPARSE, Row
from slurm_scratch.units import KiB, MiB

# Flushing now and then keeps the last fsync short enough not to look like a stall.
_FLUSH_EVERY = 256 * MiB
_PAGE = 4 * KiB


class Stage:
    """`top` stands for the directory `prefix` of DEST. If it `is_visible`, a file has a temporary name until
    it is whole. With `reuses`, what an earlier try wrote is compared, and not written again."""

    def __init__(
        self,
        top: str,
        dest: Dest,
        umask: int,
        prefix: bytes = b"",
        *,
        is_visible: bool = False,
        reuses: bool = False,
    ) -> None:
        self.top, self._dest, self._umask, self._prefix = os.fsencode(top), dest, umask, prefix
        self.is_visible, self.reuses = is_visible, reuses
        self.directory = functools.lru_cache(4096)(self._directory)

    def path(self, name: bytes) -> bytes:
        return b"%b/%b" % (self.top, name)

    def temporary(self, name: bytes) -> bytes:
        if not self.is_visible:
            return self.path(name)
        return self.path(os.path.join(os.path.dirname(name), b"%b%016x" % (TEMPORARY, rows.key(name))))

    def _directory(self, name: bytes) -> Access:
        """Makes it, so that it hands down the group and the ACL that the real one would."""
        path, real = self.path(name).rstrip(b"/"), (self._prefix + name).rstrip(b"/")
        if name:
            parent = self.directory(name.rpartition(b"/")[0])
            _make_directory(path)
        elif self.is_visible:
            os.makedirs(path, exist_ok=True)
        if not self._dest.is_directory(real):
            return parent if name else access.of(path, os.stat(path))
        rules = access.of(self._dest.path(real), os.stat(self._dest.path(real)))
        if name or self._prefix:
            access.give(path, rules._replace(mode=rules.mode | 0o700))
        return rules

    def make_directory(self, name: bytes, row: Row) -> None:
        parent = self.directory(name.rpartition(b"/")[0])
        asked = access.asked_for(row.mode, self._umask)
        self.directory(name)
        if asked != 0o777 and not self._dest.is_directory(self._prefix + name):
            set_directory_mode(self.path(name), row.mode | 0o700, parent)

    def make_symlink(self, name: bytes, row: Row) -> None:
        self.directory(name.rpartition(b"/")[0])
        self._clear(self.path(name))
        os.symlink(row.link, self.path(name))
        with contextlib.suppress(OSError):
            os.utime(self.path(name), ns=(row.mtime, row.mtime), follow_symlinks=False)

    def link(self, source: bytes, name: bytes) -> bool:
        self.directory(name.rpartition(b"/")[0])
        self._clear(self.path(name))
        try:
            os.link(source, self.path(name), follow_symlinks=False)
        except OSError:
            return False
        return True

    def _clear(self, path: bytes) -> None:
        if self.reuses and lstat(path):
            descriptors.remove(descriptors.open_directory(os.path.dirname(path)), os.path.basename(path))

    def create(self, name: bytes, row: Row, replaced: os.stat_result | None) -> "StagedFile":
        parent, path = self.directory(name.rpartition(b"/")[0]), self.temporary(name)
        file = _reopen(path) if self.reuses else None
        if not file:
            self._clear(path)
            asked = access.asked_for(row.mode, self._umask)
            file = StagedFile(path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, asked))
        if replaced and stat.S_ISREG(replaced.st_mode):
            old = access.of(self._dest.path(row.name), replaced)
            file.access = access.when_replacing(old, row.mode, bool(row.flags & NEW_MODE))
        elif access.needs_chmod(row.mode, self._umask, parent) or (
            file.reusable and not parent.has_default_acl
        ):
            file.mode = row.mode
        file.is_sparse, file.final_path = bool(row.flags & SPARSE), self.path(name)
        return file


def set_directory_mode(path: bytes, mode: int, parent: Access) -> None:
    """For a new one, whose mode is not the usual."""
    now = stat.S_IMODE(os.lstat(path).st_mode)
    # A project's directory hands down its group through the setgid bit.
    wanted = (now & mode | mode & 0o700 if parent.has_default_acl else mode) | now & stat.S_ISGID
    if wanted != now:
        with if_supported():
            os.chmod(path, wanted)


def _make_directory(path: bytes) -> None:
    try:
        os.mkdir(path)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(path).st_mode):  # In an earlier try, it was a file.
            os.unlink(path)
            _make_directory(path)


def _reopen(path: bytes) -> "StagedFile | None":
    if (found := lstat(path)) and stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
        with contextlib.suppress(OSError):
            return StagedFile(path, os.open(path, os.O_RDWR | os.O_NOFOLLOW), found.st_size)
    return None


class StagedFile:
    """Write to it in order, then `finish` or `discard` it."""

    def __init__(self, path: bytes, fd: int, reusable: int = 0) -> None:
        self._path, self._file, self.reusable = path, Handle(fd), reusable
        self.final_path, self.is_sparse = path, False
        self.access: Access | None = None
        self.mode: int | None = None
        self.written = self._end = self._unflushed = 0

    def write(self, offset: int, data: bytes) -> None:
        if self.reusable and self._is_there(offset, data):
            self._end = offset + len(data)
            return
        self._drop_the_rest()
        if self.is_sparse:
            self._write_sparsely(offset, data)
        else:
            descriptors.write_all(self._file.fd, data, offset)
        self._end, self.written = offset + len(data), self.written + len(data)
        if self.written - self._unflushed >= _FLUSH_EVERY:
            self._unflushed = self.written
            os.fdatasync(self._file.fd)

    def _is_there(self, offset: int, data: bytes) -> bool:
        is_gap_a_hole = offset == self._end or holes.next_data(self._file, self._end, offset) == offset
        return is_gap_a_hole and os.pread(self._file.fd, len(data), offset) == data

    def _drop_the_rest(self) -> None:
        if self.reusable > self._end:
            os.ftruncate(self._file.fd, self._end)
        self.reusable = 0

    def _write_sparsely(self, offset: int, data: bytes) -> None:
        start = 0
        for at in range(0, len(data) + _PAGE, _PAGE):
            if holes.is_zeros(data[at : at + _PAGE]):
                descriptors.write_all(self._file.fd, data[start:at], offset + start)
                start = at + _PAGE

    def finish(self, size: int, mtime: int, flush: bool) -> None:
        self._drop_the_rest()
        if self.is_sparse:
            os.ftruncate(self._file.fd, size)
        if flush:  # Data first: on a file server, writes that are flushed later would set the time again.
            os.fsync(self._file.fd)
        if self.access:
            access.give(self._file.fd, self.access)
        elif self.mode is not None:
            with if_supported():
                os.fchmod(self._file.fd, self.mode)
        with if_supported():
            os.utime(self._file.fd, ns=(mtime, mtime))
        self._file.close()
        if self.final_path != self._path:
            os.rename(self._path, self.final_path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def copy(source: bytes, target: bytes) -> None:
    """Within DEST, where a link or a rename cannot be made."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)
    try:
        shutil.copy2(source, target, follow_symlinks=False)
        if not os.path.islink(target):
            file = Handle(os.open(target, os.O_RDONLY))
            os.fsync(file.fd)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(target)
        raise


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
