"""Job directories that hold results which `scratch run` could not save.

parked/NAME/record       the job's record; it arrives last, and its mtime is the time of parking
parked/NAME/data/JOBID   the job's directory, below one that only its user can enter
parked/NAME/tries        how often a rescue has started, when it last did or ended, and the size
parked/NAME/reason       why the last one failed; the user's file, since it may name their paths

NAME is JOBID.ATTEMPT.START.UID.GID. No hook waits for the disk, so a power cut can leave the record
empty; the filesystem's journal keeps the name, and that is enough for a rescue.
"""

import contextlib
import json
import os
import pwd
import re
from typing import NamedTuple

from slurm_scratch.jobs import places, records, reserve, site, trash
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
    name = f"{record.job}.{record.attempt}.{int(record.started * 1000)}.{record.uid}.{record.gid}"
    return places.state(root, f"parked/{name}")


def _record_from(directory: str) -> Record | None:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){4}", name := os.path.basename(directory)):
        return None
    job, attempt, started, uid, gid = map(int, name.split("."))
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    return Record(str(job), user, uid, gid, attempt, site.node(), "", "", started / 1000, [])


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


def finish_interrupted(root: str) -> None:
    """Under the lock: do what `commit` would have, where a power cut has left no record to retire again."""
    known, newer = records.survey(root)
    pending = {path(root, record) for record in known}
    for name in places.names(places.state(root, "parked")):
        directory = places.state(root, f"parked/{name}")
        if directory in pending or os.path.exists(f"{directory}/record") or name.partition(".")[0] in newer:
            continue
        # One that a rescue has just discarded is gone, and a full disk can wait for the next sweep.
        with contextlib.suppress(OSError), Directory(f"{directory}/data") as data:
            if record := _record_from(directory):
                data.give(record.uid, record.gid, 0o700)
                places.write(f"{directory}/record", "")


def load(directory: str) -> Parked | None:
    """None if it is gone, not yet complete, or from a newer version."""
    try:
        since = os.stat(f"{directory}/record").st_mtime
        if not (record := records.load(f"{directory}/record") or _record_from(directory)):
            return None
        found = Parked(directory, record, since)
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


def lock(name: str) -> places.Lock:
    """Held for the length of a rescue. Raises TimeoutError if one is running."""
    # The patience is for a sweep that is only looking.
    return places.Lock(f"parked-{name}", patience=0.05)


def discard(root: str, name: str) -> bool:
    directory = places.state(root, f"parked/{name}")
    moved = reserve.with_room(root, lambda: trash.put(root, directory, None, "parked"))
    places.remove(f"{places.RUN}/locks/parked-{name}")
    return moved
