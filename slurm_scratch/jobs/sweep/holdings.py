"""Keeps a list, off the scratch disks, of the jobs that have data on them."""

import contextlib
import os
import time

from slurm_scratch import jobdir, layout, readiness, roster
from slurm_scratch.errors import explain
from slurm_scratch.jobs import parked, places, records
from slurm_scratch.log import log
from slurm_scratch.roster import Holder


def update(root: str) -> None:
    if not (known := roster.load(root)):
        return
    current = None
    with contextlib.suppress(OSError):
        if readiness.is_mount_point(root):
            current = [Holder("running", record.job, record.user) for record in records.read_all(root)]
            current += [Holder("parked", item.record.job, item.record.user) for item in parked.read_all(root)]
    try:
        # For a while after a disk has gone, the page cache still answers, and jobs that fail leave no record.
        if current is None or roster.failed(known).is_lost:
            roster.save_jobs(*last_known())
        else:
            roster.save_jobs(current, time.time())
    except OSError as error:
        log(f"sweep: cannot write in {roster.DIRECTORY}: {explain(error)}", warning=True)


def last_known() -> tuple[list[Holder], float | None]:
    """The saved list and its time, with any job that has started since. This reads no scratch disk."""
    jobs, listed = roster.load_jobs()
    for job in places.names(layout.EXPORTS):
        user_directory, leader = os.path.split(jobdir.published(job).path)
        if leader:
            jobs.append(Holder("running", leader, os.path.basename(user_directory)))
    return sorted(set(jobs), key=lambda job: (job.state, len(job.job), job.job)), listed
