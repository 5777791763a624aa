"""Root's half of a job that comes back to this node with no prolog. `hooks.skipped` is the user's.

slurmd 22.05 runs no Prolog for a job that it remembers, as it does after a crash, a quick requeue or a
lost epilog. Then nothing of ours runs as root before the job, so its first task makes the directory, and root
catches up:

scratch/$USER/.JOBID.ended        the earlier attempt's directory, which that task has moved aside
scratch/$USER/.JOBID.started      the task's mark: a symlink whose text is "BOOT ATTEMPT"

Both halves work under a flock on the user's directory. Its user can hold that for ever, so no hook takes it,
and no sweep waits for it.
"""

import os
import time

from slurm_scratch import layout
from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config
from slurm_scratch.jobs import exports, places, records, retire, user_dirs
from slurm_scratch.jobs.records import Record
from slurm_scratch.lean import suppress
from slurm_scratch.log import log

ENDED, STARTED = ".{}.ended", ".{}.started"
_LONGEST_MARK = 50


def expect_unstarted(root: str, described: Record) -> None:
    """Prepare for the return of a job that had an epilog and no prolog, as when its node was cut off."""
    # slurmd remembers such a job too, and so will skip its next prolog.
    with suppress(OSError, records.NewerFormatError):
        if described.uid and places.is_laid_out(root) and not records.ended(root, described.job):
            # The epilog may have been given the next attempt's count.
            records.remember(root, described._replace(attempt=max(described.attempt - 1, 0)), requeued=False)
            # A job that comes back with no prolog could not make this.
            if not os.path.lexists(layout.user_dir(root, described.user)):
                user_dirs.make(root, layout.scratch_dir(root), described).close()


def earlier_attempt(root: str, job: str) -> Record | None:
    """The attempt that a task with no prolog would follow."""
    if record := records.running(root, job):
        return record if record.boot == boot_id() or records.is_from_earlier_boot(record) else None
    return records.ended(root, job)


def successor(root: str, earlier: Record) -> Record | None:
    """The attempt that has marked itself as started after `earlier`. It has no quota."""
    if not (directory := user_dirs.open_for(root, earlier.user)):
        return None
    with directory, suppress(OSError, ValueError):
        mark = os.readlink(STARTED.format(earlier.job), dir_fd=directory.fd)
        boot, given = mark[:_LONGEST_MARK].split(" ")
        # Within one boot, only a requeue starts the job again.
        if earlier.boot == boot_id() and (boot != earlier.boot or int(given) <= earlier.attempt):
            return None
        attempt = max(int(given), earlier.attempt + 1)
        started = max(time.time(), earlier.started + 2)  # `adopt` may give a leftover the second between.
        record = earlier.identified(earlier.name_in(root, directory), directory)
        record = record._replace(limit=0, project=0, reserved=0, requeued=False)
        return record._replace(attempt=attempt, boot=boot, started=started)
    return None


def adopt(config: Config, job: str) -> bool:
    """Under the jobs' lock: if an attempt has started with no prolog, do for it what one would have."""
    root, ended = config.root, ENDED.format(job)
    earlier = earlier_attempt(root, job)
    record = successor(root, earlier) if earlier else None
    if not (earlier and record and (directory := user_dirs.open_for(root, earlier.user))):
        return False
    with directory:
        if os.path.exists(records.path(root, job)):
            records.remember(root, earlier)
            retire.retire(config, earlier, ended)
        elif directory.has(ended):
            # The earlier attempt may be parked already, under a name that holds its start.
            leftover = earlier._replace(started=earlier.started + 1)
            records.save(root, leftover)
            retire.retire(config, leftover, ended)
        records.save(root, record)
        if record.boot == boot_id():
            exports.publish(config, record)
        with suppress(OSError):
            os.unlink(STARTED.format(job), dir_fd=directory.fd)
            user_dirs.begin_lease(root, record.user, directory)
    records.forget(root, record)
    log(f"job {job} started with no prolog, and made {record.directory(root)} itself")
    return True
