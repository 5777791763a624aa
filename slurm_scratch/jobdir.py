"""Finds a job's directory by what root recorded. Hooks import this.

`scratch run` may rename USER/JOBID to USER/at-NAME and leave a symlink in its place, and may be killed at any
point. A user can aim that link anywhere, so the directory is known by its inode and generation instead.
"""

import fcntl
import os
import sys

from slurm_scratch import layout, mounts
from slurm_scratch.lean import NamedTuple, suppress

# How the name of a renamed directory begins.
RENAMED = "at-"
# The line of a job's file in `layout.EXPORTS` that gives its directory's `Identity`.
IDENTITY = "# inode "
# So that no number of files can hold up an epilog. The sweep finds results that this search misses.
_MOST_SEARCHED = 10_000
# _IOR('v', 1, long). The direction bits of an ioctl's number are laid out differently on POWER.
_FS_IOC_GETVERSION = 0x40087601 if os.uname().machine.startswith("ppc") else 0x80087601


class Identity(NamedTuple):
    inode: int
    # Tells a directory from an earlier one with the same inode. It is 0 where the filesystem gives none.
    generation: int


def identify(name: str, parent: int) -> Identity | None:
    """None unless `name` is a real directory on the same mount as `parent`."""
    try:
        directory = mounts.open_below(name, parent)
    except OSError:
        return None
    generation = bytes(8)
    with suppress(OSError):
        generation = fcntl.ioctl(directory, _FS_IOC_GETVERSION, generation)
    inode = os.fstat(directory).st_ino
    os.close(directory)
    return Identity(inode, int.from_bytes(generation[:4], sys.byteorder))


def name_in(user_directory: int, job: str, identity: Identity) -> str:
    """The name that the job's directory has now, or `job` if no directory has that identity."""
    if identity.inode and identify(job, user_directory) != identity:
        with os.scandir(user_directory) as entries:
            for _, entry in zip(range(_MOST_SEARCHED), entries, strict=False):
                if entry.name.startswith(RENAMED) and identify(entry.name, user_directory) == identity:
                    return entry.name
    return job


def find(own_path: str, identity: Identity) -> str:
    """The real path of a job's directory. `own_path` is the path that ends in the job's id."""
    parent, job = os.path.split(own_path)
    with suppress(OSError):
        directory = os.open(parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            return f"{parent}/{name_in(directory, job, identity)}"
        finally:
            os.close(directory)
    return own_path


class Published(NamedTuple):
    # The directory that the prolog gave a running job, or "".
    path: str
    # Its inode is 0 if the hooks recorded none.
    identity: Identity


def published(job: str) -> Published:
    path, identity = "", Identity(0, 0)
    with suppress(OSError, ValueError), open(f"{layout.EXPORTS}/{int(job)}", "rb") as lines:
        for line in os.fsdecode(lines.read()).splitlines():
            if line.startswith("export SLURM_TMPDIR=") and not line.endswith(f"={layout.NOWHERE}"):
                path = line.partition("=")[2]
            elif line.startswith(IDENTITY):
                identity = Identity(*map(int, line.removeprefix(IDENTITY).split()))
    return Published(path, identity)
