"""Brings a root that an earlier release laid out up to date. Any step may be repeated after a crash.

Records of formats 1 and 2 are read as they are: see `records.Record`. But every user could read them, and
those of ended jobs were in ended/ and requeued/. A user's directory had no lease: the sweep cleaned each one
that had no mark in inherited/scratch.
"""

import os
import stat

from slurm_scratch.jobs import parked, places, records, user_dirs
from slurm_scratch.lean import suppress

_ENDED = ("ended", "requeued")


def migrate(root: str) -> None:
    """Call this under the jobs' lock. What a full or read-only disk prevents is left to the next call."""
    with suppress(OSError):
        is_open = os.stat(places.state(root, "parked")).st_mode & stat.S_IROTH
        if is_open or any(os.path.isdir(places.state(root, name)) for name in _ENDED):
            _move_ended(root)
            _restrict(root)


def _move_ended(root: str) -> None:
    for name in _ENDED:
        for job in places.names(directory := places.state(root, name)):
            if record := records.load(old := f"{directory}/{job}"):
                new = f"{records.index_for(root, record)}/{job}"
                records.write(new, record._replace(requeued=name == "requeued"))
                os.utime(new, (os.stat(old).st_mtime,) * 2)
        with suppress(FileNotFoundError):
            for file in os.listdir(directory):
                os.unlink(f"{directory}/{file}")
            os.rmdir(directory)


def _restrict(root: str) -> None:
    running, items = records.read_all(root), parked.read_all(root)
    for record in running:
        places.restrict(records.path(root, record.job), record)
        with suppress(FileNotFoundError):
            places.restrict(f"{places.RUN}/jobs/{record.job}", record)
    for item in items:
        parked.add_to_index(root, item.record)
    for record in [*running, *(item.record for item in items)]:
        if not os.path.exists(places.state(root, f"inherited/scratch/{record.user}")):
            places.make_directory(user_dirs.lease(root, record.user), 0o700)
    for directory, mode in {places.IN_MEMORY: 0o711, places.state(root, "notices"): 0o700}.items():
        with suppress(FileNotFoundError):
            os.chmod(directory, mode)
    os.chmod(places.state(root, "parked"), 0o711)
