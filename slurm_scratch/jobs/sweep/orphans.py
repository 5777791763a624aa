"""Finds what ended jobs left in the scratch directory. Nothing goes without proof that its job has ended.

The order matters: list, then ask Slurm, then look again under the prolog's lock. A job that starts in
between is then either not on the list, or has changed its record.
"""

import contextlib
import os
import pwd
import re
import time
from collections.abc import Collection, Iterator
from functools import partial

from slurm_scratch import layout
from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config
from slurm_scratch.jobs import exports, parked, places, records, requeued, reserve, retire, site, steps, trash
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.sweep.controller import Controller
from slurm_scratch.jobs.tree import Directory


def collect(config: Config, report: Report, *, thorough: bool) -> None:
    """Unless `thorough`, a job that has a record from this boot is taken to be running."""
    root, controller = config.root, Controller(report)
    for earlier in [*records.read_all(root), *requeued.expected(root)]:
        if requeued.successor(root, earlier):
            reason = f"job {earlier.job} has come back with no prolog"
            report.attempt(Outcome("keep", earlier.directory(root), reason), partial(_adopt, config, earlier))
    if not report.dry_run:
        requeued.prune(root)
    listed = [(record, _stamp(root, record)) for record in records.read_all(root)]
    users = places.names(layout.scratch_dir(root))
    emptied = {job for job in records.damaged(root) if not exports.is_published(job)}
    lost = [record for user in users if emptied for record in _lost_records(config, user, emptied)]
    strays = [user for user in users if _has_strays(root, user, report)]
    # So that a busy node need not ask the controller.
    with_steps = steps.jobs() if thorough and listed else set()
    for record, stamp in listed:
        if with_steps.isdisjoint({record.job, *record.components}) and (
            reason := _why_ended(root, record, controller, thorough)
        ):
            if not (report.dry_run or records.is_from_earlier_boot(record)):
                site.note_missed_epilog(record.job, record.started)
            retiring = partial(_retire, config, record, stamp)
            report.attempt(Outcome(retire.fate(config, record), record.directory(root), reason), retiring)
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


def _why_ended(root: str, record: Record, controller: Controller, thorough: bool) -> str:
    # A requeued job runs in the old directory if its prolog could not replace the record, or if it had
    # neither a prolog nor a task prolog.
    if records.is_from_earlier_boot(record) and not exports.is_published(record.job):
        has_come_back = requeued.successor(root, record) or controller.has_restarted(record)
        return "" if has_come_back else f"job {record.job} ran before this boot"
    return f"Slurm has no job {record.job} on {record.node}" if thorough and controller.lacks(record) else ""


@contextlib.contextmanager
def _locked(root: str, user: str) -> Iterator[bool]:
    """Shuts out the hooks, and tasks that have had no prolog. False if one of those is at work."""
    with places.Lock(), _open(root, user) or contextlib.nullcontext() as directory:
        yield not directory or requeued.try_lock(directory)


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
            or (records.load(records.path(root, record.job)), _stamp(root, record)) != (record, stamp)
            or requeued.successor(root, record)
            or not steps.jobs().isdisjoint({record.job, *record.components})
        ):
            return False
        requeued.expect(root, record)
        retire.retire(config, record)
        return True


def is_in_use(root: str, user: str, directory: Directory) -> bool:
    """A parked job's results may lie beside its directory, where LOCAL_SCRATCH names the user's."""
    known, newer = records.survey(root)
    if any(record.user == user for record in known) or any(map(directory.has, newer)):
        return True
    return os.fstat(directory.fd).st_uid in parked.owners(root)


def _open(root: str, user: str) -> Directory | None:
    try:
        with Directory(layout.scratch_dir(root)) as scratch:
            return scratch.child(user)
    except OSError:  # What the site has mounted there is the site's.
        return None


def _has_strays(root: str, user: str, report: Report) -> bool:
    if not (directory := _open(root, user)):
        return False
    with directory, os.scandir(directory.fd) as entries:
        empty, in_use = next(entries, None) is None, is_in_use(root, user, directory)
    if reason := places.why_foreign(root, path := layout.user_dir(root, user)):
        if not empty:
            report.add(Outcome("keep", path, reason))
        elif not report.dry_run:
            with contextlib.suppress(OSError):
                os.unlink(places.inherited(root, path))
        return False
    return not empty and not in_use


def _clear(config: Config, user: str, controller: Controller, report: Report) -> None:
    root = config.root
    if (jobs := controller.jobs_on(site.node())) is None or not (directory := _open(root, user)):
        return

    def ended_here() -> list[Record]:
        return [record for record in requeued.expected(root) if record.user == user]

    def discard() -> bool:
        # Asked before the lock is taken, as hooks wait for that.
        asked = ended_here()
        may_return = bool(asked) and controller.may_return(asked[0])
        with places.Lock(), Directory(layout.scratch_dir(root)) as scratch:
            expected = ended_here()
            if (
                not requeued.try_lock(directory)
                or is_in_use(root, user, directory)
                or not scratch.holds(user, directory)
                or any(requeued.successor(root, record) for record in expected)
                or not steps.jobs().isdisjoint(record.job for record in expected)
            ):
                return False
            moved = reserve.with_room(root, lambda: trash.put(root, user, scratch.fd, "stray"))
            if expected and (may_return or expected != asked):
                requeued.make_user_directory(root, expected[0])
            return moved

    with directory:
        if os.fstat(directory.fd).st_uid in jobs.values() or any(map(directory.has, jobs)):
            return
        unsaved = _lost_records(config, user, os.listdir(directory.fd))
        for record in unsaved:
            _park(config, record, report)
        if not unsaved:
            report.attempt(Outcome("trash", layout.user_dir(root, user), f"{user} has no job here"), discard)


def _park(config: Config, record: Record, report: Report) -> None:
    root = config.root

    def park() -> bool:
        with _locked(root, record.user) as is_locked:
            if not is_locked or records.load(records.path(root, record.job)) or record.job in steps.jobs():
                return False
            reserve.with_room(root, lambda: records.save(root, record))
            requeued.expect(root, record)
            retire.retire(config, record)
            return True

    reason = f"it holds unsaved results, and Slurm has no job {record.job} on {record.node}"
    report.attempt(Outcome("park", record.directory(root), reason), park)


def _lost_records(config: Config, user: str, names: Collection[str]) -> list[Record]:
    """New records for those of `names` that are job directories of the user's with unsaved results."""
    if not config.rescue.enabled or not (directory := _open(config.root, user)):
        return []
    with directory:
        try:
            uid, gid = pwd.getpwnam(user)[2:4]
        except KeyError:
            found = os.fstat(directory.fd)
            uid, gid = found.st_uid, found.st_gid
        host, boot = os.uname().nodename, boot_id()
        return [
            Record(job, user, uid, gid, 0, site.node(), host, boot, time.time(), [job])
            for job in names
            if re.fullmatch("[0-9]{1,10}", job) and retire.has_notes(directory, job, uid)
        ]
