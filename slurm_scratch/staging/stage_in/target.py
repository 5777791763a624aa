"""Where a source lands on a node. A new tree is built out of sight and takes its name when it is whole."""

import abc
import os
import stat
import time
from collections.abc import Iterable

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.locks import try_lock
from slurm_scratch.staging.files.manifest import DIRECTORY, Entry, Manifest
from slurm_scratch.staging.files.writer import Destination

# `layout.WORK` has a work directory for each target, which holds these names.
_TREE, _TEMPORARIES, _ORIGIN = "tree", "tmp", "origin"
_WRITING, _RECEIPT, _HOLDER = "writing", "receipt", "holder"


def try_lock_for(work: Handle, transfer: str) -> bool:
    """Lock a target, and write down which transfer has it."""
    if locked := try_lock(work):
        descriptors.write_text(work, _HOLDER, transfer)
    return locked


def is_locked_for(work: Handle, transfer: str) -> bool:
    """Whether another node has locked the target for this transfer, as where nodes share their scratch."""
    return descriptors.read_text(work, _HOLDER) == transfer


def write_receipt(work: Handle, key: str) -> None:
    descriptors.write_text(work, _RECEIPT, key)


def has_receipt(work: Handle, key: str, within: float) -> bool:
    """Whether this very copy was completed, on all nodes, in the last `within` seconds."""
    found = descriptors.lstat(work, _RECEIPT)
    is_recent = found is not None and found.st_mtime > time.time() - within
    return is_recent and descriptors.read_text(work, _RECEIPT) == key


def origin_of(work: Handle) -> str:
    return descriptors.read_text(work, _ORIGIN)


def set_origin(work: Handle, origin: str) -> int:
    """Note where the target's files come from, and return the time since which they have come from there."""
    if origin_of(work) != origin:
        descriptors.remove(work, _TREE)
        descriptors.write_text(work, _ORIGIN, origin)
    return os.stat(_ORIGIN, dir_fd=work.fd).st_ctime_ns


class Adapter(abc.ABC):
    """Changes a new tree, which is at `built`, before it takes the name `path`."""

    def __init__(self, built: str, path: str, origin: str, meter: Meter) -> None:
        self.built, self.path, self.origin, self.meter = built, path, origin, meter

    @abc.abstractmethod
    def adapt(self, entries: Iterable[Entry]) -> None: ...


class Target:
    """The caller holds the lock on `work`. What an earlier transfer left there is used again.

    With an empty `name`, files go straight into `parent`."""

    def __init__(
        self,
        work: Handle,
        parent: Handle,
        name: str,
        label: str,
        *,
        read_only: bool = False,
        for_group: bool = False,
    ) -> None:
        self._work, self._parent, self._name, self.label = work, parent, os.fsencode(name), label
        self._read_only, self._for_group = read_only, for_group
        self.destination: Destination | None = None
        # Whether the tree is built out of sight, and whether an older copy has its name.
        self._is_new, self._has_older = True, False

    def open(self, origin: str, key: str, apart: bool = False) -> tuple[Destination, int]:
        """The destination, and the time from which the files in it have come from `origin`.

        With `apart`, an older copy is not touched before `publish`: a stream's checksum comes at its end."""
        work = self._work
        since = set_origin(work, origin)
        # A writer that was killed may have left a short file, which only the same copy is sure to replace.
        if descriptors.read_text(work, _WRITING) not in ("", key):
            self.discard()
        descriptors.write_text(work, _WRITING, key)
        descriptors.remove(work, _TEMPORARIES)
        found = descriptors.lstat(self._parent, self._name or b".")
        self._has_older = bool(found and not stat.S_ISLNK(found.st_mode))
        self._is_new = apart or not self._has_older
        root, top = (work, _TREE.encode()) if self._is_new else (self._parent, self._name)
        temporaries = descriptors.below(work, _TEMPORARIES, 0o700)
        self.destination = Destination(
            root,
            top,
            self.label,
            hidden=self._is_new,
            read_only=self._read_only,
            for_group=self._for_group,
            temporaries=temporaries,
        )
        return self.destination, since

    @property
    def built(self) -> str:
        """Where a new tree is until it is published."""
        return f"/proc/self/fd/{self._work.fd}/{_TREE}"

    def publish(self, entries: Iterable[Entry] = ()) -> None:
        """Give a new tree its name. `entries` are needed only for a tree that was written `apart`."""
        if not self._is_new:
            return
        if self._has_older:
            self._merge(entries)
            return
        work, parent, name = self._work.fd, self._parent.fd, self._name
        built = os.stat(_TREE, dir_fd=work, follow_symlinks=False)
        if is_directory := stat.S_ISDIR(built.st_mode):
            os.chmod(_TREE, 0o700, dir_fd=work)  # Moving a directory writes to it.
            if (found := descriptors.lstat(self._parent, name)) and stat.S_ISLNK(found.st_mode):
                os.unlink(name, dir_fd=parent)
        os.rename(_TREE, name, src_dir_fd=work, dst_dir_fd=parent)
        if is_directory:
            os.chmod(name, stat.S_IMODE(built.st_mode), dir_fd=parent)
            os.utime(name, ns=(built.st_atime_ns, built.st_mtime_ns), dir_fd=parent)

    def _merge(self, entries: Iterable[Entry]) -> None:
        """Move each new file over the older copy's."""
        older = Destination(self._parent, self._name, self.label)
        newer = Destination(self._work, _TREE.encode(), self.label)
        directories, others = Manifest(), Manifest()
        for entry in entries:
            (directories if entry.kind == DIRECTORY else others).add(entry)
        for entry in directories:  # This makes them writable.
            newer.make_directory(entry)
            older.make_directory(entry)
        for entry in others:
            try:
                (here, name), (there, _) = newer.place(entry.path), older.place(entry.path)
                if descriptors.lstat(here, name):  # A name may be listed twice.
                    os.rename(name, name, src_dir_fd=here.fd, dst_dir_fd=there.fd)
            except OSError as error:
                raise older.failure(entry, error) from None
        for entry in reversed(directories):
            older.finish_directory(entry)
        self.discard()

    def make_writable(self, entries: Iterable[Entry], meter: Meter) -> None:
        """Let the owner write to each entry of the published tree."""
        copy = Destination(self._parent, self._name, self.label)
        for entry in entries:
            meter.advance(0)
            found = None if entry.mode & stat.S_IWUSR else copy.stat(entry.path)
            if found and not stat.S_ISLNK(found.st_mode):
                directory, name = copy.place(entry.path)
                os.chmod(name, stat.S_IMODE(found.st_mode) | stat.S_IWUSR, dir_fd=directory.fd)

    def discard(self) -> None:
        descriptors.remove(self._work, _TREE)

    def close(self) -> None:
        if self.destination:
            self.destination.close()
            descriptors.remove(self._work, _WRITING)
