"""Looks at what is in DEST, through no symlink but those in the path that the user gave."""

import contextlib
import ctypes
import errno
import itertools
import os
import stat
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import xxhash

from slurm_scratch import mounts
from slurm_scratch.errors import explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import descriptors, fresh
from slurm_scratch.staging.files.descriptors import Handle, if_supported
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.paths import MOST_LINKS
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.formats import Entry, Known, Stamp

T = TypeVar("T")
R = TypeVar("R")

# SMB, some NFS servers, S3 mounts, exFAT, Lustre and FAT keep times to so many nanoseconds.
_PRECISIONS = (100, 10**3, 10**6, 10**7, 10**9, 2 * 10**9)
# On these, syncfs returns when all is stored. Lustre's does not wait, and BeeGFS and FUSE ignore it.
_CAN_SYNC = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay", "nfs", "nfs4", "ceph")
# Up to so many files are flushed one by one on any filesystem.
FEW = 32
# No name `is_below` this.
NO_DIRECTORY = b"/"
_OTHER_KIND = -1
_KINDS = {stat.S_IFDIR: DIRECTORY, stat.S_IFREG: FILE, stat.S_IFLNK: SYMLINK}
_MOST_REMEMBERED = 20_000


def key(text: bytes) -> int:
    return xxhash.xxh3_64_intdigest(text)


def parent(name: bytes) -> bytes:
    return name.rpartition(b"/")[0]


def ancestors(name: bytes) -> Iterator[bytes]:
    """The directories above a name, the nearest first and without the top."""
    while name := parent(name):
        yield name


def is_below(name: bytes, directory: bytes) -> bool:
    return name.startswith(directory + b"/")


def way_to(path: bytes, moved: Mapping[bytes, bytes]) -> Iterator[bytes]:
    """Each real path that a lookup comes to, symlinks included. `moved` has directories' new places."""
    here, names, links = b"/", path.split(b"/")[::-1], 0
    # The way out of a moved directory leads to where its first name was.
    first_names = {now: was for was, now in reversed(list(moved.items()))}
    while names and links <= MOST_LINKS:
        if (name := names.pop()) == b"..":
            here = first_names.get(here, here)
        here = os.path.normpath(os.path.join(here, name))
        yield (here := moved.get(here, here))
        if os.path.islink(here):
            names += os.path.join(os.path.dirname(here), os.readlink(here)).split(b"/")[::-1]
            here, links = b"/", links + 1


def folded(name: bytes) -> bytes:
    return os.fsencode(unicodedata.normalize("NFC", os.fsdecode(name)).casefold())


def lstat(path: bytes | str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None


def stamp_of(entry: Entry) -> Stamp:
    return Stamp(entry.kind, entry.size, entry.mtime, entry.digest)


def stamps_of(known: Known | None) -> list[Stamp]:
    """The versions at DEST that a node knows of."""
    if not known:
        return []
    return [stamp_of(known.entry)] if known.stamps is None else known.stamps


def same_time(ours: int, theirs: int) -> bool:
    return ours == theirs or any(not theirs % unit and abs(ours - theirs) < unit for unit in _PRECISIONS)


class Dest:
    """A Dest remembers directories, so use one for a single step of a save."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.root = attempt, os.fsencode(attempt.root).rstrip(b"/")
        # The directories that %N makes, which the user may have given as symlinks.
        self.typed = {b"", *(name for prefix in attempt.prefixes for name in ancestors(prefix))}
        device = os.stat(attempt.root).st_dev
        self.filesystem = next((mount.filesystem for mount in mounts.on_device(device)), "")
        self.is_remote = bool(parallel.network_filesystem(device))
        self.can_sync = self.filesystem in _CAN_SYNC
        self._is_directory: dict[bytes, bool] = {}
        self._lookups = [threading.Lock() for _ in range(parallel.MOST_WORKERS)]
        # For each name that has been looked up as a directory, whether anything has it.
        self._is_taken: dict[bytes, bool] = {}
        # The directory that was listed last, and its names by their folded forms.
        self._spelt_directory: bytes | None = None
        self._spellings: dict[bytes, bytes] = {}

    def path(self, name: bytes) -> bytes:
        return b"%b/%b" % (self.root, name)

    def describe(self, name: bytes) -> str:
        return os.fsdecode(self.path(name))

    def cannot_write(self, name: bytes, error: OSError) -> str:
        return f"cannot write {self.describe(name)}: {explain(error)}"

    def workers(self) -> parallel.Growing:
        return parallel.Growing(parallel.MOST_WORKERS if self.is_remote else 1)

    def each(
        self, work: Callable[[T], R], items: Iterable[T], workers: parallel.Growing | None = None
    ) -> Iterator[R]:
        """`map`, with as many lookups in flight as the filesystem needs."""
        batches = parallel.ordered(
            lambda batch: list(map(work, batch)), _batches(items), workers or self.workers()
        )
        return itertools.chain.from_iterable(batches)

    def lstat(self, name: bytes) -> os.stat_result | None:
        """What the server has under a name now. The caller must know that the parent is a real directory."""
        path = self.path(name)
        return None if self.is_remote and fresh.is_missing(path) else lstat(path)

    def stat(self, name: bytes) -> os.stat_result | None:
        try:
            return self.lstat(name) if self.is_directory(parent(name)) else None
        except PermissionError:
            return None

    def is_directory(self, name: bytes) -> bool:
        if (answer := self._is_directory.get(name)) is not None:
            return answer
        known, unknown = self._is_directory, [name]
        while (answer := known.get(unknown[-1])) is None and unknown[-1]:
            unknown.append(parent(unknown[-1]))
        if answer is not None:
            unknown.pop()
        for each in reversed(unknown):
            answer = known[each] = answer is not False and self._look_for_directory(each)
        if len(known) > _MOST_REMEMBERED:
            self._is_directory, self._is_taken = {}, {}
        return bool(answer)

    def _look_for_directory(self, name: bytes) -> bool:
        """Lookups of one name take turns at a server, so threads that want the same share one."""
        with self._lookups[hash(name) % len(self._lookups)]:
            if name not in (known := self._is_directory):
                found, is_typed = None, bool(name) and name in self.typed
                with contextlib.suppress(PermissionError):
                    found = self.lstat(name + b"/." if is_typed else name)
                if not is_typed:
                    self._is_taken[name] = bool(found)
                known[name] = bool(found and stat.S_ISDIR(found.st_mode))
            return known[name]

    def is_free(self, name: bytes) -> bool:
        """Whether nothing has the name. This shares the lookup that the names below it need."""
        return not self.is_directory(name) and self._is_taken.get(name) is False

    def obstacle(self, name: bytes) -> bytes:
        """The name of a file or symlink that stands where this name needs a directory; or nothing."""
        highest = b""
        for directory in ancestors(name):
            if self.is_directory(directory):
                break
            highest = directory
        if highest and (is_taken := self._is_taken.get(highest)) is None:
            is_taken = bool(self.stat(highest))
        return highest if highest and is_taken else b""

    def stamp(self, name: bytes, found: os.stat_result | None) -> Stamp | None:
        if not found:
            return None
        kind = _KINDS.get(stat.S_IFMT(found.st_mode), _OTHER_KIND)
        digest = key(os.readlink(self.path(name))) if kind == SYMLINK else 0
        return Stamp(kind, found.st_size, found.st_mtime_ns, digest)

    def stamp_at(self, name: bytes) -> Stamp | None:
        return self.stamp(name, self.stat(name))

    def has(self, found: Stamp | None, *versions: Stamp) -> bool:
        """Whether what was found is one of these versions. A symlink may not keep its time."""
        for version in versions:
            if not found or found.kind != version.kind:
                continue
            if found.kind != FILE:
                if found.kind == DIRECTORY or found.digest == version.digest:
                    return True
            elif found.size == version.size and (
                same_time(version.mtime, found.mtime) or not self.attempt.terms.keeps_times
            ):
                return True
        return False

    def leads_through(self, name: bytes, text: bytes) -> bool:
        """Whether a symlink with this name and text would lead to itself."""
        here = os.path.realpath(self.path(parent(name)))
        return os.path.join(here, os.path.basename(name)) in way_to(os.path.join(here, text), {})

    def is_spelt_otherwise(self, name: bytes) -> bool:
        """Whether a DEST that ignores case has another name that answers to this one."""
        directory, _, own = name.rpartition(b"/")
        if self._spelt_directory != directory:
            names = os.listdir(self.path(directory)) if self.is_directory(directory) else ()
            self._spelt_directory, self._spellings = directory, {folded(each): each for each in names}
        return self._spellings.get(folded(own), own) != own

    def flush(self, paths: Iterable[bytes], count: int) -> None:
        """Has these files or directories stored, with one call if they are many and that is enough."""
        # syncfs also reports what anyone else's write to this filesystem has met, however long ago.
        if count <= FEW or not self.can_sync or not _sync_filesystem(self.path(b"")):
            parallel.for_each(flush_one, paths, self.workers())


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    """The first batches are small, so that a few items still spread over many threads."""
    iterator = iter(items)
    for count in itertools.count():
        if not (batch := list(itertools.islice(iterator, min(64, 1 + count // 16)))):
            return
        yield batch


def _sync_filesystem(path: bytes) -> bool:
    directory = descriptors.open_directory(path)
    return not ctypes.CDLL(None).syncfs(directory.fd)


def flush_one(path: bytes | str) -> None:
    try:
        file = Handle(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            return
        raise
    with if_supported():
        os.fsync(file.fd)


def make_directories(path: bytes) -> None:
    """Like os.makedirs, for any depth."""
    missing = [path]
    while missing:
        try:
            os.mkdir(missing[-1])
        except FileNotFoundError:
            missing.append(os.path.dirname(missing[-1]))
            continue
        except FileExistsError:
            if not os.path.isdir(missing[-1]):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), missing[-1]) from None
        missing.pop()


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
