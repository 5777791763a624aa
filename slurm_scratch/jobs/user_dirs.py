"""Users' directories in scratch/ and cache/, and which files beside a job's directory are ours to clean.

A user's directory in scratch/ is leased from the first prolog until their last job has gone. Only what the
user adds in that time is cleaned, so never what an admin has put there. The lease is the directory
leases/USER. It has an empty file for each name that was there before, since a power cut can empty a list.
A directory that is older than the hooks is not cleaned at all, as jobs may count on what they leave there.
"""

import errno
import os

from slurm_scratch import layout
from slurm_scratch.jobs import parked, places, records, reserve, trash
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.lean import Iterator, suppress

# A directory that already has more names than this is not leased.
_MOST_KEPT = 1000
# Where the site has left scratch/ open to all, another user may take the name again and again.
_TRIES = 5


def open_for(root: str, user: str) -> Directory | None:
    """The user's directory in scratch/, or None if it is missing or the site has mounted something there."""
    with suppress(OSError), Directory(layout.scratch_dir(root)) as scratch:
        return Directory(user, scratch)
    return None


def make(root: str, area: str, record: Record, mode: int = 0o700) -> Directory:
    """Under the jobs' lock: open the user's directory in `area`, making it if need be."""
    with Directory(area) as parent:
        for _ in range(_TRIES):
            if directory := parent.child(record.user):
                if os.fstat(directory.fd).st_uid in (record.uid, os.geteuid()):
                    directory.give(record.uid, record.gid, mode)
                    return directory
                directory.close()
                running = records.read_all(root)
                if any(other.user == record.user and other.uid != record.uid for other in running):
                    raise OSError(errno.EEXIST, "A job of another user of that name is running")
            if parent.has(record.user):
                places.mark_inherited(root, f"{area}/{_set_aside(parent, record.user)}")
            with suppress(FileExistsError):
                reserve.with_room(root, lambda: os.mkdir(record.user, 0o700, dir_fd=parent.fd))
    raise OSError(errno.EEXIST, "Another user keeps taking its name")


def _set_aside(parent: Directory, name: str) -> str:
    """Rename something that is in the way, and is not ours to delete. Returns its new name."""
    aside = f"{name[:200]}.{os.urandom(4).hex()}"
    os.rename(name, aside, src_dir_fd=parent.fd, dst_dir_fd=parent.fd)
    return aside


def lease(root: str, user: str) -> str:
    return places.state(root, f"leases/{user}")


def begin_lease(root: str, user: str, directory: Directory) -> None:
    if os.path.isdir(lease(root, user)):
        return
    with os.scandir(directory.fd) as entries:
        names = [entry.name for _, entry in zip(range(_MOST_KEPT + 1), entries, strict=False)]
    if len(names) <= _MOST_KEPT:
        trash.put(root, new := places.state(root, "new-lease"), None, "unfinished")
        os.mkdir(new, 0o700)
        for name in names:
            os.mknod(f"{new}/{name}")
        places.make_directory(places.state(root, "leases"), 0o700)
        os.rename(new, lease(root, user))


def is_kept(root: str, user: str, name: str) -> bool:
    """Whether `name` is not ours to clean: the user has no lease, or the name was there before it."""
    return not os.path.isdir(lease(root, user)) or os.path.exists(f"{lease(root, user)}/{name}")


def keep_aside(root: str, user: str, directory: Directory, name: str) -> None:
    """Free a name that `is_kept`, for a job of that id."""
    aside = _set_aside(directory, name)
    with suppress(FileNotFoundError):
        os.rename(f"{lease(root, user)}/{name}", f"{lease(root, user)}/{aside}")


def strays(root: str, user: str, directory: Directory) -> Iterator[str]:
    """What may be cleaned once the user has no job here."""
    if not places.why_foreign(root, layout.user_dir(root, user)):
        owner = os.fstat(directory.fd).st_uid
        with os.scandir(directory.fd) as entries:
            for entry in entries:
                if not is_kept(root, user, entry.name) and _owner(entry, directory) == owner:
                    yield entry.name


def _owner(entry: os.DirEntry[str], directory: Directory) -> int | None:
    """None for an entry that has gone, or is a mount. A user's FUSE mount refuses root, or may hang."""
    with suppress(OSError):
        if not entry.is_dir(follow_symlinks=False):
            return entry.stat(follow_symlinks=False).st_uid
        with Directory(entry.name, directory) as below:
            return os.fstat(below.fd).st_uid
    return None


def is_in_use(root: str, user: str, directory: Directory) -> bool:
    """A parked job's results may lie beside its directory, where LOCAL_SCRATCH names the user's."""
    return _has_job(root, user, directory) or os.fstat(directory.fd).st_uid in parked.owners(root)


def _has_job(root: str, user: str, directory: Directory) -> bool:
    # This spares a busy node the reading of all its records.
    with os.scandir(directory.fd) as entries, suppress(records.NewerFormatError):
        first = next(entries, None)
        if first and (record := records.running(root, first.name)) and record.user == user:
            return True
    known, newer = records.survey(root)
    return any(record.user == user for record in known) or any(map(directory.has, newer))


def end_lease(root: str, user: str) -> bool:
    """Under the jobs' lock: end the lease, unless the user has a job here. False if strays must go first."""
    if directory := open_for(root, user):
        with directory:
            if _has_job(root, user, directory):
                return True
            if any(strays(root, user, directory)):
                return False
    try:
        os.rmdir(lease(root, user))
    except OSError:
        trash.put(root, lease(root, user), None, "lease")
    return True


def end_leases(root: str) -> None:
    for user in places.names(places.state(root, "leases")):
        with places.Lock(), suppress(OSError):  # The disk may be read-only.
            end_lease(root, user)
