"""The record of one attempt of a job on this node. Only root and the job's user can read it.

jobs/JOBID         while the attempt has a directory
users/UID/JOBID    for a while after it has ended, in case the job comes back with no prolog; see `requeued`
parked/NAME/record while its results are parked; see `parked`. An empty users/UID/NAME leads its user there.
"""

from __future__ import annotations

import os
import time

from slurm_scratch import jobdir, layout
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import places, reserve
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.lean import NamedTuple, dumps, loads, suppress

# This rises whenever the format of notes does. Root cannot trust a note's own version, which its user
# writes, so it is the record that makes an older release leave a newer one's results alone.
FORMAT = 3
# An epilog is not told of a requeue whose cause is a failed node. slurmd remembers such a job for
# AuthInfo's cred_expire, which is two minutes by default.
_KEEP_REQUEUED, _KEEP_ENDED = 30 * 86400, 900


class Record(NamedTuple):
    """The fields' names are stored. An earlier format lacks some of those that have a default."""

    # For a heterogeneous job, the leader's id.
    job: str
    user: str
    uid: int
    gid: int
    # Slurm's restart count.
    attempt: int
    node: str
    host: str
    boot: str
    started: float
    # The ids whose epilog is still to come: the job's own, or those of its components on this node.
    components: list[str]
    # The quota in bytes and its project id, or 0.
    limit: int = 0
    project: int = 0
    # Under nss_slurm, the groups that its processes had.
    groups: list[int] | None = None
    # The part of the limit that the job asked Slurm for.
    reserved: int = 0
    # These identify the job's directory under any name; see `jobdir`.
    inode: int = 0
    generation: int = 0
    # Whether the attempt has ended in a way that may bring the job back after a long time.
    requeued: bool = False

    @property
    def name(self) -> str:
        return f"{self.job}.{self.attempt}.{int(self.started * 1000)}.{self.uid}.{self.gid}"

    @property
    def ids(self) -> set[str]:
        return {self.job, *self.components}

    @property
    def identity(self) -> jobdir.Identity:
        return jobdir.Identity(self.inode, self.generation)

    def directory(self, root: str) -> str:
        """The path of the job's directory by the job's id. That name may now be a link."""
        return layout.job_dir(root, self.user, self.job)

    def find(self, root: str) -> str:
        """The directory's real path."""
        return jobdir.find(self.directory(root), self.identity)

    def name_in(self, root: str, user_directory: Directory) -> str:
        """The name that the job's directory now has in its user's."""
        name = jobdir.name_in(user_directory.fd, self.job, self.identity)
        # With no generation, the inode of a directory that its user deleted may have gone to a later job.
        others = read_all(root) if name != self.job else []
        is_reused = any(other.identity == self.identity and other.started > self.started for other in others)
        return self.job if is_reused else name

    def identified(self, name: str, user_directory: Directory) -> Record:
        """This record, with the inode and generation of the directory `name`."""
        found = jobdir.identify(name, user_directory.fd) or jobdir.Identity(0, 0)
        return self._replace(inode=found.inode, generation=found.generation)


class NewerFormatError(ScratchError):
    """A later version wrote this record. It, and all that it describes, is left alone."""


def path(root: str, job: str) -> str:
    return places.state(root, f"jobs/{job}")


def load(file: str) -> Record | None:
    """Returns None if the file is missing or damaged. A power cut can leave a new file empty."""
    if not (text := places.read(file)):
        return None
    try:
        fields = loads(text)
        if fields["format"] > FORMAT:
            raise NewerFormatError(f"{file} is from a newer version of slurm-scratch")
        return Record(**{name: fields[name] for name in Record._fields if name in fields})
    except (ValueError, KeyError, TypeError):
        return None


def write(file: str, record: Record, **more: object) -> None:
    places.write(file, dumps({"format": FORMAT, **record._asdict(), **more}) + "\n", reader=record)


def running(root: str, job: str) -> Record | None:
    return load(path(root, job))


def save(root: str, record: Record) -> None:
    reserve.with_room(root, lambda: write(path(root, record.job), record))


def survey(root: str) -> tuple[list[Record], list[str]]:
    """The records that the caller may read, and the ids of those that are from a newer version."""
    found, newer = [], []
    for job in places.names(places.state(root, "jobs")):
        try:
            with suppress(PermissionError):
                found.append(running(root, job))
        except NewerFormatError:
            newer.append(job)
    return list(filter(None, found)), newer


def read_all(root: str) -> list[Record]:
    return survey(root)[0]


def damaged(root: str) -> set[str]:
    """The names in the records' directory that are no record of any version."""
    names = set(os.listdir(places.state(root, "jobs")))
    found, newer = survey(root)
    return names.difference(newer, (record.job for record in found))


def is_from_earlier_boot(record: Record) -> bool:
    # On a root that hosts share by mistake, another host's boot id would prove nothing.
    return record.boot != boot_id() and record.host == os.uname().nodename


def _indexes(root: str) -> list[str]:
    """The directories in users/ that the caller may read."""
    top = places.state(root, "users")
    try:
        return [f"{top}/{uid}" for uid in places.names(top)]
    except PermissionError:
        return [f"{top}/{os.getuid()}"]


def index_for(root: str, record: Record) -> str:
    """Where the user's ended jobs are listed. Nobody else can see so much as their names."""
    if not os.path.isdir(index := places.state(root, f"users/{record.uid}")):
        places.make_directory(os.path.dirname(index), 0o711)
        places.make_directory(index, 0o700)
    places.restrict(index, record, 0o5)
    return index


def indexed(root: str) -> list[str]:
    return [f"{index}/{name}" for index in _indexes(root) for name in places.names(index)]


def ended(root: str, job: str) -> Record | None:
    return next(filter(None, (load(f"{index}/{job}") for index in _indexes(root))), None)


def all_ended(root: str) -> list[Record]:
    found = []
    for file in indexed(root):
        with suppress(NewerFormatError):
            found.append(load(file))
    return list(filter(None, found))


def remember(root: str, record: Record, *, requeued: bool = True) -> None:
    """Call this before an attempt is retired, as the job may come back. Errors are ignored."""
    with suppress(OSError, NewerFormatError):
        before = ended(root, record.job)
        # Components of a heterogeneous job that share this node end one by one, and all come back.
        if before and before.started == record.started:
            record = record._replace(components=before.components)
        record = record._replace(requeued=requeued or bool(before and before.requeued))
        reserve.with_room(root, lambda: write(f"{index_for(root, record)}/{record.job}", record))


def forget(root: str, record: Record) -> None:
    with suppress(OSError):
        os.unlink(places.state(root, f"users/{record.uid}/{record.job}"))


def prune(root: str) -> None:
    for file in indexed(root):
        with suppress(OSError, NewerFormatError):
            age, name = time.time() - os.stat(file).st_mtime, os.path.basename(file)
            if age > _KEEP_ENDED and not os.path.exists(places.state(root, f"parked/{name}")):
                record = load(file)
                if age > _KEEP_REQUEUED or not (record and record.requeued):
                    os.unlink(file)
