"""The cache's format on disk, which users' commands write and root's sweep reads.

    cache/$USER/KEY/     an entry; whoever fills, pins or removes it holds a flock on this directory
      data/NAME          the read-only copy
      pins/JOBID         a job that has used it; this directory's mtime is the last use
      entry.json         format, boot, source, files and bytes; written last, so it marks a whole entry
      versions           a hash of each file's name and version, so that a later entry can take it over
    cache/$USER/kernels-NAME/   what a compiler keeps for all of the user's jobs; no entry
    cache/$USER/env-VERSION-NAME   a link to an environment's entry, whose own name differs between nodes
    cache/.groups/$USER/KEY/    an entry that its directory's group may read and pin

An entry is good for one boot. It is not flushed, which would make the first read slower than an uncached
one, so a power cut can leave files that look whole and are not.

A user owns all of these files, so they are read through descriptors, following no link, entering no mount
and trusting no size. The user may also keep other files beside the entries.
"""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from slurm_scratch import jobdir, layout, mounts
from slurm_scratch.boot import boot_id

FORMAT = 1
DATA, PINS, DESCRIPTION = "data", "pins", "entry.json"
GROUPS = os.path.basename(layout.SHARED_CACHE)
KERNELS, ENVIRONMENT = "kernels-", "env-"

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_OUR_NAMES = r"[0-9a-f]{32}(-[0-9]+)?-[0-9a-f]{8}|removing-[0-9a-f]{12}"


class CacheEntry(NamedTuple):
    user: str
    key: str
    source: str = ""
    files: int = 0
    size: int = 0
    last_used: float = 0
    whole: bool = False
    # Written by a later release, whose jobs may use it with no pin that this release knows.
    newer: bool = False
    # The jobs on this node that use it, or whose parked results may link into it.
    jobs: tuple[str, ...] = ()
    # False for a file or folder that the user put there.
    ours: bool = True
    is_shared: bool = False

    def parent(self, root: str) -> str:
        return user_cache(root, self.user, self.is_shared)


@contextlib.contextmanager
def opened(path: str, parent: int | None = None) -> Iterator[int]:
    directory = os.open(path, _DIRECTORY) if parent is None else mounts.open_below(path, parent)
    try:
        yield directory
    finally:
        os.close(directory)


def area(root: str, is_shared: bool) -> str:
    """The directory, owned by root, in which each user has a cache directory."""
    return f"{layout.cache_dir(root)}/{GROUPS}" if is_shared else layout.cache_dir(root)


def user_cache(root: str, user: str, is_shared: bool = False) -> str:
    return f"{area(root, is_shared)}/{user}"


def kernel_cache(root: str, user: str, compiler: str) -> str:
    return f"{user_cache(root, user)}/{KERNELS}{compiler}"


def owners(root: str, is_shared: bool) -> list[str]:
    return [name for name in _names(area(root, is_shared)) if name != GROUPS]


def entries(root: str, user: str | None = None, *, others: bool = False) -> list[CacheEntry]:
    """One user's entries, or everyone's that the caller may read; the least recently used first.

    `others` adds whatever else a user owns in their cache directories.
    """
    found: list[CacheEntry] = []
    for is_shared in False, True:
        for owner in [user] if user else owners(root, is_shared):
            with contextlib.suppress(OSError):
                found += entries_of(root, owner, is_shared, others=others)
    return sorted(found, key=lambda entry: entry.last_used)


def entries_of(root: str, user: str, is_shared: bool, *, others: bool = False) -> list[CacheEntry]:
    found = []
    with opened(area(root, is_shared)) as caches, opened(user, caches) as cache:
        for key in os.listdir(cache):
            with contextlib.suppress(OSError):
                entry, uid = _read(root, user, key, cache, is_shared)
                if entry.ours or (others and uid == os.fstat(cache).st_uid):
                    found.append(entry)
    return found


def _read(root: str, user: str, key: str, cache: int, is_shared: bool) -> tuple[CacheEntry, int]:
    """The entry or other file called `key`, and its owner's uid."""
    try:
        with opened(key, cache) as directory:
            return read_entry(root, user, key, directory, is_shared), os.fstat(directory).st_uid
    except NotADirectoryError:
        found = os.lstat(key, dir_fd=cache)
        other = CacheEntry(user, key, last_used=found.st_mtime, ours=False, is_shared=is_shared)
        return other, found.st_uid


def running_jobs(root: str, user: str) -> list[str]:
    """A job's directory, or a link of its name, exists from its prolog to its epilog."""
    return [job for job in _names(layout.user_dir(root, user)) if job.isdigit()]


def _pinning(root: str, user: str, pins: int, is_shared: bool) -> Iterator[str]:
    """The running or parked jobs that have a pin. Parked jobs come last, as a job may be parked meanwhile."""
    yield from (job for job in running_jobs(root, user) if _owner(job, pins) is not None)
    if is_shared:
        yield from _members_pinning(pins)
    parked = _names(f"{layout.state_dir(root)}/parked-jobs")
    yield from (job for job in parked if _owner(job, pins) is not None)


def _members_pinning(pins: int) -> Iterator[str]:
    # Only root can list other users' jobs, or read whose they are. Anyone can ask whether one exists.
    for job in filter(str.isdecimal, _names(layout.EXPORTS) if os.geteuid() == 0 else os.listdir(pins)):
        if (uid := _owner(job, pins)) is not None and os.path.exists(f"{layout.EXPORTS}/{job}"):
            directory = jobdir.published(job).path
            if not directory or uid == _owner(os.path.dirname(directory)):
                yield job


def read_entry(root: str, user: str, key: str, directory: int, is_shared: bool = False) -> CacheEntry:
    description = _description(directory)

    def number(name: str) -> int:
        value = description.get(name)
        return min(max(value, 0), 1 << 62) if isinstance(value, int) else 0

    last_used, jobs = os.fstat(directory).st_mtime, []
    with contextlib.suppress(OSError), opened(PINS, directory) as pins:
        last_used = os.fstat(pins).st_mtime
        jobs = sorted(set(_pinning(root, user, pins, is_shared)))
    source, version = str(description.get("source", "")), number("format")
    boot = boot_id()
    whole = version == FORMAT and description.get("boot", boot) == boot
    newer = version > FORMAT
    has_our_parts = None not in (_owner(DATA, directory), _owner(PINS, directory))
    ours = bool(version or has_our_parts or re.fullmatch(_OUR_NAMES, key))
    files, size = number("files"), number("bytes")
    return CacheEntry(user, key, source, files, size, last_used, whole, newer, tuple(jobs), ours, is_shared)


def try_lock(cache: int, key: str, directory: int) -> bool:
    """Take an entry's lock, until `directory` is closed. False if another has it, or the entry is gone."""
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(directory), os.stat(key, dir_fd=cache, follow_symlinks=False))
    except (BlockingIOError, FileNotFoundError):
        return False


@contextlib.contextmanager
def if_unused(root: str, entry: CacheEntry) -> Iterator[int | None]:
    """Lock `entry` and give its parent's descriptor, to rename it away. None if the entry must stay."""
    with contextlib.ExitStack() as stack:
        try:
            cache = stack.enter_context(opened(entry.parent(root)))
            directory = stack.enter_context(opened(entry.key, cache))
            is_locked = try_lock(cache, entry.key, directory)
            now = is_locked and read_entry(root, entry.user, entry.key, directory, entry.is_shared)
        except OSError:
            now = False
        yield cache if now and now.ours and not now.jobs and not now.newer else None


def _names(path: str) -> list[str]:
    try:
        with opened(path) as directory:
            return sorted(os.listdir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _owner(name: str, directory: int | None = None) -> int | None:
    try:
        return os.lstat(name, dir_fd=directory).st_uid
    except OSError:
        return None


def _description(directory: int) -> dict[str, Any]:
    try:
        descriptor = mounts.open_below(DESCRIPTION, directory, regular_file=True)
        with open(descriptor, "rb", buffering=0) as file:
            description = json.loads(file.read(1 << 16) or b"")
    except (OSError, ValueError, RecursionError):
        return {}
    return description if isinstance(description, dict) else {}
