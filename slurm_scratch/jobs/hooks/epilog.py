"""Takes a job's directory away. What the directory holds cannot make that take longer."""

import time

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.jobs import (
    exports,
    legacy,
    parked,
    places,
    records,
    requeued,
    retire,
    settings,
    site,
    user_dirs,
)
from slurm_scratch.jobs.hooks import cleanup
from slurm_scratch.jobs.records import Record
from slurm_scratch.lean import suppress

# slurmd runs no Prolog for a job that it still remembers, and forgets ended jobs at most once in two seconds.
# The controller restarts a requeued job just one second after it may be forgotten, counting from our return.
_REQUEUE_PAUSE = 2
# The node takes no new job while an epilog runs. Only for unsaved results does `rescue.hold` wait longer.
_LOCK_PATIENCE = 5
_SQUEUE_PATIENCE = 3
# On a node that was cut off, slurmd looks only every 10 s whether an old attempt has gone, and then runs its
# Epilog. The next attempt may have had its Prolog by then. These seconds allow for a slow node.
_LATEST_EPILOG = 120


def run(config: Config, job: str, restarts: str, described: Record | None) -> tuple[str, str]:
    """What was done, and a warning if something is left to the sweep.

    `described` is the job as Slurm's variables have it, if they are whole.
    """
    began, comes_back, record, trashed = time.time(), False, None, None
    try:
        with places.Lock(patience=_LOCK_PATIENCE):
            config, record, is_adopted = _find(config, job)
            # The Epilog of a requeued job already sees the next attempt's count.
            comes_back = restarts not in ("", str(record.attempt if record else 0))
            if record and _has_just_restarted(job, record):
                return f"has started again, and keeps {record.directory(config.root)}", ""
            if record:
                records.remember(config.root, record, requeued=comes_back)
            elif described:
                requeued.expect_unstarted(config.root, described)
            done = _end(config, job, record)
            is_clean = record and user_dirs.end_lease(config.root, record.user)
            trashed = record if is_clean and done.endswith(retire.TRASHED) and not is_adopted else None
            outcome = done + ("; the job is requeued" if comes_back else ""), ""
    except (OSError, ScratchError) as error:
        outcome = "has ended", f"its directory stays for now: {explain(error)}"
    if not trashed:
        with suppress(OSError):
            _request_hold(config, job, record, began)
    if places.is_laid_out(config.root):
        cleanup.after(config, trashed)
    if comes_back:
        time.sleep(_REQUEUE_PAUSE)
    return outcome


def _has_just_restarted(job: str, record: Record) -> bool:
    """Whether the record's attempt is running, so that this Epilog is an earlier one's. Raises if in doubt.

    The Epilog's own count does not tell, as a job that is aborted while pending has the next one."""
    if not record.attempt or time.time() - record.started > _LATEST_EPILOG:
        return False
    from slurm_scratch.slurm import queue

    return queue.restarts_on(record.node, site.client_env(), _SQUEUE_PATIENCE).get(job) == record.attempt


def _request_hold(config: Config, job: str, ended: Record | None, began: float) -> None:
    """Ask for `rescue.hold` if the job's results have been parked, or are yet to be."""
    unsaved = [(config, ended)] if ended and parked.find(config.root, ended.name) else []
    for each in settings.each_root(config):
        running = [record for record in records.read_all(each.root) if job in record.components]
        unsaved += [(each, record) for record in running if retire.fate(each, record) == "park"]
    if unsaved:
        each, record = unsaved[0]
        places.make_directory(parked.HOLDS, 0o700)
        places.write(parked.hold_request(job), f"{began} {record.name} {each.root}")


def _find(current: Config, job: str) -> tuple[Config, Record | None, bool]:
    """The config with the job's root, its record, and whether an earlier attempt had to be retired first."""
    for config in settings.each_root(current):
        legacy.migrate(root := config.root)
        record = records.running(root, job)
        # For a job that the controller has forgotten, Slurm gives the wrong user and no leader.
        for found in [record] if record else [*records.read_all(root), *records.all_ended(root)]:
            if job in found.ids:
                is_adopted = requeued.adopt(config, found.job)
                if record := records.running(root, found.job):
                    return config, record, is_adopted
    return current, None, False


def _end(config: Config, job: str, record: Record | None) -> str:
    root = config.root
    if not record:
        exports.withdraw(root, job)
        return "has no record here"
    if others := [component for component in record.components if component != job]:
        records.save(root, record._replace(components=others))
        if job != record.job:
            exports.withdraw(root, job)
        return f"has ended; {record.directory(root)} stays for {', '.join(others)}"
    return f"has ended; {record.directory(root)} {retire.retire(config, record)}"
