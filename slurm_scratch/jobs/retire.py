"""The end of a job's directory: the one park-or-trash decision, for the epilog, the sweep and the prolog."""

import os

from slurm_scratch import layout
from slurm_scratch.config import Config
from slurm_scratch.jobs import exports, parked, places, records, reserve, trash
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory


def has_notes(user_directory: Directory, job: str) -> bool:
    if not (directory := user_directory.child(job)):
        return False
    with directory:
        return directory.has(layout.NOTES)


def holds_results(root: str, record: Record) -> bool:
    with Directory(layout.scratch_dir(root)) as scratch:
        if not (user_directory := scratch.child(record.user)):
            return False
    with user_directory:
        return has_notes(user_directory, record.job)


def retire(config: Config, record: Record) -> str:
    """Clear the job's name and its saved record, under the lock, and say what became of the directory."""
    exports.withdraw(record.job, *record.components)
    return reserve.with_room(config.root, lambda: _retire(config, record))


def _retire(config: Config, record: Record) -> str:
    root, outcome = config.root, "was already gone"
    with Directory(layout.scratch_dir(root)) as scratch:
        user_directory = scratch.child(record.user)
    if user_directory:
        with user_directory:
            unsaved = has_notes(user_directory, record.job)
            if unsaved and config.rescue.enabled:
                parked.move_in(root, record, user_directory)
            elif trash.put(root, record.job, user_directory, record.job):
                outcome = "is in the trash" + (" with unsaved results, as rescue is off" if unsaved else "")
    if os.path.isdir(parked.path(root, record)):
        parked.commit(root, record)
        return f"holds unsaved results, and is parked in {parked.path(root, record)}"
    places.remove(records.path(root, record.job))
    return outcome
