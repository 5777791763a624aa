"""The cache's format on disk, which users' commands write and root's sweep reads.

    cache/$USER/KEY/     an entry; whoever fills, pins or removes it holds a flock on this directory
      data/NAME          the read-only copy
      pins/JOBID         a job that has used it; this directory's mtime is the last use
      entry.json         format, boot, source, files and bytes; written last, so it marks a whole entry

An entry is good for one boot. A flush would make the first read slower than an uncached one, and without
it a power cut can leave files that look whole and are not.

A user owns all of that, so it is read through descriptors, following no link and trusting no size.
"""

import contextlib
import fcntl
import json
import os
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from slurm_scratch import layout
from slurm_scratch.boot import boot_id

FORMAT = 1
DATA, PINS, DESCRIPTION = "data", "pins", "entry.json"

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Entry(NamedTuple):
    user: str
    key: str
    source: str
    files: int
    size: int
    last_used: float
    whole: bool
    # Written by a later version, and so never removed by this one.
    newer: bool
    # The jobs on this node that use it.
    jobs: tuple[str, ...]


@contextlib.contextmanager
def opened(path: str, parent: int | None = None) -> Iterator[int]:
    directory = os.open(path, _DIRECTORY, dir_fd=parent)
    try:
        yield directory
    finally:
        os.close(directory)


def user_cache(root: str, user: str) -> str:
    return f"{layout.cache_dir(root)}/{user}"


def entries(root: str, user: str | None = None) -> list[Entry]:
    """One user's entries, or everyone's that the caller may read; the least recently used first."""
    found = []
    for owner in [user] if user else _names(layout.cache_dir(root)):
        with contextlib.suppress(OSError), opened(user_cache(root, owner)) as cache:
            for key in os.listdir(cache):
                with contextlib.suppress(OSError), opened(key, cache) as directory:
                    found.append(read_entry(root, owner, key, directory))
    return sorted(found, key=lambda entry: entry.last_used)


def read_entry(root: str, user: str, key: str, directory: int) -> Entry:
    description = _description(directory)

    def number(name: str) -> int:
        value = description.get(name)
        return min(max(value, 0), 1 << 62) if isinstance(value, int) else 0

    last_used, jobs = os.fstat(directory).st_mtime, []
    with contextlib.suppress(OSError), opened(PINS, directory) as pins:
        last_used = os.fstat(pins).st_mtime
        # A job's directory exists from its prolog to its epilog.
        running = _names(layout.user_dir(root, user))
        jobs = [job for job in running if job.isdigit() and _exists(job, pins)]
    source, version = str(description.get("source", "")), number("format")
    boot = boot_id()
    whole, newer = version == FORMAT and description.get("boot", boot) == boot, version > FORMAT
    return Entry(user, key, source, number("files"), number("bytes"), last_used, whole, newer, tuple(jobs))


def try_lock(cache: int, key: str, directory: int) -> bool:
    """Take an entry's lock, until `directory` is closed. False if it is taken, or the entry is gone."""
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(directory), os.stat(key, dir_fd=cache, follow_symlinks=False))
    except (BlockingIOError, FileNotFoundError):
        return False


@contextlib.contextmanager
def if_unused(root: str, entry: Entry) -> Iterator[int | None]:
    """The descriptor of the directory that holds `entry`, while it may be renamed away; or else None."""
    with contextlib.ExitStack() as stack:
        try:
            cache = stack.enter_context(opened(user_cache(root, entry.user)))
            directory = stack.enter_context(opened(entry.key, cache))
            now = try_lock(cache, entry.key, directory) and read_entry(root, entry.user, entry.key, directory)
        except OSError:
            now = False
        yield cache if now and not now.jobs and not now.newer else None


def _names(path: str) -> list[str]:
    try:
        with opened(path) as directory:
            return sorted(os.listdir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _exists(name: str, directory: int) -> bool:
    return os.access(name, os.F_OK, dir_fd=directory, follow_symlinks=False)


def _description(directory: int) -> dict[str, Any]:
    try:
        if not stat.S_ISREG(os.stat(DESCRIPTION, dir_fd=directory, follow_symlinks=False).st_mode):
            return {}
        descriptor = os.open(DESCRIPTION, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        with open(descriptor, "rb", buffering=0) as file:
            description = json.loads(file.read(1 << 16) or b"")
    except (OSError, ValueError, RecursionError):
        return {}
    return description if isinstance(description, dict) else {}
