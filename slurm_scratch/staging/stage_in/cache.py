"""A user's side of the cache: filling an entry, using it, and clearing it. `cachedir` has the format."""

import json
import os
import stat

from slurm_scratch import cachedir
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import explain
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.stage_in.target import Target
from slurm_scratch.units import format_size, share_of


class Unusable(Exception):
    """Why the data is staged as usual."""


class CacheSlot:
    """One entry, whether or not it has been filled."""

    def __init__(self, root: str, user: str, key: str) -> None:
        key = f"{key}-{boot_id()[:8]}"  # What an earlier boot left is not even resumed.
        self._root, self._user, self._key = root, user, key
        self.path = f"{cachedir.user_cache(root, user)}/{key}"
        try:
            self._cache = Handle(os.open(os.path.dirname(self.path), descriptors.DIRECTORY_FLAGS))
            self.directory = descriptors.below(self._cache, key, 0o700)
        except OSError as error:
            raise Unusable(f"cannot use {os.path.dirname(self.path)}: {explain(error)}") from None

    def try_lock(self) -> bool:
        return cachedir.try_lock(self._cache.fd, self._key, self.directory.fd)

    def is_whole(self, name: str) -> bool:
        entry = cachedir.read_entry(self._root, self._user, self._key, self.directory.fd)
        if entry.newer:
            raise Unusable("a later version of slurm-scratch wrote its cache entry")
        return entry.whole and bool(descriptors.lstat(self.directory, f"{cachedir.DATA}/{name}"))

    def prepare(self, name: str, size: int, max_size: int | float) -> Target:
        disk = os.statvfs(self.directory.fd)
        room = min(disk.f_bavail * disk.f_frsize, share_of(max_size, disk.f_blocks * disk.f_frsize))
        if size > room:
            descriptors.remove(self._cache, self._key)
            raise Unusable(f"it takes {format_size(size)}, more than the cache has room for")
        descriptors.remove(self.directory, cachedir.DESCRIPTION)
        data = descriptors.below(self.directory, cachedir.DATA, 0o700)
        return Target(self.directory, data, name, f"{self.path}/{cachedir.DATA}/{name}", read_only=True)

    def seal(self, source: str, files: int, size: int) -> None:
        description = {"format": cachedir.FORMAT, "boot": boot_id()}
        description |= {"source": source, "files": files, "bytes": size}
        descriptors.write_text(self.directory, cachedir.DESCRIPTION, json.dumps(description))

    def use(self, job: str, parent: Handle, name: str) -> None:
        """Pin the entry for as long as `job` runs, and link to it."""
        descriptors.write_text(descriptors.below(self.directory, cachedir.PINS, 0o700), job, "")
        temporary = f".scratch-tmp.{os.urandom(6).hex()}"
        os.symlink(f"{self.path}/{cachedir.DATA}/{name}", temporary, dir_fd=parent.fd)
        os.rename(temporary, name, src_dir_fd=parent.fd, dst_dir_fd=parent.fd)


def check_free_for_link(parent: Handle, name: str) -> None:
    if (found := descriptors.lstat(parent, name)) and not stat.S_ISLNK(found.st_mode):
        raise Unusable("this job already has a copy of its own")


def clear(root: str, user: str) -> tuple[list[cachedir.Entry], list[cachedir.Entry]]:
    """The entries that were removed, and those that had to stay."""
    removed, kept = [], []
    for entry in cachedir.entries(root, user):
        with cachedir.if_unused(root, entry) as cache:
            if cache is None:
                kept.append(entry)
                continue
            # Under another name, what an interrupted removal leaves cannot pass for a whole entry.
            doomed, parent = f"removing-{os.urandom(6).hex()}", Handle(os.dup(cache))
            os.rename(entry.key, doomed, src_dir_fd=cache, dst_dir_fd=cache)
            descriptors.remove(parent, doomed)
            removed.append(entry)
    return removed, kept
