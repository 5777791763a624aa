"""A tree beside DEST's own, into which files are uploaded. A rename gives each its place."""

import contextlib
import os
import stat
import time

from slurm_scratch.staging.files import descriptors, holes
from slurm_scratch.staging.files.descriptors import Handle, if_supported
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.save import access
from slurm_scratch.staging.save.access import Access
from slurm_scratch.staging.save.dest import Dest, key, lstat, make_directories, parent
from slurm_scratch.staging.save.formats import Change, Entry
from slurm_scratch.staging.save.together import JOURNALS
from slurm_scratch.units import KiB, MiB

# Flushing now and then keeps the last fsync short enough not to look like a stall.
_FLUSH_EVERY = 256 * MiB
_PAGE = 4 * KiB
_MOST_REMEMBERED = 20_000
REPLACED = b".replaced"


class Stage:
    """`top` stands for the directory `prefix` of DEST. If it `is_visible`, a file has a temporary name until
    it is whole, and the tree may hold files already."""

    def __init__(self, top: bytes, dest: Dest, prefix: bytes = b"", *, is_visible: bool = False) -> None:
        self.top, self._dest, self._prefix, self.is_visible = top, dest, prefix, is_visible
        self._umask, self._token = dest.attempt.terms.umask, os.urandom(4).hex().encode()
        self._made: dict[bytes, Access] = {}
        self._narrowed: dict[bytes, int] = {}

    @classmethod
    def apart(cls, dest: Dest, top: bytes, place: int) -> "Stage":
        """A stage in rescued-* or the like, whose directories give no more access than DEST's own."""
        return cls(dest.path(top), dest, dest.attempt.prefixes[place], is_visible=True)

    def path(self, name: bytes) -> bytes:
        return b"%b/%b" % (self.top, name)

    def directory(self, name: bytes) -> Access:
        """Makes a directory that hands down the group, the ACL and the striping that DEST's own would."""
        if rules := self._made.get(name):
            return rules
        made, missing = self._made, [name]
        while missing[-1] not in made and missing[-1]:
            missing.append(parent(missing[-1]))
        for each in reversed(missing):
            if each not in made:
                made[each] = self._make(each, made[parent(each)] if each else None)
        if len(made) > _MOST_REMEMBERED:
            self._made = {}
        return made[name]

    def _make(self, name: bytes, above: Access | None) -> Access:
        path, real = self.path(name).rstrip(b"/"), (self._prefix + name).rstrip(b"/")
        if name and self.is_visible and (found := lstat(path)) and not stat.S_ISDIR(found.st_mode):
            self.make_way(name)
        make_directories(path)
        if not self._dest.is_directory(real):
            return above or access.of(path, os.stat(path))
        rules = access.of(self._dest.path(real), os.stat(self._dest.path(real)))
        access.give(path, rules._replace(mode=rules.mode | 0o700))
        self.narrow(name, self._narrowed.get(name))
        return rules

    def narrow(self, name: bytes, mode: int | None) -> None:
        """Limits a directory that DEST has too to the `mode` that it has in PATH, now or once it is made."""
        if mode is not None and self.is_visible and not access.is_usual(mode, self._umask):
            self._narrowed[name] = mode
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), if_supported():
                path = self.path(name).rstrip(b"/")
                if stat.S_ISDIR(now := os.lstat(path).st_mode):
                    os.chmod(path, stat.S_IMODE(now) & (mode | 0o2700))

    def make_directory(self, name: bytes, entry: Entry) -> None:
        above = self.directory(parent(name))
        self.directory(name)
        if self._dest.is_directory(self._prefix + name):
            self.narrow(name, entry.mode)
        elif not access.is_usual(entry.mode, self._umask):
            set_new_directory_mode(self.path(name), entry.mode | 0o700, above)
        access.give_group(self.path(name), entry.group)

    def make_way(self, name: bytes, own_journals: tuple[bytes, ...] = JOURNALS) -> None:
        """Moves a file and its journals to `top`.replaced, as they may be another run's only copy."""
        for each in name, *(name + end for end in JOURNALS if end not in own_journals):
            if lstat(self.path(each)):
                kept = b"%b%b/%b/%b" % (self.top, REPLACED, self._token, each)
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self.top + REPLACED, 0o700)
                make_directories(os.path.dirname(kept))
                os.rename(self.path(each), kept)

    def make_symlink(self, name: bytes, entry: Entry) -> None:
        self.directory(parent(name))
        os.symlink(entry.link, self.path(name))
        with contextlib.suppress(OSError):
            os.utime(self.path(name), ns=(time.time_ns(), entry.mtime), follow_symlinks=False)

    def link(self, source: bytes, name: bytes) -> bool:
        self.directory(parent(name))
        return hard_link(source, self.path(name))

    def _temporary(self, name: bytes) -> bytes:
        return self.path(os.path.join(parent(name), b"%b%016x" % (TEMPORARY, key(name))))

    def forget_earlier_try(self, name: bytes) -> None:
        """Removes what a rescue was writing under this name when it was killed."""
        if self.is_visible:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(self._temporary(name))

    def create(self, name: bytes, change: Change, mode: int, replaced: os.stat_result | None) -> "StagedFile":
        above = self.directory(parent(name))
        path = final = self.path(name)
        if self.is_visible:
            path = self._temporary(name)
        file = StagedFile(path, access.asked_for(mode, self._umask))
        file.final_path, file.is_sparse, file.group = final, change.entry.is_sparse, change.entry.group
        before = change.was.entry if change.was else None
        is_made_anew = before and before.mode != mode and before.inode not in (0, change.entry.inode)
        is_reset = is_made_anew and access.is_usual(mode, self._umask)
        if replaced and stat.S_ISREG(replaced.st_mode) and not is_reset:
            old = access.of(self._dest.path(change.name), replaced)
            if not before or before.mode != change.entry.mode:
                old = access.when_replacing(old, mode, before.mode if before else 0o666 & ~self._umask)
            file.access = old
        elif access.needs_chmod(mode, self._umask, above):
            file.mode = mode
        return file


def hard_link(source: bytes, target: bytes) -> bool:
    """False if no hard link could be made. BeeGFS can be set to make a symlink instead."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        return False
    if os.path.islink(target) and not os.path.islink(source):
        os.unlink(target)
        return False
    return True


def set_new_directory_mode(path: bytes, mode: int, above: Access) -> None:
    now = stat.S_IMODE(os.lstat(path).st_mode)
    # A project's directory hands down its group through the setgid bit.
    wanted = (now & mode | mode & 0o700 if above.has_default_acl else mode) | now & stat.S_ISGID
    if wanted != now:
        with if_supported():
            os.chmod(path, wanted)


class StagedFile:
    """A new file. Write to it in order, then `finish` or `discard` it."""

    def __init__(self, path: bytes, mode: int) -> None:
        self._path, self._file = path, Handle(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
        self.final_path, self.is_sparse = path, False
        self.access: Access | None = None
        self.mode: int | None = None
        self.group: int | None = None
        self._unflushed = 0

    def write(self, offset: int, data: bytes) -> None:
        if self.is_sparse:
            self._write_sparsely(offset, data)
        else:
            descriptors.write_all(self._file.fd, data, offset)
        self._unflushed += len(data)
        if self._unflushed >= _FLUSH_EVERY:
            self._unflushed = 0
            os.fdatasync(self._file.fd)

    def _write_sparsely(self, offset: int, data: bytes) -> None:
        start = 0
        for at in range(0, len(data) + _PAGE, _PAGE):
            if holes.is_zeros(data[at : at + _PAGE]):
                descriptors.write_all(self._file.fd, data[start:at], offset + start)
                start = at + _PAGE

    def finish(self, size: int, mtime: int | None, flush: bool) -> None:
        if self.is_sparse:
            os.ftruncate(self._file.fd, size)
        if flush:  # Data first: on a file server, writes that are flushed later would set the time again.
            os.fsync(self._file.fd)
        if self.access:
            access.give(self._file.fd, self.access)
        elif self.mode is not None:
            with if_supported():
                os.fchmod(self._file.fd, self.mode)
        access.give_group(self._file.fd, self.group)
        if mtime is not None:
            set_time(self._file.fd, mtime)
        self._file.close()
        if self.final_path != self._path:
            os.rename(self._path, self.final_path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def set_time(file: int | bytes, mtime: int) -> None:
    """Sites purge by access time, so that is the present."""
    try:
        os.utime(file, ns=(time.time_ns(), mtime))
    except OSError as error:
        if error.errno not in descriptors.NOT_SUPPORTED:
            raise
