"""One record for each job that has a directory on this node. Anyone may read them, as with squeue."""

import os

from slurm_scratch import layout
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import places
from slurm_scratch.lean import NamedTuple, dumps, loads

# This rises whenever the format of notes does. Root cannot trust a note's own version, which its user
# writes, so it is the record that makes an older release leave a newer one's results alone.
FORMAT = 2


class Record(NamedTuple):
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

    def directory(self, root: str) -> str:
        return layout.job_dir(root, self.user, self.job)


class NewerFormatError(ScratchError):
    """A later version wrote this record. It, and all that it describes, is left alone."""


def path(root: str, job: str) -> str:
    return places.state(root, f"jobs/{job}")


def load(file: str) -> Record | None:
    """None if it is missing or damaged. A power cut can leave a new file empty."""
    if not (text := places.read(file)):
        return None
    try:
        fields = loads(text)
        if fields["format"] > FORMAT:
            raise NewerFormatError(f"{file} is from a newer version of slurm-scratch")
        return Record(**{name: fields[name] for name in Record._fields if name in fields})
    except (ValueError, KeyError, TypeError):
        return None


def save(root: str, record: Record) -> None:
    write(path(root, record.job), record)


def write(file: str, record: Record, mode: int = 0o644, **more: str) -> None:
    places.write(file, dumps({"format": FORMAT, **record._asdict(), **more}) + "\n", mode)


def survey(root: str) -> tuple[list[Record], list[str]]:
    """The records, and the ids of the jobs whose records are from a newer version."""
    found, newer = [], []
    for job in places.names(places.state(root, "jobs")):
        try:
            if record := load(path(root, job)):
                found.append(record)
        except NewerFormatError:
            newer.append(job)
    return found, newer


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
