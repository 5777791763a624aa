"""Finds what ended jobs left in the scratch directory. Nothing goes without proof that its job has ended.

The order matters: list, then ask Slurm, then look again under the prolog's lock. A job that starts in
between is then either not on the list, or has changed its record.
"""

import contextlib
import os
import pwd
import re
import time
from collections.abc import Collection
from functools import partial

from slurm_scratch import layout
from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import exports, parked, places, records, reserve, retire, site, trash
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory

_SQUEUE_TIMEOUT = 20


class _Controller:
    """Asks about each node name once."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._answers: dict[str, dict[str, int] | None] = {}

    def jobs_on(self, node: str) -> dict[str, int] | None:
        from slurm_scratch.slurm import queue

        if node not in self._answers:
            try:
                self._answers[node] = queue.jobs_on(node, site.client_env(), _SQUEUE_TIMEOUT)
            except ScratchError as error:
                self._answers[node] = None
                self._report.add(Outcome("trash", f"what ended jobs left on {node}", "", str(error)))
        return self._answers[node]


def collect(config: Config, report: Report, *, thorough: bool) -> None:
    """Unless `thorough`, a job that has a record from this boot is taken to be running."""
    root, controller = config.root, _Controller(report)
    listed = [(record, _stamp(root, record)) for record in records.read_all(root)]
    users = places.names(layout.scratch_dir(root))
    emptied = {job for job in records.damaged(root) if not exports.is_published(job)}
    lost = [record for user in users if emptied for record in _lost_records(config, user, emptied)]
    strays = [user for user in users if _has_strays(root, user, report)]
    with_steps = _jobs_with_steps() if thorough and listed else set()
    for record, stamp in listed:
        ids = {record.job, *record.components}
        # A requeued job whose prolog could not replace the record runs in the old directory.
        if records.is_from_earlier_boot(record) and not exports.is_published(record.job):
            reason = f"job {record.job} ran before this boot"
        elif thorough and not ids & with_steps and _lacks(controller.jobs_on(record.node), ids):
            reason = f"Slurm has no job {record.job} on {record.node}"
            if not report.dry_run:
                site.note_missed_epilog(record.job, record.started)
        else:
            continue
        retiring = partial(_retire, config, record, stamp)
        report.attempt(Outcome(retire.fate(config, record), record.directory(root), reason), retiring)
    for record in lost:
        if _lacks(controller.jobs_on(record.node), {record.job}):
            _park(config, record, report)
    for user in strays:
        if (
            all(record.user != user for record in lost)
            and (jobs := controller.jobs_on(site.node())) is not None
        ):
            _clear(config, user, jobs, report)
    if thorough and not report.dry_run:
        with places.Lock():
            # Their directories are then strays, which go only on Slurm's word.
            for name in records.damaged(root).difference(record.job for record in lost):
                places.remove(records.path(root, name))
            parked.finish_interrupted(root)


def _lacks(jobs: dict[str, int] | None, ids: set[str]) -> bool:
    return jobs is not None and ids.isdisjoint(jobs)


def _stamp(root: str, record: Record) -> int:
    try:
        return os.stat(records.path(root, record.job)).st_mtime_ns
    except FileNotFoundError:
        return 0


def _retire(config: Config, record: Record, stamp: int) -> bool:
    with places.Lock():
        if (records.load(records.path(config.root, record.job)), _stamp(config.root, record)) != (
            record,
            stamp,
        ):
            return False
        retire.retire(config, record)
        return True


def _jobs_with_steps() -> set[str]:
    """Jobs that are plainly running, so that a busy node need not ask the controller."""
    jobs = set()
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (
                os.stat(f"/proc/{process}").st_uid == 0
                and places.read(f"/proc/{process}/comm") == "slurmstepd\n"
            ):
                jobs.update(
                    re.findall(r"^slurmstepd: \[([0-9]+)\.", places.read(f"/proc/{process}/cmdline") or "")
                )
    return jobs


def _is_in_use(root: str, user: str, directory: Directory) -> bool:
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
        empty, in_use = next(entries, None) is None, _is_in_use(root, user, directory)
    if reason := places.why_foreign(root, path := layout.user_dir(root, user)):
        if not empty:
            report.add(Outcome("keep", path, reason))
        elif not report.dry_run:
            places.remove(places.inherited(root, path))
        return False
    return not empty and not in_use


def _clear(config: Config, user: str, jobs: dict[str, int], report: Report) -> None:
    root = config.root
    if not (directory := _open(root, user)):
        return

    def discard() -> bool:
        with places.Lock(), Directory(layout.scratch_dir(root)) as scratch:
            if _is_in_use(root, user, directory) or not scratch.holds(user, directory):
                return False
            return reserve.with_room(root, lambda: trash.put(root, user, scratch.fd, "stray"))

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
        with places.Lock():
            if records.load(records.path(root, record.job)):
                return False
            reserve.with_room(root, lambda: records.save(root, record))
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
