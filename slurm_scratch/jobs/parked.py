"""Job directories that hold results which `scratch run` could not save.

parked/NAME/record       the job's record; it arrives last, and its mtime is the time of parking
parked/NAME/data/JOBID   the job's directory, below one that only its user can enter
parked/NAME/data/.retry  the user's request for a try now
parked/NAME/data/.to     the user's choice of another DEST
parked/NAME/tries        how often a rescue has started, when it last did or ended, and the size
parked/NAME/reason       why the last one failed; the user's file, since it may name their paths
parked/NAME/logs         the text with which the user can be told something; see `notices`
parked-jobs/JOBID        shows any user that the job's pins in the cache still count, but not whose it is

NAME is JOBID.ATTEMPT.START.UID.GID. No hook waits for the disk, so a power cut can leave the record
empty; the filesystem's journal keeps the name, and that is enough for a rescue.

What the disk will not take goes to parked/NAME under /run. If the disk is read-only, a mark there says that
the job's directory is rescued where it is.
"""

import os
import pwd
import stat

from slurm_scratch.jobs import history, places, records, reserve, site, trash
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.lean import NamedTuple, dumps, loads, suppress

REASON_LENGTH = 500
# A file for each process that is working as a user, named for its id, so that a site's clean-up can
# spare it. That of a copy holds the NAME.
RESCUERS = f"{places.RUN}/rescuers"
# An epilog's request for `rescue.hold`, named for its job. It holds the epilog's start, NAME and the root.
HOLDS = f"{places.RUN}/holds"
_RETRY, _TO, _LONGEST_DEST = ".retry", ".to", 4096
# The longest that a sweep which is only looking holds a rescue's lock.
_LOOK = 0.05
_NUMBERS_IN_NAME = 5
# The fields of `Parked` that the file "tries" holds.
_TRIES = ("tries", "tried", "size", "trimmed", "killed", "saved")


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
    # Whether all but its results has been deleted, as far as that could be done.
    trimmed: bool = False
    # Whether the last try ended by someone else's signal.
    killed: bool = False
    # Rescued, but still here because the disk is read-only.
    saved: bool = False
    logs: str = ""
    # The job's directory, if it could not be moved.
    in_place: str = ""
    root: str = ""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def directory(self) -> str:
        return self.in_place or f"{self.path}/data/{self.record.job}"

    @property
    def whose(self) -> str:
        return f"job {self.record.job} of {self.record.user}"


def path(root: str, record: Record) -> str:
    return places.state(root, f"parked/{record.name}")


def job_of(name: str) -> str:
    """The JOBID in a NAME."""
    return name.partition(".")[0]


def hold_request(job: str) -> str:
    return f"{HOLDS}/{job}"


def in_memory(name: str, file: str = "") -> str:
    return f"{places.IN_MEMORY}/{name}/{file}"


def add_to_index(root: str, record: Record) -> None:
    places.write(f"{records.index_for(root, record)}/{record.name}", "")
    keep_pins(root, record)


def keep_pins(root: str, record: Record) -> None:
    places.write(places.state(root, f"parked-jobs/{record.job}"), "")


def _record_from(directory: str) -> Record | None:
    """Rebuild a lost record from the NAME of its directory."""
    numbers = os.path.basename(directory).split(".")
    if len(numbers) != _NUMBERS_IN_NAME or not all(map(str.isdecimal, numbers)):
        return None
    job, attempt, started, uid, gid = map(int, numbers)
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    return Record(str(job), user, uid, gid, attempt, site.node(), "", "", started / 1000, [])


def move_in(root: str, record: Record, user_directory: Directory, name: str) -> None:
    places.make_directory(path(root, record), 0o755)
    places.make_directory(f"{path(root, record)}/data", 0o700)
    os.rename(name, f"{path(root, record)}/data/{record.job}", src_dir_fd=user_directory.fd)


def commit(root: str, record: Record) -> None:
    """Move the job's record to its parked results. A crash before that leaves the job to be retired again."""
    with Directory(f"{path(root, record)}/data") as data:
        data.give(record.uid, record.gid, 0o700)
    with suppress(OSError):  # The rescue can do without it.
        reserve.with_room(root, lambda: add_to_index(root, record))
    os.utime(records.path(root, record.job))
    os.rename(records.path(root, record.job), f"{path(root, record)}/record")
    history.add(root, "parked", history.owner_of(record))


def leave_in_place(root: str, record: Record) -> None:
    """Mark the job's directory to be rescued where it is, since its disk is read-only."""
    if not os.path.exists(mark := in_memory(record.name, "in-place")):
        places.write(mark, "")


def finish_interrupted(root: str) -> None:
    """Under the lock: do what `commit` would have, where a power cut has left no record to retire again."""
    known, newer = records.survey(root)
    pending = {path(root, record) for record in known}
    for name in places.names(places.state(root, "parked")):
        directory = places.state(root, f"parked/{name}")
        if directory in pending or os.path.exists(f"{directory}/record") or job_of(name) in newer:
            continue
        # One that a rescue has just discarded is gone, and a full disk can wait for the next sweep.
        with suppress(OSError), Directory(f"{directory}/data") as data:
            if record := _record_from(directory):
                data.give(record.uid, record.gid, 0o700)
                add_to_index(root, record)
                places.write(f"{directory}/record", "")


def find(root: str, name: str) -> Parked | None:
    """The results parked as `name`, or None if they are gone, incomplete, or from a newer version."""
    directory = places.state(root, f"parked/{name}")
    with suppress(records.NewerFormatError, FileNotFoundError, NotADirectoryError, PermissionError):
        since = os.stat(f"{directory}/record").st_mtime
        if record := records.load(f"{directory}/record") or _record_from(directory):
            return _with_tries(Parked(directory, record, since, root=root))
    with suppress(records.NewerFormatError, FileNotFoundError):
        since = os.stat(in_memory(name, "in-place")).st_mtime
        if (record := records.running(root, job_of(name))) and record.name == name:
            item = Parked(f"{places.IN_MEMORY}/{name}", record, since, in_place=record.find(root), root=root)
            return _with_tries(item)
    return None


def _with_tries(item: Parked) -> Parked:
    directory = in_memory(item.name) if os.path.exists(in_memory(item.name, "tries")) else item.path
    with suppress(ValueError, TypeError, OSError):
        tries = loads(places.read(f"{directory}/tries") or "{}")
        item = item._replace(**{name: tries[name] for name in _TRIES if name in tries})
        # Its owner could hold a lease on this file, which would block an ordinary open.
        with open(os.open(f"{directory}/reason", os.O_RDONLY | os.O_NONBLOCK), "rb") as reason:
            item = item._replace(reason=reason.read(REASON_LENGTH).decode(errors="replace"))
    with suppress(OSError):
        return item._replace(logs=places.read(f"{directory}/logs") or "")
    return item


def save(item: Parked, directory: str = "") -> None:
    directory = directory or item.path
    # A user who owned a file under /run could fill that.
    owner = -1 if directory.startswith(f"{places.RUN}/") else item.record.uid
    places.write(f"{directory}/reason", item.reason, 0o400, owner)
    places.write(f"{directory}/logs", item.logs, 0o600)
    places.write(f"{directory}/tries", dumps({name: getattr(item, name) for name in _TRIES}) + "\n")


def save_anywhere(item: Parked) -> None:
    """Save the state of the tries on the disk, or else in /run, so that a full disk stops no rescue."""
    with suppress(OSError):
        try:
            reserve.with_room(item.root, lambda: save(item))
        except OSError:
            save(item, in_memory(item.name))
        else:
            if not item.in_place:
                places.remove(in_memory(item.name, "tries"))


def names(root: str) -> set[str]:
    """Each NAME under which results may be parked. A user gets only their own."""
    try:
        return {*places.names(places.state(root, "parked")), *places.names(places.IN_MEMORY)}
    except PermissionError:
        return {*map(os.path.basename, records.indexed(root)), *(job.name for job in records.read_all(root))}


def read_all(root: str) -> list[Parked]:
    """All parked results that the caller may read, oldest first."""
    found = filter(None, (find(root, name) for name in sorted(names(root))))
    return sorted(found, key=lambda item: item.since)


def ask_for_retry(item: Parked, dest: str = "") -> None:
    """As its user: have the next sweep try the rescue at once, and from now on to `dest` if one is given."""
    if dest:
        places.write(f"{item.path}/data/{_TO}", dest, 0o600)
    places.write(f"{item.path}/data/{_RETRY}", "", 0o600)


def is_retry_wanted(root: str, name: str) -> bool:
    with suppress(OSError):
        return not stat.S_ISDIR(os.lstat(places.state(root, f"parked/{name}/data/{_RETRY}")).st_mode)
    return False


def take_request(item: Parked) -> str:
    """Clear the user's request for a try. Returns their other DEST, which root only hands back to them."""
    with suppress(OSError), Directory(f"{item.path}/data") as data:
        with suppress(OSError):
            os.unlink(_RETRY, dir_fd=data.fd)
        text, _ = data.read(_TO, _LONGEST_DEST)
        return os.fsdecode(text).partition("\0")[0]
    return ""


def being_copied() -> set[str]:
    """The NAME of each rescue whose copy is running. Unlike the locks, this is open to users."""
    found = set()
    for pid in places.names(RESCUERS):
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            with suppress(OSError):  # The copy died with its parent, which would have removed this.
                os.unlink(f"{RESCUERS}/{pid}")
            continue
        except PermissionError:
            pass
        with suppress(PermissionError):
            found.add(places.read(f"{RESCUERS}/{pid}") or "")
    return found


def owners(root: str) -> set[int]:
    """The uids that have something parked, whether or not this version can read its record."""
    directory, uids = places.state(root, "parked"), set()
    for name in places.names(directory):
        with suppress(FileNotFoundError):
            uids.add(os.lstat(f"{directory}/{name}/data").st_uid)
    return uids


def lock(name: str, patience: float = _LOOK) -> places.Lock:
    """A rescue holds this lock for its whole length. Raises TimeoutError if a rescue is running."""
    return places.Lock(f"parked-{name}", patience)


def is_being_rescued(item: Parked) -> bool:
    return places.is_locked(f"parked-{item.name}", _LOOK)


def discard(item: Parked) -> bool:
    if item.in_place:
        return False
    root, label = item.root, history.owner_of(item.record).label
    moved = reserve.with_room(root, lambda: trash.put(root, item.path, None, label))
    with suppress(OSError):
        for name in os.listdir(memory := in_memory(item.name)):
            os.unlink(f"{memory}/{name}")
        os.rmdir(memory)
    places.remove(f"{places.RUN}/locks/parked-{item.name}")
    with suppress(OSError):
        places.remove(places.state(root, f"users/{item.record.uid}/{item.name}"))
        with places.Lock():
            prune_pins(root)
    return moved


def prune_pins(root: str) -> None:
    """Under the jobs' lock: release the cache pins of jobs that are no longer parked."""
    jobs = {job_of(name) for name in names(root)}
    for job in set(places.names(places.state(root, "parked-jobs"))) - jobs:
        places.remove(places.state(root, f"parked-jobs/{job}"))


def discard_saved(item: Parked) -> None:
    """Discard rescued results or, where that cannot be done yet, note that they need no more tries."""
    with suppress(OSError):
        if not item.in_place:
            discard(item)
            return
    with suppress(OSError):
        save(item, in_memory(item.name))
