"""Root's half of a job that comes back to this node with no prolog. `skipped` is the user's.

slurmd 22.05 runs no Prolog for a job that it remembers, as it does after a crash or a quick requeue. Then
nothing of ours runs as root before the job, so its first task makes the directory, and root catches up:

requeued/JOBID                    the record of an attempt that has ended here, and may have a successor
scratch/$USER/.JOBID.ended        the earlier attempt's directory, which that task has moved aside
scratch/$USER/.JOBID.started      the task's mark: a symlink whose text is "BOOT ATTEMPT"

Both halves work under a flock on the user's directory.
"""

from __future__ import annotations

import fcntl
import os
import time

from slurm_scratch import layout
from slurm_scratch.boot import boot_id
from slurm_scratch.jobs import exports, places, records, reserve, retire
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.lean import TYPE_CHECKING, suppress
from slurm_scratch.log import log

if TYPE_CHECKING:
    from slurm_scratch.config import Config
    from slurm_scratch.jobs.records import Record

ENDED, STARTED = ".{}.ended", ".{}.started"
_KEEP = 30 * 86400


def _path(root: str, job: str) -> str:
    return places.state(root, f"requeued/{job}")


def expect(root: str, record: Record) -> None:
    """Call this before an attempt is retired, if the job may come back. It is never a reason to fail."""
    with suppress(OSError, records.NewerFormatError):
        # Components of a heterogeneous job that share this node end one by one, and all come back.
        before = records.load(_path(root, record.job))
        if before and before.started == record.started:
            record = record._replace(components=before.components)
        reserve.with_room(root, lambda: records.write(_path(root, record.job), record))


def forget(root: str, job: str) -> None:
    with suppress(OSError):
        os.unlink(_path(root, job))


def expected(root: str) -> list[Record]:
    found = []
    for job in places.names(places.state(root, "requeued")):
        with suppress(records.NewerFormatError):
            found.append(records.load(_path(root, job)))
    return list(filter(None, found))


def prune(root: str) -> None:
    for job in places.names(places.state(root, "requeued")):
        with suppress(OSError):
            if time.time() - os.stat(_path(root, job)).st_mtime > _KEEP:
                forget(root, job)


def earlier_attempt(root: str, job: str) -> Record | None:
    """The attempt that a task with no prolog would follow."""
    if record := records.load(records.path(root, job)):
        return record if records.is_from_earlier_boot(record) else None
    return records.load(_path(root, job))


def user_directory(root: str, user: str) -> Directory:
    with Directory(layout.scratch_dir(root)) as scratch:
        return Directory(user, scratch)


def try_lock(directory: Directory) -> bool:
    """Until it is closed. Its user can hold this for ever, so no hook takes it, and no sweep waits."""
    try:
        fcntl.flock(directory.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def successor(root: str, earlier: Record) -> Record | None:
    """The attempt that has marked itself as started after `earlier`. It has no quota."""
    with suppress(OSError, ValueError), user_directory(root, earlier.user) as directory:
        boot, given = os.readlink(STARTED.format(earlier.job), dir_fd=directory.fd)[:50].split(" ")
        attempt, started = max(int(given), earlier.attempt + 1), max(time.time(), earlier.started + 2)
        return earlier._replace(attempt=attempt, boot=boot, started=started, limit=0, project=0)
    return None


def adopt(config: Config, job: str) -> None:
    """Under the jobs' lock: if an attempt has started with no prolog, do for it what one would have."""
    root, ended = config.root, ENDED.format(job)
    if not (earlier := earlier_attempt(root, job)) or not (record := successor(root, earlier)):
        return
    with user_directory(root, earlier.user) as directory:
        if os.path.exists(records.path(root, job)):
            expect(root, earlier)
            retire.retire(config, earlier, ended)
        elif directory.has(ended):
            # The earlier attempt may be parked already, under a name that holds its start.
            leftover = earlier._replace(started=earlier.started + 1)
            reserve.with_room(root, lambda: records.save(root, leftover))
            retire.retire(config, leftover, ended)
        reserve.with_room(root, lambda: records.save(root, record))
        if record.boot == boot_id():
            exports.publish(config, record)
        with suppress(OSError):
            os.unlink(STARTED.format(job), dir_fd=directory.fd)
    forget(root, job)
    log(f"job {job} started with no prolog, and made {record.directory(root)} itself")
