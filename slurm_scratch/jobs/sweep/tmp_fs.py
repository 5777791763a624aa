"""Clears the directory that Slurm has as TmpFS. Every user can write there, but it is no place for data."""

import contextlib
import os
import stat
from functools import partial

from slurm_scratch import layout, mounts
from slurm_scratch.jobs import records, steps, trash
from slurm_scratch.jobs.outcome import Outcome, Report

_LARGEST_XAUTHORITY = 1 << 16


def clear(root: str, report: Report) -> None:
    directory = layout.tmp_fs(root)
    # Listed first, so that whichever job made one of them has its record by now.
    names = os.listdir(directory) if os.path.isdir(directory) else []
    if not names:
        return
    known, newer = records.survey(root)
    # A job may have no record, as one does that is older than the install. PMIx keeps its files here.
    if newer or steps.jobs().difference(*(record.ids for record in known)):
        return
    real, mounted = os.path.realpath(directory), set(mounts.points())
    running = {0, *(record.uid for record in known)}
    for name in (name for name in names if f"{real}/{name}" not in mounted):
        with contextlib.suppress(OSError):
            found = os.lstat(path := f"{directory}/{name}")
            # Slurm removes these itself, and may make one before the job has a record.
            is_slurms = name.startswith(".Xauthority-") and stat.S_ISREG(found.st_mode)
            if found.st_uid not in running and not (is_slurms and found.st_size <= _LARGEST_XAUTHORITY):
                outcome = Outcome("trash", path, "its owner has no job here")
                report.carry_out(outcome, partial(trash.put, root, path, None, "stray"))
