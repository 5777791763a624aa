"""The end of a job's directory: the one park-or-trash decision, for the epilog, the sweep and the prolog."""

import errno
import os

from slurm_scratch import layout
from slurm_scratch.config import Config
from slurm_scratch.jobs import exports, history, parked, peaks, places, records, reserve, trash, user_dirs
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.lean import suppress

TRASHED = "is in the trash"


def has_notes(user_directory: Directory, job: str, uid: int) -> bool:
    """A rescue acts on notes as `uid`, so those in another user's directory do not count."""
    try:
        directory = user_directory.child(job)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    if not directory:
        return False
    with directory:
        return os.fstat(directory.fd).st_uid == uid and directory.has(layout.NOTES)


def fate(config: Config, record: Record) -> str:
    """What `retire` would do now: "park" or "trash"."""
    if config.rescue.enabled and (directory := user_dirs.open_for(config.root, record.user)):
        with directory, suppress(OSError):
            if has_notes(directory, record.name_in(config.root, directory), record.uid):
                return "park"
    return "trash"


def retire(config: Config, record: Record, name: str = "") -> str:
    """Clear the job's name and its saved record, under the lock, and say what became of the directory.

    `name` is the directory's, if a later attempt has moved it aside and taken the job's id.
    """
    # Its results may link into the cache, so its pins must count before it stops being a running job.
    if fate(config, record) == "park":
        with suppress(OSError):
            parked.keep_pins(config.root, record)
    if not name:  # The later attempt's TMPDIR goes through the same link.
        exports.withdraw(config.root, *record.ids)
    peaks.log(config.root, record)
    if record.project:
        from slurm_scratch.jobs import sizes

        sizes.release(config.root, record)
    try:
        return reserve.with_room(config.root, lambda: _retire(config, record, name))
    except OSError as error:
        if error.errno == errno.EROFS and not name and fate(config, record) == "park":
            parked.leave_in_place(config.root, record)
        raise


def _retire(config: Config, record: Record, aside: str) -> str:
    root, outcome, label = config.root, "was already gone", history.owner_of(record).label
    with Directory(layout.scratch_dir(root)) as scratch:
        user_directory = scratch.child(record.user)
    if user_directory:
        with user_directory:
            name = aside or record.name_in(root, user_directory)
            unsaved = has_notes(user_directory, name, record.uid)
            if unsaved and config.rescue.enabled:
                parked.move_in(root, record, user_directory, name)
            elif trash.put(root, name, user_directory.fd, label):
                outcome = TRASHED + (" with unsaved results, as rescue is off" if unsaved else "")
            # A renamed directory leaves a link under the job's id. If results are there, a sweep parks them.
            if not aside and name != record.job and not has_notes(user_directory, record.job, record.uid):
                trash.put(root, record.job, user_directory.fd, label)
    if os.path.isdir(parked.path(root, record)):
        parked.commit(root, record)
        return f"holds unsaved results, and is parked in {parked.path(root, record)}"
    places.remove(records.path(root, record.job))
    return outcome
