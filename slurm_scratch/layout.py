"""Where things are below the root directory. Hooks import this, so paths are plain strings."""

import os
import stat

from slurm_scratch.errors import ScratchError

# In memory, so it is never short of space when the scratch disk is, and a boot empties it.
RUN = "/run/slurm-scratch"
# A file for each running job, with the lines that its task prolog prints.
EXPORTS = f"{RUN}/jobs"
# A job with no directory gets this path in its variables: a script's "$LOCAL_SCRATCH/"* must never mean /*.
NOWHERE = "/nonexistent"

# In a job's directory.
TMP = ".tmp"
# What staging needs while it works. Nothing in it is a result.
WORK = ".scratch-work"
# What has been staged in, and what has been saved.
LEDGERS = ".scratch-ledgers"
# A directory with one note for each `scratch run` whose results are not yet saved. Its existence,
# which is all that root looks at, means that the job's directory is parked rather than trashed.
NOTES = ".scratch-notes"
# A directory of empty files, whose names root adds up as it deletes them: HIT + "BYTES.RANDOM" for each use
# of the cache, and COUNT + "FIGURE.BYTES.RANDOM" for each of the FIGURES.
HITS, HIT, COUNT = ".scratch-hits", ".scratch-hit.", ".scratch-count."
FIGURES = ("staged_bytes", "saved_bytes", "relay_bytes")
# An empty file in a directory that was made anew because the node rebooted while the job ran on.
REBOOTED = ".scratch-rebooted"
# An empty file, from the task prolog, in an earlier attempt's directory that this attempt has begun to use.
USED_BY = ".scratch-used-by.{}"
# An empty file that a task touches if it cannot show the directory to be an earlier attempt's.
IN_USE = ".scratch-in-use"
# In a parked directory, from its rescue: {"bytes": N, "total": N}.
PROGRESS = ".scratch-progress"
# In a DEST, the start of the name of the directory in which saves are prepared.
SAVES = ".scratch-saves"

_STATE = ".slurm-scratch"
# It has a directory for each user, with the cache entries that they share with a group.
SHARED_CACHE = "cache/.groups"
MODES = {
    "scratch": 0o755,
    "home": 0o755,
    "cache": 0o755,
    SHARED_CACHE: 0o755,
    # Users pass through it to reach their own parked results, but cannot list it.
    _STATE: 0o711,
    f"{_STATE}/tmp": 0o1733,
}
# Ray binds a socket 68 bytes below TMPDIR, and a socket's path ends at 107.
_LONGEST_TMPDIR = 31


def scratch_dir(root: str) -> str:
    return f"{root}/scratch"


def user_dir(root: str, user: str) -> str:
    return f"{root}/scratch/{user}"


def job_dir(root: str, user: str, job_id: str) -> str:
    return f"{root}/scratch/{user}/{job_id}"


def short_dir(root: str, job_id: str) -> str:
    """A short link to a job's directory, for TMPDIR. A container that mounts `root` sees a link below it."""
    link = f"{root}/.job/{job_id}"
    return link if len(os.fsencode(f"{link}/{TMP}")) <= _LONGEST_TMPDIR else f"/run/scratch/{job_id}"


def cache_dir(root: str) -> str:
    return f"{root}/cache"


def state_dir(root: str) -> str:
    return f"{root}/{_STATE}"


def tmp_fs(root: str) -> str:
    """For slurm.conf's TmpFS, which must be on this disk, and where `srun --x11` writes as the user."""
    return f"{root}/{_STATE}/tmp"


def lay_out(root: str) -> None:
    """Make the top directories, or put their owner and mode right. `root` must exist."""
    for name, mode in MODES.items():
        path = f"{root}/{name}"
        if not os.path.lexists(path):
            os.makedirs(path, mode, exist_ok=True)
        found = os.lstat(path)
        if not stat.S_ISDIR(found.st_mode):
            if name == "home":  # The site's to arrange; we never look inside.
                continue
            raise ScratchError(f"{path} is not a directory", "move it away")
        # Jobs that have never heard of us may write here. The sticky bit guards users' directories from them.
        is_open = name in ("scratch", "home") and found.st_mode & 0o022
        wanted = stat.S_IMODE(found.st_mode) | mode | stat.S_ISVTX if is_open else mode
        if (found.st_uid, stat.S_IMODE(found.st_mode)) != (os.geteuid(), wanted):
            directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.fchown(directory, os.geteuid(), -1 if is_open else os.getegid())
                os.fchmod(directory, wanted)
            finally:
                os.close(directory)
