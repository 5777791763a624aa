"""`python -I -m slurm_scratch.jobs.hooks.skipped`: an empty directory for a job whose prolog was skipped.

The task prolog runs this, as the user, for a job that has no export lines or an earlier attempt's. It prints
new ones, or nothing if the job has not come back to this node. See `requeued`.
"""

import contextlib
import os
import time

from slurm_scratch import config as configuration
from slurm_scratch import layout
from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import exports, places, records, requeued, site, user_dirs
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.slurm import queue

_PATIENCE = 10


def lines(config: Config, job: str, attempt: int) -> list[str]:
    root, deadline = config.root, time.monotonic() + _PATIENCE
    earlier = requeued.earlier_attempt(root, job)
    if earlier and attempt <= earlier.attempt and earlier.boot == boot_id():
        earlier = None  # It has only ended.
    if earlier and earlier.uid == os.getuid() and (directory := user_dirs.open_for(root, earlier.user)):
        with directory:
            while not (is_locked := places.try_lock(directory.fd)) and time.monotonic() < deadline:
                time.sleep(0.02)
            if is_locked and not exports.lines_of(job, attempt) and _may_start(root, earlier, directory):
                try:
                    _start(root, earlier, attempt, directory)
                except OSError:
                    _put_back(job, directory)
                    raise
                unlimited = "Slurm ran no prolog for this attempt, so it has no limit of its own"
                return exports.lines_for(config, earlier, unlimited if earlier.limit else "")
    # A sweep may have adopted the job meanwhile.
    return exports.lines_of(job, attempt)


def _may_start(root: str, earlier: Record, directory: Directory) -> bool:
    """Whether this task may give the job a new directory.

    Where `earlier` has not been seen to end, it may be this very attempt: a job that a requeued one has
    submitted inherits its restart count. Or sbcast or ssh may have used the directory before any task.
    """
    job = earlier.job
    is_open = earlier.boot == boot_id() and os.path.exists(records.path(root, job))
    if not (is_open or exports.is_published(job)) or requeued.successor(root, earlier):
        return True
    in_use = f"{earlier.directory(root)}/{layout.IN_USE}"
    with contextlib.suppress(FileNotFoundError):
        if time.time() - os.stat(in_use).st_ctime < _PATIENCE:  # So that a step's tasks ask only once.
            return False
    with contextlib.suppress(ScratchError):
        current = queue.attempt_of(job, site.client_env(), _PATIENCE / 2)
        is_later = current.restarts > earlier.attempt
        if is_later and _last_change(directory, earlier.name_in(root, directory)) < current.since:
            return True
    os.close(os.open(in_use, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    return False


def _last_change(directory: Directory, name: str) -> float:
    if not (own := directory.child(name)):
        return 0
    with own, os.scandir(own.fd) as entries:
        newest = max((entry.stat(follow_symlinks=False).st_ctime for entry in entries), default=0)
        return max(newest, os.fstat(own.fd).st_ctime)


def _start(root: str, earlier: Record, attempt: int, directory: Directory) -> None:
    """Move the old directory aside, and make a new one. If this task is killed, the next one finishes."""
    job, parent = earlier.job, directory.fd
    ended, mark = requeued.ENDED.format(job), requeued.STARTED.format(job)
    if not (started := requeued.successor(root, earlier)) or started.boot != boot_id():
        old = earlier.name_in(root, directory)
        if directory.has(old) and not directory.has(f"{old}/{layout.USED_BY.format(attempt)}"):
            if directory.has(ended):
                raise ScratchError("two earlier attempts await the sweep")
            if old != job:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(job, dir_fd=parent)
            os.rename(old, ended, src_dir_fd=parent, dst_dir_fd=parent)
        if directory.has(mark):
            os.unlink(mark, dir_fd=parent)
        os.symlink(f"{boot_id()} {attempt}", mark, dir_fd=parent)
    for name in (job, f"{job}/{layout.TMP}"):
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
    # Slurm does not requeue a job for a node, other than its first, that is back before it is missed.
    if attempt <= earlier.attempt:
        os.close(os.open(f"{job}/{layout.REBOOTED}", os.O_CREAT, 0o600, dir_fd=parent))


def _put_back(job: str, directory: Directory) -> None:
    """Undo a `_start` that failed, as on a full disk. Root would not find the results that it renamed."""
    if directory.has(ended := requeued.ENDED.format(job)) and not directory.has(job):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(requeued.STARTED.format(job), dir_fd=directory.fd)
        os.rename(ended, job, src_dir_fd=directory.fd, dst_dir_fd=directory.fd)


if __name__ == "__main__":
    restarts = os.environ.get("SLURM_RESTART_COUNT", "")
    os.umask(0o077)
    # The task prolog then says that the job has no directory.
    with contextlib.suppress(OSError, ScratchError):
        last_valid, _ = configuration.saved()
        settings = last_valid or configuration.load(configuration.DEFAULT_PATH)
        for line in lines(settings, os.environ["SLURM_JOB_ID"], int(restarts) if restarts.isdecimal() else 0):
            print(line)
