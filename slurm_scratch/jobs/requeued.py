"""Root's half of a job that comes back to this node with no prolog. `skipped` is the user's.

slurmd 22.05 runs no Prolog for a job that it remembers, as it does after a crash, a quick requeue or a
lost epilog. Then nothing of ours runs as root before the job, so its first task makes the directory, and root
catches up:

requeued/JOBID                    the record of an attempt that has ended here, and may have a successor
ended/JOBID                       the same for a short while, where nothing said that it was requeued
scratch/$USER/.JOBID.ended        the earlier attempt's directory, which that task has moved aside
scratch/$USER/.JOBID.started      the task's mark: a symlink whose text is "BOOT ATTEMPT"

Both halves work under a flock on the user's directory.
"""

from __future__ import annotations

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
# An epilog is not told of a requeue whose cause is a failed node. slurmd remembers such a job for
# AuthInfo's cred_expire, which is two minutes by default.
_KEEP, _KEEP_UNTOLD = 30 * 86400, 900


def _directories(root: str) -> dict[str, int]:
    return {places.state(root, "requeued"): _KEEP, places.state(root, "ended"): _KEEP_UNTOLD}


def expect(root: str, record: Record, *, is_told: bool = True) -> None:
    """Call this before an attempt is retired, as the job may come back. It is never a reason to fail."""
    with suppress(OSError, records.NewerFormatError):
        # Components of a heterogeneous job that share this node end one by one, and all come back.
        before = _load(root, record.job)
        if before and before.started == record.started:
            record = record._replace(components=before.components)
        path = places.state(root, f"{'requeued' if is_told else 'ended'}/{record.job}")
        reserve.with_room(root, lambda: records.write(path, record))


def expect_unstarted(root: str, described: Record) -> None:
    """For a job that had an epilog and no prolog, as when its node was cut off. slurmd remembers it too."""
    with suppress(OSError, records.NewerFormatError):
        if described.uid and not _load(root, described.job) and os.path.isdir(places.state(root, "jobs")):
            # The epilog may have been given the next attempt's count.
            expect(root, described._replace(attempt=max(described.attempt - 1, 0)), is_told=False)
            make_user_directory(root, described)


def make_user_directory(root: str, record: Record) -> None:
    """Under the jobs' lock. A job that comes back with no prolog could not make this."""
    with Directory(layout.scratch_dir(root)) as scratch:
        if not scratch.has(record.user):
            reserve.with_room(root, lambda: os.mkdir(record.user, 0o700, dir_fd=scratch.fd))
            with Directory(record.user, scratch) as new:
                new.give(record.uid, record.gid, 0o700)


def _load(root: str, job: str) -> Record | None:
    return next(filter(None, (records.load(f"{directory}/{job}") for directory in _directories(root))), None)


def forget(root: str, job: str) -> None:
    for directory in _directories(root):
        with suppress(OSError):
            os.unlink(f"{directory}/{job}")


def expected(root: str) -> list[Record]:
    found = []
    for job in sorted({job for directory in _directories(root) for job in places.names(directory)}):
        with suppress(records.NewerFormatError):
            found.append(_load(root, job))
    return list(filter(None, found))


def prune(root: str) -> None:
    for directory, keep in _directories(root).items():
        for job in places.names(directory):
            with suppress(OSError):
                if time.time() - os.stat(f"{directory}/{job}").st_mtime > keep:
                    os.unlink(f"{directory}/{job}")


def earlier_attempt(root: str, job: str) -> Record | None:
    """The attempt that a task with no prolog would follow."""
    if record := records.load(records.path(root, job)):
        return record if record.boot == boot_id() or records.is_from_earlier_boot(record) else None
    return _load(root, job)


def user_directory(root: str, user: str) -> Directory:
    with Directory(layout.scratch_dir(root)) as scratch:
        return Directory(user, scratch)


def try_lock(directory: Directory) -> bool:
    """Until it is closed. Its user can hold this for ever, so no hook takes it, and no sweep waits."""
    return places.try_lock(directory.fd)


def successor(root: str, earlier: Record) -> Record | None:
    """The attempt that has marked itself as started after `earlier`. It has no quota."""
    with suppress(OSError, ValueError), user_directory(root, earlier.user) as directory:
        boot, given = os.readlink(STARTED.format(earlier.job), dir_fd=directory.fd)[:50].split(" ")
        # Within one boot, only a requeue starts the job again.
        if earlier.boot == boot_id() and (boot != earlier.boot or int(given) <= earlier.attempt):
            return None
        attempt, started = max(int(given), earlier.attempt + 1), max(time.time(), earlier.started + 2)
        return earlier._replace(attempt=attempt, boot=boot, started=started, limit=0, project=0)
    return None


def adopt(config: Config, job: str) -> bool:
    """Under the jobs' lock: if an attempt has started with no prolog, do for it what one would have."""
    root, ended = config.root, ENDED.format(job)
    if not (earlier := earlier_attempt(root, job)) or not (record := successor(root, earlier)):
        return False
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
    return True
