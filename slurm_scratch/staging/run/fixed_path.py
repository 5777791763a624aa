"""Gives the job's directory a name that is the same from job to job, as programs keep resolved paths.

USER/JOBID becomes a link to USER/at-NAME. Staging goes on using the link, and only COMMAND is told the
real path. Root finds the directory by its inode, so a kill at any point here loses nothing.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import re
import tempfile

from slurm_scratch import jobdir, location
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.locks import try_lock, unlock, work_directory
from slurm_scratch.text import say

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_LONGEST_WORDS = 24
_RISK = "a program that keeps absolute paths may not find its earlier work"


def digest(dest: str) -> str:
    return hashlib.sha256(os.fsencode(dest)).hexdigest()[:8]


def name_for(dest: str) -> str:
    """Users' checkpoints hold this name, so no release may change it."""
    words = re.findall("[A-Za-z0-9]+", " ".join(dest.split("/")[-2:]))
    return jobdir.RENAMED + f"{'-'.join(words)[-_LONGEST_WORDS:]}-{digest(dest)}".lstrip("-")


def tell_of_other_path(path: str, why: str) -> None:
    say(f"COMMAND works in {path}, which is not the path that other jobs have: {why}", _RISK)


def make_temporary(dest: str, is_resuming: bool) -> str:
    """Makes the directory of a run that has no job."""
    path = f"{tempfile.gettempdir()}/scratch-{os.getuid()}-{name_for(dest)}"
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        other = tempfile.mkdtemp(prefix="scratch-")
        if is_resuming:
            tell_of_other_path(other, f"{path} exists; delete it, if it holds nothing that you need")
        return other
    return path


def take(agents: Agents, job_dir: str, dest: str, is_resuming: bool) -> str:
    """Renames the directory on all nodes or none, after `Renamer.enter`. Returns its path for COMMAND."""
    path = f"{os.path.dirname(job_dir)}/{name_for(dest)}"
    # The first node decides between two runs that start together.
    refusals = agents.on(agents.nodes[:1]).call(Renamer.reserve, path)
    if not any(refusals.values()):
        refusals = agents.on(agents.nodes[1:]).call(Renamer.reserve, path)
    if not any(refusals.values()):
        refusals = agents.call(Renamer.rename)
    if not any(refusals.values()):
        return path
    agents.call(Renamer.withdraw)
    if is_resuming:
        reasons = {node: why for node, why in refusals.items() if why}
        tell_of_other_path(job_dir, hostlist.fold_messages(reasons))
    return job_dir


def _exchange(one: str, other: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), one)


class Renamer(Worker):
    """Every run with outputs has a Renamer, since its COMMAND may resolve a name that another run gave."""

    # A lock that the runs which are at work share.
    _users: Handle | None = None
    # The lock of the one run that may rename.
    _right: Handle | None = None
    # The name that this run has reserved or given.
    _path = ""

    def enter(self, job_dir: str) -> str:
        """Returns where the directory is now."""
        self._job_dir = job_dir
        with contextlib.suppress(ScratchError):  # What needs the directory will say that it is missing.
            self._users = work_directory(job_dir, "/name/users")
            self._restore_if_alone(self._users)
            fcntl.flock(self._users.fd, fcntl.LOCK_SH)
        return self._real_dir()

    def _real_dir(self) -> str:
        return location.real_dir(os.path.basename(self._job_dir)) or self._job_dir

    def reserve(self, path: str) -> str:
        """Returns why the directory cannot have this path, or nothing."""
        if not self._users:
            return f"{self._job_dir} cannot be written"
        if self._real_dir() == path:
            return ""
        self._right = work_directory(self._job_dir, "/name/right")
        if not try_lock(self._right) or self._real_dir() != self._job_dir:
            return "another `scratch run` of this job has named the directory"
        if not location.may_rename(self._job_dir):
            return "no prolog of this release has made the directory"
        try:
            # After the exchange this is the link, so the job's own name is never missing.
            os.symlink(os.path.basename(path), path)
        except FileExistsError:
            return f"{path} exists"
        except OSError as error:
            return f"cannot make {path}: {explain(error)}"
        self._path = path
        return ""

    def rename(self) -> str:
        """Gives the directory the reserved path. Returns why that failed, or nothing."""
        try:
            if self._path:
                _exchange(self._job_dir, self._path)
        except OSError as error:
            return f"cannot rename {self._job_dir}: {explain(error)}"
        return ""

    def withdraw(self) -> None:
        if self._path:
            self._give_up(self._path)
        self._path, self._right = "", None

    def _give_up(self, path: str) -> None:
        if self._real_dir() == path:
            _exchange(self._job_dir, path)
        if os.path.islink(path):
            os.unlink(path)

    def _restore_if_alone(self, users: Handle) -> None:
        if try_lock(users) and (path := self._real_dir()) != self._job_dir:
            with contextlib.suppress(OSError):
                self._give_up(path)

    def close(self) -> None:
        if self._path and self._real_dir() != self._path:
            self.withdraw()
        if self._users:
            unlock(self._users)
            self._restore_if_alone(self._users)
        self._users = self._right = None
