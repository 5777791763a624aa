"""Finds what ended jobs left in the scratch directory. Nothing goes without proof that its job has ended.

The order matters: list, then ask Slurm, then look again under the prolog's lock. A job that starts in
between is then either not on the list, or has changed its record.
"""

import contextlib
import itertools
import os
import pwd
import re
import time
from collections.abc import Iterator
from functools import partial

from slurm_scratch import jobdir, layout
from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config
from slurm_scratch.jobs import (
    exports,
    parked,
    places,
    records,
    requeued,
    reserve,
    retire,
    site,
    steps,
    trash,
    user_dirs,
)
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.sweep.controller import Controller
from slurm_scratch.jobs.tree import Directory

# Strays are moved in batches with a pause between, since hooks wait for the lock.
_BATCH, _PAUSE = 200, 0.02


def collect(config: Config, report: Report, *, thorough: bool) -> None:
    """Unless `thorough`, a job that has a record from this boot is taken to be running."""
    root, controller = config.root, Controller(report)
    for earlier in [*records.read_all(root), *records.all_ended(root)]:
        if requeued.successor(root, earlier):
            reason = f"job {earlier.job} has come back with no prolog"
            outcome = Outcome("keep", earlier.directory(root), reason)
            report.carry_out(outcome, partial(_adopt, config, earlier))
    if not report.dry_run:
        records.prune(root)
        user_dirs.end_leases(root)
    listed = [(record, _stamp(root, record)) for record in records.read_all(root)]
    users = places.names(layout.scratch_dir(root))
    lost = _in_place_of_damaged(config, users)
    strays = [user for user in users if _has_strays(root, user, report)]
    # So that a busy node need not ask the controller.
    with_steps = steps.jobs() if thorough and listed else set()
    for record, stamp in listed:
        if with_steps.isdisjoint(record.ids) and (reason := _why_ended(root, record, controller, thorough)):
            if not (report.dry_run or records.is_from_earlier_boot(record)):
                site.note_missed_epilog(record.job, record.started)
            outcome = Outcome(retire.fate(config, record), record.directory(root), reason)
            report.carry_out(outcome, partial(_retire, config, record, stamp))
    for record in filter(controller.lacks, lost):
        _park(config, record, report)
    for user in strays:
        if all(record.user != user for record in lost):
            _clear(config, user, controller, report)
    if thorough and not report.dry_run:
        with places.Lock(), contextlib.suppress(OSError):  # The disk may be read-only.
            # Their directories are then strays, which go only on Slurm's word.
            for name in records.damaged(root).difference(record.job for record in lost):
                places.remove(records.path(root, name))
            parked.finish_interrupted(root)
            parked.prune_pins(root)


def _why_ended(root: str, record: Record, controller: Controller, thorough: bool) -> str:
    # A requeued job runs in the old directory if its prolog could not replace the record, or if it had
    # neither a prolog nor a task prolog.
    if records.is_from_earlier_boot(record) and not exports.is_published(record.job):
        has_come_back = requeued.successor(root, record) or controller.has_restarted(record)
        return "" if has_come_back else f"job {record.job} ran before this boot"
    return f"Slurm has no job {record.job} on {record.node}" if thorough and controller.lacks(record) else ""


@contextlib.contextmanager
def _locked(root: str, user: str) -> Iterator[bool]:
    """Shuts out the hooks, and tasks that have had no prolog. Yields False if such a task is at work."""
    with places.Lock(), user_dirs.open_for(root, user) or contextlib.nullcontext() as directory:
        yield not directory or places.try_lock(directory.fd)


def _adopt(config: Config, earlier: Record) -> bool:
    with _locked(config.root, earlier.user) as is_locked:
        if is_locked:
            requeued.adopt(config, earlier.job)
        return is_locked


def _stamp(root: str, record: Record) -> int:
    try:
        return os.stat(records.path(root, record.job)).st_mtime_ns
    except FileNotFoundError:
        return 0


def _retire(config: Config, record: Record, stamp: int) -> bool:
    root = config.root
    with _locked(root, record.user) as is_locked:
        if (
            not is_locked
            or (records.running(root, record.job), _stamp(root, record)) != (record, stamp)
            or requeued.successor(root, record)
            or not steps.jobs().isdisjoint(record.ids)
        ):
            return False
        records.remember(root, record)
        retire.retire(config, record)
        return True


def _has_strays(root: str, user: str, report: Report) -> bool:
    if not (directory := user_dirs.open_for(root, user)):
        return False
    with directory, os.scandir(directory.fd) as entries:
        if reason := places.why_foreign(root, path := layout.user_dir(root, user)):
            if any(entries):
                report.add(Outcome("keep", path, reason))
            return False
        return not user_dirs.is_in_use(root, user, directory) and any(user_dirs.strays(root, user, directory))


def _clear(config: Config, user: str, controller: Controller, report: Report) -> None:
    root = config.root
    if (jobs := controller.jobs_on(site.node())) is None or not (directory := user_dirs.open_for(root, user)):
        return
    with directory:
        if os.fstat(directory.fd).st_uid in jobs.values() or any(map(directory.has, jobs)):
            return
        unsaved = [lost for lost in _lost_records(config, user) if not _is_kept(root, lost, directory)]
        for record in unsaved:
            _park(config, record, report)
        if not unsaved:
            outcome = Outcome("trash", layout.user_dir(root, user), f"{user} has no job here")
            report.carry_out(outcome, partial(_discard_strays, root, user, directory))


def _is_kept(root: str, record: Record, directory: Directory) -> bool:
    return user_dirs.is_kept(root, record.user, record.name_in(root, directory))


def _discard_strays(root: str, user: str, directory: Directory) -> bool:
    """Returns False if a job of the user's has come meanwhile."""
    while True:
        with _locked(root, user) as is_locked:
            if not is_locked or user_dirs.is_in_use(root, user, directory):
                return False
            if not (names := list(itertools.islice(user_dirs.strays(root, user, directory), _BATCH))):
                return user_dirs.end_lease(root, user)
            ended = [record for record in records.all_ended(root) if record.user == user]
            has_step = not steps.jobs().isdisjoint(record.job for record in ended)
            if has_step or any(requeued.successor(root, record) for record in ended):
                return False
            reserve.with_room(root, partial(trash.put_each, root, names, directory.fd, "stray"))
        time.sleep(_PAUSE)


def _park(config: Config, record: Record, report: Report) -> None:
    root = config.root

    def park() -> bool:
        with _locked(root, record.user) as is_locked:
            if not is_locked or records.running(root, record.job) or record.job in steps.jobs():
                return False
            records.save(root, record)
            records.remember(root, record)
            retire.retire(config, record)
            return True

    reason = f"it holds unsaved results, and Slurm has no job {record.job} on {record.node}"
    report.carry_out(Outcome("park", record.directory(root), reason), park)


def _in_place_of_damaged(config: Config, users: list[str]) -> list[Record]:
    """New records for the jobs that left unsaved results, and whose own records cannot be read."""
    damaged = {job for job in records.damaged(config.root) if not exports.is_published(job)}
    if not damaged:
        return []
    return [record for user in users for record in _lost_records(config, user) if record.job in damaged]


def _lost_records(config: Config, user: str) -> list[Record]:
    """New records for the user's job directories that hold unsaved results, and that no record describes."""
    if not config.rescue.enabled or not (directory := user_dirs.open_for(config.root, user)):
        return []
    with directory:
        try:
            account = pwd.getpwnam(user)
            uid, gid = account.pw_uid, account.pw_gid
        except KeyError:
            found = os.fstat(directory.fd)
            uid, gid = found.st_uid, found.st_gid
        known = {record.identity for record in records.read_all(config.root)}
        lost: list[Record] = []
        host = os.uname().nodename
        for name, job in _job_ids(directory).items():
            # Two may have one id, so each gets a start of its own.
            started = time.time() - len(lost)
            record = Record(job, user, uid, gid, 0, site.node(), host, boot_id(), started, [job])
            if retire.has_notes(directory, name, uid):
                lost.append(record.identified(name, directory))
        return [record for record in lost if record.identity not in known]


def _job_ids(directory: Directory) -> dict[str, str]:
    """The job id for each name that may be a job's directory. A link's text gives a renamed one its id."""
    names = os.listdir(directory.fd)
    jobs = {name: "0" for name in names if name.startswith(jobdir.RENAMED)}
    for name in filter(re.compile("[0-9]{1,10}").fullmatch, names):
        jobs[name] = name
        with contextlib.suppress(OSError):
            if (text := os.path.basename(os.readlink(name, dir_fd=directory.fd))).startswith(jobdir.RENAMED):
                jobs[text] = name
    return jobs
