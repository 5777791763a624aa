"""Writes entries below one directory, through no symlink. A file appears whole or not at all."""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Iterator
from typing import Protocol

import xxhash

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.files import descriptors, page_cache
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK, Piece
from slurm_scratch.staging.files.manifest import DIRECTORY, HARDLINK, SYMLINK, Entry

TEMPORARY = descriptors.TEMPORARY.encode()

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_OPEN_DIRECTORIES = 128
_STOPPED = "the copy was stopped"


class NoSpace(ScratchError):
    """The disk or a quota is full."""


class Unfinished:
    """A file that is being written. Once it is open, it has a temporary `name` in `directory`."""

    file: Handle
    directory: Handle

    def __init__(self, entry: Entry) -> None:
        self._entry, self.left, self.name = entry, entry.size, b""
        self.lock, self._writing = threading.Lock(), threading.Lock()
        self._past_cache: Handle | None = None
        self._may_go_past = entry.stored >= entry.size

    def write(self, data: bytes | memoryview, offset: int) -> None:
        """Empty `data` stands for a hole."""
        if not data:
            os.ftruncate(self.file.fd, self._entry.size)
        elif not self._write_past_cache(data, offset):
            with self._writing:  # A local filesystem lets one thread write at a time, and the others spin.
                _write(self.file.fd, data, offset)

    def _write_past_cache(self, data: bytes | memoryview, offset: int) -> bool:
        if len(data) != BLOCK or offset % BLOCK or not page_cache.is_full():
            return False
        with self.lock:
            if self._may_go_past:
                self._past_cache = page_cache.open_past(self.file.fd, self._entry.size)
                self._may_go_past = False
        try:
            return bool(self._past_cache and os.pwrite(self._past_cache.fd, data, offset) == BLOCK)
        except OSError as error:
            if error.errno != errno.EINVAL:  # That says that the data is not aligned as this disk needs.
                raise
            return False


class Watcher(Protocol):
    def before_writing(self, length: int) -> None:
        """Runs before `length` bytes are written, and may refuse them with an OSError."""

    def after_writing(self, entry: Entry, copy: "Destination") -> None:
        """Runs once a file is whole."""


class Destination:
    """Entries go to `top`/PATH below `root`; `label` is that place as messages name it.

    hidden       nobody looks here yet, so a small file needs no temporary name
    for_group    the group may read all that the owner may, and nothing runs as the owner
    temporaries  where unfinished files are kept, if not beside their final names
    """

    def __init__(
        self,
        root: Handle,
        top: bytes,
        label: str,
        *,
        hidden: bool = False,
        read_only: bool = False,
        for_group: bool = False,
        temporaries: Handle | None = None,
    ) -> None:
        self.root, self.label = root, label
        self._top, self._hidden, self._temporaries = top, hidden, temporaries
        self._prefix = top + b"/" if top else b""
        self._mask = 0o7555 if read_only else 0o7777
        self._for_group = for_group
        self.watcher: Watcher | None = None
        self._token = os.urandom(6).hex().encode()
        self._directories: dict[bytes, Handle] = {}
        self._unfinished: dict[int, Unfinished] = {}
        self._lock = threading.Lock()
        self._closed = False
        # The modes that a new file has been seen to get just by asking, whatever the umask.
        self._granted: set[int] = set()
        self.files = 0

    def describe(self, path: bytes) -> str:
        return os.path.join(self.label, os.fsdecode(path)) if path else self.label

    def failure(self, entry: Entry, error: OSError) -> ScratchError:
        kind = NoSpace if error.errno in (errno.ENOSPC, errno.EDQUOT) else ScratchError
        in_the_way = error.errno in (errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENOTEMPTY)
        hint = "something of another kind has that name, or its directory's; move it away"
        message = f"cannot write {self.describe(entry.path)}: {explain(error)}"
        return kind(message, hint if in_the_way else None)

    def _mode(self, entry: Entry) -> int:
        mode = entry.mode & self._mask
        if not self._for_group:
            return mode
        is_executable = entry.kind == DIRECTORY or mode & 0o111
        return mode & 0o777 | (0o550 if is_executable else 0o440)

    def _directory(self, path: bytes, mode: int | None = 0o777) -> Handle:
        if not (directory := self._directories.get(path)):
            parent, _, name = path.rpartition(b"/")
            known = self._directories.get(parent)
            directory = descriptors.below(known or self.root, name if known else path, mode)
            with self._lock:
                if len(self._directories) >= _OPEN_DIRECTORIES:
                    del self._directories[next(iter(self._directories))]
                self._directories[path] = directory
        return directory

    def place(self, path: bytes, mode: int | None = 0o777) -> tuple[Handle, bytes]:
        parent, _, name = (self._prefix + path if path else self._top).rpartition(b"/")
        return self._directory(parent, mode), name or b"."

    def stat(self, path: bytes) -> os.stat_result | None:
        try:
            return descriptors.lstat(*self.place(path, None))
        except OSError:
            return None

    def _temporary_name(self, path: bytes) -> bytes:
        return b"%b%b.%b" % (TEMPORARY, self._token, xxhash.xxh3_64_hexdigest(path).encode())

    def write(self, piece: Piece) -> None:
        entry, offset, length, data = piece
        if not self._hidden or len(data) != entry.size:
            with self.filling(entry, length, is_hole=not data) as unfinished:
                unfinished.write(data, offset)
            return
        if self._closed:
            raise ScratchError(_STOPPED)
        try:
            directory, name = self.place(entry.path)
            fd = self._create(directory, name, mode := self._mode(entry))
            try:
                try:
                    _write(fd, data, 0)
                    self._stamp(fd, entry, mode)
                finally:
                    os.close(fd)
            except BaseException:
                os.unlink(name, dir_fd=directory.fd)
                raise
        except OSError as error:
            raise self.failure(entry, error) from None
        self._count(entry)

    def _count(self, entry: Entry) -> None:
        with self._lock:
            self._unfinished.pop(entry.number, None)
            self.files += 1
        if self.watcher:
            self.watcher.after_writing(entry, self)

    @contextlib.contextmanager
    def filling(self, entry: Entry, length: int, is_hole: bool = False) -> Iterator[Unfinished]:
        """The caller writes `length` more of a file's bytes. After the last ones, the file takes its name."""
        with self._lock:
            if self._closed:
                raise ScratchError(_STOPPED)
            unfinished = self._unfinished.setdefault(entry.number, Unfinished(entry))
        try:
            if self.watcher:
                self.watcher.before_writing(0 if is_hole else length)
            self._open(entry, unfinished)
            yield unfinished
            with unfinished.lock:  # After this, only the thread that brought the last bytes uses the file.
                unfinished.left = left = unfinished.left - length
            if not left:
                self._commit(entry, unfinished)
        except OSError as error:
            raise self.failure(entry, error) from None

    def _open(self, entry: Entry, unfinished: Unfinished) -> None:
        with unfinished.lock:
            if self._closed:
                raise ScratchError(_STOPPED)
            if not unfinished.name:
                directory = self._temporaries
                if not directory:
                    directory, _ = self.place(entry.path)
                name = self._temporary_name(entry.path)
                unfinished.file = Handle(self._create(directory, name, self._mode(entry)))
                unfinished.directory, unfinished.name = directory, name

    def _create(self, directory: Handle, name: bytes, mode: int) -> int:
        try:
            return os.open(name, _CREATE, mode & 0o777, dir_fd=directory.fd)
        except FileExistsError:
            os.unlink(name, dir_fd=directory.fd)
            return os.open(name, _CREATE, mode & 0o777, dir_fd=directory.fd)

    def _stamp(self, fd: int, entry: Entry, mode: int) -> None:
        try:
            os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))
            if mode in self._granted:
                return
            if stat.S_IMODE(os.fstat(fd).st_mode) == mode:
                self._granted.add(mode)
            else:
                os.fchmod(fd, mode)
        except OSError as error:
            if error.errno not in descriptors.NOT_SUPPORTED:
                raise

    def _commit(self, entry: Entry, unfinished: Unfinished) -> None:
        self._stamp(unfinished.file.fd, entry, self._mode(entry))
        unfinished.file.close()
        parent, name = self.place(entry.path)
        os.rename(unfinished.name, name, src_dir_fd=unfinished.directory.fd, dst_dir_fd=parent.fd)
        self._count(entry)

    def close(self) -> None:
        """Delete what there is of each unfinished file."""
        with self._lock:
            self._closed, abandoned, self._unfinished = True, self._unfinished, {}
        for unfinished in abandoned.values():
            # A thread that is stuck on a dead server may never let go.
            if unfinished.lock.acquire(timeout=2):
                with contextlib.suppress(OSError):
                    if unfinished.name:
                        os.unlink(unfinished.name, dir_fd=unfinished.directory.fd)
                unfinished.lock.release()

    def make_directory(self, entry: Entry) -> None:
        """The directory, new or not, stays writable until `finish_directory`."""
        try:
            parent, name = self.place(entry.path)
            try:
                os.mkdir(name, entry.mode & 0o777 | 0o700, dir_fd=parent.fd)
            except FileExistsError:
                found = os.stat(name, dir_fd=parent.fd, follow_symlinks=False)
                if not stat.S_ISDIR(found.st_mode):
                    raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
                if found.st_mode & 0o700 != 0o700 and found.st_uid == os.geteuid():
                    os.chmod(name, stat.S_IMODE(found.st_mode) | 0o700, dir_fd=parent.fd)
        except OSError as error:
            raise self.failure(entry, error) from None

    def _has_link(self, entry: Entry) -> bool:
        if not (found := self.stat(entry.path)):
            return False
        if entry.kind == HARDLINK:
            return bool((first := self.stat(entry.first_name)) and os.path.samestat(first, found))
        parent, name = self.place(entry.path)
        return stat.S_ISLNK(found.st_mode) and os.readlink(name, dir_fd=parent.fd) == entry.link_text

    def make_link(self, entry: Entry) -> None:
        try:
            if self._has_link(entry):
                return
            (parent, name), temporary = self.place(entry.path), self._temporary_name(entry.path)
            descriptors.remove(parent, temporary)
            try:
                if entry.kind == SYMLINK:
                    os.symlink(entry.link_text, temporary, dir_fd=parent.fd)
                    with contextlib.suppress(OSError):
                        os.utime(temporary, ns=(entry.mtime_ns,) * 2, dir_fd=parent.fd, follow_symlinks=False)
                else:
                    home, first = self.place(entry.first_name, None)
                    os.link(first, temporary, src_dir_fd=home.fd, dst_dir_fd=parent.fd, follow_symlinks=False)
                os.rename(temporary, name, src_dir_fd=parent.fd, dst_dir_fd=parent.fd)
            except BaseException:
                descriptors.remove(parent, temporary)
                raise
        except OSError as error:
            raise self.failure(entry, error) from None

    def make_new_symlink(self, entry: Entry) -> None:
        """As `make_link`, but where the name is free this takes one system call and sets no mtime."""
        try:
            parent, name = self.place(entry.path)
            os.symlink(entry.link_text, name, dir_fd=parent.fd)
        except FileExistsError:
            self.make_link(entry)
        except OSError as error:
            raise self.failure(entry, error) from None

    def finish_directory(self, entry: Entry) -> None:
        """Set a directory's mode and time, once nothing more will be written in it."""
        try:
            directory = descriptors.below(*self.place(entry.path), None)
            if entry.path or self._top:  # The root is the user's own, and stays as it is.
                # A project's directory hands down its group through this bit.
                inherited = os.fstat(directory.fd).st_mode & stat.S_ISGID
                with descriptors.if_supported():
                    os.fchmod(directory.fd, self._mode(entry) | inherited)
                with descriptors.if_supported():
                    os.utime(directory.fd, ns=(entry.mtime_ns, entry.mtime_ns))
        except OSError as error:
            raise self.failure(entry, error) from None


def _write(fd: int, data: bytes | memoryview, offset: int) -> None:
    descriptors.write_all(fd, data, offset)
    page_cache.written(fd, offset, len(data))
