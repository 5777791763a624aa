"""Job directories that hold results which `scratch run` could not save.

parked/NAME/record       the job's record; it arrives last, and its mtime is the time of parking
parked/NAME/data/JOBID   the job's directory, below one that only its user can enter
parked/NAME/tries        how often a rescue has started, when it last did or ended, and the size
parked/NAME/reason       why the last one failed; the user's file, since it may name their paths
"""

import contextlib
import json
import os
from typing import NamedTuple

from slurm_scratch.jobs import places, records, reserve, trash
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory

REASON_LENGTH = 500


class Parked(NamedTuple):
    path: str
    record: Record
    since: float
    tries: int = 0
    tried: float = 0
    # Bytes on disk, measured after each failed rescue. 0 before the first.
    size: int = 0
    # The user's text. Empty for anyone but them and root.
    reason: str = ""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def directory(self) -> str:
        return f"{self.path}/data/{self.record.job}"


def path(root: str, record: Record) -> str:
    return places.state(root, f"parked/{record.job}.{record.attempt}.{int(record.started * 1000)}")


def move_in(root: str, record: Record, user_directory: Directory) -> None:
    places.make_directory(path(root, record), 0o755)
    places.make_directory(f"{path(root, record)}/data", 0o700)
    os.rename(record.job, f"{path(root, record)}/data/{record.job}", src_dir_fd=user_directory.fd)


def commit(root: str, record: Record) -> None:
    """Hand the job's record over. Until then a crash leaves it to be retired again."""
    with Directory(f"{path(root, record)}/data") as data:
        data.give(record.uid, record.gid, 0o700)
    os.utime(records.path(root, record.job))
    os.rename(records.path(root, record.job), f"{path(root, record)}/record")


def load(directory: str) -> Parked | None:
    """None if it is gone, not yet complete, or from a newer version."""
    try:
        if not (record := records.load(f"{directory}/record")):
            return None
        found = Parked(directory, record, os.stat(f"{directory}/record").st_mtime)
    except (records.NewerFormatError, FileNotFoundError, NotADirectoryError):
        return None
    try:
        tries = json.loads(places.read(f"{directory}/tries") or "")
        found = found._replace(tries=tries["tries"], tried=tries["tried"], size=tries["size"])
        # Its owner could hold a lease on this file, which would block an ordinary open.
        with open(os.open(f"{directory}/reason", os.O_RDONLY | os.O_NONBLOCK), "rb") as reason:
            return found._replace(reason=reason.read(REASON_LENGTH).decode(errors="replace"))
    except (ValueError, KeyError, OSError):
        return found


def save(item: Parked) -> None:
    tries = {"tries": item.tries, "tried": item.tried, "size": item.size}
    places.write(f"{item.path}/tries", json.dumps(tries) + "\n")
    places.write(f"{item.path}/reason", item.reason, 0o400, item.record.uid)


def read_all(root: str) -> list[Parked]:
    """Oldest first."""
    directory = places.state(root, "parked")
    found = (load(f"{directory}/{name}") for name in places.names(directory))
    return sorted(filter(None, found), key=lambda item: item.since)


def owners(root: str) -> set[int]:
    """The uids that have something parked, whether or not this version can read its record."""
    directory, uids = places.state(root, "parked"), set()
    for name in places.names(directory):
        with contextlib.suppress(FileNotFoundError):
            uids.add(os.lstat(f"{directory}/{name}/data").st_uid)
    return uids


def damaged(root: str) -> list[str]:
    """The names of those with no record that any version could read."""
    directory, names = places.state(root, "parked"), []
    for name in places.names(directory):
        with contextlib.suppress(records.NewerFormatError, OSError):
            if not records.load(f"{directory}/{name}/record") and os.path.isdir(f"{directory}/{name}"):
                names.append(name)
    return names


def lock(name: str) -> places.Lock:
    """Held for the length of a rescue. Raises TimeoutError if one is running."""
    # The patience is for a sweep that is only looking.
    return places.Lock(f"parked-{name}", patience=0.05)


def discard(root: str, name: str) -> bool:
    directory = places.state(root, f"parked/{name}")
    moved = reserve.with_room(root, lambda: trash.put(root, directory, None, "parked"))
    places.remove(f"{places.RUN}/locks/parked-{name}")
    return moved
