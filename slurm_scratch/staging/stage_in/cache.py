"""A user's side of the cache: filling an entry, using it, and clearing it. `cachedir` has the format."""

import contextlib
import glob
import json
import os
import pwd
import stat
from collections.abc import Mapping

from slurm_scratch import cachedir
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import explain
from slurm_scratch.slurm.job import job_id
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.stage_in.target import Target
from slurm_scratch.units import share_of

# In an entry of several files from one directory: for each name, the key that it has when it is cached alone.
_MEMBERS = "members.json"


class Unusable(Exception):
    """The cache cannot be used, for the reason given, so the source is staged without it."""


class CacheSlot:
    """One entry, whether or not it has been filled. `key` is the name of its directory.

    With a `group`, it is among the user's shared entries. With `make`, a missing directory is made."""

    def __init__(self, root: str, user: str, key: str, group: int | None, make: bool = True) -> None:
        self._root, self.user, self._key, self._group = root, user, key, group
        self._is_shared = group is not None
        cache = cachedir.user_cache(root, user, self._is_shared)
        self.path = f"{cache}/{key}"
        try:
            self._cache = Handle(os.open(cache, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW))
            self.directory = descriptors.below(self._cache, key, 0o700 if make else None)
        except OSError as error:
            raise Unusable(f"cannot use {cache}: {explain(error)}") from None

    def try_lock(self) -> bool:
        return cachedir.try_lock(self._cache.fd, self._key, self.directory.fd)

    def is_open_to_group(self) -> bool:
        """Whether members can enter the entry. Any of them can then take its lock, and keep it."""
        return self._is_shared and bool(os.fstat(self.directory.fd).st_mode & stat.S_IXGRP)

    def is_whole(self, name: str) -> bool:
        entry = cachedir.read_entry(self._root, self.user, self._key, self.directory.fd)
        if entry.newer:
            raise Unusable("a later version of slurm-scratch wrote its cache entry")
        is_sealed = not self._is_shared or self.is_open_to_group()
        has_copy = bool(descriptors.lstat(self.directory, f"{cachedir.DATA}/{name}"))
        return entry.whole and is_sealed and has_copy

    def is_trusted(self) -> bool:
        """Whether a member of the group made it for the group. Root made the directory that it is in. The
        entry's own group proves nothing, as anyone can get that from a set-gid directory."""
        if self._group is None:
            return True
        found = os.fstat(self.directory.fd)
        if (found.st_uid, found.st_gid) != (os.fstat(self._cache.fd).st_uid, self._group):
            return False
        try:
            maker = pwd.getpwuid(found.st_uid)
        except KeyError:
            return False
        return found.st_uid == os.geteuid() or self._group in os.getgrouplist(maker.pw_name, maker.pw_gid)

    def room(self, max_size: int | float, part_of_free: float, reusable: int) -> float:
        disk = os.statvfs(self.directory.fd)
        free = disk.f_bavail * disk.f_frsize * part_of_free
        return min(free + reusable, share_of(max_size, disk.f_blocks * disk.f_frsize))

    def give_up(self) -> None:
        """Remove the entry unless it is pinned. A job under --background may be reading an unfinished one."""
        if not descriptors.lstat(self.directory, cachedir.PINS):
            descriptors.remove(self._cache, self._key)

    def prepare(self, name: str) -> Target:
        if self._group is not None:  # All that is made in it inherits the group, which cannot enter it yet.
            os.fchown(self.directory.fd, -1, self._group)
            os.fchmod(self.directory.fd, stat.S_ISGID | 0o700)
        descriptors.remove(self.directory, cachedir.DESCRIPTION)
        data = descriptors.below(self.directory, cachedir.DATA, 0o700)
        return Target(self.directory, data, name, self.copy(name), read_only=True, for_group=self._is_shared)

    def copy(self, name: str) -> str:
        return f"{self.path}/{cachedir.DATA}/{name}"

    def reuse(self, members: Mapping[str, str], into: Handle) -> int:
        """Link the files that other entries hold already, and count them. `members` has each one's key."""
        lacking = dict(members)
        for entry in cachedir.entries_of(self._root, self.user, self._is_shared):
            if not entry.whole:
                continue
            with contextlib.suppress(OSError, ValueError, KeyError):
                other = descriptors.below(self._cache, entry.key, None)
                for name, path in _paths_in(other, entry.key, lacking).items():
                    descriptors.remove(into, name)
                    os.link(path, name, src_dir_fd=other.fd, dst_dir_fd=into.fd, follow_symlinks=False)
                    del lacking[name]
        return len(members) - len(lacking)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._key, dir_fd=self._cache.fd)

    def seal(self, source: str, files: int, size: int, name: str, members: Mapping[str, str]) -> None:
        if members:
            descriptors.write_text(self.directory, _MEMBERS, json.dumps({"name": name, "keys": members}))
        description = {"format": cachedir.FORMAT, "boot": boot_id()}
        description |= {"source": source, "files": files, "bytes": size}
        descriptors.write_text(self.directory, cachedir.DESCRIPTION, json.dumps(description))
        if self._is_shared:
            self._open_to_group()

    def _open_to_group(self) -> None:
        """Whatever the umask was, members can write only among the pins, and remove none but their own."""
        descriptors.below(self.directory, cachedir.PINS, 0o700)
        directories = {cachedir.PINS: 0o3770, cachedir.DATA: 0o2750}
        for name in os.listdir(self.directory.fd):
            is_directory = stat.S_ISDIR(os.lstat(name, dir_fd=self.directory.fd).st_mode)
            os.chmod(name, directories.get(name, 0o700 if is_directory else 0o640), dir_fd=self.directory.fd)
        os.fchmod(self.directory.fd, 0o2750)

    def pin(self, job: str) -> bool:
        """Keep the entry for as long as `job` runs, or is parked. False if the pin is another user's."""
        pins = descriptors.below(self.directory, cachedir.PINS, 0o700)
        with contextlib.suppress(FileExistsError):
            os.close(os.open(job, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=pins.fd))
        os.utime(pins.fd)
        return os.lstat(job, dir_fd=pins.fd).st_uid == os.geteuid()


def _paths_in(entry: Handle, key: str, wanted: Mapping[str, str]) -> dict[str, str]:
    """Where in an entry each of the wanted files is, if it is there in that version."""
    if not descriptors.lstat(entry, _MEMBERS):
        alone = key.rpartition("-")[0]
        return {name: f"{cachedir.DATA}/{name}" for name, version in wanted.items() if version == alone}
    with open(os.open(_MEMBERS, os.O_RDONLY, dir_fd=entry.fd), "rb") as file:
        members = json.load(file)
    same = (name for name, version in members["keys"].items() if wanted.get(name) == version)
    return {name: f"{cachedir.DATA}/{members['name']}/{name}" for name in same}


def link(path: str, parent: Handle, name: str) -> None:
    temporary = descriptors.temporary_name()
    os.symlink(path, temporary, dir_fd=parent.fd)
    os.rename(temporary, name, src_dir_fd=parent.fd, dst_dir_fd=parent.fd)


def withdraw(root: str, user: str, source: str) -> None:
    """Close the entries that the user has shared of a source, which the group may no longer read."""
    for entry in cachedir.entries(root, user):
        if entry.is_shared and entry.source == source:
            with contextlib.suppress(FileNotFoundError):  # The sweep may have taken it.
                os.chmod(f"{entry.parent(root)}/{entry.key}", 0o700)


def clear(root: str, user: str) -> tuple[list[cachedir.CacheEntry], list[cachedir.CacheEntry]]:
    """The entries and kernel caches that were removed, and those that had to stay."""
    removed: list[cachedir.CacheEntry] = []
    kept: list[cachedir.CacheEntry] = []
    for entry in cachedir.entries(root, user, others=True):
        if entry.ours or entry.key.startswith(cachedir.KERNELS):
            is_gone = _remove_entry(root, entry) if entry.ours else _remove_kernels(root, entry)
            (removed if is_gone else kept).append(entry)
    for path in glob.glob(f"{glob.escape(cachedir.user_cache(root, user))}/{cachedir.ENVIRONMENT}*"):
        if os.path.islink(path) and not os.path.exists(path):
            os.unlink(path)
    return removed, kept


def _remove_entry(root: str, entry: cachedir.CacheEntry) -> bool:
    with cachedir.if_unused(root, entry) as cache:
        if cache is not None:
            _remove(Handle(os.dup(cache)), entry.key)
        return cache is not None


def _remove_kernels(root: str, entry: cachedir.CacheEntry) -> bool:
    """Remove a kernel cache unless the user has another job on this node, which may be using it."""
    if set(cachedir.running_jobs(root, entry.user)) - {job_id()}:
        return False
    _remove(descriptors.open_directory(entry.parent(root)), entry.key)
    return True


def _remove(cache: Handle, key: str) -> None:
    # Under another name, what an interrupted removal leaves cannot pass for a whole entry.
    doomed = f"removing-{os.urandom(6).hex()}"
    os.rename(key, doomed, src_dir_fd=cache.fd, dst_dir_fd=cache.fd)
    with contextlib.suppress(PermissionError):  # What another member has put among the pins is the sweep's.
        descriptors.remove(cache, doomed)
